"""Places one Relay order and prints its progress until it reaches a final state."""

import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import typer

from purvey.supplier.money import format_yuan
from purvey.testing.fake_relay.client import FakeRelay
from purvey.testing.fake_relay.endpoint import SupplierResponse
from purvey.testing.fake_relay.json_types import Json
from purvey.testing.fake_relay.order import Callback, RelayOrder
from purvey_cli.errors import SEE_LOG_HINT, CliError, CommandFailedError, UnreachableError
from purvey_cli.output import print_status
from purvey_cli.target import Target

RETRY_DELAYS_SECONDS = (1, 4, 16)  # Relay's back-off after a transient error
PROPOSAL_DEBOUNCE_SECONDS = 1  # a proposal is selected once no new one has arrived for this long
IDLE_HINT_SECONDS = 20
INITIAL_CHECK_INTERVAL_SECONDS = 3
MAX_CHECK_INTERVAL_SECONDS = 30


class StalledOrderMonitor:
    """Queries the order API for why an order is stalled, which the market protocols do not report.

    Disabled if the target has no operator key.
    """

    def __init__(self, target: Target, order_id: str | None) -> None:
        self._target = target
        self._order_id = order_id
        self._interval_seconds = INITIAL_CHECK_INTERVAL_SECONDS
        can_query = order_id and target.has_operator_key
        self._next_check_at = time.monotonic() + self._interval_seconds if can_query else math.inf
        self._has_printed_hint = False
        self.show_command = f"purvey orders show {order_id}{target.command_options}"

    def check_if_due(self) -> None:
        """Rate-limited with exponential back-off. Raises `CommandFailedError` if the order is held."""
        if time.monotonic() < self._next_check_at:
            return
        self._interval_seconds = min(self._interval_seconds * 2, MAX_CHECK_INTERVAL_SECONDS)
        self._next_check_at = time.monotonic() + self._interval_seconds
        with self._target.open_http_client() as client:
            response = client.get(
                f"/api/orders/{self._order_id}", headers=self._target.get_operator_headers()
            )
        if not response.is_success:
            return
        order, admin_url = response.json(), f"{self._target.url}/desk"
        if order["held"]:
            raise CommandFailedError(
                f"{self._order_id} is held for an operator. {order['held']}",
                f"{SEE_LOG_HINT}\nThen resume, complete or fail the order at {admin_url}",
            )
        if order["tray"] == "waiting" and not self._has_printed_hint:
            self._has_printed_hint = True
            print_status(
                f"The order is waiting for an operator or external system. To complete it, open {admin_url}",
                None,
            )


@dataclass(frozen=True)
class OrderOptions:
    choose: str | None  # a proposal's id, "cheapest" or "first"
    cancel_after: float | None
    poll_seconds: float  # 0 disables polling
    timeout_seconds: float


def print_callback(callback: Callback) -> None:
    outcome, http_status, code, _ = callback.result
    line = f"Callback {callback.event.get('type', '')}: answered {http_status}"
    print_status(line if outcome == "applied" else f"{line} ({code or outcome})", "cyan")


def require_valid_response(response: SupplierResponse) -> SupplierResponse:
    """Return `response`, or raise a `CliError` if it is missing, unauthorized or invalid."""
    if response.http_status is None:
        raise UnreachableError(f"There was {response}.", "Check the address, and that Purvey is running.")
    if response.http_status in (401, 403):
        raise CliError(
            f"The supplier returned {response}.", "RELAY_SECRET must be the one that the deployment has."
        )
    if response.protocol_error:
        raise CommandFailedError(f"The supplier returned {response}.", SEE_LOG_HINT)
    return response


