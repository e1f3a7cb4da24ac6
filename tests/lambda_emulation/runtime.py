"""Runs handlers in a host process, which is replaced after it dies."""

import asyncio
import itertools
import sys
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import psutil

from purvey_cli.dev import log_output
from purvey_cli.errors import CliError
from purvey_cli.project import format_path
from tests.lambda_emulation.functions import Function
from tests.lambda_emulation.messages import (
    MAX_LINE_BYTES,
    InvocationEnded,
    InvocationRequest,
    LoadFailed,
    LoadSucceeded,
    Reply,
    ResponseChunk,
    ResponseHead,
    encode_line,
)

LOAD_TIMEOUT_SECONDS = 90

_LOAD_RESULT_DECODER = msgspec.json.Decoder(LoadSucceeded | LoadFailed)
_REPLY_DECODER = msgspec.json.Decoder(ResponseHead | ResponseChunk | InvocationEnded)


class HostProcess:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout
        self.process, self._calls, self._replies = process, process.stdin, process.stdout
        self.running: dict[int, asyncio.Queue[Reply]] = {}

    @classmethod
    async def start_process(cls, app_file: Path, environ: Mapping[str, str]) -> "HostProcess":
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-u", "-X", "utf8", "-m", "tests.lambda_emulation.host", str(app_file)),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env={**environ, "PYTHONPATH": str(Path(__file__).parents[2]), "PYTHONHASHSEED": "0"},
            limit=MAX_LINE_BYTES,
            start_new_session=True,  # no Ctrl-C: it is stopped after its invocations end
        )
        return cls(process)

    async def wait_until_loaded(self, app_file: Path) -> LoadSucceeded | LoadFailed:
        try:
            text = await asyncio.wait_for(self._replies.readline(), LOAD_TIMEOUT_SECONDS)
        except TimeoutError:
            return LoadFailed(
                f"Importing {format_path(app_file)} took over {LOAD_TIMEOUT_SECONDS} s.",
                "Move slow work into your functions: the import is part of every cold start.",
            )
        if not text:
            return LoadFailed(
                f"Python ended while loading {format_path(app_file)}.", "Any cause is printed above."
            )
        first: LoadSucceeded | LoadFailed = _LOAD_RESULT_DECODER.decode(text)
        return first

    def send_invocation(self, call: InvocationRequest) -> asyncio.Queue[Reply]:
        replies = self.running[call.id] = asyncio.Queue()
        self._calls.write(encode_line(call))
        return replies

    async def read_replies(self) -> None:
        """Returns when the process has ended."""
        while (text := await self._replies.readline()).endswith(b"\n"):
            self.dispatch_reply(_REPLY_DECODER.decode(text))
        for call_id in list(self.running):
            self.dispatch_reply(InvocationEnded(call_id, error="its process ended"))

    def dispatch_reply(self, reply: Reply) -> None:
        if replies := self.running.get(reply.id):
            replies.put_nowait(reply)
        if isinstance(reply, InvocationEnded):
            self.running.pop(reply.id, None)

    def kill_process_tree(self) -> None:
        """Includes subprocesses started by the supplier's code."""
        if self.process.returncode is None:
            with suppress(psutil.Error):
                parent = psutil.Process(self.process.pid)
                for process in (*parent.children(recursive=True), parent):
                    with suppress(psutil.Error):
                        process.kill()
        self._calls.close()


class Runtime:
    """`replace_host` is called when the current host has died or cannot be trusted any more."""

    def __init__(self, app_file: Path, replace_host: Callable[[], object]) -> None:
        self._app_file = app_file
        self._replace_host = replace_host
        self._current: HostProcess | None = None
        self._hosts: dict[HostProcess, asyncio.Task[None]] = {}
        self._has_started = asyncio.Event()
        self._ids = itertools.count()

    @property
    def is_serving(self) -> bool:
        return self._current is not None

    @property
    def active_invocation_count(self) -> int:
        return sum(len(host.running) for host in self._hosts)

    def allow_invocations(self) -> None:
        self._has_started.set()

    async def load_host(self, environ: Mapping[str, str]) -> LoadSucceeded:
        host = await HostProcess.start_process(self._app_file, environ)
        try:
            outcome = await host.wait_until_loaded(self._app_file)
            if isinstance(outcome, LoadFailed):
                raise CliError(outcome.message, outcome.next_step)
        except BaseException:
            host.kill_process_tree()
            await host.process.wait()
            raise
        self._current = host
        self._hosts[host] = asyncio.create_task(self._supervise_host(host))
        return outcome

    async def invoke_function(self, function: Function, event: dict[str, Any]) -> AsyncIterator[Reply]:
        """The last reply is `InvocationEnded`. The handler continues if the caller stops reading."""
        await self._has_started.wait()
        call = InvocationRequest(
            next(self._ids), function.handler, event, time.time() + function.timeout_seconds
        )
        if (host := self._current) is None:
            yield InvocationEnded(call.id, error="no host process is running")
            return
        replies = host.send_invocation(call)
        timer = asyncio.get_running_loop().call_later(
            function.timeout_seconds, self._handle_timeout, host, call
        )
        while not isinstance(reply := await replies.get(), InvocationEnded):
            yield reply
        timer.cancel()
        if reply.error:
            log_output.write_line(f"{function.handler} failed: {reply.error}", "red")
        yield reply

    async def close(self) -> None:
        self._current = None
        self.allow_invocations()
        for host in self._hosts:
            host.kill_process_tree()
        await asyncio.gather(*self._hosts.values())

    def _handle_timeout(self, host: HostProcess, call: InvocationRequest) -> None:
        """A thread cannot be stopped, so its process is replaced."""
        if call.id in host.running:
            host.dispatch_reply(InvocationEnded(call.id, error="it exceeded its Timeout in template.yaml"))
            if host is self._current:
                self._replace_host()

    async def _supervise_host(self, host: HostProcess) -> None:
        await host.read_replies()
        if host is self._current:
            self._current = None
            log_output.write_line("The host process has ended. Starting another.", "red")
            self._replace_host()
        host.kill_process_tree()
        await host.process.wait()
        del self._hosts[host]
