"""Starting, stopping and killing `purvey serve`."""

import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from purvey_cli.template import get_project_files_directory
from tests.dev.fixtures import wait_until
from tests.server.fixtures import has_exited


def start_blocked_orders(server):
    orders = [server.place_order(action, "gate") for action in ("block_in_step", "block_in_once")]
    for order in orders:
        server.wait_for_effect(order.id)
    return orders


@pytest.mark.parametrize("killed", ["supervisor", "whole tree"])
def test_restart_after_sigkill_retries_a_step_and_holds_a_once(start_server, tmp_path, killed):
    first = start_server()
    step, once = start_blocked_orders(first)
    descendants = first.list_descendants()
    processes = [psutil.Process(first.process.pid), *(descendants if killed == "whole tree" else [])]
    for action in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            action(process)
    wait_until(lambda: all(map(has_exited, descendants)))
    (tmp_path / "gate").touch()
    second = start_server()
    wait_until(lambda: step.status == "completed" and second.read_order(once)["held"])
    assert [len(second.list_effect_pids(name)) for name in (f"pay-{step.id}", once.id)] == [1, 1]


def test_a_step_that_ends_its_process_at_once_is_counted_from_its_second_run(server):
    order = server.place_order("exit_in_step")
    server.wait_for_event(order, "crashed")
    assert len(server.list_effect_pids(order.id)) == 2


def test_sigterm_finishes_running_code_and_starts_no_further_step(start_server, tmp_path):
    first = start_server()
    step, once = start_blocked_orders(first)
    descendants = first.list_descendants()
    for process in (first.process, *descendants):  # as systemd does
        process.send_signal(signal.SIGTERM)
    wait_until(lambda: "Giving running calls" in first.log)
    (tmp_path / "gate").touch()
    assert first.process.wait(60) == 0
    assert (once.status, first.list_effect_pids(f"pay-{step.id}")) == ("completed", [])
    wait_until(lambda: all(map(has_exited, descendants)))
    second = start_server()
    wait_until(lambda: step.status == "completed")
    assert len(second.list_effect_pids(step.id)) == 1


def test_overrunning_code_is_killed_even_if_the_supervisor_is_stopped(start_server, tmp_path):
    template = (get_project_files_directory() / "template.yaml").read_text(encoding="utf-8")
    (tmp_path / "template.yaml").write_text(template.replace("Timeout: 28 ", "Timeout: 5 "), encoding="utf-8")
    (tmp_path / "functions").mkdir()
    (tmp_path / "functions/intake.py").touch()
    server = start_server()
    order, supervisor = server.relay.create_order("sync"), psutil.Process(server.process.pid)
    with ThreadPoolExecutor() as pool:
        response = pool.submit(
            server.relay.invoke_action, order, "describe_process", {"text": "hold the GIL"}
        )
        worker = server.wait_for_effect(order.id)
        supervisor.suspend()
        try:
            wait_until(lambda: has_exited(worker), 20)
        finally:
            supervisor.resume()
        assert response.result().http_status in (500, 504)
