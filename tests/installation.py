"""Installs Purvey as a supplier does, into an environment without access to the checkout."""

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.deployed.tools import ROOT
from tests.programs import run_command
from tests.shared_directories import create_shared_directory

PROJECT_NAME = "青禾 shop"


@dataclass(frozen=True)
class Installation:
    directory: Path

    @property
    def scripts(self):
        return self.directory / "environment/bin"

    def copy_project(self, parent_directory):
        """Return a copy of the project that `purvey new` created."""
        return shutil.copytree(self.directory / PROJECT_NAME, parent_directory / PROJECT_NAME)


def copy_source_tree(directory):
    for name in ("layers", "cli", "functions", "events"):
        shutil.copytree(ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "template.yaml", ".gitignore", *(page.name for page in ROOT.glob("*.md"))):
        shutil.copy(ROOT / name, directory)
    return directory


def install_and_create_project(directory, package_url):
    installation, uv = Installation(directory), find_uv_bin()
    run_command(uv, "venv", "--python", sys.executable, "environment", cwd=directory)
    options = ["--python", installation.scripts / "python", "--constraint", ROOT / "requirements-dev.txt"]
    run_command(uv, "pip", "install", *options, f"purvey[cli] @ {package_url}", "pytest", cwd=directory)
    run_command(installation.scripts / "purvey", "new", PROJECT_NAME, cwd=directory)
    return installation


@pytest.fixture(scope="session")
def wheel_installation(tmp_path_factory):
    def install_from_wheel(directory):
        source = copy_source_tree(directory / "source")
        run_command(find_uv_bin(), "build", "--wheel", "--python", sys.executable, cwd=source)
        install_and_create_project(directory, next(source.glob("dist/*.whl")).as_uri())
        shutil.rmtree(source)

    return Installation(create_shared_directory(tmp_path_factory, "wheel", install_from_wheel))
