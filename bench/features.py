"""Storage, approvals, tools, transfers and the admin routes, small and large, on Lambda and on the server."""

import json
import statistics
from functools import cache
from typing import Any
from uuid import uuid4

from bench.cases import Case, Scenarios, assert_body_contains, generate_basket, generate_text
from bench.function_pool import FunctionPool, RecordedInvocation, create_function_pool, run_invocation_chain
from bench.harness import Harness
from bench.local import wait_until
from bench.results import Report, format_cell, format_table, rotate_rounds
from bench.server.function_pool import create_server_pool
from tests.backends.stub_server import StubServer, build_completion, build_delta, build_sse
from tests.deployed.lambda_events import encode_json

ROUNDS = 3
ORDER_COUNTS, INPUTS, TURNS = (1, 30), (1, 250), (2, 400)
_COLUMNS = ["Lambda, ms", "AWS calls", "Server, ms"]


class FeatureScenarios(Scenarios):
    def __init__(self, invoke_function: FunctionPool, model: StubServer) -> None:
        super().__init__(invoke_function)
        self._model = model
        self.get_customer = cache(self.create_customer)

    def ask_agent(self, agent: str, text: str, turns: int = 0, user_id: str = "") -> RecordedInvocation:
        return self.send_chat(
            "chat",
            agent,
            turns=turns,
            input={"text": text},
            userId=user_id or uuid4().hex,
            conversationId=uuid4().hex,
        )

    def order_from_chat(self, kb: int, user_id: str = "") -> RecordedInvocation:
        basket = generate_basket(kb) | {"text": user_id}
        return self.ask_agent("order_basket", encode_json(basket).decode(), user_id=user_id)

    def create_customer(self, order_count: int) -> str:
        user_id = uuid4().hex
        for _ in range(order_count):
            self.order_from_chat(1, user_id)
        return user_id

    def list_customer_orders(self, order_count: int) -> RecordedInvocation:
        invocation = self.ask_agent("count_orders", "订单", user_id=self.get_customer(order_count))
        return assert_body_contains(invocation, f"{order_count} orders")

    def call_tools(self, call_count: int) -> RecordedInvocation:
        function = {"name": "weigh_basket", "arguments": json.dumps({"basket": generate_basket(1)})}
        calls = [{"index": index, "id": f"c{index}", "function": function} for index in range(call_count)]
        self._model.responses.clear()
        self._model.requests.clear()
        self._model.queue_response(build_sse(build_delta(None, "tool_calls", tool_calls=calls)))
        self._model.queue_response(build_completion("weighed"))
        invocation = assert_body_contains(self.ask_agent("use_tools", self._model.url), "weighed")
        if json.dumps(self._model.requests[-1].body).count("grams") != call_count:
            raise RuntimeError(f"Expected the results of {call_count} tool calls in the second request")
        return invocation

    def request_approval(self, kb: int) -> str:
        """Returns the order's path in the API, once its code waits."""
        path = f"orders/{self.place_order('approve_basket', generate_basket(kb))['order_id']}"
        wait_until(lambda: self.read_api(path)["input_request"])
        return path

    def submit_approval(self, kb: int) -> RecordedInvocation:
        body = {"name": "review", "data": generate_basket(kb)}
        return self.call_api("POST", f"{self.request_approval(1)}/submit_input", body)

    def transfer_chat(self, turns: int) -> str:
        """Returns the conversation's path in the API."""
        self.ask_agent("transfer", "转人工", turns)
        return f"conversations/{self.read_api('conversations')['conversations'][0]['id']}"

    def search_orders(self, order_count: int) -> RecordedInvocation:
        user_id = self.get_customer(order_count)
        return assert_body_contains(self.call_api("GET", "orders", query=f"q={user_id}&limit=100"), user_id)

    def read_api(self, path: str) -> Any:
        return json.loads(self.call_api("GET", path).result.read_body())


