"""Invariants over the sales records. Expected values come from the orders' JSON and the deployed prices."""

from msgspec import json

from tests.simulation.order_trace import SALES, Violation
from tests.simulation.relay_order import RelayOrder

# 3 % of each price, rounded half up.
_FEES = {5050: 152, 7700: 231, 9900: 297, 12_000: 360}


def check_sales(simulation):
    """Called once no actor is scheduled, when every order is past its retention period."""
    entries = simulation.aws.table.entries
    sales = [
        json.decode(entry.body)
        for name in entries
        if name.startswith("sales#")
        for entry in entries[name].values()
    ]
    sales_by_id = {sale["id"]: sale for sale in sales if sale.get("kind") != "chat"}
    chat_count = sum(sale.get("kind") == "chat" for sale in sales)
    if len(sales_by_id) + chat_count != len(sales):
        raise Violation(SALES, "an order has two sales records")
    for trace in simulation.traces:
        stored = json.decode(trace.item.body) if trace.item else {}
        if "ended_at" in stored and "is_test" not in stored:
            trace.require(stored["id"] in sales_by_id, SALES, "it ended without a sales record")
            _check_order_sale(simulation, trace, stored, sales_by_id.pop(stored["id"]))
    if sales_by_id:
        raise Violation(SALES, f"{min(sales_by_id)} has a sales record, and is not an ended real order")
    chat_items = [item for key, item in simulation.aws.table.items.items() if key.startswith("chat#")]
    answers = [json.decode(json.decode(item.body).get("answer", "{}")) for item in chat_items]
    statuses = {answer["runStatus"] for answer in answers if answer}
    if chat_count > 1 or (statuses and chat_count != (statuses == {"success"})):
        raise Violation(SALES, f"a chat that was answered {statuses} has {chat_count} sales records")


def _check_order_sale(simulation, trace, stored, sale):
    is_completed, status = stored["state"] == "completed", stored.get("result_status")
    expected = {
        "state": stored["state"],
        "ended_at": stored["ended_at"],
        "is_confirmed": status in ("returned", "acknowledged"),
    }
    if "turned_down" not in stored:
        is_billed = trace.action_spec.code != "readonly"
        amount = stored["terms"].get("amount")
        trace.require(
            amount in trace.prices_before_acceptance if is_billed else amount is None,
            SALES,
            f"its price is {amount}, and at acceptance it was one of {trace.prices_before_acceptance}",
        )
        if is_billed and amount != simulation.price_cents:
            simulation.coverage["sale at an earlier price"] += 1
        if "chosen" in stored:
            amount = stored["offers"][stored["chosen"]]["price"]
        is_charged = (
            is_billed and is_completed and status != "written_off" and isinstance(trace.customer, RelayOrder)
        )
        expected |= {"amount_cents": amount, "fee_cents": _FEES[amount] if is_charged else 0}
    actual = {name: ({"is_confirmed": False, "fee_cents": 0} | sale).get(name) for name in expected}
    trace.require(actual == expected, SALES, f"its sales record has {actual}, expected {expected}")
