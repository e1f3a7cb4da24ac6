"""The external representation of an order, used by the API, the pages and webhooks.

Fields are copied explicitly, because a record also holds a SlashX callback token and the unguessable task id.
"""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

import msgspec

from purvey.engine import log
from purvey.engine.repository import OrderRepository
from purvey.engine.services import Services
from purvey.orders.incidents import ReportedKind, get_reported_kind
from purvey.orders.record import (
    CancelReason,
    EventKind,
    InputRequest,
    Market,
    Mode,
    Record,
    State,
    StatusGroup,
    Value,
)
from purvey.supplier.action import Action

_MAX_SUBMITTED_INPUTS = 5
_MAX_EVIDENCE_BYTES = 500_000  # of step results in one view, which must fit in Lambda's 6 MB response


class Customer(TypedDict):
    user: str
    name: str | None
    account: str | None


class Failure(TypedDict):
    code: str
    message: str


class OperationWarning(TypedDict):
    """The operation was applied, but its effect is not the usual one."""

    code: str
    message: str


class Proposal(TypedDict):
    id: str
    title: str
    data: dict[str, Any]
    parts: list[dict[str, Any]]
    price_cents: int | None
    eta_days: int | None


class ListedProposal(Proposal):
    """`deliver` is the output with which selecting the proposal completes the order."""

    deliver: dict[str, Any] | None
    withdrawn: bool
    reason: str | None


class Unsent(TypedDict):
    """A pending callback, webhook or notification.

    `attempts` counts failed attempts. `parked` means dead-lettered, until `resend` or `dismiss`.
    `reply` is the receiver's reply to the latest failed attempt.
    """

    id: str
    to: str
    kind: EventKind
    attempts: int
    parked: bool
    next_attempt_at: int | None
    reply: str | None


class Incident(TypedDict):
    """A possible loss of money. It keeps the order in the undelivered tray until it is `resolved`.

    `steps` holds the step results at that time. `omitted_steps` names those too large to include.
    """

    kind: ReportedKind
    at: int
    detail: str
    proposal_id: str | None
    steps: dict[str, Any]
    omitted_steps: list[str]
    resolved: bool


class SuppliedResult(TypedDict):
    """The result that an operator last gave for a lost step.

    While the order is held and has no `lost_step`, `resume` with another `result` replaces it.
    """

    step: str
    result: Any


class RequestedInput(TypedDict):
    """What the order's code waits for. Call `submit_input` with `name`, and `data` that matches `schema`."""

    name: str
    title: str
    parts: list[dict[str, Any]]
    schema: dict[str, Any]
    timeout_at: int | None


class SubmittedInput(TypedDict):
    name: str
    title: str
    data: dict[str, Any]


class TimelineEntry(TypedDict):
    at: int
    who: str
    what: str
    note: str


class ImmutableFields(TypedDict):
    """The fields that are fixed when the order is accepted."""

    id: str
    market: Market
    action: str
    mode: Mode
    is_test: bool
    customer: Customer
    created_at: int
    timeout_at: int | None
    input: dict[str, Any]


class OutcomeFields(TypedDict):
    state: State
    proposal_id: str | None
    output: dict[str, Any] | None
    parts: list[dict[str, Any]]
    failure: Failure | None
    cancel_reason: CancelReason | None
    ended_at: int | None


class Order(ImmutableFields, OutcomeFields):
    """Times are Unix seconds. `proposal_id` is the selected proposal; `held` is the hold reason."""

    tray: StatusGroup
    is_overdue: bool
    committed: bool
    held: str | None
    lost_step: str | None
    supplied_result: SuppliedResult | None
    input_request: RequestedInput | None
    submitted_inputs: list[SubmittedInput]  # the latest ones
    runs: int
    progress: float | None
    proposals: list[ListedProposal]
    dispute: str | None
    amount_cents: int | None
    is_confirmed: bool
    incidents: list[Incident]
    unsent: list[Unsent]
    timeline: list[TimelineEntry]
    warning: NotRequired[OperationWarning]


