"""Idempotent operations shared by the supplier's code, operators and external systems."""

import msgspec

from purvey.orders import incidents, limits, outbox, schedule, transitions
from purvey.orders.commands import (
    Command,
    Commit,
    Complete,
    Dispute,
    Fail,
    Progress,
    Propose,
    Resume,
    Withdraw,
)
from purvey.orders.record import Divergence, Job, Record, StoredProposal, Value, truncate_text
from purvey.orders.transitions import append_timeline_entry, make_refusal, transition_to


def add_proposal(order: Record, command: Propose, now: float) -> None:
    proposal = command.proposal
    if order.action_snapshot.mode != "async_multi":
        raise make_refusal(order, "wrong_mode", 'Only an action with mode="async_multi" takes proposals.')
    if (index := order.find_proposal_index(proposal.id)) is not None:
        existing = order.proposals[index]
        if _compute_content_digests(existing) != _compute_content_digests(proposal):
            message = "A proposal with this id has other content. Withdraw it and propose under a new id."
            raise make_refusal(order, "proposal_exists", message)
        if existing.withdrawn and not command.lease_id:  # re-executed code repeats its proposals
            raise make_refusal(order, "proposal_withdrawn", "That proposal was withdrawn. Use a new id.")
        return
    transitions.require_open(order)
    transitions.require_outbox_capacity(order)
    _require_proposal_capacity(order, proposal)
    order.proposals.append(proposal)
    if order.state == "working":
        transition_to(order, "proposing")
    append_timeline_entry(order, now, command.actor, "proposed", proposal.id)
    outbox.publish_task_event(order, "proposal.add", now, proposal_index=len(order.proposals) - 1)


def _compute_content_digests(proposal: StoredProposal) -> tuple[str, str | None]:
    return proposal.document.compute_digest(), proposal.deliver.compute_digest() if proposal.deliver else None


def _require_proposal_capacity(order: Record, proposal: StoredProposal) -> None:
    valid = order.valid_proposals
    if len(order.proposals) >= limits.MAX_PROPOSALS:
        message = f"An order takes {limits.MAX_PROPOSALS} proposals in all, withdrawn ones included."
    elif len(valid) >= limits.MAX_VALID_PROPOSALS:
        message = f"At most {limits.MAX_VALID_PROPOSALS} proposals can be valid at once. Withdraw one first."
    elif sum(existing.document.size for existing in (*valid, proposal)) > limits.MAX_PROPOSALS_BYTES:
        message = f"Valid proposals may total {limits.MAX_PROPOSALS_BYTES:,} bytes. Link to large content."
    else:
        return
    raise make_refusal(order, "too_many_proposals", message)


def withdraw_proposal(order: Record, command: Withdraw, now: float) -> None:
    index = order.find_proposal_index(command.proposal_id)
    if index is None:
        raise make_refusal(order, "unknown_proposal", "The order has no such proposal.")
    proposal = order.proposals[index]
    if proposal.withdrawn:
        return
    transitions.require_open(order)
    was_selected = index == order.selected_index
    if was_selected:
        _require_not_running(order, command)
        if _has_irreversible_steps(order, command):
            incidents.open_incident(order, now, "selection_withdrawn", command.reason or "")
        transition_to(order, "proposing")
        transitions.begin_phase(order, None, command)
    proposal.withdrawn = True
    proposal.reason = (
        _encode_text(command.reason, limits.MAX_WITHDRAW_REASON_LENGTH) if command.reason else None
    )
    append_timeline_entry(order, now, command.actor, "withdrawn", proposal.id)

    add_event = next(
        (event for event in order.outbox if (event.kind, event.proposal_index) == ("proposal.add", index)),
        None,
    )
    never_sent = add_event is not None and not add_event.attempts
    outbox.discard_events(order, lambda event: event is add_event and (never_sent or event.dead_lettered))
    if was_selected:
        not_before = (order.selected_at or 0) + limits.WITHDRAW_AFTER_SELECT_SECONDS
        outbox.publish_task_event(
            order, "proposal.withdraw", now, proposal_index=index, not_before=not_before
        )
    elif proposal.polled or not never_sent:
        outbox.publish_task_event(order, "proposal.withdraw", now, proposal_index=index)


def _has_irreversible_steps(order: Record, command: Withdraw) -> bool:
    """Return whether a `once` of the current selection may have taken effect."""
    # Code that raises `Fail` inside a `once` declares that this one had no effect.
    has_lost_step = bool(order.irreversible and order.irreversible.step and not command.lease_id)
    has_finished_step = any(result.is_once_result for result in order.steps.values())
    return order.has_side_effects and (has_lost_step or has_finished_step)


def commit_order(order: Record, command: Commit, now: float) -> None:
    if order.state != "completed":
        transitions.require_open(order)
    _require_selected(order, command.proposal_id)
    if schedule.is_abandoned(order, now):
        raise make_refusal(
            order, "abandoned", "The customer has stopped waiting and was refunded. Do not begin."
        )
    if order.irreversible:  # prevents a Retry in the running code from reverting this commit
        order.irreversible = msgspec.structs.replace(order.irreversible, was_committed=True)
    if not order.committed and not order.has_ended:
        order.committed = True
        append_timeline_entry(order, now, command.actor, "committed")


