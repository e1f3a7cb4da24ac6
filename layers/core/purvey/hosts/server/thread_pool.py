"""Runs blocking request handlers for the event loop."""

import asyncio
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

type _Call = tuple[Callable[[], object], asyncio.Future[Any]]


class ThreadPool:
    """`run_in_executor` chains two futures and several locks, which cost a fifth of an acceptance's CPU."""

    def __init__(self, max_thread_count: int) -> None:
        self._max_thread_count = max_thread_count
        self._calls = SimpleQueue[_Call]()
        # Both counts are used only on the event loop.
        self._thread_count = 0
        self._pending_count = 0

    def submit_call[T](self, function: Callable[[], T]) -> asyncio.Future[T]:
        """A call whose future is done before a thread takes it does not run."""
        if self._thread_count <= self._pending_count and self._thread_count < self._max_thread_count:
            threading.Thread(target=self._run_calls, name="request", daemon=True).start()
            self._thread_count += 1
        self._pending_count += 1
        future = asyncio.get_running_loop().create_future()
        self._calls.put((function, future))
        return future

    def _run_calls(self) -> None:
        while True:
            self._run_call(*self._calls.get())

    def _run_call(self, function: Callable[[], object], future: asyncio.Future[Any]) -> None:
        set_outcome: Callable[[Any], None] = future.set_result
        try:
            outcome = None if future.done() else function()
        except BaseException as error:
            set_outcome, outcome = future.set_exception, error
        future.get_loop().call_soon_threadsafe(self._finish_call, future, set_outcome, outcome)

    def _finish_call(
        self, future: asyncio.Future[Any], set_outcome: Callable[[Any], None], outcome: object
    ) -> None:
        self._pending_count -= 1
        if not future.done():
            set_outcome(outcome)
