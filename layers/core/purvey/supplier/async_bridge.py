"""Runs suppliers' coroutines on the process's one event loop, and lets blocking calls wait for them.

The loop has its own thread and outlives every execution, so a client created at import keeps working.
asyncio and greenback are imported on first use, because most suppliers have no async code.
"""

import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar, copy_context
from typing import TYPE_CHECKING, Any, Self

from purvey.supplier.errors import UsageError, unwrap_exception_group

if TYPE_CHECKING:
    import asyncio

_CANCELLATION_TIMEOUT_SECONDS = 1  # for cancelled tasks to run their `finally` blocks
_BLOCKED_LOOP_TIMEOUT_SECONDS = 3.0
_current_scope: ContextVar["TaskScope | None"] = ContextVar("task_scope", default=None)
_loop_creation_lock = threading.Lock()
_loops: dict[int, tuple["asyncio.AbstractEventLoop", threading.Thread]] = {}  # by pid: fork copies no thread


def call_function(function: Callable[..., Any], *arguments: object, may_block_loop: bool = False) -> Any:
    """Call a `def` or `async def` function and return its result, from any thread or task.

    `may_block_loop`: a task may be blocking the loop until this call returns, as `pool.map` in an async
    action does. The coroutine then runs on a temporary loop, since waiting would deadlock.
    """
    try:
        result = function(*arguments)
        if not isinstance(result, Awaitable):
            return result
        if may_block_loop and _is_event_loop_blocked():
            import asyncio

            return asyncio.run(asyncio.wait_for(result, None))
        future = submit_awaitable(result)
        wait_for_future(future, defer_cancellation=True)
        return future.result()
    except BaseExceptionGroup as group:
        error = unwrap_exception_group(group)
    raise error


def call_blocking[T](function: Callable[..., T], *arguments: object) -> T:
    """Call a function that does I/O. In a task it runs on another thread, so that only that task waits."""
    if not is_event_loop_thread():
        return function(*arguments)
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1, "blocking-call") as pool:
        future = pool.submit(copy_context().run, function, *arguments)
        wait_for_future(future, defer_cancellation=True)
    return future.result()


def submit_awaitable[T](awaitable: Awaitable[T]) -> Future[T]:
    """Start `awaitable` as a task in a copy of the caller's context. Cancel it through a `TaskScope`."""
    loop, future = _get_event_loop(), Future[T]()
    future.set_running_or_notify_cancel()

    async def resolve_future() -> None:
        try:
            future.set_result(await awaitable)
        except BaseException as error:
            future.set_exception(error)

    def report_early_cancellation(_: object) -> None:
        import asyncio

        if not future.done():
            if isinstance(awaitable, Coroutine):
                awaitable.close()
            future.set_exception(asyncio.CancelledError())

    loop.call_soon_threadsafe(
        lambda: loop.create_task(resolve_future()).add_done_callback(report_early_cancellation)
    )
    return future


def wait_for_future(
    future: Future[Any], timeout_seconds: float | None = None, *, defer_cancellation: bool = False
) -> bool:
    """Block the calling thread or task, but never the event loop, and return whether `future` is done.

    With `defer_cancellation`, a task that is cancelled meanwhile learns of it at its next `await`.
    """
    if future.done():
        return True
    if is_event_loop_thread():
        import greenback

        if not greenback.has_portal():
            raise UsageError("A blocking Purvey call ran in an event loop callback. Call it from a task.")
        greenback.await_(_await_future(future, timeout_seconds, defer_cancellation))
    else:
        with suppress(TimeoutError):
            future.exception(timeout_seconds)
    return future.done()


def probe_event_loop() -> Future[None] | None:
    """Return a future that is done when the event loop is next free, or None if it has not been started."""
    if (entry := _loops.get(os.getpid())) is None:
        return None
    future = Future[None]()
    entry[0].call_soon_threadsafe(future.set_result, None)
    return future


def is_event_loop_thread() -> bool:
    entry = _loops.get(os.getpid())
    return entry is not None and entry[1] is threading.current_thread()


