"""The form page of one operation. After any error it is re-rendered with the submitted input."""

from functools import partial
from typing import Any

from pydantic import BaseModel
from starlette.responses import Response

from purvey.admin import operation_forms, views
from purvey.admin.field_schemas import get_field_schema
from purvey.admin.forms import Form
from purvey.admin.operation_forms import FormSnapshot, take_snapshot
from purvey.admin.operation_specs import OPERATIONS
from purvey.admin.operations import apply_operation
from purvey.admin.request_context import Banner, RequestContext
from purvey.engine.attachments import store_file
from purvey.engine.operator_service import OperatorService
from purvey.engine.repository import OrderRepository
from purvey.orders.commands import Refused
from purvey.orders.record import Record
from purvey.supplier.errors import Invalid
from purvey.supplier.input_requests import find_model


def build_order_variables(
    context: RequestContext, repository: OrderRepository, record: Record
) -> dict[str, Any]:
    action = views.load_deployed_actions(context.services).get(record.action)
    models = {role: getattr(action, role, None) for role in ("input", "output", "proposal")}
    return {
        "order": views.build_order_view(repository, record),
        "url": context.build_order_url(record.id),
        "title": action.title if action else record.action,
        "schemas": {role: model and get_field_schema(model) for role, model in models.items()},
        "input_schemas": {
            request.name: (model := find_model(request)) and get_field_schema(model)
            for request in record.input_requests
            if request.data
        },
        "outcome_unknown": bool(record.held and record.irreversible),
    }


def handle_operation_page(context: RequestContext) -> Response:
    services, translator = context.services, context.translator
    operation, now = context.request.path_params["operation"], services.clock.now()
    repository = OrderRepository(services)
    record = repository.get(context.request.path_params["id"])
    current = take_snapshot(
        record, operation, context.operator_name or "", context.request.query_params.get("proposal", "")
    )
    if operation not in OPERATIONS or (
        context.form_data is None and not _can_open_form(record, operation, current, now)
    ):
        return context.redirect_to(context.build_order_url(record.id) + context.build_query())
    snapshot = (
        current
        if context.form_data is None
        else FormSnapshot(*map(context.get_form_value, FormSnapshot._fields))
    )
    try:
        model = _load_form_model(context, record, operation, snapshot, current)
    except Refused as rejection:
        return context.render_page(
            "error.html",
            409,
            Banner("bad", [translator(f"refused.{rejection.code}")]),
            draft_fields=context.draft_fields,
        )
    store_upload = partial(store_file, services, record) if context.has_valid_csrf_token else None
    supplied = views.read_supplied_result(repository, record) if snapshot.supplied_step else None
    initial_values = {"result": supplied["result"]} if supplied and operation == "resume" else None
    form = Form(model, translator, store_upload, context.form_data, initial_values)

    status, message = 200, None
    if not form.is_submitted or (context.has_valid_csrf_token and form.is_layout_change):
        pass
    elif not context.has_valid_csrf_token:
        status, message = 403, Banner("warn", [translator("send_again")])
    elif (form_values := form.validate_values()) is None:
        status, message = 422, Banner("bad", [translator("correct_errors")])
    elif operation == "complete" and current.input_name not in ("", context.get_form_value("skipped_input")):
        status, message = 409, Banner("warn", [translator("confirm_skip"), translator("input_preserved")])
    elif _needs_reconfirmation(
        record,
        operation,
        arguments := operation_forms.build_arguments(operation, form_values, snapshot, record),
        snapshot,
        current,
        now,
    ):
        lines = [translator("order_changed"), *_describe_latest_change(context, record)]
        status, message = 409, Banner("warn", [*lines, translator("input_preserved")])
        snapshot = snapshot._replace(fingerprint=current.fingerprint)
    else:
        try:
            _reject_concurrent_resume(record, operation, snapshot, current)
            outcome = _apply_and_get_outcome(context, record, operation, arguments)
            return context.redirect_to(context.build_order_url(record.id) + context.build_query(done=outcome))
        except Invalid as error:
            status, message = 422, Banner("bad", [translator("invalid")], str(error))
        except Refused as rejection:
            record = repository.get(record.id)
            reason = translator.get(f"refused.{rejection.code}")
            lines = [reason or translator("refused.other"), *_describe_latest_change(context, record)]
            lines += [translator("input_preserved")] if form.root.children else []
            status, message = 409, Banner("bad", lines, "" if reason else rejection.message)
    variables = build_order_variables(context, repository, record)
    return context.render_page(
        "operation.html",
        status,
        message,
        operation=operation,
        form=form,
        snapshot=snapshot,
        form_url=f"{variables['url']}/{operation}"
        + context.build_query(proposal=snapshot.proposal_id if operation == "withdraw" else ""),
        draft_key=operation_forms.compute_draft_key(operation, snapshot, model, context.operator_name or ""),
        **variables,
    )


