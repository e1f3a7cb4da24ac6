"""The code that is measured, as the real `sam build` makes it."""

import compileall
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.deployed.build_artifacts import build_project, copy_project
from tests.deployed.tools import ARCHITECTURE, ROOT, TOOL_SETTINGS, run_sam

BENCH_DIRECTORY = Path(__file__).parent


@dataclass(frozen=True)
class Builds:
    root: Path

    @property
    def runtime_directory(self) -> Path:
        """The Lambda runtime client, which AWS ships compiled."""
        return self.root / "runtime"

    def get_purvey_path(self, function: str) -> list[Path]:
        built = self.root / "purvey/.aws-sam/build"
        return [
            built / f"{function.title()}Function",
            built / "CoreLayer/python",
            built / "ServiceLayer/python",
        ]

    def get_baseline_path(self, function: str, *, bytecode: bool = True) -> list[Path]:
        compiled = self.root / "baseline-compiled"
        return [compiled if bytecode else self.root / f"baseline/.aws-sam/build/{function.title()}Function"]

    def get_bare_path(self) -> list[Path]:
        return [self.root / "bare", self.get_purvey_path("intake")[1]]

    def get_large_payloads_path(self, function: str) -> list[Path]:
        """Purvey with the supplier of bench/large_payloads in place of the example."""
        return [*self.get_purvey_path(function)[:2], self.root / "large_payloads"]


@contextmanager
def build_all() -> Iterator[Builds]:
    with TemporaryDirectory(prefix="purvey-bench-") as temporary_directory:
        builds = Builds(Path(temporary_directory))
        with ThreadPoolExecutor() as pool:
            list(
                pool.map(
                    lambda step: step(builds), (_build_purvey, _build_baseline, _build_runtime_and_handlers)
                )
            )
        with enforce_read_only(builds.root):
            yield builds


@contextmanager
def enforce_read_only(root: Path) -> Iterator[None]:
    """Root ignores permissions, so functions also run with -B, and this verifies that no file was added."""
    before = set(root.rglob("*"))
    for directory in filter(Path.is_dir, before):  # not the files, which are links into uv's cache
        if not directory.is_symlink():
            directory.chmod(0o555)
    yield
    if written := set(root.rglob("*")) - before:
        raise RuntimeError(f"A function wrote into its code directory: {min(written)}")


@cache
def compile_purvey() -> None:
    """An installed Purvey has bytecode, so the checkout is measured with it too."""
    for directory in ("layers/core", "cli"):
        compileall.compile_dir(BENCH_DIRECTORY.parent / directory, quiet=1)


def _run_uv(*arguments: object) -> None:
    subprocess.run([TOOL_SETTINGS["UV"], "--quiet", *map(str, arguments)], check=True)


def _compile_bytecode(directory: Path) -> None:
    command = [sys.executable, "-m", "compileall", "-qq", "--invalidation-mode", "unchecked-hash"]
    subprocess.run([*command, directory], check=True)


def _build_purvey(builds: Builds) -> None:
    copy_project(builds.root / "purvey")
    build_project(builds.root / "purvey")


def _build_baseline(builds: Builds) -> None:
    project, tools = builds.root / "baseline", builds.root / "pip"
    shutil.copytree(BENCH_DIRECTORY / "baseline", project, ignore=shutil.ignore_patterns("__pycache__"))
    template, requirements = project / "template.yaml", project / "supplier/requirements.txt"
    template.write_text(re.sub("x86_64", ARCHITECTURE, template.read_text()))
    pins = ["--constraint", ROOT / "layers/requirements.lock", "--python", sys.executable]
    _run_uv(
        "pip",
        "compile",
        BENCH_DIRECTORY / "baseline/supplier/requirements.txt",
        *pins,
        "-o",
        project / "pinned.txt",
    )
    (project / "pinned.txt").replace(requirements)
    _run_uv("venv", "--seed", "--python", sys.executable, tools)  # SAM's builder needs a Python with pip
    run_sam("build", cwd=project, environ=os.environ | {"PATH": f"{tools}/bin:{os.environ['PATH']}"})
    shutil.rmtree(tools)
    (as_built,), (compiled,) = (
        builds.get_baseline_path("intake", bytecode=False),
        builds.get_baseline_path("intake"),
    )
    shutil.copytree(as_built, compiled, copy_function=os.link)
    _compile_bytecode(compiled)


def _build_runtime_and_handlers(builds: Builds) -> None:
    client = f"awslambdaric=={version('awslambdaric')}"
    _run_uv("pip", "install", "--python", sys.executable, "--target", builds.runtime_directory, client)
    _compile_bytecode(builds.runtime_directory)
    for name, source in (
        ("bare", BENCH_DIRECTORY / "bare"),
        ("large_payloads", BENCH_DIRECTORY / "large_payloads"),
    ):
        shutil.copytree(source, builds.root / name, ignore=shutil.ignore_patterns("__pycache__"))
        _compile_bytecode(builds.root / name)
