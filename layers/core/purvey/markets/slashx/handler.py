"""Handles a POST to a chat route: authentication, parsing, dispatch to the agent, and the response."""

import re
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from purvey.engine import customer_data, log
from purvey.engine.ports import Unavailable, Unconfirmed
from purvey.engine.services import Invocation, Services
from purvey.markets.slashx import envelopes
from purvey.markets.slashx.agent_turn import AgentTurn
from purvey.markets.slashx.auth import authenticate_request
from purvey.markets.slashx.envelopes import RequestRejectedError
from purvey.markets.slashx.request import AGENT_EVENTS, MAX_REQUEST_BYTES, Request, parse_request
from purvey.markets.slashx.response_writer import (
    ResponseWriter,
    send_http_reply,
    to_chat_failure,
)
from purvey.orders import limits
from purvey.orders.record import Customer
from purvey.supplier.chat import Chat

if TYPE_CHECKING:
    from purvey.supplier.action import Action
    from purvey.supplier.app import Agent

# Time to send the error and store it before the function is killed.
DEADLINE_MARGIN_SECONDS = 2.0

# Lets `purvey doctor` test streaming without running a supplier's agent. Agent names cannot contain a dot.
PROBE_AGENT_NAME = "purvey.probe"
PROBE_INTERVAL_SECONDS = 0.5

_ROUTE = re.compile(r"/slashx/(?P<agent>[^/]+)(?P<json>/json)?/?")


def handle_request(
    services: Services,
    method: str,
    path: str,
    headers: Mapping[str, str],
    body: bytes,
    invocation: Invocation,
    writer: ResponseWriter,
) -> None:
    """The names in `headers` must be in lower case."""
    received_at = services.clock.now()
    try:
        if not (route := _ROUTE.fullmatch(path)):
            raise RequestRejectedError(404, "NOT_FOUND", "Use /slashx/<agent> or /slashx/<agent>/json.")
        if method != "POST":
            raise RequestRejectedError(405, "METHOD_NOT_ALLOWED", "Send a slashx.request.v1 by POST.")
        if len(body) > MAX_REQUEST_BYTES:
            raise RequestRejectedError(
                413, "REQUEST_TOO_LARGE", "The request is over 6 MB. Send media as links."
            )
        authenticate_request(services, headers, body)
        margin = min(DEADLINE_MARGIN_SECONDS, (invocation.deadline - services.clock.now()) / 4)
        request = parse_request(body, headers, invocation.deadline - margin)
        agent = _get_agent(services, route["agent"])
        request = _attach_customer(services, agent.name, request)
        may_stream = request.accepts_stream and agent.stream and not (agent.billed_by_token or route["json"])
        if request.chat.event not in AGENT_EVENTS:
            envelope = envelopes.build_envelope(request.correlation_ids, "success")
            send_http_reply(writer, envelopes.build_json_reply(envelopes.encode_envelope(envelope)))
        elif action := agent.action or _find_selected_action(services, agent, request):
            # Imported lazily, because most chats place no order.
            from purvey.markets.slashx.order_handler import OrderRequestHandler

            order_handler = OrderRequestHandler(services, agent, action, request, invocation)
            order_handler.handle_request(writer, may_stream=may_stream)
        else:
            agent_turn = AgentTurn(services, agent, request, invocation, received_at)
            agent_turn.serve_request(writer, may_stream=may_stream)
    except RequestRejectedError as rejection:
        send_http_reply(writer, rejection.reply)
    except (Unavailable, Unconfirmed) as error:
        log.log_failure("A chat could not be started", error, local=services.settings.local)
        send_http_reply(writer, envelopes.make_unavailable_error().reply)
    except Exception as error:
        failure = to_chat_failure(services, error)
        response_body = envelopes.encode_failure(envelopes.CorrelationIds(), failure)
        send_http_reply(writer, envelopes.build_json_reply(response_body, 500))


def _get_agent(services: Services, name: str) -> "Agent":
    if name == PROBE_AGENT_NAME:
        from purvey.supplier.app import Agent

        return Agent(PROBE_AGENT_NAME, _stream_probe)
    agents = services.load_app().agents
    if name not in agents:
        agent_names = ", ".join(sorted(agents)) or "none"
        raise RequestRejectedError(
            404, "UNKNOWN_AGENT", f"The URL names no agent. This supplier has: {agent_names}."
        )
    return agents[name]


def _attach_customer(services: Services, agent_name: str, request: Request) -> Request:
    owner_id, run_key = request.owner_id, request.compute_run_key(agent_name)
    runner = customer_data.OperationRunner(run_key, limits.MIN_RETENTION_SECONDS)
    chat = request.chat.replace(
        customer=customer_data.create_customer(services, "slashx", Customer(owner_id), runner),
        storage=customer_data.create_conversation_storage(
            services, owner_id, request.chat.conversation_id, runner
        ),
    )
    return msgspec.structs.replace(request, chat=chat)


def _stream_probe(chat: Chat) -> Iterator[str]:
    yield "一"
    for chunk in "二三":
        time.sleep(PROBE_INTERVAL_SECONDS)
        yield chunk


def _find_selected_action(services: Services, agent: "Agent", request: Request) -> "Action[Any] | None":
    """After `chat.create_order`, a proposal's button is for the order and not for the agent."""
    has_proposals = any(action.mode == "async_multi" for action in agent.actions.values())
    if not has_proposals or "方案" not in (
        request.chat.click.value if request.chat.click else request.chat.text
    ):
        return None
    from purvey.markets.slashx.order_handler import find_selected_action

    return find_selected_action(services, request)
