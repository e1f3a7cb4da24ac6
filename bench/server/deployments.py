"""Installs the peers, and runs each contestant on loopback with an empty database."""

import os
import platform
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import psutil

from bench.builds import BENCH_DIRECTORY, compile_purvey
from purvey_cli.dev.child_process import PURVEY_COMMAND
from purvey_cli.emulator import find_free_port
from tests.deployed.lambda_events import RELAY_SECRET
from tests.postgres import run_postgres

BOT_TOKEN = "bench-bot"
_TOOLS_DIRECTORY = BENCH_DIRECTORY.parent / ".tools"
_START_TIMEOUT_SECONDS = 90
_WEB_PACKAGES = ("fastapi==0.171.0", "uvicorn==0.59.1", "uvloop==0.24.0", "httptools", "aiohttp==3.14.5")
_PEER_PACKAGES = {"restate": ("restate-sdk==1.5.5", "granian==3.0.0"), "dbos": ("dbos==3.9.0",)}
_RESTATE_PACKAGE = f"@restatedev/restate-server-linux-{'arm64' if platform.machine() == 'aarch64' else 'x64'}"
_RESTATE_VERSION = "1.8.1"


def install_peers() -> None:
    run_command = partial(subprocess.run, check=True, stdout=sys.stderr)
    uv = _TOOLS_DIRECTORY / "uv/bin/uv"
    for name, packages in _PEER_PACKAGES.items():
        directory = _TOOLS_DIRECTORY / name
        run_command([uv, "venv", "-q", "--allow-existing", "-p", sys.executable, directory])
        run_command(
            [uv, "pip", "install", "-q", "--compile-bytecode", "-p", directory, *packages, *_WEB_PACKAGES]
        )
    npm_options = "--silent", "--ignore-scripts", "--no-audit", "--prefix", _TOOLS_DIRECTORY / "restate"
    run_command(["npm", "install", *npm_options, f"{_RESTATE_PACKAGE}@{_RESTATE_VERSION}"])


class Deployment:
    """The processes of one contestant. It serves `POST /relay` on `port`."""

    def __init__(self, resources: ExitStack, callback_port: int) -> None:
        self.port = find_free_port()
        self.root_processes: list[psutil.Process] = []
        self._resources = resources

        self.directory = Path(resources.enter_context(TemporaryDirectory(prefix="purvey-bench-")))
        shutil.copytree(BENCH_DIRECTORY / "server/contestants", self.directory, dirs_exist_ok=True)
        self._http = resources.enter_context(httpx.Client(trust_env=False, timeout=30))
        self._environ = os.environ | {
            "RELAY_SECRET": RELAY_SECRET,
            "SLASHX_BOT_TOKEN": BOT_TOKEN,
            "RELAY_CALLBACK_BASE": f"http://127.0.0.1:{callback_port}",
            "DO_NOT_TRACK": "1",
        }

    def start_process(self, *command: object, variables: Mapping[str, str] = {}) -> None:
        with (self.directory / "log").open("ab") as log:
            process = psutil.Popen(
                list(map(str, command)),
                cwd=self.directory,
                env={**self._environ, **variables},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.root_processes.append(process)
        self._resources.callback(_kill_tree, process)

    def start_postgres(self) -> str:
        """Return the URL of an empty database."""
        postgres = self._resources.enter_context(run_postgres())
        pid = (postgres.directory / "data/postmaster.pid").read_text().split()[0]
        self.root_processes.append(psutil.Process(int(pid)))
        return str(postgres.create_database())

    def start_uvicorn(self, peer: str, variables: Mapping[str, str]) -> None:
        command = _TOOLS_DIRECTORY / peer / "bin/uvicorn", f"{peer}_app:api", "--no-access-log"
        self.start_process(*command, "--host", "127.0.0.1", "--port", self.port, variables=variables)
        self.wait_for_status(405, self.port, "/relay")

    def wait_for_status(self, expected_status: int, port: int, path: str, body: object = None) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                response = self._http.request(
                    "POST" if body else "GET", f"http://127.0.0.1:{port}{path}", json=body
                )
                if response.status_code == expected_status:
                    return
            time.sleep(0.02)
        log = (self.directory / "log").read_text()[-3000:]
        raise TimeoutError(
            f"{path} did not return {expected_status} within {_START_TIMEOUT_SECONDS} s:\n{log}"
        )

    def list_processes(self) -> list[psutil.Process]:
        return [process for root in self.root_processes for process in (root, *root.children(recursive=True))]

    def read_cpu_seconds(self) -> float:
        """User and system time of the whole process tree, including the children that have ended."""
        total_seconds = 0.0
        for process in self.list_processes():
            with suppress(psutil.NoSuchProcess):
                total_seconds += sum(process.cpu_times()[:4])
        return total_seconds


def _kill_tree(root: psutil.Popen) -> None:
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    root.wait()


def start_purvey(deployment: Deployment, *options: str) -> None:
    deployment.start_process(
        *PURVEY_COMMAND, "serve", "--app", "service.py", "--port", deployment.port, *options
    )
    deployment.wait_for_status(200, deployment.port, "/healthz")


def start_dbos(deployment: Deployment) -> None:
    deployment.start_uvicorn("dbos", {"DATABASE_URL": deployment.start_postgres()})


def start_restate(deployment: Deployment) -> None:
    node_port, admin_port, ingress_port, endpoint_port = (find_free_port() for _ in range(4))
    directory = _TOOLS_DIRECTORY / "restate"
    deployment.start_process(
        directory / "node_modules" / _RESTATE_PACKAGE / "bin/restate-server",
        *("--listen-mode", "tcp", "--bind-ip", "127.0.0.1", "--advertised-host", "127.0.0.1"),
        *("--bind-port", node_port, "--log-filter", "warn"),
        variables={
            "RESTATE_ADMIN__BIND_PORT": str(admin_port),
            "RESTATE_INGRESS__BIND_PORT": str(ingress_port),
        },
    )
    variables = {"INGRESS_URL": f"http://127.0.0.1:{ingress_port}"}
    deployment.start_process(
        *(directory / "bin/granian", "--interface", "asginl", "--http", "2", "restate_app:endpoint"),
        *("--host", "127.0.0.1", "--port", endpoint_port),
        variables=variables,
    )
    deployment.start_uvicorn("restate", variables)
    deployment.wait_for_status(201, admin_port, "/deployments", {"uri": f"http://127.0.0.1:{endpoint_port}"})
    deployment.wait_for_status(200, ingress_port, "/restate/health")


CONTESTANTS: dict[str, Callable[[Deployment], None]] = {
    "Restate": start_restate,
    "DBOS on PostgreSQL": start_dbos,
    "Purvey on SQLite": start_purvey,
    "Purvey on PostgreSQL": lambda deployment: start_purvey(
        deployment, "--database-url", deployment.start_postgres()
    ),
}


@contextmanager
def create_deployment(callback_port: int) -> Iterator[Deployment]:
    compile_purvey()
    with ExitStack() as resources:
        yield Deployment(resources, callback_port)
