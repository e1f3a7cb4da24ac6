"""What an order keeps from its acceptance."""

from datetime import timedelta

import pytest
from pydantic import BaseModel, Field

from purvey.engine import serialization
from purvey.engine.repository import OrderRepository
from purvey.supplier.errors import DefinitionError
from purvey.testing import Market
from tests.sample_supplier import (
    ASYNC,
    MULTI,
    Text,
    create_empty_supplier,
    create_job_market,
)


class Purchase(BaseModel):
    total_cents: int = Field(alias="totalCents")


def echo_amount(order, *_):
    return Text(text=str(order.amount_cents))


@pytest.mark.parametrize(
    "options, expected",
    [
        ({}, ("None", 0)),
        ({"amount": 9950}, ("9950", 299)),
        ({"amount": 9949}, ("9949", 298)),
        ({"relay_fee_cents": 200}, ("None", 200)),
        ({"amount": "totalCents"}, ("1000", 30)),
    ],
)
def test_an_order_has_its_price_and_relays_fee(options, expected):
    app = create_empty_supplier()
    action = app.action(
        name="job", title="办事", risk="medium", input=Purchase, output=Text, **ASYNC, **options
    )(echo_amount)
    action.check(lambda order, input: None)
    market = Market(app)
    order = market.order("job", {"totalCents": 1000})
    action.options["amount"] = 1  # a later price does not apply
    market.run()
    assert (order.output["text"], order.record.fee_cents) == expected


@pytest.mark.parametrize(
    "billing, price_cents, expected",
    [
        ("on_complete", 20_000, ("20000", 600)),
        ("on_complete", 0, ("0", 0)),
        ("on_complete", None, ("1000", 30)),
        ("on_accept", 20_000, ("20000", 30)),
    ],
)
def test_the_selected_proposal_sets_the_price(billing, price_cents, expected):
    def job(order, input):
        order.propose("a", "甲", Text(), price_cents=price_cents)

    market, action = create_job_market(job, **MULTI, amount=1000, billing=billing)
    action.on_select(echo_amount)
    order = market.order("job")
    market.run()
    assert (order.record.amount_cents, order.record.fee_cents) == (1000, 0)
    order.select("a")
    market.run()
    assert (order.output["text"], order.record.fee_cents) == expected


def test_a_chat_order_has_a_price_and_no_fee():
    market, action = create_job_market(echo_amount, **ASYNC, amount=9900)
    action.chat(name="seller")(lambda chat: Text())
    record = OrderRepository(market.services).get(market.chat("seller", "买").order_id)
    assert (record.state, record.amount_cents, record.fee_cents) == ("completed", 9900, 0)


@pytest.mark.parametrize("settings, days", [({}, 90), ({"retention_period": timedelta(days=8)}, 8)])
def test_an_ended_order_expires_after_the_retention_period(settings, days):
    market, _ = create_job_market(app=create_empty_supplier(**settings))
    record = market.order("job").record
    assert (
        market.table.items[serialization.make_order_key(record.id)].expires_at
        == record.ended_at + days * 86400
    )


@pytest.mark.parametrize("period", [30, None, timedelta(days=7), timedelta(days=-1), timedelta.max])
def test_an_invalid_retention_period_is_a_definition_error(period):
    with pytest.raises(DefinitionError, match="retention_period is a timedelta of 8 days"):
        create_empty_supplier(retention_period=period)
