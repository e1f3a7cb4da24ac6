"""Every route and queue as a function of size. Each case sets up and returns the invocation to measure."""

import json
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode
from uuid import uuid4

from bench.function_pool import FunctionPool, RecordedInvocation, run_invocation_chain
from bench.harness import BOT_TOKEN, OPERATOR_KEY
from tests.deployed import lambda_events
from tests.deployed.lambda_events import encode_json

KB = 1000
INPUTS, RESULTS = (1, 25, 250), (1, 100, 1000)
CHARACTERS = '青禾茶饮秋季新品，。 abcXYZ019é😀"\\\n<&'
OPERATOR = {"Authorization": f"Bearer {OPERATOR_KEY}"}
SLASHX = {"Authorization": f"Bearer {BOT_TOKEN}", "Accept": "text/event-stream, application/json"}


@dataclass(frozen=True)
class Case:
    label: str
    unit: str
    sizes: tuple[int, ...]  # of three, the last is ten times the one before
    run: Callable[[int], RecordedInvocation]


def generate_text(character_count: int) -> str:
    """Returns random text, so that no result can be cached or tuned to the input."""
    return "".join(random.choices(CHARACTERS, k=character_count))


def generate_basket(kb: int) -> dict[str, Any]:
    """Many small values, which cost more than one long text."""
    lines, size = [], 0
    while size < kb * KB - 150:
        line = {
            "name": generate_text(20),
            "count": size,
            "weight": random.random(),
            "tags": [generate_text(4), generate_text(4)],
        }
        lines.append(line)
        size += len(encode_json(line)) + 1
    return {"lines": lines}


def assert_body_contains(invocation: RecordedInvocation, expected: str) -> RecordedInvocation:
    """Rejects an error response, since its timing would not be comparable."""
    if expected.encode() not in (body := invocation.result.read_body()):
        raise RuntimeError(f"The {invocation.function} response does not contain {expected}: {body[:500]!r}")
    return invocation


