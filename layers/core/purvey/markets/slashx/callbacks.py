"""The dispatcher's sender for SlashX: posts a long run's final response to its callback URL."""

from purvey.engine.dispatcher import SEND_TIMEOUT_SECONDS, DeliveryResult, classify_http_reply
from purvey.engine.ports import Unavailable
from purvey.engine.repository import OrderRepository
from purvey.engine.services import Services
from purvey.markets.slashx import envelopes, order_responses
from purvey.markets.slashx.reply_context import ReplyContext, is_callback_url_allowed
from purvey.orders.commands import DeliveryOutcome
from purvey.orders.record import Event, Record


def send_callback(services: Services, record: Record, event: Event) -> DeliveryResult:
    """An undeliverable callback is dropped, not dead-lettered, because a poll returns the same response."""
    assert event.request_index is not None
    reply_context = ReplyContext.from_waiting_request(record.waiting_requests[event.request_index])
    callback = reply_context.callback
    # The token works once, and SlashX documents no reply that tells a repeat from a run that has ended.
    dropped: DeliveryOutcome = "unknown" if event.attempts > 1 else "obsolete"
    if callback is None or not is_callback_url_allowed(callback.url, services.settings):
        return DeliveryResult(dropped, "The host is no longer in SLASHX_CALLBACK_HOSTS")
    if callback.expires_at is not None and services.clock.now() >= callback.expires_at:
        return DeliveryResult(dropped, "The callback token has expired")
    ids = envelopes.CorrelationIds(callback.run_id or reply_context.ids.run, reply_context.ids.trace)
    body = order_responses.build_response_body(OrderRepository(services), record, event.request_index, ids)
    headers = {"content-type": "application/json", "x-slashx-callback-token": callback.token}
    if callback.idempotency_key:
        headers["idempotency-key"] = callback.idempotency_key
    try:
        reply = services.http.post(callback.url, body, headers, timeout_seconds=SEND_TIMEOUT_SECONDS)
    except Unavailable as error:
        return DeliveryResult("retry", str(error))
    result = classify_http_reply(reply)
    is_result_missing = record.carries_result(event) and not order_responses.is_success_body(body)
    if result.outcome == "delivered" and is_result_missing:
        return DeliveryResult("obsolete", f"{result.detail}: SlashX was sent an error instead of the result")
    # A rejection most likely means that a poll has already ended the run, which invalidates the token.
    return DeliveryResult(dropped, result.detail) if result.outcome == "refused" else result
