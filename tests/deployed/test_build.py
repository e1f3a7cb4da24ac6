"""The output of `sam build`, in a supplier's project and in this repository."""

import importlib.util
import os
import re
import subprocess
import sys

import pytest

from tests.deployed.build_artifacts import FUNCTIONS, build_project, copy_project
from tests.deployed.tools import ROOT, TOOL_SETTINGS, run_sam

UNCHECKED_HASH = (1).to_bytes(4, "little")
ELF_AARCH64 = (183).to_bytes(2, "little")
# Not imported at startup. The first request that runs the service imports those that it needs.
HEAVY_MODULES = {"service", "pydantic", "starlette", "fastapi", "httpx", "boto3", "aws_lambda_powertools"}
FORBIDDEN_STARTUP_IMPORTS = {
    "intake": HEAVY_MODULES,
    "poll": HEAVY_MODULES,
    "cancel": HEAVY_MODULES,
    "sweeper": HEAVY_MODULES,
    "courier": {"service", "pydantic", "starlette", "fastapi"},
    "worker": {"starlette", "fastapi"},
    "chat": {"fastapi", "jinja2", "pydantic"},
    "stream": {"fastapi", "jinja2", "pydantic", "mangum"},
    "desk": set(),
}


def list_packages(layer):
    return dict(path.name.removesuffix(".dist-info").split("-") for path in layer.glob("python/*.dist-info"))


