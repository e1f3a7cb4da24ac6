"""Finds where a deployment's secrets are stored, and looks up their entries."""

from dataclasses import replace

from purvey_cli.commands.secrets.values import get_secret_state
from purvey_cli.deployment_options import DeploymentOptions
from purvey_cli.errors import CliError
from purvey_cli.secret_store import SecretStore

type Entries = dict[str, str]


def find_secret_store(options: DeploymentOptions, *, may_create: bool = False) -> SecretStore:
    """With `may_create`, the database is created, so that secrets can be set before a server first starts."""
    from purvey_cli.stack import Stack
    from purvey_cli.storage import StorageLocation
    from purvey_cli.target import find_target

    if options.data_directory and options.url:
        raise CliError("--data-directory names a server, and --url another.", "Keep one of them.")
    if options.stack is not None:
        return Stack.from_options(options.stack, options.region)
    if options.names_server and not options.url:
        return StorageLocation.from_options(options, must_exist=not may_create)
    target = find_target(replace(options, database_url=None))  # --url overrides PURVEY_DATABASE_URL
    if store := target.stack or target.storage:
        return store
    raise CliError(
        "Secrets are changed where they are stored, not through the API's address.",
        "Add --stack NAME, --data-directory DIR or --database-url URL.",
    )


def require_entry(entries: Entries, name: str) -> str:
    if get_secret_state(name, entries.get(name, "")) == "not set":
        raise CliError(f"The deployment has no {name}.", "See what it has with: purvey secrets list")
    return entries[name]


def remove_entry(entries: Entries, name: str) -> Entries:
    require_entry(entries, name)
    return {key: value for key, value in entries.items() if key != name}
