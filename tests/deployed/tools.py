"""The real SAM CLI, and the Runtime Interface Emulator that ships inside it."""

import platform
from pathlib import Path

from tests.programs import run_command

ROOT = Path(__file__).parents[2]
SAM_HOME = ROOT / ".tools/sam"
TOOL_SETTINGS = {"UV": str(ROOT / ".tools/uv/bin/uv"), "UV_PYTHON_DOWNLOADS": "never"}
ARCHITECTURE = {"aarch64": "arm64"}.get(platform.machine(), platform.machine())


def run_sam(*arguments, cwd=ROOT, environ=None, stdin_text=""):
    """`environ` is added to this process's environment."""
    assert (SAM_HOME / "bin/sam").exists(), "The SAM CLI is missing. Run `make tools`."
    variables = {**(environ or {}), **TOOL_SETTINGS}
    return run_command(SAM_HOME / "bin/sam", *arguments, cwd=cwd, variables=variables, stdin_text=stdin_text)


def find_runtime_interface_emulator():
    return next(SAM_HOME.glob(f"lib/*/site-packages/samcli/local/rapid/aws-lambda-rie-{ARCHITECTURE}"))
