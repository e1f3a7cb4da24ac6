"""Each group bot's rate limit and waiting texts, in one table item that all hosts share."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress

import msgspec
from msgspec import Struct

from purvey.engine.conditional_writes import put_item, retry_on_conflict
from purvey.engine.ports import Item, Unavailable
from purvey.engine.services import Services
from purvey.orders import limits
from purvey.orders.messages import MAX_DELAY_SECONDS, MessageBody, QueueMessage
from purvey.orders.record import NOTIFICATION_PREFIX, Record
from purvey.supplier.bot_limits import BotLimits

KEY_PREFIX = "bot#"
MAX_BACKLOG_BYTES = 64 * 1024  # every write is billed on the whole item
_RESERVED_BYTES = 16 * 1024  # unavailable to orders, whose notifications can wait in their own outbox
_MAX_CONFLICTS = 40
_MAX_REFUSALS = 80  # about 72 hours of backoff
_SEPARATOR = "\n\n"


class BacklogFullError(Unavailable):
    """The bot's waiting texts have reached MAX_BACKLOG_BYTES."""


class _Refusal(Struct, array_like=True):
    count: int = 0
    retry_at: float = 0


class _State(Struct, omit_defaults=True):
    next_send_at: float = 0  # the theoretical arrival time of the generic cell rate algorithm
    texts: dict[str, str] = {}  # by id, oldest first
    blocked_until: float = 0  # a batch is in flight, or the bot asked for a pause
    failure_count: int = 0
    refusals: dict[str, _Refusal] = {}  # by text id

    def list_unrefused_ids(self) -> list[str]:
        return [text_id for text_id in self.texts if text_id not in self.refusals]


def notify_bots(services: Services, text: str | Mapping[str, str]) -> None:
    """Store `text` for each bot in `notify=`. The dispatcher sends it within the bot's rate limit.

    A mapping holds one text for each language. Raises `Unavailable` or `Unconfirmed` if a write fails.
    `BacklogFullError` is raised only after every other bot has the text, so it must not be retried.
    """
    full_error = None
    for bot in services.load_app().notify:
        localized_text = text if isinstance(text, str) else text[bot.language]
        try:
            BotBacklog(services, bot.key, bot.limits).append_text(services.generate_token(6), localized_text)
        except BacklogFullError as error:
            full_error = error
    if full_error:
        raise full_error


def delete_order_texts(services: Services, record: Record) -> None:
    """Delete the order's notifications from its bots' backlogs. Their ids are the order's event ids."""
    for destination in record.action_snapshot.subscribers:
        if destination.startswith(NOTIFICATION_PREFIX):
            backlog = BotBacklog(services, destination.removeprefix(NOTIFICATION_PREFIX), BotLimits())
            backlog.delete_texts(lambda text_id: text_id.rpartition("_")[0] == f"evt_{record.id}")


def enqueue_flush(services: Services, item_key: str, delay_seconds: float = 0) -> None:
    body = MessageBody(item_key, NOTIFICATION_PREFIX + item_key.removeprefix(KEY_PREFIX))
    delay = min(max(0, math.ceil(delay_seconds)), MAX_DELAY_SECONDS)
    with suppress(Unavailable):  # the reconciler finds the item by its due_at
        services.queues.send_messages([QueueMessage("notices", body, delay)])


