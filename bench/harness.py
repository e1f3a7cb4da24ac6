"""The builds and one emulator with a stack for each supplier, on which any function can be started."""

import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from bench.builds import BENCH_DIRECTORY, Builds
from bench.function import Function, FunctionCode, run_function
from bench.recording_proxy import RecordingProxy, run_proxy
from purvey.admin.operators import build_operator_entry
from purvey_cli import emulator
from tests.deployed import lambda_events

BOT_TOKEN, OPERATOR_KEY = "bench-bot", "pvk_bench"


@dataclass(frozen=True)
class Harness:
    builds: Builds
    purvey_stack: emulator.EmulatedStack
    baseline_stack: emulator.EmulatedStack
    proxy: RecordingProxy
    xray_address: str

    def get_purvey_code(
        self, name: str, via: RecordingProxy | None = None, *, large_payloads: bool = False
    ) -> FunctionCode:
        path = (
            self.builds.get_large_payloads_path(name) if large_payloads else self.builds.get_purvey_path(name)
        )
        return self._build_code(f"functions.{name}.handler", path, self.purvey_stack, via)

    def get_baseline_code(
        self, name: str, via: RecordingProxy | None = None, *, bytecode: bool = True
    ) -> FunctionCode:
        path = self.builds.get_baseline_path(name, bytecode=bytecode)
        return self._build_code(f"{name}.handler", path, self.baseline_stack, via)

    def get_bare_code(self, name: str, via: RecordingProxy | None = None) -> FunctionCode:
        return self._build_code(f"{name}.handler", self.builds.get_bare_path(), self.purvey_stack, via)

    def start_function(self, code: FunctionCode) -> AbstractContextManager[Function]:
        return run_function(code, self.builds.runtime_directory)

    def with_new_stacks(self, name: str) -> "Harness":
        """Returns a harness with empty stacks, so that benchmark parts share no data."""
        purvey_stack, baseline_stack = _create_stacks(self.purvey_stack.emulator, name)
        return replace(self, purvey_stack=purvey_stack, baseline_stack=baseline_stack)

    def _build_code(
        self, handler: str, path: list[Path], stack: emulator.EmulatedStack, via: RecordingProxy | None
    ) -> FunctionCode:
        environ: dict[str, str] = {}
        emulator.isolate_aws_environment(environ, via.url if via else stack.emulator.url)
        environ |= stack.variables | {
            "AWS_SESSION_TOKEN": "t" * 900,  # the length of a role's session token
            "AWS_XRAY_DAEMON_ADDRESS": self.xray_address,
            "RELAY_CALLBACK_BASE": self.proxy.url,
        }
        del environ["PURVEY_EMULATOR_URL"]  # so that credentials are found as they are on Lambda
        return FunctionCode(handler, path, environ)


def _create_stacks(
    aws_emulator: emulator.Emulator, name: str
) -> tuple[emulator.EmulatedStack, emulator.EmulatedStack]:
    baseline = BENCH_DIRECTORY / "baseline/template.yaml"
    stacks = aws_emulator.create_stack(name), aws_emulator.create_stack(f"{name}-baseline", baseline)
    keys = {"RELAY_SECRET": lambda_events.RELAY_SECRET, "SLASHX_BOT_TOKEN": BOT_TOKEN}
    for stack in stacks:
        stack.set_secrets(keys | dict([build_operator_entry("bench", OPERATOR_KEY)]))
    return stacks


@contextmanager
def create_harness(builds: Builds) -> Iterator[Harness]:
    with (
        emulator.run_emulator() as aws_emulator,
        run_proxy(aws_emulator.url) as proxy,
        socket.socket(type=socket.SOCK_DGRAM) as xray,
    ):
        xray.bind(("127.0.0.1", 0))
        yield Harness(
            builds, *_create_stacks(aws_emulator, "accept"), proxy, "{}:{}".format(*xray.getsockname())
        )
