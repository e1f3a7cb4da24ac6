"""A worker process: runs one task at a time, so that killing it affects only one order."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from purvey.engine import acceptance, log
from purvey.engine.completion import store_completion
from purvey.engine.dispatcher import dispatch_events
from purvey.engine.ports import Unavailable, Unconfirmed
from purvey.engine.reconciler import reconcile_due_items
from purvey.engine.services import Invocation
from purvey.engine.worker import run_due_job
from purvey.hosts.environment import SystemClock
from purvey.hosts.errors import report_unexpected_error
from purvey.hosts.server import alarms, recovery
from purvey.hosts.server.channel import Channel
from purvey.hosts.server.child import (
    build_services,
    exit_process,
    initialize_child,
    start_watchdog,
    stop_watchdog,
)
from purvey.hosts.server.client import (
    STOP_MESSAGE,
    GroupCommitTable,
    SupervisorClient,
    WorkerClient,
    decode_completion,
    decode_item,
)
from purvey.hosts.server.config import ServerConfig
from purvey.orders import limits
from purvey.orders.messages import MAX_DELAY_SECONDS, MessageBody
from purvey.orders.record import Record

_NICENESS = 5  # every worker waits for the supervisor's commits, and a market waits for the web process


class TaskRunner:
    """Each public method is a task. It takes the invocation and the task's arguments."""

    def __init__(self, config: ServerConfig, client: SupervisorClient) -> None:
        self._config = config
        self._services = build_services(config, client, SystemClock())

    def run_job(self, invocation: Invocation, *message_fields: Any) -> bytes | None:
        completion = run_due_job(
            self._services, MessageBody(*message_fields), invocation, self._config.senders
        )
        return None if completion is None else msgspec.msgpack.encode(completion)

    def dispatch_events(self, invocation: Invocation, *message_fields: Any) -> int | None:
        return dispatch_events(self._services, self._config.senders, MessageBody(*message_fields), invocation)

    def accept_order(
        self, invocation: Invocation, request: acceptance.OrderRequest, web_invocation: Invocation
    ) -> Record | Exception:
        invocation = msgspec.structs.replace(web_invocation, lease_prefix=invocation.lease_prefix)
        try:
            with log.bind_order_id(request.id):
                return acceptance.accept_order(self._services, request, invocation)
        except (acceptance.TemporaryRejectionError, Unavailable, Unconfirmed) as error:
            return error  # the web process raises it

    def reconcile_items(self, invocation: Invocation) -> None:
        reconcile_due_items(self._services, invocation)

    def update_alarms(
        self, _: Invocation, metrics: dict[str, float], dead_letters: list[MessageBody]
    ) -> None:
        changes = alarms.update_alarms(self._services, metrics, dead_letters)
        try:
            alarms.send_alarm_changes(self._services, changes)
        except Exception as error:  # if the task failed, the supervisor would add `metrics` a second time
            report_unexpected_error(self._services, error)

    def recover_orders(
        self,
        invocation: Invocation,
        process_ids: list[str],
        order_ids: list[str] | None,
        encoded_completions: list[bytes],
    ) -> None:
        for encoded_completion in encoded_completions:
            store_completion(self._services, decode_completion(encoded_completion), invocation, None)
        horizon_seconds = max(MAX_DELAY_SECONDS, *self._config.timeouts.values()) + limits.MINUTE
        recovery.recover_orders(
            self._services, self._config.data_directory, process_ids, order_ids, horizon_seconds
        )

    def find_obsolete_executions(self, _: Invocation, order_ids: dict[str, str]) -> list[str]:
        """`order_ids` maps process ids to the orders that they run. Returns process ids."""
        return [
            process_id
            for process_id, order_id in order_ids.items()
            if recovery.is_execution_obsolete(self._services, order_id, process_id)
        ]

    def __call__(
        self, method: str, invocation: Invocation, arguments: tuple[object, ...], encoded_item: bytes | None
    ) -> object:
        if isinstance(table := self._services.table, GroupCommitTable):
            table.prefetched_item = decode_item(encoded_item) if encoded_item else None
        run_task: Callable[..., Any] = getattr(self, method)
        try:
            return run_task(invocation, *arguments)
        except Exception as error:
            report_unexpected_error(self._services, error)
            return Unconfirmed(f"The task {method} failed with {type(error).__name__}")


def run_worker_process(config: ServerConfig, process_id: str, connections: list[Channel]) -> None:
    try:
        initialize_child(config, process_id, connections)
        if sys.platform != "win32":
            with suppress(OSError):  # a sandbox may forbid it
                os.nice(_NICENESS)
        control, *call_connections = connections
        client = WorkerClient(control, call_connections, exit_process)
        run_task = TaskRunner(config, client)
        while True:
            if (message := control.receive_object()) == STOP_MESSAGE:
                continue  # it was for the task that has ended
            method, deadline, is_exclusive, may_hand_off, arguments, encoded_item = message
            invocation = Invocation(
                deadline, lease_prefix=process_id, is_exclusive=is_exclusive, may_hand_off=may_hand_off
            )
            start_watchdog(max(0.001, deadline - time.time()))
            result = run_task(method, invocation, arguments, encoded_item)
            stop_watchdog()
            control.send_object(("finish_task", (result,), client.pop_deferred_metrics()))
    except (EOFError, ConnectionError):
        pass
    except BaseException as error:
        log.log_failure("A worker process failed", error, local=config.settings.local)
    exit_process()
