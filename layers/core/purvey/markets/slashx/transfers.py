"""What a chat request does to its conversation: transfers it, waits for an operator, or collects replies."""

from purvey.engine import conversations
from purvey.engine.conversation_state import (
    Conversation,
    Turn,
    compute_anchor,
    contains_excerpt,
    make_excerpt,
)
from purvey.engine.conversations import Attachment, ConversationNotFound, ConversationUpdate, Message
from purvey.engine.services import Invocation, Services
from purvey.markets.slashx import envelopes, operator_turns
from purvey.markets.slashx.order_polling import compute_wait_deadline
from purvey.markets.slashx.request import Request
from purvey.markets.slashx.response_writer import ResponseWriter, send_http_reply, write_response
from purvey.supplier.directives import TransferDirective
from purvey.supplier.reply_parts import ChatFail

MAX_COPIED_MESSAGES = 50
MAX_COPIED_CHARACTERS = 4_000
MAX_MESSAGE_CHARACTERS = 20_000
MAX_URL_BYTES = 2_000
_MAX_NAME_CHARACTERS = 100


class ConversationRequest:
    """Every method is idempotent for the request's run."""

    def __init__(
        self,
        services: Services,
        agent_name: str,
        request: Request,
        invocation: Invocation,
        received_at: float,
    ) -> None:
        self._services = services
        self._agent_name = agent_name
        self._request = request
        self._base_url = invocation.base_url
        self._called_url = invocation.called_url or invocation.base_url
        self._received_at = received_at
        self._id = request.compute_conversation_id(agent_name) or ""
        self._run_key = request.compute_run_key(agent_name)
        self._assistant_texts = [
            turn.text for turn in request.chat.history if turn.role == "assistant" and turn.text
        ]

    def transfer_conversation(self, directive: TransferDirective) -> None:
        if not self._id:
            raise ChatFail("这条消息不属于任何对话，无法转人工。", "NO_CONVERSATION")
        retention_seconds = self._services.load_app().retention_seconds

        def apply_transfer(update: ConversationUpdate) -> None:
            conversation = update.conversation
            if conversation.find_turn(self._run_key):
                return
            if not conversation.is_transferred(update.now):
                conversation.transferred_at, conversation.is_released = update.now, False
                conversation.needs_notification = True
            conversation.idle_seconds = directive.idle_timeout.total_seconds()
            conversation.retention_seconds, conversation.base_url = retention_seconds, self._base_url
            for message in self._copy_history(conversation.last_answer):
                update.append_message(message)
            update.append_message(self._build_customer_message(update.now))
            update.append_message(
                Message("agent", _truncate_text(directive.message, MAX_COPIED_CHARACTERS), update.now)
            )
            conversation.last_answer = make_excerpt(directive.message)
            turn = self._build_turn(update.now, waits_until=0)
            turn.outcome = "no_reply"
            conversation.add_turn(turn)

        conversations.update_conversation(
            self._services,
            self._id,
            apply_transfer,
            create=lambda: Conversation(self._id, self._agent_name, self._request.owner_id),
        )
        conversations.enqueue_notification(self._services, conversations.KEY_PREFIX + self._id)

    def serve_operator_turn(self, writer: ResponseWriter, *, may_stream: bool) -> None:
        request, is_long_run = self._request, self._request.slashx_async is not None

        def start_turn(update: ConversationUpdate) -> tuple[Conversation, Turn, str | None]:
            conversation, now = update.conversation, update.now
            if (turn := conversation.find_turn(self._run_key)) is None:
                self._verify_deliveries(update)
                conversation.supersede_waiting_turns()
                # After a release that raced with this request, the turn ends at once and asks for a resend.
                update.append_message(self._build_customer_message(now))
                inline_deadline = compute_wait_deadline(now, request.chat.deadline, may_stream=may_stream)
                turn = self._build_turn(now, conversation.idle_at if is_long_run else inline_deadline)
                turn.has_sale = True
                conversation.add_turn(turn)
            return conversation, turn, operator_turns.resolve_turn(self._services, update, turn)

        try:
            conversation, turn, text = conversations.update_conversation(self._services, self._id, start_turn)
        except ConversationNotFound:
            failure = envelopes.make_erased_error()
            response_body = envelopes.encode_failure(request.correlation_ids, failure)
            send_http_reply(writer, envelopes.build_json_reply(response_body))
            return
        if is_long_run:
            now = self._services.clock.now()
            body = operator_turns.build_response_body(conversation, turn, text, now, self._called_url)
            send_http_reply(writer, envelopes.build_json_reply(body))
            return
        poller = operator_turns.ReplyPoller(self._services, self._id, turn, text, request.chat.deadline)
        write_response(self._services, writer, request.correlation_ids, poller, may_stream=may_stream)

    def has_pending_replies(self) -> bool:
        def check_replies(update: ConversationUpdate) -> bool:
            self._verify_deliveries(update)
            return bool(update.conversation.pending_numbers)

        return conversations.update_conversation(self._services, self._id, check_replies)

    def take_pending_replies(self) -> str | None:
        """Bind them to this run, which the agent answers. The chat's own sales record covers it."""

        def take_replies(update: ConversationUpdate) -> str | None:
            conversation = update.conversation
            turn = conversation.find_turn(self._run_key)
            if turn is None:
                conversation.add_turn(turn := self._build_turn(update.now, waits_until=0))
            if turn.outcome != "answered":  # this run may also have transferred the conversation again
                turn.outcome, turn.waits_until = None, update.now + 1
            text = operator_turns.resolve_turn(self._services, update, turn)
            turn.outcome = turn.outcome or "no_reply"
            return text

        return conversations.update_conversation(self._services, self._id, take_replies)

    def _verify_deliveries(self, update: ConversationUpdate) -> None:
        for turn in update.conversation.verify_deliveries(self._assistant_texts, self._received_at):
            operator_turns.record_sale(update, turn, is_confirmed=False)

    def _build_turn(self, now: float, waits_until: float) -> Turn:
        chat, token = self._request.chat, self._services.generate_token()
        anchor = compute_anchor(self._assistant_texts)
        return Turn(self._run_key, token, chat.run_id, chat.trace_id, now, waits_until, anchor)

    def _copy_history(self, last_answer: str) -> list[Message]:
        """The history after `last_answer`, the end of what an earlier transfer stored."""
        messages: list[Message] = []
        for turn in reversed(self._request.chat.history):
            is_stored = last_answer and turn.role == "assistant" and contains_excerpt(turn.text, last_answer)
            if is_stored or len(messages) == MAX_COPIED_MESSAGES:
                break
            if turn.text and turn.role in ("user", "assistant"):
                text = _truncate_text(turn.text, MAX_COPIED_CHARACTERS)
                messages.append(Message("customer" if turn.role == "user" else "agent", text))
        return messages[::-1]

    def _build_customer_message(self, now: float) -> Message:
        chat = self._request.chat
        text = (
            chat.click.label
            if chat.click and chat.click.label and chat.text == chat.click.value
            else chat.text
        )
        text = "".join(f"> {quote.text}\n" for quote in chat.quotes) + text
        attachments = tuple(
            Attachment(media.name[:_MAX_NAME_CHARACTERS], media.url if _is_storable_url(media.url) else None)
            for media in (*chat.images, *chat.audio, *chat.videos, *chat.attachments)
        )
        return Message("customer", _truncate_text(text, MAX_MESSAGE_CHARACTERS), now, attachments=attachments)


def _is_storable_url(url: str | None) -> bool:
    """The desk renders the URL as a link, so any other scheme is dropped."""
    return bool(url and len(url.encode()) <= MAX_URL_BYTES and url.startswith(("https://", "http://")))


def _truncate_text(text: str, max_characters: int) -> str:
    return text if len(text) <= max_characters else text[: max_characters - 1] + "…"
