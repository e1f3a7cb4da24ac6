import re
from datetime import timedelta

import pytest

from purvey.backends import BackendError, OpenClaw
from purvey.supplier.chat import AgentConfig, AgentInfo, Chat, Turn
from purvey.supplier.reply_parts import Usage
from tests.backends.stub_server import KEY, build_completion, build_delta, build_sse, build_usage, send_chat


@pytest.fixture
def kind():
    return "openclaw"


def test_only_the_new_message_is_sent_under_the_conversations_key(server, create_backend):
    server.queue_response(build_completion("好", usage=build_usage(900, 2)))
    agent = AgentInfo(config=AgentConfig(system_prompt="平台的提示"))
    reply = send_chat(create_backend(), conversation_id="c-1", history=[Turn("user", "早")], agent=agent)
    request = server.only_request
    assert request.body == {
        "model": "openclaw/default",
        "messages": [{"role": "user", "content": "你好"}],
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    assert {name: value for name, value in request.headers.items() if "openclaw" in name} == {
        "x-openclaw-session-key": "slashx:c-1",
        "x-openclaw-message-channel": "slashx",
    }
    assert (request.headers["authorization"], reply.usage) == (f"Bearer {KEY}", Usage(900, 2, 902))


@pytest.mark.parametrize("agent", ["sales", "openclaw/sales", "openclaw:sales", "agent:sales"])
def test_a_named_agent_is_named_in_the_session_key_too(server, create_backend, agent):
    server.queue_response(build_completion("好"))
    send_chat(create_backend(agent=agent, model="qwen/plus"), conversation_id="c-1")
    assert server.only_request.body["model"] == "openclaw/sales"
    assert server.only_request.headers["x-openclaw-session-key"] == "agent:sales:slashx:c-1"
    assert server.only_request.headers["x-openclaw-model"] == "qwen/plus"


@pytest.mark.parametrize("agent", ["openclaw", "openclaw/default", "default"])
def test_the_default_agent_keeps_slashxs_own_session_key(server, create_backend, agent):
    server.queue_response(build_completion("好"))
    send_chat(create_backend(agent=agent), conversation_id="c-1")
    assert server.only_request.headers["x-openclaw-session-key"] == "slashx:c-1"


@pytest.mark.parametrize("conversation", ["会话一", "a\r\nx-openclaw-model: big", "x:agent:main", "a" * 999])
def test_unsafe_conversation_id_is_hashed_to_a_stable_key(server, create_backend, conversation):
    server.queue_response(build_completion("好"))
    for _ in range(2):
        send_chat(create_backend(), conversation_id=conversation)
    [key] = {request.headers["x-openclaw-session-key"] for request in server.requests}
    assert re.fullmatch("slashx:[0-9a-f]{64}", key)


def test_a_suppliers_own_question_stays_out_of_the_users_session(server, create_backend):
    server.queue_response(build_completion("好"))
    create_backend().ask(Chat(run_id="r-1", conversation_id="c-1"), "按底价三折，这位客户值得让利吗")
    assert server.only_request.headers["x-openclaw-session-key"] == "run:r-1"


def test_chats_without_a_conversation_id_share_no_memory(server, create_backend):
    server.queue_response(build_completion("好"))
    for _ in range(2):
        send_chat(create_backend())
    assert len({request.headers["x-openclaw-session-key"] for request in server.requests}) == 2


@pytest.mark.parametrize("usage", [None, build_usage(0, 0)])
def test_missing_or_zero_usage_is_unknown(server, create_backend, usage):
    server.queue_response(build_completion("好", usage=usage))
    assert send_chat(create_backend()).usage is None


@pytest.mark.parametrize(
    "answer",
    [
        build_completion("Error: internal error"),
        build_completion("查到一半", "Error: internal error"),
        build_completion("No response from OpenClaw."),
        build_sse(
            build_delta("查到一半"), {"error": {"message": "internal error", "type": "api_error"}}, "[DONE]"
        ),
    ],
)
def test_failure_text_in_a_success_response_is_a_failure(server, create_backend, answer):
    server.queue_response(answer)
    with pytest.raises(BackendError, match=r"run failed|api_error"):
        send_chat(create_backend())


def test_an_answer_may_mention_a_failure_text(server, create_backend):
    server.queue_response(build_completion("日志里的 Error: internal error 表示网关出错"))
    assert send_chat(create_backend()).text.endswith("网关出错")


def test_429_is_reported_with_retry_after(server, create_backend):
    server.queue_response("{}", status=429, headers={"retry-after": "300"})
    with pytest.raises(BackendError, match="HTTP 429") as failure:
        send_chat(create_backend())
    assert failure.value.retry_after == timedelta(minutes=5)


@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/chat/completions"])
def test_gateway_url_variants_are_normalized(server, path):
    server.queue_response(build_completion("好"))
    send_chat(OpenClaw(server.url + path, key="backend"))
    assert server.only_request.path == "/v1/chat/completions"
