"""Rules for leases and steps, and for when the supplier's code pauses, raises or crashes."""

import msgspec

from purvey.orders import incidents, limits, outbox, schedule, transitions
from purvey.orders.commands import (
    BeginOnce,
    Command,
    Delegate,
    DiscardSteps,
    FinishJob,
    FinishOnce,
    Hold,
    HoldDiverged,
    MarkHasObjects,
    Pause,
    Postpone,
    Reconcile,
    RecordCrash,
    RecordTryCancelResult,
    ReleaseLease,
    SaveStep,
    Start,
)
from purvey.orders.record import CancelRequest, Divergence, Failure, IrreversibleSection, JobName, Record
from purvey.orders.rules import customer, delivery, inputs
from purvey.orders.transitions import append_timeline_entry

_RETRIES_EXHAUSTED = Failure("permanent", "服务暂时无法完成这个订单。")
_TIMED_OUT = Failure("permanent", "订单没有在期限内完成。")
_NO_PROPOSALS = Failure("not_available", "没有找到合适的方案。")
_EXECUTION_LIMIT_CAUSE = f"A test order runs at most {limits.MAX_TEST_EXECUTIONS} times"
_MAX_LISTED_STEPS = 3
_LEASE_EXPIRED_CAUSE = "The process died or ran out of time"
# What code raises for a value of the wrong shape. A retry with the same supplied result would fail again.
_DATA_ERROR_NAMES = frozenset(
    {"AttributeError", "IndexError", "Invalid", "KeyError", "TypeError", "ValidationError", "ValueError"}
)


def start_job(order: Record, command: Start, now: float) -> None:
    """Give the job `command.new_lease`, unless the job must not run now."""
    apply_timeouts(order, now)
    if (
        schedule.get_runnable_jobs(order).get(command.job, now + 1) > now
        or order.selected_index != command.selected_index
    ):
        return
    if command.job == "work" and not _begin_execution(order, command, now):
        return
    order.jobs[command.job].lease = command.new_lease
    order.input_snapshot = command.input_snapshot or order.input_snapshot


def _begin_execution(order: Record, command: Start, now: float) -> bool:
    job, accepted_policy = order.jobs["work"], order.action_snapshot.execution_policy
    job.code_changed = (
        bool(order.execution_count) and accepted_policy != command.execution_policy and not job.code_changed
    )
    if job.code_changed:
        transitions.hold_order(
            order,
            now,
            f"A deploy changed the action from {accepted_policy} to {command.execution_policy} code.",
        )
        return False
    order.action_snapshot.execution_policy = command.execution_policy
    if order.is_test and order.execution_count >= limits.MAX_TEST_EXECUTIONS:
        append_timeline_entry(order, now, "purvey", "crashed", _EXECUTION_LIMIT_CAUSE)
        _fail_or_hold(order, now, _EXECUTION_LIMIT_CAUSE)
        order.execution_count = 1  # an operator may still resume the order
        return False
    # Published here because each service call during acceptance delays the response.
    if not order.execution_count and order.action_snapshot.mode != "sync":
        outbox.publish_to_subscribers(order, "order.created", now)
    order.execution_count += 1
    if command.execution_policy == "plain":
        _enter_irreversible_section(order, None)
    return True


def _enter_irreversible_section(order: Record, step: str | None) -> None:
    order.irreversible = IrreversibleSection(step, was_committed=order.committed)
    order.committed = order.committed or not order.is_collecting_proposals


def hold_job(order: Record, command: Hold, now: float) -> None:
    if not command.lease_id and command.job not in schedule.get_runnable_jobs(order):
        return
    if command.job == "work":
        transitions.hold_order(order, now, command.reason)
    else:
        _abandon_hook(order, command.job, now, command.reason)


def begin_once(order: Record, command: BeginOnce, now: float) -> None:
    if order.irreversible:  # a retry of this same write
        return
    customer.end_if_abandoned(order, now)
    if order.has_ended:
        return
    if "stop" in order.jobs:  # try_cancel may still report that the work has stopped
        _reschedule_job(order, "work", now, 0)
        return
    _enter_irreversible_section(order, command.step)
    append_timeline_entry(order, now, command.actor, "once_began", command.step)