class BotBacklog:
    def __init__(self, services: Services, bot_key: str, bot_limits: BotLimits) -> None:
        self._services = services
        self._key = KEY_PREFIX + bot_key
        self._limits = bot_limits

    def reserve_or_append(self, text_id: str, text: str) -> bool:
        """Return True if the caller may send `text` now. Otherwise `text` is stored for a later batch."""

        def update(state: _State, now: float) -> bool:
            if not state.list_unrefused_ids() and self._reserve_send(state, now):
                return True
            self._append_text(state, text_id, text, MAX_BACKLOG_BYTES - _RESERVED_BYTES)
            return False

        return self._update_state(update)

    def append_text(self, text_id: str, text: str) -> None:
        self._update_state(lambda state, _: self._append_text(state, text_id, text, MAX_BACKLOG_BYTES))

    def pause_sending(self, seconds: float) -> None:
        def update(state: _State, now: float) -> None:
            state.blocked_until = max(state.blocked_until, now + min(seconds, limits.HOUR))

        self._update_state(update)

    def lease_batch(self, lease_until: float) -> tuple[list[str], str]:
        """Return the ids and joined text of the oldest texts that fit one message; no ids if none is due."""

        def update(state: _State, now: float) -> tuple[list[str], str]:
            # A refused text is sent alone, because another text in its batch may have caused the refusal.
            due_ids = (
                state.list_unrefused_ids()
                or [text_id for text_id, refusal in state.refusals.items() if refusal.retry_at <= now][:1]
            )
            if not due_ids or not self._reserve_send(state, now):
                return [], ""
            state.blocked_until = lease_until
            batch: dict[str, str] = {}
            byte_count = -len(_SEPARATOR)
            for text_id in due_ids:
                text = state.texts[text_id]
                byte_count += len(_SEPARATOR) + self._limits.measure_text(text)
                if batch and byte_count > self._limits.max_bytes:
                    break
                batch[text_id] = text
            return list(batch), _SEPARATOR.join(batch.values())

        return self._update_state(update)

    def remove_batch(self, text_ids: list[str]) -> None:
        def update(state: _State, now: float) -> None:
            state.blocked_until = state.failure_count = 0
            for text_id in text_ids:
                state.texts.pop(text_id, None)

        self._update_state(update, ends_lease=True)

    def defer_refused_batch(self, text_ids: list[str]) -> int:
        """Retry each text later, without blocking others. Returns the number dropped at `_MAX_REFUSALS`."""

        def update(state: _State, now: float) -> int:
            state.blocked_until = state.failure_count = dropped_count = 0
            for text_id in filter(state.texts.__contains__, text_ids):
                count = state.refusals.get(text_id, _Refusal()).count + 1
                state.refusals[text_id] = _Refusal(count, now + min(15 * 2**count, limits.HOUR))
                if count >= _MAX_REFUSALS:
                    del state.texts[text_id]
                    dropped_count += 1
            return dropped_count

        return self._update_state(update, ends_lease=True)

    def postpone_batch(self, retry_after: float) -> int:
        """Back off after a failed send. Returns the number of consecutive failures."""

        def update(state: _State, now: float) -> int:
            state.failure_count += 1
            state.blocked_until = now + min(max(2**state.failure_count, retry_after), limits.HOUR)
            return state.failure_count

        return self._update_state(update, ends_lease=True)

    def delete_texts(self, predicate: Callable[[str], bool]) -> None:
        """`predicate` takes a text's id."""

        def update(state: _State, now: float) -> None:
            state.texts = {text_id: text for text_id, text in state.texts.items() if not predicate(text_id)}

        self._update_state(update)

    def discard_texts(self) -> None:
        def update(state: _State, now: float) -> None:
            state.texts, state.blocked_until, state.failure_count = {}, 0, 0

        self._update_state(update)

    def _append_text(self, state: _State, text_id: str, text: str, max_backlog_bytes: int) -> None:
        state.texts[text_id] = self._limits.truncate_text(text)
        if len(msgspec.json.encode(state.texts)) > max_backlog_bytes:
            raise BacklogFullError(f"The bot has over {max_backlog_bytes:,} bytes of unsent notifications")

    def _get_due_time(self, state: _State) -> float:
        burst_seconds = (self._limits.burst_count - 1) * self._limits.interval_seconds
        return max(state.next_send_at - burst_seconds, state.blocked_until)

    def _reserve_send(self, state: _State, now: float) -> bool:
        if self._get_due_time(state) > now:
            return False
        state.next_send_at = max(state.next_send_at, now) + self._limits.interval_seconds
        return True

    def _update_state[T](self, update: Callable[[_State, float], T], *, ends_lease: bool = False) -> T:
        services = self._services

        def attempt() -> T:
            item, now = services.table.get(self._key), services.clock.now()
            state = msgspec.json.decode(item.body, type=_State) if item else _State()
            had_texts = bool(state.list_unrefused_ids())
            result = update(state, now)
            state.refusals = {key: refusal for key, refusal in state.refusals.items() if key in state.texts}
            body, due_at = msgspec.json.encode(state).decode(), max(self._get_due_time(state), now)
            if state.refusals and not state.list_unrefused_ids():
                due_at = max(due_at, min(refusal.retry_at for refusal in state.refusals.values()))
            if body == (item.body if item else "{}"):
                return result
            updated_item = Item(
                self._key,
                services.generate_token(6),
                body,
                due_at=math.ceil(due_at) if state.texts else None,
                expires_at=None if state.texts else int(due_at) + limits.DAY,
            )
            put_item(services, updated_item, expected_version=item.version if item else None)
            if state.texts and (ends_lease or not had_texts):
                enqueue_flush(services, self._key, due_at - now)
            return result

        return retry_on_conflict(
            services, attempt, max_attempts=_MAX_CONFLICTS, subject="a bot's backlog", jitter=True
        )
