"""A web process that supplier code has made unresponsive is replaced."""

import re
import time
from contextlib import suppress

import httpx
import pytest

from purvey_cli.template import get_project_files_directory
from tests.dev.fixtures import wait_until
from tests.server.fixtures import CHAT_HEADERS, SAMPLE_SUPPLIER_PATH, build_chat_request

BLOCKING_CODE = """
from purvey.hosts.server import web_app

web_app._MAX_HANDLER_THREADS = 1


@app.chat()
def hold_the_gil(chat):
    record_effect("blocked")
    sum(range(10**12))


@app.chat()
async def block_the_loop(chat):
    block_until_file_exists("blocked", "never")


@echo_text.check
def block_the_thread(order, request):
    if request.text == "block":
        block_until_file_exists("blocked", "never")
"""


@pytest.fixture
def server(start_server, tmp_path):
    template = (get_project_files_directory() / "template.yaml").read_text(encoding="utf-8")
    (tmp_path / "template.yaml").write_text(re.sub(r" Timeout: (28|600) ", " Timeout: 2 ", template), "utf-8")
    (tmp_path / "functions").mkdir()
    (tmp_path / "functions/intake.py").touch()
    (tmp_path / "service.py").write_text(SAMPLE_SUPPLIER_PATH.read_text("utf-8") + BLOCKING_CODE, "utf-8")
    return start_server()


def test_a_responsive_web_process_is_kept(server):
    request = build_chat_request(f"{server.url}/missing")  # starts the agents' event loop
    server.http.post("/slashx/call_api_in_chat/json", json=request, headers=CHAT_HEADERS)
    time.sleep(6)  # longer than every watchdog timeout
    assert "Starting another" not in server.log


@pytest.mark.parametrize("cause", ["hold_the_gil", "block_the_loop", "block_the_thread"])
def test_a_blocked_web_process_is_replaced(server, cause):
    if cause == "block_the_thread":
        server.relay.invoke_action(server.relay.create_order("async"), "echo_text", {"text": "block"})
    else:
        with suppress(httpx.TransportError):
            server.http.post(
                f"/slashx/{cause}", json=build_chat_request("好"), headers=CHAT_HEADERS, timeout=1
            )
    wait_until(lambda: server.list_effect_pids("blocked"))
    wait_until(lambda: "Starting another" in server.log, 30)
    wait_until(lambda: server.http.get("/healthz").is_success)
