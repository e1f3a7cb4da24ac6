"""Backends used as actions, and called from a supplier's own function."""

import json
import socket
from datetime import timedelta

import pytest
from pydantic import BaseModel

from purvey import Order
from purvey.backends import BackendError
from purvey.testing import Market
from tests.backends.sample_supplier import (
    PLAIN,
    Job,
    Notes,
    Quote,
    Text,
    create_supplier,
    every_backend,
    get_logged_causes,
    run_order,
)
from tests.backends.stub_server import (
    AGENTS,
    BACKENDS,
    KEY,
    SYSTEM,
    build_delta,
    build_n8n_block,
    build_sse,
    build_stream,
    encode_json,
)


class Published(BaseModel):
    article_url: str


@every_backend
@pytest.mark.parametrize(
    "chunks",
    [
        ['{"cents"', ": 300}"],
        ['好的：\n```json\n{"cents": 300}\n```\n请查收'],
        ["<think>{}</think>", '报价：{"cents": 300}'],
    ],
)
def test_the_answer_becomes_the_output(server, create_backend, kind, chunks):
    server.queue_response(build_stream(kind, *chunks))
    order = run_order(create_backend())
    assert (order.state, order.output) == ("completed", {"cents": 300, "days": 1})


@pytest.mark.parametrize("kind", ["openai", "openclaw", "make"])
def test_a_model_or_agent_is_given_the_validated_input_and_the_outputs_schema(server, create_backend, kind):
    server.queue_response(build_stream(kind, '{"cents": 300}'))
    run_order(create_backend())
    body = server.only_request.body
    assert json.loads(body["messages"][-1]["content"]) == {"topic": "茶叶", "words": 100}
    rule = body["config"]["additionalSystemPrompt"] if kind == "make" else body["messages"][0]["content"]
    assert json.loads(rule.rpartition("\n")[2]) == Quote.model_json_schema()


@pytest.mark.parametrize("kind", ["openclaw"])
def test_each_order_has_an_agent_session_of_its_own(server, create_backend, kind):
    server.queue_response(build_stream(kind, '{"cents": 300}'))
    order = run_order(create_backend())
    assert server.only_request.headers["x-openclaw-session-key"] == f"order:{order.id}"


@pytest.mark.parametrize("kind", ["n8n"])
@pytest.mark.parametrize("mode", ["webhook", "chat"])
def test_a_workflow_is_given_the_order_and_its_input(server, create_backend, mode):
    server.queue_response(encode_json({"cents": 300}))
    order = run_order(create_backend(mode=mode, auth="header"))
    details = server.only_request.body if mode == "webhook" else server.only_request.body["metadata"]
    assert (details["orderId"], details["isTest"]) == (order.id, False)
    assert details["input"] == {"topic": "茶叶", "words": 100}


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("make", encode_json({"response": "见结果", "jsonResponse": {"cents": 300}})),
        ("n8n", encode_json([{"cents": 300}])),
        ("n8n", encode_json({"output": {"cents": 300}})),
        ("n8n", encode_json({"output": '{"cents": 300}'})),
        ("n8n", build_n8n_block("我算一下") + build_n8n_block('{"cents": 300}', node="respond")),
    ],
)
def test_structured_answers_become_the_output(server, create_backend, body):
    server.queue_response(body)
    assert run_order(create_backend()).output == {"cents": 300, "days": 1}


@pytest.mark.parametrize("kind", ["openai"])
@pytest.mark.parametrize(
    ("mode", "sent"), [("prompt", None), ("object", "json_object"), ("schema", "json_schema")]
)
def test_response_format_is_sent_only_when_asked_for(server, create_backend, kind, mode, sent):
    server.queue_response(build_stream(kind, '{"cents": 300}'))
    run_order(create_backend(json_mode=mode))
    assert server.only_request.body.get("response_format", {}).get("type") == sent


@every_backend
def test_free_text_fills_an_output_that_is_only_text(server, create_backend, kind):
    server.queue_response(build_stream(kind, "好茶", "一杯\n"))
    assert run_order(create_backend(), Text).output == {"text": "好茶一杯"}


@pytest.mark.parametrize("kind", AGENTS)
@pytest.mark.parametrize(
    ("output", "answer"), [(Published, "抱歉，没能发布"), (Notes, '{"error": "没权限"}')]
)
def test_agent_error_text_is_not_accepted_as_output(server, create_backend, kind, output, answer):
    server.queue_response(build_stream(kind, answer))
    order = run_order(create_backend(), output)
    assert (order.state, bool(order.held)) == ("working", True)


def build_failure_responses(kind):
    good = build_stream(kind, '{"cents": 300}')
    return {
        "HTTP 400": {"chunks": [encode_json({"error": {"message": f"{KEY} {SYSTEM} 茶叶"}})], "status": 400},
        "connection closed": {"chunks": [good[:40]], "truncate": True},
        "empty": {"chunks": [build_stream(kind, " ")]},
        "does not fit Quote: cents (greater_than)": {
            "chunks": [build_stream(kind, '{"cents": 0, "茶叶": 1}')]
        },
        "timed out": {"chunks": ["\n"] * 500, "delay_seconds": 0.01},
    }


@every_backend
@pytest.mark.parametrize("cause", build_failure_responses("openai"))
def test_after_a_failure_a_model_fails_the_order_and_an_agent_holds_it(
    server, create_backend, kind, cause, caplog, pooled_connection
):
    answer = build_failure_responses(kind)[cause]
    server.queue_response(*answer.pop("chunks"), **answer)
    order = run_order(create_backend(timeout=timedelta(seconds=0.1 if cause == "timed out" else 30)))
    assert (order.state, bool(order.held)) == (("failed", False) if kind == "openai" else ("working", True))
    assert len(server.requests) <= 1
    assert cause in get_logged_causes(caplog)
    logs_and_callbacks = str([vars(record) for record in caplog.records]) + str(order.callbacks)
    assert not any(secret in logs_and_callbacks for secret in (KEY, SYSTEM, "茶叶"))


