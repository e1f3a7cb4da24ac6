"""The only way an order changes: `(record, command, now)` returns a new record and its queue messages.

Responses are derived from the new record, so every route returns the same one. Each rule mutates a private
copy, so a refused command changes nothing.
"""

import math
from collections.abc import Callable
from typing import Any

import msgspec

from purvey.orders import commands, limits, outbox, schedule, transitions
from purvey.orders.commands import Command, LeaseLostError
from purvey.orders.messages import QueueMessage
from purvey.orders.record import Job, Lease, Record
from purvey.orders.rules import customer, delivery, execution, inputs, supplier
from purvey.orders.transitions import append_timeline_entry

_RULES: dict[type[Command], Callable[[Record, Any, float], None]] = {
    commands.Select: customer.select_proposal,
    commands.Cancel: customer.cancel_order,
    commands.Poll: customer.mark_proposals_polled,
    commands.MarkResultReturned: customer.mark_result_returned,
    commands.RecordTryCancelResult: customer.apply_try_cancel_result,
    commands.Propose: supplier.add_proposal,
    commands.Withdraw: supplier.withdraw_proposal,
    commands.Commit: supplier.commit_order,
    commands.Complete: supplier.complete_order,
    commands.Fail: supplier.fail_order,
    commands.Progress: supplier.set_progress,
    commands.Dispute: supplier.dispute_fee,
    commands.Resume: supplier.resume_order,
    commands.RequestInput: inputs.request_input,
    commands.SubmitInput: inputs.submit_input,
    commands.RefreshInputRequest: inputs.refresh_input_request,
    commands.Start: execution.start_job,
    commands.Hold: execution.hold_job,
    commands.BeginOnce: execution.begin_once,
    commands.HoldDiverged: execution.hold_diverged_order,
    commands.SaveStep: execution.save_step,
    commands.DiscardSteps: execution.discard_steps,
    commands.FinishOnce: execution.save_step,
    commands.Pause: execution.pause_job,
    commands.Postpone: execution.postpone_job,
    commands.RecordCrash: execution.record_crash,
    commands.Delegate: execution.delegate_order,
    commands.FinishJob: execution.finish_job,
    commands.ReleaseLease: execution.release_lease,
    commands.Reconcile: execution.reconcile_order,
    commands.MarkHasObjects: execution.mark_has_objects,
    commands.ClaimEvent: delivery.claim_event,
    commands.ReportDelivery: delivery.report_delivery,
    commands.Resend: delivery.resend_events,
    commands.Dismiss: delivery.dismiss_problems,
}


class Decision(msgspec.Struct, frozen=True):
    record: Record | None  # None: delete the order. The input record itself (by identity): nothing to write.
    messages: list[QueueMessage]


def place_order(draft: Record, now: float, *, lease: Lease | None = None) -> Decision:
    """Create an order. A `draft` with a failure is rejected; a sync order starts now, under `lease`."""
    order = draft.copy()
    snapshot = order.action_snapshot
    if order.failure:
        order.state, order.rejected, order.ended_at = "failed", True, now
        append_timeline_entry(order, now, order.market, "turned_down", order.failure.message)
    else:
        append_timeline_entry(order, now, order.market, "accepted")
        order.deadline_at = _compute_deadline(draft, now)
        if lease:
            order.jobs["work"] = Job(now)
            execution.start_job(order, commands.Start("work", lease, snapshot.execution_policy), now)
        elif snapshot.execution_policy == "outside":
            order.delegated = True
            outbox.publish_to_subscribers(order, "order.created", now)
        else:
            order.jobs["work"] = Job(now + limits.TEST_START_SECONDS if order.is_test else now)
    customer.resolve_waiting_requests(order, now, inline_from=0)
    return Decision(order, schedule.build_queue_messages(order, schedule.list_tasks(order), now))


def _compute_deadline(draft: Record, now: float) -> float:
    snapshot = draft.action_snapshot
    if snapshot.mode == "sync":  # `draft.deadline_at` is the request's own deadline, if it has one
        return min(draft.deadline_at or math.inf, draft.created_at + limits.SYNC_RESPONSE_SECONDS)
    periods = 1 + snapshot.market_policy.timeout_extensions
    return now + periods * snapshot.timeout_seconds + limits.DEADLINE_GRACE_SECONDS


def apply_command(record: Record, command: Command, now: float) -> Decision:
    """Raises `Refused` if the order's state does not allow the command."""
    order = compute_record(record, command, now)
    if order is None or order is record:
        return Decision(order, [])
    tasks = _list_tasks_to_enqueue(record, order, _list_members(command), now)
    return Decision(order, schedule.build_queue_messages(order, tasks, now) if tasks else [])


def compute_record(record: Record, command: Command, now: float) -> Record | None:
    """The `record` of `apply_command`'s decision."""
    batch = _list_members(command)
    is_batch = batch[0] is not command
    if _has_lost_lease(record, command) or (is_batch and _has_lost_lease(record, batch[0])):
        raise LeaseLostError(record)
    order = record.copy()
    order.reconciled_at = None
    if is_batch:
        execution.update_step_errors(order, command)
    for index, member in enumerate(batch):
        if index and _has_lost_lease(order, member):
            continue
        execution.update_step_errors(order, member)
        order.token_counts = member.token_counts or order.token_counts
        _RULES[type(member)](order, member, now)
        if _should_delete(order, member, now):
            return None
        if order.waiting_requests:
            customer.resolve_waiting_requests(order, now, inline_from=len(record.waiting_requests))
    if (
        order.reconciled_at is None
        and msgspec.structs.replace(order, reconciled_at=record.reconciled_at) == record
    ):
        return record
    return order


def _list_members(command: Command) -> tuple[Command, ...]:
    return command.commands if isinstance(command, commands.Batch) else (command,)


def _has_lost_lease(order: Record, command: Command) -> bool:
    return bool(command.lease_id) and transitions.find_leased_job(order, command.lease_id) is None


def _should_delete(order: Record, command: Command, now: float) -> bool:
    if order.action_snapshot.mode == "sync" and not order.has_ended and not order.jobs:
        return True  # there was no side effect, so a repeated request may execute again
    return (
        isinstance(command, commands.Reconcile)
        and (expiry := schedule.get_expiry_time(order)) is not None
        and expiry <= now
    )


def _list_tasks_to_enqueue(
    before: Record, after: Record, batch: tuple[Command, ...], now: float
) -> list[schedule.Task]:
    if not (tasks := schedule.list_tasks(after)):
        return []
    enqueued_tasks, command = schedule.list_tasks(before), batch[-1]
    if len(batch) > 1 and isinstance(batch[0], commands.Start):  # that job's message has been consumed
        enqueued_tasks = [task for task in enqueued_tasks if task.name != batch[0].job]
    if isinstance(command, commands.Reconcile):  # an overdue task's message may have been lost
        enqueued_tasks = [task for task in enqueued_tasks if task.due_at > now]
    # The dispatcher retains its queue message while its destination has events to send.
    retained_destination = (
        command.destination if isinstance(command, commands.ClaimEvent | commands.ReportDelivery) else ""
    )
    return [task for task in tasks if task not in enqueued_tasks and task.destination != retained_destination]
