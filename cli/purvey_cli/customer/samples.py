"""A project's sample inputs, one for each action, in events/inputs.json."""

from collections.abc import Collection
from datetime import date
from pathlib import Path

from purvey.testing.fake_relay.json_types import Json
from purvey_cli.checker.discovery import SAMPLES_PATH, read_samples
from purvey_cli.checker.samples import UnresolvedPlaceholderError, resolve_placeholders
from purvey_cli.errors import CliError
from purvey_cli.files import write_json
from purvey_cli.project import find_project_root, format_path
from purvey_cli.template import get_project_files_directory


def get_samples_path(app_file: Path | None) -> Path:
    root = (
        (app_file and find_project_root(app_file.resolve().parent))
        or find_project_root(Path.cwd())
        or Path.cwd()
    )
    return Path(format_path(root / SAMPLES_PATH))


def read_project_samples(file: Path, actions: Collection[str]) -> dict[str, Json]:
    """Omits unmodified samples of the example's actions that are no longer in `actions`."""
    saved = read_samples(file) if file.is_file() else {}
    examples = read_samples(get_project_files_directory() / SAMPLES_PATH)
    return {name: sample for name, sample in saved.items() if name in actions or sample != examples.get(name)}


def read_sample_input(file: Path, action: str) -> Json | None:
    try:
        sample: Json | None = resolve_placeholders(
            read_project_samples(file, [action]).get(action), {}, date.today()
        )
    except UnresolvedPlaceholderError as error:
        raise CliError(
            f"The sample input of {action} depends on another order.", "Give the input as NAME=VALUE."
        ) from error
    return sample


def save_sample(file: Path, action: str, input: Json, actions: Collection[str]) -> None:
    write_json(file, read_project_samples(file, actions) | {action: input})
