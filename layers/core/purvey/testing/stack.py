"""The whole stack in memory: the real engine, with its queues and reconciler driven by a virtual clock."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from random import Random

from purvey.admin import notifications, webhooks
from purvey.engine import bot_backlog, dispatcher, reconciler, serialization, worker
from purvey.engine.active_services import activate_services
from purvey.engine.operator_service import OperatorService
from purvey.engine.ports import Entry, Item
from purvey.engine.secrets import Secrets
from purvey.engine.services import Invocation, Services, Settings
from purvey.markets.relay import callbacks as relay_callbacks
from purvey.markets.slashx import callbacks as slashx_callbacks
from purvey.orders import limits
from purvey.orders.messages import QueueMessage
from purvey.orders.record import Record
from purvey.persistence.memory import (
    MemoryBucket,
    MemoryHttp,
    MemoryMetrics,
    MemoryQueues,
    MemoryTable,
    VirtualClock,
)
from purvey.supplier.app import Supplier
from purvey.supplier.secrets import set_secret_lookup

_MAX_CLOCK_LAG_SECONDS = 10
BASE_URL = "https://supplier.test"
RELAY_URL = "https://relay.test"
_WORKER_TIMEOUT_SECONDS = 900
# Not imported from purvey.bootstrap, which is in a higher import layer.
_SENDERS: dispatcher.Senders = {
    "relay": relay_callbacks.send_callback,
    "slashx": slashx_callbacks.send_callback,
    "webhook": webhooks.send_webhook,
    "notice": notifications.send_notification,
}


class Crash(BaseException):
    """Simulates process termination. `except Exception` does not catch it."""


class _CrashingTable(MemoryTable):
    """Raises Crash once, after the step or action named `crash_in` ran and before its result is stored."""

    crash_in: str | None = None
    decode_item: Callable[[Item], Record]

    def put(self, item: Item, *, expected_version: str | None, entries: Sequence[Entry] = ()) -> None:
        stored = self.items.get(item.key)
        if self.crash_in and item.index_entry and stored and stored.version == expected_version:
            before, after = self.decode_item(stored), self.decode_item(item)
            has_run = "work" in before.jobs and before.jobs["work"].lease and "work" not in after.jobs
            has_returned = has_run and before.action == self.crash_in and after.timeline[-1].actor == "code"
            if has_returned or self.crash_in in after.steps.keys() - before.steps.keys():
                self.crash_in = None
                raise Crash
        super().put(item, expected_version=expected_version, entries=entries)


class MemoryStack:
    def __init__(self, app: Supplier, secrets: dict[str, str]) -> None:
        self.deploy_app(app)
        self.secrets = secrets
        # Starts at the real time, because back ends compare an order's deadline with the real clock.
        self.clock = VirtualClock(float(math.ceil(time.time())))
        self.clock.on_sleep = self._run_messages
        self.table = _CrashingTable()
        self.queues = MemoryQueues(self.clock)
        self.bucket = MemoryBucket(self.clock)
        self.table.decode_item = self._decode_item
        self.http = MemoryHttp()
        self.metrics = MemoryMetrics()
        self.services = Services(
            table=self.table,
            queues=self.queues,
            bucket=self.bucket,
            http=self.http,
            clock=self.clock,
            random=Random(),
            metrics=self.metrics,
            secrets=Secrets(lambda: dict(self.secrets), self.clock),
            settings=Settings(RELAY_URL, frozenset({"slashx.test"}), allows_loopback_http=True, local=True),
            load_app=self._load_app,
        )
        self._reconciled_at = self.clock.time
        self._load_app()

    def deploy_app(self, app: Supplier) -> None:
        """Replace the supplier's code. Open orders continue under `app`."""
        app.validate_definitions()
        self.app = app

    def now(self) -> float:
        if self.clock.now() < time.time() - _MAX_CLOCK_LAG_SECONDS:  # slow real calls, or a debugger pause
            self.clock.time = float(math.ceil(time.time()))
        return self.clock.now()

    def invocation(self, seconds: float = 29) -> Invocation:
        return Invocation(self.now() + seconds, BASE_URL)

    def advance(self, seconds: float, while_busy: bool = False) -> None:
        """Advance the clock by `seconds`; with `while_busy`, only while an order has jobs or events."""
        end_time = self.clock.time + seconds
        while (
            next_at := min(self._get_next_message_time(), reconcile_at := self._get_next_reconcile_time())
        ) <= end_time:
            if while_busy and next_at > self.clock.time and not self._has_pending_work():
                return
            self.clock.time = max(self.clock.time, next_at)
            if next_at == reconcile_at:
                self._reconciled_at = self.clock.time
                reconciler.reconcile_due_items(self.services, self.invocation(60))
            else:
                self._handle_message(self.queues.pop_next())
        if not while_busy or self._has_pending_work():
            self.clock.time = max(self.clock.time, end_time)
        if not while_busy:  # the skipped reconciler runs would have done this
            reconciler.delete_expired_data(self.services)

    def _load_app(self) -> Supplier:
        set_secret_lookup(lambda name: self.services.secrets.get_entries(0).get(name))
        activate_services(self.services)
        return self.app

    def _decode_item(self, item: Item) -> Record:
        """Bypasses the ports, so that the stack's own reads are neither counted nor failed by a test."""
        return serialization.from_item(item, lambda keys: [self.bucket.objects[key] for key in keys])

    def _has_pending_work(self) -> bool:
        if any(key.startswith(bot_backlog.KEY_PREFIX) for key in self.table.due_at):
            return True
        due_items = (self.table.items[key] for key in self.table.due_at)
        records = (self._decode_item(item) for item in due_items if item.index_entry)
        return any(
            record.jobs.keys() - ({"work"} if record.held or record.pending_input else set())
            or any(
                not event.dead_lettered
                for event in record.outbox
                if record.state != "selected" or event.destination != "relay"
            )
            for record in records
        )

    def _get_next_message_time(self) -> float:
        return self.queues.pending[0][0] if self.queues.pending else math.inf

    def _get_next_reconcile_time(self) -> float:
        """Skip reconciler runs that would find no overdue item, so that long durations run quickly."""
        overdue_at = min(self.table.due_at.values(), default=math.inf) + reconciler.GRACE_SECONDS
        return max(overdue_at, self._reconciled_at + limits.MINUTE)

    def _run_messages(self, end_time: float) -> None:
        while self._get_next_message_time() <= end_time:
            self.clock.time = max(self.clock.time, self._get_next_message_time())
            self._handle_message(self.queues.pop_next())

    def _handle_message(self, queue_message: QueueMessage) -> None:
        with suppress(Crash):
            if queue_message.queue == "work":
                worker.run_due_job(
                    self.services, queue_message.body, self.invocation(_WORKER_TIMEOUT_SECONDS)
                )
            elif retry_delay := dispatcher.dispatch_events(
                self.services, _SENDERS, queue_message.body, self.invocation(60)
            ):
                self.queues.enqueue_with_delay(queue_message, retry_delay)


class OrderOperator:
    """The operations of `OperatorService`, with `order_id` bound."""

    def __init__(self, operator_service: OperatorService, order_id: str) -> None:
        self._operator_service = operator_service
        self._order_id = order_id

    def __getattr__(self, operation: str) -> "partial[Record]":
        return partial(getattr(self._operator_service, operation), self._order_id)
