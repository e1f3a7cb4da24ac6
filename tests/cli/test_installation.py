"""Purvey installed from a wheel or a git URL. tests/deployed builds and deploys the wheel's project."""

import json

from purvey_cli.dev import child_process
from tests.installation import copy_source_tree, install_and_create_project
from tests.programs import get_subprocess_environ, run_command

GIT_OPTIONS = "-c user.name=test -c user.email=test@example.invalid -c commit.gpgsign=false"


def assert_order_completes_by_callback(project, scripts, monkeypatch):
    monkeypatch.setattr(child_process, "PURVEY_COMMAND", [scripts / "purvey"])
    log_file = project.parent / "dev.log"
    with child_process.spawn_dev_server(project, [], get_subprocess_environ(), log_file) as dev:
        order = json.loads(
            run_command(scripts / "purvey", "order", "publish_article", "--poll=0", "--json", cwd=project)
        )
        assert dev.get_info().app == str(project / "layers/service/service.py")
    assert (order["status"], order["result_from"]) == ("completed", "a callback")
    assert "another Purvey" not in dev.log


def test_from_a_wheel_a_new_project_passes_its_tests_and_takes_an_order(
    wheel_installation, tmp_path, monkeypatch
):
    project = wheel_installation.copy_project(tmp_path)
    assert "6 passed" in run_command(wheel_installation.scripts / "pytest", cwd=project)
    assert_order_completes_by_callback(project, wheel_installation.scripts, monkeypatch)


def test_from_a_git_url_a_new_project_is_pinned_to_the_commit_and_takes_an_order(tmp_path, monkeypatch):
    source = copy_source_tree(tmp_path / "源 码")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Purvey"]):
        run_command("git", *GIT_OPTIONS.split(), *arguments, cwd=source)
    commit = run_command("git", "rev-parse", "HEAD", cwd=source).strip()

    installation = install_and_create_project(tmp_path, f"git+{source.as_uri()}")
    project = installation.copy_project(tmp_path / "copy")
    requirements = (project / "layers/core/requirements.txt").read_text()
    assert f"purvey @ git+{source.as_uri()}@{commit}\n" in requirements
    assert_order_completes_by_callback(project, installation.scripts, monkeypatch)
