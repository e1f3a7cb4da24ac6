"""Starting and stopping."""

import json
import re
import runpy
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path
from urllib.parse import quote, urlsplit

import psutil
import pytest
from msgspec.structs import replace

from purvey import bootstrap
from purvey.engine.acceptance import OrderRequest, accept_order
from purvey.engine.services import Invocation
from purvey.markets.relay.invoke import POLICY
from purvey.orders.record import Customer
from purvey.testing.fake_relay.client import connect_relay
from purvey_cli.dev.child_process import PURVEY_COMMAND
from purvey_cli.emulator import find_free_port
from tests.dev.fixtures import wait_until
from tests.server.fixtures import has_exited

SAMPLE_SUPPLIER_PATH = Path(__file__).with_name("sample_supplier.py")
SERVER_SUPPLIER_PATH = Path(__file__).parents[1] / "server/sample_supplier.py"
RELEASE_STATE_SAVED_AT = 1799406510
SLOW_FAILING_APP = """\
import pathlib, time
pathlib.Path("importing").touch()
while not pathlib.Path("go").exists():
    time.sleep(0.02)
price = 1 / 0
"""


def list_descendants(process):
    children = psutil.Process(process.pid).children(recursive=True)
    assert len(children) >= 2  # the supervisor and its children
    return children


def test_port_refuses_connections_until_ready_and_import_error_aborts_startup(tmp_path):
    (tmp_path / "supplier.py").write_text(SLOW_FAILING_APP)
    port = find_free_port()
    command = [*PURVEY_COMMAND, "dev", "--app", "supplier.py", "--port", str(port)]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until((tmp_path / "importing").exists)
            children = list_descendants(process)
            with socket.socket() as caller, pytest.raises(ConnectionRefusedError):
                caller.connect(("127.0.0.1", port))
        finally:
            (tmp_path / "go").touch()
        report = process.communicate()[1]
    assert (process.returncode, "Traceback" in report) == (2, False)
    assert "supplier.py, line 5\n    price = 1 / 0\nZeroDivisionError" in report
    wait_until(lambda: all(map(has_exited, children)))


def test_port_in_use_is_a_usage_error(dev):
    result = dev.purvey("dev", "--port", dev.info.port)
    assert (result.returncode, "choose another with --port" in result.stderr) == (2, True)


def test_everything_listens_on_loopback_only(dev):
    processes = [psutil.Process(dev.process.pid), *list_descendants(dev.process)]
    listening = [
        connection
        for process in processes
        for connection in process.net_connections()
        if connection.status == "LISTEN"
    ]
    assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}


def test_sigint_drains_orders_state_persists_and_sigkill_leaves_no_child(start_dev, tmp_path):
    first = start_dev(SAMPLE_SUPPLIER_PATH, "--state", "state", env={})
    secret, children = first.target.require_secret("RELAY_SECRET"), list_descendants(first.process)
    with connect_relay(f"{first.url}/relay", secret) as relay:
        relay.invoke_action(order := relay.create_order("async"), "wait", {"text": "gate"})
    wait_until((tmp_path / f"started-{order.id}").exists)
    assert "Another `purvey dev`" in first.purvey("dev", "--port=0", "--state=state").stderr
    first.process.send_signal(signal.SIGINT)
    wait_until(lambda: "Giving running calls" in first.log)
    (tmp_path / "gate").touch()
    assert first.process.wait(90) == 0
    wait_until(lambda: all(map(has_exited, children)))
    assert not list(tmp_path.glob(".purvey/dev-*.json"))

    second = start_dev(SAMPLE_SUPPLIER_PATH, "--state", "state", env={})
    with connect_relay(f"{second.url}/relay", secret) as relay:
        assert relay.poll_order(order).status == "completed"
    wait_until(lambda: f"Callback to Relay: {order.id} completed: 200" in first.log + second.log)
    children = list_descendants(second.process)
    second.process.kill()
    wait_until(lambda: all(map(has_exited, children)))


def test_orders_and_secrets_survive_sigkill_by_default_and_once_is_not_repeated(start_dev, tmp_path):
    first = start_dev(SERVER_SUPPLIER_PATH, env={})
    secret = first.target.require_secret("RELAY_SECRET")
    with connect_relay(f"{first.url}/relay", secret) as relay:
        relay.invoke_action(order := relay.create_order("async"), "pay_invoice", {})
    first.process.kill()
    first.process.wait()
    second = start_dev(SERVER_SUPPLIER_PATH, env={})
    (tmp_path / "approved").touch()
    with connect_relay(f"{second.url}/relay", secret) as relay:
        wait_until(lambda: relay.poll_order(order).status == "completed")
    assert (tmp_path / "effects.txt").read_text().count("pay ") == 1


def test_state_directory_of_the_first_release_opens_with_its_orders_files_and_secrets(start_dev, tmp_path):
    state = shutil.copytree(Path(__file__).with_name("release_state"), tmp_path / "state") / "purvey-state"
    table_file, offset_seconds = state / "dynamodb.json", int(time.time()) - RELEASE_STATE_SAVED_AT
    table_file.write_text(
        re.sub(r"\b1799\d{6}\b", lambda match: str(int(match[0]) + offset_seconds), table_file.read_text())
    )
    (tmp_path / "approved").touch()
    dev = start_dev(SERVER_SUPPLIER_PATH, "--state", "state", env={})
    for order_id in ("ord_0100000waiting", "ord_0100000running"):
        wait_until(lambda: f"Callback to Relay: {order_id} completed: 200" in dev.log)  # noqa: B023
    headers = dev.target.get_operator_headers()
    assert dev.http.get("/api/orders/ord_0100000done", headers=headers).json()["output"] == {"text": "你好"}
    output = dev.http.get("/api/orders/ord_0100000waiting", headers=headers).json()["output"]
    input_length, file_url = output["text"].split()
    download = dev.http.get(urlsplit(file_url).path)
    assert (input_length, download.text) == ("34000", "发票内容")
    assert quote("发票.txt") in download.headers["content-disposition"]
    assert dev.target.storage.read_secret_entries()["cms"] == "stored-value"
    assert not table_file.exists()


def test_aws_emulator_runs_orders_that_a_lambda_function_accepts(emulated_dev):
    environ = json.loads((emulated_dev.directory / ".purvey/env.json").read_text())["Parameters"]
    app = runpy.run_path(str(SAMPLE_SUPPLIER_PATH))["app"]
    services = replace(bootstrap.build_services(environ), load_app=lambda: app)
    request = OrderRequest(
        id="ord_fromsamlocal",
        market="relay",
        action="wait",
        input=b'{"text": "."}',
        fingerprint="1",
        customer=Customer("u_sam_local"),
        market_policy=POLICY,
    )
    accept_order(services, request, Invocation(time.time() + 60))
    wait_until(lambda: "Callback to Relay: ord_fromsamlocal completed: 200" in emulated_dev.log)
