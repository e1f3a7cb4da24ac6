"""The checks of each action: invoke, replay, output and cancel."""

from datetime import datetime

from purvey.testing.fake_relay import envelopes
from purvey.testing.fake_relay.action_schemas import find_validation_issues
from purvey.testing.fake_relay.endpoint import SupplierResponse
from purvey.testing.fake_relay.json_types import Json, is_json_equal
from purvey.testing.fake_relay.order import RelayOrder
from purvey_cli.checker.order_tracking import OrderTracker
from purvey_cli.checker.report import Status
from purvey_cli.checker.samples import UnresolvedPlaceholderError, resolve_placeholders
from purvey_cli.checker.session import PROBE_UID, CheckSession


def check_actions(session: CheckSession) -> None:
    inputs = session.options.inputs
    actions = {action["name"]: action for action in session.options.manifest["actions"]}
    for name in inputs:
        if name not in actions:
            detail = f"the manifest has only {', '.join(actions)}; rename or delete this sample input"
            session.report.add_result(f"inputs.{name}", "warn", detail)
    for name in inputs | actions:
        if name in actions and (input := _resolve_sample(session, actions[name])) is not None:
            _check_action(session, actions[name], input)


def _resolve_sample(session: CheckSession, action: Json) -> Json | None:
    id, options = f"invoke.{action['name']}", session.options
    if action["name"] not in options.inputs:
        session.report.add_result(
            id, "skip", f"the inputs file (--inputs) has no sample for {action['name']}"
        )
        return None
    today = datetime.fromtimestamp(session.relay.endpoint.clock.time(), options.time_zone).date()
    try:
        input: Json = resolve_placeholders(options.inputs[action["name"]], session.results, today)
    except UnresolvedPlaceholderError as error:
        session.report.add_result(id, "skip", str(error))
        return None
    if issues := find_validation_issues(input, action["input"]):
        session.report.add_result(id, "skip", "the sample does not match the input schema", issues=issues)
        return None
    return input


def _check_action(session: CheckSession, action: Json, input: Json) -> None:
    name, report = action["name"], session.report
    order, body, first_response = _place_order(session, action, input)
    session.record_extra_fields("action.invoke", first_response)
    report.check_response(
        f"invoke.{name}",
        first_response,
        first_response.status != "failed",
        "completed or accepted",
        failure_status="warn",
    )
    if first_response.protocol_error:
        return
    if first_response.status != "accepted":
        _check_output(session, action, order)
    _check_replay(session, f"replay.{name}", body, first_response)
    if first_response.status == "accepted":
        OrderTracker(session, name, order).check_order()
        _check_output(session, action, order)
        if session.options.cancel:
            _check_cancel(session, action, input)


def _place_order(
    session: CheckSession, action: Json, input: Json
) -> tuple[RelayOrder, bytes, SupplierResponse]:
    endpoint = session.relay.endpoint
    order = session.relay.create_order(action["mode"], test=True)
    user = envelopes.build_user(PROBE_UID, "Conformance", session.account)
    body = endpoint.encode_envelope(envelopes.build_invoke(order.id, action["name"], input, user))
    response = endpoint.post("action.invoke", body, endpoint.sign_body(body), order.id)
    order.apply_invoke_response(response)
    if response.status == "accepted":
        session.accepted_orders.append(order)
    return order, body, response


def _check_replay(session: CheckSession, id: str, body: bytes, first_response: SupplierResponse) -> None:
    if first_response.is_retryable:
        session.report.add_result(id, "skip", f"a {first_response.error_code} response is not stored")
        return
    endpoint = session.relay.endpoint
    repeated_response = endpoint.post("action.invoke", body, endpoint.sign_body(body))
    keys = sorted(first_response.body | repeated_response.body)
    changed_keys = [
        key
        for key in keys
        if not is_json_equal(first_response.body.get(key, ...), repeated_response.body.get(key, ...))
    ]
    expected = f"the first response ({first_response.status}) with the same {', '.join(changed_keys)}"
    session.report.check_response(id, repeated_response, not changed_keys, expected)


def _check_output(session: CheckSession, action: Json, order: RelayOrder) -> None:
    id, report = f"output.{action['name']}", session.report
    if not (order.result and order.status == "completed"):
        report.add_result(id, "skip", "the order did not complete")
        return
    data = session.results[action["name"]] = order.result["output"]["data"]
    if "output" not in action:
        report.add_result(id, "skip", "the action has no output schema")
    else:
        issues = find_validation_issues(data, action["output"])
        report.add_result(id, "warn" if issues else "pass", issues=issues)


def _check_cancel(session: CheckSession, action: Json, input: Json) -> None:
    id, relay, report = f"cancel.{action['name']}", session.relay, session.report
    order, _, invoke_response = _place_order(session, action, input)
    if invoke_response.status != "accepted":
        report.add_result(id, "skip", f"a second order was not accepted: {invoke_response}")
        return
    first_response = session.record_extra_fields("task.cancel", relay.cancel_order(order))
    if first_response.status != "cancelled":
        report.check_response(
            id,
            first_response,
            first_response.status == "cancel_failed",
            "cancelled or cancel_failed",
            failure_status="warn",
        )
        return
    if order.result:
        report.add_result(
            id,
            "fail",
            f"responded cancelled after a callback reported {order.status}",
            first_response.duration_ms,
        )
        return
    repeated_response = session.record_extra_fields("task.cancel", relay.cancel_order(order))
    poll = session.record_extra_fields("task.poll", relay.poll_order(order))
    if not repeated_response.protocol_error and (
        poll.protocol_error or poll.status == "completed" or repeated_response.status == "cancelled"
    ):
        failure_status: Status = "fail" if poll.status == "completed" else "warn"
        report.check_response(
            id, poll, poll.status == "failed", "failed from a poll after the cancel", failure_status
        )
    else:
        report.check_response(
            id, repeated_response, False, "cancelled from a repeated cancel", failure_status="warn"
        )