def hold_diverged_order(order: Record, command: HoldDiverged, now: float) -> None:
    # A new `once` excuses one skipped step only, so that each of several renamed steps is held.
    skipped_steps = command.skipped_steps[:1] if command.step else command.skipped_steps
    earlier_steps = order.divergence.skipped_steps if order.divergence else ()
    order.divergence = Divergence(command.step, earlier_steps + skipped_steps)
    listed_names = '", "'.join(command.skipped_steps[:_MAX_LISTED_STEPS])
    reason = f'The code skipped the finished once "{listed_names}"'
    if command.step:
        # Lets an operator resume with a result in place of running the step.
        order.irreversible = IrreversibleSection(command.step, was_committed=order.committed)
        reason += f' and reached "{command.step}", which has not run. If it was renamed, resume with a result'
    else:
        reason += " and returned. Resume to accept its result"
    transitions.hold_order(order, now, reason + ".")


def update_step_errors(order: Record, command: Command) -> None:
    if command.step_errors:
        merged_errors = order.step_errors | command.step_errors
        order.step_errors = {name: error for name, error in merged_errors.items() if error}


def save_step(order: Record, command: SaveStep | FinishOnce, now: float) -> None:
    order.steps[command.step] = msgspec.structs.replace(
        command.result, is_once_result=isinstance(command, FinishOnce)
    )
    job = order.jobs["work"]
    job.failures = job.retries = 0
    # A repeated batch may find that its own next `once` has begun.
    if isinstance(command, FinishOnce) and order.irreversible and order.irreversible.step == command.step:
        order.irreversible = None
        append_timeline_entry(order, now, command.actor, "once_finished", command.step)


def discard_steps(order: Record, command: DiscardSteps, now: float) -> None:
    for name in command.steps:
        for outcomes in (order.steps, order.step_errors, order.sleeps):
            outcomes.pop(name, None)


def pause_job(order: Record, command: Pause, now: float) -> None:
    transitions.close_input_request(order)
    order.jobs["work"].failures = 0
    _reschedule_job(order, "work", now, command.seconds)
    if command.sleep_name is not None:
        order.sleeps[command.sleep_name] = order.jobs["work"].due_at


def postpone_job(order: Record, command: Postpone, now: float) -> None:
    if transitions.find_leased_job(order, command.lease_id) != "work":
        record_crash(order, RecordCrash("Retry", lease_id=command.lease_id), now)
        return
    if order.irreversible:
        order.committed, order.irreversible = order.irreversible.was_committed, None
    job = order.jobs["work"]
    job.retries += 1
    append_timeline_entry(order, now, command.actor, "postponed")
    # The cancel was refused because the order was committed; Retry has reverted that commit.
    if order.cancel and order.cancel.refused and not order.committed:
        customer.fail_after_late_stop(order, now, command, order.cancel)
        return
    backoff_seconds = min(5 * 2 ** min(job.retries - 1, 10), 15 * limits.MINUTE)
    min_seconds = 1 if job.retries > limits.MAX_IMMEDIATE_RETRIES else 0
    delay_seconds = backoff_seconds if command.seconds is None else max(command.seconds, min_seconds)
    _reschedule_job(order, "work", now, delay_seconds)


def record_crash(order: Record, command: RecordCrash, now: float) -> None:
    if name := transitions.find_leased_job(order, command.lease_id):
        if command.non_retryable:
            order.jobs[name].failures = limits.MAX_FAILURES
        _handle_crash(order, name, now, command.cause, command.detail)


