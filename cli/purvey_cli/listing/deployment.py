"""The stack or server that is being listed."""

import os
from contextlib import closing
from dataclasses import dataclass
from time import monotonic, sleep

from purvey.engine.secrets import REFETCH_SECONDS, RELAY_SECRET, RELAY_SUPPLIER_ID, split_rotated_values
from purvey.markets.relay.binding import issue_code
from purvey.testing.fake_relay import envelopes
from purvey.testing.fake_relay.endpoint import Endpoint
from purvey_cli.deployment_data import build_storage_services
from purvey_cli.errors import CommandFailedError, UnreachableError
from purvey_cli.listing.state import Registration
from purvey_cli.output import print_status, show_spinner
from purvey_cli.secret_store import change_secrets
from purvey_cli.server_info import ServerInfo
from purvey_cli.stack import Stack
from purvey_cli.storage import StorageLocation, translate_storage_errors
from purvey_cli.target import Target

SECRET_TIMEOUT_SECONDS = 60


@dataclass
class Deployment:
    store: Stack | StorageLocation
    server: ServerInfo | None  # None for a stack
    public_url: str
    reachable_url: str  # the address that this machine calls
    command_options: str  # name the deployment in suggested commands

    @property
    def has_environment_secret(self) -> bool:
        return self.server is not None and RELAY_SECRET in self.server.environment_secret_names

    def read_secret_owner(self) -> str | None:
        """Return the supplier id: None if there is no secret, and "" if it was set by hand."""
        entries = self.store.read_secret_entries()
        if self.has_environment_secret:
            return ""
        return entries.get(RELAY_SUPPLIER_ID, "") if split_rotated_values(entries, RELAY_SECRET) else None

    def require_reachable(self) -> None:
        """Relay returns a secret once and keeps the registered address, so this precedes the registration."""
        try:
            self._probe_url(self.reachable_url)
        except UnreachableError as error:
            if self.server is None or self.server.local_url == self.reachable_url:
                raise
            # Many hosts cannot connect to their own public IP address.
            self._probe_url(self.server.local_url)
            self.reachable_url = self.server.local_url
            print_status(
                f"{error.message} Open {self.public_url}/healthz on your phone. If that fails too, check the "
                "domain's DNS record, that ports 80 and 443 are open, and in mainland China its ICP filing.",
                "yellow",
            )

    def _probe_url(self, url: str) -> None:
        with Target(url, {}).open_http_client(30) as http:
            response = http.get("/healthz") if self.server else http.post("/relay", json={})
        if response.status_code != (200 if self.server else 401):
            raise CommandFailedError(
                f"{response.url} answered HTTP {response.status_code}, unlike a healthy Purvey.",
                f"Check the address, and run: purvey doctor{self.command_options}",
            )

    def install_secret(self, registration: Registration) -> None:
        def add_secret(entries: dict[str, str]) -> dict[str, str]:
            if registration.secret in (current := split_rotated_values(entries, RELAY_SECRET)):
                return entries | {RELAY_SUPPLIER_ID: registration.supplier_id}
            if current:
                raise CommandFailedError(
                    f"Another {RELAY_SECRET} was set during the registration, and was not replaced.",
                    f"To replace it, run `purvey secrets remove {RELAY_SECRET}{self.command_options}`, "
                    "then this command again.",
                )
            return entries | {RELAY_SECRET: registration.secret, RELAY_SUPPLIER_ID: registration.supplier_id}

        change_secrets(self.store, add_secret)

    def wait_until_secret_is_used(self, *, is_new: bool) -> None:
        entries = os.environ if self.has_environment_secret else self.store.read_secret_entries()
        if not (secrets := split_rotated_values(entries, RELAY_SECRET)):
            return  # it is only in the server's environment, so Relay's check is its only test
        with (
            show_spinner("Waiting until the secret is in use"),
            closing(Endpoint(f"{self.reachable_url}/relay", secrets[0], timeout_seconds=30)) as endpoint,
        ):
            if is_new and (isinstance(self.store, Stack) or self.store.database_url):
                sleep(REFETCH_SECONDS)  # a ping reaches one process, and each has its own cache
            deadline = monotonic() + SECRET_TIMEOUT_SECONDS
            while (response := endpoint.send_envelope(envelopes.build_ping())).status != "ok":
                if monotonic() > deadline:
                    raise CommandFailedError(
                        f"{self.reachable_url}/relay does not accept the stored {RELAY_SECRET}: {response}",
                        "Check that this address leads to this deployment, and this machine's clock.",
                    )
                sleep(1)

    def issue_binding_code(self, account: str) -> str:
        """Write the code to the table, because a new deployment has no operator key for the order API."""
        with translate_storage_errors(), self.store.open_table() as table:
            return issue_code(build_storage_services(table), account)
