"""One turn of an `@app.chat` agent, which may answer, place an order or transfer the conversation."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

from purvey.engine import log
from purvey.engine.conversations import ConversationNotFound
from purvey.engine.ports import Unavailable, Unconfirmed
from purvey.engine.services import Invocation, Services
from purvey.markets.slashx.agent_executor import AgentExecutor
from purvey.markets.slashx.idempotency import IdempotencyRecord, OrderInput, ReplaySource
from purvey.markets.slashx.request import Request
from purvey.markets.slashx.response_writer import (
    JSON_TIMEOUT_SECONDS,
    Chunks,
    ChunkSource,
    ClientDisconnectedError,
    MonitoredWriter,
    ResponseWriter,
    client_disconnection,
    to_chat_failure,
    write_response,
)
from purvey.supplier.directives import Directive, OrderDirective
from purvey.supplier.errors import UsageError
from purvey.supplier.reply import Reply
from purvey.supplier.reply_parts import Usage

if TYPE_CHECKING:
    from purvey.markets.slashx.order_handler import OrderRequestHandler
    from purvey.markets.slashx.transfers import ConversationRequest
    from purvey.supplier.app import Agent

# A stream cannot become a long run, so a generator's headers wait this long for its first chunk.
FIRST_CHUNK_SECONDS = 10.0


class AgentSource(ChunkSource, Protocol):
    @property
    def directive(self) -> Directive | OrderInput | None:
        """Valid once `read_chunks` has returned None."""


class AgentTurn:
    """A `ChunkSource` of the agent's chunks, followed by those of its directive."""

    def __init__(
        self, services: Services, agent: "Agent", request: Request, invocation: Invocation, received_at: float
    ) -> None:
        self._services = services
        self._agent = agent
        self._request = request
        self._invocation = invocation
        self._received_at = received_at
        self._record = IdempotencyRecord(services, agent.name, request, invocation)
        self._source: AgentSource
        self._early_reads: deque[Chunks | Exception | None] = deque()
        self._has_agent_ended = False
        self._may_stream = False
        self._order_handler: OrderRequestHandler | None = None

    def serve_request(self, writer: ResponseWriter, *, may_stream: bool) -> None:
        services, chat = self._services, self._request.chat
        self._may_stream = may_stream
        existing = self._record.acquire_or_get_existing()
        if self._record.is_operator_turn:
            self._conversation.serve_operator_turn(writer, may_stream=may_stream)
            return
        if existing:
            self._source = ReplaySource(services, existing, chat.deadline)
            self._write_response(MonitoredWriter(writer), self, lambda *_: None)
            return
        has_pending_replies = self._has_pending_replies()
        executor = AgentExecutor(self._agent.function, chat, chat.deadline - services.clock.now())
        if may_stream and (disconnection := client_disconnection.get()):
            disconnection.add_done_callback(lambda _: executor.abort_stream())
        self._source, monitored_writer = executor, MonitoredWriter(writer)

        def finish_run(body: bytes, streamed: bool) -> None:
            executor.request_stop()
            self._record.store_response(body, streamed, is_connected=monitored_writer.is_connected)

        source = _ReplyPrefixer(self, self._take_pending_replies, services) if has_pending_replies else self
        self._write_response(monitored_writer, source, finish_run, self._record.schedule_pending_sale)
        if self._agent.billed_by_token and not (executor.has_usage or executor.directive):
            log.logger.warning(
                "An agent billed by token returned no Reply(usage=), so this run earns nothing"
            )

    @property
    def is_streaming(self) -> bool:
        return self._source.is_streaming

    def read_chunks(self, timeout_seconds: float) -> Chunks | None:
        if self._early_reads:
            if isinstance(result := self._early_reads.popleft(), Exception):
                raise result
            if result is not None:
                return result
        elif not self._has_agent_ended and (chunks := self._source.read_chunks(timeout_seconds)) is not None:
            return chunks
        if not self._has_agent_ended:
            self._has_agent_ended = True
            directive = self._source.directive
            if isinstance(directive, OrderDirective | OrderInput):
                self._order_handler = self._create_order_handler(directive)
            elif directive:
                self._conversation.transfer_conversation(directive)
                return [Reply(directive.message, usage=Usage(0, 0) if self._agent.billed_by_token else None)]
        if self._order_handler:
            return self._order_handler.read_inline_chunks(timeout_seconds, may_stream=self._may_stream)
        return None

    def _write_response(
        self,
        writer: MonitoredWriter,
        source: ChunkSource,
        on_complete: Callable[[bytes, bool], None],
        on_first_text: Callable[[], None] | None = None,
    ) -> None:
        if self._agent.actions and (order_handler := self._wait_for_order()):
            order_handler.handle_request(writer, may_stream=self._may_stream)
            return

        def complete_response(body: bytes, streamed: bool) -> None:
            if self._order_handler:  # the order is the stored result, and has its own sales record
                self._order_handler.finish_inline_response(body, is_connected=writer.is_connected)
            else:
                on_complete(body, streamed)

        ids, may_stream = self._request.correlation_ids, self._may_stream
        write_response(
            self._services,
            writer,
            ids,
            source,
            may_stream=may_stream,
            on_complete=complete_response,
            on_first_text=on_first_text,
        )

    def _wait_for_order(self) -> "OrderRequestHandler | None":
        """Read ahead, because an order that is the whole answer chooses its own kind of response."""
        reads, source = self._early_reads, self._source
        try:
            reads.append(source.read_chunks(JSON_TIMEOUT_SECONDS))
            if reads[-1] == [] and source.is_streaming:
                reads.append(source.read_chunks(FIRST_CHUNK_SECONDS))
            while reads[-1] == [] and not self._may_stream:
                reads.append(source.read_chunks(JSON_TIMEOUT_SECONDS))
            if reads[-1] is None and isinstance(source.directive, OrderDirective | OrderInput):
                return self._create_order_handler(source.directive)
        except Exception as error:
            if reads and reads[-1] is None:
                reads.pop()
            reads.append(error)
        return None

    def _create_order_handler(self, directive: OrderDirective | OrderInput) -> "OrderRequestHandler":
        from purvey.markets.slashx.order_handler import OrderRequestHandler, build_order_input

        if (action := self._agent.actions.get(directive.action)) is None:
            raise UsageError(f"chat.create_order: the app has no action named {directive.action!r}.")
        if isinstance(directive, OrderDirective):
            arguments = (directive.input, directive.account)
            message = "chat.create_order: input must be a {model} or a dict, and account must be text."
            directive = build_order_input(action, lambda: arguments, message)
            self._record.store_order_input(directive)
        return OrderRequestHandler(
            self._services, self._agent, action, self._request, self._invocation, directive, self._received_at
        )

    @cached_property
    def _conversation(self) -> "ConversationRequest":
        from purvey.markets.slashx.transfers import ConversationRequest  # most chats are never transferred

        return ConversationRequest(
            self._services, self._agent.name, self._request, self._invocation, self._received_at
        )

    def _has_pending_replies(self) -> bool:
        conversation = self._record.conversation
        if conversation and (conversation.pending_numbers or conversation.unverified_turns):
            with suppress(Unavailable, Unconfirmed, ConversationNotFound):  # a later turn gets them
                return self._conversation.has_pending_replies()
        return False

    def _take_pending_replies(self) -> str | None:
        with suppress(Unavailable, Unconfirmed, ConversationNotFound):
            return self._conversation.take_pending_replies()
        return None


class _ReplyPrefixer:
    """Prepends operators' replies to an answer. It buffers the answer: an error frame may discard text."""

    is_streaming = False

    def __init__(
        self, source: ChunkSource, take_replies: Callable[[], str | None], services: Services
    ) -> None:
        self._source = source
        self._take_replies = take_replies
        self._services = services
        self._chunks: Chunks = []
        self._is_finished = False

    def read_chunks(self, timeout_seconds: float) -> Chunks | None:
        if self._is_finished:
            return None
        clock, failure = self._services.clock, None
        read_deadline = clock.now() + timeout_seconds
        try:
            while (chunks := self._source.read_chunks(max(0, read_deadline - clock.now()))) is not None:
                self._chunks += chunks
                if clock.now() >= read_deadline:
                    return []
        except ClientDisconnectedError:
            raise
        except Exception as error:
            failure = to_chat_failure(self._services, error)
        self._is_finished = True
        if replies := self._take_replies():
            return [replies, "\n\n---\n\n", *([failure.message] if failure else self._chunks)]
        if failure:
            raise failure
        return self._chunks
