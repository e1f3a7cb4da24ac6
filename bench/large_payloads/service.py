"""A supplier whose inputs and results can be of any size, and whose own work has negligible cost."""

from collections.abc import Iterator
from datetime import timedelta
from functools import cache, partial
from typing import Any

from pydantic import BaseModel

from purvey import Chat, Order, Supplier
from purvey.backends import Desk

app = Supplier("测速", "测速", ["content"], binding_url="https://supplier.test/bind")
OPTIONS: dict[str, Any] = {"title": "测速", "needs_account": False}
ASYNC_OPTIONS = OPTIONS | {"risk": "medium", "timeout": timedelta(days=1)}


class Line(BaseModel):
    name: str
    count: int
    weight: float
    tags: list[str]


class Basket(BaseModel):
    text: str = ""
    lines: list[Line] = []


class Amount(BaseModel):
    amount: int


@app.action(readonly=True, **OPTIONS)
def echo_basket(order: Order, basket: Basket) -> Basket:
    return basket


@app.action(mode="async", steps=True, **ASYNC_OPTIONS)
def run_steps(order: Order, steps: Amount) -> Amount:
    return Amount(amount=sum(order.step(f"第{step}步", partial(int, step)) for step in range(steps.amount)))


@app.action(mode="async", readonly=True, **(ASYNC_OPTIONS | {"risk": "low"}))
def build_result(order: Order, size: Amount) -> Basket:
    return Basket(text="字" * (size.amount // 3))


@app.action(mode="async_multi", proposal=Basket, output=Amount, steps=True, **ASYNC_OPTIONS)
def propose_many(order: Order, proposals: Amount) -> None:
    for number in range(proposals.amount):
        data = Basket(text=f"{number}" + "案" * 10_000)
        order.propose(f"p{number}", f"方案{number}", data, deliver=Amount(amount=number))


manual = app.add_action("manual", mode="async", input=Basket, output=Basket, by=Desk(), **ASYNC_OPTIONS)


@manual.chat(name="long_run")
def parse_long_run(chat: Chat) -> Basket:
    return Basket(text=chat.text)


@app.action(mode="async", steps=True, **ASYNC_OPTIONS)
def approve_basket(order: Order, basket: Basket) -> Amount:
    parts = [{"type": "json", "value": basket}]
    return Amount(amount=len(order.request_input("review", Basket, title="审核", parts=parts).lines))


@app.chat()
def remember(chat: Chat) -> str:
    chat.customer.storage.set("text", chat.text)
    return f"{len(chat.customer.storage.get('text'))} letters"


@app.chat()
def count_orders(chat: Chat) -> str:
    return f"{len(chat.customer.list_orders(100))} orders"


@app.chat()
def order_basket(chat: Chat) -> object:
    return chat.create_order(echo_basket, Basket.model_validate_json(chat.text))


@app.chat()
def transfer(chat: Chat) -> object:
    return chat.transfer_to_operator("已转人工")


def weigh_basket(basket: Basket) -> dict[str, float]:
    return {"grams": sum(line.weight for line in basket.lines)}


@cache
def create_model(base_url: str) -> Any:
    from purvey.backends import OpenAI

    return OpenAI(base_url, "bench", readonly_tools=[weigh_basket])


@app.chat()
def use_tools(chat: Chat) -> Iterator[object]:
    """The message is the model's URL."""
    yield from create_model(chat.text).chat(chat)


@app.chat("echo")
def echo_text(chat: Chat) -> Iterator[str]:
    yield from (chat.text[start : start + 20] for start in range(0, len(chat.text), 20))
