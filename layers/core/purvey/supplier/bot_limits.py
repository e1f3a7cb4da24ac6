"""How often a group bot may be called, and how long its messages may be."""

from msgspec import Struct

_ELLIPSIS = "…"
_ESCAPED_CHARACTERS = "<>@&"
_MAX_ESCAPE_GROWTH_BYTES = 4  # "&" is sent to Slack as "&amp;"


class BotLimits(Struct, frozen=True):
    """`burst_count` messages at once, then one every `interval_seconds`."""

    interval_seconds: float = 1
    burst_count: int = 1
    max_bytes: int = 4000

    def measure_text(self, text: str) -> int:
        """An upper bound on the UTF-8 size of `text` once mentions and markup are escaped."""
        return len(text.encode()) + _MAX_ESCAPE_GROWTH_BYTES * sum(map(text.count, _ESCAPED_CHARACTERS))

    def truncate_text(self, text: str) -> str:
        """Remove the middle of a text over `max_bytes`, because its end is usually a link."""
        text = shortened = text.encode(errors="replace").decode()
        kept_count = min(len(text), self.max_bytes) // 2
        while self.measure_text(shortened) > self.max_bytes:
            kept_count = kept_count * 9 // 10
            shortened = text[:kept_count] + _ELLIPSIS + text[-kept_count:]
        return shortened
