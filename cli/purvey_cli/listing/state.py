"""The private local file that holds the listing token, and a new secret until it is in the deployment."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
import msgspec
from msgspec import Struct

from purvey_cli.dev_registry import RUNTIME_DIRECTORY
from purvey_cli.errors import CliError
from purvey_cli.stack import Stack
from purvey_cli.storage import StorageLocation


class DeviceGrant(Struct):
    """RFC 8628, section 3.2."""

    device_code: str
    user_code: str
    verification_uri_complete: str
    expires_in: float = 600
    interval: float = 5


class Registration(Struct):
    supplier_id: str
    secret: str


class ListingState(Struct, omit_defaults=True):
    relay_url: str = ""  # the only address to which `token` is sent
    device: DeviceGrant | None = None
    device_expires_at: float = 0
    token: str = ""
    supplier_id: str = ""
    pending: Registration | None = None  # not yet stored in the deployment


class StateFile:
    """Each deployment has its own, so that one's secret is never stored in another."""

    def __init__(self, project_directory: Path, store: Stack | StorageLocation) -> None:
        if isinstance(store, Stack):
            directory, identity = project_directory / RUNTIME_DIRECTORY, store.secret_id
        elif store.database_url:
            directory, identity = project_directory / RUNTIME_DIRECTORY, store.database_url.rpartition("@")[2]
        else:
            directory, identity = store.data_directory, ""
        self.path = directory / f"relay-listing-{hashlib.sha256(identity.encode()).hexdigest()[:8]}.json"

    def read_state(self) -> ListingState:
        try:
            return msgspec.json.decode(self.path.read_bytes(), type=ListingState)
        except FileNotFoundError:
            return ListingState()
        except (OSError, msgspec.DecodeError) as error:
            raise CliError(
                f"Cannot read {self.path} ({type(error).__name__}).",
                "Check its owner. If it is damaged, move it away: the next run authorizes again.",
            ) from None

    def write_state(self, state: ListingState) -> None:
        """Atomic and durable. Raises OSError."""
        temporary_path = self.path.with_suffix(".tmp")
        with open(temporary_path, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(msgspec.json.encode(state))
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(self.path)

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        directory = self.path.parent
        try:
            directory.mkdir(mode=0o700, exist_ok=True)
            if directory.name == RUNTIME_DIRECTORY:
                (directory / ".gitignore").write_text("*\n")
            with filelock.FileLock(self.path.with_suffix(".lock"), blocking=False):
                yield
        except filelock.Timeout:
            raise CliError(
                "Another `purvey publish` is running for this deployment.", "Wait for it, or stop it."
            ) from None
        except OSError as error:
            raise CliError(
                f"Cannot write to {directory}: {error.strerror}.", "Correct that, and run this again."
            ) from error
