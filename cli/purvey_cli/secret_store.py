"""Changes the secrets of a stack or a server, within one size limit for both."""

import json
from typing import Protocol

from purvey.engine.stored_secrets import SecretsChange
from purvey_cli.errors import CliError

MAX_SECRET_BYTES = 65_536  # Secrets Manager's limit


class SecretStore(Protocol):
    """A `Stack` or a `StorageLocation`."""

    def read_secret_entries(self) -> dict[str, str]: ...
    def change_secret_entries(self, change: SecretsChange) -> None: ...


def change_secrets(store: SecretStore, change: SecretsChange) -> None:
    def change_within_limit(entries: dict[str, str]) -> dict[str, str]:
        changed = change(entries)
        if len(json.dumps(changed, ensure_ascii=False).encode()) > MAX_SECRET_BYTES:
            raise CliError("The secrets' total size exceeds 64 KB.", "Check the value, or remove others.")
        return changed

    store.change_secret_entries(change_within_limit)
