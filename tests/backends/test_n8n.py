import json
from base64 import b64encode

import pytest

from purvey.backends import BackendError, N8n
from purvey.supplier.chat import AgentInfo, Turn
from purvey.supplier.errors import Fail
from purvey.supplier.reply_parts import Usage
from tests.backends.stub_server import (
    build_n8n_block,
    build_n8n_line,
    collect_text_chunks,
    encode_json,
    send_chat,
)

CHAT = {
    "run_id": "r-1",
    "trace_id": "t-1",
    "conversation_id": "c-1",
    "agent": AgentInfo(id="a-1"),
    "history": [Turn("user", "早")],
    "extensions": {"tagKey": "售后", "slashxAsync": {"callbackToken": "口令"}},
}
RICH = {
    "schemaVersion": "slashx.response.v1",
    "messages": [
        {"id": "0", "role": "thinking", "content": {"text": "想"}},
        {"id": "1", "content": {"text": "完成", "images": [{"url": "https://example.com/a.png"}]}},
    ],
    "usage": {"promptTokens": 120, "completionTokens": 80, "totalTokens": 200},
}


@pytest.fixture
def kind():
    return "n8n"


def build_respond_block(output):
    return build_n8n_block(encode_json({"output": output}), node="respond")


def test_a_webhook_gets_the_whole_request_without_the_callback_token(server, create_backend):
    server.queue_response(build_n8n_block("好"))
    send_chat(create_backend(), **CHAT)
    body = server.only_request.body
    assert (body["schemaVersion"], body["runId"], body["conversationId"]) == (
        "slashx.request.v1",
        "r-1",
        "c-1",
    )
    assert (body["input"]["text"], body["extensions"]) == ("你好", {"tagKey": "售后"})
    assert body["history"] == [{"role": "user", "content": {"text": "早"}}]


def test_a_chat_trigger_gets_the_new_message_and_a_session(server, create_backend):
    server.queue_response(build_n8n_block("好"))
    send_chat(create_backend(mode="chat", key=None), **CHAT)
    assert server.only_request.body == {
        "action": "sendMessage",
        "chatInput": "你好",
        "sessionId": "slashx:c-1",
        "metadata": {
            "slashxRunId": "r-1",
            "slashxTraceId": "t-1",
            "slashxAgentId": "a-1",
            "extensions": {"tagKey": "售后"},
        },
    }


@pytest.mark.parametrize(
    ("options", "secret", "header", "value"),
    [
        ({}, "s3:x", "x-n8n-auth", "s3:x"),
        ({}, "X-N8N-Auth: s3", "x-n8n-auth", "s3"),
        ({"header": "X-Key"}, " s3\n", "x-key", "s3"),
        ({"auth": "bearer"}, "Bearer s3", "authorization", "Bearer s3"),
        ({"mode": "chat"}, "店:密码", "authorization", "Basic " + b64encode("店:密码".encode()).decode()),
    ],
)
def test_the_secret_goes_in_a_header(server, create_backend, secrets, options, secret, header, value):
    secrets["backend"] = secret
    server.queue_response(build_n8n_block("好"))
    send_chat(create_backend(**options))
    assert (server.only_request.path, server.only_request.headers[header]) == ("/webhook/secret-path", value)


def test_a_path_may_be_chinese(server):
    server.queue_response(build_n8n_block("好"))
    send_chat(N8n(server.url + "/webhook/客服"))
    assert server.only_request.path == "/webhook/%E5%AE%A2%E6%9C%8D"


@pytest.mark.parametrize(
    ("body", "answer"),
    [
        ({"output": "甲", "text": "乙"}, "甲"),
        ({"text": "乙"}, "乙"),
        ([{"output": "甲"}], "甲"),
        ([{"output": "甲"}, {"text": "乙"}], "甲\n\n乙"),
        ({"type": "item", "output": "甲"}, "甲"),
        ("甲", "甲"),
    ],
)
@pytest.mark.parametrize("indent", [None, 2])
def test_json_response_uses_output_and_falls_back_to_text(server, create_backend, body, answer, indent):
    server.queue_response(json.dumps(body, indent=indent))
    assert send_chat(create_backend()).text == answer


@pytest.mark.parametrize("answer", ["第一行\n\n第二行", "42", "[1] 见价目表"])
def test_a_text_response_is_the_answer(server, create_backend, answer):
    server.queue_response(answer, headers={"content-type": "text/html; charset=utf-8"})
    assert send_chat(create_backend()).text == answer


