"""One running `purvey serve`."""

import asyncio
import json
import subprocess

import httpx
import psutil

from purvey.hosts.server.http_limits import MAX_BODY_BYTES
from purvey_cli.dev.child_process import PURVEY_COMMAND
from tests.dev.fixtures import wait_until
from tests.server.fixtures import CHAT_HEADERS, SECRETS, build_chat_request, has_exited


def invoke_sync(server, text=""):
    return server.relay.invoke_action(server.relay.create_order("sync"), "describe_process", {"text": text})


def describe_process(server):
    return invoke_sync(server).body["output"]["data"]["text"].split()


def test_order_completes_with_a_callback(server):
    order = server.place_order("echo_text", "你好")
    wait_until(lambda: order.is_terminal)
    assert order.result["output"]["data"] == {"text": "你好"}
    assert server.read_order(order)["state"] == "completed"


def test_failed_callback_is_sent_again(server):
    server.relay.receiver.fail_next_callbacks(1)
    order = server.place_order("echo_text")
    wait_until(lambda: order.is_terminal)
    assert [callback.result.http_status for callback in order.callbacks] == [503, 200]


def test_sync_action_runs_in_a_worker_with_a_fixed_hash_seed(server):
    pid, seed_hash, file_url = describe_process(server)
    assert not any(connection.status == "LISTEN" for connection in psutil.Process(int(pid)).net_connections())
    command = [PURVEY_COMMAND[0], "-c", "print(hash('seed'))"]
    assert seed_hash == subprocess.check_output(command, env={"PYTHONHASHSEED": "0"}, text=True).strip()
    assert server.http.get(file_url).content == b"a"


def test_process_exit_in_a_sync_action_fails_only_that_request(server):
    blocked = server.place_order("block_in_step", "gate-exit")
    server.wait_for_effect(blocked.id)
    assert invoke_sync(server, "exit").http_status == 500
    (server.directory / "gate-exit").touch()
    wait_until(lambda: blocked.is_terminal)
    assert (blocked.status, len(server.list_effect_pids(blocked.id))) == ("completed", 1)


def test_killed_worker_retries_a_step_and_holds_a_once(server):
    step, once = (server.place_order(action, "gate-kill") for action in ("block_in_step", "block_in_once"))
    for order in (step, once):
        server.wait_for_effect(order.id).kill()
    wait_until(lambda: server.read_order(once)["held"])
    (server.directory / "gate-kill").touch()
    wait_until(lambda: step.is_terminal)
    counts = [len(server.list_effect_pids(name)) for name in (step.id, f"pay-{step.id}", once.id)]
    assert (step.status, counts) == ("completed", [2, 1, 1])


def test_cancelled_order_frees_its_worker_and_its_subprocess(server):
    order = server.place_order("run_subprocess")
    worker = server.wait_for_effect(order.id)
    grandchild = psutil.Process(int((server.directory / "subprocess.pid").read_text()))
    assert server.relay.cancel_order(order).status == "cancelled"
    wait_until(lambda: has_exited(worker) and has_exited(grandchild))


def test_backlog_of_one_customer_does_not_block_another(server, monkeypatch):
    backlog = [server.place_order("block_in_step", "gate-backlog") for _ in range(10)]
    server.wait_for_effect(backlog[2].id)
    monkeypatch.setattr("purvey.testing.fake_relay.client.CUSTOMER_UID", "u_another_customer")
    quick = server.place_order("echo_text")
    wait_until(lambda: quick.is_terminal)
    assert sum(bool(server.list_effect_pids(order.id)) for order in backlog) == 3
    (server.directory / "gate-backlog").touch()
    wait_until(lambda: all(order.status == "completed" for order in backlog))


def test_async_client_is_shared_by_orders_and_by_concurrent_chats(server):
    health_url = f"{server.url}/healthz"
    for _ in range(3):
        order = server.place_order("call_api", health_url)
        wait_until(lambda: order.is_terminal)  # noqa: B023
        assert order.result["output"]["data"] == {"text": "200"}

    async def send_chats():
        async with httpx.AsyncClient(base_url=server.url, headers=CHAT_HEADERS, timeout=60) as client:
            requests = (
                client.post("/slashx/call_api_in_chat/json", json=build_chat_request(health_url))
                for _ in range(4)
            )
            return [response.json()["runStatus"] for response in await asyncio.gather(*requests)]

    assert [asyncio.run(send_chats()) for _ in range(3)] == [["success"] * 4] * 3


def test_disconnect_stops_a_waiting_agent(server):
    chat = build_chat_request("gate-disconnect")
    with server.http.stream("POST", "/slashx/stream_until_gate", json=chat, headers=CHAT_HEADERS) as response:
        assert next(response.iter_lines()) == "event: delta"
    wait_until(lambda: server.list_effect_pids("closed-gate-disconnect"), 12)  # before the first heartbeat


def test_log_is_json_without_exception_text(server):
    order = server.place_order("raise_error", "顾客的地址")
    wait_until(lambda: any(order.id in line and "ValueError" in line for line in server.log.splitlines()))
    text = json.dumps([json.loads(line) for line in server.log.splitlines()], ensure_ascii=False)
    assert not any(private in text for private in ("顾客的地址", *SECRETS.values()))


def test_new_worker_runs_the_code_that_the_server_started_with(server):
    service = server.directory / "service.py"
    source = service.read_text(encoding="utf-8")
    service.write_text("raise SystemExit")
    try:
        orders = [server.place_order("block_in_step", "gate-edit") for _ in range(3)]
        for order in orders:
            server.wait_for_effect(order.id)
        psutil.Process(int(describe_process(server)[0])).kill()
        wait_until(lambda: invoke_sync(server).status == "completed")
    finally:
        service.write_text(source, encoding="utf-8")
        (server.directory / "gate-edit").touch()


def test_killed_web_process_is_replaced(server):
    with server.http.stream(
        "POST", "/slashx/stream_until_gate", json=build_chat_request("."), headers=CHAT_HEADERS
    ) as response:
        response.read()
    web_process = server.wait_for_effect("closed-.")
    web_process.kill()
    wait_until(lambda: "The web process died" in server.log)
    assert httpx.get(f"{server.url}/healthz", timeout=60).json() == {"database": "ok", "reconciler": "ok"}


def test_unknown_routes_and_large_bodies_are_rejected(server):
    assert "/relay" in server.http.post("/").json()["message"]
    assert server.http.get("/relay").status_code == 405
    assert server.http.post("/relay", content=b"x" * (MAX_BODY_BYTES + 1)).status_code == 413
    assert server.http.post("/relay", content=iter([b"x" * 2**20] * 7)).status_code == 413
    assert server.http.post("/relay/", content=b"\xff").status_code == 401
    assert server.http.get("/desk/", follow_redirects=True).status_code == 200
