"""`purvey new` and `purvey upgrade`. test_installation.py runs the projects they create."""

import json
import re
import runpy
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import pytest

from purvey_cli.project import find_project
from purvey_cli.scaffold import project_files, source
from purvey_cli.scaffold.project_creation import derive_stack_name
from purvey_cli.scaffold.project_upgrade import detect_drift
from purvey_cli.stack import Stack
from purvey_cli.template import get_project_files_directory

SOURCE = "--source=git+https://git.invalid/purvey.git@v1"
TEMPLATE, POLL, SERVICE = Path("template.yaml"), Path("functions/poll.py"), Path("layers/service/service.py")


@pytest.fixture
def project(purvey, tmp_path):
    assert purvey("new", ".", SOURCE).code == 0
    return tmp_path


@pytest.fixture
def install_newer_purvey(monkeypatch):
    files = project_files.read_managed_files()
    files[TEMPLATE] += b"# newer\n"
    files[Path("functions/added.py")] = files.pop(POLL)
    return lambda: monkeypatch.setattr(project_files, "read_managed_files", lambda: files)


def snapshot_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_a_project_has_this_repositorys_own_template_and_handlers(project):
    for path in [
        TEMPLATE,
        *(
            path.relative_to(get_project_files_directory())
            for path in get_project_files_directory().glob("functions/*.py")
        ),
    ]:
        assert (project / path).read_bytes() == (get_project_files_directory() / path).read_bytes()
    assert (
        "purvey @ git+https://git.invalid/purvey.git@v1\n" in Path("layers/core/requirements.txt").read_text()
    )
    assert {".env", "*.backup"} <= set(Path(".gitignore").read_text().split())  # both hold secrets
    assert detect_drift(project) is None


def test_nothing_in_a_project_installs_purvey_by_bare_name(project):
    texts = b"\n".join(snapshot_files(project).values())
    assert not re.search(rb"(install|add|uvx) (-\S+ )*['\"]?purvey(\[\w+\])?(?!\S| @)", texts)


def test_a_template_may_have_the_suppliers_own_function_and_event_source(project):
    resources = """
  ReportFunction:
    Type: AWS::Serverless::Function
    Properties: {PackageType: Image}
  ReportEvents:
    Type: AWS::Lambda::EventSourceMapping
    Properties: {FunctionName: !Ref ReportFunction, EventSourceArn: "arn:aws:sqs:ap-east-1:1:reports"}
"""
    text = TEMPLATE.read_text(encoding="utf-8")
    TEMPLATE.write_text(text.replace("\nResources:\n", f"\nResources:{resources}"), encoding="utf-8")
    assert "ReportEvents" in find_project().read_template()["Resources"]


def test_new_overwrites_nothing(purvey, project):
    SERVICE.write_text("# 我的代码", encoding="utf-8")
    before = snapshot_files(project)
    assert purvey("new", ".", SOURCE).code == 2
    assert purvey("new", SERVICE, SOURCE).code == 2
    assert snapshot_files(project) == before


def test_existing_readme_and_gitignore_are_appended_to(purvey):
    Path(".gitignore").write_text("mine")
    assert purvey("new", ".", SOURCE).code == 0
    assert {"mine", ".env"} <= set(Path(".gitignore").read_text().split())


@pytest.mark.parametrize(
    "given", ["purvey", "git+https://me:token@git.invalid/p.git", "http://a.invalid/p.whl"]
)
def test_bare_name_or_unsafe_source_creates_no_project(purvey, given):
    assert purvey("new", "shop", "--source", given).code == 2
    assert not Path("shop").exists()


def test_every_directory_name_gives_a_distinct_valid_stack_name():
    assert derive_stack_name("My Shop_2") == "my-shop-2"
    for directory in ("青禾", "2027", "shop青禾", "a" * 200):
        assert re.fullmatch(r"[a-z][a-z0-9-]{0,23}", derive_stack_name(directory))
    assert derive_stack_name("shop青禾") != derive_stack_name("shop白露")


