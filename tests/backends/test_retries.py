"""Which failures of a back end are retried, and how an empty balance is reported."""

import gzip

import pytest

from purvey import Chat, Order
from purvey.backends import BackendError, OpenAI
from purvey.backends.errors import create_status_error
from purvey.testing import Market
from tests.backends.sample_supplier import PLAIN, Job, Text, create_supplier, run_order
from tests.backends.stub_server import (
    KEY,
    build_completion,
    build_delta,
    build_sse,
    encode_json,
)

TRANSIENT_FAILURES = [("{}", 500), (build_sse(build_delta(finish="insufficient_system_resource")), 200)]


@pytest.mark.parametrize(("body", "status"), TRANSIENT_FAILURES)
def test_a_transient_failure_is_retried_at_once_and_then_later(server, create_backend, body, status):
    for _ in range(3):
        server.queue_response(body, status=status)
    server.queue_response(build_completion("好"))
    assert (run_order(create_backend(), Text).output, len(server.requests)) == ({"text": "好"}, 4)


def test_a_persistent_server_error_fails_the_order_before_it_times_out(server, create_backend):
    server.queue_response("{}", status=500)
    assert (run_order(create_backend()).error["code"], len(server.requests)) == ("not_available", 2 * 9)


def test_a_chat_is_retried_only_before_its_first_chunk(server, create_backend):
    server.queue_response("{}", status=500)
    server.queue_response(build_sse(build_delta("一半"), build_delta(finish="insufficient_system_resource")))
    chunks = create_backend().chat(Chat(text="你好"))
    assert next(chunks) == "一半"
    with pytest.raises(BackendError, match="insufficient_system_resource"):
        next(chunks)
    assert len(server.requests) == 2


@pytest.fixture
def balance_metrics(monkeypatch):
    values = []
    monkeypatch.setattr(
        "purvey.persistence.memory.MemoryMetrics.publish_metrics",
        lambda _, metrics: values.extend(filter(None, [metrics.get("EmptyBackendBalance")])),
    )
    return values


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (429, {"type": "exceeded_current_quota_error"}),
        (429, {"code": "1113"}),
        (429, {"code": "insufficient_quota"}),
        (400, {"code": "Arrearage"}),
        (402, {}),
        (200, {"code": 1113}),
    ],
)
def test_an_empty_balance_fails_the_order_and_publishes_a_metric(
    server, create_backend, balance_metrics, status, error
):
    server.queue_response(
        gzip.compress(encode_json({"error": error}).encode()),
        status=status,
        headers={"content-encoding": "gzip"},
    )
    assert (run_order(create_backend()).state, len(server.requests), balance_metrics) == ("failed", 1, [1])


def test_an_empty_balance_in_a_suppliers_function_is_not_retried(server, create_backend, balance_metrics):
    server.queue_response("{}", status=402)
    app, model = create_supplier(), create_backend()

    @app.action(**PLAIN, steps=True)
    def write(order: Order, job: Job) -> Text:
        return Text(text=order.step("draft", lambda: model.ask(order, job).text))

    market = Market(app, secrets={"backend": KEY})
    order = market.order(write, topic="茶叶")
    market.run()
    assert (order.state, len(server.requests), balance_metrics) == ("failed", 1, [1])


def test_an_empty_balance_is_reported_when_a_chat_falls_back(server, balance_metrics):
    server.queue_response("{}", status=402)
    app = create_supplier()

    @app.chat()
    def support(chat: Chat):
        try:
            return OpenAI(server.url, "m").ask(chat, chat.text)
        except BackendError:
            return "稍后再试"

    assert (Market(app).chat("support", "你好").text, balance_metrics) == ("稍后再试", [1])


def test_alibabas_insufficient_quota_is_a_rate_limit():
    body = {"error": {"code": "insufficient_quota"}}
    assert (
        create_status_error("https://dashscope.aliyuncs.com/compatible-mode/v1", 429, body, "").fault
        == "busy"
    )
