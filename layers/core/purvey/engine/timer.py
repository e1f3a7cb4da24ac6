"""Runs delayed callbacks on one daemon thread, so that a callback costs no new thread."""

import os
import threading
import time
from collections.abc import Callable
from contextvars import copy_context
from functools import cache, partial
from queue import SimpleQueue

from purvey.engine import log

THREAD_NAME = "purvey-timer"


class _Timer:
    def __init__(self, delay_seconds: float, callback: Callable[[], None]) -> None:
        self.delay_seconds = delay_seconds
        self.due_at = time.monotonic() + delay_seconds
        self.callback: Callable[[], None] | None = partial(copy_context().run, callback)

    def cancel(self) -> None:
        self.callback = None


def call_later(delay_seconds: float, callback: Callable[[], None]) -> Callable[[], None]:
    """Return a function that cancels the call, unless it has begun.

    Callbacks run in the order of submission, so all callers must use similar delays.
    """
    _start_thread(os.getpid()).put(timer := _Timer(delay_seconds, callback))
    return timer.cancel


@cache
def _start_thread(process_id: int) -> SimpleQueue[_Timer]:
    """Cached by `process_id`, because a forked process inherits no threads."""
    timers = SimpleQueue[_Timer]()
    threading.Thread(target=_run_timers, args=(timers,), name=THREAD_NAME, daemon=True).start()
    return timers


def _run_timers(timers: SimpleQueue[_Timer]) -> None:
    while True:
        timer = timers.get()
        if timer.callback:
            time.sleep(max(0, timer.due_at - time.monotonic()))
        try:
            if callback := timer.callback:
                callback()
        except Exception as error:
            log.log_failure("A timer callback failed", error, local=False)
        if timers.empty():  # no timer submitted meanwhile is due earlier, and none has to wake this thread
            time.sleep(timer.delay_seconds)
