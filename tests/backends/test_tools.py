import asyncio
import json
import threading
from datetime import date
from typing import Annotated

import msgspec
import pytest
from pydantic import AfterValidator, BaseModel, Field

from purvey import Chat, Fail, Order, Retry
from purvey.backends import BackendError, OpenAI
from purvey.supplier.async_bridge import call_function
from purvey.supplier.chat import Turn
from purvey.supplier.errors import DefinitionError
from purvey.supplier.reply_parts import Usage
from purvey.testing import Market
from tests.backends.sample_supplier import PLAIN, Job, Text, create_supplier, get_logged_causes, run_order
from tests.backends.stub_server import (
    KEY,
    build_delta,
    build_sse,
    build_usage,
    encode_json,
    send_chat,
)
from tests.backends.tool_calls import ANSWER, build_call, build_tool_response, get_results


def get_stock(sku: Annotated[str, Field(description="货号")], quantity: int = Field(1, gt=0)) -> dict:
    """查询库存"""
    return {"货号": sku, "quantity": quantity}


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def refund(refunds):
    def refund(job: Chat | Order, fails: bool = False) -> str:
        refunds.append(job)
        if fails:
            raise ConnectionError("password=hunter2")
        return "已退款"

    return refund


def test_the_schema_comes_from_annotations_and_omits_injected_parameters(server, create_backend):
    def list_orders(chat: Chat, schema: date, order: Order | None = None) -> list:
        return [chat.user_id, schema.year, order]

    def get_order_id(order: Order) -> str:
        return order.id

    server.queue_response(build_tool_response(("list_orders", '{"schema": "2027-01-08"}')))
    server.queue_response(ANSWER)
    send_chat(create_backend(tools=[get_stock, list_orders, get_order_id]), user_id="u1")
    stock, orders = (tool["function"] for tool in server.requests[0].body["tools"])
    assert (stock["name"], stock["description"], stock["parameters"]["required"]) == (
        "get_stock",
        "查询库存",
        ["sku"],
    )
    assert stock["parameters"]["properties"]["sku"]["description"] == "货号"
    assert list(orders["parameters"]["properties"]) == ["schema"]
    assert get_results(server.requests[1]) == ['["u1",2027,null]']


def test_streamed_fragments_are_joined_and_reasoning_is_sent_back(server, create_backend):
    server.queue_response(
        build_sse(
            build_delta(reasoning_content="先查"),
            build_delta("我查一下。", reasoning_content="库存"),
            build_delta(tool_calls=[build_call(0, "get_stock", '{"sku"'), build_call(1, "get_stock", None)]),
            build_delta(tool_calls=[{"index": 1, "id": "", "function": {"arguments": '{"sku":"乙"}'}}]),
            build_delta(tool_calls=[{"index": 0, "function": {"name": "", "arguments": ':"甲"}'}}]),
            build_delta(finish="tool_calls") | {"usage": build_usage(10, 2)},
        )
    )
    server.queue_response(ANSWER)
    reply = send_chat(create_backend(tools=[get_stock], params={"tool_choice": "required"}))
    assert (reply.text, reply.usage, reply.finish_reason) == ("我查一下。\n\n有货", Usage(30, 5, 35), "stop")
    assert server.requests[1].body["messages"][2:] == [
        {
            "role": "assistant",
            "content": "我查一下。",
            "reasoning_content": "先查库存",
            "tool_calls": [
                {
                    "id": "c0",
                    "type": "function",
                    "function": {"name": "get_stock", "arguments": '{"sku":"甲"}'},
                },
                {
                    "id": "c1",
                    "type": "function",
                    "function": {"name": "get_stock", "arguments": '{"sku":"乙"}'},
                },
            ],
        },
        {"role": "tool", "tool_call_id": "c0", "content": '{"货号":"甲","quantity":1}'},
        {"role": "tool", "tool_call_id": "c1", "content": '{"货号":"乙","quantity":1}'},
    ]
    assert [request.body.get("tool_choice") for request in server.requests] == ["required", None]


def test_a_buffered_response_without_ids_works_and_only_the_last_round_is_the_output(server, create_backend):
    calls = [{"function": {"name": "get_stock", "arguments": {"sku": sku}}} for sku in "ab"]
    for message in ({"content": "我查一下", "tool_calls": calls}, {"content": "有货"}):
        server.queue_response(encode_json({"choices": [{"message": message, "finish_reason": "stop"}]}))
    assert run_order(create_backend(tools=[get_stock], stream=False), Text).output == {"text": "有货"}
    assert [json.loads(result)["货号"] for result in get_results(server.requests[1])] == ["a", "b"]
    assert len({message["tool_call_id"] for message in server.requests[1].body["messages"][-2:]}) == 2


