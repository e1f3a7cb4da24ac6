"""The options and secrets of `purvey serve`."""

import json
import os
import stat
import subprocess

import httpx
import pytest

from purvey.persistence.store import DATABASE_FILENAME, open_store
from purvey_cli.commands.root import run_command_line
from purvey_cli.dev.child_process import PURVEY_COMMAND
from purvey_cli.emulator import find_free_port
from purvey_cli.project import SERVICE_PATH
from purvey_cli.template import get_project_files_directory
from tests.checker.assertions import assert_example_passes_checks
from tests.server.fixtures import SECRETS, create_server_starter


def test_requests_are_refused_until_secrets_are_set_in_the_data_directory(start_server, tmp_path, capsys):
    first = start_server(env={})
    assert first.relay.invoke_action(first.relay.create_order("async"), "echo_text", {}).http_status == 401
    for method, path in (("POST", "/slashx/stream_until_gate"), ("GET", "/api/orders"), ("GET", "/runs/1")):
        assert first.http.request(method, path, headers={"authorization": "Bearer x"}).status_code == 401
    assert "No market's secret is set" in first.log
    first.stop_server()

    def run_secrets_command(*arguments):
        assert (
            run_command_line(
                ["secrets", *arguments, "--data-directory", str(tmp_path / "purvey-data"), "--json"]
            )
            == 0
        )
        return json.loads(capsys.readouterr().out)

    (tmp_path / "value").write_text(SECRETS["RELAY_SECRET"])
    run_secrets_command("set", "RELAY_SECRET", "--file", str(tmp_path / "value"))
    operator_key = run_secrets_command("add-operator", "小王")["value"]
    states = run_secrets_command("list")["secrets"]
    assert [name for name, state in states.items() if state == "set"] == ["RELAY_SECRET", "SESSION_KEY"]
    second = start_server(env={})
    order = second.place_order("echo_text")
    assert second.http.get(
        f"/api/orders/{order.id}", headers={"authorization": f"Bearer {operator_key}"}
    ).is_success
    assert run_command_line(["secrets", "list", "--data-directory", str(tmp_path / "misspelt")]) == 2


@pytest.mark.parametrize(("arguments", "scheme"), [((), "http"), (("--trusted-proxy=127.0.0.0/8",), "https")])
def test_forwarded_headers_are_accepted_only_from_a_trusted_proxy(start_server, arguments, scheme):
    server = start_server(*arguments)
    envelope = server.relay.endpoint.encode_envelope(
        {
            "type": "action.invoke",
            "order_id": "ord_0123456789",
            "idempotency_key": "ord_0123456789",
            "action": "describe_process",
            "manifest_version": 1,
            "input": {},
            "user": {"relay_uid": "u_customer_1"},
        }
    )
    headers = {"x-relay-signature": server.relay.endpoint.sign_body(envelope), "x-forwarded-proto": "https"}
    output = server.http.post("/relay", content=envelope, headers=headers).json()["output"]
    assert output["data"]["text"].split()[-1].startswith(f"{scheme}://127.0.0.1:")


def test_checker_passes_on_postgres(start_server, database_url):
    """tests/checker/test_against_dev.py covers SQLite."""
    project_directory, callback_port = get_project_files_directory(), find_free_port()
    secrets = SECRETS | {"RELAY_SECRET": f"{SECRETS['RELAY_SECRET']},whsec_old"}
    environ = secrets | {"RELAY_CALLBACK_BASE": f"http://127.0.0.1:{callback_port}"}
    server = start_server(
        "--app", project_directory / SERVICE_PATH, "--database-url", database_url, env=environ
    )
    command = [*PURVEY_COMMAND, "check", "--url", server.url, f"--callback-port={callback_port}", "--json"]
    result = subprocess.run(
        [*command, "--poll-interval=0.3"],
        cwd=project_directory,
        env=os.environ | secrets,
        capture_output=True,
        encoding="utf-8",
        timeout=180,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert_example_passes_checks(json.loads(result.stdout))


def test_the_env_file_selects_the_database_and_the_object_store(tmp_path, database_url):
    (tmp_path / "server.env").write_text(
        f"PURVEY_DATABASE_URL={database_url}\nPURVEY_OBJECT_STORE_URL={(tmp_path / 'objects').as_uri()}\n"
    )
    with create_server_starter(tmp_path) as start_server:
        server = start_server("--env-file", "server.env", "--data-directory", "data")
        order = server.place_order("echo_text", "长" * 20_000)
        with open_store(tmp_path / "data", database_url) as store:
            assert store.table.get(f"order#{order.id}")
    assert not (tmp_path / "data" / DATABASE_FILENAME).exists()
    assert list((tmp_path / "objects/orders").iterdir())


def test_data_directory_is_private(server):
    assert stat.S_IMODE((server.directory / "purvey-data").stat().st_mode) == 0o700


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--port=0"], "Another `purvey dev` or `purvey serve` is using"),
        (["--data-directory=other", "--port={port}"], "choose another with --port"),
        (["--data-directory=service.py"], "cannot be used"),
        (["--trusted-proxy=*"], "not an IP address"),
    ],
)
def test_bad_start_is_a_usage_error(server, arguments, message):
    arguments = [argument.format(port=httpx.URL(server.url).port) for argument in arguments]
    command = [*PURVEY_COMMAND, "serve", "--app=service.py", *arguments]
    result = subprocess.run(command, cwd=server.directory, capture_output=True, text=True, timeout=60)
    assert (result.returncode, message in result.stderr, "Traceback" in result.stderr) == (2, True, False)
