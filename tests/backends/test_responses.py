"""Finish reasons, usage, JSON fences and chat history."""

import json

import pytest

from purvey import Chat
from purvey.backends import BackendError
from purvey.supplier.chat import Media, Turn
from purvey.supplier.reply_parts import Usage
from purvey.testing import Market
from tests.backends.sample_supplier import Notes, Text, create_supplier, run_order
from tests.backends.stub_server import (
    KEY,
    build_completion,
    build_delta,
    build_sse,
    build_stream,
    build_usage,
    encode_json,
    send_chat,
)


@pytest.mark.parametrize(
    "reason", ["aborted", "model_context_window_exceeded", "SAFETY", "sensitive", "新的"]
)
def test_an_incomplete_or_unknown_ending_is_not_sold(server, create_backend, reason):
    server.queue_response(build_sse(build_delta("一半"), build_delta(finish=reason), "[DONE]"))
    order = run_order(create_backend(), Text)
    assert (order.state, order.output, len(server.requests)) == ("failed", None, 1)
    app = create_supplier()
    app.add_chat("model", by=create_backend())
    assert not Market(app, secrets={"backend": KEY}).chat("model", "你好").charged


@pytest.mark.parametrize("reason", ["stop", "STOP", "end_turn", "eos"])
def test_a_complete_ending_is_reported_as_stop(server, create_backend, reason):
    server.queue_response(build_sse(build_delta("好", finish=reason)))
    assert send_chat(create_backend()).finish_reason == "stop"


@pytest.mark.parametrize("kind", ["n8n"])
def test_a_workflows_filtered_ending_is_not_sold(server, create_backend):
    message = {"role": "assistant", "content": {"text": "一半"}, "meta": {"finishReason": "content_filter"}}
    server.queue_response(encode_json({"schemaVersion": "slashx.response.v1", "messages": [message]}))
    with pytest.raises(BackendError, match="content_filter"):
        send_chat(create_backend())


def test_usage_inside_a_choice_is_read(server, create_backend):
    last_chunk = {"choices": [{"delta": {}, "finish_reason": "stop", "usage": build_usage(7, 2)}]}
    server.queue_response(build_sse(build_delta("好"), last_chunk))
    assert send_chat(create_backend()).usage == Usage(7, 2, 9)


@pytest.mark.parametrize(
    "template",
    ["```json\n%s\n```", "好的：\r\n```JSON\r\n%s\r\n``` 请查收", "````json\n%s\n````", "```\n%s```"],
)
@pytest.mark.parametrize("indent", [None, 2])
def test_fenced_json_may_contain_a_fence(server, create_backend, template, indent):
    notes = {"note": "```json\n{}\n```", "urgent": True}
    server.queue_response(build_completion(template % json.dumps(notes, indent=indent)))
    assert create_backend().ask(Chat(), "写", Notes).model_dump() == notes


@pytest.mark.parametrize("kind", ["openai", "make"])
@pytest.mark.parametrize(
    ("roles", "rounds", "expected"),
    [
        ("aua", None, ["1", "2", "新"]),
        ("uuaa", None, ["0\n\n1", "2\n\n3", "新"]),
        ("uauau", 1, ["2", "3", "4\n\n新"]),
        ("uau", 0, ["新"]),
        ("a", 3, ["新"]),
    ],
)
def test_history_starts_with_the_user_and_alternates(server, create_backend, kind, roles, rounds, expected):
    server.queue_response(build_stream(kind, "好"))
    history = [Turn("user" if role == "u" else "assistant", str(index)) for index, role in enumerate(roles)]
    send_chat(create_backend(context_rounds=rounds, system=None), "新", history=history)
    assert server.only_request.body["messages"] == [
        {"role": "assistant" if index % 2 else "user", "content": text} for index, text in enumerate(expected)
    ]


def test_an_unanswered_question_joins_a_message_with_images(server, create_backend):
    server.queue_response(build_completion("猫"))
    send_chat(
        create_backend(images=True), "", images=[Media(base64="AAAA")], history=[Turn("user", "这是什么")]
    )
    [_, message] = server.only_request.body["messages"]
    assert [part.get("text") for part in message["content"]] == ["这是什么", None]
