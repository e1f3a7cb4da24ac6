"""Purvey's overhead in a chat.

Requests go through the streaming function's ASGI host, on ports in memory. Times are CPU time over all
threads, the minimum of REPETITIONS runs.
"""

import itertools
import json
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import msgspec

from bench.results import Report, format_table
from purvey import Chat, Supplier
from purvey.hosts.aws_lambda.gateway import Request
from purvey.hosts.aws_lambda.streaming.asgi import StreamingResponse
from purvey.markets.slashx.asgi import create_chat_app
from purvey.testing import Market
from purvey.testing.chat import Conversation

REPETITIONS = 7
CHUNK_COUNT = 2_000
TURN = {"role": "user", "content": {"text": "请问这款茶怎么冲泡？" * 10}}
LABELS = {
    "cpu_ms_per_chunk": "CPU per chunk, each written on its own, ms",
    "aws_calls_before_first_chunk": "AWS calls before the first chunk, with the secret cached",
    "bytes_for_100000_chunks": "Bytes sent for 100,000 one-character chunks",
    "cost_of_10x_history": "CPU for 2,000 turns of history, as a multiple of 200",
    "cost_of_10x_streamed_answer": "CPU for 100,000 streamed chunks, as a multiple of 10,000",
    "cost_of_10x_json_answer": "CPU for a JSON answer of 100,000 characters, as a multiple of 10,000",
}


class CountingProxy:
    """Counts the calls to a port."""

    def __init__(self, port: object, calls: list[str]) -> None:
        self._port = port
        self._calls = calls

    def __getattr__(self, name: str) -> Any:
        self._calls.append(name)
        return getattr(self._port, name)


class ChatBenchmark:
    def __init__(self) -> None:
        self.calls: list[str] = []
        self.written = threading.Semaphore(0)
        app = Supplier("测速", "测速", ["content"])
        app.chat("paced")(self.yield_paced_chunks)
        app.chat("unpaced")(lambda chat: itertools.repeat("字", int(chat.text)))
        app.chat("buffered")(lambda chat: "字" * int(chat.text))
        self.market = market = Market(app)
        ports = {
            name: CountingProxy(getattr(market, name), self.calls) for name in ("table", "queues", "bucket")
        }
        self.app = create_chat_app(msgspec.structs.replace(market.services, **ports))
        self.slashx = Conversation(market, "")

    def yield_paced_chunks(self, chat: Chat) -> Iterator[str]:
        """The worst case: each chunk is written separately."""
        self.written = threading.Semaphore(0)
        for _ in range(int(chat.text)):
            yield "字"
            self.written.acquire()

    def measure_chat(self, agent: str, size: int, turns: int = 0) -> tuple[float, bytes, int]:
        """CPU seconds, the response, and the AWS calls made before its first chunk."""
        body = json.dumps(self.slashx.build_request(str(size)) | {"history": [TURN] * turns}).encode()
        request = Request(
            f"/slashx/{agent}", {}, self.slashx.build_headers(body), body, self.market.invocation(600)
        )
        chunks: list[bytes] = []
        calls_before: list[int] = []
        self.calls.clear()

        def write_chunk(data: bytes) -> None:
            chunks.append(data)
            calls_before.append(len(self.calls))
            self.written.release()

        started_at = time.process_time()
        StreamingResponse(self.app, "POST", request).run_app(lambda status, headers: None, write_chunk)
        seconds = time.process_time() - started_at
        if b"event: done" not in chunks[-2] and b'"runStatus":"success"' not in chunks[-2]:
            raise RuntimeError(f"The chat failed: {chunks[-2][:300]!r}")
        return seconds, b"".join(chunks), calls_before[0]


def measure_min_cpu(chat: Callable[[], tuple[float, bytes, int]]) -> float:
    return min(chat()[0] for _ in range(REPETITIONS))


def measure_all() -> dict[str, float]:
    bench = ChatBenchmark()

    def measure_growth(small: dict[str, Any], large: dict[str, Any]) -> float:
        return round(
            measure_min_cpu(partial(bench.measure_chat, **large))
            / measure_min_cpu(partial(bench.measure_chat, **small)),
            1,
        )

    bench.measure_chat("unpaced", 1)  # warm: the secret is cached
    return {
        "cpu_ms_per_chunk": round(
            measure_min_cpu(partial(bench.measure_chat, "paced", CHUNK_COUNT)) * 1000 / CHUNK_COUNT, 3
        ),
        "aws_calls_before_first_chunk": bench.measure_chat("paced", 1)[2],
        "bytes_for_100000_chunks": len(bench.measure_chat("unpaced", 100_000)[1]),
        "cost_of_10x_history": measure_growth(
            *({"agent": "unpaced", "size": 1, "turns": n} for n in (200, 2_000))
        ),
        "cost_of_10x_streamed_answer": measure_growth(
            *({"agent": "unpaced", "size": n} for n in (10_000, 100_000))
        ),
        "cost_of_10x_json_answer": measure_growth(
            *({"agent": "buffered", "size": n} for n in (10_000, 100_000))
        ),
    }


def build_report() -> Report:
    figures = measure_all()
    rows = [(LABELS[name], figure) for name, figure in figures.items()]
    return Report({"chat": figures}, {"What a chat costs": format_table(["Measure", "Figure"], rows)})
