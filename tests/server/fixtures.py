"""`purvey serve` as a child process, with a fake Relay that receives its callbacks."""

import json
import os
import shutil
import subprocess
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from purvey.testing.fake_relay.client import FakeRelay
from purvey.testing.fake_relay.endpoint import Endpoint
from purvey.testing.fake_relay.receiver import Receiver, serve_in_thread
from purvey_cli.dev.child_process import PURVEY_COMMAND
from tests.dev.fixtures import wait_until

SAMPLE_SUPPLIER_PATH = Path(__file__).with_name("sample_supplier.py")
SECRETS = {"RELAY_SECRET": "whsec_server", "SLASHX_BOT_TOKEN": "bot-token", "PURVEY_OPERATOR_KEY": "pvk_key"}
OPERATOR_HEADERS = {"authorization": f"Bearer {SECRETS['PURVEY_OPERATOR_KEY']}"}
CHAT_HEADERS = {"authorization": f"Bearer {SECRETS['SLASHX_BOT_TOKEN']}", "accept": "text/event-stream"}


def has_exited(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


class ServerProcess:
    """One run of the server. `relay` places orders, and shares its receiver with later runs."""

    def __init__(self, directory, arguments, environ, receiver, http):
        self.directory = directory
        self.http = http
        self._log_file = directory / f"server-{time.monotonic_ns()}.log"
        with self._log_file.open("wb") as log:
            self.process = subprocess.Popen(
                [*PURVEY_COMMAND, "serve", "--app", "service.py", "--port", "0", *map(str, arguments)],
                cwd=directory,
                env=environ,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._receiver = receiver

    def wait_until_ready(self):
        wait_until(lambda: "Ready on" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        self.url = self.http.base_url = next(
            json.loads(line)["url"] for line in self.log.splitlines() if "Ready on" in line
        )
        self.relay = FakeRelay(Endpoint(f"{self.url}/relay", SECRETS["RELAY_SECRET"]), self._receiver)

    @property
    def log(self):
        return self._log_file.read_text(encoding="utf-8")

    def list_descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def place_order(self, action, text="", **options):
        order = self.relay.create_order("async")
        response = self.relay.invoke_action(order, action, {"text": text}, **options)
        assert response.status == "accepted", response
        return order

    def read_order(self, order):
        return self.http.get(f"/api/orders/{order.id}", headers=OPERATOR_HEADERS).raise_for_status().json()

    def wait_for_event(self, order, event_type):
        wait_until(lambda: event_type in [entry["what"] for entry in self.read_order(order)["timeline"]])

    def list_effect_pids(self, name):
        lines = (self.directory / "effects.txt").read_text().splitlines()
        return [int(line.split()[1]) for line in lines if line.split()[0] == name]

    def wait_for_effect(self, name):
        """Return the process that recorded the effect `name`."""
        return psutil.Process(wait_until(lambda: self.list_effect_pids(name))[-1])

    def stop_server(self):
        if hasattr(self, "relay"):
            self.relay.endpoint.close()
        for _ in range(2):  # the second signal ends the drain
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(0.5)
        try:
            self.process.wait(30)
        finally:
            self.process.kill()


@contextmanager
def create_server_starter(directory):
    """Yield `start_server(*arguments, env=)`, which serves service.py in `directory`, or the sample."""
    if not (directory / "service.py").exists():
        shutil.copy(SAMPLE_SUPPLIER_PATH, directory / "service.py")
    (directory / "effects.txt").touch()
    receiver = Receiver([SECRETS["RELAY_SECRET"]])
    with ExitStack() as resources:
        callback_base = f"http://127.0.0.1:{resources.enter_context(serve_in_thread(receiver))}"

        def start_server(*arguments, env=SECRETS):
            environ = os.environ | {"RELAY_CALLBACK_BASE": callback_base} | env
            http = resources.enter_context(httpx.Client(trust_env=False, timeout=60))
            server = ServerProcess(directory, arguments, environ, receiver, http)
            resources.callback(server.stop_server)
            server.wait_until_ready()
            return server

        yield start_server


def build_chat_request(text):
    return {
        "schemaVersion": "slashx.request.v1",
        "event": "user_message",
        "runId": str(uuid.uuid4()),
        "input": {"text": text},
        "client": {"capabilities": ["stream"]},
    }
