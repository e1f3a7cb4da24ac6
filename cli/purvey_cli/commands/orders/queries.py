"""`purvey orders list` and `show`."""

import json
from datetime import datetime
from typing import Annotated, Any

import typer

from purvey.orders.limits import CHINA_TIMEZONE
from purvey.orders.record import State, StatusGroup
from purvey.supplier.money import format_yuan
from purvey_cli.commands.options import ApiOptions, AsJson, expand_deployment_options
from purvey_cli.commands.orders.client import OrderApiClient, OrderId, format_status
from purvey_cli.output import print_json, print_result, print_status, print_table

command = typer.Typer()

_MAX_PAGE_SIZE = 100


@command.command("list")
@expand_deployment_options
def list_orders(
    deployment: ApiOptions,
    tray: Annotated[StatusGroup | None, typer.Option(help="Only orders in this status group.")] = None,
    state: Annotated[State | None, typer.Option(help="Only orders in this state.")] = None,
    action: Annotated[str | None, typer.Option(help="Only this action's orders.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="Maximum number of orders.")] = 20,
    before: Annotated[str | None, typer.Option(help="The `next` cursor of an earlier list.")] = None,
    as_json: AsJson = False,
) -> None:
    """List orders, newest first. Personal fields are masked, and times are in China time."""
    api = OrderApiClient(as_json, deployment)
    orders: list[dict[str, Any]] = []
    unreadable_ids: list[str] = []
    while len(orders) < limit:
        filters = {"tray": tray, "state": state, "action": action, "before": before}
        query_params = {name: value for name, value in filters.items() if value}
        page = api.send_request(
            "GET", "", params=query_params | {"limit": min(limit - len(orders), _MAX_PAGE_SIZE)}
        )
        orders += page["orders"]
        unreadable_ids += page.get("unreadable", [])
        if not (before := page["next"]):
            break
    if unreadable_ids and not as_json:
        print_status(f"Skipped, as a newer release stored them; deploy it again: {', '.join(unreadable_ids)}")
    if as_json:
        print_json(
            {"orders": orders, "next": before} | ({"unreadable": unreadable_ids} if unreadable_ids else {})
        )
    elif not orders:
        print_result("No orders.")
    else:
        rows = [
            (
                order["id"],
                _format_timestamp(order["created_at"]),
                order["action"],
                format_status(order),
                order["summary"],
            )
            for order in orders
        ]
        print_table(["Order", "Placed", "Action", "State", "Input"], rows)
        for order in orders:
            for event in order.get("unsent", []):
                print_result(f"{order['id']}: {event['kind']} to {event['to']}: {event['reply']}")
        if before:
            print_status(f"There may be more. Add: --before {before}")


@command.command("show")
@expand_deployment_options
def show_order(deployment: ApiOptions, order: OrderId, as_json: AsJson = False) -> None:
    """Show an order's input, proposals, result and timeline."""
    client = OrderApiClient(as_json, deployment)
    order_view = client.send_request("GET", client.build_path(order))
    if as_json:
        print_json(order_view)
        return
    print_result(
        f"{order_view['id']}  {order_view['action']} on {order_view['market']}: {format_status(order_view)}",
        "bold",
    )
    if order_view["timeout_at"] and not order_view["ended_at"]:
        print_result(f"due: {_format_timestamp(order_view['timeout_at'])}")
    for name in (
        "committed",
        "runs",
        "held",
        "lost_step",
        "customer",
        "input",
        "output",
        "parts",
        "failure",
        "cancel_reason",
        "supplied_result",
        "input_request",
        "submitted_inputs",
        "dispute",
    ):
        if value := order_view.get(name):
            print_result(
                f"{name}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
            )
    _print_section(
        ["Proposal", "Title", "Price", "State", "Delivers"],
        [_build_proposal_row(proposal, order_view) for proposal in order_view["proposals"]],
    )
    _print_section(
        ["Incident", "State", "Detail", "Steps"],
        [
            (
                incident["kind"],
                "resolved" if incident["resolved"] else "open",
                incident["detail"],
                json.dumps(incident["steps"], ensure_ascii=False),
            )
            for incident in order_view.get("incidents", ())  # absent if the stack runs an earlier release
        ],
    )
    _print_section(
        ["Unsent", "To", "Attempts", "Next attempt", "Reply"],
        [
            (
                event["kind"],
                event["to"],
                event["attempts"],
                "parked" if event["parked"] else _format_timestamp(event["next_attempt_at"]),
                event.get("reply") or "",
            )
            for event in order_view["unsent"]
        ],
    )
    _print_section(
        ["Time", "Who", "What", "Note"],
        [
            (_format_timestamp(entry["at"]), entry["who"], entry["what"], entry["note"])
            for entry in order_view["timeline"]
        ],
    )


def _build_proposal_row(proposal: dict[str, Any], order: dict[str, Any]) -> tuple[str, ...]:
    state = (
        "withdrawn" if proposal["withdrawn"] else "chosen" if proposal["id"] == order["proposal_id"] else ""
    )
    price = "" if proposal["price_cents"] is None else format_yuan(proposal["price_cents"])
    output = json.dumps(proposal["deliver"], ensure_ascii=False) if proposal.get("deliver") else ""
    return proposal["id"], proposal["title"], price, state, output


def _print_section(headers: list[str], rows: list[tuple[Any, ...]]) -> None:
    if rows:
        print_result()
        print_table(headers, rows)


def _format_timestamp(timestamp: int) -> str:
    return f"{datetime.fromtimestamp(timestamp, CHINA_TIMEZONE):%m-%d %H:%M:%S}"