def load_deployed_actions(services: Services) -> Mapping[str, Action[Any]]:
    """Return {} if the supplier's code cannot be imported, so that show, fail and resend still work."""
    try:
        return services.load_app().actions
    except Exception as error:
        log.log_failure("The supplier's code could not be imported", error, local=services.settings.local)
        return {}


def load_action_titles(services: Services) -> dict[str, str]:
    return {name: action.title for name, action in load_deployed_actions(services).items()}


def build_immutable_fields(repository: OrderRepository, record: Record) -> ImmutableFields:
    customer = record.customer
    return ImmutableFields(
        id=record.id,
        market=record.market,
        action=record.action,
        mode=record.action_snapshot.mode,
        is_test=record.is_test,
        customer=Customer(user=customer.user, name=customer.name, account=customer.account),
        created_at=int(record.created_at),
        timeout_at=get_timeout_at(record),
        input=_read_json(repository, record, record.input),
    )


def build_outcome_fields(repository: OrderRepository, record: Record) -> OutcomeFields:
    result, failure = _read_json(repository, record, record.result) or {}, record.failure
    return OutcomeFields(
        state=record.state,
        proposal_id=record.selected_proposal.id if record.selected_proposal else None,
        output=result.get("data"),
        parts=result.get("parts", []),
        failure=Failure(code=failure.code, message=failure.message) if failure else None,
        cancel_reason=record.cancel.reason if record.cancel else None,
        ended_at=int(record.ended_at) if record.ended_at else None,
    )


def build_proposal_view(repository: OrderRepository, record: Record, index: int) -> Proposal:
    document = _read_json(repository, record, record.proposals[index].document)
    return Proposal(
        id=document["proposal_id"],
        title=document["title"],
        data=document["content"]["data"],
        parts=document["content"].get("parts", []),
        price_cents=document.get("price_cents"),
        eta_days=document.get("eta_days"),
    )


def build_input_request_view(
    repository: OrderRepository, record: Record, request: InputRequest
) -> RequestedInput:
    document = _read_json(repository, record, request.document)
    return RequestedInput(
        name=request.name,
        title=document["title"],
        parts=document["parts"],
        schema=document["schema"],
        timeout_at=None if request.timeout_at is None else int(request.timeout_at),
    )


def build_order_view(repository: OrderRepository, record: Record) -> Order:
    stored_values = [
        record.input,
        record.result,
        *(stored_proposal.document for stored_proposal in record.proposals),
        *(stored_proposal.deliver for stored_proposal in record.valid_proposals),
    ]
    # Prefetch concurrently into the cache.
    repository.read_values(record, [value for value in stored_values if value])
    return Order(
        **build_immutable_fields(repository, record),
        **build_outcome_fields(repository, record),  # type: ignore[typeddict-item]  # `warning` is optional
        tray=record.status_groups[0],
        is_overdue=is_overdue(record, repository.now()),
        committed=record.committed,
        held=record.held,
        lost_step=get_lost_step(record),
        supplied_result=read_supplied_result(repository, record),
        input_request=build_input_request_view(repository, record, request)
        if (request := record.pending_input)
        else None,
        submitted_inputs=[
            SubmittedInput(
                name=submitted.name,
                title=_read_json(repository, record, submitted.document)["title"],
                data=_read_json(repository, record, submitted.data),
            )
            for submitted in [item for item in record.input_requests if item.data][-_MAX_SUBMITTED_INPUTS:]
        ],
        runs=record.execution_count,
        progress=record.progress,
        proposals=[
            _build_listed_proposal(repository, record, index) for index in range(len(record.proposals))
        ],
        dispute=_read_json(repository, record, record.dispute),
        amount_cents=record.amount_cents,
        is_confirmed=record.is_confirmed,
        incidents=_build_incident_views(repository, record),
        unsent=list_unsent_events(record),
        timeline=[
            TimelineEntry(at=entry.at, who=entry.actor, what=entry.event_type, note=entry.detail)
            for entry in record.timeline
        ],
    )