def complete_order(order: Record, command: Complete, now: float) -> None:
    if order.result and order.result.compute_digest() == command.result.compute_digest():
        return
    transitions.require_open(order)
    if (
        order.action_snapshot.mode == "async_multi"
        and order.selected_index is not None
        and command.proposal_id is None
    ):
        raise make_refusal(
            order, "proposal_required", "proposal_id is required: it names the delivered proposal."
        )
    _require_selected(order, command.proposal_id)
    _require_not_running(order, command)
    transitions.end_completed(order, now, command, command.result)
    not_before = (order.selected_at or 0) + limits.COMPLETED_AFTER_SELECT_SECONDS
    outbox.publish_task_event(order, "completed", now, not_before=not_before)


def fail_order(order: Record, command: Fail, now: float) -> None:
    if order.failure == command.failure:
        return
    transitions.require_open(order)
    _require_not_running(order, command)
    transitions.end_failed(order, now, command, command.failure)


def set_progress(order: Record, command: Progress, now: float) -> None:
    transitions.require_open(order)
    order.progress = command.fraction


def dispute_fee(order: Record, command: Dispute, now: float) -> None:
    if not order.action_snapshot.market_policy.accepts_disputes or order.state != "completed":
        raise make_refusal(
            order, "not_disputable", "Only the fee of a completed Relay order can be disputed."
        )
    reason = _encode_text(command.reason, limits.MAX_DISPUTE_REASON_LENGTH)
    if order.dispute:
        if order.dispute.compute_digest() == reason.compute_digest():
            return
        raise make_refusal(
            order, "already_disputed", "The order has already been disputed, for another reason."
        )
    charge_is_pending = any(event.kind == "completed" for event in order.outbox)
    if (
        not charge_is_pending
        and now > (order.reported_at or order.ended_at or now) + limits.DISPUTE_WINDOW_SECONDS
    ):
        raise make_refusal(order, "not_disputable", "Relay takes disputes for 72 hours after the charge.")
    order.dispute = reason
    append_timeline_entry(order, now, command.actor, "disputed", command.reason)
    outbox.enqueue_event(order, order.market, "order.dispute", now)


def resume_order(order: Record, command: Resume, now: float) -> None:
    if not command.result and incidents.resolve_incidents(order, now, command.actor, "cleanup_failed"):
        order.jobs["tidy"], order.resumed = Job(now), True
        append_timeline_entry(order, now, command.actor, "resumed")
        return
    if not order.held:
        if not order.resumed:
            raise make_refusal(order, "not_held", "The order is not held, so there is nothing to resume.")
        if command.result and command.result.compute_digest() not in {
            step.compute_digest() for step in order.steps.values()
        }:
            message = "The order was already resumed without this result. Its timeline names the actor."
            raise make_refusal(order, "already_resumed", message)
        return
    if command.execution_count is not None and command.execution_count != order.execution_count:
        raise make_refusal(
            order, "held_again", "The order was resumed and is held again. Reload it before resuming."
        )
    if order.action_snapshot.mode == "sync":
        raise make_refusal(order, "wrong_mode", "A sync order cannot run again. Complete it or fail it.")
    if command.result:
        step = order.irreversible.step if order.irreversible else order.correctable_step
        if not step:
            message = "No step's result was lost. Resume without a result, or complete the order."
            raise make_refusal(order, "no_lost_step", message)
        order.steps[step] = msgspec.structs.replace(command.result, is_once_result=True)
        order.supplied_step = step
    elif (
        order.divergence and order.irreversible and order.irreversible.step == order.divergence.approved_step
    ):
        # The new `once` is no rename, so a later one may still be the skipped step under another name.
        order.divergence = Divergence(order.divergence.approved_step, order.divergence.skipped_steps[:-1])
    order.held = order.irreversible = None
    order.resumed = True
    order.deadline_at = max(order.deadline_at, now + limits.RESUME_GRACE_SECONDS)
    if job := order.jobs.get("work"):
        order.jobs["work"] = Job(now, code_changed=job.code_changed)
    append_timeline_entry(
        order, now, command.actor, "resumed", "with the lost result" if command.result else ""
    )


def _encode_text(text: str, max_length: int) -> Value:
    return Value.from_json(msgspec.json.encode(truncate_text(text, max_length)))


def _require_selected(order: Record, proposal_id: str | None) -> None:
    if order.action_snapshot.mode != "async_multi":
        if proposal_id is not None:
            raise make_refusal(order, "wrong_mode", "This order has no proposals. Omit proposal_id.")
        return
    selected = order.selected_proposal
    if selected is None:
        raise make_refusal(
            order, "not_selected", "No proposal is chosen now. Wait for the customer's choice."
        )
    if proposal_id not in (None, selected.id):
        raise make_refusal(order, "proposal_mismatch", "That is not the proposal which is chosen now.")


def _require_not_running(order: Record, command: Command) -> None:
    if (
        order.committed
        and schedule.is_irreversible_running(order)
        and transitions.find_leased_job(order, command.lease_id) != "work"
    ):
        message = "The order's irreversible code is running now. Wait until it has finished or is held."
        raise make_refusal(order, "running", message)