@every_backend
def test_401_fails_the_order_without_a_hold(server, create_backend, caplog):
    server.queue_response("{}", status=401)
    order = run_order(create_backend())
    assert (order.state, order.error["code"], len(server.requests)) == ("failed", "not_available", 1)
    assert "Check its key" in get_logged_causes(caplog)


@every_backend
def test_missing_secret_fails_the_order_without_a_hold(server, create_backend, caplog):
    assert run_order(create_backend(key="unset")).state == "failed"
    assert "purvey secrets set unset" in get_logged_causes(caplog)


@every_backend
@pytest.mark.parametrize("status", [429, 500, 503])
def test_only_a_model_is_retried_after_a_transient_status(server, create_backend, kind, status):
    server.queue_response("{}", status=status, headers={"retry-after": "30"})
    server.queue_response(build_stream(kind, '{"cents": 300}'))
    order = run_order(create_backend())
    assert (order.state, len(server.requests)) == (("completed", 2) if kind == "openai" else ("working", 1))


@every_backend
def test_a_backend_that_cannot_be_reached_is_tried_again_and_then_fails_the_order(kind, caplog):
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        order = run_order(
            BACKENDS[kind](f"http://127.0.0.1:{unserved.getsockname()[1]}"), timeout=timedelta(minutes=5)
        )
    assert order.state in ("failed", "cancelled")
    assert get_logged_causes(caplog).count("could not be reached (ConnectionRefusedError)") > 1


@pytest.mark.parametrize("kind", ["openai"])
def test_output_truncated_at_the_token_limit_fails_the_order(server, create_backend):
    server.queue_response(build_sse(build_delta("写到一半", finish="length")))
    assert run_order(create_backend(), Text).state == "failed"


@pytest.mark.parametrize("kind", AGENTS)
def test_a_test_order_never_reaches_an_agent(server, create_backend):
    assert run_order(create_backend(), test=True).state == "failed"
    assert not server.requests


@pytest.mark.parametrize("kind", ["openai"])
def test_ask_never_makes_a_suppliers_own_side_effects_run_again(server, create_backend, kind):
    server.queue_response("{}", status=429)
    app, model, charges = create_supplier(), create_backend(), []

    @app.action(**PLAIN)
    def write(order: Order, job: Job) -> Text:
        charges.append(order.id)
        return model.ask(order, job, Text)

    market = Market(app, secrets={"backend": KEY})
    order = market.order(write, topic="茶叶")
    market.run()
    assert (len(charges), bool(order.held)) == (1, True)


@every_backend
def test_a_supplier_can_catch_a_failure_and_ask_again(server, create_backend, kind):
    server.queue_response("{}", status=503)
    server.queue_response(build_stream(kind, "备用的回答"))
    app, first, fallback = create_supplier(), create_backend(), create_backend()

    @app.action(title="写作", readonly=True)
    def write(order: Order, job: Job) -> Text:
        try:
            return Text(text=first.ask(order, job.topic).text)
        except BackendError:
            return Text(text=fallback.ask(order, job.topic).text)

    assert Market(app, secrets={"backend": KEY}).order(write, topic="茶叶").output == {"text": "备用的回答"}


@pytest.mark.parametrize("kind", AGENTS)
@pytest.mark.parametrize("status", [400, 402, 408, 422])
def test_a_status_that_can_follow_an_agents_tools_holds_the_order(server, create_backend, status):
    server.queue_response("{}", status=status)
    assert (bool(run_order(create_backend()).held), len(server.requests)) == (True, 1)


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("n8n", encode_json({"text": "<think>底价</think>好茶"})),
        ("n8n", encode_json([{"output": {"text": "底价</think>\n好茶"}}])),
        ("make", encode_json({"jsonResponse": {"text": "<think>底价</think>好茶"}})),
    ],
)
def test_reasoning_is_removed_from_structured_output(server, create_backend, body):
    server.queue_response(body)
    assert run_order(create_backend(), Text).output == {"text": "好茶"}


@every_backend
def test_blank_output_does_not_complete_the_order(server, create_backend, kind, caplog):
    server.queue_response(build_stream(kind, '{"text": " "}'))
    assert run_order(create_backend(), Text).state != "completed"
    assert "every field of Text is blank" in get_logged_causes(caplog)


@pytest.mark.parametrize("kind", ["openai"])
@pytest.mark.parametrize(("before", "whole"), [("请求这样写：\n", True), ("", False)])
def test_a_code_block_inside_a_free_text_does_not_replace_it(server, create_backend, kind, before, whole):
    server.queue_response(build_stream(kind, answer := before + '```json\n{"text": "例子"}\n```'))
    assert run_order(create_backend(), Text).output == {"text": answer if whole else "例子"}


@every_backend
def test_a_step_stores_a_backends_reply(server, create_backend, kind):
    server.queue_response(build_stream(kind, "好茶"))
    app, agent = create_supplier(), create_backend()

    @app.action(**PLAIN, steps=True)
    async def write(order: Order, job: Job) -> Text:
        draft = order.once("draft", lambda: agent.ask(order, job.topic))
        order.sleep("rest", timedelta(minutes=1))
        return Text(text=draft["text"])

    market = Market(app, secrets={"backend": KEY})
    order = market.order(write, topic="茶叶")
    market.run()
    assert (order.output, len(server.requests)) == ({"text": "好茶"}, 1)
