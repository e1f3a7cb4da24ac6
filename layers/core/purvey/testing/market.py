"""`Market`, for a supplier's own tests: sends the fake Relay's signed envelopes to an in-memory stack."""

import hashlib
import heapq
import json
import re
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from pydantic_core import to_json

from purvey.admin import erasure, sales_report
from purvey.engine.operator_service import OperatorService
from purvey.engine.ports import HttpReply
from purvey.engine.repository import OrderRepository
from purvey.engine.secrets import RELAY_SECRET, SLASHX_BOT_TOKEN, split_rotated_values
from purvey.markets.relay import binding, handler
from purvey.orders.record import CancelReason, Record
from purvey.supplier.action import Action
from purvey.supplier.app import Supplier
from purvey.supplier.errors import UsageError
from purvey.testing import schema_checks
from purvey.testing.chat import Conversation
from purvey.testing.fake_relay import envelopes, signature
from purvey.testing.fake_relay.json_types import Json
from purvey.testing.fake_slashx_run import Run
from purvey.testing.media import MediaSource
from purvey.testing.stack import RELAY_URL, Crash, MemoryStack, OrderOperator

_RELAY_UID = "u_market_customer"
_DEFAULT_RUN_LIMIT = timedelta(hours=1)


class Market(MemoryStack):
    """`secrets` are what `app.secret` reads. Nothing leaves the process but what your own code sends."""

    def __init__(self, app: Supplier, secrets: Mapping[str, str] | None = None) -> None:
        super().__init__(app, {RELAY_SECRET: "whsec_market", SLASHX_BOT_TOKEN: "market", **(secrets or {})})
        self.callbacks: list[Json] = []  # events acknowledged with the default HTTP 200
        self.relay_replies: list[HttpReply] = []  # returned to the next callbacks instead of 200
        self.posts: list[tuple[str, Json]] = []  # to webhooks and group bots
        self.http.receivers |= {RELAY_URL: self._handle_callback, "": self._handle_post}
        self._timeouts: list[tuple[float, str, MarketOrder]] = []
        self._actions_by_order_id: dict[str, Action[Any]] = {}
        self._checked_callback_count = 0

    def order(
        self,
        action: str | Action[Any],
        input: object = None,
        /,
        *,
        user: Any = None,
        account: str | None = None,
        test: bool = False,
        **fields: object,
    ) -> "MarketOrder":
        """Order through Relay as `user`, binding `account` first. The input is a model, dict or keywords."""
        name = action if isinstance(action, str) else action.name
        _require_defined("action", name, self.app.actions)
        if input is None and user is not None and "user" in self.app.actions[name].input.model_fields:
            fields["user"], user = user, None  # among keywords, an input field of that name has precedence
        relay_uid = _RELAY_UID if user is None else _derive_relay_uid(str(user))
        if account is not None:
            code = binding.issue_code(self.services, account)
            self.send(**envelopes.build_binding_verify(relay_uid, code))
        order_id = envelopes.generate_order_id(test=test, suffix=self.services.generate_token(10))
        customer = envelopes.build_user(relay_uid, None, account)
        envelope = envelopes.build_invoke(order_id, name, fields if input is None else input, customer)
        definition = self._actions_by_order_id[order_id] = self.app.actions[name]
        refusal = schema_checks.find_input_refusal(definition, to_json(envelope["input"], by_alias=True))
        order = MarketOrder(self, envelope, refusal)
        if order.answer.get("status") == "accepted":
            self._schedule_timeout(order)
        return order

    def chat(
        self,
        agent: str,
        text: str = "",
        *,
        images: Sequence[MediaSource] = (),
        files: Sequence[MediaSource] = (),
        **options: Any,
    ) -> Run:
        """Send one message to a SlashX agent. An image or file is a path, a URL or (name, bytes)."""
        _require_defined("agent", agent, self.app.agents)
        return Conversation(self, agent, **options).say(text, images=images, files=files)

    def list_sales(self, month: str | None = None) -> sales_report.SalesPage:
        """All of a month's sales with its totals, as the order API gives them. By default this month."""
        summary = sales_report.load_summary(self.services, month)
        return sales_report.list_sales(self.services, summary, limit=1_000_000)

    def erase_customer(self, customer_id: str) -> erasure.ErasureCounts:
        """`customer_id` is a market's user id or an account. Refused while the customer has open orders."""
        return erasure.erase_customer(self.services, erasure.plan_erasure(self.services, customer_id))

    def run(self, *, crash_in: str | None = None, **duration: float) -> None:
        """Advance the clock by `duration`, such as `days=2`; by default until idle, for an hour at most.

        `crash_in` names a step, or an action: the process crashes once, before its result is stored.
        """
        self.table.crash_in = crash_in
        end_time = (
            self.clock.time + (timedelta(**duration) if duration else _DEFAULT_RUN_LIMIT).total_seconds()
        )
        while self._timeouts and (timeout_at := self._timeouts[0][0]) <= end_time:
            self.advance(timeout_at - self.clock.time, while_busy=not duration)
            if self.clock.time < timeout_at:
                break
            self._expire_order(heapq.heappop(self._timeouts)[2])
        else:
            self.advance(end_time - self.clock.time, while_busy=not duration)
        unchecked_events = self.callbacks[self._checked_callback_count :]
        self._checked_callback_count = len(self.callbacks)
        for event in unchecked_events:
            self._check_output(event["order_id"], event)
        if self.table.crash_in:
            self.table.crash_in = None
            raise UsageError(f"crash_in={crash_in!r}: no step or action of that name finished in this run.")

    def send(self, type: str, **fields: object) -> Json:
        """Send any envelope and return the response body."""
        now = int(self.now())
        # pydantic's encoder, because `fields` may contain models and dates.
        body = to_json(envelopes.add_protocol_fields({"type": type, **fields}, now), by_alias=True)
        header = signature.create_signature(split_rotated_values(self.secrets, RELAY_SECRET)[0], body, now)
        reply = handler.handle_request(self.services, body, header, self.invocation())
        response: Json = json.loads(reply.body)
        self._check_output(str(fields.get("order_id")), response)
        return response

    def _check_output(self, order_id: str, message: Json) -> None:
        if "output" in message and order_id in self._actions_by_order_id:
            schema_checks.require_valid_output(self._actions_by_order_id[order_id], message["output"]["data"])

    def _schedule_timeout(self, order: "MarketOrder") -> None:
        heapq.heappush(
            self._timeouts, (self.clock.time + order.record.action_snapshot.timeout_seconds, order.id, order)
        )

    def _expire_order(self, order: "MarketOrder") -> None:
        if (record := OrderRepository(self.services).find_order(order.id)) and not record.has_ended:
            order.cancel("no_selection" if record.state == "proposing" else "expired")

    def _handle_callback(self, url: str, body: bytes, headers: Mapping[str, str]) -> HttpReply:
        if self.relay_replies:
            return self.relay_replies.pop(0)
        self.callbacks.append(json.loads(body))
        return HttpReply(200, b'{"ok":true}')

    def _handle_post(self, url: str, body: bytes, headers: Mapping[str, str]) -> HttpReply:
        self.posts.append((url, json.loads(body)))
        return HttpReply(200, b'{"errcode":0,"code":0}')


