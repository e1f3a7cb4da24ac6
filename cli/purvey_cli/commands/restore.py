"""`purvey restore`: loads a backup into a deployment that has no orders."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from purvey_cli import output
from purvey_cli.commands.options import AsJson, StoreOptions, expand_deployment_options
from purvey_cli.errors import CliError


@expand_deployment_options
def command(
    deployment: StoreOptions,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A file that `purvey backup` wrote.")],
    source_stopped: Annotated[
        bool,
        typer.Option(
            "--source-stopped",
            help="The source was stopped before the backup and has not run since, so no order needs holding.",
        ),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Load a backup into a new data directory, database or stack.

    Open orders that could repeat irreversible work come back held, for an operator to check.
    If the restore is interrupted, run the same command again.
    """
    from purvey.persistence.restore import restore_backup, verify_backup
    from purvey_cli.deployment_data import find_store, open_data
    from purvey_cli.secret_store import change_secrets
    from purvey_cli.stack import Stack
    from purvey_cli.storage import translate_storage_errors

    file = file.expanduser()
    try:
        with translate_storage_errors(), output.show_spinner("Checking the backup"):
            header = verify_backup(file, is_source_stopped=source_stopped)
        store = find_store(deployment, must_exist=False)
        if isinstance(store, Stack):
            store.require_entry_table()
        with open_data(store) as target, output.show_spinner("Restoring"):
            counts = restore_backup(
                file,
                header,
                target.table,
                target.bucket,
                partial(change_secrets, store),
                is_source_stopped=source_stopped,
            )
    except OSError as error:
        raise CliError(
            f"Cannot restore {file}: {error.strerror}.", "Check the file's path, and the free disk space."
        ) from error
    if as_json:
        output.print_json({**counts, "secrets": len(header.secrets)})
        return
    summary = "{orders} orders, {files} files, {other_records} other records".format_map(counts)
    output.print_result(f"Restored {summary} and {len(header.secrets)} secrets.")
    if counts["held_orders"]:
        output.print_result(
            f"{counts['held_orders']} orders are held. On the desk, complete those already done, "
            "and resume the others."
        )
