"""Writes the chunks of a `ChunkSource` as one JSON response or as an SSE stream.

SlashX charges for a stream that closes early after some text. Every stream therefore ends with exactly one
`done` or `error` frame, whatever fails.
"""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from typing import Protocol

from purvey.engine import log
from purvey.engine.ports import HttpReply
from purvey.engine.services import Services
from purvey.markets.slashx import envelopes, sse
from purvey.supplier.errors import Fail, Retry
from purvey.supplier.reply import Reply
from purvey.supplier.reply_parts import ChatFail

HEARTBEAT_SECONDS = 15.0
# Only JSON preserves cards and buttons, but SlashX's default timeout for it is 60 s. A response that is not
# ready after this timeout is streamed instead, so that heartbeats keep the connection open.
JSON_TIMEOUT_SECONDS = 45.0

type Chunks = list[str | Reply]
type CompletionCallback = Callable[[bytes, bool], None]  # (final envelope, whether it was streamed)

# Done when the current request's client disconnects. Lambda never reports that.
client_disconnection: ContextVar[Future[None] | None] = ContextVar("client_disconnection", default=None)


class ClientDisconnectedError(Exception):
    """The client has closed the connection."""


class ResponseWriter(Protocol):
    """The destination of an HTTP response. Both methods may raise `ClientDisconnectedError`."""

    def start_response(self, status: int, headers: Mapping[str, str]) -> None: ...

    def write(self, data: bytes) -> None: ...


class MonitoredWriter:
    """A `ResponseWriter` that records whether the client disconnected."""

    def __init__(self, writer: ResponseWriter) -> None:
        self._writer = writer
        self.is_connected = True

    def start_response(self, status: int, headers: Mapping[str, str]) -> None:
        self.is_connected = False
        self._writer.start_response(status, headers)
        self.is_connected = True

    def write(self, data: bytes) -> None:
        self.is_connected = False
        self._writer.write(data)
        self.is_connected = True


class ChunkSource(Protocol):
    """Produces the chunks of a reply that is in progress."""

    @property
    def is_streaming(self) -> bool:
        """Whether the reply is produced incrementally. Valid after the first `read_chunks`."""

    def read_chunks(self, timeout_seconds: float) -> Chunks | None:
        """Returns new chunks, [] after `timeout_seconds`, or None at the end.

        Raises if the source has failed or its deadline has passed.
        """


def send_http_reply(writer: ResponseWriter, reply: HttpReply) -> None:
    with suppress(ClientDisconnectedError):
        writer.start_response(reply.status, {**reply.headers, "content-length": str(len(reply.body))})
        writer.write(reply.body)


def to_chat_failure(services: Services, error: BaseException) -> ChatFail:
    """Maps `error` to a user-visible failure. Only the message of a `Fail` is safe to show."""
    if isinstance(error, ChatFail):
        return error
    if isinstance(error, Fail):
        return ChatFail(error.message, error.code.upper())
    if isinstance(error, Retry):
        return envelopes.make_busy_error()
    if isinstance(error, ClientDisconnectedError):
        return ChatFail("回答已取消。", "CANCELLED")
    log.log_failure("A chat failed", error, local=services.settings.local)
    return ChatFail("服务出错了，请稍后再试。", "INTERNAL_ERROR")


def write_response(
    services: Services,
    writer: ResponseWriter,
    ids: envelopes.CorrelationIds,
    source: ChunkSource,
    *,
    may_stream: bool,
    on_complete: CompletionCallback | None = None,
    on_first_text: Callable[[], None] | None = None,
) -> None:
    """`on_complete` runs after the last byte, so that a slow table write cannot delay the final frame.

    `on_first_text` runs after a stream's first text is sent. With `services.stores_sale_before_text` it runs
    before that text, and before a successful JSON response.
    """
    streamed = False
    try:
        chunks = source.read_chunks(JSON_TIMEOUT_SECONDS)
        streamed = may_stream and (source.is_streaming or chunks == [])
        body = b"" if streamed else _collect_json_body(ids, source, chunks)
        if on_first_text and services.stores_sale_before_text and not streamed:
            on_first_text()
    except Exception as error:
        body = envelopes.encode_failure(ids, to_chat_failure(services, error))
    if streamed:
        body = _write_stream(services, writer, ids, source, chunks, on_first_text)
    else:
        send_http_reply(writer, envelopes.build_json_reply(body))
    if on_complete:
        on_complete(body, streamed)


def _collect_json_body(ids: envelopes.CorrelationIds, source: ChunkSource, chunks: Chunks | None) -> bytes:
    collected: Chunks = []
    while chunks is not None:
        collected += chunks
        chunks = source.read_chunks(JSON_TIMEOUT_SECONDS)
    return envelopes.encode_success(ids, Reply.join(collected))


def _write_stream(
    services: Services,
    writer: ResponseWriter,
    ids: envelopes.CorrelationIds,
    source: ChunkSource,
    chunks: Chunks | None,
    on_first_text: Callable[[], None] | None,
) -> bytes:
    services.metrics.publish_metrics({"StreamsStarted": 1})
    encoder = sse.FrameEncoder()
    try:
        writer.start_response(200, sse.HEADERS)
        # An agent may keep yielding chunks without text, so idle time is measured from the last write.
        next_heartbeat_at = time.monotonic() + HEARTBEAT_SECONDS
        read_timed_out = not source.is_streaming
        while chunks is not None:
            data = encoder.encode_deltas(chunks)
            if on_first_text and encoder.has_content and services.stores_sale_before_text:
                on_first_text()
                on_first_text = None
            if data or read_timed_out or time.monotonic() >= next_heartbeat_at:
                writer.write(data or encoder.encode_heartbeat())
                next_heartbeat_at = time.monotonic() + HEARTBEAT_SECONDS
            if on_first_text and encoder.has_content:
                on_first_text()
                on_first_text = None
            if encoder.is_batching:
                time.sleep(sse.BATCH_INTERVAL_SECONDS)
            chunks = source.read_chunks(max(0, next_heartbeat_at - time.monotonic()))
            read_timed_out = chunks == []
        reply = encoder.build_reply()
        final_frame = encoder.encode_done(reply)
        body = envelopes.encode_envelope(envelopes.build_success_envelope(ids, reply))
        if reply.title or reply.mode_tag:
            log.logger.warning(
                "SlashX may ignore a title in a stream. Return one Reply, or set stream=False."
            )
    except Exception as error:
        failure = to_chat_failure(services, error)
        final_frame = sse.encode_error_frame(failure)
        body = envelopes.encode_failure(ids, failure)
    with suppress(ClientDisconnectedError):
        writer.write(final_frame)
    services.metrics.publish_metrics({"StreamsFinished": 1})
    return body
