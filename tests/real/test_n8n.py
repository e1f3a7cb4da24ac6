import pytest
from pydantic import BaseModel

from purvey import Chat, Reply, Turn, Usage
from purvey.backends import BackendError, N8n
from tests.real import servers

QUESTION = "What is the capital of France?"


class Job(BaseModel):
    words: int


class Quote(BaseModel):
    cents: int


@pytest.fixture(scope="module")
def n8n_url(tmp_path_factory, model_url):
    with servers.run_n8n(tmp_path_factory.mktemp("n8n"), model_url) as url:
        yield url


@pytest.fixture
def create_webhook(n8n_url):
    return lambda name, key="n8n": N8n(f"{n8n_url}/{name}", key=key)


@pytest.fixture
def create_chat_trigger(n8n_url):
    return lambda name, key="n8n-chat": N8n(f"{n8n_url}/{name}/chat", mode="chat", key=key)


def send_chat(workflow, text=QUESTION, **fields):
    return Reply.join(workflow.chat(Chat(text=text, **fields)))


def test_an_agent_streams_in_both_modes(create_webhook, create_chat_trigger):
    for workflow in (create_webhook("stream"), create_chat_trigger("talk")):
        chunks = list(workflow.chat(Chat(text=QUESTION)))
        assert len(chunks) > 5
        assert "Paris" in "".join(chunks)


def test_respond_to_webhook_does_not_repeat_a_streamed_response(create_webhook):
    text = send_chat(create_webhook("repeat")).text
    assert text.count("The capital of France is Paris") == 1
    assert "output" not in text


def test_a_chat_triggers_memory_follows_the_conversation(create_chat_trigger):
    workflow = create_chat_trigger("talk")
    send_chat(workflow, "Hello, my name is Zebulon.", conversation_id="first")
    assert "Zebulon" in send_chat(workflow, "What is my name?", conversation_id="first").text
    assert "Zebulon" not in send_chat(workflow, "What is my name?", conversation_id="second").text


def test_buffered_responses_are_parsed(create_webhook, create_chat_trigger):
    assert "Paris" in send_chat(create_chat_trigger("plain")).text
    assert send_chat(create_webhook("words")).text == "你好"


def test_a_workflow_sees_the_request_and_may_return_a_rich_response(create_webhook):
    reply = send_chat(
        create_webhook("rich"), "多少钱", history=[Turn("user", "早")], extensions={"slashxAsync": {"a": 1}}
    )
    assert (reply.text, reply.citations[0].title, reply.usage) == ("收到：多少钱", "价目表", Usage(120, 80))
    assert reply.extensions["saw"]["history"] == [{"role": "user", "content": {"text": "早"}}]
    assert reply.extensions["saw"]["extensions"] == {}


def test_a_workflow_turns_an_input_into_an_output(create_webhook):
    assert create_webhook("quote").ask(Chat(), Job(words=4), Quote) == Quote(cents=120)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("mismatch", "empty"),
        ("failing", "node failed"),
        ("exhausted", "max iterations"),
        ("started", "change Respond"),
        ("absent", "HTTP 404"),
    ],
)
def test_a_failed_or_misconfigured_workflow_raises(create_webhook, name, cause):
    with pytest.raises(BackendError, match=cause):
        send_chat(create_webhook(name))


def test_a_wrong_secret_is_rejected_in_both_modes(create_webhook, create_chat_trigger):
    for workflow in (create_webhook("stream", "wrong"), create_chat_trigger("talk", "wrong")):
        with pytest.raises(BackendError, match="HTTP 403"):
            send_chat(workflow)
