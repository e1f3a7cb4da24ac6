"""The base class of the HTTP backends: sends the request, validates the response and maps errors."""

import codecs
import json
import re
import time
from abc import abstractmethod
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar, overload

import msgspec
from msgspec import Struct
from pydantic import BaseModel

from purvey.backends.blocking_io import iter_in_thread
from purvey.backends.chunks import Chunk, ReasoningField, SideEffect, StructuredData, ToolRequest
from purvey.backends.errors import (
    BackendError,
    EmptyBalanceError,
    TransientServerError,
    normalize_finish_reason,
)
from purvey.backends.messages import build_session_key
from purvey.backends.model_profile import ModelProfile
from purvey.backends.option_validation import HEADER_VALUE
from purvey.backends.reasoning import ReasoningFilter, contains_close_tag, remove_reasoning
from purvey.backends.streams import ResponseBody
from purvey.backends.tasks import Task, get_only_text_field, parse_output
from purvey.engine import log
from purvey.engine.active_services import get_active_services
from purvey.engine.ports import Unavailable
from purvey.supplier.backend import Backend
from purvey.supplier.chat import Chat
from purvey.supplier.errors import DefinitionError, Fail, Retry, UsageError
from purvey.supplier.reply import Reply
from purvey.supplier.secrets import read_secret

if TYPE_CHECKING:
    from purvey.supplier.order import Order

DEFAULT_TIMEOUT = timedelta(minutes=15)  # Lambda's own limit
# About 20 minutes of back-off. A request can cause HTTP 500 every time, and Relay penalizes a timeout.
MAX_SERVER_ERROR_RETRIES = 8
_TOKEN_LIMIT_TOLERANCE = 0.9  # a server's count may omit special tokens
# Excludes common API key formats: a key pasted instead of a secret name would be logged.
_SECRET_NAME = re.compile(r"(?!sk-)(?!.*[0-9a-f]{12})(?!.*[A-Za-z0-9]{28})[\w.-]{1,64}")


class BackendRequest(Struct, frozen=True):
    body: dict[str, Any]
    headers: dict[str, str] = {}
    is_conversation: bool = True  # false for `ask`, whose response is used only when it is complete

    @property
    def is_tag_quoted(self) -> bool:
        """Whether the customer's text or a tool's result contains a closing reasoning tag."""
        quoted = self.body
        if "messages" in quoted:
            quoted = {"messages": [item for item in quoted["messages"] if item["role"] in ("user", "tool")]}
        return contains_close_tag(json.dumps(quoted, ensure_ascii=False))

    def is_token_limit_reached(self, reply: Reply) -> bool:
        """Whether `length` means the request's limit. Servers also send it for a full context window."""
        limit = self.body.get("max_completion_tokens") or self.body.get("max_tokens")
        if not isinstance(limit, int):
            return False
        token_count = reply.usage.completion_tokens if reply.usage else None
        return not token_count or token_count >= limit * _TOKEN_LIMIT_TOLERANCE


class CompleteReply(Reply, frozen=True):
    """A non-streamed response. It is sent as JSON like any `Reply`, and also supports `yield from`."""

    def __iter__(self) -> Iterator[Reply]:
        yield self


