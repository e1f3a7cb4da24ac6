"""A real `purvey serve` with a failing database or disk."""

import os
import re
import resource
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import psycopg
import pytest

from purvey.persistence.store import DATABASE_FILENAME, open_store
from purvey_cli.dev.child_process import PURVEY_COMMAND
from purvey_cli.emulator import find_free_port
from tests.dev.fixtures import wait_until
from tests.server.fixtures import SAMPLE_SUPPLIER_PATH, create_server_starter, has_exited


@contextmanager
def lock_database(directory, database_url):
    if database_url:
        with psycopg.connect(database_url) as connection:
            connection.execute("LOCK TABLE purvey.items IN EXCLUSIVE MODE")
            yield
    else:
        with closing(sqlite3.connect(directory / "purvey-data" / DATABASE_FILENAME)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield


def test_locked_database_refuses_orders_and_loses_none(tmp_path, database_url):
    def check_locked_database(directory, url):
        directory.mkdir()
        with create_server_starter(directory) as start_server:
            server = start_server(*([f"--database-url={url}"] if url else []))
            accepted = server.place_order("block_in_step", "gate")
            server.wait_for_effect(accepted.id)
            refused = server.relay.create_order("async")
            with lock_database(directory, url):
                (directory / "gate").touch()
                response = server.relay.invoke_action(refused, "echo_text", {})
                assert response.body["error"]["code"] == "temporary"
                health = server.http.get("/healthz")
                assert (health.status_code, health.json()["database"]) == (503, "failing")
                assert "Another program has locked it" in server.log
            assert server.relay.invoke_action(refused, "echo_text", {}).status == "accepted"
            wait_until(lambda: accepted.status == refused.status == "completed")
            assert len(server.list_effect_pids(f"pay-{accepted.id}")) == 1

    with ThreadPoolExecutor() as pool:  # each mostly waits for lock timeouts
        results = [
            pool.submit(check_locked_database, tmp_path / "sqlite", None),
            pool.submit(check_locked_database, tmp_path / "postgres", database_url),
        ]
    for result in results:
        result.result()


def test_input_that_does_not_fit_on_the_disk_is_refused(start_server):
    server = start_server()
    web_process = next(process for process in server.list_descendants() if process.net_connections("tcp4"))
    order, document = server.relay.create_order("async"), {"text": "字" * 60_000}  # stored as a file
    limits = resource.prlimit(web_process.pid, resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
    assert server.relay.invoke_action(order, "echo_text", document).body["error"]["code"] == "temporary"
    assert "The object directory could not be used" in server.log
    assert not [path for path in (server.directory / "purvey-data/objects").rglob("*") if path.is_file()]
    resource.prlimit(web_process.pid, resource.RLIMIT_FSIZE, limits)
    assert server.relay.invoke_action(order, "echo_text", document).status == "accepted"
    wait_until(lambda: order.status == "completed")
    assert order.result["output"]["data"] == document


def test_server_stops_when_another_release_migrates_the_database(start_server, database_url):
    server = start_server(f"--database-url={database_url}")
    descendants = server.list_descendants()
    with psycopg.connect(database_url) as connection:
        connection.execute("INSERT INTO purvey.migrations VALUES (1000)")
    assert (server.process.wait(60), "Upgrade Purvey" in server.log) == (2, True)
    wait_until(lambda: all(map(has_exited, descendants)))


@pytest.mark.parametrize(
    ("condition", "expected_message"),
    [
        ("full disk", "free space"),
        ("locked database", "Another program has locked it"),
        ("damaged database", "Restore a backup"),
        ("stopped PostgreSQL", "that PostgreSQL is running"),
    ],
)
def test_start_with_an_unusable_database_names_the_cause(tmp_path, condition, expected_message):
    open_store(tmp_path / "purvey-data").close()
    database_path = tmp_path / "purvey-data" / DATABASE_FILENAME
    command = [*PURVEY_COMMAND, "serve", f"--app={SAMPLE_SUPPLIER_PATH}", "--port=0"]
    if condition == "damaged database":
        database_path.write_bytes(b"x" * 100 + database_path.read_bytes()[100:])
    elif condition == "stopped PostgreSQL":
        command.append(f"--database-url=postgresql://purvey:hunter2@127.0.0.1:{find_free_port()}/purvey")
    elif condition == "full disk":
        command = ["sh", "-c", 'ulimit -f 0; exec "$@"', "sh", *command]
    original_bytes = database_path.read_bytes()
    with ExitStack() as locks:
        if condition == "locked database":
            locks.enter_context(lock_database(tmp_path, None))
        environ = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}  # `ulimit` would truncate the files
        result = subprocess.run(
            command, cwd=tmp_path, env=environ, capture_output=True, text=True, timeout=60
        )
    assert result.returncode and expected_message in " ".join(result.stderr.split()), result.stderr
    assert not re.search("Traceback|hunter2", result.stderr)
    assert database_path.read_bytes() == original_bytes


def test_unwritable_database_refuses_orders_and_fails_the_health_check(start_server, tmp_path):
    server = start_server()
    accepted = server.place_order("block_in_step", "gate")
    server.wait_for_effect(accepted.id)
    # Writes beyond this offset fail, as on a full disk. The log is shorter, and the WAL is longer.
    limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (8192, resource.RLIM_INFINITY))
    (tmp_path / "gate").touch()
    refused = server.relay.create_order("async")
    assert server.relay.invoke_action(refused, "echo_text", {}).body["error"]["code"] == "temporary"
    health = server.http.get("/healthz")
    assert (health.status_code, health.json()["database"], "disk" in server.log) == (503, "failing", True)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)
    wait_until(lambda: accepted.status == "completed")
    assert server.http.get("/healthz").status_code == 200
    server.stop_server()

    with closing(sqlite3.connect(tmp_path / "purvey-data/purvey.sqlite3")) as database, database:
        assert not database.execute("SELECT 1 FROM items WHERE key = ?", [f"order#{refused.id}"]).fetchall()
        database.execute("UPDATE migrations SET number = number + 1000")
    command = [*PURVEY_COMMAND, "serve", "--app=service.py", "--port=0"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (result.returncode, "newer" in result.stderr) == (2, True)


def test_two_servers_share_a_postgres_that_restarts(start_server, tmp_path, postgres, database_url):
    first, second = (start_server("--database-url", database_url, "--data-directory", name) for name in "ab")
    order = first.place_order("block_in_step", "gate")
    first.wait_for_effect(order.id)
    postgres.stop()
    try:
        (tmp_path / "gate").touch()
        refused = second.relay.invoke_action(second.relay.create_order("async"), "echo_text", {})
        assert refused.status != "accepted"
        assert second.http.get("/healthz").status_code in (503, 504)
    finally:
        postgres.start()
    wait_until(lambda: order.status == "completed")
    assert second.read_order(order)["state"] == "completed"
    assert [len(first.list_effect_pids(name)) for name in (order.id, f"pay-{order.id}")] == [1, 1]

    sleeping = first.place_order("pay_invoice")
    first.stop_server()
    (tmp_path / "approved").touch()
    wait_until(lambda: sleeping.status == "completed")
