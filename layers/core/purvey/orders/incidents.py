"""Incidents: possible losses of money that only an operator can settle. Each stays until it is resolved."""

from typing import Literal

from purvey.orders import limits, outbox
from purvey.orders.record import Incident, IncidentKind, Record, ResultStatus, truncate_text
from purvey.orders.transitions import append_timeline_entry

ReportedKind = Literal[IncidentKind, "delivery_unknown"]

UNKNOWN_SEND_EVENT_TYPE = "send_unknown"
_UNKNOWN_DELIVERY_DETAIL = (
    "An earlier attempt at the callback was interrupted or failed, and may have been accepted. "
    "The market takes a callback only once, so a retry could not confirm it."
)


def open_incident(order: Record, now: float, kind: IncidentKind, detail: str) -> None:
    """The current step results are kept with the incident, as evidence of what was done."""
    detail = truncate_text(detail, limits.MAX_TIMELINE_DETAIL_LENGTH)
    order.incidents.append(Incident(kind, int(now), detail, order.selected_index, dict(order.steps)))
    append_timeline_entry(order, now, "purvey", get_reported_kind(order, kind), detail)
    outbox.publish_to_subscribers(order, "order.incident", now)


def resolve_incidents(order: Record, now: float, actor: str, kind: IncidentKind | None = None) -> bool:
    """Resolve the open incidents of `kind`, or of every kind. Returns whether there were any."""
    matching = [incident for incident in order.open_incidents if kind in (None, incident.kind)]
    for incident in matching:
        incident.resolved = True
        append_timeline_entry(order, now, actor, "incident_resolved", get_reported_kind(order, incident.kind))
    return bool(matching)


def confirm_result(order: Record, now: float, status: ResultStatus) -> None:
    order.result_status = status
    resolve_incidents(order, now, order.market, "written_off")


def write_off_result(order: Record, now: float) -> None:
    order.result_status = "written_off"
    open_incident(order, now, "written_off", _describe_write_off(order))


def is_delivery_unknown(order: Record) -> bool:
    """Whether the market may have accepted a callback with the result, although no reply confirmed it."""
    return any(entry.event_type == UNKNOWN_SEND_EVENT_TYPE for entry in order.timeline)


def get_reported_kind(order: Record, kind: IncidentKind) -> ReportedKind:
    return "delivery_unknown" if kind == "written_off" and is_delivery_unknown(order) else kind


def _describe_write_off(order: Record) -> str:
    if is_delivery_unknown(order):
        return _UNKNOWN_DELIVERY_DETAIL
    if order.action_snapshot.mode == "sync":
        return "The request had ended before the result could be returned."
    if order.cancel and order.cancel.refused:
        return f"The market asked to cancel ({order.cancel.reason}) after the commit, and took no result."
    return "The market accepted no callback with the result, and no response returned it."
