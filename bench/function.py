"""One Lambda environment: a new process under AWS's runtime client, fed by a Runtime API on loopback."""

import base64
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from tests.deployed.lambda_events import Event
from tests.slashx.runtime_api import RuntimeApi, run_runtime_api

# No site-packages, no working directory on the path, no writing of bytecode.
PYTHON = [str(Path(sys.executable).resolve()), "-S", "-P", "-B"]
STREAMING_HANDLER = "functions.stream.handler"


@dataclass(frozen=True)
class FunctionCode:
    handler: str
    path: list[Path]  # the function's directory, then its layers
    environ: Mapping[str, str]


@dataclass(frozen=True)
class InvocationResult:
    """The times of a process's first invocation count from its start."""

    payload: bytes
    wall_ms: float  # excludes run-queue wait
    cpu_ms: float

    def read_body(self, status: int = 200) -> bytes:
        prelude, streamed, rest = self.payload.partition(b"\0" * 8)
        result = json.loads(prelude)
        if not streamed:
            rest = base64.b64decode(result["body"]) if result["isBase64Encoded"] else result["body"].encode()
        if result["statusCode"] != status:
            raise RuntimeError(f"Expected {status}, got {result['statusCode']}: {rest[:500].decode()}")
        return rest

    def read_response(self, status: str) -> Any:
        response = json.loads(self.read_body())
        if response["status"] != status:
            raise RuntimeError(f"Expected {status}: {str(response)[:500]}")
        return response


def read_process_cpu_ms(pid: int) -> float:
    """Over all its threads. This is the clock that Linux's clock_getcpuclockid gives."""
    return time.clock_gettime(~pid << 3 | 2) * 1000


class Function:
    def __init__(self, code: FunctionCode, runtime: Path, api: RuntimeApi, log: IO[bytes]) -> None:
        self._code = code
        self._runtime = runtime
        self._api = api
        self._log = log
        self.process: subprocess.Popen[bytes] | None = None

    def invoke_handler(self, event: Event) -> InvocationResult:
        cpu_before, queued_before = self._read_cpu_ms(), self._read_run_queue_ms()
        started_at = time.perf_counter()
        self._api.enqueue_event(event, timeout_seconds=900)
        if self.process is None:
            self.process = self._start_process()
        posted = self._api.wait_for_post()
        payload = posted.read_remaining()
        wall_ms = (time.perf_counter() - started_at) * 1000 - (self._read_run_queue_ms() - queued_before)
        if not posted.path.endswith("/response"):
            raise RuntimeError(
                f"{self._code.handler} failed: {payload.decode()}\n{self.read_log()[-2000:].decode()}"
            )
        return InvocationResult(payload, wall_ms, self._read_cpu_ms() - cpu_before)

    def read_peak_mb(self) -> float:
        assert self.process is not None
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024

    def read_log(self) -> bytes:
        self._log.seek(0)
        return self._log.read()

    def _read_cpu_ms(self) -> float:
        return read_process_cpu_ms(self.process.pid) if self.process else 0

    def _read_run_queue_ms(self) -> float:
        """Returns the main thread's run-queue wait, or 0 if the kernel has no schedstat."""
        counts = Path(f"/proc/{self.process.pid}/schedstat") if self.process else None
        return int(counts.read_text().split()[1]) / 1e6 if counts and counts.exists() else 0

    def _start_process(self) -> subprocess.Popen[bytes]:
        code = self._code
        environ = {
            **code.environ,
            "PYTHONPATH": ":".join(map(str, [*code.path, self._runtime])),
            "LANG": "C.UTF-8",
            "_HANDLER": code.handler,
            "LAMBDA_TASK_ROOT": str(code.path[0]),
            "AWS_EXECUTION_ENV": "AWS_Lambda_python3.13",
            "AWS_LAMBDA_FUNCTION_NAME": "bench",
            "AWS_LAMBDA_FUNCTION_MEMORY_SIZE": "1024",
            "AWS_LAMBDA_RUNTIME_API": self._api.address,
        }
        loop = "purvey.hosts.aws_lambda.streaming" if code.handler == STREAMING_HANDLER else "awslambdaric"
        command = [*PYTHON, "-m", loop, code.handler]
        return subprocess.Popen(command, cwd=code.path[0], env=environ, stdout=self._log, stderr=self._log)


@contextmanager
def run_function(code: FunctionCode, runtime: Path) -> Iterator[Function]:
    """The process starts with the first invocation."""
    with run_runtime_api() as api, TemporaryFile("a+b") as log:
        instance = Function(code, runtime, api, log)
        try:
            yield instance
        finally:
            if instance.process:
                instance.process.kill()
                instance.process.wait()
                api.enqueue_event({})  # releases the server's thread that held the next request open
