"""The turns of a transferred conversation. Polls and cancels use this module, so it imports no pydantic."""

import hmac
import re
from contextlib import suppress

import msgspec

from purvey.engine import chat_sales, conversations, sales
from purvey.engine.conversation_state import Conversation, Turn, make_excerpt
from purvey.engine.conversations import ConversationNotFound, ConversationUpdate
from purvey.engine.ports import Unavailable, Unconfirmed
from purvey.engine.services import Services
from purvey.markets.slashx import envelopes
from purvey.markets.slashx.order_responses import build_running_envelope
from purvey.markets.slashx.response_writer import Chunks, ClientDisconnectedError, client_disconnection
from purvey.supplier.reply import Reply
from purvey.supplier.reply_parts import ChatFail, Usage

RUN_ID = re.compile(rf"(?P<conversation>{conversations.ID_PATTERN})-(?P<token>[0-9a-f]+)")
INLINE_POLL_SECONDS = 1
MAX_POLL_INTERVAL_SECONDS = 10
# SlashX may need counts to settle a run that is billed by token.
NO_TOKENS = Usage(prompt_tokens=0, completion_tokens=0)
_FAILURE_MESSAGES = {
    "no_reply": "客服暂时还没有回复，本次不收费。消息已转达，稍后发送任意消息即可查看回复。",
    "superseded": "消息已转达，客服的回复会显示在后面的消息中。本次不收费。",
    "released": "人工服务已结束，本次不收费。如有其他问题，请重新发送。",
    "cancelled": "已停止等待，消息已转达客服。",
}


def resolve_turn(services: Services, update: ConversationUpdate, turn: Turn) -> str | None:
    """Return the replies that answer `turn`, if any. The caller must send them after the write."""
    conversation = update.conversation
    was_waiting = turn.outcome is None
    conversation.resolve_turn(turn, update.now)
    if turn.outcome != "answered":
        return None
    texts = conversations.read_texts(services, conversation.id, turn.reply_numbers)
    if was_waiting and texts:
        turn.excerpt = conversation.last_answer = make_excerpt(texts[0])
        record_sale(update, turn, is_confirmed=True)
    if turn.excerpt:
        turn.sent_at = update.now
    return "\n\n".join(texts)


def record_sale(update: ConversationUpdate, turn: Turn, *, is_confirmed: bool) -> None:
    if turn.has_sale:
        sale = msgspec.structs.replace(
            chat_sales.build_chat_sale(
                chat_sales.KEY_PREFIX + turn.id, update.conversation.agent, turn.answered_at
            ),
            is_confirmed=is_confirmed,
        )
        update.entries += sales.build_entries(sale, update.now, update.write_id)


def serve_run_request(services: Services, run_id: re.Match[str], base_url: str, *, is_cancel: bool) -> bytes:
    """Answer a poll or a cancel. Raises `ConversationNotFound` for an unknown run."""

    def poll_turn(update: ConversationUpdate) -> bytes:
        turns = (
            turn for turn in update.conversation.turns if hmac.compare_digest(turn.token, run_id["token"])
        )
        if not (turn := next(turns, None)):
            raise ConversationNotFound
        if is_cancel:
            turn.outcome = turn.outcome or "cancelled"
        text = resolve_turn(services, update, turn)
        return build_response_body(update.conversation, turn, text, update.now, base_url)

    return conversations.update_conversation(services, run_id["conversation"], poll_turn)


def build_response_body(
    conversation: Conversation, turn: Turn, text: str | None, now: float, base_url: str
) -> bytes:
    ids = envelopes.CorrelationIds(turn.run_id, turn.trace_id)
    if text:
        return envelopes.encode_success(ids, Reply(text, usage=NO_TOKENS))
    if turn.outcome:
        status = "cancelled" if turn.outcome == "cancelled" else "error"
        return envelopes.encode_failure(ids, _make_error(turn), status)
    url = f"{base_url}/runs/{conversation.id}-{turn.token}"
    age_seconds = min(now - turn.started_at, 10 * MAX_POLL_INTERVAL_SECONDS)
    return envelopes.encode_envelope(build_running_envelope(ids, conversation.id, url, age_seconds))


class ReplyPoller:
    """A `ChunkSource` for a turn that waits on its connection."""

    is_streaming = False

    def __init__(
        self, services: Services, conversation_id: str, turn: Turn, text: str | None, deadline: float
    ) -> None:
        self._services = services
        self._conversation_id = conversation_id
        self._turn = turn
        self._text = text
        self._deadline = min(deadline, turn.waits_until)
        self._is_finished = False

    def read_chunks(self, timeout_seconds: float) -> Chunks | None:
        if self._is_finished:
            return None
        clock, disconnection = self._services.clock, client_disconnection.get()
        read_deadline = clock.now() + timeout_seconds
        while not self._turn.outcome and (now := clock.now()) < self._deadline:
            if now >= read_deadline:
                return []
            clock.sleep(min(INLINE_POLL_SECONDS, self._deadline - now + 0.001))
            if disconnection and disconnection.done():
                raise ClientDisconnectedError
            try:
                with suppress(Unavailable, Unconfirmed):
                    self._turn, self._text = conversations.update_conversation(
                        self._services, self._conversation_id, self._poll_turn
                    )
            except ConversationNotFound:
                raise envelopes.make_erased_error() from None
        if not self._text:
            raise _make_error(self._turn)
        self._is_finished = True
        return [Reply(self._text, usage=NO_TOKENS)]

    def _poll_turn(self, update: ConversationUpdate) -> tuple[Turn, str | None]:
        if (turn := update.conversation.find_turn(self._turn.id)) is None:
            raise ChatFail(_FAILURE_MESSAGES["superseded"], "SUPERSEDED")
        return turn, resolve_turn(self._services, update, turn)


def _make_error(turn: Turn) -> ChatFail:
    """Only an error makes SlashX refund the turn."""
    outcome = turn.outcome if turn.outcome in _FAILURE_MESSAGES else "no_reply"
    return ChatFail(_FAILURE_MESSAGES[outcome], outcome.upper())
