"""The README's quickstart: a new project, whose example is replaced by the README's service."""

import json
import re
import socket
from contextlib import chdir
from pathlib import Path

import pytest

from purvey.supplier.errors import UsageError
from purvey.testing import Market
from purvey_cli.customer import order_session
from purvey_cli.dependencies import check_undeployed_imports
from purvey_cli.dev import launcher
from purvey_cli.project import SERVICE_PATH
from purvey_cli.scaffold.project_creation import create_project
from tests.dev.fixtures import start_dev_server, wait_until
from tests.manual import ROOT, extract_python
from tests.programs import PYTEST_COMMAND, run_command

ENGLISH, CHINESE = ROOT / "README.md", ROOT / "README.zh-CN.md"
SOURCE = "git+https://git.invalid/purvey.git"


def create_readme_project(directory, page):
    create_project(directory, SOURCE)
    (directory / SERVICE_PATH).write_text(extract_python(page), encoding="utf-8")
    return directory


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = create_readme_project(tmp_path_factory.mktemp("first") / "青禾 shop", ENGLISH)
    with start_dev_server(directory, directory / SERVICE_PATH) as server:
        yield server


@pytest.fixture
def purvey_in_project(purvey, server, monkeypatch):
    monkeypatch.chdir(server.directory)
    monkeypatch.setattr(order_session, "INITIAL_CHECK_INTERVAL_SECONDS", 0.1)
    return purvey


def save_service(server, source):
    """Return once the change is detected, so that the next command may run during the reload."""
    if (server.directory / SERVICE_PATH).read_text(encoding="utf-8") != source:
        log = server.log
        (server.directory / SERVICE_PATH).write_text(source, encoding="utf-8")
        wait_until(
            lambda: (
                server.info.code_status == "loading"
                or re.search("Reloaded|last good", server.log[len(log) :])
            )
        )


def test_check_says_how_to_give_a_sample_and_then_places_its_order(purvey_in_project, server):
    save_service(server, extract_python(ENGLISH))
    before = purvey_in_project("check")
    assert "purvey order publish text=... --save" in before.err
    assert "get_price" not in before.out
    assert purvey_in_project("order", "publish", "text=你好", "--save").code == 0
    assert json.loads(Path("events/inputs.json").read_bytes()) == {"publish": {"text": "你好"}}
    after = purvey_in_project("check", "--poll-interval", "0.2", "--no-cancel")
    assert (after.code, "pass  output.publish" in after.out, "--save" in after.err) == (0, True, False)


def test_held_order_fails_the_command_instead_of_blocking(purvey_in_project, server):
    save_service(server, extract_python(ENGLISH).replace("article.text.encode", "article.txt.encode"))
    for result in (
        purvey_in_project("order", "publish", "text=你好"),
        purvey_in_project("chat", "publisher", "你好"),
    ):
        assert (result.code, "is held for an operator" in result.err, f"{server.url}/desk" in result.err) == (
            1,
            True,
            True,
        )


def test_an_action_that_was_just_saved_can_be_ordered_at_once(purvey_in_project, server):
    save_service(server, extract_python(CHINESE))
    assert purvey_in_project("order", "quote", "text=你好").json() == {"cents": 40}


def test_order_waiting_for_an_operator_prints_the_admin_url(purvey_in_project, server, monkeypatch):
    def print_and_interrupt(text, style):
        print(text)
        if "/desk" in text:
            raise KeyboardInterrupt

    save_service(server, extract_python(CHINESE))
    monkeypatch.setattr(order_session, "print_status", print_and_interrupt)
    result = purvey_in_project("order", "translate", "text=你好", "--timeout", "60")
    assert (result.code, f"open {server.url}/desk" in result.out) == (130, True)


def test_commands_warn_after_a_failed_reload(purvey_in_project, server):
    save_service(server, "def f(:")
    assert "still runs older code" in purvey_in_project("order").err
    save_service(server, extract_python(CHINESE))
    assert purvey_in_project("order").err == ""


def test_undeployed_import_is_reported(purvey_in_project, server):
    save_service(server, "import yaml\n" + extract_python(CHINESE))
    assert "warn  code          Your code imports PyYAML" in purvey_in_project("doctor").out
    assert "Add it to layers/service/requirements.txt" in server.log


def test_only_packages_that_are_not_deployed_count_as_missing(tmp_path):
    service = create_readme_project(tmp_path, ENGLISH) / SERVICE_PATH
    service.write_text("import json, httpx, catalog\nfrom purvey import Chat\nfrom . import rich\n")
    assert check_undeployed_imports(service) is None
    service.with_name("report.py").write_text("def later():\n    from yaml.loader import Loader\n")
    assert "PyYAML" in check_undeployed_imports(service).message
    service.with_name("requirements.txt").write_text("# 报表\r\npyyaml >= 6\r\n", encoding="utf-8-sig")
    assert check_undeployed_imports(service) is None


def test_second_dev_server_in_a_directory_reports_the_first(server):
    assert f"already running in this directory, on {server.url}" in server.purvey("dev").stderr


def test_free_port_is_used_when_the_default_is_in_use(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as other:
        monkeypatch.setattr(launcher, "DEFAULT_PORT", other.getsockname()[1])
        with launcher._reserve_port(None) as listener:
            assert listener.getsockname()[1] not in (0, launcher.DEFAULT_PORT)


def test_example_tests_are_skipped_once_their_actions_are_removed(tmp_path):
    directory = create_readme_project(tmp_path, ENGLISH)
    assert "get_price is gone" in run_command(*PYTEST_COMMAND, cwd=directory)


def test_market_rejects_unknown_action_and_agent_names():
    exec(extract_python(ENGLISH), service := {})
    with pytest.raises(UsageError, match=r"no action named 'get_price'\. It has: publish"):
        Market(service["app"]).order("get_price")
    with pytest.raises(UsageError, match=r"no agent named 'echo'\. It has: publisher"):
        Market(service["app"]).chat("echo", "你好")


@pytest.mark.parametrize("command", ["order", "check", "doctor", "manifest", "sign", "upgrade"])
def test_command_in_the_parent_directory_suggests_cd(purvey, server, command):
    with chdir(server.directory.parent):
        result = purvey(command)
    assert (result.code != 0, result.out, 'cd "青禾 shop"' in result.err) == (True, "", True)


@pytest.mark.parametrize("page", [ENGLISH, CHINESE, ROOT / "cli/purvey_cli/starter/README.md"])
def test_commands_can_be_pasted_into_any_shell(page):
    """zsh and cmd parse # as an argument, and Windows PowerShell has no &&."""
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(encoding="utf-8"), re.S)
    assert blocks
    assert not re.search("#|&&", "".join(blocks))


def test_tutorial_commands_succeed(purvey_in_project, server):
    page = ROOT / "docs/tutorial.md"
    save_service(server, extract_python(page).partition("from purvey.testing")[0])
    commands = re.findall(r"^purvey ((?:order|chat) .+)$", page.read_text(encoding="utf-8"), re.M)
    results = [purvey_in_project(*command.replace(" --save", "").split()) for command in commands]
    assert [result.code for result in results] == [0, 1, 0, 0, 0, 0]
    assert results[0].json() == {"cents": 6000}
    assert "job-1" in results[-1].out