@pytest.mark.parametrize("body", [encode_json(RICH), encode_json([RICH]), build_n8n_block(encode_json(RICH))])
def test_a_slashx_response_keeps_its_rich_content_and_usage_but_not_its_reasoning(
    server, create_backend, body
):
    server.queue_response(body)
    reply = send_chat(create_backend())
    assert (reply.text, reply.usage, list(reply.asides)) == ("完成", Usage(120, 80, 200), [])
    assert [file.url for file in reply.files] == ["https://example.com/a.png"]


def test_a_workflows_own_error_is_shown_to_the_user(server, create_backend):
    server.queue_response(
        encode_json(RICH | {"runStatus": "error", "error": {"code": "SOLD_OUT", "message": "已售完"}})
    )
    with pytest.raises(Fail, match="已售完"):
        send_chat(create_backend())


@pytest.mark.parametrize(
    ("stream", "expected"),
    [
        (
            build_n8n_block("我查", "一下") + build_n8n_block() + build_n8n_block("有", "货"),
            ["我查", "一下", "有", "货"],
        ),
        ('{"type":"keepalive"}\n' + build_n8n_block("好") + build_n8n_line("new-kind", "x"), ["好"]),
        (build_n8n_block("哈", "哈", "哈哈") + build_n8n_block("哈哈哈哈"), ["哈", "哈", "哈哈", "哈哈哈哈"]),
        (build_n8n_block("{}", " 是空对象"), ["{}", " 是空对象"]),
        (build_respond_block("有货"), ["有货"]),
        (build_n8n_block("有", "货") + build_respond_block("有货"), ["有", "货"]),
        (build_n8n_block("有", "货") + build_respond_block("有货，明天发"), ["有", "货", "，明天发"]),
        (
            build_n8n_block("我查一下") + build_n8n_block("有货") + build_respond_block("有货"),
            ["我查一下", "有货"],
        ),
        (build_n8n_block("有货") + build_respond_block("已下单"), ["有货", "\n\n已下单"]),
        (
            build_n8n_block("今天有货") + build_respond_block("甲") + build_respond_block("乙"),
            ["今天有货", "\n\n甲", "\n\n乙"],
        ),
        (build_n8n_block("有货") + build_n8n_block('{"cost":3}', node="respond"), ["有货"]),
        (
            build_n8n_line("begin", node="tool")
            + build_n8n_line("error", node="tool")
            + build_n8n_block("换个办法"),
            ["换个办法"],
        ),
    ],
)
def test_stream_text_is_not_duplicated(server, create_backend, stream, expected):
    server.queue_response(stream)
    assert collect_text_chunks(create_backend()) == expected


@pytest.mark.parametrize(
    ("body", "content_type", "cause"),
    [
        (
            build_n8n_block("一") + build_n8n_line("begin") + build_n8n_line("item", "半"),
            "application/json",
            "truncated in the middle",
        ),
        (build_n8n_block("一") + build_n8n_line("error"), "application/json", "node failed"),
        (
            build_n8n_block("一") + build_n8n_line("error", "坏了") + build_respond_block("一"),
            "application/json",
            "node failed",
        ),
        (build_n8n_block("一") + '{"type":"beg', "application/json", "truncated or is not"),
        (build_n8n_block(), "application/json", "both the trigger and the AI Agent"),
        ("", "application/json", "empty"),
        (encode_json({"message": "Workflow was started"}), "application/json", "change Respond"),
        (encode_json({"output": "Agent stopped due to max iterations."}), "application/json", "run failed"),
        (
            build_n8n_block("我查") + build_respond_block("Agent stopped due to max iterations."),
            "application/json",
            "run failed",
        ),
        (encode_json({"message": "别的"}), "application/json", "`output` or `text`"),
        (encode_json(RICH | {"messages": "x"}), "application/json", "malformed"),
        (encode_json(RICH | {"runStatus": "running"}), "application/json", "before it had finished"),
        (b"%PDF-1.7\xff", "application/pdf", "a file"),
        ("<!DOCTYPE html><title>登录</title>", "text/html", "web page"),
        ('{"output":"半', "text/plain", "broken JSON"),
    ],
)
def test_unusable_response_is_a_failure(server, create_backend, body, content_type, cause):
    server.queue_response(body, headers={"content-type": content_type})
    with pytest.raises(BackendError, match=cause):
        send_chat(create_backend())
