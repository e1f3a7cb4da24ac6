"""What all commands share: help, errors, printing, and finding the target."""

import io
import os
import re
import socket
import subprocess
import sys

import pytest
from msgspec.structs import replace

from purvey_cli import output
from purvey_cli.commands.root import PANELS
from purvey_cli.deployment_options import DeploymentOptions
from purvey_cli.dev_registry import get_registration_path, write_private_json
from purvey_cli.errors import CliError, UnreachableError
from purvey_cli.target import find_target, parse_base_url
from purvey_cli.template import get_project_files_directory

COMMANDS = [name for names in PANELS.values() for name in names]


def test_help_imports_no_slow_dependency():
    script = (
        "import sys; from purvey_cli.commands.root import run_command_line; "
        "run_command_line(['--help']); print(*sys.modules)"
    )
    stdout = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert set(COMMANDS) <= set(stdout.split())
    assert not {"botocore", "httpx", "pydantic", "starlette", "uvicorn", "yaml"} & set(stdout.split())


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_and_is_documented(purvey, command):
    result = purvey(command, "--help")
    assert result.code == 0
    assert f"purvey {command}" in result.out
    assert f"purvey {command}" in (get_project_files_directory() / "docs/reference/commands.md").read_text(
        encoding="utf-8"
    )


def test_help_and_version_are_commands_too(purvey):
    assert purvey("help", "order").out == purvey("order", "--help").out
    assert purvey("version").out == purvey("--version").out != ""
    bare_group = purvey("secrets")
    assert ("add-operator" in bare_group.out, bare_group.err) == (True, "")


@pytest.mark.parametrize(
    ("line", "expected_text"),
    [
        ("odrer", "Did you mean 'order'"),
        ("deploy", "sam deploy"),
        ("order get_price --plan pro", "plan=VALUE"),
        pytest.param("chat echo \udcc4\udce3", "not readable text", id="gbk-bytes"),
        ("doctor my-shop", "--stack NAME"),
        ("dev --port 70000", "purvey dev --help"),
        ("dev --port ８７８７", "Replace '８' with '8'"),
        ("chat --timeout inf", "number of seconds"),
        ("chat echo 你好 ——no-stream", "--no-stream with two plain hyphens"),
        ("doctor －－stack=my-shop", "--stack with two plain hyphens"),
    ],
)
def test_usage_error_gives_a_hint_and_a_json_error(purvey, line, expected_text):
    result = purvey(*line.split(" "), "--json")
    assert (result.code, list(result.json())) == (2, ["error"])
    assert expected_text in result.err


@pytest.mark.parametrize(
    ("is_terminal", "written"), [(True, "你好?".encode("gbk")), (False, "你好😀".encode())]
)
def test_a_gbk_terminal_gets_gbk_and_a_pipe_gets_utf8(monkeypatch, is_terminal, written):
    class StdoutBuffer(io.BytesIO):
        def isatty(self):
            return is_terminal

    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(buffer := StdoutBuffer(), "gbk"))
    output.set_encodings()
    output.print_result("你好😀", end="")
    assert buffer.getvalue() == written


def test_cli_error_has_a_next_step_and_is_the_only_json_output(purvey):
    result = purvey("order", "get_price", "--json")
    assert result.code == 3
    assert result.err == "Error: {message}\n{next_step}\n".format_map(result.json()["error"])


def test_markup_and_escapes_in_untrusted_text_are_not_interpreted(capsys):
    output.print_result("[red]你好[/red] :smile: \x1b[2J")
    output.print_table(["名"], [["[bold]甲\x07"]])
    stdout = capsys.readouterr().out
    assert "[red]你好[/red] :smile:" in stdout
    assert "[bold]甲" in stdout
    assert not re.search("[\x1b\x07]", stdout)


def test_dev_server_is_found_from_a_subdirectory_and_its_registration_is_private(dev, monkeypatch):
    (dev.directory / "子目录").mkdir(exist_ok=True)
    monkeypatch.chdir(dev.directory / "子目录")
    assert find_target(DeploymentOptions()).url == dev.url
    assert (
        find_target(DeploymentOptions(url=f"http://localhost:{dev.info.port}/relay")).require_secret(
            "RELAY_SECRET"
        )
        == "whsec_new"
    )
    assert get_registration_path(dev.directory, dev.info.port).stat().st_mode & 0o777 == 0o600
    assert (dev.directory / ".purvey/.gitignore").read_text() == "*\n"


def test_stale_registration_is_ignored_even_if_its_pid_was_reused(dev, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_private_json(get_registration_path(tmp_path, 1), replace(dev.info, pid=os.getpid(), started_at=0))
    get_registration_path(tmp_path, 2).write_text("{")
    with pytest.raises(UnreachableError, match="No `purvey dev`"):
        find_target(DeploymentOptions())


def test_two_dev_servers_in_a_directory_are_an_ambiguous_target(dev, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for port in (1, 2):
        write_private_json(get_registration_path(tmp_path, port), dev.info)
    with pytest.raises(CliError, match="2 copies"):
        find_target(DeploymentOptions())


def test_an_address_takes_its_secrets_from_the_environment(purvey, dev, monkeypatch):
    order = ("order", "get_price", "plan=pro", "--url", dev.url, "--json")
    assert "RELAY_SECRET is not set" in purvey(*order).err
    monkeypatch.setenv("RELAY_SECRET", "whsec_wrong")
    refused = purvey(*order)
    assert (refused.code, "401" in refused.err) == (2, True)
    monkeypatch.setenv("RELAY_SECRET", "whsec_old")
    assert purvey(*order).json()["status"] == "completed"


def test_a_stack_is_found_by_name_with_its_secrets(purvey, emulated_dev, monkeypatch):
    dev = emulated_dev
    monkeypatch.setenv("AWS_ENDPOINT_URL", dev.info.aws_endpoint)
    assert purvey("chat", "gated", ".", "--stack", "purvey", "--url", dev.url).out == "前半后半\n"
    missing = purvey("chat", "echo", "你好", "--stack", "nothing", "--url", dev.url)
    assert (missing.code, "Check the stack's name" in missing.err) == (2, True)
    assert "Add --url" in purvey("chat", "echo", "你好", "--stack", "purvey").err


@pytest.mark.parametrize("command", [("order", "get_price"), ("chat", "echo", "你好")])
def test_unreachable_target_exits_with_3(purvey, monkeypatch, command):
    monkeypatch.setenv("RELAY_SECRET", "whsec_x")
    monkeypatch.setenv("SLASHX_BOT_TOKEN", "x")
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        assert purvey(*command, "--url", f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}").code == 3


@pytest.mark.parametrize(
    "url", ["shop.invalid", "ftp://shop.invalid", "http://shop.invalid", "https://", "https://a:b"]
)
def test_an_address_that_is_malformed_or_unencrypted_is_refused(url):
    with pytest.raises(CliError):
        parse_base_url(url)


@pytest.mark.parametrize("route", ["", "/", "/relay", "/desk/", "/slashx/echo", "/slashx/echo/json"])
def test_any_route_url_resolves_to_the_base_url(route):
    assert parse_base_url(f"https://shop.invalid/live{route}") == "https://shop.invalid/live"
    assert parse_base_url(f"https://slashx{route}") == "https://slashx"
