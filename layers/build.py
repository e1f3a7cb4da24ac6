"""Builds the two layers and the functions for `sam build`, for Lambda's Linux on any machine.

    build.py CoreLayer|ServiceLayer|<any function> OUTPUT_DIRECTORY
    build.py lock    update requirements.lock
    build.py uv      install uv into .tools

It requires only the standard library of Python 3.9 or later; uv installs everything else.
Purvey comes from core/purvey in its own repository, and elsewhere from the URL in core/requirements.txt.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

LAYERS = Path(__file__).resolve().parent
PROJECT = LAYERS.parent
PURVEY_SOURCE = LAYERS / "core" / "purvey"
SERVICE = LAYERS / "service"
TOOLS = PROJECT / ".tools"
LOCK = LAYERS / "requirements.lock"

UV_REQUIREMENT = "uv==0.14.0"
PYTHON_VERSION = "3.13"
PLATFORMS = {"x86_64": "x86_64-manylinux_2_34", "arm64": "aarch64-manylinux_2_34"}
# Hidden files are not deployed, because .env contains secrets.
EXCLUDED_PATTERNS = (".*", "__pycache__", "*.pyc")


class BuildError(Exception):
    pass


def run_command(*command: object) -> str:
    process = subprocess.run(list(map(str, command)), cwd=PROJECT, capture_output=True, encoding="utf-8")
    if process.returncode:
        raise BuildError(process.stdout + process.stderr)
    return process.stdout


def find_uv() -> Path:
    """Return uv's path, installing it if needed. Installation is atomic because builds run in parallel."""
    scripts, name = ("Scripts", "uv.exe") if os.name == "nt" else ("bin", "uv")
    executable = Path(os.environ.get("UV") or TOOLS / "uv" / scripts / name)
    if not executable.exists():
        executable.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=executable.parent) as temporary_directory:
            run_command(sys.executable, "-m", "venv", temporary_directory)
            run_command(Path(temporary_directory, scripts, "python"), "-m", "pip", "install", UV_REQUIREMENT)
            if not executable.exists():  # Windows cannot replace it once another build is running it
                Path(temporary_directory, scripts, name).replace(executable)
    return executable


def run_uv(*arguments: object) -> str:
    return run_command(find_uv(), "--quiet", *arguments)


def get_platform_options() -> list[str]:
    """Return uv's options for the architecture in template.yaml."""
    template = (PROJECT / "template.yaml").read_text(encoding="utf-8")
    architectures = set(re.findall(r"^ +Architectures:[\s\[\"'-]*(\w+)", template, re.MULTILINE))
    if len(architectures) != 1 or not architectures <= PLATFORMS.keys():
        raise BuildError("template.yaml must name one architecture: `Architectures: [x86_64]` or `[arm64]`.")
    return ["--python-version", PYTHON_VERSION, "--python-platform", PLATFORMS[architectures.pop()]]


def find_core_requirements() -> Path:
    if PURVEY_SOURCE.is_dir():
        return PROJECT / "pyproject.toml"
    path = LAYERS / "core" / "requirements.txt"
    if not path.exists() or not re.search(r"^\ufeff?purvey *@ *\S", path.read_text(encoding="utf-8"), re.M):
        # A package named `purvey` on a package index is not this project.
        raise BuildError(
            f"{path} must say where Purvey is: `purvey @ ` and the URL of its wheel or git repository."
        )
    return path


def compile_pins(*arguments: object) -> str:
    options = ["--no-header", "--no-annotate", "--no-emit-package", "purvey"]
    return run_uv("pip", "compile", *options, *arguments)


def update_lock_file() -> None:
    """Pin new requirements and keep existing pins. Both layers share the lock, so their versions agree."""
    sources = [find_core_requirements(), *SERVICE.glob("requirements.txt")]
    TOOLS.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=TOOLS) as temporary_directory:
        new_lock = Path(temporary_directory, "lock.txt")
        original_content = LOCK.read_bytes() if LOCK.exists() else b""
        new_lock.write_bytes(original_content)
        compile_pins(
            *sources, "--universal", "--python-version", PYTHON_VERSION, "--generate-hashes", "-o", new_lock
        )
        if new_lock.read_bytes() != original_content:
            new_lock.replace(LOCK)  # Atomic, because the other layer's build may be reading LOCK.


def parse_requirements(requirements: str) -> dict[str, str]:
    """Map each package name in uv's output to its entry, including the hash lines."""
    entries = re.split(r"\n(?=\S)", requirements.strip())
    return {re.split(r"[^\w.-]", entry)[0]: entry for entry in entries}


def install_packages(output_directory: Path, *arguments: object) -> None:
    options = ["--python", find_python(), "--target", output_directory, "--no-deps", *get_platform_options()]
    run_uv("pip", "install", *options, *arguments)
    shutil.rmtree(output_directory / "bin", ignore_errors=True)  # Scripts for the build machine's Python.
    (output_directory / ".lock").unlink(missing_ok=True)


