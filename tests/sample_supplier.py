"""Sample suppliers for tests of the engine."""

from datetime import timedelta

from pydantic import BaseModel

from purvey import Supplier
from purvey.engine.ports import HttpReply
from purvey.engine.repository import OrderRepository
from purvey.testing import Market


class Text(BaseModel):
    text: str = "你好"


ASYNC = {"mode": "async", "timeout": timedelta(hours=2)}
STEPS = {**ASYNC, "steps": True}
MULTI = {"mode": "async_multi", "timeout": timedelta(days=2), "proposal": Text}


def create_empty_supplier(**settings):
    return Supplier("小店", "测试用的小店", ["content"], **settings)


def create_job_market(function=None, app=None, **options):
    """A market whose action "job" takes and returns Text; without `function`, it echoes its input."""
    app = app or create_empty_supplier()
    options = {"title": "办事", "risk": "medium", "input": Text, "output": Text, **options}
    if "by" in options:
        action = app.add_action("job", **options)
    else:
        action = app.action(name="job", **options)(function or (lambda order, input: input))
    return Market(app), action


def propose_two_quotes(order, need):
    order.propose("a", "方案甲", Text(text="甲"), price_cents=100)
    order.propose("b", "方案乙", Text(text="乙"), price_cents=200)


def list_callback_types(order):
    return [event["type"] for event in order.callbacks]


def build_rejection_reply(status, code="", **headers):
    return HttpReply(status, b'{"error":{"code":"%s"}}' % code.encode(), headers)


def record_method_calls(target, method, calls):
    """Append `method` to `calls` on each call of that method of `target`."""
    original = getattr(target, method)

    def record_call(*arguments, **keywords):
        calls.append(method)
        return original(*arguments, **keywords)

    setattr(target, method, record_call)


def raise_error(error):
    raise error


def get_only_order(market):
    (key,) = [key for key, item in market.table.items.items() if item.index_entry]
    return OrderRepository(market.services).get(key.removeprefix("order#"))
