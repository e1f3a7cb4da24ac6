"""Checks that each order's customer view, stored record and journal entries are consistent."""

import msgspec

from purvey.markets.slashx.reply_context import ReplyContext
from purvey.testing.fake_relay.order import POLL_SOURCE

_NEVER_SENT = {"bad signature", "invalid", "path mismatch", "changed duplicate"}
_STATE_BY_SLASHX_STATUS = {"success": "completed", "error": "failed"}


def find_discrepancies(attempts, records, journal, failed_by_operator):
    """`records` maps order id to record, for the whole table."""
    by_run = {
        ReplyContext.from_waiting_request(call).ids.run: record.id
        for record in records.values()
        for call in record.waiting_requests
    }
    ordered_ids = set()
    for attempt in attempts:
        order_id = by_run.get(attempt.run.request["runId"]) if attempt.run else attempt.id
        ordered_ids.add(order_id)
        if (record := records.get(order_id)) is None:
            yield f"{order_id}: lost"
            continue
        numbers = journal.get(order_id, [])
        for problem in (
            *_check_record(attempt, record, numbers, failed_by_operator),
            *_check_customer_view(attempt, record, numbers),
        ):
            yield f"{order_id} ({attempt.kind}): {problem}"
    for order_id in (records.keys() | journal.keys()) - ordered_ids:
        yield f"{order_id}: nobody ordered it"


def find_sales_discrepancies(records, sales, monthly_totals, prices):
    """`prices` pairs an order id with the price of each process that validated its request."""
    if sorted(sale["id"] for sale in sales) != sorted(records):
        yield f"{len(sales)} sales records do not match {len(records)} orders one to one"
    logged_prices = {(order_id, int(price)) for order_id, price in prices}
    for sale in sales:
        if record := records.get(sale["id"]):
            amount = record.action_snapshot.amount_cents
            is_charged = (
                record.state == "completed"
                and record.market == "relay"
                and record.result_status != "written_off"
            )
            expected = (
                record.state,
                amount,
                {5050: 152, 7700: 231}[amount] * is_charged,
                record.is_confirmed or (sale["is_confirmed"] and _has_unknown_delivery(record)),
            )
            actual = tuple(sale[name] for name in ("state", "amount_cents", "fee_cents", "is_confirmed"))
            if actual != expected or (record.id, amount) not in logged_prices:
                yield f"{record.id}: its sales record has {actual}, expected {expected}"
    revenue = sum(sale["amount_cents"] for sale in sales if sale["state"] == "completed")
    if revenue != sum(totals["completed_amount_cents"] for totals in monthly_totals):
        yield f"the totals {monthly_totals} differ from the sales' sum of {revenue}"


def _has_unknown_delivery(record):
    """On DynamoDB the confirmed sale is written before its order, so a kill may leave only the sale."""
    return any(entry.event_type == "send_unknown" for entry in record.timeline)


def explain_lost_confirmation(record):
    """Returns why Purvey cannot know that the customer has the result, or None."""
    if record.state != "completed" or record.is_confirmed:
        return None
    # `_check_customer_view` verifies that the customer did receive the result.
    if _has_unknown_delivery(record):
        return "SlashX took an interrupted callback, and refused its used token on the retry"
    if record.action_snapshot.mode == "sync":
        return "the database failed between a sync result and the write that marks it as returned"
    return None


def _check_record(attempt, record, numbers, failed_by_operator):
    if len(numbers) > 1:
        yield f"its side effect ran {len(numbers)} times"
    if (record.state == "completed") != bool(numbers):
        yield f"{record.state}, with {len(numbers)} side effects"
    if not record.has_ended or record.jobs:
        yield f"left unfinished: {msgspec.json.encode(record.timeline[-3:]).decode()}"
    is_unconfirmed = record.state == "completed" and not record.is_confirmed
    if (record.open_incidents or is_unconfirmed) and not explain_lost_confirmation(record):
        yield f"unconfirmed, or has an incident: {msgspec.json.encode(record.timeline).decode()}"
    if record.outbox:
        yield "a callback was never delivered"
    declined = attempt.job.get("decline") or record.id in failed_by_operator
    if record.state == "failed" and not declined:
        yield f"failed, though nobody declined it: {record.failure}"
    if record.state == "cancelled" and attempt.cancel_after is None:
        yield "cancelled, though the customer never asked"


def _check_customer_view(attempt, record, numbers):
    if run := attempt.run:
        state, problems = _STATE_BY_SLASHX_STATUS.get(run.status, run.status), run.protocol_violations
        delivered = bool(numbers) and numbers[0] in run.text and attempt.job["text"] in run.text
    else:
        order = attempt.order
        state, problems = (
            order.status,
            [*order.result_conflicts, *(_NEVER_SENT & order.outcome_counts.keys())],
        )
        data = (order.result or {}).get("output", {}).get("data", {})
        delivered = [data.get("number")] == numbers[:1] and data["text"] == attempt.job["text"]
        if order.result_source == POLL_SOURCE:
            yield "its result arrived only by the final poll, not by callback"
    yield from problems
    if not attempt.is_finished:
        yield "its customer is still waiting"
    if state != record.state:
        yield f"{state} for the customer, {record.state} for the supplier"
    elif state == "completed" and not delivered:
        yield "the customer's result is not that of the side effect"
