"""One table item per inline chat: the first request with a runId runs, and duplicates replay its response."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress

import msgspec
from msgspec import Struct, field

from purvey.engine import chat_sales, conditional_writes, conversations, log, sales
from purvey.engine.conversation_state import Conversation
from purvey.engine.ports import Conflict, Entry, Item, Unavailable, Unconfirmed
from purvey.engine.serialization import compute_customer_key
from purvey.engine.services import Invocation, Services
from purvey.markets.slashx import envelopes
from purvey.markets.slashx.request import Request, make_reused_run_id_error
from purvey.markets.slashx.response_writer import Chunks
from purvey.orders.record import Value
from purvey.supplier.reply import Reply
from purvey.supplier.reply_parts import ChatFail, Usage

KEY_PREFIX = chat_sales.KEY_PREFIX
RETENTION_SECONDS = 24 * 3600
MAX_INLINE_BYTES = 16_000  # the table charges for writes by the kilobyte
POLL_INTERVAL_SECONDS = 0.25
_PENDING_SALE_DELAY_SECONDS = 0.05  # a stream that ends sooner needs no write for its pending sale


class IdempotencyState(Struct, frozen=True, omit_defaults=True):
    fingerprint: str
    deadline: float = field(name="until")  # of the invocation that runs the agent
    response_body: str | None = field(name="answer", default=None)  # the final envelope, if inline
    object_key: str | None = field(name="object", default=None)  # otherwise, its bucket key
    streamed: bool = False
    pending_sale: chat_sales.PendingSale | None = field(name=chat_sales.PENDING_SALE_FIELD, default=None)
    is_order: bool = field(name="order", default=False)  # the body is an `OrderInput`, not an envelope
    is_operator_turn: bool = field(name="operator", default=False)  # the conversation holds the response


class OrderInput(Struct, frozen=True):
    """A validated order. It is stored so that a repeated request places it without running the agent."""

    action: str
    input: str  # JSON
    snapshot: Value
    account: str | None


class _Outcome(Struct, rename="camel"):
    run_status: str
    usage: Usage = Usage()


class IdempotencyRecord:
    def __init__(self, services: Services, agent: str, request: Request, invocation: Invocation) -> None:
        self._services = services
        self._agent = agent
        self._customer_key = compute_customer_key(request.owner_id)
        self._run_key = request.compute_run_key(agent)
        self._state = IdempotencyState(request.fingerprint, invocation.deadline)
        self._item = self._build_item(self._state)
        self._conversation_id = request.compute_conversation_id(agent)
        # Both are set by `acquire_or_get_existing`.
        self.conversation: Conversation | None = None  # exists only if it has ever been transferred
        self.is_operator_turn = False
        self._has_response = False
        self._is_billable = "." not in agent  # only Purvey's own agents have a dot in the name

    def acquire_or_get_existing(self) -> Item | None:
        """Acquire the run with a conditional write and return None, or return the current owner's item."""
        existing = self._create_or_get_conflict()
        if existing and (existing.expires_at or 0) <= self._services.clock.now():
            existing = self._put_or_get_conflict(self._item, existing.version)
        # The tombstone of an erased chat has no fingerprint.
        if existing and _decode_state(existing).fingerprint not in ("", self._state.fingerprint):
            raise make_reused_run_id_error()
        self.is_operator_turn = _decode_state(existing or self._item).is_operator_turn
        return existing

    def schedule_pending_sale(self) -> None:
        """From the first text on, SlashX bills the run even if this process dies."""
        if (call_later := self._services.call_later) and not self._services.stores_sale_before_text:
            call_later(_PENDING_SALE_DELAY_SECONDS, self._store_pending_sale)
        else:
            self._store_pending_sale()

    def _store_pending_sale(self) -> None:
        if self._has_response or not self._is_billable:
            return
        sale = chat_sales.PendingSale(self._agent, round(self._services.clock.now(), 3))
        body = msgspec.json.encode(msgspec.structs.replace(self._state, pending_sale=sale)).decode()
        # The version is unchanged, so the response replaces this write or makes it conflict, in any order.
        item = msgspec.structs.replace(self._item, body=body, due_at=math.ceil(self._state.deadline))
        with suppress(Conflict, Unavailable, Unconfirmed):
            self._services.table.put(item, expected_version=item.version)

    def store_order_input(self, order_input: OrderInput) -> None:
        state = msgspec.structs.replace(self._state, is_order=True)
        item = self._build_item(self._attach_body(state, msgspec.json.encode(order_input)))
        if self._put_or_get_conflict(item, self._item.version):
            raise envelopes.make_erased_error()  # nothing else writes the item

    def store_response(self, body: bytes, streamed: bool, *, is_connected: bool = True) -> None:
        """Store `body`, which has already been sent, and its sales record."""
        self._has_response = True
        entries = self._build_sale_entries(body, is_connected)
        try:
            state = self._attach_body(msgspec.structs.replace(self._state, streamed=streamed), body)
            if not self._put_or_get_conflict(self._build_item(state), self._item.version, entries):
                return
        except Exception as error:
            log.log_failure(
                "A chat's response was sent, but not stored", error, local=self._services.settings.local
            )
        with suppress(Unavailable, Unconfirmed):  # the run is billed even if it cannot be replayed
            self._services.table.put_entries(entries)

    def _create_or_get_conflict(self) -> Item | None:
        """The call that acquires the run also finds its conversation, so a plain chat makes one call."""
        table = self._services.table

        def create_item() -> None:
            if self._conversation_id:
                conversation_item = table.create_unless_exists(
                    self._item, conversations.KEY_PREFIX + self._conversation_id
                )
                if conversation_item is None:
                    return
                now = self._services.clock.now()
                self.conversation = conversations.decode_item(conversation_item, now)
                if self.conversation and self.conversation.is_transferred(now):
                    body = msgspec.json.encode(msgspec.structs.replace(self._state, is_operator_turn=True))
                    self._item = msgspec.structs.replace(self._item, body=body.decode())
            table.put(self._item, expected_version=None)

        try:
            # A retry may choose another body, so its own earlier write is handled as a conflict.
            conditional_writes.confirm_write(self._services, create_item, lambda _: False)
        except Conflict as conflict:
            current = _require_current_item(conflict, self._item.key)
            if current.version != self._item.version:
                return current
            self._item = current
        return None

    def _attach_body(self, state: IdempotencyState, body: bytes) -> IdempotencyState:
        if len(body) <= MAX_INLINE_BYTES:
            return msgspec.structs.replace(state, response_body=body.decode())
        key = f"chats/{self._run_key}/{self._item.version}"
        self._services.bucket.put(key, body)
        return msgspec.structs.replace(state, object_key=key)

    def _build_sale_entries(self, body: bytes, is_connected: bool) -> list[Entry]:
        """SlashX refunds every run that does not succeed."""
        outcome, now = msgspec.json.decode(body, type=_Outcome), round(self._services.clock.now(), 3)
        if outcome.run_status != "success" or not self._is_billable:
            return []
        sale = msgspec.structs.replace(
            chat_sales.build_chat_sale(self._item.key, self._agent, now),
            prompt_tokens=outcome.usage.prompt_tokens,
            completion_tokens=outcome.usage.completion_tokens,
            total_tokens=outcome.usage.total_tokens,
            is_confirmed=is_connected,
        )
        return sales.build_entries(sale, now, self._item.version)

    def _build_item(self, state: IdempotencyState) -> Item:
        expires_at = int(self._services.clock.now()) + RETENTION_SECONDS
        body = msgspec.json.encode(state).decode()
        key, version = KEY_PREFIX + self._run_key, self._services.generate_token(8)
        return Item(key, version, body, expires_at=expires_at, customer_key=self._customer_key)

    def _put_or_get_conflict(
        self, item: Item, expected_version: str | None, entries: Sequence[Entry] = ()
    ) -> Item | None:
        try:
            conditional_writes.put_item(
                self._services, item, expected_version=expected_version, entries=entries
            )
        except Conflict as conflict:
            return _require_current_item(conflict, item.key)
        return None