def build_cases(scenarios: FeatureScenarios) -> list[Case]:
    def get_desk_page(path: str) -> RecordedInvocation:
        return scenarios.get_page("/desk/{proxy+}", proxy=path)

    return [
        Case(
            "Chat: set and get a stored value",
            "letters",
            (20, 20_000),
            lambda letters: scenarios.ask_agent("remember", generate_text(letters)),
        ),
        Case("Chat: `list_orders`", "listed", ORDER_COUNTS, scenarios.list_customer_orders),
        Case("Chat: place a sync order", "KB", INPUTS, scenarios.order_from_chat),
        Case("Chat: a round of tool calls", "called", (1, 30), scenarios.call_tools),
        Case(
            "Chat: transfer", "turns", TURNS, lambda turns: scenarios.ask_agent("transfer", "转人工", turns)
        ),
        Case(
            "Desk: that conversation",
            "turns",
            TURNS,
            lambda turns: get_desk_page(scenarios.transfer_chat(turns)),
        ),
        Case(
            "API: reply to it",
            "turns",
            TURNS,
            lambda turns: scenarios.call_api(
                "POST", f"{scenarios.transfer_chat(turns)}/reply", {"text": "您好"}
            ),
        ),
        Case(
            "Relay: an order, until it requests input",
            "KB",
            INPUTS,
            lambda kb: scenarios.invoke_action("approve_basket", generate_basket(kb)),
        ),
        Case(
            "Desk: that request's form",
            "KB",
            INPUTS,
            lambda kb: get_desk_page(f"{scenarios.request_approval(kb)}/submit_input"),
        ),
        Case("API: submit the input, until the callback", "KB", INPUTS, scenarios.submit_approval),
        Case("API: search", "found", ORDER_COUNTS, scenarios.search_orders),
        Case(
            "API: erase a customer",
            "erased",
            ORDER_COUNTS,
            lambda count: scenarios.call_api("DELETE", f"customers/{scenarios.create_customer(count)}"),
        ),
    ]


def measure_cases(invoke_function: FunctionPool) -> dict[tuple[str, str], dict[str, float]]:
    """Returns the figures by label and size. They include every invocation that the request triggers."""
    figures = {}
    with StubServer() as model:
        for case in build_cases(FeatureScenarios(invoke_function, model)):
            run_invocation_chain(invoke_function, case.run(case.sizes[0]))  # loads what only this case needs
            chains: dict[int, list[list[RecordedInvocation]]] = {size: [] for size in case.sizes}
            for size in rotate_rounds(list(case.sizes), ROUNDS):
                chains[size].append(run_invocation_chain(invoke_function, case.run(size)))
            for size, rounds in chains.items():
                figures[case.label, f"{format_cell(size)} {case.unit}"] = {
                    "cpu_ms": statistics.median(
                        sum(call.result.cpu_ms for call in chain) for chain in rounds
                    ),
                    "aws_calls": min(sum(call.count_aws_calls() for call in chain) for chain in rounds),
                }
    return figures


def build_report(harness: Harness) -> Report:
    harness = harness.with_new_stacks("features")
    with create_function_pool(
        harness, lambda name: harness.get_purvey_code(name, harness.proxy, large_payloads=True)
    ) as invoke_function:
        on_lambda = measure_cases(invoke_function)
    with create_server_pool(harness.proxy.server_port) as send_request:
        on_server = measure_cases(send_request)
    figures: dict[str, dict[str, dict[str, float]]] = {}
    for (label, size), measured in on_lambda.items():
        figures.setdefault(label, {})[size] = measured | {"server_cpu_ms": on_server[label, size]["cpu_ms"]}
    rows = [
        [label, *(cell for size, measured in by_size.items() for cell in (size, *measured.values()))]
        for label, by_size in figures.items()
    ]
    table = format_table(["", "Small", *_COLUMNS, "Large", *_COLUMNS], rows)
    return Report({"features": figures}, {"Features on both hosts": table})