class TaskScope:
    """Owns every task that is created, directly or not, inside its `with` block, and cancels them on exit."""

    def __init__(self) -> None:
        self.tasks: set[asyncio.Task[Any]] = set()  # modified on the event loop's thread only
        self.root_task: asyncio.Task[Any] | None = None  # the first task, which runs an async function itself

    def is_in_root_task(self) -> bool:
        if not is_event_loop_thread():
            return False
        import asyncio

        return asyncio.current_task() is self.root_task

    def __enter__(self) -> Self:
        self._token = _current_scope.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current_scope.reset(self._token)
        if self.tasks:
            wait_for_future(self.cancel_tasks(), _CANCELLATION_TIMEOUT_SECONDS)

    def run_in_scope[T](self, function: Callable[[], T]) -> T:
        """For a thread that did not inherit the context of the `with` block."""
        token = _current_scope.set(self)
        try:
            return function()
        finally:
            _current_scope.reset(token)

    def cancel_tasks(self) -> Future[None]:
        """Cancel the tasks, from any thread. The future is done when all of them have ended."""
        import asyncio

        async def cancel_and_wait() -> None:
            while tasks := self.tasks - {asyncio.current_task()}:  # a cancelled task may start others
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

        return submit_awaitable(cancel_and_wait())


class FairLock:
    """A first-come, first-served lock that threads and the event loop's tasks can share."""

    def __init__(self) -> None:
        self._queue_lock = threading.Lock()
        self._is_held = False
        self._waiters: list[Future[None]] = []

    def acquire(self, timeout_seconds: float) -> bool:
        with self._queue_lock:
            if not self._is_held:
                self._is_held = True
                return True
            self._waiters.append(waiter := Future[None]())
        try:
            wait_for_future(waiter, max(0, timeout_seconds))
        except BaseException:
            if not waiter.cancel():
                self.release()
            raise
        return not waiter.cancel()  # it cannot be cancelled once it has the lock

    def release(self) -> None:
        with self._queue_lock:
            while self._waiters:
                if (waiter := self._waiters.pop(0)).set_running_or_notify_cancel():
                    waiter.set_result(None)
                    return
            self._is_held = False


async def _await_future(future: Future[Any], timeout_seconds: float | None, defer_cancellation: bool) -> None:
    import asyncio

    loop, task, event = asyncio.get_running_loop(), asyncio.current_task(), asyncio.Event()
    assert task is not None
    future.add_done_callback(lambda _: loop.call_soon_threadsafe(event.set))
    timer = None if timeout_seconds is None else loop.call_later(timeout_seconds, event.set)
    cancellation = None
    try:
        while not event.is_set():
            try:
                await event.wait()
            except asyncio.CancelledError as error:
                if not defer_cancellation:
                    raise
                cancellation = error
    finally:
        if timer:
            timer.cancel()
    if cancellation:
        task.uncancel()  # keeps the count of requests, which TaskGroup and asyncio.timeout compare
        task.cancel(*cancellation.args)


def _is_event_loop_blocked() -> bool:
    if is_event_loop_thread():
        return False
    is_responsive = threading.Event()
    _get_event_loop().call_soon_threadsafe(is_responsive.set)
    return not is_responsive.wait(_BLOCKED_LOOP_TIMEOUT_SECONDS)


def _get_event_loop() -> "asyncio.AbstractEventLoop":
    import asyncio

    import greenback  # noqa: F401  # in the task factory, an ImportError would leave the caller waiting

    with _loop_creation_lock:
        if os.getpid() not in _loops:
            loop = asyncio.new_event_loop()
            loop.set_task_factory(_create_task)
            thread = threading.Thread(target=_run_forever, args=(loop,), name="purvey-asyncio", daemon=True)
            _loops[os.getpid()] = loop, thread
            thread.start()
        return _loops[os.getpid()][0]


def _run_forever(loop: "asyncio.AbstractEventLoop") -> None:
    while True:
        with suppress(SystemExit, KeyboardInterrupt):  # asyncio re-raises them from the task that raised them
            loop.run_forever()


def _create_task(loop: "asyncio.AbstractEventLoop", coroutine: Any, **options: Any) -> "asyncio.Task[Any]":
    """Create a task that can call `wait_for_future`, and add it to the current `TaskScope`."""
    import asyncio

    import greenback

    task = asyncio.Task(greenback.with_portal_run(lambda: coroutine), loop=loop, **options)
    task.add_done_callback(lambda _: coroutine.close())  # it never started if the task was cancelled early
    if scope := _current_scope.get():
        scope.root_task = scope.root_task or task
        scope.tasks.add(task)
        task.add_done_callback(scope.tasks.discard)
    return task
