"""Runs an agent apart from its response, so that it cannot delay a heartbeat or the deadline.

A `def` agent gets a thread. An `async def` agent is a task on the process's one loop for supplier code.
"""

import asyncio
import contextvars
import inspect
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

from purvey.engine.log import logger
from purvey.markets.slashx import envelopes
from purvey.markets.slashx.response_writer import Chunks, ClientDisconnectedError
from purvey.supplier.async_bridge import call_function, submit_awaitable
from purvey.supplier.chat import Chat
from purvey.supplier.directives import Directive, DirectiveInterrupt, OrderDirective, TransferDirective
from purvey.supplier.errors import UsageError, unwrap_exception_group
from purvey.supplier.reply import Reply


class _AgentStopped(Exception):
    """Raised in the agent after `request_stop`: its chunks have no consumer."""


class AgentExecutor:
    """A `ChunkSource`. Threads cannot be killed, so `request_stop` acts at the next yield or await."""

    def __init__(self, function: Callable[[Chat], Any], chat: Chat, timeout_seconds: float) -> None:
        self.is_streaming = False
        self.has_usage = False
        self.directive: Directive | None = None
        self._deadline = time.monotonic() + timeout_seconds
        self._condition = threading.Condition()
        self._chunks: Chunks = []
        self._character_count = 0
        self._streaming_reported = False
        self._ended = False
        self._stopped = False
        self._error: Exception | None = None
        self._is_disconnected = False
        self._task: asyncio.Task[None] | None = None
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            submit_awaitable(self._run_on_loop(function, chat))
        else:
            _start_thread(self._run_on_thread, function, chat)

    def read_chunks(self, timeout_seconds: float) -> Chunks | None:
        with self._condition:
            self._condition.wait_for(
                lambda: (
                    self._chunks
                    or self._ended
                    or self.is_streaming != self._streaming_reported
                    or (self._is_disconnected and self.is_streaming)
                ),
                min(timeout_seconds, self._deadline - time.monotonic()),
            )
            if self.is_streaming != self._streaming_reported:
                self._streaming_reported = True
                return []
            if self._is_disconnected and self.is_streaming and not self._ended:
                raise ClientDisconnectedError
            if not self._ended and time.monotonic() >= self._deadline:
                logger.warning("A chat agent was still running at the function's deadline")
                raise envelopes.make_timeout_error()
            chunks, self._chunks = self._chunks, []
            if chunks or not self._ended:
                return chunks
        if self._error:
            raise self._error
        return None

    def request_stop(self) -> None:
        self._stopped = True
        if task := self._task:
            task.get_loop().call_soon_threadsafe(task.cancel)

    def abort_stream(self) -> None:
        """Make `read_chunks` raise at once, because the client of this stream has disconnected."""
        with self._condition:
            self._is_disconnected = True
            self._condition.notify()

    def _run_on_thread(self, function: Callable[[Chat], Any], chat: Chat) -> None:
        with self._record_outcome():
            result = function(chat)
            if inspect.isawaitable(result) or isinstance(result, AsyncIterator):
                call_function(self._drain_async, result)
            else:
                self._drain_result(result)

    async def _run_on_loop(self, function: Callable[[Chat], Any], chat: Chat) -> None:
        with self._record_outcome():
            await self._drain_async(function(chat))

    @contextmanager
    def _record_outcome(self) -> Iterator[None]:
        try:
            yield
        except BaseException as raised:
            error = unwrap_exception_group(raised) if isinstance(raised, BaseExceptionGroup) else raised
            if isinstance(error, DirectiveInterrupt):
                self.directive = error.directive
            elif isinstance(error, Exception):
                self._error = error
            else:  # sys.exit(), or a task that was cancelled
                self._error = UsageError(
                    f"The agent raised {type(error).__name__}. To end a chat, raise Fail."
                )
        with self._condition:
            self._ended = True
            self._condition.notify()

    def _drain_result(self, result: object) -> None:
        if not isinstance(result, Iterator):
            self._append_chunk(result)
            return
        self._mark_streaming()
        try:
            while True:
                self._append_chunk(next(result))
        except StopIteration as stop:  # a generator may `return` a directive
            _raise_directive(stop.value)
        finally:
            if isinstance(result, Generator):
                result.close()

    async def _drain_async(self, result: Any) -> None:
        # Only this task is cancelled: one that the agent starts may serve a client that other chats share.
        self._task = asyncio.current_task()
        if self._stopped and self._task:
            self._task.cancel()
        if inspect.isawaitable(result):
            result = await result
        if isinstance(result, Iterator):  # such as a backend's stream, which blocks between chunks
            await asyncio.wrap_future(_start_thread(self._drain_result, result))
            return
        if not isinstance(result, AsyncIterator):
            self._append_chunk(result)
            return
        self._mark_streaming()
        try:
            async for chunk in result:
                self._append_chunk(chunk)
        finally:
            if isinstance(result, AsyncGenerator):
                with suppress(asyncio.CancelledError):
                    await result.aclose()

    def _mark_streaming(self) -> None:
        with self._condition:
            self.is_streaming = True
            self._condition.notify()

    def _append_chunk(self, chunk: object) -> None:
        if self._stopped:
            raise _AgentStopped
        _raise_directive(chunk)
        if chunk is None or chunk == "":  # model streams end with empty chunks
            return
        text = chunk.text if isinstance(chunk, Reply) else chunk
        if not isinstance(text, str) or not isinstance(chunk, str | Reply):
            raise UsageError(
                f"A chat agent must return or yield str or Reply(text=str), not {type(text).__name__}."
            )
        # A lower bound of the response's size. Cards, files and other parts count too.
        self._character_count += len(text) if isinstance(chunk, str) else envelopes.measure_reply(chunk)
        if self._character_count > envelopes.MAX_RESPONSE_BYTES:
            raise envelopes.make_too_large_error()
        self.has_usage = self.has_usage or (isinstance(chunk, Reply) and chunk.usage is not None)
        with self._condition:
            self._chunks.append(chunk)
            self._condition.notify()


def _raise_directive(value: object) -> None:
    """A directive ends the agent."""
    if isinstance(value, OrderDirective | TransferDirective):
        raise DirectiveInterrupt(value)


def _start_thread(function: Callable[..., object], *arguments: object) -> Future[object]:
    """Unlike an executor's, the thread is a daemon and has no queue: an agent may never return."""
    future = Future[object]()
    future.set_running_or_notify_cancel()

    def resolve_future() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(resolve_future,), daemon=True).start()
    return future
