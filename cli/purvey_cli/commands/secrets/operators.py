"""`purvey secrets add-operator` and `revoke-operator`."""

from typing import Annotated

import typer

from purvey_cli.commands.options import ApiOrDatabaseOptions, AsJson, expand_deployment_options
from purvey_cli.commands.secrets.store import Entries, find_secret_store, remove_entry
from purvey_cli.commands.secrets.values import print_secret_result
from purvey_cli.errors import CliError
from purvey_cli.secret_store import change_secrets

command = typer.Typer()

OperatorName = Annotated[str, typer.Argument(help="A person or system. The timeline shows this name.")]


@command.command()
@expand_deployment_options
def add_operator(deployment: ApiOrDatabaseOptions, name: OperatorName, as_json: AsJson = False) -> None:
    """Make a key for the desk and the order API. It is shown once; only its hash is stored."""
    from purvey.admin.operators import build_operator_entry, generate_operator_key
    from purvey.supplier.errors import UsageError

    key = generate_operator_key()
    try:
        entry, key_hash = build_operator_entry(name, key)
    except UsageError as error:
        raise CliError(str(error)) from error

    def add_entry(entries: Entries) -> Entries:
        if entry in entries:
            raise CliError(f"{name} already has a key.", "To replace it, run revoke-operator first.")
        return entries | {entry: key_hash}

    change_secrets(find_secret_store(deployment, may_create=True), add_entry)
    print_secret_result(
        as_json, name, f"This is the key of {name}. It works within 10 seconds and is not shown again.", key
    )


@command.command()
@expand_deployment_options
def revoke_operator(deployment: ApiOrDatabaseOptions, name: OperatorName, as_json: AsJson = False) -> None:
    """Revoke one operator's key, which also ends their desk sessions."""
    from purvey.admin.operators import OPERATOR_PREFIX

    change_secrets(
        find_secret_store(deployment),
        lambda entries: remove_entry(entries, OPERATOR_PREFIX + name),
    )
    print_secret_result(as_json, name, f"The key and sessions of {name} stop working within 10 seconds.")