class OrderSession:
    def __init__(self, relay: FakeRelay, order: RelayOrder, options: OrderOptions) -> None:
        self._relay = relay
        self._order = order
        self._options = options
        self._printed_proposal_ids: set[str] = set()
        self._rejected_proposal_ids: set[str] = set()
        self._last_proposal_at = time.monotonic()
        self.cancel_status: str | None = None

    def place_order(self, action: str, input: Json, account: str | None) -> None:
        self._send_with_retry(
            "Order", lambda: self._relay.invoke_action(self._order, action, input, account=account)
        )
        if self._order.status == "dispatched":
            raise CommandFailedError(
                "The supplier did not accept the order after Relay's retries.", SEE_LOG_HINT
            )

    def wait_until_final(self, monitor: StalledOrderMonitor) -> None:
        """Return when the order is final or `timeout_seconds` has elapsed."""
        order, options = self._order, self._options
        started_at = last_poll_at = time.monotonic()
        is_idle_hint_pending = True
        while not order.is_terminal and (now := time.monotonic()) < started_at + options.timeout_seconds:
            self._print_new_proposals()
            if options.cancel_after is not None and self.cancel_status is None:
                if now - started_at >= options.cancel_after:
                    self.cancel_status = self._send_with_retry(
                        "Cancel", lambda: self._relay.cancel_order(order)
                    ).status
            elif (
                order.selected_id is None
                and self._list_selectable_proposals()
                and now - self._last_proposal_at >= PROPOSAL_DEBOUNCE_SECONDS
            ):
                self._select_proposal()
            if options.poll_seconds and now - last_poll_at >= options.poll_seconds and not order.is_terminal:
                self._poll_order()
                last_poll_at = time.monotonic()
            if not order.is_terminal:
                monitor.check_if_due()
            if is_idle_hint_pending and now - max(started_at, self._last_proposal_at) > IDLE_HINT_SECONDS:
                is_idle_hint_pending = False
                print_status(f"Still open. To see what it waits for: {monitor.show_command}")
            time.sleep(0.05)

    def _poll_order(self) -> None:
        response = self._relay.poll_order(self._order)
        if response.http_status is None:
            require_valid_response(response)
        if response.status not in ("pending", "proposals"):
            print_status(f"Poll: {response}", None)

    def _list_selectable_proposals(self) -> list[Json]:
        return [
            proposal
            for proposal in self._order.valid_proposals
            if proposal["proposal_id"] not in self._rejected_proposal_ids
        ]

    def _print_new_proposals(self) -> None:
        for proposal in self._order.valid_proposals:
            if proposal["proposal_id"] not in self._printed_proposal_ids:
                self._printed_proposal_ids.add(proposal["proposal_id"])
                self._last_proposal_at = time.monotonic()
                price = [format_yuan(proposal["price_cents"])] if "price_cents" in proposal else []
                days = [f"{proposal['eta_days']} days"] if "eta_days" in proposal else []
                print_status(
                    "  ".join([f"Proposal {proposal['proposal_id']}", proposal["title"], *price, *days]), None
                )

    def _select_proposal(self) -> None:
        self._poll_order()  # fetch all proposals, because a callback may be delayed
        self._print_new_proposals()
        if self._order.is_terminal or not (proposals := self._list_selectable_proposals()):
            return
        ids, choice = [proposal["proposal_id"] for proposal in proposals], self._options.choose
        if choice is None and sys.stdin.isatty():
            while (choice := typer.prompt("Choose a proposal", ids[0], err=True).strip()) not in ids:
                print_status(f"Type one of: {', '.join(ids)}", "yellow")
        if choice in ids:
            selected_id = str(choice)
        elif choice == "cheapest":
            selected_id = min(proposals, key=lambda proposal: proposal.get("price_cents", float("inf")))[
                "proposal_id"
            ]
        elif choice in (None, "first"):
            selected_id = ids[0]
        else:
            raise CliError(
                f"{self._order.id} has no open proposal {choice!r}.",
                f"Give --choose one of: {', '.join(ids)}, cheapest, first.",
            )
        if (
            self._send_with_retry(
                f"Choose {selected_id}", lambda: self._relay.select_proposal(self._order, selected_id)
            ).status
            == "failed"
        ):
            self._rejected_proposal_ids.add(selected_id)

    def _send_with_retry(self, label: str, send: Callable[[], SupplierResponse]) -> SupplierResponse:
        retry_delays = iter(RETRY_DELAYS_SECONDS[:1] if self._order.mode == "sync" else RETRY_DELAYS_SECONDS)
        while True:
            response = require_valid_response(send())
            print_status(f"{label}: {response}  {response.duration_ms} ms", None)
            if not response.is_retryable or (seconds := next(retry_delays, None)) is None:
                return response
            time.sleep(seconds)
