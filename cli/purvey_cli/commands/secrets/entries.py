"""`purvey secrets list`, `set`, `rotate` and `remove`."""

import sys
from pathlib import Path
from time import sleep, time
from typing import Annotated

import typer

from purvey.engine.secrets import (
    REFETCH_SECONDS,
    RELAY_SECRET,
    RELAY_SECRET_CHANGING_UNTIL,
    RELAY_SUPPLIER_ID,
    SESSION_KEY,
    split_rotated_values,
)
from purvey_cli.commands.options import ApiOrDatabaseOptions, AsJson, expand_deployment_options
from purvey_cli.commands.secrets.store import find_secret_store, remove_entry, require_entry
from purvey_cli.commands.secrets.values import (
    BUILT_IN_SECRETS,
    check_name,
    get_secret_state,
    print_secret_result,
    read_or_generate_value,
    supports_rotation,
)
from purvey_cli.errors import CliError
from purvey_cli.output import print_json, print_result, print_status, print_table, show_spinner
from purvey_cli.secret_store import change_secrets

command = typer.Typer()

_ROTATION_WINDOW_SECONDS = 600

Name = Annotated[str, typer.Argument(help="Such as RELAY_SECRET, or the name that your code gives as key=.")]
Generate = Annotated[bool, typer.Option("--generate", help="Generate the value, and print it.")]
ValueFile = Annotated[
    Path | None, typer.Option("--file", metavar="FILE", help="Read the value from a file, not the keyboard.")
]


@command.command("list")
@expand_deployment_options
def list_secrets(deployment: ApiOrDatabaseOptions, as_json: AsJson = False) -> None:
    """Show which secrets and operators exist. Values are never shown."""
    from purvey.admin.operators import OPERATOR_PREFIX, list_operator_names

    entries = find_secret_store(deployment).read_secret_entries()
    other_names = entries.keys() - {*BUILT_IN_SECRETS, RELAY_SECRET_CHANGING_UNTIL, RELAY_SUPPLIER_ID}
    names = [*BUILT_IN_SECRETS, *sorted(name for name in other_names if not name.startswith(OPERATOR_PREFIX))]
    states = {name: get_secret_state(name, entries.get(name, "")) for name in names}
    if as_json:
        print_json({"secrets": states, "operators": list_operator_names(entries)})
        return
    print_table(["Secret", "State"], states.items())
    print_result(
        "\nOperators: " + (", ".join(list_operator_names(entries)) or "none. Add one with add-operator.")
    )


@command.command("set")
@expand_deployment_options
def set_secret(
    deployment: ApiOrDatabaseOptions,
    name: Name,
    generate: Generate = False,
    file: ValueFile = None,
    as_json: AsJson = False,
) -> None:
    """Set a secret, replacing any value it has. The value is asked for, or read from a pipe."""
    check_name(name)
    store = find_secret_store(deployment, may_create=True)
    value = read_or_generate_value(name, generate, file)
    change_secrets(store, lambda entries: _drop_secret_owner(entries, name) | {name: value})
    print_secret_result(
        as_json, name, f"{name} is set. It is in use within 5 minutes.", value if generate else None
    )


@command.command("rotate")
@expand_deployment_options
def rotate_secret(
    deployment: ApiOrDatabaseOptions,
    name: Name,
    generate: Generate = False,
    file: ValueFile = None,
    finish: Annotated[bool, typer.Option("--finish", help="Stop accepting the older values.")] = False,
    as_json: AsJson = False,
) -> None:
    """Add a new value to a market's or webhook's secret. The old one works until you run --finish."""

    if finish and (generate or file):
        raise CliError("--finish takes no new value.", "Rotate first, and run --finish later.")
    store = find_secret_store(deployment)
    current = require_entry(store.read_secret_entries(), name)
    if not supports_rotation(name, current):
        raise CliError(f"{name} holds one value at a time.", f"Replace it with: purvey secrets set {name}")
    if finish:
        change_secrets(store, lambda entries: entries | {name: split_rotated_values(entries, name)[0]})
        print_secret_result(
            as_json, name, f"{name} now holds only its newest value. The older ones stop within 5 minutes."
        )
        return
    if name == RELAY_SECRET and not (generate or file) and sys.stdin.isatty():
        # Relay uses a new secret before it is stored here. Until then, its requests get a retryable error.
        change_secrets(
            store,
            lambda entries: (
                entries | {RELAY_SECRET_CHANGING_UNTIL: str(int(time()) + _ROTATION_WINDOW_SECONDS)}
            ),
        )
        _wait_for_refetch()
        print_status("Now rotate the secret in Relay's console, and paste it here within a minute.", None)
    value = read_or_generate_value(name, generate, file)
    if not supports_rotation(name, value):
        raise CliError("A webhook's secret starts with whsec_.", "Add --generate to have one made.")
    change_secrets(
        store,
        lambda entries: (
            entries | {name: ",".join(dict.fromkeys([value, *split_rotated_values(entries, name)]))}
        ),
    )
    _wait_for_refetch()
    if name == RELAY_SECRET:
        change_secrets(
            store,
            lambda entries: {k: v for k, v in entries.items() if k != RELAY_SECRET_CHANGING_UNTIL},
        )
    print_secret_result(
        as_json,
        name,
        f"Both values of {name} work. Once the other side uses the new one, run this again with --finish.",
        value if generate else None,
    )


@command.command("remove")
@expand_deployment_options
def remove_secret(deployment: ApiOrDatabaseOptions, name: Name, as_json: AsJson = False) -> None:
    """Remove a secret."""
    check_name(name)
    if name == SESSION_KEY:
        raise CliError("The desk needs SESSION_KEY.", "To sign everyone out, set it with --generate.")
    change_secrets(
        find_secret_store(deployment),
        lambda entries: remove_entry(_drop_secret_owner(entries, name), name),
    )
    print_secret_result(as_json, name, f"{name} is removed.")


def _drop_secret_owner(entries: dict[str, str], name: str) -> dict[str, str]:
    """A RELAY_SECRET that is set by hand may not be that of the supplier that `purvey publish` recorded."""

    return {key: value for key, value in entries.items() if (name, key) != (RELAY_SECRET, RELAY_SUPPLIER_ID)}


def _wait_for_refetch() -> None:
    """A process that has just fetched the secret rejects the new value for up to REFETCH_SECONDS."""

    with show_spinner("Waiting until the change is in use"):
        sleep(REFETCH_SECONDS + 1)