def run_isolated(artifacts, name, script):
    """Run with -S, so that site-packages cannot mask a dependency that is missing from the layers."""
    environ = {**os.environ, **artifacts.get_environment(name)}
    process = subprocess.run(
        [sys.executable, "-S", "-P", "-c", script], env=environ, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_the_template_passes_sams_linter():
    assert "is a valid SAM Template" in run_sam("validate", "--lint")


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_handler_starts_from_the_built_layers_alone_and_imports_only_what_it_needs(artifacts, name):
    module = FUNCTIONS[name].handler.removesuffix(".handler")
    loaded = run_isolated(
        artifacts, name, f"from {module} import handler; import sys; print(*sys.modules)"
    ).split()
    assert FORBIDDEN_STARTUP_IMPORTS[name] & set(loaded) == set()


def test_lazily_imported_modules_are_in_the_layers(artifacts):
    script = """
import importlib, pkgutil, purvey, s3transfer.manager, service
for module in pkgutil.walk_packages(purvey.__path__, "purvey."):
    print(importlib.import_module(module.name).__name__)
"""
    loaded = run_isolated(artifacts, "desk", script).split()
    assert "purvey.markets.relay.callbacks" in loaded
    assert "purvey_cli" not in loaded


def test_every_module_has_bytecode_that_survives_sams_reset_of_file_dates(artifacts):
    sources = [
        source
        for name in ("CoreLayer", "ServiceLayer", "IntakeFunction")
        for source in (artifacts.directory / name).rglob("*.py")
    ]
    assert len(sources) > 500
    for source in sources:
        compiled = source.parent / f"__pycache__/{source.stem}.cpython-313.pyc"
        expected = (
            importlib.util.MAGIC_NUMBER + UNCHECKED_HASH + importlib.util.source_hash(source.read_bytes())
        )
        assert compiled.read_bytes()[:16] == expected


def test_lambdas_own_user_can_read_everything_that_was_built(artifacts):
    assert [path for path in artifacts.directory.glob("*/**/*") if not path.stat().st_mode & 0o004] == []


def build_target(project_directory, target):
    command = [sys.executable, project_directory / "layers/build.py", target, project_directory / "out"]
    return subprocess.run(command, env=os.environ | TOOL_SETTINGS, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("layer", "name", "text", "expected_error"),
    [
        ("ServiceLayer", "service.py", "print（'全角括号')", "SyntaxError"),
        ("CoreLayer", "dateutil.py", "", "Rename it"),
        ("ServiceLayer", "secrets.py", "", "Rename it"),
    ],
)
def test_a_service_that_could_not_start_stops_the_build(tmp_path, layer, name, text, expected_error):
    copy_project(tmp_path)
    (tmp_path / "layers/service" / name).write_text(text)
    process = build_target(tmp_path, layer)
    assert process.returncode == 1
    assert expected_error in process.stderr
    assert name in process.stderr


def test_the_wrapper_is_executable_when_built_from_a_windows_checkout(tmp_path):
    copy_project(tmp_path)
    wrapper = tmp_path / "functions/stream-wrapper"
    original = wrapper.read_bytes()
    wrapper.write_bytes(original.replace(b"\n", b"\r\n"))
    wrapper.chmod(0o644)
    assert build_target(tmp_path, "StreamFunction").returncode == 0
    assert (tmp_path / "out/functions/stream-wrapper").read_bytes() == original
    assert os.access(tmp_path / "out/functions/stream-wrapper", os.X_OK)


def test_the_committed_locks_are_current_agree_and_name_no_host(tmp_path):
    copy_project(tmp_path)
    assert build_target(tmp_path, "lock").returncode == 0
    lock, dev = ((ROOT / name).read_text() for name in ("layers/requirements.lock", "requirements-dev.txt"))
    assert (tmp_path / "layers/requirements.lock").read_text() == lock, "Run `make lock`."
    assert set(re.findall(r"^\S+==\S+", lock, re.M)) <= set(re.findall(r"^\S+==\S+", dev, re.M))
    assert "://" not in lock + dev


def test_a_suppliers_project_gets_purvey_from_its_wheel_and_pins_its_own_dependency(artifacts):
    assert {"purvey", "pydantic"} <= list_packages(artifacts.directory / "CoreLayer").keys()
    assert list_packages(artifacts.directory / "ServiceLayer") == {"semver": "3.0.2"}
    assert (artifacts.directory / "CoreLayer/python/purvey/__pycache__/bootstrap.cpython-313.pyc").exists()
    assert not (artifacts.directory / "CoreLayer/python/purvey_cli").exists()
    lock = (artifacts.directory.parents[1] / "layers/requirements.lock").read_text()
    assert "semver==3.0.2" in lock and ".whl" not in lock


def read_purvey_files(build_directory):
    package = build_directory / "CoreLayer/python/purvey"
    return {
        path.relative_to(package): None if path.suffix == ".pyc" else path.read_bytes()
        for path in package.rglob("*")
        if path.is_file()
    }


def test_the_repository_builds_for_arm64_with_the_same_purvey_as_the_wheel(artifacts, tmp_path):
    project_directory = tmp_path / "我的 项目"
    copy_project(project_directory, "arm64")
    service = project_directory / "layers/service"
    (service / "requirements.txt").write_bytes("\ufeff# 我的依赖\r\nPyYAML\r\npydantic\r\n".encode())
    (service / ".env").write_text("KEY=secret")
    (service / "chat.py").write_text("GREETING = '你好'")

    build_directory = build_project(project_directory).directory

    assert read_purvey_files(build_directory) == read_purvey_files(artifacts.directory)
    assert "pydantic" in list_packages(build_directory / "CoreLayer")
    [(name, version)] = list_packages(build_directory / "ServiceLayer").items()
    assert name == "pyyaml"
    assert f"pyyaml=={version}" in (project_directory / "layers/requirements.lock").read_text()
    assert {path.read_bytes()[18:20] for path in build_directory.rglob("*.so")} == {ELF_AARCH64}
    assert not (build_directory / "ServiceLayer/python/.env").exists()
    assert (build_directory / "ServiceLayer/python/chat.py").exists()


def test_purvey_is_never_installed_by_its_bare_name(wheel_installation, tmp_path):
    project_directory = wheel_installation.copy_project(tmp_path)
    (project_directory / "layers/core/requirements.txt").write_text("purvey\n")
    process = build_target(project_directory, "CoreLayer")
    assert process.returncode == 1
    assert "must say where Purvey is" in process.stderr
