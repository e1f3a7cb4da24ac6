"""The stack's one secret: a flat JSON object of strings, cached."""

from collections.abc import Callable, Mapping

from purvey.engine.ports import Clock, Unavailable

# These three hold "new,old" while being rotated.
RELAY_SECRET = "RELAY_SECRET"
SLASHX_BOT_TOKEN = "SLASHX_BOT_TOKEN"
SLASHX_SIGNING_SECRET = "SLASHX_SIGNING_SECRET"
MARKET_SECRETS = (RELAY_SECRET, SLASHX_BOT_TOKEN, SLASHX_SIGNING_SECRET)
# A Unix timestamp, set while an operator is fetching a new secret from Relay's console.
RELAY_SECRET_CHANGING_UNTIL = "RELAY_SECRET_CHANGING_UNTIL"
# The owner of RELAY_SECRET, if `purvey publish` stored it.
RELAY_SUPPLIER_ID = "RELAY_SUPPLIER_ID"
SESSION_KEY = "SESSION_KEY"  # signs the desk's cookies

MAX_AGE_SECONDS = 300
# Rate limit: anyone can send an invalid signature, which must not trigger a fetch each time.
REFETCH_SECONDS = 10

type Entries = Mapping[str, str]


def split_rotated_values(entries: Entries, name: str) -> list[str]:
    """Return the values of entry `name`, newest first. Blanks are dropped, so an empty key is never valid."""
    return [value for part in entries.get(name, "").split(",") if (value := part.strip())]


class Secrets:
    def __init__(self, fetch: Callable[[], Entries], clock: Clock) -> None:
        """`fetch` raises `Unavailable` when it fails."""
        self._fetch = fetch
        self._clock = clock
        self._entries: Entries | None = None
        self._last_fetch_at = 0.0
        self._fetch_failed = False

    def get_entries(self, max_age_seconds: float = MAX_AGE_SECONDS) -> Entries:
        """Raises `Unavailable` only if the secret has never been fetched."""
        now = self._clock.now()
        cache_seconds = min(max_age_seconds, REFETCH_SECONDS) if self._fetch_failed else max_age_seconds
        if self._entries is None or now - self._last_fetch_at >= cache_seconds:
            try:
                self._entries, self._fetch_failed = self._fetch(), False
            except Unavailable:
                if self._entries is None:
                    raise
                self._fetch_failed = True
            self._last_fetch_at = now
        return self._entries

    def redact_text(self, text: str) -> str:
        """Replace every cached secret value in `text` with ***."""
        for name in self._entries or {}:
            for value in split_rotated_values(self._entries or {}, name):
                text = text.replace(value, "***")
        return text

    def verify_credentials[T](
        self, check: Callable[[Entries], T], max_age_seconds: float = MAX_AGE_SECONDS
    ) -> T:
        """Run `check`, and run it again on refetched entries if its result is falsy.

        Raises `Unavailable` instead of returning a falsy result that a failed fetch may have caused.
        """
        cached = self.get_entries(max_age_seconds)
        if result := check(cached):
            return result
        fresh = self.get_entries(REFETCH_SECONDS)
        if self._fetch_failed:
            raise Unavailable("The stack's secret could not be fetched")
        return result if fresh is cached else check(fresh)