@pytest.mark.parametrize(
    ("name", "expected"), [("deepseek-flash", " "), ("kimi-k2.6", " "), ("qwen-plus", None)]
)
def test_a_reasoning_placeholder_goes_only_to_providers_that_require_it(server, name, expected):
    server.queue_response(build_tool_response(("get_stock", '{"sku":"a"}')))
    server.queue_response(ANSWER)
    send_chat(
        OpenAI(server.url, name, tools=[get_stock]), history=[Turn("user", "一"), Turn("assistant", "二")]
    )
    messages = server.requests[1].body["messages"]
    assert [item.get("reasoning_content") for item in messages if item["role"] == "assistant"] == [
        expected
    ] * 2


@pytest.mark.parametrize("content", ["<think>底价</think>", "底价</think>", "底价"])
def test_inline_reasoning_before_a_call_goes_to_the_model_only(server, content):
    server.queue_response(build_tool_response(("get_stock", '{"sku":"a"}'), content=content))
    server.queue_response(ANSWER)
    assert send_chat(OpenAI(server.url, "MiniMax-M2", tools=[get_stock])).text == "有货"
    assert server.requests[1].body["messages"][1]["content"] == content


@pytest.mark.parametrize(
    ("call", "hint"),
    [
        (("get_stock", "{}"), "sku: Missing required"),
        (("get_stock", '{"sku": "a", "quantity": 0}'), "quantity: Input should be greater than 0"),
        (("get_stock", '{"sku": "a", "chat": "other"}'), "chat: Unexpected keyword"),
        (("get_stock", '{"sku": '), "Invalid JSON"),
        (("get_stock", '["a"]'), "one JSON object"),
        (("get_stok", "{}"), "The tools are: get_stock"),
    ],
)
def test_the_model_gets_the_error_of_an_invalid_call_and_corrects_it(server, create_backend, call, hint):
    for response in (build_tool_response(call), build_tool_response(("get_stock", '{"sku":"a"}')), ANSWER):
        server.queue_response(response)
    assert send_chat(create_backend(tools=[get_stock])).text == "有货"
    error, result = get_results(server.requests[2])
    assert hint in error
    assert json.loads(result) == {"货号": "a", "quantity": 1}
    echoed_call = server.requests[1].body["messages"][2]["tool_calls"][0]
    assert isinstance(json.loads(echoed_call["function"]["arguments"]), dict)


def test_exception_text_reaches_nobody_and_a_failed_write_is_not_repeated(
    server, create_backend, refund, refunds
):
    def reject_code(_):
        raise ValueError("hunter2")

    def check_code(code: Annotated[str, AfterValidator(reject_code)]) -> None: ...

    failing_call = ("refund", '{"fails": true}')
    server.queue_response(build_tool_response(failing_call, ("check_code", '{"code": "a"}'), failing_call))
    server.queue_response(ANSWER)
    assert send_chat(create_backend(tools=[refund, check_code])).text == "有货"
    assert ["error" in result for result in get_results(server.requests[1])] == [True] * 3
    assert "hunter2" not in str(server.requests)
    assert len(refunds) == 1


def test_fail_in_a_tool_ends_the_order_with_its_message(server, create_backend):
    def reserve() -> None:
        raise Fail("已售罄")

    server.queue_response(build_tool_response(("reserve",)))
    assert run_order(create_backend(tools=[reserve]), Text).error["message"] == "已售罄"


def test_readonly_calls_run_concurrently_and_results_keep_their_order(server, create_backend):
    barrier = threading.Barrier(3, timeout=20)

    class Parcel(BaseModel):
        day: date

    class Summary(msgspec.Struct):
        id: int

    def get_summary(id: int) -> list[Summary]:
        barrier.wait()
        return [Summary(id)]

    async def get_parcel(parcel: Parcel) -> Parcel:
        await asyncio.to_thread(barrier.wait)
        return parcel

    calls = [
        ("get_summary", '{"id":1}'),
        ("get_parcel", '{"parcel":{"day":"2027-01-08"}}'),
        ("get_summary", '{"id":2}'),
    ]
    server.queue_response(build_tool_response(*calls))
    server.queue_response(ANSWER)
    send_chat(create_backend(readonly_tools=[get_summary, get_parcel]))
    assert get_results(server.requests[1]) == ['[{"id":1}]', '{"day":"2027-01-08"}', '[{"id":2}]']


