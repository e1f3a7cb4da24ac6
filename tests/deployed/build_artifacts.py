"""Runs `sam build`, and starts the built functions as Lambda does."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

from purvey_cli import template
from purvey_cli.emulator import find_free_port
from tests.deployed.tools import ARCHITECTURE, ROOT, find_runtime_interface_emulator, run_sam
from tests.lambda_emulation.functions import parse_functions

FUNCTIONS = parse_functions(template.load_template())


def copy_project(project_directory, architecture=ARCHITECTURE, source=ROOT):
    """Copy only the build inputs, so that the build cannot depend on .venv, and set `architecture`."""
    for name in ("functions", "layers"):
        shutil.copytree(source / name, project_directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", ".python-version", "template.yaml"):
        shutil.copy(source / name, project_directory)
    set_architecture(project_directory, architecture)


def set_architecture(project_directory, architecture=ARCHITECTURE):
    path = project_directory / "template.yaml"
    path.write_bytes(path.read_bytes().replace(b"[x86_64]", f"[{architecture}]".encode()))


def add_extra_service(project_directory, source=ROOT):
    service = project_directory / "layers/service"
    shutil.copy(source / "tests/deployed/extra_service.py", service)
    with (service / "service.py").open("a") as example:
        example.write("\nfrom extra_service import add_extras\n\nadd_extras(app)\n")


def build_project(project_directory):
    run_sam("build", "--parallel", cwd=project_directory)
    return BuildArtifacts(project_directory / ".aws-sam/build")


@dataclass(frozen=True)
class BuildArtifacts:
    directory: Path

    def get_task_root(self, name):
        """The function's /var/task. `name` is "intake", "stream" and so on."""
        return self.directory / FUNCTIONS[name].logical_id

    def get_environment(self, name):
        """Lambda's own variables for that function, with only it and the two layers on the path."""
        layers = [self.directory / layer / "python" for layer in ("CoreLayer", "ServiceLayer")]
        return {
            "PYTHONPATH": os.pathsep.join(map(str, [self.get_task_root(name), *layers])),
            "PYTHONDONTWRITEBYTECODE": "1",
            "LAMBDA_TASK_ROOT": str(self.get_task_root(name)),
            "_HANDLER": FUNCTIONS[name].handler,
            "AWS_LAMBDA_FUNCTION_NAME": FUNCTIONS[name].logical_id,
            "AWS_LAMBDA_FUNCTION_HANDLER": FUNCTIONS[name].handler,
            "AWS_LAMBDA_FUNCTION_TIMEOUT": str(FUNCTIONS[name].timeout_seconds),
        }

    def get_command(self, name):
        """Lambda's start of the runtime, through the exec wrapper where the function has one."""
        runtime = [sys.executable, "-m", "awslambdaric", FUNCTIONS[name].handler]
        return (
            [self.get_task_root(name) / "functions/stream-wrapper", *runtime] if name == "stream" else runtime
        )

    @contextmanager
    def run_in_emulator(self, name, environ, log=None):
        """Run the function under the Runtime Interface Emulator. Yields `invoke(event) -> httpx.Response`."""
        address, runtime_api = (f"127.0.0.1:{find_free_port()}" for _ in range(2))
        options = ["--runtime-interface-emulator-address", address, "--runtime-api-address", runtime_api]
        process = subprocess.Popen(
            [find_runtime_interface_emulator(), *options, *self.get_command(name)],
            cwd=self.get_task_root(name),
            env={**environ, **self.get_environment(name)},
            stdout=log,
            stderr=log,
        )

        def invoke(event):
            url = f"http://{address}/2015-03-31/functions/function/invocations"
            for _ in range(400):
                with suppress(httpx.ConnectError):
                    return httpx.post(url, json=event, timeout=60)
                time.sleep(0.025)
            raise AssertionError("The Runtime Interface Emulator did not start")

        try:
            yield invoke
        finally:
            process.send_signal(signal.SIGTERM)  # it stops its runtime first
            process.wait()
