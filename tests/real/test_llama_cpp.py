import runpy
from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel

from purvey import Chat, Reply, Supplier, Turn
from purvey.backends import BackendError, OpenAI
from purvey.testing import Market
from tests.real.servers import MODEL, SECRETS

QUESTION = "What is the capital of France?"


class Place(BaseModel):
    city: Literal["Paris", "Berlin", "北京"]
    is_capital: bool


@pytest.fixture
def create_model(model_url):
    return lambda **options: OpenAI(model_url, MODEL, **{"key": "model"} | options)


def test_streamed_and_buffered_responses_agree_on_text_and_usage(create_model):
    chunks = list(create_model().chat(Chat(text=QUESTION)))
    streamed, plain = Reply.join(chunks), Reply.join(create_model(stream=False).chat(Chat(text=QUESTION)))
    assert len(chunks) > 5
    assert "Paris" in streamed.text
    assert streamed.text.split(".")[0] == plain.text.split(".")[0]
    assert streamed.usage.prompt_tokens == plain.usage.prompt_tokens > 10
    assert streamed.usage.completion_tokens >= len(chunks) - 1


def test_history_reaches_the_model_unless_context_rounds_truncates_it(create_model):
    history = [Turn("user", "My name is Zebulon."), Turn("assistant", "Hello, Zebulon.")]
    chat = Chat(text="What is my name?", history=history)
    assert "Zebulon" in Reply.join(create_model().chat(chat)).text
    assert "Zebulon" not in Reply.join(create_model(context_rounds=0).chat(chat)).text


def test_chinese_generated_one_byte_at_a_time_is_decoded(create_model):
    forced = create_model(params={"grammar": 'root ::= "你好，世界😀"'})
    assert Reply.join(forced.chat(Chat(text="你好"))).text == "你好，世界😀"


def test_a_schema_gives_a_validated_output(create_model):
    assert create_model(json_mode="schema").ask(Chat(), QUESTION, Place).city == "Paris"


def test_a_response_truncated_at_the_token_limit_raises(create_model):
    with pytest.raises(BackendError, match="token limit"):
        create_model(params={"max_tokens": 3}).ask(Chat(), QUESTION)


def test_a_wrong_key_is_named_as_the_cause(create_model):
    with pytest.raises(BackendError, match=r"HTTP 401 \(type authentication_error"):
        create_model(key="wrong").ask(Chat(), QUESTION)


def test_an_input_longer_than_the_context_is_named_as_the_cause(create_model):
    with pytest.raises(BackendError, match="exceed_context_size_error"):
        create_model().ask(Chat(), "很长的文章。" * 5000)


def test_the_summarize_example_completes_an_order(terse_model_url, monkeypatch):
    app = Supplier(name="青禾内容", description="写作与发布", categories=["content"])
    monkeypatch.setenv("MODEL_BASE_URL", terse_model_url)
    monkeypatch.setenv("MODEL_NAME", MODEL)
    runpy.run_path(str(Path(__file__).parents[2] / "layers/service/summarize.py"))["add_summarize"](app)
    market = Market(app, secrets=SECRETS)
    order = market.order(
        "summarize", text="The spring tea came ten days early this year. Prices held steady."
    )
    market.run()
    assert order.state == "completed"
    assert order.output["summary"].endswith(".")


@pytest.mark.parametrize("stream", [True, False])
def test_a_tool_is_called_and_its_result_reaches_the_answer(tool_model_url, stream):
    calls = []

    def get_weather(chat: Chat, city: Literal["Paris", "Berlin"]) -> str:
        """Get the weather in a city."""
        calls.append((chat.user_id, city))
        return f"It is snowing in {city}."

    # This model was not trained to call tools, so the history shows it one call.
    example = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Berlin"}}\n</tool_call>'
    history = [
        Turn("user", "What is the weather in Berlin?"),
        Turn("assistant", example),
        Turn("user", "It is raining in Berlin."),
        Turn("assistant", "It is raining in Berlin."),
    ]
    model = OpenAI(
        tool_model_url,
        MODEL,
        key="model",
        system=f"Answer with {example}",
        stream=stream,
        readonly_tools=[get_weather],
        params={"tool_choice": "required", "parallel_tool_calls": False},
    )
    reply = Reply.join(model.chat(Chat(text="What is the weather in Paris?", history=history, user_id="u1")))
    assert calls == [("u1", "Paris")]
    assert "snowing" in reply.text
    assert reply.usage.prompt_tokens > 400  # each of the two requests has about 250
