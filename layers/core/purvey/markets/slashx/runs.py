"""Polling and cancelling a long run. Nothing here imports the supplier's code."""

import hmac
import re
from collections.abc import Mapping

from purvey.engine import log
from purvey.engine.conversations import ConversationNotFound
from purvey.engine.customer_service import cancel_order
from purvey.engine.ports import HttpReply, Unavailable, Unconfirmed
from purvey.engine.repository import OrderRepository
from purvey.engine.services import Invocation, Services
from purvey.markets.slashx import envelopes, operator_turns, order_responses
from purvey.markets.slashx.auth import authenticate_request
from purvey.orders.record import Record

_RUN_ID = re.compile(rf"(?P<order>{envelopes.ORDER_ID_PATTERN})-[0-9a-f]+-(?P<index>[0-9]{{1,4}})")


def poll_run(
    services: Services, run_id: str, headers: Mapping[str, str], invocation: Invocation
) -> HttpReply:
    return _serve_run_request(services, run_id, headers, invocation, is_cancel=False)


def cancel_run(
    services: Services, run_id: str, headers: Mapping[str, str], invocation: Invocation
) -> HttpReply:
    """Returns the poll response after the cancel; "running" means the order can no longer be cancelled."""
    return _serve_run_request(services, run_id, headers, invocation, is_cancel=True)


def _serve_run_request(
    services: Services, run_id: str, headers: Mapping[str, str], invocation: Invocation, *, is_cancel: bool
) -> HttpReply:
    repository, called_url = OrderRepository(services), invocation.called_url or invocation.base_url
    try:
        authenticate_request(services, headers, None)
        if turn_id := operator_turns.RUN_ID.fullmatch(run_id):
            body = operator_turns.serve_run_request(services, turn_id, called_url, is_cancel=is_cancel)
            return envelopes.build_json_reply(body)
        record, index = _find_run(repository, run_id)
        if is_cancel and not record.waiting_requests[index].answer and record.action_snapshot.mode != "sync":
            with log.bind_order_id(record.id):
                record = cancel_order(repository, record, "user_cancelled")
        body = order_responses.build_response_body(repository, record, index, called_url=called_url)
        order_responses.mark_result_returned(repository, record, index, body)
        return envelopes.build_json_reply(body)
    except envelopes.RequestRejectedError as rejection:
        return rejection.reply
    except ConversationNotFound:
        return _make_unknown_run_error().reply
    except (Unavailable, Unconfirmed) as error:
        log.log_failure("A long run could not be read or updated", error, local=services.settings.local)
        return envelopes.make_unavailable_error().reply


def _find_run(repository: OrderRepository, run_id: str) -> tuple[Record, int]:
    if (parts := _RUN_ID.fullmatch(run_id)) and (record := repository.find_order(parts["order"])):
        index = int(parts["index"])
        expected_run_id = order_responses.format_run_id(record, index)
        if index < len(record.waiting_requests) and hmac.compare_digest(run_id, expected_run_id):
            return record, index
    raise _make_unknown_run_error()


def _make_unknown_run_error() -> envelopes.RequestRejectedError:
    return envelopes.RequestRejectedError(
        404, "UNKNOWN_RUN", "There is no such run. Use the nextPoll.url of its first response."
    )
