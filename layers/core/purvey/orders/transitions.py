"""The state transitions, the timeline, and the record updates that several rules share."""

from msgspec.structs import replace

from purvey.orders import limits, outbox
from purvey.orders.commands import Command, Refused, Select
from purvey.orders.record import (
    CancelRequest,
    Failure,
    Job,
    JobName,
    Record,
    State,
    TimelineEntry,
    Value,
    truncate_text,
)

TRANSITIONS: dict[State, dict[State, str]] = {
    "working": {"proposing": "propose", "completed": "complete", "failed": "fail", "cancelled": "cancel"},
    "proposing": {"selected": "select", "failed": "fail", "cancelled": "cancel"},
    "selected": {"proposing": "withdraw", "completed": "complete", "failed": "fail", "cancelled": "cancel"},
    "completed": {},
    "failed": {},
    "cancelled": {},
}

# A long outage repeats these event types, so the older ones are replaced by a count.
_REPEATING_EVENT_TYPES = frozenset({"send_failed", "crashed", "postponed"})
_OMITTED = "omitted"


def transition_to(order: Record, target_state: State) -> None:
    if target_state not in TRANSITIONS[order.state]:
        raise RuntimeError(f"Invalid state transition from {order.state} to {target_state}")
    order.state = target_state


def append_timeline_entry(order: Record, now: float, actor: str, event_type: str, detail: str = "") -> None:
    detail = detail and truncate_text(detail, limits.MAX_TIMELINE_DETAIL_LENGTH)
    order.timeline.append(TimelineEntry(int(now), actor, event_type, detail))
    if event_type in _REPEATING_EVENT_TYPES:
        _omit_old_repeats(order)


def _omit_old_repeats(order: Record) -> None:
    """Remove half of the repeating entries at a time, because a removal renumbers the stored rows."""
    timeline = order.timeline
    indexes = [index for index, entry in enumerate(timeline) if entry.event_type in _REPEATING_EVENT_TYPES]
    if len(indexes) <= limits.MAX_REPEATING_TIMELINE_ENTRIES:
        return
    # The first is kept: it shows when the failures began.
    removed = indexes[1 : len(indexes) // 2]
    marker = TimelineEntry(timeline[removed[0]].at, "purvey", _OMITTED, "0")
    for removed_index in reversed(removed):
        del timeline[removed_index]
    index = next((index for index, entry in enumerate(timeline) if entry.event_type == _OMITTED), None)
    if index is None:
        timeline.insert(index := removed[0], marker)
    timeline[index] = replace(timeline[index], detail=str(int(timeline[index].detail) + len(removed)))


def make_refusal(order: Record, code: str, message: str) -> Refused:
    return Refused(code, message, order.state)


def require_open(order: Record) -> None:
    if order.has_ended:
        raise make_refusal(order, "ended", f"The order is already {order.state}, and can no longer change.")


def require_outbox_capacity(order: Record) -> None:
    if len(order.outbox) >= limits.MAX_UNSENT_EVENTS:
        message = f"{len(order.outbox)} events are waiting to be sent. Resend or dismiss them first."
        raise make_refusal(order, "too_many_events", message)


def find_leased_job(order: Record, lease_id: str | None) -> JobName | None:
    for name, job in order.jobs.items():
        if job.lease and job.lease.id == lease_id:
            return name
    return None


def close_input_request(order: Record) -> None:
    if request := order.pending_input:
        request.status = "closed"


def revoke_jobs(order: Record, command: Command | None = None) -> None:
    """Remove the work and cancellation jobs, so that a running worker's next write is refused."""
    order.held = order.irreversible = None
    close_input_request(order)
    for name in ("work", "stop"):
        job = order.jobs.pop(name, None)
        if (
            job
            and job.lease
            and order.action_snapshot.on_cancel
            and job.lease.id != (command and command.lease_id)
        ):
            order.revoked_leases.append(job.lease)


def hold_order(order: Record, now: float, reason: str) -> None:
    order.held = truncate_text(reason, limits.MAX_TIMELINE_DETAIL_LENGTH)
    if job := order.jobs.get("work"):
        job.lease = None
    append_timeline_entry(order, now, "purvey", "held", reason)
    outbox.publish_to_subscribers(order, "order.held", now)


def _end_order(order: Record, state: State, now: float, command: Command | None, detail: str) -> None:
    transition_to(order, state)
    order.ended_at = now
    revoke_jobs(order, command)
    outbox.discard_events(order, lambda event: outbox.is_task_event(order, event))
    append_timeline_entry(order, now, command.actor if command else "purvey", state, detail)
    outbox.publish_to_subscribers(order, "order.ended", now)


def end_completed(order: Record, now: float, command: Command, result: Value) -> None:
    order.result = result
    _end_order(order, "completed", now, command, "")
    order.revoked_leases = []
    # The response that is about to be sent holds the result. A waiting request reports that separately.
    is_sync_in_time = (
        order.action_snapshot.mode == "sync" and command.lease_id is not None and now < order.deadline_at
    )
    if (is_sync_in_time or isinstance(command, Select)) and not order.waiting_requests:
        order.result_status = "returned"


def end_failed(order: Record, now: float, command: Command | None, failure: Failure) -> None:
    order.failure = failure
    _end_order(order, "failed", now, command, failure.message)
    outbox.publish_task_event(order, "failed", now)


def end_cancelled(order: Record, now: float, command: Command, request: CancelRequest) -> None:
    _end_order(order, "cancelled", now, command, request.reason)
    schedule_cleanup(order, now, request)


def schedule_cleanup(order: Record, now: float, request: CancelRequest) -> None:
    order.cancel = request
    if order.action_snapshot.on_cancel:
        order.jobs["tidy"] = Job(now)


def begin_phase(order: Record, selected_index: int | None, command: Command) -> None:
    """Reset the per-selection state: each selection has its own steps and its own commit."""
    revoke_jobs(order, command)
    order.selected_index = selected_index
    order.committed = False
    order.cancel = order.progress = order.supplied_step = None
    order.steps, order.sleeps = {}, {}
    order.step_errors, order.divergence = {}, None