def _handle_crash(order: Record, name: JobName, now: float, cause: str, detail: str = "") -> None:
    job = order.jobs[name]
    job.failures += 1
    append_timeline_entry(order, now, "code", "crashed", f"{cause}: {detail}" if detail else cause)
    if name == "work" and order.irreversible:
        location = f'step "{order.irreversible.step}"' if order.irreversible.step else "the action"
        transitions.hold_order(order, now, f"Outcome of {location} unknown. {cause}")
    elif name == "work" and order.supplied_step and cause.partition(" ")[0] in _DATA_ERROR_NAMES:
        reason = f'The code failed with the result supplied for step "{order.supplied_step}". {cause}'
        transitions.hold_order(order, now, reason)
    elif name == "stop" or (name == "tidy" and job.failures >= limits.MAX_FAILURES):
        _abandon_hook(order, name, now, cause)
    elif job.failures >= limits.MAX_FAILURES:
        _fail_or_hold(order, now, cause)
    else:
        _reschedule_job(order, name, now, min(4**job.failures, 15 * limits.MINUTE))


def _abandon_hook(order: Record, name: JobName, now: float, cause: str) -> None:
    append_timeline_entry(order, now, "code", "hook_failed", cause)
    if name == "stop":
        customer.apply_try_cancel_result(order, RecordTryCancelResult(False), now)
    else:
        del order.jobs[name]
        incidents.open_incident(order, now, "cleanup_failed", cause)


def _fail_or_hold(order: Record, now: float, cause: str) -> None:
    if order.committed:
        transitions.hold_order(order, now, f"Gave up after the order was committed. {cause}")
    else:
        transitions.end_failed(order, now, None, _RETRIES_EXHAUSTED)


def _reschedule_job(order: Record, name: JobName, now: float, delay_seconds: float) -> None:
    if order.action_snapshot.mode == "sync":  # only a repeated request re-executes a sync order
        del order.jobs[name]
        return
    job = order.jobs[name]
    job.lease = None
    job.due_at = now + max(
        0, min(delay_seconds, limits.TEST_SLEEP_SECONDS) if order.is_test else delay_seconds
    )


def delegate_order(order: Record, command: Delegate, now: float) -> None:
    _finish_work(order)
    order.delegated = order.delegated or order.selected_index is None
    append_timeline_entry(order, now, command.actor, "handed_over")


def finish_job(order: Record, command: FinishJob, now: float) -> None:
    if transitions.find_leased_job(order, command.lease_id) == "tidy":
        del order.jobs["tidy"]
        append_timeline_entry(order, now, command.actor, "tidied")
    elif order.valid_proposals:
        _finish_work(order)
    else:
        transitions.end_failed(order, now, command, _NO_PROPOSALS)


def _finish_work(order: Record) -> None:
    transitions.close_input_request(order)
    del order.jobs["work"]
    order.irreversible = None


def release_lease(order: Record, command: ReleaseLease, now: float) -> None:
    order.revoked_leases = [lease for lease in order.revoked_leases if lease.id != command.revoked_lease_id]


def reconcile_order(order: Record, command: Reconcile, now: float) -> None:
    apply_timeouts(order, now)
    if (write_off_at := schedule.get_write_off_time(order)) is not None and write_off_at <= now:
        incidents.write_off_result(order, now)
    if any(task.due_at <= now for task in schedule.list_tasks(order)):
        order.reconciled_at = now


def mark_has_objects(order: Record, command: MarkHasObjects, now: float) -> None:
    order.has_objects = True


def apply_timeouts(order: Record, now: float) -> None:
    """Apply everything that has timed out by `now`: leases, abandonment, then the order's deadline."""
    for name in list(order.jobs):
        job = order.jobs.get(name)
        if job and job.lease and job.lease.until <= now:
            _handle_crash(order, name, now, _LEASE_EXPIRED_CAUSE)
    order.revoked_leases = [lease for lease in order.revoked_leases if lease.until > now]
    delivery.expire_leases(order, now)
    customer.end_if_abandoned(order, now)
    inputs.apply_input_timeout(order, now)

    deadline = schedule.get_deadline(order)
    if deadline is None or now < deadline:
        return
    if order.committed:
        transitions.hold_order(order, now, "The deadline passed after the order was committed.")
    else:
        transitions.end_failed(order, now, None, _TIMED_OUT)
        transitions.schedule_cleanup(order, now, CancelRequest("expired"))