def _derive_relay_uid(user: str) -> str:
    """Relay's ids have a fixed form, so a name such as "张三" is hashed into one."""
    is_relay_uid = re.fullmatch("u_[0-9A-Za-z_]{8,64}", user)
    return user if is_relay_uid else "u_" + hashlib.sha256(user.encode()).hexdigest()[:16]


def _require_defined(kind: str, name: str, defined: Mapping[str, object]) -> None:
    """Raise immediately, since the market's rejection would only cause an unrelated assertion to fail."""
    if name not in defined:
        raise UsageError(f"The app has no {kind} named {name!r}. It has: {', '.join(defined) or 'none'}.")


class MarketOrder:
    """The current state of an order, with the customer's requests and the operator's operations."""

    def __init__(self, market: Market, envelope: Json, refusal: Json | None = None) -> None:
        self.id: str = envelope["order_id"]
        self.user_id: str = envelope["user"]["relay_uid"]
        self.staff = OrderOperator(OperatorService(market.services, "staff"), self.id)
        self._market = market
        self._envelope = {key: value for key, value in envelope.items() if key != "type"}
        self._refusal = refusal  # Relay's own, which the supplier never sees
        self.answer = self.repeat()

    def __repr__(self) -> str:
        record = OrderRepository(self._market.services).find_order(self.id)
        history = (
            "; ".join(f"{entry.event_type} {entry.detail}".strip() for entry in record.timeline[-4:])
            if record
            else ""
        )
        return f"<order {self.state}: {history or self.answer}>"

    @property
    def record(self) -> Record:
        return OrderRepository(self._market.services).get(self.id)

    @property
    def state(self) -> str:
        """working, proposing, selected, completed, failed or cancelled."""
        record = OrderRepository(self._market.services).find_order(self.id)
        return record.state if record else "failed"

    @property
    def held(self) -> str | None:
        """The reason the order is on hold, or None."""
        return self.record.held

    @property
    def output(self) -> Any:
        return self._get_latest_response().get("output", {}).get("data")

    @property
    def parts(self) -> list[Json]:
        return list(self._get_latest_response().get("output", {}).get("parts", []))

    @property
    def error(self) -> Any:
        return self._get_latest_response().get("error")

    @property
    def proposals(self) -> list[Json]:
        return list(self._get_latest_response().get("proposals", []))

    @property
    def callbacks(self) -> list[Json]:
        return [event for event in self._market.callbacks if event["order_id"] == self.id]

    def repeat(self) -> Json:
        """Send the same invoke again, as Relay does after a transient error."""
        try:
            self.answer = self._refusal or self._market.send("action.invoke", **self._envelope)
        except Crash:
            self.answer = {}
        return self.answer

    def poll(self) -> Json:
        return self._market.send(**envelopes.build_poll(self.id, self._require_task_id()))

    def select(self, proposal_id: str) -> Json:
        return self._market.send(**envelopes.build_select(self.id, self._require_task_id(), proposal_id))

    def cancel(self, reason: CancelReason = "user_cancelled") -> Json:
        return self._market.send(**envelopes.build_cancel(self.id, self._require_task_id(), reason))

    def _require_task_id(self) -> str:
        if "task_id" not in self.answer:
            raise UsageError(f"The order was never accepted as a task. Its answer was: {self.answer}")
        return str(self.answer["task_id"])

    def _get_latest_response(self) -> Json:
        return self.poll() if "task_id" in self.answer else self.answer
