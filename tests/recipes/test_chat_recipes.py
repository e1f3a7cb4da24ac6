"""The recipes for a support chat and for an agent framework."""

import json

from purvey.backends import OpenAI
from purvey.testing import Market
from tests.backends.stub_server import StubServer, build_completion, build_usage, encode_json
from tests.backends.tool_calls import build_tool_response, get_results
from tests.recipes.fixtures import load_recipe


def test_the_support_chat_remembers_orders_looks_up_and_transfers():
    recipe = load_recipe("customer_service")
    market = Market(recipe.app)
    with StubServer() as server:
        recipe.model = OpenAI(
            server.url, "test", tools=[recipe.remember_name], readonly_tools=[recipe.list_my_orders]
        )
        for call in (("remember_name", '{"name": "王芳"}'), ("list_my_orders",), ("list_my_orders",)):
            server.queue_response(build_tool_response(call))
            server.queue_response(build_completion("好的。"))
        assert market.chat("support", "下单").text == "请先告诉我名片上的姓名。"
        assert market.chat("support", "我叫王芳").text == "好的。"
        order = market.chat("support", "下单")  # in another conversation
        assert order.charged and f"SF{order.order_id[-8:]}" in order.text
        market.chat("support", "我的订单呢？")
        market.chat("support", "我的订单呢？", user="another-user")
    own_orders, other_orders = (json.loads(get_results(server.requests[index])[0]) for index in (3, 5))
    assert ([(row["id"], row["state"]) for row in own_orders], other_orders) == (
        [(order.order_id, "completed")],
        [],
    )

    question = order.say("转人工").say("名片印错了", wait=False)
    question.conversation.reply("抱歉，马上重印。")
    assert question.wait().text == "抱歉，马上重印。"


def build_json_completion(**message):
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", **message}}
    usage = build_usage(10, 2) | {"total_tokens": 12}
    fields = {"id": "c", "object": "chat.completion", "created": 1, "model": "test"}
    return encode_json(fields | {"choices": [choice], "usage": usage})


def test_the_pydantic_ai_agent_gets_the_history_calls_its_tool_and_reports_usage():
    recipe = load_recipe("agent_framework")
    market = Market(recipe.app, secrets={"deepseek": "sk-test"})
    call = {"id": "c1", "type": "function", "function": {"name": "list_my_orders", "arguments": "{}"}}
    with StubServer() as server:
        recipe.BASE_URL = server.url
        for message in ({"content": "您好。"}, {"tool_calls": [call]}, {"content": "您还没有订单。"}):
            server.queue_response(
                build_json_completion(**message), headers={"content-type": "application/json"}
            )
        run = market.chat("assistant", "你好").say("我的订单呢？")
    assert (run.text, run.charged_tokens) == ("您还没有订单。", (20, 4))
    contents = [message.get("content") for message in server.requests[2].body["messages"]]
    assert contents[1:4] == ["你好", "您好。", "我的订单呢？"]
    assert server.requests[2].body["messages"][-1]["tool_call_id"] == "c1"
