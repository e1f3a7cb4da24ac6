"""A supplier with priced actions and a billed chat, and orders from named customers."""

from datetime import datetime, timedelta

from pydantic import BaseModel, Field

from purvey import Chat, Fail, File, Order, Reply, Supplier, Usage
from purvey.backends import Desk
from purvey.engine import sales
from purvey.markets.relay import binding
from purvey.orders.limits import CHINA_TIMEZONE
from purvey.testing.fake_relay import envelopes
from purvey.testing.market import MarketOrder

MONTH_START = datetime(2090, 3, 1, tzinfo=CHINA_TIMEZONE).timestamp()
ASYNC = {
    "mode": "async",
    "risk": "medium",
    "timeout": timedelta(days=2),
    "rehearsal": "same",
    "needs_account": False,
}


class Request(BaseModel):
    text: str = Field("名片", title="内容")
    note: str = Field("", title="备注")


class Result(BaseModel):
    text: str
    file: File | None = None


def create_supplier(amount=9900, **options):
    app = Supplier("印刷店", "印名片", ["content"], binding_url="https://shop.test/bind", **options)
    app.execution_count = 0

    @app.action(title="印名片", amount=amount, steps=True, **ASYNC)
    def print_cards(order: Order, request: Request) -> Result:
        app.execution_count += 1
        if request.text == "fail":
            raise Fail("缺纸")
        if request.note != "attach":
            return Result(text=request.text)
        order.step("scan", lambda: order.attach("scan.txt", f"scan {request.text}".encode()).url)
        for number in range(30):  # enough to move the steps to a page
            order.step(f"draft-{number}", lambda: request.text[:100])
        return Result(text=request.text, file=order.attach("proof.txt", f"proof {request.text}".encode()))

    @print_cards.chat(name="printer")
    def map_chat(chat: Chat) -> Request:
        return Request(text=chat.text)

    app.add_action("design", title="设计", amount=50_000, input=Request, output=Result, by=Desk(), **ASYNC)

    @app.chat(billed_by_token=True)
    def advisor(chat: Chat):
        app.execution_count += 1
        if chat.text == "fail":
            raise Fail("不行")
        return Reply(f"收到 {chat.text}", usage=Usage(prompt_tokens=30, completion_tokens=12))

    return app


def place_order(
    market, action="print_cards", *, user="u_customer1", name=None, account=None, order_id=None, **input
):
    if account:
        market.send(**envelopes.build_binding_verify(user, binding.issue_code(market.services, account)))
    order_id = order_id or envelopes.generate_order_id(test=False, suffix=market.services.generate_token(10))
    market.clock.time += 0.01
    envelope = envelopes.build_invoke(order_id, action, input, envelopes.build_user(user, name, account))
    return MarketOrder(market, envelope)


def list_all_pages(api, path, key, **parameters):
    rows = []
    while True:
        response = api.get(path, params=parameters)
        assert response.status_code == 200, response.text
        rows += response.json()[key]
        if not response.json()["next"]:
            return rows
        parameters["before"] = response.json()["next"]


def store_sale(market, number, ended_at=None, **fields):
    defaults = {"id": f"ord_{number}", "market": "relay", "action": "design", "state": "completed"}
    sale = sales.Sale(ended_at=ended_at or market.clock.now(), **defaults | fields)
    market.table.put_entries(sales.build_entries(sale, market.clock.now(), market.services.generate_token(6)))
    return sale
