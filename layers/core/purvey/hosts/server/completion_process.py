"""The completion process: stores the results that workers hand off, and sends their first callbacks.

It runs no supplier code, so it can serve many orders at once.
"""

import asyncio
import sys
import time
from functools import partial

from purvey.engine import log
from purvey.engine.completion import store_completion
from purvey.engine.dispatcher import DeliveryResult, Sender
from purvey.engine.ports import Unconfirmed
from purvey.engine.services import Invocation, Services
from purvey.hosts.errors import report_unexpected_error
from purvey.hosts.server.batch_client import BatchClient
from purvey.hosts.server.channel import Channel
from purvey.hosts.server.child import build_services, exit_process, initialize_child, start_watchdog
from purvey.hosts.server.client import decode_completion
from purvey.hosts.server.config import ServerConfig
from purvey.hosts.server.fibers import BatchingGate, FiberClock, FiberPool
from purvey.hosts.server.thread_pool import ThreadPool
from purvey.orders.record import Event, Record

if sys.platform == "win32":
    _create_event_loop = asyncio.SelectorEventLoop  # the default one has no `add_reader`
else:
    from uvloop import new_event_loop as _create_event_loop

_MAX_THREADS = 64
_REPORT_INTERVAL_SECONDS = 0.03
_MAX_BLOCKED_SECONDS = 30
_WATCHDOG_INTERVAL_SECONDS = 1


class _CompletionRunner:
    def __init__(self, config: ServerConfig, process_id: str, connections: list[Channel]) -> None:
        self._senders = {name: partial(self._send_event, sender) for name, sender in config.senders.items()}
        self._report_gate = BatchingGate(_REPORT_INTERVAL_SECONDS)
        self._process_id = process_id
        _, batch_connection, *call_connections = connections
        self._client = BatchClient(batch_connection, call_connections, exit_process, self._start_task)
        self._services = build_services(config, self._client, FiberClock())
        self._fibers = FiberPool(ThreadPool(_MAX_THREADS))
        self._deadlines: dict[int, float] = {}  # by task id

    async def serve_forever(self) -> None:
        await self._client.connect()
        self._client.add_call(0, "report_completion_ready", ())
        while True:
            remaining_seconds = min(self._deadlines.values(), default=sys.float_info.max) - time.time()
            start_watchdog(max(0.001, min(remaining_seconds, _MAX_BLOCKED_SECONDS)))
            await asyncio.sleep(_WATCHDOG_INTERVAL_SECONDS)

    def _send_event(self, sender: Sender, services: Services, record: Record, event: Event) -> DeliveryResult:
        """Nobody waits for the write of the outcome, and a batch of those shares most of its index pages."""
        result = sender(services, record, event)
        self._report_gate.wait_until_open()
        return result

    def _start_task(self, message: tuple[int, float, bytes]) -> None:
        self._fibers.submit_call(partial(self._run_task, *message))

    def _run_task(self, task_id: int, deadline: float, encoded_completion: bytes) -> None:
        self._deadlines[task_id], result = deadline, None
        invocation = Invocation(deadline, lease_prefix=self._process_id)
        try:
            store_completion(self._services, decode_completion(encoded_completion), invocation, self._senders)
        except Exception as error:
            report_unexpected_error(self._services, error)
            result = Unconfirmed(f"Storing a completion failed with {type(error).__name__}")
        del self._deadlines[task_id]
        self._client.add_call(0, "finish_completion", (task_id, result))


def run_completion_process(config: ServerConfig, process_id: str, connections: list[Channel]) -> None:
    try:
        initialize_child(config, process_id, connections)
        runner = _CompletionRunner(config, process_id, connections)
        asyncio.run(runner.serve_forever(), loop_factory=_create_event_loop)
    except BaseException as error:
        log.log_failure("The completion process failed", error, local=config.settings.local)
    exit_process()