class HttpBackend(Backend):
    """A backend at an HTTP URL. Subclasses build the requests and parse the responses."""

    has_side_effects: ClassVar[bool] = True
    may_return_complete_reply: ClassVar[bool] = False
    failure_texts: ClassVar[tuple[str, ...]] = ()  # error texts that arrive as a successful response
    thinks_first: bool | None = None  # whether a response starts with unmarked reasoning; None: learn it

    def __init__(self, url: str, key: str | None, timeout: timedelta | None) -> None:
        name = type(self).__name__
        if key is not None and not (isinstance(key, str) and _SECRET_NAME.fullmatch(key)):
            raise DefinitionError(
                f"{name}(key=) takes the name of a secret, not the key itself. "
                'Store the key with `purvey secrets set model`, then write key="model".'
            )
        if timeout is not None and not (isinstance(timeout, timedelta) and timeout > timedelta(0)):
            raise DefinitionError(f"{name}(timeout=) takes a timedelta, such as timedelta(seconds=45).")
        self._url = url
        self._key = key
        self.secret_names = (key,) if key else ()
        self._timeout = timeout or DEFAULT_TIMEOUT

    @abstractmethod
    def _build_chat_request(self, chat: Chat) -> BackendRequest: ...

    @abstractmethod
    def _build_task_request(self, task: Task) -> BackendRequest: ...

    @abstractmethod
    def _parse_response(self, body: ResponseBody) -> Iterator[Chunk]: ...

    def _format_credentials(self, secret: str) -> dict[str, str]:
        return {"authorization": "Bearer " + secret.removeprefix("Bearer ")}

    def chat(self, chat: Chat) -> Iterator[str | Reply] | CompleteReply:
        """Yield text chunks as they arrive, then a `Reply` with the usage and any rich content."""
        chunks = self._iter_chat_chunks(chat)
        if not self.may_return_complete_reply:
            return chunks
        # SlashX keeps cards, files and usage only in JSON, so the first chunk decides whether to stream.
        if isinstance(first := next(chunks), Reply):
            return CompleteReply.join([first, *chunks])
        return _prepend_chunk(first, chunks)

    def _iter_chat_chunks(self, chat: Chat) -> Iterator[str | Reply]:
        with self._report_errors():
            request, has_content = self._build_chat_request(chat), False
            for chunk in iter_in_thread(self._call_backend(request, chat)):
                if (
                    isinstance(chunk, Reply)
                    and chunk.finish_reason == "length"
                    and not request.is_token_limit_reached(chunk)
                ):
                    raise BackendError(
                        "The response was truncated at the context window or the server's own token limit. "
                        "Raise that limit, lower context_rounds, or set max_tokens."
                    )
                if isinstance(chunk, str | Reply):
                    has_content = has_content or _has_content(chunk)
                    yield chunk
            if not has_content:
                raise self._create_empty_response_error()

    @overload
    def ask(self, job: "Order | Chat", question: str | BaseModel) -> Reply: ...

    @overload
    def ask[T: BaseModel](self, job: "Order | Chat", question: str | BaseModel, output: type[T]) -> T: ...

    def ask(
        self, job: "Order | Chat", question: str | BaseModel, output: type[BaseModel] | None = None
    ) -> Reply | BaseModel:
        """Send one question from a supplier's function. Raises `BackendError` on an unusable response."""
        metadata: dict[str, Any]
        if isinstance(job, Chat):
            # A separate session: in the conversation's session the user could retrieve the question.
            session, metadata = build_session_key("run", job.run_id), {"runId": job.run_id}
        else:
            session = build_session_key("order", job.id)
            metadata = {"orderId": job.id, "isTest": job.is_test, "account": job.account}
        text_field = get_only_text_field(output) if output else None
        if self.has_side_effects and text_field != "text":
            text_field = None  # otherwise an agent's error text could be accepted as, e.g., article_url
        task = Task(question, output, text_field, session, metadata)

        with self._report_errors():
            request = msgspec.structs.replace(self._build_task_request(task), is_conversation=False)
            chunks = list(iter_in_thread(self._call_backend(request, job)))
            for chunk in chunks:  # an unusable response has also consumed its tokens
                if isinstance(chunk, Reply) and chunk.usage and not isinstance(job, Chat):
                    job.record_usage(chunk.usage)
            try:
                return self._parse_task_response(task, chunks)
            except BackendError as error:
                error.has_side_effects = any(isinstance(chunk, SideEffect) for chunk in chunks)
                raise

    def _parse_task_response(self, task: Task, chunks: list[Chunk]) -> Reply | BaseModel:
        data = [chunk.value for chunk in chunks if isinstance(chunk, StructuredData)]
        reply = Reply.join(chunk for chunk in chunks if isinstance(chunk, str | Reply))
        if not (_has_content(reply) or (task.output and data)):
            raise self._create_empty_response_error()
        if reply.finish_reason == "length":
            raise BackendError("The response was truncated at the token limit. Raise that limit.")
        if task.output is None:
            return reply
        return parse_output(
            task.output, reply.text, remove_reasoning(data, task.user_message), task.text_field
        )

    def act[T: BaseModel](self, order: "Order", input: BaseModel, output: type[T]) -> T:
        """Execute an action defined with `by=`. May raise `Retry`, so supplier code should call `ask`."""
        try:
            return self.ask(order, input, output)
        except BackendError as error:
            # An agent can hit a rate limit or a bad gateway after it has used its tools.
            if self.has_side_effects and error.fault in ("busy", "broken"):
                raise
            if error.has_side_effects and not order.is_readonly:
                raise
            log.log_failure("A backend failed", error, local=False)
            is_exhausted = (
                isinstance(error, TransientServerError) and order.retry_count >= MAX_SERVER_ERROR_RETRIES
            )
            if error.fault in ("unreached", "busy") and not (error.has_side_effects or is_exhausted):
                raise Retry(error.retry_after) from error
            raise Fail("服务暂时无法完成这个请求，本次不收费。") from error

    def _compute_deadline(self, job: "Order | Chat") -> float:
        return min(job.deadline, time.time() + self._timeout.total_seconds())

    def _call_backend(self, request: BackendRequest, job: "Order | Chat") -> Generator[Chunk]:
        """Yield the response without its reasoning. A subclass may send several requests for it."""
        return self._send_filtered_request(request, self._compute_deadline(job))

    def _get_profile(self, request: BackendRequest) -> ModelProfile | None:
        """Return None if the response needs no profile, because it is filtered whole."""
        return None

    def _send_filtered_request(self, request: BackendRequest, deadline: float) -> Generator[Chunk]:
        profile = self._get_profile(request) if self.thinks_first is None else None
        is_tag_quoted = request.is_tag_quoted
        reasoning = ReasoningFilter(
            starts_in_reasoning=None if profile and profile.should_buffer() else bool(self.thinks_first),
            is_tag_quoted=is_tag_quoted,
            buffers_all=not request.is_conversation,
            has_multiple_calls=self.has_side_effects,
        )
        # Constrained JSON can suppress reasoning, so its absence there says nothing about the template.
        may_be_answer, has_ended = "response_format" not in request.body, False
        try:
            for chunk in self._send_request(request, deadline, reasoning):
                is_truncated = isinstance(chunk, Reply) and chunk.finish_reason == "length"
                may_be_answer = may_be_answer and not (is_truncated or isinstance(chunk, ToolRequest))
                yield chunk
            has_ended = True
        finally:
            if profile and not is_tag_quoted:
                is_complete_answer = has_ended and may_be_answer and reasoning.has_text
                profile.record_response(reasoning, is_complete_answer=is_complete_answer)

    def _send_request(
        self, request: BackendRequest, deadline: float, reasoning: ReasoningFilter
    ) -> Generator[Chunk]:
        from purvey.backends.transport import post_json

        headers = request.headers | self._build_auth_headers()
        timeout_seconds = deadline - time.time()
        if timeout_seconds <= 0:
            raise BackendError("No time was left before the deadline.", "unreached")
        # Joins a surrogate pair that a JavaScript server split across two chunks.
        decode_utf16 = codecs.getincrementaldecoder("utf-16-le")("replace").decode

        def filter_text(text: str) -> str:
            if text.strip() in self.failure_texts:
                raise BackendError(f"The run failed, with the text {text.strip()!r}. See its own log.")
            return reasoning.filter_chunk(decode_utf16(text.encode("utf-16-le", "surrogatepass")))

        with post_json(
            self._url, headers, request.body, timeout_seconds, repeatable=not self.has_side_effects
        ) as body:
            final_chunks: list[Chunk] = []
            has_tool_calls = False
            for chunk in self._parse_response(body):
                if isinstance(chunk, str):
                    if text := filter_text(chunk):
                        yield text
                elif isinstance(chunk, ReasoningField):
                    reasoning.record_reasoning_field()
                elif isinstance(chunk, Reply) and not has_tool_calls:
                    reason = chunk.finish_reason and normalize_finish_reason(chunk.finish_reason)
                    text = filter_text(chunk.text) + reasoning.flush_buffer(is_truncated=reason == "length")
                    final_chunks.append(
                        msgspec.structs.replace(chunk, text=text, finish_reason=reason, asides=())
                    )
                else:
                    has_tool_calls = has_tool_calls or isinstance(chunk, ToolRequest)
                    final_chunks.append(chunk)
            if (
                remaining_text := reasoning.flush_before_tool_calls()
                if has_tool_calls
                else reasoning.flush_buffer()
            ):
                yield remaining_text
        yield from final_chunks

    def _build_auth_headers(self) -> dict[str, str]:
        if self._key is None:
            return {}
        try:
            headers = self._format_credentials(read_secret(self._key).strip())
        except UsageError as error:
            raise BackendError(str(error), "refused") from None
        except Unavailable:
            raise BackendError("The stack's secret could not be fetched.", "unreached") from None
        if not all(HEADER_VALUE.fullmatch(value) for value in headers.values()):
            hint = f"Set it again with: purvey secrets set {self._key}"
            raise BackendError(f"The secret {self._key!r} is not one line of ASCII. {hint}", "refused")
        return headers

    def _create_empty_response_error(self) -> BackendError:
        return BackendError("The response is empty. For a reasoning model, raise the token limit.")

    @contextmanager
    def _report_errors(self) -> Iterator[None]:
        try:
            yield
        except BackendError as error:
            # Only the host: a webhook's path may be its only credential.
            error.args = (f"{type(self).__name__} at {self._url.split('/')[2]}: {error}",)
            # Reported here, because supplier code may catch the error and use another backend.
            if isinstance(error, EmptyBalanceError) and (services := get_active_services()):
                log.log_failure("A backend's account is out of credit", error, local=False)
                services.metrics.publish_metrics({"EmptyBackendBalance": 1})
            raise


def _prepend_chunk(first: str, rest: Iterator[str | Reply]) -> Iterator[str | Reply]:
    yield first
    yield from rest  # unlike chain(), propagates close(), which aborts the request


def _has_content(chunk: str | Reply) -> bool:
    if isinstance(chunk, str):
        return bool(chunk.strip())
    return bool(chunk.text.strip()) or chunk.has_parts
