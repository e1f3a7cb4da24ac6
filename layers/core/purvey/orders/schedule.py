"""Computes when an order next needs a worker, the dispatcher or the reconciler."""

import hashlib
import math

from msgspec import Struct

from purvey.orders import limits, outbox
from purvey.orders.messages import MAX_DELAY_SECONDS, MessageBody, QueueMessage, QueueName
from purvey.orders.record import JobName, Record

_JOBS_BY_PRIORITY: tuple[JobName, ...] = ("stop", "tidy", "work")


def get_runnable_jobs(order: Record) -> dict[JobName, float]:
    """Return the due time of each job that is neither blocked nor leased, highest priority first."""
    jobs = order.jobs
    return {
        name: jobs[name].due_at
        for name in _JOBS_BY_PRIORITY
        if name in jobs and not jobs[name].lease and not _is_blocked(order, name)
    }


def _is_blocked(order: Record, name: JobName) -> bool:
    if name == "stop":  # try_cancel needs the result that a running `once` step is about to store
        return is_irreversible_running(order) and order.action_snapshot.execution_policy == "steps"
    if name == "tidy":
        return bool(order.revoked_leases)
    return bool(order.held) or "stop" in order.jobs


def is_running(order: Record) -> bool:
    return "work" in order.jobs and order.jobs["work"].lease is not None


def is_irreversible_running(order: Record) -> bool:
    return order.irreversible is not None and is_running(order)


def get_deadline(order: Record) -> float | None:
    """Return the deadline, or None if none applies: ended, sync, or committed and either held or running."""
    if (
        order.has_ended
        or order.action_snapshot.mode == "sync"
        or (order.committed and (order.held or is_running(order)))
    ):
        return None
    return order.deadline_at


def get_abandonment_time(order: Record) -> float | None:
    """Return when a waiting connection times out and its user is refunded, if the order is cancellable."""
    if not order.waiting_requests or order.has_ended or order.committed:
        return None
    return min(
        (
            request.waits_until
            for request in order.waiting_requests
            if request.waits_until and not request.answer
        ),
        default=None,
    )


def is_abandoned(order: Record, now: float) -> bool:
    return (abandoned_at := get_abandonment_time(order)) is not None and abandoned_at <= now


def get_write_off_time(order: Record) -> float | None:
    """Return when completed work counts as unpaid, if the market has no result and no callback is pending."""
    if order.result is None or order.result_status or not order.has_side_effects:
        return None
    if any(order.carries_result(event) for event in order.outbox):
        return None
    return (order.ended_at or 0) + limits.RESULT_PICKUP_SECONDS


def get_expiry_time(order: Record) -> float | None:
    if order.ended_at is None or order.jobs or order.outbox:
        return None
    if order.open_incidents or get_write_off_time(order) is not None:
        return None
    return max(order.ended_at, order.reported_at or 0) + order.action_snapshot.retention_seconds


def get_next_due_time(order: Record) -> float | None:
    """Return the earliest time at which a job, event, lease or deadline needs processing."""
    times = [
        *get_runnable_jobs(order).values(),
        *[job.lease.until for job in order.jobs.values() if job.lease],
        *[lease.until for lease in order.revoked_leases],
        *[
            event.lease.until if event.lease else event.due_at
            for event in outbox.get_head_events(order).values()
        ],
        get_deadline(order),
        get_abandonment_time(order),
        get_write_off_time(order),
        get_expiry_time(order) if order.has_objects else None,  # the table's TTL would orphan the objects
    ]
    due_times = [time for time in times if time is not None]
    if order.reconciled_at is not None:
        reconciled_at = order.reconciled_at
        due_times = [
            time if time > reconciled_at else reconciled_at + limits.RECONCILE_INTERVAL_SECONDS
            for time in due_times
        ]
    return min(due_times, default=None)


class Task(Struct, frozen=True):
    name: str  # of a job, or an event's id
    destination: str | None  # of an event
    due_at: float


def list_tasks(order: Record) -> list[Task]:
    job_tasks = [Task(name, None, time) for name, time in get_runnable_jobs(order).items()]
    return job_tasks + [
        Task(event.id, destination, event.due_at)
        for destination, event in outbox.get_head_events(order).items()
        if not event.lease
    ]


def build_queue_messages(order: Record, tasks: list[Task], now: float) -> list[QueueMessage]:
    """Build the messages for `tasks`. A task beyond `MAX_DELAY_SECONDS` is left to the reconciler."""
    return [
        QueueMessage(
            _select_queue(order, task),
            MessageBody(order.id, task.destination),
            max(0, math.ceil(round(task.due_at - now, 3))),
            _compute_group_id(order, task.destination or task.name),
        )
        for task in tasks
        if task.due_at - now <= MAX_DELAY_SECONDS
    ]


def _select_queue(order: Record, task: Task) -> QueueName:
    if task.destination is None:
        return "work"
    return "callbacks" if task.destination == order.market else "notices"


def _compute_group_id(order: Record, job_or_destination: str) -> str:
    """One group for each customer and job, so that try_cancel does not wait behind that customer's work."""
    return hashlib.sha256(f"{job_or_destination}\n{order.customer.user}".encode()).hexdigest()[:16]
