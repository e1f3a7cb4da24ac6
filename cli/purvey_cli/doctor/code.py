"""Checks of the supplier's code, as it is in this project."""

from collections.abc import Iterator
from pathlib import Path

from purvey.markets.relay import manifest as relay_manifest
from purvey.supplier.app import Supplier
from purvey_cli.app_loader import build_app_manifest, load_app
from purvey_cli.dependencies import check_undeployed_imports
from purvey_cli.doctor import Finding
from purvey_cli.errors import CliError
from purvey_cli.project import find_project, get_missing_project_hint
from purvey_cli.scaffold.project_upgrade import detect_drift


def load_and_check_app(app_file: Path | None) -> tuple[Supplier | None, list[Finding]]:
    project = find_project(app_file)
    if project.is_example:
        return None, [Finding("skip", "There is no project here.", get_missing_project_hint())]
    try:
        app = load_app(project.app_file)
    except CliError as error:
        return None, [Finding("fail", error.message, error.next_step)]
    errors = filter(None, [detect_drift(project.directory), check_undeployed_imports(project.app_file)])
    warnings = [Finding("warn", error.message, error.next_step) for error in errors]
    summary = f"It loads. Actions: {len(app.actions)}. Agents: {len(app.agents)}."
    return app, warnings or [Finding("pass", summary)]


def check_manifest(app: Supplier) -> Iterator[Finding]:
    if not app.actions:
        yield Finding("skip", "The app sells nothing on Relay.")
        return
    try:
        manifest_findings = relay_manifest.check_manifest(build_app_manifest(app))
    except CliError as error:
        yield Finding("fail", "The manifest cannot be built.", error.message)
        return
    for finding in manifest_findings:
        yield Finding(
            "fail" if finding.level == "error" else "warn",
            f"{finding.rule} at {finding.path}",
            finding.message,
        )
    if "://example.com/" in (app.binding_url or ""):
        yield Finding(
            "warn",
            "binding_url is still the example's.",
            "Point it at your own page for binding codes, or remove it if no action needs an account.",
        )
    elif not manifest_findings:
        yield Finding("pass", "It meets Relay's rules.")


def check_dry_run_handlers(app: Supplier) -> Iterator[Finding]:
    if unsupported_actions := [
        name for name, action in app.actions.items() if action.get_handlers(is_test=True) is None
    ]:
        yield Finding(
            "fail",
            f"Relay's test orders will fail for {', '.join(unsupported_actions)}.",
            'Add rehearsal=a_dry_run_function to each, or rehearsal="same" if it has no side effects.',
        )
    else:
        yield Finding("pass", "Every action can take a test order.")
