"""Backends used as SlashX agents, and the summarize example."""

import asyncio
import runpy
from pathlib import Path

import pytest

from purvey import Chat, Citation, DefinitionError, Reply, Supplier
from purvey.testing import Market
from tests.backends.sample_supplier import every_backend
from tests.backends.stub_server import BACKENDS, KEY, build_completion, build_stream, build_usage, encode_json

EXAMPLE = Path(__file__).parents[2] / "layers/service/summarize.py"
ARTICLE = "今年春茶比往年早了十天上市，产量略减，价格与去年持平。"


@pytest.fixture
def app():
    return Supplier(name="青禾内容", description="写作与发布", categories=["content"])


def send_message(app, message="你好", agent="assistant"):
    return Market(app, secrets={"backend": KEY, "model": KEY}).chat(agent, message)


@every_backend
def test_one_line_makes_a_chat_agent(app, server, create_backend, kind):
    server.queue_response(build_stream(kind, "你", "好"))
    app.add_chat("assistant", by=create_backend())
    run = send_message(app)
    assert (run.text, run.charged, run.streamed) == ("你好", True, kind != "make")
    assert "callbackToken" not in str(server.only_request.body)


@every_backend
def test_truncated_response_is_not_charged(app, server, create_backend, kind, caplog):
    answer = build_stream(kind, "前一半", "后一半")
    server.queue_response(answer[: answer.index("后")], truncate=True)
    app.add_chat("assistant", by=create_backend())
    run = send_message(app)
    assert (run.status, run.charged) == ("error", False)
    assert "127.0.0.1" not in run.error_message
    assert any("connection closed" in getattr(record, "cause", "") for record in caplog.records)


@pytest.mark.parametrize("kind", ["openai", "openclaw"])
def test_an_agent_billed_by_token_reports_the_real_counts(app, server, create_backend):
    server.queue_response(build_completion("好", usage=build_usage(31, 7)))
    app.add_chat("assistant", by=create_backend(), billed_by_token=True)
    assert send_message(app).usage == {"promptTokens": 31, "completionTokens": 7, "totalTokens": 38}


@pytest.mark.parametrize("kind", ["n8n"])
def test_a_workflows_buttons_reach_the_user_as_buttons(app, server, create_backend):
    content = {"text": "要吗", "actions": [{"label": "要", "kind": "send_message", "value": "yes"}]}
    server.queue_response(
        encode_json({"schemaVersion": "slashx.response.v1", "messages": [{"id": "1", "content": content}]})
    )
    app.add_chat("assistant", by=create_backend())
    assert [button["value"] for button in send_message(app).buttons] == ["yes"]


@every_backend
def test_a_suppliers_function_can_add_retrieval_and_citations(app, server, create_backend, kind):
    server.queue_response(build_stream(kind, "七天内可退"))
    model = create_backend()

    @app.chat(stream=False)
    def assistant(chat: Chat):
        yield from model.chat(chat.replace(text=f"资料：退货须知\n{chat.text}"))
        yield Reply(citations=[Citation("退货须知")])

    run = send_message(app, "能退吗")
    assert (run.text, [citation["title"] for citation in run.citations]) == ("七天内可退", ["退货须知"])
    assert "资料：退货须知" in str(server.only_request.body)


@every_backend
def test_an_async_function_calls_a_backend_as_a_plain_one_does(app, server, create_backend, kind):
    server.queue_response(build_stream(kind, "好"))
    model = create_backend()

    @app.chat()
    async def assistant(chat: Chat):
        for reply in await asyncio.gather(*(asyncio.to_thread(model.ask, chat, word) for word in "甲乙")):
            yield reply.text
        for chunk in model.chat(chat):
            yield chunk

    assert send_message(app).text == "好好好"


def add_example(app, monkeypatch, base_url, name):
    monkeypatch.setenv("MODEL_BASE_URL", base_url)
    monkeypatch.setenv("MODEL_NAME", name)
    runpy.run_path(str(EXAMPLE))["add_summarize"](app)


def test_summarize_is_not_registered_without_a_model(app, monkeypatch):
    add_example(app, monkeypatch, "", "")
    assert (app.actions, app.agents) == ({}, {})


def test_incomplete_model_configuration_is_an_error(app, monkeypatch):
    with pytest.raises(DefinitionError, match="MODEL_BASE_URL and MODEL_NAME"):
        add_example(app, monkeypatch, "", "qwen")


def test_summarize_works_on_both_markets_for_a_supplier_with_account_binding(server, monkeypatch):
    app = Supplier("青禾内容", "写作与发布", ["content"], binding_url="https://example.com/account")
    server.queue_response(build_completion("春茶早到，", "价格持平。"))
    add_example(app, monkeypatch, server.url, "qwen")
    market = Market(app, secrets={"model": KEY})
    order = market.order("summarize", text=ARTICLE)
    market.run()
    assert order.output == {"summary": "春茶早到，价格持平。"}
    run = send_message(app, ARTICLE, "summarizer")
    assert run.charged
    assert "春茶早到，价格持平。" in run.text + str(run.cards)
    assert not send_message(app, "太短", "summarizer").charged
    assert len(server.requests) == 2


def test_market_with_a_lagging_clock_gives_a_backend_its_full_timeout(app, server):
    server.queue_response(build_stream("openai", "你", "好"))
    app.add_chat("assistant", by=BACKENDS["openai"](server.url))
    market = Market(app, secrets={"backend": KEY})
    market.clock.time -= 3600
    assert market.chat("assistant", "你好").text == "你好"


def test_market_with_a_lagging_clock_signs_requests_with_a_valid_timestamp(app):
    app.chat("echo")(lambda chat: chat.text)
    market = Market(app, secrets={"SLASHX_SIGNING_SECRET": "签名"})
    market.clock.time -= 3600
    assert market.send("ping", challenge="c" * 16)["status"] == "ok"
    market.clock.time -= 3600
    assert market.chat("echo", "你好").text == "你好"