def _load_form_model(
    context: RequestContext, record: Record, operation: str, snapshot: FormSnapshot, current: FormSnapshot
) -> type[BaseModel]:
    action = views.load_deployed_actions(context.services).get(record.action)
    if action and operation == "submit_input":
        # A later selection may request an input of the same name, for another proof.
        if snapshot.proposal_id != current.proposal_id or not record.find_input_request(snapshot.input_name):
            raise Refused("ended" if record.has_ended else "not_requested", "", record.state)
        service = OperatorService(context.services, context.operator_name or "")
        return service.load_input_model(record, snapshot.input_name)
    if operation == "submit_input" or not (
        model := operation_forms.get_form_model(operation, action, snapshot)
    ):
        raise Refused("action_removed", "", record.state)
    return model


def _apply_and_get_outcome(
    context: RequestContext, record: Record, operation: str, arguments: dict[str, Any]
) -> str:
    """Return the key of the banner in [done]. Raises `Refused` unless this operator's submission took effect.

    The rules also accept a late proposal, and a repeat of what someone else did.
    """
    operator_name = context.operator_name or ""
    is_new_proposal = operation == "propose" and not _is_active_proposal(record, arguments["id"])
    if is_new_proposal and record.selected_proposal and not record.has_ended:
        raise Refused("already_selected", "", record.state)
    updated_record = apply_operation(context.services, operator_name, record.id, operation, arguments)
    if is_new_proposal and updated_record.selected_proposal:  # selected between the read and the write
        return "propose.late"
    event_types = OPERATIONS[operation].event_types
    for entry in reversed(updated_record.timeline):
        subject = arguments.get("id") or arguments.get("name") or entry.detail
        is_same_operation = entry.event_type in event_types and entry.detail == subject
        if is_same_operation and entry.actor == operator_name:  # this submission, or a duplicate of it
            return operation
        if is_same_operation or operation_forms.is_operator_entry(entry):
            break
    raise Refused("no_effect", "", updated_record.state)


def _can_open_form(record: Record, operation: str, current: FormSnapshot, now: float) -> bool:
    if operation == "withdraw" and not _is_active_proposal(record, current.proposal_id):
        return False
    return operation_forms.is_operation_available(OPERATIONS[operation], record, now)


def _is_active_proposal(record: Record, proposal_id: str) -> bool:
    return any(proposal.id == proposal_id for proposal in record.valid_proposals)


def _needs_reconfirmation(
    record: Record,
    operation: str,
    arguments: dict[str, Any],
    snapshot: FormSnapshot,
    current: FormSnapshot,
    now: float,
) -> bool:
    """Return whether the order changed since `snapshot` and the operation would still take effect.

    Repeats and operations that will be rejected need no confirmation: the order rules handle them.
    """
    if snapshot.fingerprint == current.fingerprint or operation == "resend":
        return False
    match operation:
        case "propose":
            is_open_to_proposals = not record.has_ended and record.is_collecting_proposals
            return is_open_to_proposals and not _is_active_proposal(record, arguments["id"])
        case "withdraw" if not _is_active_proposal(record, snapshot.proposal_id):
            return False
        case "commit" | "complete" if snapshot.proposal_id != current.proposal_id:
            return False
        case "submit_input" if snapshot.input_name != current.input_name:
            return False
        case "resume" if snapshot.runs != current.runs:
            return False
    return operation_forms.is_operation_available(OPERATIONS[operation], record, now)


def _reject_concurrent_resume(
    record: Record, operation: str, snapshot: FormSnapshot, current: FormSnapshot
) -> None:
    """The rules accept a second resume as a repeat, but two operators may disagree on the lost step."""
    if operation == "resume" and not record.held and snapshot.fingerprint != current.fingerprint:
        raise Refused("already_resumed", "", record.state)


def _describe_latest_change(context: RequestContext, record: Record) -> list[str]:
    """Describe the latest timeline entry that is not a delivery attempt."""
    translator = context.translator
    for entry in reversed(record.timeline):
        if entry.event_type not in ("sent", "send_failed", "send_dropped", "send_unknown", "parked"):
            return [
                translator(
                    "latest",
                    actor=translator.translate_actor(entry.actor),
                    event_type=translator.translate_event_type(entry.event_type),
                )
            ]
    return []
