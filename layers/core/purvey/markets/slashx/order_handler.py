"""An action sold in chat: a message places an order, and a click on a proposal's button selects it."""

import json
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError
from pydantic_core import to_json

from purvey.engine import acceptance, customer_service, log
from purvey.engine.repository import OrderRepository
from purvey.engine.services import Invocation, Services
from purvey.markets.slashx import envelopes, order_rendering, order_responses
from purvey.markets.slashx.idempotency import OrderInput
from purvey.markets.slashx.layout_builder import build_layout, get_input_label
from purvey.markets.slashx.order_polling import OrderPoller, compute_wait_deadline
from purvey.markets.slashx.reply_context import ReplyContext, parse_callback
from purvey.markets.slashx.request import Request, make_reused_run_id_error
from purvey.markets.slashx.response_writer import (
    Chunks,
    MonitoredWriter,
    ResponseWriter,
    send_http_reply,
    to_chat_failure,
    write_response,
)
from purvey.orders import limits
from purvey.orders.commands import Refused
from purvey.orders.record import Customer, Record, WaitingRequest
from purvey.supplier.async_bridge import call_function
from purvey.supplier.errors import Fail, Retry, UsageError
from purvey.supplier.inputs import dump_input, refuse_unknown_fields
from purvey.supplier.options import get_duration_seconds
from purvey.supplier.reply import Reply
from purvey.supplier.reply_parts import ChatFail
from purvey.supplier.snapshot import create_snapshot

if TYPE_CHECKING:
    from purvey.supplier.action import Action
    from purvey.supplier.app import Agent

_REJECTION_MESSAGES = {
    "already_selected": "这个订单已经选过方案了。",
    "ended": "这个订单已经结束，请重新提交需求。",
    "proposal_withdrawn": "这个方案已撤回，请选择其他方案。",
    "unknown_proposal": "没有这个方案。",
    "unknown_order": "找不到这个订单，或它不是你的订单。",
    "which_order": "请点方案上的按钮，或带上订单号回复，如“选择方案 1（订单号）”。",
    "no_proposals": "现在没有可选的方案，请稍后再看。",
}