def install_locked(output_directory: Path, *, core: bool) -> None:
    """Install Purvey's locked dependencies if `core` is true, else those that only the service needs."""
    update_lock_file()
    needed_by_core = parse_requirements(
        compile_pins(find_core_requirements(), "--constraint", LOCK, *get_platform_options())
    )
    locked = parse_requirements(LOCK.read_text(encoding="utf-8"))
    entries = [entry for name, entry in locked.items() if (name in needed_by_core) == core]
    with tempfile.TemporaryDirectory() as temporary_directory:
        requirements_path = Path(temporary_directory, "requirements.txt")
        requirements_path.write_text("\n".join(entries) + "\n", encoding="utf-8")
        install_packages(output_directory, "--requirement", requirements_path)


def check_module_name_conflicts(packages_directory: Path) -> None:
    """Lambda extracts both layers into one directory, where modules with the same name shadow each other."""
    stdlib_names = run_command(find_python(), "-c", "import sys; print(*sys.stdlib_module_names)").split()
    installed_names = [path.stem for path in packages_directory.glob("*")]
    for path in SERVICE.iterdir():
        is_module = path.suffix == ".py" or (path / "__init__.py").exists()
        if is_module and path.stem in {"purvey", "functions", *stdlib_names, *installed_names}:
            raise BuildError(f"{path} has the name of a module that the stack already uses. Rename it.")


def copy_sources(source: Path, output_directory: Path, *extra_excluded_patterns: str) -> None:
    shutil.copytree(
        source,
        output_directory,
        ignore=shutil.ignore_patterns(*EXCLUDED_PATTERNS, *extra_excluded_patterns),
        dirs_exist_ok=True,
    )


@cache
def find_python() -> str:
    """Return the path of an interpreter for PYTHON_VERSION. uv downloads one if none is installed."""
    script = "import sys; print(sys.executable)"
    return run_uv(
        "run", "--no-project", "--python", PYTHON_VERSION, "python", "-X", "utf8", "-c", script
    ).strip()


def compile_bytecode(output_directory: Path, mount_path: str, *, strict: bool) -> None:
    """Write hash-based bytecode, because Lambda cannot cache bytecode and SAM resets modification times.

    Dependencies use `strict=False`: some ship templates and Python 2 files that they never import.
    """
    options = ["-q", "--invalidation-mode", "unchecked-hash", "-s", output_directory, "-p", mount_path]
    options += ["-j", 1 if strict else 0]
    try:
        run_command(find_python(), "-X", "utf8", "-m", "compileall", *options, output_directory)
    except BuildError:
        if strict:
            raise


def build_core_layer(output_directory: Path) -> None:
    install_locked(output_directory, core=True)
    check_module_name_conflicts(output_directory)
    if PURVEY_SOURCE.is_dir():
        copy_sources(PURVEY_SOURCE, output_directory / "purvey")
    else:
        install_packages(output_directory, "--requirement", find_core_requirements())
    # Unused on Lambda, and they import dependencies that the layer does not contain.
    for package in ("purvey_cli", "purvey/testing", "purvey/hosts/server", "purvey/persistence/sql"):
        shutil.rmtree(output_directory / package, ignore_errors=True)
    for module in ("store.py", "restore.py"):
        (output_directory / "purvey/persistence" / module).unlink(missing_ok=True)
    compile_bytecode(output_directory, "/opt/python", strict=False)
    optimizer = output_directory / "purvey" / "hosts" / "aws_lambda" / "layer_optimizer.py"
    run_command(find_python(), "-I", "-S", "-B", optimizer, output_directory)


def build_service_layer(output_directory: Path) -> None:
    install_locked(output_directory, core=False)
    check_module_name_conflicts(output_directory)
    compile_bytecode(output_directory, "/opt/python", strict=False)
    # Compiled separately from the dependencies, so that a syntax error in the service fails the build.
    with tempfile.TemporaryDirectory() as temporary_directory:
        copy_sources(SERVICE, Path(temporary_directory), "requirements.txt")
        compile_bytecode(Path(temporary_directory), "/opt/python", strict=True)
        shutil.copytree(temporary_directory, output_directory, dirs_exist_ok=True)
    output_directory.chmod(0o755)  # copytree copied the temporary directory's mode, 0o700.


def build_function(output_directory: Path) -> None:
    """Copy the handlers as a package, so that they do not shadow a supplier's chat.py or worker.py."""
    copy_sources(PROJECT / "functions", output_directory / "functions")
    # A git checkout on Windows drops the executable bit and converts line endings.
    for wrapper in output_directory.glob("functions/*-wrapper"):
        wrapper.write_bytes(wrapper.read_bytes().replace(b"\r\n", b"\n"))
        wrapper.chmod(0o755)
    compile_bytecode(output_directory, "/var/task", strict=True)


def main(target: str, output_directory: str = "") -> None:
    if target == "uv":
        find_uv()
    elif target == "lock":
        update_lock_file()
    elif target == "CoreLayer":
        build_core_layer(Path(output_directory, "python"))
    elif target == "ServiceLayer":
        build_service_layer(Path(output_directory, "python"))
    else:
        build_function(Path(output_directory))


if __name__ == "__main__":
    # pyenv sets these for this script, and they would prevent uv from finding Python 3.13.
    for name in ("PYENV_VERSION", "PYENV_DIR"):
        os.environ.pop(name, None)
    try:
        main(*sys.argv[1:])
    except BuildError as error:
        sys.exit(str(error))
