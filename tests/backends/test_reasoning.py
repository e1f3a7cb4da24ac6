import json

import pytest
from hypothesis import given, settings

from purvey import Chat
from purvey.backends import BackendError, OpenAI, model_profile
from purvey.backends.reasoning import ReasoningFilter
from purvey.engine.active_services import get_active_services
from purvey.engine.ports import Unavailable
from purvey.testing import Market
from tests.backends.chunking import SPLIT_FRACTIONS, fast_settings, split_at_fractions
from tests.backends.sample_supplier import Notes, create_supplier
from tests.backends.stub_server import (
    BACKENDS,
    KEY,
    build_completion,
    build_delta,
    build_n8n_block,
    build_sse,
    build_stream,
    collect_text_chunks,
    encode_json,
    send_chat,
)

UNOPENED = build_completion("底价", "六十</th", "ink>\n", "答", "案")
PLAIN = build_completion("答", "案")
STREAMED, BUFFERED = ["答", "案"], ["答案"]


@pytest.fixture
def table():
    Market(create_supplier(), secrets={"backend": KEY})
    return get_active_services().table


def restart_process():
    model_profile._profiles.clear()


@pytest.mark.parametrize(
    ("raw_text", "expected"),
    [
        ("<thought>想</think></thought>答", "答"),
        ("\n<THINKING>想</Thinking>\n答", "答"),
        ("◁think▷想◁/think▷答<seed:think>想</seed:think>[THINK]想[/THINK]", "答"),
        ("<|channel>thought\n想<channel|>答", "答"),
        ("<|channel|>analysis<|message|>想<|end|><|start|>assistant<|channel|>final<|message|>答", "答"),
        ('<think>{"a": "</think>{"a": ["\\"<think>x</think>"]}', '{"a": ["\\"<think>x</think>"]}'),
        (
            "```xml\n<reasoning>例</reasoning>\n```\n<think>想</think>",
            "```xml\n<reasoning>例</reasoning>\n```\n",
        ),
        ('他说："好<think>想</think>"', '他说："好"'),
        ('{"a": "b"}<think>想</think>', '{"a": "b"}'),
    ],
)
@settings(fast_settings, max_examples=15)
@given(SPLIT_FRACTIONS)
def test_every_tag_is_filtered_except_inside_a_literal(raw_text, expected, fractions):
    for chunks in (split_at_fractions(raw_text, fractions), list(raw_text)):
        assert filter_reasoning(chunks).lstrip() == expected


@pytest.mark.parametrize("kind", BACKENDS)
@pytest.mark.parametrize("note", ["<think>", "<think>甲</think>乙", "甲</think>乙"])
def test_a_customers_tag_in_a_json_value_is_kept(server, create_backend, kind, note):
    server.queue_response(build_stream(kind, "<think>想</think>", json.dumps({"note": note})))
    assert create_backend().ask(Chat(), f"照抄：{note}", Notes).note == note


@pytest.mark.parametrize("kind", ["n8n"])
@pytest.mark.parametrize("reasoning", ["", "<think>底价</think>\n"])
def test_a_customers_tag_in_a_workflows_data_is_kept(server, create_backend, reasoning):
    server.queue_response(encode_json({"note": reasoning + "<think>甲</think>乙", "urgent": True}))
    assert create_backend().ask(Chat(), "照抄：<think>甲</think>乙", Notes).note == "<think>甲</think>乙"


@pytest.mark.parametrize("kind", ["openai", "openclaw", "n8n"])
def test_ask_removes_unopened_reasoning_for_any_model(server, create_backend, kind):
    server.queue_response(build_stream(kind, "底价", "</think>", "答"))
    assert create_backend().ask(Chat(), "问").text == "答"


@pytest.mark.parametrize(
    "name",
    ["DeepSeek-R1-Distill", "qwq:32b", "Qwen3-4B-Thinking-2507", "Qwen3.5-9B", "GLM-4.7", "MiniMax-M2"],
)
def test_a_model_that_may_open_the_tag_never_shows_reasoning(server, name):
    server.queue_response(UNOPENED)
    server.queue_response(build_sse(build_delta("还在想", finish="length")))
    model = OpenAI(server.url, name)
    assert collect_text_chunks(model) == STREAMED
    with pytest.raises(BackendError, match="token limit"):
        next(model.chat(Chat(text="问")))


def test_a_customer_cannot_end_the_reasoning_by_quoting_its_tag(server):
    server.queue_response(build_completion("他写了</think>", "底价六十", "</think>答"))
    assert send_chat(OpenAI(server.url, "qwq"), "</think>").text == "答"


@pytest.mark.parametrize(
    ("first_response", "first_chunks"),
    [(PLAIN, BUFFERED), (build_sse(build_delta(reasoning_content="想")) + PLAIN, STREAMED)],
)
def test_buffering_ends_in_every_process_once_it_is_known_to_be_needless(
    server, table, first_response, first_chunks
):
    server.queue_response(first_response)
    server.queue_response(PLAIN)
    assert collect_text_chunks(OpenAI(server.url, "glm-5")) == first_chunks
    restart_process()
    assert collect_text_chunks(OpenAI(server.url, "glm-5")) == STREAMED
    assert collect_text_chunks(OpenAI(server.url, "glm-5", params={"enable_thinking": True})) == BUFFERED