class OrderRequestHandler:
    """Handles one request that orders `action`: through `@action.chat`, or with an agent's `order_input`."""

    def __init__(
        self,
        services: Services,
        agent: "Agent",
        action: "Action[Any]",
        request: Request,
        invocation: Invocation,
        order_input: OrderInput | None = None,
        received_at: float | None = None,
    ) -> None:
        self._services = services
        self._repository = OrderRepository(services)
        self._agent = agent
        self._action = action
        self._request = request
        self._invocation = invocation
        self._order_input = order_input
        self._received_at = received_at or self._repository.now()
        self._inline_poller: OrderPoller | None = None
        self._run_key = request.compute_run_key(agent.name)
        self._order_id = f"sx_{self._run_key}"
        self._layout = build_layout(action.output, action.proposal)

    def handle_request(self, writer: ResponseWriter, *, may_stream: bool) -> None:
        request, is_multi = self._request, self._action.mode == "async_multi"
        selection = (
            order_rendering.parse_selection(request.chat) if is_multi and not self._order_input else None
        )
        # Proposals are never streamed: Markdown has no buttons.
        may_stream = may_stream and (selection is not None or not is_multi)
        with log.bind_order_id((selection and selection.order_id) or self._order_id):
            try:
                if selection is None:
                    record = self._place_order(self._build_waiting_request(may_stream=may_stream))
                    if record.is_erased:
                        raise envelopes.make_erased_error()
                elif selection.order_id is None:
                    raise _make_rejection_error("which_order")
                elif selection.proposal_index is None:
                    reply = self._list_current_proposals(selection.order_id)
                    body = envelopes.encode_success(request.correlation_ids, reply)
                    send_http_reply(writer, envelopes.build_json_reply(body))
                    return
                else:
                    record = self._select_proposal(
                        selection.order_id,
                        selection.proposal_index,
                        self._build_waiting_request(may_stream=may_stream),
                    )
            except (Fail, Retry) as error:
                failure = to_chat_failure(self._services, error)
                response_body = envelopes.encode_failure(request.correlation_ids, failure)
                send_http_reply(writer, envelopes.build_json_reply(response_body))
                return
            self._write_order_response(MonitoredWriter(writer), record, may_stream=may_stream)

    def read_inline_chunks(self, timeout_seconds: float, *, may_stream: bool) -> Chunks | None:
        """Place the order and wait for it, within a response that has begun and cannot become a long run."""
        with log.bind_order_id(self._order_id):
            if self._inline_poller is None:
                record = self._place_order(self._build_waiting_request(may_stream=may_stream, is_inline=True))
                if record.is_erased:
                    raise envelopes.make_erased_error()
                self._inline_poller = self._create_poller(record, may_stream=may_stream)
            return self._inline_poller.read_chunks(timeout_seconds)

    def finish_inline_response(self, body: bytes, *, is_connected: bool) -> None:
        if self._inline_poller:
            if is_connected:
                self._inline_poller.mark_result_returned(body)
            self._inline_poller.cancel_if_unfinished()

    def _find_request_index(self, record: Record) -> int:
        index = [waiting_request.id for waiting_request in record.waiting_requests].index(self._run_key)
        reply_context = ReplyContext.from_waiting_request(record.waiting_requests[index])
        if reply_context.fingerprint != self._request.fingerprint:
            raise make_reused_run_id_error()
        return index

    def _get_deadline(self, *, may_stream: bool) -> float:
        """SlashX's timeout includes the time that an agent took to choose the order."""
        deadline = self._request.chat.deadline
        if self._order_input is None:
            return deadline
        return compute_wait_deadline(self._received_at, deadline, may_stream=may_stream)

    def _create_poller(self, record: Record, *, may_stream: bool) -> OrderPoller:
        index, deadline = self._find_request_index(record), self._get_deadline(may_stream=may_stream)
        return OrderPoller(self._repository, record, index, deadline, may_stream=may_stream)

    def _write_order_response(self, writer: MonitoredWriter, record: Record, *, may_stream: bool) -> None:
        request, index = self._request, self._find_request_index(record)
        # A sync order started by another request may still be deleted, so it gets no poll URL.
        may_be_deleted = record.action_snapshot.mode == "sync" and not (record.has_ended or record.held)

        def is_client_waiting() -> bool:
            """A sync action sends no heartbeat while it runs, so SlashX's JSON timeout applies."""
            is_late = self._repository.now() - self._received_at >= limits.SYNC_RESPONSE_SECONDS
            return writer.is_connected and not (record.action_snapshot.mode == "sync" and is_late)

        if request.slashx_async is not None and not may_be_deleted:
            body = order_responses.build_response_body(
                self._repository,
                record,
                index,
                request.correlation_ids,
                called_url=self._invocation.called_url or self._invocation.base_url,
            )
            send_http_reply(writer, envelopes.build_json_reply(body))
            if is_client_waiting():
                order_responses.mark_result_returned(self._repository, record, index, body)
            return
        poller = self._create_poller(record, may_stream=may_stream)
        write_response(
            self._services,
            writer,
            request.correlation_ids,
            poller,
            may_stream=may_stream,
            on_complete=lambda body, _: poller.mark_result_returned(body) if is_client_waiting() else None,
        )
        poller.cancel_if_unfinished()

    def _place_order(self, waiting_request: WaitingRequest) -> Record:
        try:
            self._require_time_for_eta(get_duration_seconds(self._action.options, "eta"), waiting_request)
            order_input = self._order_input or build_order_input(
                self._action,
                partial(call_function, self._agent.function, self._request.chat),
                f"Agent {self._agent.name!r} must return {{model}} or a tuple (input, account).",
            )
        except Exception as error:
            # A retry must get the existing order's response, even if the input mapping now fails.
            if existing := self._repository.find_order(self._order_id):
                return existing
            raise to_chat_failure(self._services, error) from None
        order = acceptance.OrderRequest(
            id=self._order_id,
            market="slashx",
            action=self._action.name,
            input=order_input.input.encode(),
            input_snapshot=order_input.snapshot,
            fingerprint=self._request.fingerprint,
            customer=Customer(self._request.owner_id, account=order_input.account),
            waiting_request=waiting_request,
        )
        try:
            return acceptance.accept_order(self._services, order, self._invocation)
        except acceptance.TemporaryRejectionError:
            raise Retry from None

    def _require_time_for_eta(self, eta_seconds: int | None, waiting_request: WaitingRequest) -> None:
        """Refuse work whose result could not be returned, because SlashX would refund it."""
        waits_until = waiting_request.waits_until
        if eta_seconds and waits_until and self._received_at + eta_seconds > waits_until:
            log.logger.warning(
                "Refused an order: eta is %d s, but a request without slashxAsync waits only %d s. "
                "Turn on async callbacks for agent %r in SlashX.",
                eta_seconds,
                waits_until - self._received_at,
                self._agent.name,
            )
            raise ChatFail(
                "这项服务用时较长，当前对话等不到结果，因此没有开始办理，本次不收费。请联系商家。",
                "LONG_RUN_REQUIRED",
            )

    def _select_proposal(self, order_id: str, proposal_index: int, waiting_request: WaitingRequest) -> Record:
        record = self._get_owned_order(order_id)
        if proposal_index >= len(record.proposals):
            raise _make_rejection_error("unknown_proposal")
        if record.state == "proposing" and not record.proposals[proposal_index].deliver:
            self._require_time_for_eta(record.action_snapshot.eta_seconds, waiting_request)
        try:
            return customer_service.select_proposal(
                self._repository, record, record.proposals[proposal_index].id, waiting_request
            )
        except Refused as refusal:
            raise _make_rejection_error(refusal.code) from None

    def _list_current_proposals(self, order_id: str) -> Reply:
        record = self._get_owned_order(order_id)
        if record.has_ended or record.selected_index is not None:
            raise _make_rejection_error("ended" if record.has_ended else "already_selected")
        open_indexes = [index for index, proposal in enumerate(record.proposals) if not proposal.withdrawn]
        if not open_indexes:
            raise _make_rejection_error("no_proposals")
        return order_responses.build_proposal_reply(
            self._repository, record, open_indexes, self._layout, has_more_proposals=True
        )

    def _get_owned_order(self, order_id: str) -> Record:
        record = self._repository.find_order(order_id)
        owner_id = self._request.owner_id
        if not record or (record.action, record.customer.user) != (self._action.name, owner_id):
            raise _make_rejection_error("unknown_order")
        return record

    def _build_waiting_request(self, *, may_stream: bool, is_inline: bool = False) -> WaitingRequest:
        request, callback, wait_deadline = self._request, None, None
        if self._action.mode != "sync":  # a sync action's result is returned in this response
            if request.slashx_async is None or is_inline:
                wait_deadline = compute_wait_deadline(
                    self._repository.now(), self._get_deadline(may_stream=may_stream), may_stream=may_stream
                )
            elif request.slashx_async:
                callback = parse_callback(request.slashx_async, self._services.settings)
        reply_context = ReplyContext(request.correlation_ids, request.fingerprint, callback, self._layout)
        return reply_context.to_waiting_request(self._run_key, wait_deadline)