class Scenarios:
    def __init__(self, invoke_function: FunctionPool) -> None:
        self.invoke_function = invoke_function
        self._cookie = ""

    def send_envelope(self, type: str, status: str, kb: int = 0, **fields: Any) -> RecordedInvocation:
        """Only an invoke has a large field of its own, so the others carry one that Purvey does not know."""
        invocation = self.invoke_function(
            "intake", lambda_events.build_envelope_event(type, later=generate_basket(kb), **fields)
        )
        invocation.result.read_response(status)
        return invocation

    def invoke_action(
        self, action: str, input: object, status: str = "accepted", order_id: str = ""
    ) -> RecordedInvocation:
        invocation = self.invoke_function("intake", lambda_events.build_invoke_event(action, input, order_id))
        invocation.result.read_response(status)
        return invocation

    def place_order(self, action: str, input: object) -> dict[str, str]:
        """Returns order_id and task_id, after the worker and the dispatcher have drained their queues."""
        order_id = lambda_events.new_order_id()
        accepted = self.invoke_action(action, input, order_id=order_id)
        run_invocation_chain(self.invoke_function, accepted)
        return {"order_id": order_id, "task_id": accepted.result.read_response("accepted")["task_id"]}

    def repeat_invoke(self, kb: int) -> RecordedInvocation:
        input, order_id = generate_basket(kb), lambda_events.new_order_id()
        self.invoke_action("manual", input, order_id=order_id)
        return self.invoke_action("manual", input, order_id=order_id)

    def send_order_envelope(
        self, type: str, status: str, action: str, amount: int, kb: int = 0, **fields: str
    ) -> RecordedInvocation:
        return self.send_envelope(type, status, kb, **self.place_order(action, {"amount": amount}), **fields)

    def verify_binding(self, kb: int) -> RecordedInvocation:
        code = json.loads(self.call_api("POST", "binding-codes", {"account": "客户"}).result.read_body())[
            "code"
        ]
        return self.send_envelope(
            "binding.verify", "bound", kb, code=code, relay_uid=lambda_events.USER["relay_uid"]
        )

    def run_background_function(self, function: str, action: str, amount: int) -> RecordedInvocation:
        chain = run_invocation_chain(self.invoke_function, self.invoke_action(action, {"amount": amount}))
        sent = [kind for invocation in chain for kind in invocation.list_callback_types()]
        if sent[-1] not in ("completed", "proposal.add"):
            raise RuntimeError(f"{action} ended with the callbacks {sent}")
        return next(invocation for invocation in chain if invocation.function == function)

    def send_chat(
        self, function: str, agent: str, character_count: int = 20, turns: int = 0, **fields: object
    ) -> RecordedInvocation:
        request = {
            "schemaVersion": "slashx.request.v1",
            "runId": str(uuid4()),
            "conversationId": "c-1",
            "client": {"platform": "h5", "capabilities": ["stream", "markdown"]},
            "input": {"text": generate_text(character_count)},
            "history": [{"role": "user", "content": {"text": generate_text(200)}} for _ in range(turns)],
            "extensions": {"slashxAsync": {}},
            **fields,
        }
        route = "/slashx/{agent}" + "/json" * (function == "chat")
        invocation = self.invoke_function(
            function,
            lambda_events.build_proxy_event("POST", route, SLASHX, encode_json(request), agent=agent),
        )
        if agent == "long_run":
            return assert_body_contains(invocation, "nextPoll")
        return assert_body_contains(invocation, "event: done" if function == "stream" else '"success"')

    def request_long_run(self, function: str, expected: str, result_kb: int = 0) -> RecordedInvocation:
        started = self.send_chat("chat", "long_run").result.read_body().decode()
        run_id = re.findall(r"/runs/([\w-]+)", started)[0]
        if result_kb:
            self.call_api(
                "POST", f"orders/{run_id.partition('-')[0]}/complete", {"output": generate_basket(result_kb)}
            )
        method = "GET" if function == "poll" else "DELETE"
        return assert_body_contains(
            self.invoke_function(
                function, lambda_events.build_proxy_event(method, "/runs/{id}", SLASHX, id=run_id)
            ),
            expected,
        )

    def call_api(self, method: str, path: str, body: object = None, query: str = "") -> RecordedInvocation:
        content = encode_json(body) if body else b""
        event = lambda_events.build_proxy_event(method, "/api/{proxy+}", OPERATOR, content, query, proxy=path)
        return assert_body_contains(self.invoke_function("desk", event), "{")

    def list_orders(self, orders: int) -> RecordedInvocation:
        query = f"limit={orders}"
        listed = json.loads(self.call_api("GET", "orders", query=query).result.read_body())["orders"]
        for _ in range(orders - len(listed)):
            self.invoke_action("manual", generate_basket(1))
        return self.call_api("GET", "orders", query=query)

    def get_inbox(self, kb: int) -> RecordedInvocation:
        for _ in range(20):
            self.invoke_action("manual", generate_basket(kb))
        return self.get_page("/desk")

    def get_page(self, resource: str, **parts: str) -> RecordedInvocation:
        if not self._cookie:
            form = self.request_page("GET", "/desk/{proxy+}", proxy="sign-in").result.read_body().decode()
            token = re.findall(r'name="csrf_token"[^>]* value="([^"]+)"', form)[0]
            form_body = urlencode({"csrf_token": token, "key": OPERATOR_KEY}).encode()
            self.request_page("POST", "/desk/{proxy+}", form_body, proxy="sign-in")
        return assert_body_contains(self.request_page("GET", resource, b"", **parts), "</html>")

    def get_order_page(self, action: str, input: object, operation_path: str = "") -> RecordedInvocation:
        return self.get_page(
            "/desk/{proxy+}", proxy=f"orders/{self.place_order(action, input)['order_id']}{operation_path}"
        )

    def request_page(self, method: str, resource: str, body: bytes = b"", **parts: str) -> RecordedInvocation:
        headers = {"Cookie": self._cookie, "Content-Type": "application/x-www-form-urlencoded"}
        invocation = self.invoke_function(
            "desk", lambda_events.build_proxy_event(method, resource, headers, body, **parts)
        )
        if cookies := re.findall(r"purvey_desk[^=;]*=[^;]+", invocation.result.payload.decode()):
            self._cookie = cookies[0]
        return invocation


