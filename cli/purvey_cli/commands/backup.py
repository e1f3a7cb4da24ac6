"""`purvey backup`: one portable file with a deployment's orders, sales, files and secrets."""

import time
from pathlib import Path
from secrets import token_hex
from typing import Annotated

import typer

from purvey_cli import output
from purvey_cli.commands.options import AsJson, StoreOptions, expand_deployment_options
from purvey_cli.errors import CliError

_RECOVERY_PANEL = "Point-in-time recovery of a stack"


@expand_deployment_options
def command(
    deployment: StoreOptions,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The file to write, such as shop.backup.")],
    table: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Read this recovered table as Table.", rich_help_panel=_RECOVERY_PANEL
        ),
    ] = None,
    entry_table: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Read this one as EntryTable.", rich_help_panel=_RECOVERY_PANEL),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Save orders, sales, files and secrets in one file. The deployment can keep running.

    The file is not encrypted, so keep it as you keep passwords. An earlier backup of that name is replaced.
    """
    from purvey.persistence.backup_file import Header, is_backup_file, write_backup
    from purvey_cli.deployment_data import find_store, open_data
    from purvey_cli.server_info import SERVER_INFO_KEY

    if (table or entry_table) and not (table and entry_table and deployment.stack):
        raise CliError("--table, --entry-table and --stack are used together.", "Give all three.")
    file = file.expanduser()
    try:
        if file.exists() and not (file.is_file() and (file.stat().st_size == 0 or is_backup_file(file))):
            raise CliError(f"{file} exists and is not a Purvey backup.", "Give the name of a new file.")
        store = find_store(deployment, must_exist=True)
        with open_data(store, table, entry_table) as source, output.show_spinner("Writing the backup"):
            header = Header(
                token_hex(8), int(time.time()), source.is_server_running(), store.read_secret_entries()
            )
            # The server's addresses do not apply to the deployment into which this is restored.
            counts = write_backup(file, source.table, source.bucket, header, excluded_keys=[SERVER_INFO_KEY])
    except OSError as error:
        raise CliError(
            f"Cannot write {file}: {error.strerror}.", "Check that its directory exists and has free space."
        ) from error
    if as_json:
        output.print_json({"file": file, **counts, "secrets": len(header.secrets)})
    else:
        summary = "{orders} orders, {files} files, {other_records} other records".format_map(counts)
        output.print_result(f"Saved {summary} and {len(header.secrets)} secrets in {file}.")
