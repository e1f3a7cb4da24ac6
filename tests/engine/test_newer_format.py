"""Orders that a newer release stored are reported, and never rewritten."""

import json

import msgspec

from purvey.admin.order_list import list_orders
from purvey.admin.translations import Translator
from purvey.backends import Desk
from purvey.engine import serialization
from tests.sample_supplier import (
    ASYNC,
    create_job_market,
)


def store_in_newer_format(market, order):
    item = market.table.items[key := serialization.make_order_key(order.id)]
    body = json.dumps({"format": 99, "id": order.id})
    market.table.items[key] = msgspec.structs.replace(item, body=body)


def test_a_list_skips_and_names_an_order_of_a_newer_format():
    market, _ = create_job_market(by=Desk(), **ASYNC)
    newer, *others = (market.order("job") for _ in range(4))
    store_in_newer_format(market, newer)
    page = list_orders(market.services, Translator("zh"), tray="waiting")
    assert {row["id"] for row in page["orders"]} == {order.id for order in others}
    assert page["unreadable"] == [newer.id]


def test_the_reconciler_skips_and_reports_an_order_of_a_newer_format(caplog):
    market, _ = create_job_market(by=Desk(), **ASYNC)
    newer, other = market.order("job"), market.order("job")
    store_in_newer_format(market, newer)
    before = market.table.items[key := serialization.make_order_key(newer.id)]
    market.advance(4.3 * 3600)
    assert (other.record.state, market.table.items[key]) == ("failed", before)
    assert market.metrics.values["SweeperRuns"][-1] == 0
    assert any("Deploy a newer release" in getattr(entry, "cause", "") for entry in caplog.records)


def test_an_item_of_a_newer_format_is_never_rewritten():
    market, _ = create_job_market(by=Desk(), **ASYNC)
    order = market.order("job")
    item = market.table.items[key := f"order#{order.id}"]
    newer = msgspec.structs.replace(item, body=json.dumps(json.loads(item.body) | {"format": 99}))
    market.table.items[key] = newer
    assert order.cancel()["error"]["code"] == "temporary"
    market.advance(5 * 3600)
    assert market.table.items[key] == newer
    assert market.metrics.values["SweeperRuns"][-1] == 0
