"""The HTML forms of the operations: availability, form models, and conversion to operation arguments."""

import hashlib
from functools import cache
from itertools import count
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field, ValidationInfo, create_model, field_validator
from pydantic_core import PydanticKnownError

from purvey.admin.field_schemas import get_json_schema
from purvey.admin.operation_specs import OPERATIONS, Operation
from purvey.admin.operations import build_annotation
from purvey.admin.operators import RESERVED_NAMES
from purvey.admin.translations import TRANSLATION_KEY_PREFIX
from purvey.admin.views import get_lost_step
from purvey.orders import rules
from purvey.orders.commands import Refused
from purvey.orders.record import NOTIFICATION_PREFIX, Record, TimelineEntry
from purvey.supplier.action import Action
from purvey.supplier.parts import File

# The operation stays visible after these rejections, because the message tells the operator how to proceed.
_RECOVERABLE_REJECTIONS = frozenset({"running", "too_many_proposals", "too_many_events"})
_NOT_PROVIDED: Any = object()


class FormSnapshot(NamedTuple):
    """The order's state when the form was rendered, sent as hidden fields. The submission applies to it."""

    proposal_id: str
    runs: str
    lost_step: str
    supplied_step: str
    input_name: str
    fingerprint: str  # of the state whose change requires reconfirmation


def take_snapshot(
    record: Record, operation: str, operator_name: str, withdrawn_proposal_id: str
) -> FormSnapshot:
    selected_id = record.selected_proposal.id if record.selected_proposal else ""
    other_operator_entries = [
        entry for entry in record.timeline if is_operator_entry(entry) and entry.actor != operator_name
    ]
    affected_by_operation = {
        "propose": len(record.proposals),
        "dismiss": ([event.id for event in record.outbox if event.dead_lettered], len(record.incidents)),
    }
    return FormSnapshot(
        proposal_id=withdrawn_proposal_id if operation == "withdraw" else selected_id,
        runs=str(record.execution_count),
        lost_step=get_lost_step(record) or "",
        supplied_step=record.correctable_step or "",
        input_name=record.pending_input.name if record.pending_input else "",
        fingerprint=compute_fingerprint(
            other_operator_entries[-1:], selected_id, affected_by_operation.get(operation)
        ),
    )


def is_operator_entry(entry: TimelineEntry) -> bool:
    return entry.actor not in RESERVED_NAMES and not entry.actor.startswith(NOTIFICATION_PREFIX)


def compute_draft_key(
    operation: str, snapshot: FormSnapshot, model: type[BaseModel], operator_name: str
) -> str:
    """A draft applies to one operator, selection and form layout, and to one hold or input request."""
    occurrence = {"resume": snapshot.runs, "submit_input": snapshot.input_name}.get(operation, "")
    proposal_id = "" if operation in ("propose", "fail") else snapshot.proposal_id
    return compute_fingerprint(operator_name, proposal_id, occurrence, get_json_schema(model))


def compute_fingerprint(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:10]


def list_available_operations(record: Record, now: float) -> list[str]:
    """Return the names of the operations to show for `record`, in button order."""
    ordered = sorted(OPERATIONS.values(), key=lambda operation: operation.button_index)
    return [operation.name for operation in ordered if is_operation_available(operation, record, now)]


def is_operation_available(operation: Operation, record: Record, now: float) -> bool:
    """Dry-run `operation` against the order rules, which are pure. A no-op counts as unavailable."""
    if not operation.is_relevant(record):
        return False
    if operation.build_probe is None:
        return True
    try:
        return rules.apply_command(record, operation.build_probe(record), now).record is not record
    except Refused as rejection:
        return rejection.code in _RECOVERABLE_REJECTIONS


def _create_field(name: str, default: Any = ..., *, hint: bool = False) -> Any:
    return Field(
        default,
        title=f"{TRANSLATION_KEY_PREFIX}field.{name}",
        description=f"{TRANSLATION_KEY_PREFIX}hint.{name}" if hint else None,
    )


class _LostStep(BaseModel):
    # `outcome` has no default, because rerunning an irreversible step may cost money.

    outcome: Literal["happened", "again"] = _create_field("outcome")
    result: Any = Field(
        default_factory=lambda: _NOT_PROVIDED,
        validate_default=True,
        title=f"{TRANSLATION_KEY_PREFIX}field.result",
        description=f"{TRANSLATION_KEY_PREFIX}hint.result",
    )

    @field_validator("result")
    @classmethod
    def _validate_result_for_outcome(cls, result: Any, info: ValidationInfo) -> Any:
        if info.data.get("outcome") == "happened" and result is _NOT_PROVIDED:
            raise PydanticKnownError("missing")
        if info.data.get("outcome") == "again" and result is not _NOT_PROVIDED:
            raise PydanticKnownError("none_required")
        return result


class _SuppliedResult(BaseModel):
    result: Any = Field(
        title=f"{TRANSLATION_KEY_PREFIX}field.result",
        description=f"{TRANSLATION_KEY_PREFIX}hint.supplied_result",
    )


@cache
def _create_form_model(operation: str, **action_models: type[BaseModel]) -> type[BaseModel]:
    """`action_models` maps each parameter that has a `model_role` to the action's model."""
    parameters = {parameter.name: parameter for parameter in OPERATIONS[operation].parameters}
    fields: dict[str, Any] = {}
    for name in OPERATIONS[operation].form_fields:
        parameter = parameters[name]
        if name == "parts":  # the form supports only file parts
            fields["files"] = (list[File], _create_field("files", []))
        else:
            fields[name] = (
                build_annotation(parameter, action_models.get(name)),
                _create_field(name, parameter.default, hint=parameter.has_form_hint),
            )
    return create_model(operation.title(), **fields)


def get_form_model(
    operation: str, action: Action[Any] | None, snapshot: FormSnapshot
) -> type[BaseModel] | None:
    """Return None if the form needs a model that `action` lacks, or the action is not deployed."""
    if operation == "resume" and (snapshot.lost_step or snapshot.supplied_step):
        return _LostStep if snapshot.lost_step else _SuppliedResult
    action_models: dict[str, Any] = {
        parameter.name: getattr(action, parameter.model_role, None)
        for parameter in OPERATIONS[operation].parameters
        if parameter.model_role
    }
    return _create_form_model(operation, **action_models) if all(action_models.values()) else None


def build_arguments(
    operation: str, form_values: dict[str, Any], snapshot: FormSnapshot, record: Record
) -> dict[str, Any]:
    if operation == "submit_input":
        return {"name": snapshot.input_name, "data": form_values}
    arguments = {name: value for name, value in form_values.items() if name not in ("files", "outcome")}
    if files := form_values.get("files"):
        arguments["parts"] = [File(**file) for file in files]
    match operation:
        case "propose":
            arguments["id"] = _derive_proposal_id(form_values, record)
        case "withdraw":
            arguments["id"] = snapshot.proposal_id
        case "commit" | "complete":
            arguments["proposal_id"] = snapshot.proposal_id or None
        case "resume":
            arguments["runs"] = int(snapshot.runs) if snapshot.runs.isdecimal() else -1
    return arguments


def _derive_proposal_id(form_values: dict[str, Any], record: Record) -> str:
    """Hash `form_values`, so that a duplicate submission creates only one proposal."""
    withdrawn = {stored_proposal.id for stored_proposal in record.proposals if stored_proposal.withdrawn}
    ids = (f"p_{compute_fingerprint(form_values, attempt)}" for attempt in count())
    return next(id for id in ids if id not in withdrawn)