def test_a_git_url_that_pip_recorded_unescaped_is_a_source(monkeypatch):
    record = {"url": "file:///我的 项目/a%20b", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
    installed = SimpleNamespace(read_text=lambda name: json.dumps(record))
    monkeypatch.setattr(source, "distribution", lambda name: installed)
    assert source.find_source(None).location == f"git+file:///{quote('我的 项目')}/a%20b@abc"


def test_readme_names_the_stack_and_samconfig_omits_confirm_changeset(purvey):
    name = purvey("new", "青禾", SOURCE, "--json").json()["stack_name"]
    assert f"purvey doctor --stack {name}`" in Path("青禾/README.md").read_text(encoding="utf-8")
    assert "confirm_changeset" not in Path("青禾/samconfig.toml").read_text()


def test_stack_region_defaults_to_the_region_in_samconfig(project):
    config = Path("samconfig.toml")
    name = re.search('stack_name = "(.*)"', config.read_text())[1]
    assert Stack.from_options(name, None).region is None
    config.write_text(config.read_text() + 'region = "ap-east-1"\n')
    assert Stack.from_options(name, None).region == "ap-east-1"
    assert Stack.from_options(name, "cn-north-1").region == "cn-north-1"
    assert Stack.from_options("another", None).region is None


def test_uv_is_installed_atomically_for_parallel_layer_builds(project, monkeypatch):
    monkeypatch.delenv("UV", raising=False)
    find_uv, final = runpy.run_path("layers/build.py")["find_uv"], project / ".tools/uv/bin/uv"

    def fake_run_command(program, *arguments):
        if "install" in arguments:
            program.parent.mkdir(parents=True, exist_ok=True)
            program.with_name("uv").write_text("uv")
            assert not final.exists()

    monkeypatch.setitem(find_uv.__globals__, "run_command", fake_run_command)
    assert (find_uv(), final.read_text()) == (final, "uv")


def test_upgrading_an_up_to_date_project_changes_nothing(purvey, project):
    TEMPLATE.write_bytes(TEMPLATE.read_bytes() + b"# mine\n")
    before = snapshot_files(project)
    assert "Nothing changed" in purvey("upgrade", SOURCE).out
    assert snapshot_files(project) == before


def test_an_upgrade_refreshes_purveys_files_and_keeps_the_suppliers(purvey, project, install_newer_purvey):
    SERVICE.write_text("# 我的代码", encoding="utf-8")
    TEMPLATE.write_bytes(TEMPLATE.read_bytes().replace(b"\n", b"\r\n"))  # git on Windows; not an edit
    project_files.LOCK_PATH.write_text(
        "httpx==0.1 \\\n    --hash=sha256:old\npypinyin==0.50.0 \\\n    --hash=sha256:mine\n"
    )
    install_newer_purvey()
    result = purvey("upgrade", SOURCE.replace("v1", "v2"), "--json")
    assert (result.code, result.json()["removed"]) == (0, ["functions/poll.py"])
    assert TEMPLATE.read_bytes().endswith(b"# newer\n")
    assert Path("functions/added.py").exists()
    assert "@v2" in Path("layers/core/requirements.txt").read_text()
    assert SERVICE.read_text(encoding="utf-8") == "# 我的代码"
    assert "pypinyin==0.50.0 \\\n    --hash=sha256:mine\n" in project_files.LOCK_PATH.read_text()
    assert "sha256:old" not in project_files.LOCK_PATH.read_text()


def test_merge_conflict_is_reported_until_resolved(purvey, project, install_newer_purvey):
    TEMPLATE.write_bytes(edited_template := TEMPLATE.read_bytes() + b"# mine\n")
    install_newer_purvey()
    assert [purvey("upgrade", SOURCE).code for _ in range(2)] == [1, 1]
    assert TEMPLATE.read_bytes() == edited_template
    assert "unfinished" in detect_drift(project).message
    Path("template.yaml.new").replace(TEMPLATE)
    assert (purvey("upgrade", SOURCE).code, detect_drift(project)) == (0, None)


def test_drift_is_detected_and_downgrade_is_rejected(purvey, project):
    record = json.loads(project_files.INSTALL_RECORD_PATH.read_bytes()) | {
        "code": "other",
        "version": "99.0.0",
    }
    project_files.INSTALL_RECORD_PATH.write_text(json.dumps(record))
    assert "another Purvey" in detect_drift(project).message
    assert "older" in purvey("upgrade", SOURCE).err


def test_upgrade_needs_a_project(purvey):
    assert purvey("upgrade").code == 2
