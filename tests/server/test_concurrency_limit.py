"""`max_concurrent_orders` and deferred writes across real processes."""

from contextlib import suppress

import psutil
import psycopg
import pytest

from tests.dev.fixtures import wait_until


def list_waiter_ids(database_url):
    with psycopg.connect(database_url) as connection:
        rows = connection.execute("SELECT body FROM entries WHERE collection = 'waiters#block_after_once'")
        return [order_id for (order_id,) in rows]


def test_a_killed_worker_frees_its_permit_and_keeps_its_finished_once(server):
    first = server.place_order("block_after_once", "limit-gate")
    worker = server.wait_for_effect(first.id)
    second = server.place_order("block_after_once", "limit-gate")
    server.wait_for_event(first, "once_finished")
    assert server.list_effect_pids(second.id) == []
    worker.kill()
    server.wait_for_effect(second.id)
    (server.directory / "limit-gate").touch()
    wait_until(lambda: first.status == second.status == "completed")
    assert [len(server.list_effect_pids(f"pay-{order.id}")) for order in (first, second)] == [1, 1]


@pytest.mark.parametrize("killed", ["worker", "server"])
def test_two_servers_share_the_limit_across_a_crash(start_server, tmp_path, database_url, killed):
    def start_on_postgres(name):
        return start_server("--database-url", database_url, "--workers", 2, "--data-directory", name)

    def count_starts():
        return sum(len(other_server.list_effect_pids(order.id)) for order in orders)

    server, other_server = map(start_on_postgres, "ab")
    orders = [server.place_order("block_after_once", "gate")]
    worker = server.wait_for_effect(orders[0].id)
    server.wait_for_event(orders[0], "once_finished")
    if worker not in server.list_descendants():  # the other server's startup scan found the order first
        server, other_server = other_server, server
    orders.append(other_server.place_order("block_after_once", "gate"))
    wait_until(lambda: list_waiter_ids(database_url) or count_starts() > 1)
    assert count_starts() == 1

    if killed == "worker":
        worker.kill()
    else:
        for process in (server.process, *server.list_descendants()):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        server.process.wait()
        start_on_postgres(server.process.args[-1])
    # Either order may get the freed permit. The other one must then wait.
    wait_until(lambda: count_starts() > 1)
    wait_until(lambda: list_waiter_ids(database_url) or count_starts() > 2)
    assert count_starts() == 2

    (tmp_path / "gate").touch()
    wait_until(lambda: all(order.status == "completed" for order in orders))
    assert [len(other_server.list_effect_pids(f"pay-{order.id}")) for order in orders] == [1, 1]
