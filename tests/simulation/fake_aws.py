"""AWS as template.yaml configures it: function timeouts, queue redelivery and the reconciler schedule."""

import math
from itertools import count

from greenlet import getcurrent
from msgspec.structs import replace

from purvey.bootstrap import senders
from purvey.engine import dispatcher, reconciler, worker
from purvey.engine.ports import Conflict, Unavailable, Unconfirmed
from purvey.engine.services import Invocation
from purvey.persistence.memory import MemoryBucket, MemoryMetrics, MemoryTable
from tests.simulation.ports import Process, ProcessKilled
from tests.simulation.releases import BrokenDeployError

BASE_URL = "https://supplier.test"
TIMEOUTS = {"intake": 28, "desk": 28, "poll": 28, "stream": 600, "worker": 900, "courier": 60, "sweeper": 55}
# (visibility timeout in seconds, maximum receive count) by queue.
QUEUES = {"work": (1080, 5), "callbacks": (360, 500), "notices": (360, 500)}
CRASHED = object()


class FakeAws:
    def __init__(self, simulation, release):
        self._simulation = simulation
        self._scheduler = simulation.scheduler
        self.release = release
        self.table = MemoryTable()
        self.bucket = MemoryBucket()
        self.metrics = MemoryMetrics()
        self.secret = {}
        self.dead_letters = []
        self.down_until = 0
        self.skew_seconds = simulation.random.choice((0, 0, 0.3, 4))
        self.process_numbers = count(1)
        self._warm = {function: [] for function in TIMEOUTS}
        self._previous_due_at = {}
        self._reconcile_at = math.inf
        self._grants_exclusion = simulation.seed % 3 == 0  # as the only server on a database does
        self._exclusive_processes = {}  # names by item key, until the process has written that item
        self._started_keys = set()

    def invoke_function(self, function, trace, handler, *arguments):
        """Returns what `handler(services, *arguments, invocation)` returns, or CRASHED."""
        warm = self._warm[function]
        if warm and warm[-1].release is self.release:
            process = warm.pop()
        else:
            process = Process(self._simulation, function)
            if process.skew:
                self._simulation.faults.counts["process with a skewed clock"] += 1
        current = getcurrent()
        current.process, process.trace = process, trace
        process.changed_order = process.had_effect = False
        process.started_at, process.killed_at = self._scheduler.now, self._scheduler.now + TIMEOUTS[function]
        try:
            result = handler(
                process.services, *arguments, Invocation(process.killed_at + process.skew, BASE_URL)
            )
        except ProcessKilled:
            return CRASHED
        except (Unavailable, Unconfirmed, BrokenDeployError):
            result = CRASHED
        finally:
            current.process = None
        if process.release is self.release:
            warm.append(process)
        return result

    def put(self, writer, trace, item, expected_version, entries=()):
        """Returns the conflict, if any: a write that is applied late has no caller to raise it to."""
        due_at = self.table.due_at.get(item.key)
        try:
            self.table.put(item, expected_version=expected_version, entries=entries)
        except Conflict as conflict:
            self._simulation.coverage["version conflict"] += 1
            return conflict.with_traceback(None)
        self._previous_due_at[item.key] = due_at
        if self._exclusive_processes.get(item.key) == writer:
            self._exclusive_processes.pop(item.key, None)
        if item.due_at is not None:
            self._schedule_reconciler(item.due_at)
        if item.index_entry:
            self._simulation.on_item_stored(writer, self._simulation.traces_by_key.get(item.key, trace), item)
        return None

    def delete(self, writer, trace, key, version):
        try:
            self.table.delete(key, version=version)
        except Conflict as conflict:
            return conflict.with_traceback(None)
        if key in self._simulation.traces_by_key:
            self._simulation.on_item_deleted(writer, self._simulation.traces_by_key[key])
        return None

    def list_stale_due_keys(self, until, limit):
        """The index as it was before each item's last write."""
        return [key for key, at in self._previous_due_at.items() if at is not None and at <= until][:limit]

    def enqueue_messages(self, messages):
        should_inject, next_random = self._simulation.faults.should_inject, self._simulation.random.random
        for queue_message in messages:
            if queue_message.queue == "dead_callbacks":
                self.dead_letters.append(queue_message.body)
            elif not should_inject("message lost"):
                for _ in range(1 + should_inject("message repeated")):
                    delay = (
                        next_random() ** 3 * 300 if should_inject("message late") else next_random() * 0.05
                    )
                    self._scheduler.schedule(
                        queue_message.delay_seconds + delay,
                        self._receive_message,
                        queue_message.queue,
                        queue_message.body,
                    )

    def redrive_dead_letters(self):
        while self.dead_letters:
            self._simulation.coverage["dead-letter message redriven"] += 1
            self._scheduler.schedule(
                self._simulation.random.random(), self._receive_message, "callbacks", self.dead_letters.pop()
            )

    def run_reconciler(self):
        return self.invoke_function("sweeper", None, reconciler.reconcile_due_items)

    def _receive_message(self, queue, message, receive_count=1):
        visibility_timeout, max_receive_count = QUEUES[queue]
        visible_at = self._scheduler.now + visibility_timeout
        is_order = not message.order_id.startswith(("bot#", "conversation#"))
        trace = self._simulation.traces_by_key["order#" + message.order_id] if is_order else None
        if queue == "work":
            if "order#" + message.order_id in self._exclusive_processes:
                self._scheduler.schedule(1, self._receive_message, queue, message, receive_count)
                return
            retry_delay = self.invoke_function("worker", trace, self._run_job, message)
        else:
            retry_delay = self.invoke_function("courier", trace, dispatcher.dispatch_events, senders, message)
        if retry_delay is CRASHED:
            retry_delay = visible_at - self._scheduler.now
        if retry_delay is not None and receive_count < max_receive_count:
            self._scheduler.schedule(retry_delay, self._receive_message, queue, message, receive_count + 1)

    def _run_job(self, services, message, invocation):
        key = "order#" + message.order_id
        if not self._grants_exclusion or key in self._started_keys:
            return worker.run_due_job(services, message, invocation, senders)
        self._started_keys.add(key)
        self._exclusive_processes[key] = getcurrent().process.name
        try:
            return worker.run_due_job(services, message, replace(invocation, is_exclusive=True), senders)
        finally:
            self._exclusive_processes.pop(key, None)

    def _schedule_reconciler(self, due_at):
        """Simulates only the minutes in which an item is due, so that a month of virtual time is fast."""
        minute = (max(due_at + 15, self._scheduler.now) // 60 + 1) * 60
        if minute < self._reconcile_at:
            self._reconcile_at = minute
            self._scheduler.schedule(minute - self._scheduler.now, self._run_scheduled_reconciler, minute)

    def _run_scheduled_reconciler(self, minute):
        if minute != self._reconcile_at:
            return
        self._reconcile_at = math.inf
        if (due_at := min(self.table.due_at.values(), default=None)) is None:
            return
        self._schedule_reconciler(max(due_at, minute))
        if due_at < minute and not self._simulation.faults.should_inject("reconciler run skipped"):
            self.run_reconciler()