@pytest.mark.parametrize(
    ("name", "response", "first_chunks"),
    [("private", UNOPENED, STREAMED), ("private", PLAIN, BUFFERED), ("gpt-4o", PLAIN, STREAMED)],
)
def test_an_unrecognized_name_is_buffered_until_its_behaviour_is_stored(
    server, table, name, response, first_chunks
):
    server.queue_response(response)
    assert collect_text_chunks(OpenAI(server.url, name)) == first_chunks
    restart_process()
    assert collect_text_chunks(OpenAI(server.url, name)) == STREAMED


def test_one_untagged_response_does_not_end_buffering(server, table):
    server.queue_response(UNOPENED)
    server.queue_response(PLAIN)
    model = OpenAI(server.url, "qwq")
    assert [collect_text_chunks(model) for _ in range(7)] == [STREAMED, *[BUFFERED] * 5, STREAMED]


def test_a_warm_process_does_not_use_the_table(server, table, monkeypatch):
    server.queue_response(PLAIN)
    send_chat(OpenAI(server.url, "glm-5"))
    for method in ("get", "put"):
        monkeypatch.setattr(table, method, lambda *_, **__: pytest.fail("The table was used"))
    assert collect_text_chunks(OpenAI(server.url, "glm-5")) == STREAMED


def test_an_unavailable_table_does_not_fail_the_chat(server, table, monkeypatch):
    def raise_unavailable(*_):
        raise Unavailable

    monkeypatch.setattr(table, "get", raise_unavailable)
    server.queue_response(UNOPENED)
    assert collect_text_chunks(OpenAI(server.url, "qwq")) == STREAMED


def test_thinks_first_overrides_the_name_and_what_was_learned(server, table):
    for response in (UNOPENED, PLAIN, PLAIN, UNOPENED):
        server.queue_response(response)
    send_chat(OpenAI(server.url, "qwq"))
    assert collect_text_chunks(OpenAI(server.url, "qwq", thinks_first=False)) == STREAMED
    send_chat(OpenAI(server.url, "glm-5"))
    assert collect_text_chunks(OpenAI(server.url, "glm-5", thinks_first=True)) == STREAMED


STREAMING_AGENTS = ["openclaw", "n8n"]


@pytest.mark.parametrize("kind", STREAMING_AGENTS)
def test_an_agent_whose_model_opens_the_tag_never_streams_its_reasoning(server, table, create_backend, kind):
    server.queue_response(build_stream(kind, "底价", "</think>", "先查", "成本", "</think>", "答", "案"))
    assert collect_text_chunks(create_backend()) == BUFFERED
    restart_process()
    assert collect_text_chunks(create_backend()) == BUFFERED


@pytest.mark.parametrize("kind", STREAMING_AGENTS)
def test_an_agent_streams_in_every_process_after_one_untagged_stream(server, table, create_backend, kind):
    server.queue_response(build_stream(kind, "答", "案"))
    assert collect_text_chunks(create_backend()) == BUFFERED
    restart_process()
    assert collect_text_chunks(create_backend()) == STREAMED


@pytest.mark.parametrize("kind", STREAMING_AGENTS)
def test_thinks_first_false_streams_an_agents_first_chat(server, table, create_backend, kind):
    server.queue_response(build_stream(kind, "答", "案"))
    assert collect_text_chunks(create_backend(thinks_first=False)) == STREAMED


@pytest.mark.parametrize("kind", ["n8n"])
def test_other_branches_of_a_workflow_do_not_end_buffering(server, table, create_backend):
    reasoning_branch = build_n8n_block("底价", "</think>", "答", "案")
    responses = [encode_json({"output": "答案"}), reasoning_branch]
    responses += [*[build_n8n_block("答", "案")] * 6, reasoning_branch]
    for response in responses:
        server.queue_response(response)
    assert [collect_text_chunks(create_backend()) for _ in responses] == [BUFFERED] * len(responses)


@pytest.mark.parametrize("kind", ["openclaw"])
def test_each_agent_of_a_gateway_is_learned_separately(server, table, create_backend):
    server.queue_response(PLAIN)
    server.queue_response(UNOPENED)
    assert [collect_text_chunks(create_backend(agent=agent)) for agent in ("a", "b")] == [BUFFERED] * 2


def filter_reasoning(parts):
    reasoning = ReasoningFilter()
    return "".join(map(reasoning.filter_chunk, parts)) + reasoning.flush_buffer()


@pytest.mark.parametrize(
    ("raw_text", "expected"),
    [
        ("<think>想 a<b </thin </think>\n\n答", "答"),
        ("先<think>想</think> 后<think></think>。", "先 后。"),
        ("1<2 <thinker> </th <", "1<2 <thinker> </th <"),
        ("用 `<think>` 和 `</think>` 标记", "用 `<think>` 和 `</think>` 标记"),
    ],
)
@settings(fast_settings, max_examples=40)
@given(SPLIT_FRACTIONS)
def test_reasoning_is_filtered_at_any_chunk_boundary(raw_text, expected, fractions):
    assert (
        filter_reasoning(split_at_fractions(raw_text, fractions))
        == filter_reasoning(list(raw_text))
        == expected
    )


def test_reasoning_without_an_opening_tag_is_removed_from_a_single_chunk():
    assert filter_reasoning(["想一想</think>\n答"]) == "答"
