"""Builds the response of a run that waits on an order, for polls, cancels, callbacks and inline replies."""

import json
from collections.abc import Sequence

import msgspec

from purvey.engine import customer_service
from purvey.engine.repository import OrderRepository
from purvey.markets.slashx import envelopes, order_rendering, result_files
from purvey.markets.slashx.field_rows import Layout
from purvey.markets.slashx.reply_context import ReplyContext
from purvey.orders.record import Record, WaitingRequest
from purvey.supplier.reply import Reply
from purvey.supplier.reply_parts import ChatFail

# The poll interval is a tenth of the run's age, clamped to this range.
MIN_POLL_INTERVAL_SECONDS, MAX_POLL_INTERVAL_SECONDS = 2, 60


class _EnvelopeStatus(msgspec.Struct, rename="camel"):
    run_status: str


def is_success_body(body: bytes) -> bool:
    return msgspec.json.decode(body, type=_EnvelopeStatus).run_status == "success"


def mark_result_returned(repository: OrderRepository, record: Record, index: int, body: bytes) -> None:
    """Call with the envelope that SlashX was sent for the waiting request at `index`."""
    if (
        record.waiting_requests[index].answer == "ending"
        and not record.is_confirmed
        and is_success_body(body)
    ):
        customer_service.mark_result_returned(repository, record)


def format_run_id(record: Record, index: int) -> str:
    """The id in poll and cancel URLs. It includes `task_id`, because buttons disclose the order id."""
    return f"{record.id}-{record.task_id}-{index}"


def build_response_body(
    repository: OrderRepository,
    record: Record,
    index: int,
    ids: envelopes.CorrelationIds | None = None,
    *,
    called_url: str = "",
) -> bytes:
    """SlashX follows poll and cancel URLs only on the origin that it called, which `called_url` has."""
    waiting_request = record.waiting_requests[index]
    reply_context = ReplyContext.from_waiting_request(waiting_request)
    ids = ids or reply_context.ids
    if not waiting_request.answer:
        url = f"{called_url or record.base_url}/runs/{format_run_id(record, index)}"
        age_seconds = repository.now() - (record.selected_at or record.created_at)
        return envelopes.encode_envelope(
            build_running_envelope(ids, record.id, url, age_seconds, record.progress)
        )
    try:
        return envelopes.encode_success(ids, build_final_reply(repository, record, waiting_request))
    except ChatFail as failure:
        cancelled = waiting_request.answer == "ending" and record.state == "cancelled"
        return envelopes.encode_failure(ids, failure, "cancelled" if cancelled else "error")


def build_final_reply(repository: OrderRepository, record: Record, waiting_request: WaitingRequest) -> Reply:
    """The reply to an answered request, from immutable data only. Raises `ChatFail` to refund the run."""
    layout = ReplyContext.from_waiting_request(waiting_request).get_layout()
    if waiting_request.answer == "proposals":
        return build_proposal_reply(
            repository,
            record,
            waiting_request.shown_indexes,
            layout,
            has_more_proposals=waiting_request.has_more_proposals,
        )
    if waiting_request.answer == "withdrawn" and waiting_request.proposal_index is not None:
        reason = record.proposals[waiting_request.proposal_index].reason
        reason_suffix = f"：{json.loads(repository.read_value(record, reason))}" if reason else ""
        raise ChatFail(
            f"这个方案已撤回{reason_suffix.rstrip('。')}。如有其他方案，可以另选。", "PROPOSAL_WITHDRAWN"
        )
    if record.result:
        result = msgspec.json.decode(repository.read_value(record, record.result))
        return order_rendering.render_result(result, layout, result_files.describe_file(record))
    if record.failure:
        raise ChatFail(record.failure.message, record.failure.code.upper())
    if record.cancel and record.cancel.reason == "expired":
        raise make_expired_error()
    raise ChatFail("订单已取消。", "CANCELLED")


def make_expired_error() -> ChatFail:
    return ChatFail("没能在限定时间内完成，订单已取消。", "TIMEOUT")


def build_proposal_reply(
    repository: OrderRepository,
    record: Record,
    proposal_indexes: Sequence[int],
    layout: Layout,
    *,
    has_more_proposals: bool,
) -> Reply:
    documents = repository.read_values(
        record, [record.proposals[index].document for index in proposal_indexes]
    )
    return order_rendering.render_proposals(
        record.id,
        dict(zip(proposal_indexes, map(json.loads, documents), strict=True)),
        layout,
        {index: result_files.describe_file(record, index) for index in proposal_indexes},
        has_more_proposals=has_more_proposals,
    )


def build_running_envelope(
    ids: envelopes.CorrelationIds,
    external_id: str,
    url: str,
    age_seconds: float,
    progress: float | None = None,
) -> envelopes.Json:
    poll_interval_seconds = min(max(age_seconds / 10, MIN_POLL_INTERVAL_SECONDS), MAX_POLL_INTERVAL_SECONDS)
    return envelopes.build_envelope(
        ids,
        "running",
        progress=progress,
        nextPoll={"afterMs": int(poll_interval_seconds * 1000), "url": url},
        extensions={"externalRunId": external_id, "cancelUrl": url},
    )
