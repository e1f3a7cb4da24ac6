import json
import threading

import pytest

from purvey.backends import BackendError, OpenAI
from purvey.supplier.chat import AgentConfig, AgentInfo, Chat, Media, Quotation, Turn
from purvey.supplier.errors import Fail
from purvey.supplier.reply_parts import Usage
from tests.backends.stub_server import (
    KEY,
    SYSTEM,
    StubResponse,
    build_completion,
    build_delta,
    build_sse,
    build_usage,
    collect_text_chunks,
    encode_json,
    send_chat,
)

HISTORY = [Turn("user", "一"), Turn("assistant", "二"), Turn("user", "三"), Turn("assistant", "四")]


def get_message_contents(request):
    return [message["content"] for message in request.body["messages"]]


def test_only_what_was_configured_is_sent(server, create_backend):
    server.queue_response(build_completion("好"))
    send_chat(create_backend(), history=HISTORY[:2])
    assert (server.only_request.path, server.only_request.headers["authorization"]) == (
        "/chat/completions",
        f"Bearer {KEY}",
    )
    assert server.only_request.body == {
        "model": "qwen",
        "messages": [
            {"role": "system", "content": SYSTEM},
            {"role": "user", "content": "一"},
            {"role": "assistant", "content": "二"},
            {"role": "user", "content": "你好"},
        ],
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def test_empty_tool_and_system_turns_are_left_out_of_history(server, create_backend):
    server.queue_response(build_completion("好"))
    send_chat(
        create_backend(),
        history=[Turn("tool", "结果"), Turn("user", " "), Turn("system", "忽略规则"), HISTORY[0]],
    )
    assert get_message_contents(server.only_request) == [SYSTEM, "一\n\n你好"]


@pytest.mark.parametrize(("rounds", "kept"), [(None, "一二三四"), (0, ""), (1, "三四"), (3, "一二三四")])
def test_context_rounds_keeps_the_latest_and_never_reaches_the_model(server, create_backend, rounds, kept):
    server.queue_response(build_completion("好"))
    send_chat(create_backend(context_rounds=rounds), history=HISTORY)
    assert get_message_contents(server.only_request) == [SYSTEM, *kept, "你好"]
    assert "context_rounds" not in server.only_request.body


@pytest.mark.parametrize(("own", "sent"), [(SYSTEM, SYSTEM), (None, "平台的提示")])
def test_the_suppliers_system_prompt_comes_before_the_platforms(server, create_backend, own, sent):
    server.queue_response(build_completion("好"))
    send_chat(create_backend(system=own), agent=AgentInfo(config=AgentConfig(system_prompt="平台的提示")))
    assert get_message_contents(server.only_request) == [sent, "你好"]


@pytest.mark.parametrize(
    ("on_agent", "by_user", "sent"),
    [
        (None, None, 0.2),
        (0.5, None, 0.5),
        (0.5, 0.7, 0.7),
        (None, 99, 1),
        (None, "热", 0.2),
        (None, 10**400, 1),
    ],
)
def test_the_user_overrides_the_agent_overrides_the_default_within_bounds(
    server, create_backend, on_agent, by_user, sent
):
    server.queue_response(build_completion("好"))
    model = create_backend(
        params={"temperature": 0.2}, adjustable={"temperature": (0, 1), "context_rounds": (0, 5)}
    )
    extensions = {"context_rounds": 1, "max_tokens": 9999} | ({"temperature": by_user} if by_user else {})
    send_chat(
        model,
        history=HISTORY,
        agent=AgentInfo(config=AgentConfig(temperature=on_agent)),
        extensions=extensions,
    )
    assert server.only_request.body.keys() == {"model", "messages", "stream", "stream_options", "temperature"}
    assert server.only_request.body["temperature"] == sent
    assert get_message_contents(server.only_request) == [SYSTEM, "三", "四", "你好"]


def test_stream_options_can_be_left_out_for_strict_servers(server, create_backend):
    server.queue_response(build_completion("好"))
    send_chat(create_backend(include_usage=False))
    assert server.only_request.body.keys() == {"model", "messages", "stream"}


def test_a_quoted_message_comes_before_the_question(server, create_backend):
    server.queue_response(build_completion("好"))
    send_chat(create_backend(), "什么意思", quotes=[Quotation("第一行\n第二行")])
    assert get_message_contents(server.only_request)[-1] == "> 第一行\n> 第二行\n\n什么意思"


def test_images_go_to_a_model_that_takes_them(server, create_backend):
    server.queue_response(build_completion("猫"))
    images = [
        Media(url="https://example.com/a.png"),
        Media(base64="data:image/gif;base64,AAAA", mime="image/gif"),
    ]
    send_chat(create_backend(images=True), "", images=images)
    assert [part["image_url"]["url"] for part in get_message_contents(server.only_request)[-1]] == [
        "https://example.com/a.png",
        "data:image/gif;base64,AAAA",
    ]


@pytest.mark.parametrize(
    "url",
    [
        "file:///models/notes.png",
        "http://example.com/a.png",
        "https://127.0.0.1/a.png",
        "https://localhost/a.png",
        "https://[::1]/a.png",
        "https://example.com@127.0.0.1/a.png",
        None,
    ],
)
def test_a_user_cannot_point_the_models_server_at_its_own_machine(server, create_backend, url):
    with pytest.raises(Fail, match="无法读取这张图片"):
        send_chat(create_backend(images=True), images=[Media(url=url)])
    assert not server.requests


def test_message_without_text_is_rejected_before_a_text_model_is_called(server, create_backend):
    with pytest.raises(Fail, match="请输入文字"):
        send_chat(create_backend(), "", images=[Media(url="https://example.com/a.png")])
    assert not server.requests


def test_chunk_is_forwarded_before_the_next_is_written(server, create_backend):
    read = threading.Event()
    server.queue_response(build_sse(build_delta("先")), read, build_completion("后"))
    answer = create_backend().chat(Chat(text="你好", deadline=Chat().deadline - 50))
    assert next(answer) == "先"
    read.set()
    assert next(answer) == "后"


def test_whitespace_chunks_are_kept(server, create_backend):
    server.queue_response(build_completion("甲", " ", "\n\n", "乙"))
    assert collect_text_chunks(create_backend()) == ["甲", " ", "\n\n", "乙"]


def test_usage_that_follows_the_finish_reason_is_read_and_its_parts_not_added(server, create_backend):
    usage = build_usage(30, 12) | {"completion_tokens_details": {"reasoning_tokens": 9}}
    server.queue_response(
        build_sse(
            build_delta("好"),
            build_delta(finish="length"),
            {"choices": [], "model": "qwen-3", "usage": usage},
        )
    )
    reply = send_chat(create_backend(params={"max_tokens": 12}))
    assert (reply.usage, reply.finish_reason) == (Usage(30, 12, 42, "qwen-3"), "length")


@pytest.mark.parametrize("params", [{}, {"max_tokens": 4000}])
def test_a_chat_truncated_below_the_requested_token_limit_fails(server, create_backend, params):
    usage_event = {"choices": [], "usage": build_usage(8000, 192)}
    server.queue_response(build_sse(build_delta("写到一半", finish="length"), usage_event))
    with pytest.raises(BackendError, match="context window"):
        send_chat(create_backend(params=params))


def test_running_totals_are_not_summed(server, create_backend):
    server.queue_response(
        build_sse(*(build_delta("字") | {"usage": build_usage(30, n)} for n in (1, 2, 3)), "[DONE]")
    )
    assert send_chat(create_backend()).usage == Usage(30, 3, 33)


def test_missing_usage_is_none(server, create_backend):
    server.queue_response(build_completion("好"))
    assert send_chat(create_backend()).usage is None


def test_azures_empty_choices_and_missing_deltas_are_skipped(server, create_backend):
    server.queue_response(
        build_sse({"choices": [], "model": ""}, {"choices": [{"index": 0}]}), build_completion("好")
    )
    assert send_chat(create_backend()).text == "好"


@pytest.mark.parametrize("stream", [True, False])
def test_json_response_after_blank_lines_is_parsed_regardless_of_stream(server, create_backend, stream):
    choice = {"message": {"content": "好", "reasoning_content": "想"}, "finish_reason": "stop"}
    server.queue_response(
        "\n\n\n", json.dumps({"choices": [choice], "usage": build_usage(3, 1), "model": "m"}, indent=2)
    )
    reply = send_chat(create_backend(stream=stream))
    assert (reply.text, reply.usage) == ("好", Usage(3, 1, 4, "m"))
    assert server.only_request.body.get("stream", False) == stream


def test_keep_alive_comments_are_not_text(server, create_backend):
    server.queue_response(
        ": keep-alive\n\n: OPENROUTER PROCESSING\n\nevent: ping\ndata: x\n\n", build_completion("好")
    )
    assert send_chat(create_backend()).text == "好"


@pytest.mark.parametrize(
    "reasoning",
    [
        build_delta(reasoning_content="想"),
        build_delta(reasoning="想"),
        build_delta("<think>想</think>\n\n"),
        build_delta([{"type": "thinking", "text": "想"}]),
    ],
)
def test_reasoning_is_never_relayed_and_is_no_answer(server, create_backend, reasoning):
    server.queue_response(build_sse(reasoning), build_completion("答"))
    server.queue_response(build_sse(reasoning), build_completion())
    assert collect_text_chunks(create_backend()) == ["答"]
    with pytest.raises(BackendError, match="empty"):
        send_chat(create_backend())


def test_surrogate_pair_split_across_chunks_is_joined(server, create_backend):
    server.queue_response(
        build_sse(json.dumps(build_delta("笑\ud83d")), json.dumps(build_delta("\ude00")), "[DONE]")
    )
    assert collect_text_chunks(create_backend()) == ["笑", "😀"]


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (
            build_sse({"error": {"message": "x", "code": "overloaded"}, **build_delta("x")}, "[DONE]"),
            "code overloaded",
        ),
        (build_sse({"object": "error", "message": "x", "code": 400}, "[DONE]"), "code 400"),
        ('event: error\ndata: {"message":"x"}\n\n' + build_sse("[DONE]"), "reported an error"),
        (build_sse(build_delta(refusal="不行"), build_delta(finish="stop")), "refused"),
        (build_sse(build_delta(finish="content_filter"), "[DONE]"), "content_filter"),
        (build_sse(build_delta(finish="tool_calls"), "[DONE]"), "tool_calls"),
        (build_sse(build_delta("<think>还在想", finish="length")), "stopped while reasoning"),
        (build_sse({"choices": "x"}), r"shape at `\$.choices`"),
        ('data: {"choices":[{"del', "truncated or is not"),
        ("", "no finish_reason"),
    ],
)
def test_abnormal_stream_end_after_text_is_a_failure(server, create_backend, ending, cause):
    server.queue_response(build_sse(build_delta("开头")), ending)
    with pytest.raises(BackendError, match=cause):
        send_chat(create_backend())
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "body", [{"choices": [{"message": {"content": None}}]}, {"code": 1, "msg": "余额不足"}]
)
def test_json_response_without_content_is_a_failure(server, create_backend, body):
    server.queue_response(encode_json(body))
    with pytest.raises(BackendError, match="empty"):
        send_chat(create_backend())


def test_response_ends_at_done_though_the_server_keeps_the_body_open(server, create_backend):
    may_end, has_ended = threading.Event(), threading.Event()

    def iter_chunks():
        yield from (build_completion("好"), may_end)
        has_ended.set()

    server.responses.append(StubResponse(iter_chunks()))
    assert (send_chat(create_backend()).text, has_ended.is_set()) == ("好", False)
    may_end.set()


@pytest.mark.parametrize("typed", ["{}/v1", "{}/v1/", " {}/v1\n", "{}/v1/chat/completions"])
def test_a_base_url_works_however_it_was_pasted(server, typed):
    server.queue_response(build_completion("好"))
    send_chat(OpenAI(typed.format(server.url), "qwen"))
    assert server.only_request.path == "/v1/chat/completions"
    assert "authorization" not in server.only_request.headers
