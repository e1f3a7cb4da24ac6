"""Runs Purvey's own blocking code on an event loop, in greenlets that are suspended while it waits.

Requests that arrive together then run back to back, with warm CPU caches and no thread switch. Supplier code
could block the loop, so it never runs here. greenback does the same, at several times the cost for each wait.
"""

import asyncio
from collections.abc import Callable
from contextvars import Context, copy_context
from functools import partial
from typing import Any

from greenlet import getcurrent, greenlet

from purvey.engine import waiting
from purvey.hosts.environment import SystemClock
from purvey.hosts.server.thread_pool import ThreadPool

_MAX_IDLE_FIBERS = 128


class Fiber(greenlet):
    """Implements `waiting.Waiter`. Only the event loop resumes a fiber, with `switch`."""

    def __init__(self, pool: "FiberPool") -> None:
        super().__init__(self._run_calls)
        self._pool = pool
        self._loop = asyncio.get_running_loop()

    def suspend(self) -> Any:
        """Return the argument of the `switch` that resumes this fiber."""
        assert self.parent is not None
        return self.parent.switch()

    def call_blocking[T](self, function: Callable[[], T]) -> T:
        context = copy_context()
        context.run(waiting.current_waiter.set, None)
        future = self._pool.threads.submit_call(partial(context.run, function))
        future.add_done_callback(self._resume)
        self.suspend()
        return future.result()

    def wait_for_socket(self, descriptor: int, is_write: bool, timeout_seconds: float) -> None:
        loop = self._loop
        (loop.add_writer if is_write else loop.add_reader)(descriptor, self._resume)
        timer = loop.call_later(timeout_seconds, self._resume)
        self.suspend()
        timer.cancel()
        (loop.remove_writer if is_write else loop.remove_reader)(descriptor)

    def sleep(self, seconds: float) -> None:
        self._loop.call_later(seconds, self._resume)
        self.suspend()

    def _resume(self, *_: object) -> None:
        self.switch()

    def _run_calls(self, function: Callable[[], object], future: asyncio.Future[Any]) -> None:
        self.gr_context = Context()
        waiting.current_waiter.set(self)
        while True:
            _settle_future(future, function)
            del function, future
            if len(self._pool.idle_fibers) >= _MAX_IDLE_FIBERS:
                return
            self._pool.idle_fibers.append(self)
            function, future = self.suspend()


def _settle_future(future: asyncio.Future[Any], function: Callable[[], object]) -> None:
    set_outcome: Callable[[Any], None] = future.set_result
    try:
        outcome = function()
    except BaseException as error:
        set_outcome, outcome = future.set_exception, error
    if not future.done():
        set_outcome(outcome)


class FiberPool:
    """Reuses fibers, because a new one has to map memory for its stack."""

    def __init__(self, threads: ThreadPool) -> None:
        self.threads = threads
        self.idle_fibers: list[Fiber] = []

    def submit_call[T](self, function: Callable[[], T]) -> asyncio.Future[T]:
        """Run `function` at once, until its first wait."""
        future = asyncio.get_running_loop().create_future()
        (self.idle_fibers.pop() if self.idle_fibers else Fiber(self)).switch(function, future)
        return future


class BatchingGate:
    """Opens at most once in `interval_seconds`, so that the waiting fibers continue together."""

    def __init__(self, interval_seconds: float) -> None:
        self._interval_seconds = interval_seconds
        self._waiting_fibers: list[Fiber] | None = None  # None while the gate is open

    def wait_until_open(self) -> None:
        if self._waiting_fibers is None:
            self._close()
        elif fiber := get_current_fiber():
            self._waiting_fibers.append(fiber)
            fiber.suspend()

    def _close(self) -> None:
        self._waiting_fibers = []
        asyncio.get_running_loop().call_later(self._interval_seconds, self._open)

    def _open(self) -> None:
        fibers, self._waiting_fibers = self._waiting_fibers, None
        if fibers:
            self._close()
            for fiber in fibers:
                fiber.switch()


def get_current_fiber() -> Fiber | None:
    return current if isinstance(current := getcurrent(), Fiber) else None


class FiberClock(SystemClock):
    def sleep(self, seconds: float) -> None:
        if fiber := get_current_fiber():
            fiber.sleep(seconds)
        else:
            super().sleep(seconds)