def build_late_proposal_warning(record: Record, proposal_id: str) -> OperationWarning | None:
    if record.selected_proposal is None or record.selected_proposal.id == proposal_id:
        return None
    message = (
        f"The customer has already chosen {record.selected_proposal.id!r}. "
        f"{proposal_id!r} is stored, but can be chosen only if you withdraw that proposal."
    )
    return OperationWarning(code="already_selected", message=message)


def list_unsent_events(record: Record) -> list[Unsent]:
    replies = {
        (entry.actor, entry.detail.partition(": ")[0]): entry.detail.partition(": ")[2]
        for entry in record.timeline
        if entry.event_type in ("send_failed", "parked")
    }
    return [
        Unsent(
            id=event.id,
            to=event.destination,
            kind=event.kind,
            attempts=event.failed_attempts,
            parked=event.dead_lettered,
            next_attempt_at=None if event.dead_lettered else int(event.due_at),
            reply=replies.get((event.destination, event.kind)) if event.failed_attempts else None,
        )
        for event in record.outbox
        if not event.discarded
    ]


def is_overdue(record: Record, now: float) -> bool:
    return not record.has_ended and (timeout_at := get_timeout_at(record)) is not None and timeout_at < now


def get_timeout_at(record: Record) -> int | None:
    seconds = record.action_snapshot.timeout_seconds
    return int(record.created_at) + seconds if seconds else None


def read_supplied_result(repository: OrderRepository, record: Record) -> SuppliedResult | None:
    if (step := record.supplied_step) is None or step not in record.steps:
        return None
    return SuppliedResult(step=step, result=_read_json(repository, record, record.steps[step]))


def get_lost_step(record: Record) -> str | None:
    return record.irreversible.step if record.held and record.irreversible else None


def _build_incident_views(repository: OrderRepository, record: Record) -> list[Incident]:
    # Open incidents, `once` steps and small results come first, so that nothing large displaces an id.
    candidates = sorted(
        (incident.resolved, not result.is_once_result, result.size, index, name)
        for index, incident in enumerate(record.incidents)
        for name, result in incident.steps.items()
    )
    included, total_bytes = {}, 0
    for *_, size, index, name in candidates:
        if total_bytes + size <= _MAX_EVIDENCE_BYTES:
            included[index, name] = record.incidents[index].steps[name]
            total_bytes += size
    results = dict(zip(included, repository.read_values(record, list(included.values())), strict=True))
    return [
        Incident(
            kind=get_reported_kind(record, incident.kind),
            at=incident.at,
            detail=incident.detail,
            proposal_id=None
            if incident.proposal_index is None
            else record.proposals[incident.proposal_index].id,
            steps={
                name: msgspec.json.decode(results[index, name])
                for name in incident.steps
                if (index, name) in results
            },
            omitted_steps=[name for name in incident.steps if (index, name) not in results],
            resolved=incident.resolved,
        )
        for index, incident in enumerate(record.incidents)
    ]


def _build_listed_proposal(repository: OrderRepository, record: Record, index: int) -> ListedProposal:
    stored_proposal = record.proposals[index]
    view = build_proposal_view(repository, record, index)
    result = None if stored_proposal.withdrawn else _read_json(repository, record, stored_proposal.deliver)
    # Only valid proposals count toward the size limit, so a large withdrawn one is shown without content.
    if stored_proposal.withdrawn and stored_proposal.document.text is None:
        view |= {"data": {}, "parts": []}
    return ListedProposal(
        **view,
        deliver=result and result["data"],
        withdrawn=stored_proposal.withdrawn,
        reason=_read_json(repository, record, stored_proposal.reason),
    )


def _read_json(repository: OrderRepository, record: Record, value: Value | None) -> Any:
    return None if value is None else msgspec.json.decode(repository.read_value(record, value))
