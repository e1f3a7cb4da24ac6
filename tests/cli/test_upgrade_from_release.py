"""A project created by an earlier release upgrades to this checkout. Needs the full git history."""

import sys

from purvey_cli.dev.child_process import PURVEY_COMMAND
from purvey_cli.scaffold.project_files import read_managed_files
from purvey_cli.scaffold.project_upgrade import detect_drift
from tests.programs import PYTEST_COMMAND, run_command
from tests.release import extract_release

SOURCE_OPTION = "--source=git+https://git.invalid/purvey.git"


def test_project_created_by_release_upgrades_and_passes_its_tests(tmp_path):
    release, project = tmp_path / "release", tmp_path / "project"
    extract_release(release)
    # PYTHONPATH precedes the installed package, and `purvey.local` exists only in the release.
    command = (sys.executable, "-m", "purvey.local.cli", "new", project, SOURCE_OPTION)
    run_command(*command, cwd=tmp_path, variables={"PYTHONPATH": str(release / "layers/core")})
    assert detect_drift(project) is not None

    run_command(*PURVEY_COMMAND, "upgrade", SOURCE_OPTION, cwd=project)

    assert detect_drift(project) is None
    managed_files = read_managed_files()
    assert {path: (project / path).read_bytes() for path in managed_files} == managed_files
    assert "6 passed" in run_command(*PYTEST_COMMAND, cwd=project)
