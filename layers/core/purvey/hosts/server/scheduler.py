"""Turns queue messages and timers into tasks, and runs them in worker processes."""

import heapq
import itertools
import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import astuple

from purvey.engine.log import logger
from purvey.engine.ports import Unavailable, Unconfirmed
from purvey.engine.serialization import make_order_key
from purvey.engine.services import Invocation
from purvey.hosts.server import data_directory
from purvey.hosts.server.config import ServerConfig
from purvey.hosts.server.group_commit import GroupCommitter
from purvey.hosts.server.handoffs import Handoff, HandoffTracker
from purvey.hosts.server.metrics import MetricStore
from purvey.hosts.server.process_pool import Child, ProcessPool
from purvey.hosts.server.task_queue import FairQueue, StartLimiter, Task
from purvey.orders.messages import MessageBody, QueueMessage

RECONCILE_INTERVAL_SECONDS = 10
MAX_SYNC_SLOTS = 64  # each is a connection that the web process receives when it starts
_RECENT_JOBS_PER_CORE = 4
_RECENT_JOB_SECONDS = 0.1
_IDLE_SECONDS = 0.003  # without a message from any child, which shows that the running jobs are slow
_RETRY_DELAY_SECONDS = 5
_EXCLUSION_RETRY_SECONDS = 0.1
_JOB_FAILURES_BEFORE_ALARM = 5  # the maxReceiveCount of WorkQueue
_IDLE_TIMEOUT_SECONDS = 30
_MIN_SYNC_TIMEOUT_SECONDS = 5
_MIN_AGE_FOR_CANCEL_CHECK_SECONDS = 2


def _send_task(worker: Child, task: Task, may_hand_off: bool, item: object) -> None:
    """`item` is the reply to a read of the task's order. Without it, the worker reads the order itself."""
    with suppress(OSError):  # the supervisor detects the worker's death by end of file
        encoded_item = item if isinstance(item, bytes) else None
        worker.connections[0].send_object(
            (task.method, task.deadline, task.is_exclusive, may_hand_off, task.arguments, encoded_item)
        )


