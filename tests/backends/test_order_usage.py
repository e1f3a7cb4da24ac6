"""The tokens that back ends report for an order reach its sales record."""

from datetime import timedelta

import pytest

from purvey import Fail, Order, Usage
from purvey.testing import Market
from tests.backends.sample_supplier import PLAIN, Job, Text, create_supplier
from tests.backends.stub_server import KEY, build_completion, build_usage


def run_and_get_token_counts(app, action):
    market = Market(app, secrets={"backend": KEY})
    market.order(action, topic="茶叶")
    market.run()
    [sale] = market.list_sales()["sales"]
    return [sale["state"], *(sale[f"{name}_tokens"] for name in ("prompt", "completion", "total"))]


def test_tokens_are_summed_over_executions_and_not_again_on_replay(server, create_backend):
    for _ in range(2):
        server.queue_response(build_completion("好", usage=build_usage(30, 12)))
    app, model = create_supplier(), create_backend()

    @app.action(**PLAIN, steps=True)
    def write(order: Order, job: Job) -> Text:
        order.step("draft", lambda: model.ask(order, job).text)
        order.sleep("pause", timedelta(seconds=30))
        order.step("own-model", lambda: order.record_usage(Usage(total_tokens=100)))
        return Text(text=order.step("review", lambda: model.ask(order, job).text))

    assert run_and_get_token_counts(app, write) == ["completed", 60, 24, 184]


def test_tokens_of_an_unusable_response_are_recorded(server, create_backend):
    server.queue_response(build_completion(" ", usage=build_usage(30, 10**30)))
    app, model = create_supplier(), create_backend()

    @app.action(**PLAIN)
    def write(order: Order, job: Job) -> Text:
        return model.act(order, job, Text)

    assert run_and_get_token_counts(app, write) == ["failed", 30, 10**12, 10**12]


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize(
    ("is_refused", "expected"), [(False, ["completed", 30, 12, 142]), (True, ["failed", 30, 12, 42])]
)
def test_tokens_of_a_check_hook_are_recorded(server, create_backend, mode, is_refused, expected):
    server.queue_response(build_completion("好", usage=build_usage(30, 12)))
    app, model = create_supplier(), create_backend()
    options = {"mode": mode, "timeout": timedelta(hours=1)} if mode == "async" else {}

    @app.action(**PLAIN | options)
    def write(order: Order, job: Job) -> Text:
        order.record_usage(Usage(total_tokens=100))
        return Text(text="好")

    @write.check
    def screen_topic(order: Order, job: Job) -> None:
        model.ask(order, job)
        if is_refused:
            raise Fail("不接这个题目")

    assert run_and_get_token_counts(app, write) == expected
