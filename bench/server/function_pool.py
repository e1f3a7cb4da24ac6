"""`purvey serve` as a `FunctionPool`, so that the scenarios written for Lambda also run on the server."""

import json
import shutil
import time
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx

from bench.builds import BENCH_DIRECTORY
from bench.function import InvocationResult, read_process_cpu_ms
from bench.function_pool import FunctionPool, RecordedInvocation
from bench.harness import OPERATOR_KEY
from bench.server.deployments import create_deployment, start_purvey
from tests.deployed.lambda_events import Event

_IDLE_SECONDS = 0.02  # longer than a commit
_IDLE_CPU_MS = 0.5


@contextmanager
def create_server_pool(callback_port: int) -> Iterator[FunctionPool]:
    """An invocation's CPU time is that of every process, until the work that it caused has ended."""
    with create_deployment(callback_port) as deployment, httpx.Client(trust_env=False, timeout=30) as client:
        shutil.copy(BENCH_DIRECTORY / "large_payloads/service.py", deployment.directory)
        (deployment.directory / ".env").write_text(f"PURVEY_OPERATOR_KEY={OPERATOR_KEY}")
        start_purvey(deployment, "--env-file", ".env")
        cpu_ms_by_pid: dict[int, float] = {}

        def read_cpu_ms() -> float:
            for process in deployment.list_processes():
                with suppress(OSError):  # it has ended
                    cpu_ms_by_pid[process.pid] = read_process_cpu_ms(process.pid)
            return sum(cpu_ms_by_pid.values())

        def wait_until_idle() -> float:
            previous_ms, current_ms = -_IDLE_CPU_MS, read_cpu_ms()
            while current_ms - previous_ms >= _IDLE_CPU_MS:
                time.sleep(_IDLE_SECONDS)
                previous_ms, current_ms = current_ms, read_cpu_ms()
            return current_ms

        def send_request(name: str, event: Event) -> RecordedInvocation:
            cpu_before_ms = read_cpu_ms()
            response = client.request(
                event["httpMethod"],
                f"http://127.0.0.1:{deployment.port}{event['path']}",
                params=event["queryStringParameters"],
                headers=event["headers"],
                content=b64decode(event["body"]),
            )
            payload = {
                "statusCode": response.status_code,
                "headers": dict(response.headers),
                "body": b64encode(response.content).decode(),
                "isBase64Encoded": True,
            }
            wall_ms, cpu_ms = response.elapsed.total_seconds() * 1000, wait_until_idle() - cpu_before_ms
            result = InvocationResult(json.dumps(payload).encode(), wall_ms, cpu_ms)
            return RecordedInvocation(name, event, result, [], b"")

        wait_until_idle()
        yield send_request