def build_cases(scenarios: Scenarios) -> dict[str, list[Case]]:
    """Returns the cases, grouped by table heading."""

    def create_waiting_order(kb: int = 1) -> str:
        return f"orders/{scenarios.place_order('manual', generate_basket(kb))['order_id']}"

    relay: dict[str, Callable[[int], RecordedInvocation]] = {
        "`ping`": lambda kb: scenarios.send_envelope("ping", "ok", kb, challenge="c" * 32),
        "`action.invoke`, async": lambda kb: scenarios.invoke_action("manual", generate_basket(kb)),
        "`action.invoke`, repeated": scenarios.repeat_invoke,
        "`action.invoke`, sync, as large a result": lambda kb: scenarios.invoke_action(
            "echo_basket", generate_basket(kb), "completed"
        ),
        "`task.poll`": lambda kb: scenarios.send_order_envelope(
            "task.poll", "completed", "build_result", 30, kb
        ),
        "`task.cancel`": lambda kb: scenarios.send_order_envelope(
            "task.cancel", "cancelled", "propose_many", 1, kb, reason="expired"
        ),
        "`proposal.select`": lambda kb: scenarios.send_order_envelope(
            "proposal.select", "completed", "propose_many", 1, kb, proposal_id="p0"
        ),
        "`binding.verify`": scenarios.verify_binding,
    }
    proposal_counts, text_lengths, turns = (1, 5, 50), (20, 2_000, 20_000), (2, 40, 400)
    return {
        "Relay's envelopes": [Case(label, "KB", INPUTS, run_case) for label, run_case in relay.items()],
        "Large orders": [
            Case(
                "Worker: steps",
                "steps",
                (2, 20, 200),
                lambda n: scenarios.run_background_function("worker", "run_steps", n),
            ),
            Case(
                "Worker: a result and its callback",
                "KB",
                RESULTS,
                lambda kb: scenarios.run_background_function("worker", "build_result", kb * KB),
            ),
            Case(
                "Poll: a result",
                "KB",
                RESULTS,
                lambda kb: scenarios.send_order_envelope("task.poll", "completed", "build_result", kb * KB),
            ),
            Case(
                "Worker: proposals of 30 KB",
                "",
                proposal_counts,
                lambda n: scenarios.run_background_function("worker", "propose_many", n),
            ),
            Case(
                "Courier: those proposals",
                "",
                proposal_counts,
                lambda n: scenarios.run_background_function("courier", "propose_many", n),
            ),
            Case(
                "Poll: those proposals",
                "",
                proposal_counts,
                lambda n: scenarios.send_order_envelope("task.poll", "proposals", "propose_many", n),
            ),
        ],
        "SlashX's routes": [
            Case(
                "Streamed chat", "letters", text_lengths, lambda n: scenarios.send_chat("stream", "echo", n)
            ),
            Case(
                "Streamed chat, with history",
                "turns",
                turns,
                lambda n: scenarios.send_chat("stream", "echo", turns=n),
            ),
            Case("JSON chat", "letters", text_lengths, lambda n: scenarios.send_chat("chat", "echo", n)),
            Case(
                "Start a long run",
                "letters",
                text_lengths,
                lambda n: scenarios.send_chat("stream", "long_run", n),
            ),
            Case(
                "Poll its result",
                "KB",
                RESULTS,
                lambda kb: scenarios.request_long_run("poll", '"success"', kb),
            ),
            Case("Cancel it", "run", (1,), lambda _: scenarios.request_long_run("cancel", "cancel")),
        ],
        "The order API and the desk": [
            Case("API: list", "listed", (1, 10, 100), scenarios.list_orders),
            Case(
                "API: show an order",
                "KB",
                INPUTS,
                lambda kb: scenarios.call_api("GET", create_waiting_order(kb)),
            ),
            Case(
                "API: complete",
                "KB",
                RESULTS,
                lambda kb: scenarios.call_api(
                    "POST", f"{create_waiting_order()}/complete", {"output": generate_basket(kb)}
                ),
            ),
            Case("Desk: an inbox of 20 orders", "KB each", INPUTS, scenarios.get_inbox),
            Case(
                "Desk: an order",
                "KB",
                INPUTS,
                lambda kb: scenarios.get_order_page("manual", generate_basket(kb)),
            ),
            Case(
                "Desk: its form",
                "KB",
                INPUTS,
                lambda kb: scenarios.get_order_page("manual", generate_basket(kb), "/complete"),
            ),
            Case(
                "Desk: proposals of 30 KB",
                "",
                proposal_counts,
                lambda n: scenarios.get_order_page("propose_many", {"amount": n}),
            ),
        ],
    }
