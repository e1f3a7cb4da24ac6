"""The declaration of each order operation. The API routes, HTML forms and CLI commands derive from it.

To add an operation, add an `Operation` here, an `OperatorService` method with the same name and parameters,
and its entries in translations.toml. The CLI imports this module at startup, so it must not import pydantic.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from purvey.orders import commands, limits
from purvey.orders.record import Failure, Record, StoredProposal, Value
from purvey.supplier.errors import FailCode

REQUIRED: Any = ...


@dataclass(frozen=True)
class Parameter:
    name: str
    value_type: Any  # without None; see `is_nullable`
    description: str
    default: Any = REQUIRED
    constraints: Mapping[str, Any] = field(default_factory=dict)  # keyword arguments of pydantic's `Field`
    model_role: Literal["proposal", "output"] | None = None  # the action's model that validates the value
    has_form_hint: bool = False  # translations.toml has `hint.<name>`

    @property
    def is_nullable(self) -> bool:
        return self.default is None


@dataclass(frozen=True, kw_only=True)
class Operation:
    name: str  # the URL segment, the CLI command and the `OperatorService` method
    description: str
    parameters: tuple[Parameter, ...] = ()
    event_types: tuple[str, ...]  # the timeline entries that it appends when it takes effect
    # The parameters that the HTML form shows, in display order. The others come from its `FormSnapshot`.
    form_fields: tuple[str, ...] = ()
    button_index: int  # position on the order page; the most likely operation comes first
    # Builds a command with placeholder arguments, which is dry-run to ask the order rules whether they
    # accept the operation. None if the rules never reject it.
    build_probe: Callable[[Record], commands.Command] | None = None
    # Hides an operation that the rules accept but that is of no use to an operator in this state.
    is_relevant: Callable[[Record], bool] = lambda record: True


def _limit_length(max_length: int) -> dict[str, int]:
    return {"min_length": 1, "max_length": max_length}


def _is_commit_relevant(record: Record) -> bool:
    """A scheduled or running "work" job commits the order itself."""
    return not (record.has_ended or record.committed or ("work" in record.jobs and not record.held))


def _has_dead_lettered_event(record: Record) -> bool:
    return any(event.dead_lettered for event in record.outbox)


def _has_failed_event(record: Record) -> bool:
    is_retrying = any(event.failed_attempts > 0 and not event.discarded for event in record.outbox)
    return is_retrying or _has_dead_lettered_event(record)


# No valid argument is empty, so the rules never treat a probe as a repeat of an earlier command.
_EMPTY_VALUE = Value.from_json(b"")

_PROPOSAL_ID = Parameter(
    "id", str, "Your own id for the proposal.", constraints=_limit_length(limits.MAX_PROPOSAL_ID_LENGTH)
)
_SELECTED_PROPOSAL_ID = replace(
    _PROPOSAL_ID,
    name="proposal_id",
    description="The selected proposal, on an order that has proposals.",
    default=None,
)
_PARTS = Parameter(
    "parts",
    list[dict[str, Any]],
    'A list of Relay content parts, such as {"type": "link", "url": ..., "title": ...}.',
    default=[],
)

_DECLARATIONS = (
    Operation(
        name="propose",
        event_types=("proposed",),
        description="Offer the customer a proposal. With `deliver`, selecting it completes the order.",
        parameters=(
            _PROPOSAL_ID,
            Parameter(
                "title",
                str,
                "The title shown to the customer.",
                constraints=_limit_length(limits.MAX_PROPOSAL_TITLE_LENGTH),
            ),
            Parameter(
                "data", dict[str, Any], "Must match the action's proposal model.", model_role="proposal"
            ),
            Parameter(
                "price_cents",
                int,
                "The price in fen.",
                default=None,
                constraints={"ge": 0, "le": limits.MAX_AMOUNT_CENTS},
            ),
            Parameter(
                "eta_days",
                int,
                "Days to deliver.",
                default=None,
                constraints={"ge": 0, "le": limits.MAX_ETA_DAYS},
            ),
            Parameter(
                "deliver",
                dict[str, Any],
                "The output if this proposal is selected. Must match the action's output model.",
                default=None,
                model_role="output",
                has_form_hint=True,
            ),
            _PARTS,
        ),
        form_fields=("title", "price_cents", "eta_days", "data", "parts", "deliver"),
        button_index=1,
        build_probe=lambda record: commands.Propose(StoredProposal("", _EMPTY_VALUE)),
        is_relevant=lambda record: record.is_collecting_proposals,
    ),
    Operation(
        name="withdraw",
        event_types=("withdrawn",),
        description="Withdraw a proposal. If it was selected, the customer selects again.",
        parameters=(
            _PROPOSAL_ID,
            Parameter(
                "reason",
                str,
                "May be shown to the customer.",
                default=None,
                constraints={"max_length": limits.MAX_WITHDRAW_REASON_LENGTH},
            ),
        ),
        form_fields=("reason",),
        button_index=6,
        build_probe=lambda record: commands.Withdraw(next((item.id for item in record.valid_proposals), "")),
    ),
    Operation(
        name="commit",
        event_types=("committed",),
        description="Declare that irreversible work begins. Later cancellation requests are rejected.",
        parameters=(_SELECTED_PROPOSAL_ID,),
        button_index=3,
        build_probe=lambda record: commands.Commit(),
        is_relevant=_is_commit_relevant,
    ),
    Operation(
        name="complete",
        event_types=("completed",),
        description="Deliver the result. An order with proposals also needs the selected proposal's id.",
        parameters=(
            Parameter("output", dict[str, Any], "Must match the action's output model.", model_role="output"),
            _SELECTED_PROPOSAL_ID,
            _PARTS,
        ),
        form_fields=("output", "parts"),
        button_index=2,
        build_probe=lambda record: commands.Complete(
            _EMPTY_VALUE, record.selected_proposal.id if record.selected_proposal else None
        ),
    ),
    Operation(
        name="fail",
        event_types=("failed",),
        description="End the order as failed. The customer is not charged.",
        parameters=(
            Parameter(
                "message",
                str,
                "Shown to the customer.",
                constraints=_limit_length(limits.MAX_FAILURE_MESSAGE_LENGTH),
            ),
            Parameter(
                "code",
                FailCode,
                "Every code except not_available counts toward Relay's failure rate.",
                default="not_available",
                has_form_hint=True,
            ),
        ),
        form_fields=("message", "code"),
        button_index=4,
        build_probe=lambda record: commands.Fail(Failure("", "")),
    ),
    Operation(
        name="dispute",
        event_types=("disputed",),
        description="Dispute Relay's fee for a completed order, within 72 hours.",
        parameters=(
            Parameter(
                "reason",
                str,
                "Shown to Relay's administrators.",
                constraints=_limit_length(limits.MAX_DISPUTE_REASON_LENGTH),
            ),
        ),
        form_fields=("reason",),
        button_index=5,
        build_probe=lambda record: commands.Dispute(""),
    ),
    Operation(
        name="resume",
        event_types=("resumed",),
        description="Resume a held order, or rerun a failed on_cancel. Without `result`, a lost step reruns.",
        parameters=(
            Parameter(
                "result",
                Any,
                "The return value of the lost step, or a correction of `supplied_result`. null is valid.",
                default=None,
            ),
            Parameter(
                "runs",
                int,
                "The order's `runs` as last read, so that a repeat cannot resume a later hold.",
                default=None,
            ),
        ),
        button_index=0,
        build_probe=lambda record: commands.Resume(),
    ),
    Operation(
        name="submit_input",
        event_types=("input_submitted",),
        description="Supply the input that the order's code waits for. The first valid submission wins.",
        parameters=(
            Parameter(
                "name",
                str,
                "The name in the order's `input_request`.",
                constraints=_limit_length(limits.MAX_STEP_NAME_LENGTH),
            ),
            Parameter("data", dict[str, Any], "Must match the `schema` in the order's `input_request`."),
        ),
        button_index=-1,
        build_probe=lambda record: commands.SubmitInput(
            record.pending_input.name if record.pending_input else "", _EMPTY_VALUE, _EMPTY_VALUE
        ),
    ),
    Operation(
        name="resend",
        event_types=("resent",),
        description="Immediately resend the order's dead-lettered (parked) and retrying events.",
        button_index=7,
        is_relevant=_has_failed_event,
    ),
    Operation(
        name="dismiss",
        event_types=("dismissed", "incident_resolved"),
        description="Mark the order's incidents as settled, and discard its dead-lettered (parked) events.",
        button_index=8,
        is_relevant=lambda record: bool(record.open_incidents) or _has_dead_lettered_event(record),
    ),
)
OPERATIONS = {operation.name: operation for operation in _DECLARATIONS}
