"""Locates a project and its files."""

import re
import tomllib
from dataclasses import dataclass
from pathlib import Path

import yaml

from purvey_cli import template
from purvey_cli.errors import CliError
from purvey_cli.files import read_text
from purvey_cli.template import Template

SERVICE_PATH = Path("layers/service/service.py")
DEFAULT_DATA_DIRECTORY = "purvey-data"
_REQUEST_HANDLER_PATH = "functions/intake.py"


def find_project_root(start: Path) -> Path | None:
    """The nearest Purvey project at or above `start`."""
    for directory in (start, *start.parents):
        if (directory / "template.yaml").is_file() and (directory / _REQUEST_HANDLER_PATH).is_file():
            return directory
    return None


def get_missing_project_hint() -> str:
    """Return the hint for a command run outside a project. The usual cause is a missing `cd`."""
    if subprojects := sorted(path.parts[0] for path in Path().glob(f"*/{_REQUEST_HANDLER_PATH}")):
        return f"Go to your project's directory first: {' or '.join(map(format_cd_command, subprojects))}"
    return "Go to your project's directory first, or create one: purvey new my-shop"


def format_cd_command(directory: Path | str) -> str:
    return f"cd {quote_path(directory)}"


def quote_path(path: Path | str) -> str:
    """Quote `path` if necessary, with double quotes, which every shell supports."""
    return str(path) if re.fullmatch(r"[\w./:-]+", str(path)) else f'"{path}"'


def read_saved_region(stack_name: str) -> str | None:
    """Return the region in samconfig.toml, if that file's stack is `stack_name`."""
    saved = read_saved_parameters()
    return saved.get("region") if saved.get("stack_name") == stack_name else None


def read_saved_parameters() -> dict[str, str]:
    """Return the parameters of `sam deploy` in the project's samconfig.toml."""
    root = find_project_root(Path.cwd())
    if root is None or not (config := root / "samconfig.toml").is_file():
        return {}
    try:
        sections = tomllib.loads(read_text(config)).get("default", {})
        return {
            name: str(value)
            for section in ("global", "deploy")
            for name, value in sections.get(section, {}).get("parameters", {}).items()
        }
    except (tomllib.TOMLDecodeError, AttributeError) as error:
        raise CliError(
            f"{format_path(config)} cannot be read: {error}.", "Correct it, or add --region."
        ) from error


@dataclass(frozen=True)
class Project:
    directory: Path  # holds .env and .purvey/: the project root or, outside one, the working directory
    template: Path
    app_file: Path
    is_example: bool  # there was no project and no --app, so this is the example that ships with Purvey

    def read_template(self) -> Template:
        """Load the template and validate the sections that a local run uses."""
        try:
            full_template = template.load_template(self.template)
            template.read_function_timeouts(full_template)
            template.extract_data_stack(full_template)
            template.resolve_resource_variables(full_template, {})
        except yaml.YAMLError as error:
            raise CliError(
                f"{format_path(self.template)} is not valid YAML: {error}",
                "Correct it, indent with spaces, and save it as UTF-8.",
            ) from error
        except (KeyError, TypeError, AttributeError) as error:
            raise CliError(
                f"{format_path(self.template)} lacks a section that Purvey needs ({error}).",
                "Undo your last change to it. Check the indentation.",
            ) from error
        return full_template

    def read_settings(self) -> dict[str, str]:
        """The environment variables to which template.yaml gives a literal value."""
        declared = self.read_template()["Globals"]["Function"]["Environment"]["Variables"]
        return {
            name: str(value).lower() if isinstance(value, bool) else str(value)
            for name, value in declared.items()
            if isinstance(value, str | int | float)
        }


def find_project(app_file: Path | None = None) -> Project:
    """`app_file` is the value of --app."""
    root = find_project_root(Path.cwd())
    sources = (
        root
        or (app_file and find_project_root(app_file.resolve().parent))
        or template.get_project_files_directory()
    )
    app_path = (app_file or sources / SERVICE_PATH).resolve()
    if not app_path.is_file() or app_path.suffix != ".py":
        raise CliError(
            f"There is no Python file at {format_path(app_path)}.",
            "Give --app the .py file that has `app = Supplier(...)`.",
        )
    return Project(root or Path.cwd(), sources / "template.yaml", app_path, not (root or app_file))


def require_project(app_file: Path | None) -> Project:
    """Like `find_project`, but raises instead of falling back to the example."""
    if (project := find_project(app_file)).is_example:
        raise CliError("This directory is not a Purvey project.", get_missing_project_hint())
    return project


def format_path(path: Path) -> str:
    """Return `path` relative to the working directory if it is inside it, else unchanged."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
