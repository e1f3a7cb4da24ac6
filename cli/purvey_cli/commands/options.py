"""Options that several commands share."""

import inspect
import math
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from purvey_cli.deployment_options import DeploymentOptions
from purvey_cli.errors import CliError

_TARGET_PANEL = "Target (by default, the purvey dev running in this directory)"


def _require_finite(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter("Give a number of seconds.")
    return value


def create_seconds_option(help: str) -> Any:
    """Return a Typer option for a finite, non-negative duration in seconds."""
    return typer.Option(min=0, metavar="SECONDS", callback=_require_finite, help=help)


def check_env_file(path: Path | None) -> Path | None:
    if path and not path.is_file():
        raise CliError(f"There is no file at {path}.", "Check the path given to --env-file.")
    return path


AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document, for scripts.")]
_Url = Annotated[
    str | None,
    typer.Option(
        "--url",
        metavar="URL",
        help="The API's address. Secrets come from the environment.",
        rich_help_panel=_TARGET_PANEL,
    ),
]
_StackName = Annotated[
    str | None,
    typer.Option(
        "--stack",
        metavar="NAME",
        help="A deployed stack, found with your AWS credentials.",
        rich_help_panel=_TARGET_PANEL,
    ),
]
Region = Annotated[
    str | None,
    typer.Option("--region", metavar="REGION", help="The stack's AWS region.", rich_help_panel=_TARGET_PANEL),
]
_STORAGE_PANEL = "A server's data"
DataDirectory = Annotated[
    Path | None,
    typer.Option(
        "--data-directory",
        metavar="DIR",
        help="The directory in which `purvey serve` keeps its data.",
        rich_help_panel=_STORAGE_PANEL,
    ),
]
_create_database_url_option = partial(
    typer.Option,
    "--database-url",
    metavar="URL",
    help="PostgreSQL instead of SQLite: postgresql://USER:PASSWORD@HOST/DATABASE",
    rich_help_panel=_STORAGE_PANEL,
)
DatabaseUrl = Annotated[str | None, _create_database_url_option(envvar="PURVEY_DATABASE_URL")]
ObjectStoreUrl = Annotated[
    str | None,
    typer.Option(
        "--object-store-url",
        metavar="URL",
        envvar="PURVEY_OBJECT_STORE_URL",
        help="An S3-compatible bucket for files.",
        rich_help_panel=_STORAGE_PANEL,
    ),
]
AppFile = Annotated[
    Path | None,
    typer.Option(
        "--app", metavar="FILE", help="The file that defines `app`.", show_default="layers/service/service.py"
    ),
]
Source = Annotated[
    str | None,
    typer.Option(
        "--source",
        metavar="WHEEL|URL",
        help="Where `sam build` gets Purvey.",
        show_default="where it was installed from",
    ),
]

_DATABASE_OPTIONS = {
    "stack": _StackName,
    "region": Region,
    "data_directory": DataDirectory,
    "database_url": DatabaseUrl,
}
# PURVEY_DATABASE_URL is not read, so that it cannot redirect a trial order from `purvey dev` to production.
_API_OPTIONS = {
    "url": _Url,
    **_DATABASE_OPTIONS,
    "database_url": Annotated[str | None, _create_database_url_option()],
}
# The annotations of a `deployment` parameter. The metadata has the options that the command accepts.
ApiOptions = Annotated[DeploymentOptions, _API_OPTIONS]
DatabaseOptions = Annotated[DeploymentOptions, _DATABASE_OPTIONS]
ApiOrDatabaseOptions = Annotated[DeploymentOptions, _API_OPTIONS | _DATABASE_OPTIONS]
StoreOptions = Annotated[DeploymentOptions, _DATABASE_OPTIONS | {"object_store_url": ObjectStoreUrl}]


def expand_deployment_options(function: Callable[..., None]) -> Callable[..., None]:
    """Show Typer, which has no option groups, one option for each field of the parameter `deployment`."""
    parameters = dict(inspect.signature(function).parameters)
    options = get_args(parameters.pop("deployment").annotation)[1]

    @wraps(function)
    def run_command(context: typer.Context, **arguments: Any) -> None:
        values = {name: arguments.pop(name) for name in options}
        if values["stack"]:  # overrides PURVEY_DATABASE_URL and PURVEY_OBJECT_STORE_URL
            sources = {name: context.get_parameter_source(name) for name in options}
            values |= {
                name: None for name, source in sources.items() if source and source.name == "ENVIRONMENT"
            }
        function(deployment=DeploymentOptions(**values), **arguments)

    for name, annotation in {"context": typer.Context, **options}.items():
        parameters[name] = inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
        )
    set_signature(run_command, list(parameters.values()))
    return run_command


def set_signature(function: Callable[..., None], parameters: list[inspect.Parameter]) -> None:
    """Typer derives a command's options from its signature and annotations."""
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
