"""The components of a `Reply`, and the error that a chat agent raises."""

# ruff: noqa: RUF012 (a Struct copies its empty defaults)

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

import msgspec
from msgspec import Struct

from purvey.supplier.chat import MediaKind, WireStruct
from purvey.supplier.errors import Fail, UsageError

ButtonKind = Literal["send_message", "open_url", "copy", "feedback", "custom"]
AsideRole = Literal["thinking", "tool", "system"]

MEDIA_FIELDS: dict[MediaKind, str] = {
    "image": "images",
    "video": "videos",
    "audio": "audio",
    "attachment": "attachments",
}


class ChatFail(Fail):
    """A `Fail` with an error code of your own, for SlashX's run log."""

    def __init__(self, message: str, code: str, *, retryable: bool = False) -> None:
        super().__init__(message)
        self.chat_code = str(code)
        self.retryable = bool(retryable)


def require_strings(part: Struct, *names: str) -> None:
    """If a response violates SlashX's schema, SlashX keeps only its text and bills no tokens."""
    for name in names:
        if not isinstance(getattr(part, name), str | None):
            raise UsageError(f"{type(part).__name__}({name}=) must be text. Wrap it in str().")


class Citation(WireStruct, frozen=True):
    """A source. Without an `index` it is numbered by position, so `[1]` in the text is the first."""

    title: str
    url: str | None = None
    snippet: str | None = None
    index: int | None = None
    meta: dict[str, Any] = {}

    def __post_init__(self) -> None:
        require_strings(self, "url", "snippet")
        if not isinstance(self.title, str):
            raise UsageError("Citation(title=) must be text. For a source without a title, pass its URL.")
        if self.index is not None and (type(self.index) is not int or self.index < 0):
            raise UsageError("Citation(index=) must be an integer from 1, or None.")


class Button(WireStruct, frozen=True):
    """By default a click sends `value`, or else the label, as the user's next message."""

    label: str
    value: str = ""
    kind: ButtonKind = "send_message"
    meta: dict[str, Any] = {}

    def __post_init__(self) -> None:
        if self.kind not in get_args(ButtonKind):
            raise UsageError(f"Button(kind=) must be one of {', '.join(get_args(ButtonKind))}.")


class Card(Struct, frozen=True):
    title: str = ""
    subtitle: str = ""
    image_url: str | None = None
    fields: Mapping[str, object] | Sequence[tuple[str, object]] = ()  # label and value
    buttons: Sequence[Button] = ()
    type: str = "info"
    meta: dict[str, Any] = {}

    def __post_init__(self) -> None:
        require_strings(self, "title", "subtitle", "image_url", "type")

    @property
    def field_rows(self) -> list[tuple[str, str]]:
        pairs = self.fields.items() if isinstance(self.fields, Mapping) else self.fields
        return [(str(label), str(value)) for label, value in pairs]


class Usage(WireStruct, frozen=True):
    """Measured token counts, by which SlashX bills. `total_tokens` defaults to prompt plus completion."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    model: str | None = msgspec.field(default=None, name="modelUsed")
    cost_usd: float | None = None
    latency_ms: int | None = None

    def __post_init__(self) -> None:
        require_strings(self, "model")
        for name in ("prompt_tokens", "completion_tokens", "total_tokens", "latency_ms"):
            count = getattr(self, name)
            if count is not None and (type(count) is not int or count < 0):
                raise UsageError(f"Usage({name}=) must be an integer, 0 or more.")
        if self.cost_usd is not None and not 0 <= self.cost_usd < math.inf:
            raise UsageError("Usage(cost_usd=) must be a number, 0 or more.")

    def __add__(self, other: "Usage") -> "Usage":
        """Sum the usage of two model calls."""

        def sum_field(name: str) -> Any:
            values = [value for usage in (self, other) if (value := getattr(usage, name)) is not None]
            return sum(values) if values else None

        return Usage(
            sum_field("prompt_tokens"),
            sum_field("completion_tokens"),
            sum_field("effective_total"),
            other.model or self.model,
            sum_field("cost_usd"),
            sum_field("latency_ms"),
        )

    @property
    def effective_total(self) -> int | None:
        if self.total_tokens is None and not (self.prompt_tokens is None or self.completion_tokens is None):
            return self.prompt_tokens + self.completion_tokens
        return self.total_tokens


class Aside(Struct, frozen=True):
    """A message before the answer: reasoning, or a tool's output. The user can read it."""

    text: str
    role: AsideRole = "thinking"
    tool: str | None = None
    duration_ms: int | None = None