def build_order_input(
    action: "Action[Any]", get_input: Callable[[], object], type_error_message: str
) -> OrderInput:
    """`get_input` returns the input, or (input, account). Any other type raises `UsageError`."""
    model = action.input
    try:
        mapped = get_input()
        input, account = mapped if isinstance(mapped, tuple) and len(mapped) == 2 else (mapped, None)
        if not isinstance(input, model | dict) or not isinstance(account, str | None):
            raise UsageError(type_error_message.format(model=model.__name__))
        if isinstance(input, dict):
            input = refuse_unknown_fields(model, partial(model.model_validate, input))
    except ValidationError as error:
        fields = {str(detail["loc"][0]): None for detail in error.errors() if detail["loc"]}
        names = "、".join(get_input_label(model, name) for name in fields) or "内容"
        raise Fail(f"请求不符合要求，请检查后重发：{names}。", "invalid_input") from None
    document = dump_input(input, round_trip=True)
    data = to_json(document, inf_nan_mode="null")
    if len(data) > limits.MAX_INPUT_BYTES:
        raise Fail("内容太长（上限 256 KB），请缩短后重发。", "invalid_input")
    return OrderInput(action.name, data.decode(), create_snapshot(model, input, json.loads(data)), account)


def find_selected_action(services: Services, request: Request) -> "Action[Any] | None":
    """The action whose proposal the message selects, if it names one of this user's orders."""
    selection = order_rendering.parse_selection(request.chat)
    record = (
        OrderRepository(services).find_order(selection.order_id) if selection and selection.order_id else None
    )
    if record is None or record.customer.user != request.owner_id:
        return None
    action = services.load_app().actions.get(record.action)
    return action if action and action.mode == "async_multi" else None


def _make_rejection_error(code: str) -> ChatFail:
    return ChatFail(_REJECTION_MESSAGES.get(code, "现在无法选择方案，请稍后再试。"), code.upper())