class Scheduler:
    """Its queues are in memory. The table is the source of truth, and `recover_orders` rebuilds them."""

    def __init__(
        self, config: ServerConfig, pool: ProcessPool, metrics: MetricStore, committer: GroupCommitter
    ) -> None:
        self.config = config
        self.is_draining = False  # no async order's code starts
        self.is_stopped = False  # only maintenance tasks start
        self.sync_slot_count = min(config.worker_count, MAX_SYNC_SLOTS)
        self.reconciled_at = time.monotonic()
        # Separate queues, so that slow work delays no callback, and a slow webhook delays no market.
        self.queues = {
            "maintenance": FairQueue(3),
            "sync": FairQueue(self.sync_slot_count),
            "callbacks": FairQueue(16),
            "notices": FairQueue(4),
            "work": FairQueue(config.worker_count),
        }
        self.handoffs = HandoffTracker(pool, self._recover_handoffs)
        self._pool = pool
        self._committer = committer
        self._job_limiter = StartLimiter(
            _RECENT_JOBS_PER_CORE * (os.process_cpu_count() or 1), _RECENT_JOB_SECONDS
        )
        self._is_job_limited = False  # the limiter may be keeping a queued job from starting
        self._metrics = metrics
        self._idle_workers: list[Child] = []  # a stack, so that surplus workers stay idle and are stopped
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        self._timer_ids = itertools.count()
        self._recovering_process_ids: set[str] = set()
        self._spawn_allowed_at = 0.0
        self._unsaved_dead_letters: list[MessageBody] = []

    def call_later(self, delay_seconds: float, callback: Callable[[], object]) -> None:
        heapq.heappush(self._timers, (time.monotonic() + delay_seconds, next(self._timer_ids), callback))

    def get_next_delay(self) -> float:
        """Return the seconds until a timer is due or a task may start."""
        timer_delay = max(0, self._timers[0][0] - time.monotonic()) if self._timers else math.inf
        return min(timer_delay, _IDLE_SECONDS) if self._is_job_limited else timer_delay

    def run_due_timers(self) -> None:
        now = time.monotonic()
        while self._timers and self._timers[0][0] <= now:
            heapq.heappop(self._timers)[2]()

    def start_maintenance(self) -> None:
        self.restore_messages()
        self.call_later(1, self._reconcile_items)  # after the scan, in the same worker
        self._monitor_workers()

    def restore_messages(self) -> None:
        self._recover_orders(self._find_dead_process_ids(), None)

    def enqueue_messages(self, messages: Sequence[QueueMessage], *, is_from_request: bool = False) -> None:
        for message in messages:
            if message.queue in self.queues:
                # Never after a failure or a recovery: a crash is counted only once the lease is stored.
                is_exclusive = is_from_request and message.queue == "work" and self.config.is_only_server
                self._enqueue_message(message, message.delay_seconds, is_exclusive=is_exclusive)
            else:  # a dead-lettered event stays in its order, so only the alarm needs its message
                self._unsaved_dead_letters.append(message.body)

    def _enqueue_message(
        self,
        message: QueueMessage,
        delay_seconds: float,
        failure_count: int = 0,
        *,
        is_exclusive: bool = False,
    ) -> None:
        if delay_seconds > 0:
            self.call_later(delay_seconds, partial(self._enqueue_message, message, 0, failure_count))
            return
        method, function = (
            ("run_job", "worker") if message.queue == "work" else ("dispatch_events", "courier")
        )
        queue, body = self.queues[message.queue], message.body
        on_finished = partial(self._redeliver_message, message, failure_count)
        timeout_seconds = self.config.timeouts[function]
        task = Task(
            method, astuple(body), timeout_seconds, queue, on_finished, body.order_id, message.group_id, body
        )
        task.is_exclusive = is_exclusive
        queue.add_task(task)

    def _redeliver_message(
        self, message: QueueMessage, failure_count: int, result: int | Exception | None
    ) -> None:
        if isinstance(result, Exception):
            if message.queue == "work" and failure_count + 1 >= _JOB_FAILURES_BEFORE_ALARM:
                self._metrics.record_metrics({"RepeatedJobFailures": 1})
            self._enqueue_message(message, _RETRY_DELAY_SECONDS, failure_count + 1)
        elif result is not None:
            self._enqueue_message(message, result)

    def accept_sync_order(
        self, reply: Callable[[object], None], order_id: str, request: object, invocation: Invocation
    ) -> None:
        timeout_seconds, queue = invocation.deadline - time.time(), self.queues["sync"]
        if timeout_seconds < min(_MIN_SYNC_TIMEOUT_SECONDS, self.config.timeouts["intake"] / 2):
            self._metrics.record_metrics({"Throttles": 1})
            reply(Unavailable(f"All {self.sync_slot_count} workers for sync orders were busy"))
            return
        arguments = (request, invocation)
        queue.add_task(Task("accept_order", arguments, timeout_seconds, queue, reply, order_id, order_id))

    def start_tasks(self, *, is_server_idle: bool = False) -> None:
        self._is_job_limited = False
        for name, queue in self.queues.items():
            if not queue or (self.is_stopped and name != "maintenance"):
                continue
            if name != "work":
                while (task := queue.start_next_task()) and (worker := self._assign_worker(task)):
                    _send_task(worker, task, False, None)
            elif not self.is_draining:
                self._start_jobs(queue, is_server_idle)

    def _start_jobs(self, queue: FairQueue, is_server_idle: bool) -> None:
        while self._job_limiter.may_start(is_server_idle=is_server_idle):
            is_server_idle = False
            if (task := queue.start_next_task()) is None:
                return
            if running_tasks := self._list_running_tasks(task.order_id):
                task.is_exclusive = False
            if any(running_task.is_exclusive for running_task in running_tasks):
                queue.release_slot(task)
                self.call_later(_EXCLUSION_RETRY_SECONDS, partial(queue.add_task, task))
                continue
            if (worker := self._assign_worker(task)) is None:
                return
            self._job_limiter.add_task(task)
            send_task = partial(_send_task, worker, task, self.handoffs.prepare_handoff(self.config))
            if task.order_id and self.config.uses_group_commit:
                self._committer.add_read(send_task, make_order_key(task.order_id))
            else:
                send_task(None)
        self._is_job_limited = True

    def _assign_worker(self, task: Task) -> Child | None:
        """If no worker can be started, `task` is queued again."""
        if worker := self._get_idle_worker():
            worker.task, worker.changed_at = task, time.monotonic()
            task.deadline = time.time() + task.timeout_seconds
        else:
            task.queue.release_slot(task)
            task.queue.add_task(task)
        return worker

    def _list_running_tasks(self, order_id: str | None) -> list[Task]:
        tasks = [child.task for child in self._pool.children.values()]
        tasks += [handoff.task for handoff in self.handoffs.pending.values()]
        return [task for task in tasks if task and task.order_id == order_id]

    def _get_idle_worker(self) -> Child | None:
        if self._idle_workers:
            return self._idle_workers.pop()
        if time.monotonic() >= self._spawn_allowed_at:
            try:
                return self._pool.start_worker_process(self.config)
            except (OSError, EOFError) as error:  # out of memory, processes or file descriptors
                logger.error("Starting a worker process failed: %s", error)
                self._spawn_allowed_at = time.monotonic() + 1
        return None

    def finish_task(self, worker: Child, result: object) -> None:
        self._idle_workers.append(worker)
        task = self._release_task(worker)
        if isinstance(result, bytes):
            self.handoffs.add_handoff(Handoff(task, result))
        else:
            task.on_finished(result)

    def _release_task(self, worker: Child) -> Task:
        task, worker.task, worker.changed_at = worker.task, None, time.monotonic()
        assert task
        task.queue.release_slot(task)
        self._job_limiter.remove_task(task)
        return task

    def remove_worker(self, worker: Child, cause: str | None = None) -> None:
        """Kill `worker` if it is alive, and end its leases. `cause` is logged as an error."""
        self._pool.kill_child(worker)
        if (task := worker.task) is None:
            self._idle_workers.remove(worker)
        else:
            if cause:
                logger.error("A worker process %s", cause, extra={"order_id": task.order_id})
                metric = "DispatcherDeaths" if task.method == "dispatch_events" else "WorkerDeaths"
                self._metrics.record_metrics({metric: int(not self.is_draining)})
            self._release_task(worker).on_finished(
                Unconfirmed(f"The worker process {cause or 'was stopped'}")
            )
        if task and task.order_id:
            self._recover_orders([worker.id], [task.order_id])
        elif not self.is_draining:  # otherwise the lock file tells a successor to look for lost messages
            data_directory.delete_process_lock(self.config.data_directory, worker.id)

    def remove_completion_process(self, cause: str) -> None:
        logger.error("The completion process %s", cause)
        self._metrics.record_metrics({"DispatcherDeaths": int(not self.is_draining)})
        self.handoffs.remove_process()

    def _recover_handoffs(self, process_ids: list[str], handoffs: list[Handoff]) -> None:
        order_ids = [order_id for handoff in handoffs if (order_id := handoff.task.order_id)]
        self._recover_orders(process_ids, order_ids, [handoff.encoded_completion for handoff in handoffs])

    def list_busy_workers(self) -> list[Child]:
        return [child for child in self._pool.children.values() if child.task]

    def list_order_workers(self) -> list[Child]:
        return [child for child in self._pool.children.values() if child.task and child.task.order_id]

    def _add_maintenance_task(
        self, method: str, *arguments: object, on_finished: Callable[[Any], object]
    ) -> None:
        queue = self.queues["maintenance"]
        # A scan of a long backlog may take minutes.
        timeout_seconds = self.config.timeouts["worker" if method == "recover_orders" else "sweeper"]
        queue.add_task(Task(method, arguments, timeout_seconds, queue, on_finished, group_id=method))

    def _recover_orders(
        self, process_ids: list[str], order_ids: list[str] | None, encoded_completions: Sequence[bytes] = ()
    ) -> None:
        arguments = process_ids, order_ids, encoded_completions

        def handle_result(result: object) -> None:
            if isinstance(result, Exception):
                self.call_later(_RETRY_DELAY_SECONDS, partial(self._recover_orders, *arguments))
            else:
                self._recovering_process_ids.difference_update(process_ids)

        self._recovering_process_ids.update(process_ids)
        self._add_maintenance_task("recover_orders", *arguments, on_finished=handle_result)

    def _find_dead_process_ids(self) -> list[str]:
        """Find the dead web processes, and the dead children of earlier supervisors."""
        directory = self.config.data_directory
        known_ids = self._pool.children.keys() | self._recovering_process_ids
        candidates = data_directory.list_process_ids(directory) - known_ids
        return [
            process_id for process_id in candidates if data_directory.is_process_dead(directory, process_id)
        ]

    def _reconcile_items(self) -> None:
        def handle_result(result: object) -> None:
            if not isinstance(result, Exception):
                self.reconciled_at = time.monotonic()
            self._update_alarms()  # a task of its own, so that it also follows a reconciler that was killed
            self.call_later(RECONCILE_INTERVAL_SECONDS, self._reconcile_items)

        if not self.is_draining:
            self._add_maintenance_task("reconcile_items", on_finished=handle_result)

    def flush_metrics(self) -> bool:
        """Before the server stops, save what the alarms have not received. Returns whether there is any."""
        if has_unsaved := bool(self._metrics.unsaved or self._unsaved_dead_letters):
            self._update_alarms()
        return has_unsaved

    def _update_alarms(self) -> None:
        metrics, dead_letters = dict(self._metrics.unsaved), self._unsaved_dead_letters
        self._metrics.unsaved.clear()
        self._unsaved_dead_letters = []

        def handle_result(result: object) -> None:
            if isinstance(result, Exception):
                self._metrics.add_unsaved_metrics(metrics)
                self._unsaved_dead_letters += dead_letters

        self._add_maintenance_task("update_alarms", metrics, dead_letters, on_finished=handle_result)

    def _monitor_workers(self) -> None:
        """Each second: enforce deadlines, and stop surplus workers and those of cancelled orders."""
        self.call_later(1, self._monitor_workers)
        now = time.monotonic()
        for worker in self._idle_workers[: None if self.is_draining else -1]:
            if now - worker.changed_at > _IDLE_TIMEOUT_SECONDS or self.is_draining:
                self.remove_worker(worker)
        if self.handoffs.is_overdue():
            self.remove_completion_process("exceeded its timeout")
        long_tasks: dict[str, Task] = {}
        for worker in self.list_busy_workers():
            assert worker.task
            if now - worker.changed_at > worker.task.timeout_seconds:
                self.remove_worker(worker, "exceeded its timeout")
            elif (
                worker.task.method == "run_job"
                and now - worker.changed_at > _MIN_AGE_FOR_CANCEL_CHECK_SECONDS
            ):
                long_tasks[worker.id] = worker.task
        if long_tasks and not len(self.queues["maintenance"]):
            order_ids = {process_id: task.order_id for process_id, task in long_tasks.items()}
            on_finished = partial(self._stop_obsolete_workers, long_tasks)
            self._add_maintenance_task("find_obsolete_executions", order_ids, on_finished=on_finished)
        if not self.is_draining and (process_ids := self._find_dead_process_ids()):
            self._recover_orders(process_ids, None)

    def _stop_obsolete_workers(self, tasks: dict[str, Task], process_ids: list[str] | Exception) -> None:
        for process_id in [] if isinstance(process_ids, Exception) else process_ids:
            if (worker := self._pool.children.get(process_id)) and worker.task is tasks[process_id]:
                logger.info("Stopping the code of an ended order", extra={"order_id": worker.task.order_id})
                self.remove_worker(worker)
