"""Rules for event delivery: the dispatcher's lease, backoff, dead-lettering and redrive."""

from purvey.orders import incidents, limits, outbox
from purvey.orders.commands import ClaimEvent, Dismiss, ReportDelivery, Resend
from purvey.orders.record import Event, Record
from purvey.orders.transitions import append_timeline_entry

_MAX_BACKOFF_SECONDS = limits.HOUR


def claim_event(order: Record, command: ClaimEvent, now: float) -> None:
    """Lease the head event of `command.destination`, if it is due and not already leased."""
    expire_leases(order, now)
    event = outbox.get_head_events(order).get(command.destination)
    if event and not event.lease and event.due_at <= now:
        event.lease = command.new_lease
        event.attempts += 1


def report_delivery(order: Record, command: ReportDelivery, now: float) -> None:
    event = find_leased_event(order, command.event_lease_id)
    if event is None:
        return
    event.lease = None
    detail = f"{event.kind}: {command.detail}"
    is_final_failure = command.outcome in ("refused", "written_off") or now >= event.retry_deadline
    # If dead-lettered, a withdrawn proposal's add event could be redriven after its withdraw event.
    is_superseded = (
        is_final_failure
        and event.kind == "proposal.add"
        and order.proposals[event.proposal_index or 0].withdrawn
    )
    if event.discarded or is_superseded or command.outcome in ("delivered", "obsolete", "unknown"):
        order.outbox.remove(event)
        event_type = "sent" if command.outcome == "delivered" else "send_dropped"
        if command.outcome == "unknown" and order.carries_result(event):
            event_type = incidents.UNKNOWN_SEND_EVENT_TYPE
        append_timeline_entry(order, now, event.destination, event_type, detail)
        if event.kind == "completed":
            order.reported_at = now
        if command.outcome == "delivered" and order.carries_result(event):
            incidents.confirm_result(order, now, "acknowledged")
    elif is_final_failure:
        if command.outcome == "written_off":
            order.result_status = "written_off"
        event.dead_lettered = True
        append_timeline_entry(order, now, event.destination, "parked", detail)
    else:
        backoff = min(2 ** min(event.attempts - 1, 20), _MAX_BACKOFF_SECONDS) * (0.75 + command.jitter / 2)
        event.due_at = round(now + max(backoff, min(command.retry_after, _MAX_BACKOFF_SECONDS)), 3)
        append_timeline_entry(order, now, event.destination, "send_failed", detail)


def find_leased_event(order: Record, lease_id: str) -> Event | None:
    return next((event for event in order.outbox if event.lease and event.lease.id == lease_id), None)


def expire_leases(order: Record, now: float) -> None:
    for event in order.outbox:
        if event.lease and event.lease.until <= now:
            event.lease = None
    outbox.discard_events(order, lambda event: False)


def resend_events(order: Record, command: Resend, now: float) -> None:
    """Redrive dead-lettered events. Without `target_event`, also make events in backoff due now."""
    for event in order.outbox:
        if command.target_event:
            should_resend = event.dead_lettered and command.target_event == (event.id, event.attempts)
        else:
            should_resend = event.dead_lettered or (
                event.attempts > 0 and not event.lease and event.due_at > now
            )
        if should_resend:
            event.dead_lettered, event.due_at = False, now
            event.retry_deadline = now + limits.DELIVERY_TIMEOUT_SECONDS
            append_timeline_entry(order, now, command.actor, "resent", event.kind)


def dismiss_problems(order: Record, command: Dismiss, now: float) -> None:
    """Discard the dead-lettered events and resolve the open incidents."""
    incidents.resolve_incidents(order, now, command.actor)
    for event in order.outbox:
        if event.dead_lettered:
            append_timeline_entry(order, now, command.actor, "dismissed", event.kind)
            if order.carries_result(event) and not order.result_status:
                order.result_status = "written_off"  # by this operator, so no incident follows
    outbox.discard_events(order, lambda event: event.dead_lettered)
