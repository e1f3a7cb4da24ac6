"""The database and files of a server, as named by --data-directory, --database-url and --object-store-url."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from purvey.engine.ports import Table, Unavailable, Unconfirmed
from purvey.engine.stored_secrets import SecretsChange, change_stored_secrets, read_stored_secrets
from purvey.persistence.store import Store, open_store, open_table
from purvey.supplier.errors import PurveyError
from purvey_cli.deployment_options import DeploymentOptions
from purvey_cli.errors import CliError, UnreachableError


@dataclass(frozen=True)
class StorageLocation:
    data_directory: Path  # with `database_url`, it holds only a running server's lock files
    database_url: str | None = field(default=None, repr=False)
    object_store_url: str | None = field(default=None, repr=False)
    must_exist: bool = False

    @classmethod
    def from_options(cls, options: DeploymentOptions, *, must_exist: bool) -> "StorageLocation":
        directory = (options.data_directory or Path()).expanduser()
        return cls(directory, options.database_url, options.object_store_url, must_exist)

    def open_store(self) -> Store:
        return open_store(
            self.data_directory, self.database_url, self.object_store_url, must_exist=self.must_exist
        )

    @contextmanager
    def open_table(self) -> Iterator[Table]:
        with (
            translate_storage_errors(),
            open_table(self.data_directory, self.database_url, must_exist=self.must_exist) as table,
        ):
            yield table

    def read_secret_entries(self) -> dict[str, str]:
        with self.open_table() as table:
            return read_stored_secrets(table)

    def change_secret_entries(self, change: SecretsChange) -> None:
        with self.open_table() as table:
            change_stored_secrets(table, change)


@contextmanager
def translate_storage_errors() -> Iterator[None]:
    try:
        yield
    except PurveyError as error:  # its message includes the next step
        raise CliError(str(error)) from error
    except (Unavailable, Unconfirmed) as error:
        raise UnreachableError(str(error), "Correct that, and run the command again.") from error
