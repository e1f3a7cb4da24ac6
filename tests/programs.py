"""Locates and runs other programs."""

import os
import shutil
import subprocess
import sys

import pytest

# A supplier's project has none of this environment's plugins, which take seconds to load.
PYTEST_COMMAND = (sys.executable, "-m", "pytest", "--disable-plugin-autoload")


def require_program(package, *names, extra_directories=()):
    """Return the path of the first installed one of `names`. Without any, skip the test, or fail in CI."""
    search_path = os.pathsep.join([*map(str, extra_directories), os.environ["PATH"]])
    for name in names:
        if executable := shutil.which(name, path=search_path):
            return executable
    stop_test = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    return stop_test(f"This test needs {names[0]}. On Debian: apt-get install {package}")


def get_subprocess_environ():
    """Allows bytecode caching, without which each process compiles a newly installed package again."""
    return {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}


def run_command(*command, cwd=None, variables=None, stdin_text="", expected_codes=(0,)):
    """Return the standard output. `variables` are added to the environment."""
    process = subprocess.run(
        command,
        cwd=cwd,
        env=get_subprocess_environ() | (variables or {}),
        input=stdin_text,
        capture_output=True,
        encoding="utf-8",
        timeout=600,
    )
    assert process.returncode in expected_codes, process.stdout[-20_000:] + process.stderr[-5000:]
    return process.stdout
