"""`purvey serve`: production on one or more servers of your own, without AWS."""

from pathlib import Path
from typing import Annotated

import typer

from purvey_cli.commands.options import (
    AppFile,
    DatabaseUrl,
    DataDirectory,
    ObjectStoreUrl,
    check_env_file,
    create_seconds_option,
)


def command(
    app: AppFile = None,
    data_directory: DataDirectory = None,
    database_url: DatabaseUrl = None,
    object_store_url: ObjectStoreUrl = None,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="The address to listen on. 0.0.0.0 is every address.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 chooses a free one.")] = 8787,
    workers: Annotated[
        int, typer.Option(min=1, max=1000, metavar="N", help="The most async orders whose code runs at once.")
    ] = 32,
    trusted_proxy: Annotated[
        list[str] | None,
        typer.Option(metavar="ADDRESS", help="Accept X-Forwarded-* headers from this address or network."),
    ] = None,
    drain_seconds: Annotated[
        float, create_seconds_option("How long running code may continue after SIGTERM.")
    ] = 30,
    env_file: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", callback=check_env_file, help="Secrets and settings, as NAME=value lines."
        ),
    ] = None,
) -> None:
    """Run your supplier in production on this machine, without AWS.

    Orders and files are kept in purvey-data/, unless you give --data-directory. Secrets come from the
    environment, or else from `purvey secrets`. Put an HTTPS proxy in front, and set PURVEY_PUBLIC_URL.
    """
    from purvey_cli.files import read_env
    from purvey_cli.project import DEFAULT_DATA_DIRECTORY, require_project
    from purvey_cli.server.launcher import run_server
    from purvey_cli.storage import StorageLocation

    project = require_project(app)
    variables = read_env(env_file) if env_file else {}
    database_url = database_url or variables.get("PURVEY_DATABASE_URL")
    object_store_url = object_store_url or variables.get("PURVEY_OBJECT_STORE_URL")
    data_directory = data_directory or project.directory / DEFAULT_DATA_DIRECTORY
    run_server(
        project,
        StorageLocation(data_directory.expanduser().resolve(), database_url, object_store_url),
        host=host,
        port=port,
        env_file=env_file,
        trusted_proxies=trusted_proxy or (),
        worker_count=workers,
        drain_seconds=drain_seconds,
    )