def test_an_async_action_and_its_async_tool_share_an_event_loop(server, create_backend):
    loops = []

    async def record_loop(order: Order) -> str:
        loops.append(asyncio.get_running_loop())
        return order.id

    server.queue_response(build_tool_response(("record_loop",)))
    server.queue_response(ANSWER)
    app, model = create_supplier(), create_backend(tools=[record_loop])

    @app.action(**PLAIN, steps=True)
    async def write(order: Order, job: Job) -> Text:
        loops.append(asyncio.get_running_loop())
        return Text(text=order.once("ask", lambda: model.ask(order, job).text))

    market = Market(app, secrets={"backend": KEY})
    order = market.order(write, topic="茶叶")
    market.run()
    assert (order.output, get_results(server.requests[1])) == ({"text": "有货"}, [order.id])
    assert loops[0] is loops[1]


def test_a_call_from_a_task_does_not_block_the_event_loop(server, create_backend):
    server.queue_response(is_loop_running := threading.Event(), ANSWER)

    async def ask_model():
        asyncio.get_running_loop().call_soon(is_loop_running.set)
        return send_chat(create_backend(), deadline=Chat().deadline - 40).text

    assert call_function(ask_model) == "有货"


def test_rounds_are_bounded(server, create_backend, refund, refunds):
    server.queue_response(build_tool_response(("refund",)))
    with pytest.raises(BackendError, match="max_tool_rounds=2"):
        send_chat(create_backend(tools=[refund], max_tool_rounds=2))
    assert (len(refunds), len(server.requests)) == (2, 3)


@pytest.mark.parametrize(
    "response",
    [
        build_tool_response(("refund",), finish="length"),
        build_tool_response(("refund",), finish="aborted"),
        build_tool_response(("refund",), finish=None),
        build_tool_response(*[("refund",)] * 33),
    ],
    ids=["length", "aborted", "truncated", "too-many"],
)
def test_no_tool_runs_for_an_incomplete_or_oversized_request(
    server, create_backend, refund, refunds, response
):
    server.queue_response(response)
    assert (run_order(create_backend(tools=[refund]), Text).state, refunds) == ("failed", [])


@pytest.mark.parametrize(("body", "status"), [("{}", 429), ("{}", 500), ("{}", 401), (ANSWER, 200)])
def test_a_failure_after_a_write_holds_the_order(server, create_backend, refund, refunds, body, status):
    server.queue_response(build_tool_response(("refund",)))
    server.queue_response(body, status=status)
    order = run_order(create_backend(tools=[refund]))  # ANSWER does not fit the output
    assert (bool(order.held), [job.id for job in refunds]) == (True, [order.id])


def test_a_write_that_raises_holds_the_order(server, create_backend, refund, refunds):
    server.queue_response(build_tool_response(("refund", '{"fails": true}')))
    assert (bool(run_order(create_backend(tools=[refund]), Text).held), len(refunds)) == (True, 1)


def test_retry_in_a_tool_does_not_repeat_an_earlier_write(server, create_backend, refund, refunds):
    def send_receipt() -> None:
        raise Retry

    server.queue_response(build_tool_response(("refund",), ("send_receipt",)))
    assert (bool(run_order(create_backend(tools=[refund, send_receipt]), Text).held), len(refunds)) == (
        True,
        1,
    )


def test_an_order_is_retried_until_a_write_has_run(server, create_backend, refund, refunds):
    server.queue_response(build_tool_response(("get_stock", '{"sku":"a"}')))
    server.queue_response("{}", status=429)
    server.queue_response(build_tool_response(("refund",)))
    server.queue_response("{}", status=500)
    server.queue_response(ANSWER)
    order = run_order(create_backend(tools=[refund], readonly_tools=[get_stock]), Text)
    assert (order.output, len(refunds)) == ({"text": "有货"}, 1)


def test_a_write_tool_is_refused_in_a_repeatable_step(server, create_backend, refund, caplog):
    app, model = create_supplier(), create_backend(tools=[refund])

    @app.action(**PLAIN, steps=True)
    def write(order: Order, job: Job) -> Text:
        return Text(text=order.step("ask", lambda: model.ask(order, job).text))

    market = Market(app, secrets={"backend": KEY})
    order = market.order(write, topic="茶叶")
    market.run()
    assert (order.state, server.requests) == ("failed", [])
    assert "inside order.once" in get_logged_causes(caplog)


def use_unannotated(sku): ...
def use_variadic(*skus: str): ...
def use_lock(lock: threading.Event): ...


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ({"tools": [lambda: 1]}, "defined with def"),
        ({"tools": get_stock}, "a list of functions"),
        ({"tools": [use_unannotated]}, "annotate the parameter 'sku'"),
        ({"tools": [use_variadic]}, "passed by name"),
        ({"tools": [use_lock]}, "no JSON Schema"),
        ({"tools": [get_stock], "readonly_tools": [get_stock]}, "two tools named"),
        ({"max_tool_rounds": 0}, "1 or more"),
    ],
)
def test_an_invalid_tool_is_a_definition_error(options, hint):
    with pytest.raises(DefinitionError, match=hint):
        OpenAI("https://example.com", "m", **options)