def _require_current_item(conflict: Conflict, key: str) -> Item:
    if conflict.current is None:
        raise Unavailable(f"Idempotency item {key} was deleted during its update") from None
    return conflict.current


class ReplaySource:
    """A `ChunkSource` that replays another request's response, polling until it is stored."""

    def __init__(self, services: Services, item: Item, deadline: float) -> None:
        self._services = services
        self._key = item.key
        self._state = _decode_state(item)
        self._deadline = deadline
        self._is_exhausted = False
        self.directive: OrderInput | None = None

    @property
    def is_streaming(self) -> bool:
        return self._state.streamed

    def read_chunks(self, timeout_seconds: float) -> Chunks | None:
        if self._is_exhausted:
            return None
        clock = self._services.clock
        read_deadline = clock.now() + timeout_seconds
        while not (body := self._load_response_body()):
            if clock.now() > self._state.deadline:
                raise ChatFail("上一次回答意外中断，请重新发送。", "RUN_INTERRUPTED")
            if clock.now() >= self._deadline:
                raise envelopes.make_timeout_error()
            if clock.now() >= read_deadline:
                return []
            clock.sleep(POLL_INTERVAL_SECONDS)
            if item := self._services.table.get(self._key):
                self._state = _decode_state(item)
        self._is_exhausted = True
        if self._state.is_order:
            self.directive = msgspec.json.decode(body, type=OrderInput)
            return None
        return [Reply.from_response(json.loads(body))]

    def _load_response_body(self) -> bytes | str | None:
        key = self._state.object_key
        return self._services.bucket.get_many([key])[0] if key else self._state.response_body


def erase_chat(services: Services, item: Item) -> None:
    """Replace `item` by a tombstone that answers a repeated request with an error. May raise `Conflict`."""
    if _decode_state(item).response_body is None:  # a large answer, or one that is being stored
        services.bucket.delete_by_prefix(f"chats/{item.key.removeprefix(KEY_PREFIX)}/")
    response_body = envelopes.encode_failure(envelopes.CorrelationIds(), envelopes.make_erased_error())
    state = IdempotencyState("", 0, response_body=response_body.decode())
    body = msgspec.json.encode(state).decode()
    tombstone = Item(item.key, services.generate_token(8), body, expires_at=item.expires_at)
    conditional_writes.put_item(services, tombstone, expected_version=item.version)


def _decode_state(item: Item) -> IdempotencyState:
    return msgspec.json.decode(item.body, type=IdempotencyState)
