"""`chat.create_order`."""

import time
from datetime import timedelta

import pytest
from pydantic import BaseModel, Field, field_validator

from purvey import Chat, Fail, Order, Supplier
from purvey.backends import Desk, OpenAI
from purvey.engine import sales
from purvey.engine.ports import Unavailable
from purvey.markets.slashx import agent_turn
from purvey.testing import Market
from purvey.testing.chat import Conversation
from tests.backends.stub_server import StubServer
from tests.backends.tool_calls import build_tool_response

ASYNC_OPTIONS = {"risk": "medium", "timeout": timedelta(hours=2), "needs_account": False}


class Cards(BaseModel):
    name: str = Field(title="姓名", min_length=1)

    @field_validator("name")
    @classmethod
    def add_title(cls, name):
        return name + "先生"


class Shipment(BaseModel):
    label: str = Field(title="单号")


def create_market(agent, **options):
    app = Supplier(name="印刷", description="名片", categories=["content"])
    app.printed_names, app.agent_runs = [], []

    @app.action(title="印名片", **(ASYNC_OPTIONS | {"mode": "async"} | options))
    def print_cards(order: Order, cards: Cards) -> Shipment:
        app.printed_names.append(cards.name)
        return Shipment(label=f"{cards.name}/{order.account}")

    @print_cards.check
    def refuse_sold_out(order: Order, cards: Cards):
        if "缺货" in cards.name:
            raise Fail("纸张缺货")

    print_cards.chat(name="direct")(lambda chat: {"name": chat.text})
    app.add_action(
        "design",
        title="设计",
        mode="async_multi",
        input=Cards,
        output=Shipment,
        proposal=Shipment,
        by=Desk(),
        **ASYNC_OPTIONS,
    )
    app.add_agent("support", agent)
    return Market(app)


def return_order(chat):
    return chat.create_order("print_cards", {"name": chat.text})


async def return_order_async(chat):
    return return_order(chat)


def return_order_from_generator(chat):
    yield from ()
    return return_order(chat)


async def yield_order_async(chat):
    yield return_order(chat)
    raise AssertionError("A directive ends the agent")


@pytest.mark.parametrize("long_runs", [True, False])
@pytest.mark.parametrize(
    "agent", [return_order, return_order_async, return_order_from_generator, yield_order_async]
)
def test_an_agents_order_behaves_like_action_chat(agent, long_runs):
    market = create_market(agent)
    for text in ("王", "", "缺货"):
        run, expected = (market.chat(name, text, long_runs=long_runs) for name in ("support", "direct"))
        for field in ("status", "text", "cards", "error_code", "error_message", "called_back", "streamed"):
            if text == "王" or field != "streamed":
                assert getattr(run, field) == getattr(expected, field)
        assert run.charged == (text == "王") and not run.protocol_violations
    assert market.app.printed_names == ["王先生"] * 2


@pytest.mark.parametrize("name", ["王", "王" * 20_000], ids=["small", "large"])
def test_a_repeated_run_runs_the_agent_once_and_is_one_order_and_one_sale(name):
    def agent(chat):
        market.app.agent_runs.append(chat.run_id)
        return chat.create_order(market.app.actions["print_cards"], Cards(name=name), account="a1")

    market = create_market(agent)
    user = Conversation(market, "support")
    request = user.build_request("买")
    first, repeat = user.send_request(request, wait=False), user.send_request(request)
    assert first.order_id == repeat.order_id and f"{name}先生/a1" in first.wait().text == repeat.text
    assert (len(market.app.agent_runs), market.app.printed_names) == (1, [name + "先生"])
    month = sales.get_china_month(market.now())
    assert [sale.kind for sale in sales.iter_sales(market.table, month)] == ["order"]


def test_a_retry_places_the_order_that_an_outage_prevented(monkeypatch):
    market = create_market(return_order)
    user, put = Conversation(market, "support"), market.table.put

    def refuse_orders(item, **options):
        if item.key.startswith("order#"):
            raise Unavailable("Throttled")
        put(item, **options)

    request = user.build_request("王")
    with monkeypatch.context() as patch:
        patch.setattr(market.table, "put", refuse_orders)
        assert not user.send_request(request).charged
    assert user.send_request(request).charged and market.app.printed_names == ["王先生"]


def test_a_long_run_can_be_cancelled_and_long_work_needs_one():
    market = create_market(return_order, eta=timedelta(hours=1))
    assert market.chat("support", "王", wait=False).cancel().status == "cancelled"
    assert market.chat("support", "王", long_runs=False).error_code == "LONG_RUN_REQUIRED"
    market.run()
    assert market.app.printed_names == []


def test_a_proposals_button_selects_it_without_running_the_agent():
    def agent(chat):
        market.app.agent_runs.append(chat.text)
        return chat.create_order("design", {"name": "王"}) if chat.text == "设计" else "您好"

    market = create_market(agent)
    run = market.chat("support", "设计", wait=False)
    run.staff.propose("a", "简约", {"label": "A"}, price_cents=100)
    button = run.wait().buttons[0]
    assert Conversation(market, "support", user="other").click(button).text == "您好"
    selection = run.click(button, wait=False)
    selection.staff.complete({"label": "D1"}, proposal_id="a")
    assert "D1" in selection.wait().text
    assert market.app.agent_runs == ["设计", button["value"]]


@pytest.mark.parametrize("stream", [True, False])
def test_an_order_after_text_continues_the_same_response(stream):
    def agent(chat):
        yield "正在下单。"
        yield return_order(chat)

    market = create_market(agent)
    run = market.chat("support", "王", stream=stream)
    assert run.text.startswith("正在下单。") and "王先生" in run.text and run.streamed == stream
    market.run(minutes=10)
    (sale,) = sales.iter_sales(market.table, sales.get_china_month(market.now()))
    assert (sale.kind, sale.is_confirmed) == ("order", True)


def test_a_generator_that_orders_after_its_headers_were_sent_still_delivers(monkeypatch):
    monkeypatch.setattr(agent_turn, "FIRST_CHUNK_SECONDS", 0)

    def agent(chat):
        time.sleep(0.2)
        yield return_order(chat)

    assert "王先生" in create_market(agent).chat("support", "王").text


def test_a_tool_may_return_the_order():
    def order_cards(chat: Chat, name: str):
        """下单"""
        return chat.create_order("print_cards", {"name": name})

    with StubServer() as server:
        server.queue_response(build_tool_response(("order_cards", '{"name": "王"}')))
        run = create_market(OpenAI(server.url, "test", tools=[order_cards]).chat).chat("support", "印名片")
    assert "王先生" in run.text and run.order_id


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(("missing", {}), "no action named"), (("print_cards", 1), "must be a Cards"), ((len, {}), "its name")],
)
def test_wrong_arguments_are_logged_and_not_charged(arguments, message, caplog):
    run = create_market(lambda chat: chat.create_order(*arguments)).chat("support", "王")
    assert run.error_code == "INTERNAL_ERROR" and message in str(vars(caplog.records[0]))
