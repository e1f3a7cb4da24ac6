"""Sends callbacks to Relay and classifies its responses."""

import re
from typing import Any

import msgspec
from msgspec import Raw, Struct

from purvey.engine.dispatcher import SEND_TIMEOUT_SECONDS, DeliveryResult, classify_http_reply
from purvey.engine.ports import HttpReply, Unavailable
from purvey.engine.repository import OrderRepository
from purvey.engine.secrets import MAX_AGE_SECONDS, RELAY_SECRET, split_rotated_values
from purvey.engine.services import Services
from purvey.markets.relay import responses, signature
from purvey.orders.record import Event, Record, Value

# Relay re-evaluates a rejected event, so these 422s stop once its order state matches ours.
_STATE_ERROR_CODES = frozenset({"selection_required", "invalid_transition"})
_CONTENT_ERROR_CODES = frozenset({"invalid_event", "order_mismatch", "mode_mismatch", "proposal_mismatch"})
_UNKNOWN_422_ATTEMPTS = 8  # about two minutes: retried in case it depends on state, then dead-lettered
# Events are sent in order, so a persistent unknown_proposal means that Relay never received the proposal
# being withdrawn. Further retries would only block the order's later events.
_UNKNOWN_PROPOSAL_ATTEMPTS = 3
# Every other 409 means that the order has already ended, usually because a poll returned the result first.
# If none did, the rules write the result off.
_OPERATOR_ERROR_CODES = frozenset({"proposal_exists", "not_disputable"})
_UNDELIVERED_FINAL_STATES = ("failed", "cancelled", "expired")


class _Error(Struct):
    code: str


class _Rejection(Struct):
    error: _Error
    status: Any = None  # the order's state according to Relay, if reported


def send_callback(services: Services, record: Record, event: Event) -> DeliveryResult:
    # Relay's check often runs just after a rotation, and fails if one callback is signed with the old secret.
    secrets = services.secrets.verify_credentials(
        lambda entries: split_rotated_values(entries, RELAY_SECRET), 0 if record.is_test else MAX_AGE_SECONDS
    )
    if not secrets:
        raise Unavailable(f"{RELAY_SECRET} is not set")
    body = render_callback(OrderRepository(services), record, event)
    headers = {
        "Content-Type": "application/json; charset=utf-8",
        signature.HEADER: signature.sign_body(secrets[0], body, int(services.clock.now())),
    }
    url = f"{services.settings.relay_callback_base.rstrip('/')}/v1/callbacks/{record.id}"
    response = services.http.post(url, body, headers, timeout_seconds=SEND_TIMEOUT_SECONDS)
    if (
        response.status == 401
        and split_rotated_values(services.secrets.get_entries(0), RELAY_SECRET)[:1] != secrets[:1]
    ):
        return DeliveryResult("retry", "HTTP 401; the secret has just been changed")
    if response.status == 404 and record.is_test:  # `purvey check` places orders that are unknown to Relay
        return DeliveryResult("obsolete", "HTTP 404 for a test order")
    return _classify_response(response, record, event)


def render_callback(repository: OrderRepository, record: Record, event: Event) -> bytes:
    def read_raw_value(value: Value | None) -> Raw:
        assert value is not None
        return Raw(repository.read_value(record, value))

    body: dict[str, Any] = {
        "type": event.kind,
        "rsp": responses.RSP_VERSION,
        "order_id": record.id,
        "event_id": event.id,
        "occurred_at": event.at,
    }
    if event.kind in ("completed", "failed"):
        body |= {
            key: value
            for key, value in responses.build_final_response(repository, record).items()
            if key != "status"
        }
    elif event.kind == "cancel_failed":
        body["reason"] = responses.CANCEL_FAILED_REASON
    elif event.kind == "order.dispute":
        body["reason"] = read_raw_value(record.dispute)
    elif event.proposal_index is not None:
        proposal = record.proposals[event.proposal_index]
        if event.kind == "proposal.add":
            body["proposal"] = read_raw_value(proposal.document)
        else:
            body |= {"proposal_id": proposal.id} | (
                {"reason": read_raw_value(proposal.reason)} if proposal.reason else {}
            )
    return msgspec.json.encode(body)


def _classify_response(response: HttpReply, record: Record, event: Event) -> DeliveryResult:
    code, state = _parse_rejection(response.body) if response.status >= 300 else ("", None)
    detail = f"HTTP {response.status} {code}".rstrip()
    reports_work = event.kind == "completed" and record.has_side_effects
    if response.status == 409 and reports_work and state in _UNDELIVERED_FINAL_STATES:
        return DeliveryResult(
            "written_off", f"{detail}: Relay has the order as {state}, so the customer has no result"
        )
    if response.status == 409 and event.kind == state == "completed":
        return DeliveryResult("delivered", f"{detail}: Relay already has the result")
    if response.status == 409 and code not in _OPERATOR_ERROR_CODES:
        return DeliveryResult("obsolete", detail)
    if code == "unknown_proposal" and event.attempts >= _UNKNOWN_PROPOSAL_ATTEMPTS:
        return DeliveryResult("obsolete", detail)
    if response.status == 422 and code not in _CONTENT_ERROR_CODES:
        is_retryable = code in _STATE_ERROR_CODES or event.attempts < _UNKNOWN_422_ATTEMPTS
        return DeliveryResult("retry" if is_retryable else "refused", detail)
    return classify_http_reply(response, detail)


def _parse_rejection(body: bytes) -> tuple[str, object]:
    """Return the error code and the order state."""
    try:
        rejection = msgspec.json.decode(body, type=_Rejection)
    except (ValueError, RecursionError):
        return "", None
    code = rejection.error.code
    return code if re.fullmatch(r"[\w.-]{1,64}", code) else "", rejection.status
