"""Ends a web process that supplier code has made unresponsive. The supervisor then starts another."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from purvey.engine.log import logger
from purvey.hosts.server.child import exit_process, start_watchdog, stop_watchdog
from purvey.hosts.server.config import ServerConfig
from purvey.hosts.server.thread_pool import ThreadPool
from purvey.supplier.async_bridge import probe_event_loop

_PROBE_INTERVAL_SECONDS = 1

type _OptionalFuture = Future[Any] | asyncio.Future[Any] | None


class _Probe:
    """Keeps one empty task submitted to a resource that supplier code can block."""

    def __init__(
        self, subject: str, submit_task: Callable[[], _OptionalFuture], timeout_seconds: float
    ) -> None:
        self._subject = subject
        self._submit_task = submit_task
        self._timeout_seconds = timeout_seconds
        self._future: _OptionalFuture = None
        self._submitted_at = 0.0

    def exit_if_overdue(self) -> None:
        if self._future is None or self._future.done():
            self._future, self._submitted_at = self._submit_task(), time.monotonic()
        elif time.monotonic() - self._submitted_at > self._timeout_seconds:
            logger.error(
                "%s has been blocked for %.0f s. Add timeouts to the calls in your agents and check hooks.",
                self._subject,
                self._timeout_seconds,
            )
            exit_process()


async def monitor_web_process(config: ServerConfig, handler_threads: ThreadPool) -> None:
    """Run this on uvicorn's event loop. A kernel timer covers that loop, and code that holds the GIL."""
    if config.settings.local:  # a debugger may pause the process
        return
    # A handler that only waits for the database ends within its timeout, and so does one that is queued.
    handler_timeout_seconds = 2 * config.timeouts["intake"]
    # Until then, the code that blocks the agents' loop may belong to a chat that can still succeed.
    agent_timeout_seconds = max(config.timeouts[name] for name in config.routes)
    probes = (
        _Probe("Every request thread", lambda: handler_threads.submit_call(int), handler_timeout_seconds),
        _Probe("The event loop of the async agents", probe_event_loop, agent_timeout_seconds),
    )
    try:
        while True:
            start_watchdog(handler_timeout_seconds)
            for probe in probes:
                probe.exit_if_overdue()
            await asyncio.sleep(_PROBE_INTERVAL_SECONDS)
    finally:
        stop_watchdog()
