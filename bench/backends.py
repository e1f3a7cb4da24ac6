"""Time to the first chunk of a chat response: through Purvey, compared with a direct call to the same server.

A stub server in another process responds immediately, so that model latency does not hide Purvey's overhead.
The Purvey measurement covers the streaming route, from API Gateway's event to the first frame with text, with
an in-memory table instead of its one AWS call. The direct one uses the same HTTP client, without parsing.
"""

import json
import multiprocessing
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any
from uuid import uuid4

from bench.results import Report, format_table
from purvey import Supplier
from purvey.engine.http_connection import Deadline
from purvey.engine.http_transport import stream_post
from purvey.hosts.aws_lambda.streaming.asgi import create_streaming_response
from purvey.markets.slashx.asgi import create_chat_app
from purvey.testing import Market
from tests.backends.stub_server import BACKENDS, StubServer, build_stream

WARM_UP, ROUNDS = 20, 200
FIRST = "FIRST"
HISTORY = [{"role": role, "content": {"text": "之前说过的话。" * 20}} for role in ("user", "assistant") * 5]


def _run_server(kind: str, parent: Connection) -> None:
    response = build_stream(kind, FIRST, "，其余的回答")
    split = response.index("\n", response.index(FIRST)) + 2
    with StubServer() as server:
        # Make does not stream.
        server.queue_response(
            response[:split], response[split:], delay_seconds=0 if kind == "make" else 0.003
        )
        parent.send(server.url)
        parent.recv()


def _build_request() -> str:
    return json.dumps(
        {
            "schemaVersion": "slashx.request.v1",
            "runId": str(uuid4()),
            "conversationId": "c-1",
            "client": {"platform": "h5", "capabilities": ["stream", "markdown"]},
            "input": {"text": "你好"},
            "history": HISTORY,
        }
    )


type Sink = Callable[[bytes], None]


def _create_purvey_caller(kind: str, url: str) -> Callable[[str, Sink], None]:
    app = Supplier(name="基准", description="基准测试", categories=["content"])
    create_backend: Any = BACKENDS[kind]
    app.add_chat("assistant", by=create_backend(url))
    services = Market(app, secrets={"backend": "key", "SLASHX_BOT_TOKEN": "token"}).services
    asgi = create_chat_app(services)
    context: Any = SimpleNamespace(get_remaining_time_in_millis=lambda: 300_000, aws_request_id="bench")
    event = {
        "httpMethod": "POST",
        "resource": "/slashx/{agent}",
        "path": "/slashx/assistant",
        "pathParameters": {"agent": "assistant"},
        "requestContext": {"path": "/slashx/assistant", "domainName": "supplier.test"},
        "headers": {"authorization": "Bearer token", "accept": "text/event-stream, application/json"},
    }
    return lambda body, sink: create_streaming_response(
        services, asgi, event | {"body": body}, context
    ).run_app(lambda *_: None, sink)


def _create_direct_caller(url: str) -> Callable[[str, Sink], None]:
    def send_request(body: str, sink: Sink) -> None:
        with stream_post(url, {}, body.encode(), Deadline(30), repeatable=False) as response:
            for chunk in response.iter_chunks():
                sink(chunk)

    return send_request


def _measure_first_chunk_ms(call: Callable[[str, Sink], None]) -> float:
    body, arrival_times = _build_request(), []
    started_at = time.perf_counter()
    call(body, lambda data: arrival_times.append(time.perf_counter()) if FIRST.encode() in data else None)
    return (arrival_times[0] - started_at) * 1000


def _measure_backend(kind: str) -> dict[str, float]:
    parent_end, child_end = multiprocessing.Pipe()
    server = multiprocessing.get_context("spawn").Process(
        target=_run_server, args=(kind, child_end), daemon=True
    )
    server.start()
    url = parent_end.recv()
    calls = _create_direct_caller(url), _create_purvey_caller(kind, url)
    pairs = [[_measure_first_chunk_ms(call) for call in calls] for _ in range(WARM_UP + ROUNDS)][WARM_UP:]
    parent_end.send(None)
    server.join()
    added = [through - direct for direct, through in pairs]
    return {
        "direct_ms": statistics.median(direct for direct, _ in pairs),
        "purvey_ms": statistics.median(through for _, through in pairs),
        "added_ms": statistics.median(added),
        "added_p90_ms": statistics.quantiles(added, n=10)[-1],
    }


def measure_all() -> dict[str, dict[str, float]]:
    return {kind: {name: round(ms, 2) for name, ms in _measure_backend(kind).items()} for kind in BACKENDS}


def build_report() -> Report:
    figures = measure_all()
    header = ["Back end", "Direct, ms", "Through Purvey", "Added", "Added, 90th percentile"]
    rows = [(kind, *timings.values()) for kind, timings in figures.items()]
    return Report({"backends": figures}, {"Time to a back end's first chunk": format_table(header, rows)})
