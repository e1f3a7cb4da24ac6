from uuid import UUID

import pytest

from purvey.backends import BackendError, Make
from purvey.supplier.chat import Turn
from purvey.supplier.reply_parts import Usage
from tests.backends.stub_server import KEY, SYSTEM, build_event, collect_text_chunks, encode_json, send_chat

HISTORY = [
    Turn("user", "一"),
    Turn("assistant", "二"),
    Turn("tool", "x"),
    Turn("user", "三"),
    Turn("assistant", "四"),
]
STEPS = [
    {"role": "system", "content": SYSTEM},
    {"role": "assistant", "content": "我先查库存", "toolCalls": [{"name": "stock"}]},
    {"role": "tool", "content": "成本 3 元"},
]
EVENTS = "".join(build_event("step", step) for step in STEPS)
LAST_STEP = build_event("step", {"role": "assistant", "content": "有货"})


@pytest.fixture
def kind():
    return "make"


def test_run_sends_the_token_truncated_history_and_config(server, create_backend):
    server.queue_response(encode_json({"response": "有货", "executionSteps": STEPS, "threadId": "t"}))
    llm = {"llmConfig": {"maxTokens": 500}}
    agent = create_backend(
        system=SYSTEM, instructions="简短", context_rounds=1, recursion_limit=5, config=llm
    )
    assert send_chat(agent, history=HISTORY).text == "有货"
    assert server.only_request.path == "/api/v2/ai-agents/v1/agents/a1/run?teamId=7"
    assert server.only_request.headers["authorization"] == f"Token {KEY}"
    assert server.only_request.body == {
        "messages": [
            {"role": "user", "content": "三"},
            {"role": "assistant", "content": "四"},
            {"role": "user", "content": "你好"},
        ],
        "config": {
            "systemPrompt": SYSTEM,
            "additionalSystemPrompt": "简短",
            "historyConfig": {"iterationsFromHistoryCount": 1},
            "invocationConfig": {"recursionLimit": 5},
            **llm,
        },
    }


def test_a_thread_is_stable_for_a_conversation_and_replaces_history(server, create_backend):
    server.queue_response(encode_json({"response": "好"}))
    for conversation in ("c-1", "c-1", "c-2"):
        send_chat(create_backend(threads=True), conversation_id=conversation, history=HISTORY)
    first, again, other = (UUID(request.body.pop("threadId")) for request in server.requests)
    assert first == again != other
    assert server.requests[0].body == {"messages": [{"role": "user", "content": "你好"}], "config": {}}


@pytest.mark.parametrize("names", [("promptTokens", "completionTokens"), ("inputTokens", "outputTokens")])
def test_both_spellings_of_usage_are_read(server, create_backend, names):
    server.queue_response(
        encode_json({"response": "好", "tokenUsageSummary": {names[0]: 8, names[1]: 2, "totalTokens": 10}})
    )
    assert send_chat(create_backend()).usage == Usage(8, 2, 10)


@pytest.mark.parametrize(
    ("done", "answer"), [({"response": "现在有货"}, "现在有货"), ({"threadId": "t"}, "有货")]
)
def test_a_stream_gives_its_answer_once_and_none_of_its_steps(server, create_backend, done, answer):
    server.queue_response(EVENTS, LAST_STEP, build_event("done", done))
    assert collect_text_chunks(create_backend(stream=True)) == [answer]
    assert server.only_request.path == "/api/v2/ai-agents/v1/agents/a1/run/stream?teamId=7"
    assert server.only_request.headers["accept"] == "text/event-stream"


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (LAST_STEP, "without a result"),
        (LAST_STEP + build_event("error", {"code": "SC500"}), "code SC500"),
        (LAST_STEP + build_event("error", "出错了"), "run failed"),
        (build_event("done", {}), "empty"),
        (
            LAST_STEP + build_event("step", {"role": "tool", "content": "3"}) + build_event("done", {}),
            "empty",
        ),
    ],
)
def test_a_stream_without_a_final_answer_has_failed(server, create_backend, ending, cause):
    server.queue_response(EVENTS, ending)
    with pytest.raises(BackendError, match=cause):
        send_chat(create_backend(stream=True))


@pytest.mark.parametrize("path", ["", "/api/v2", "/api/v2/"])
def test_a_zone_works_with_or_without_its_api_path(server, path):
    server.queue_response(encode_json({"response": "好"}))
    send_chat(Make(server.url + path, team_id="7", agent_id=" a1 ", key="backend"))
    assert server.only_request.path == "/api/v2/ai-agents/v1/agents/a1/run?teamId=7"
