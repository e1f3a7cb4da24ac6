"""The deployment that a command calls: this directory's `purvey dev`, an address, a server or a stack."""

import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

import httpx

from purvey.admin.operators import OPERATOR_KEY
from purvey.engine.secrets import split_rotated_values
from purvey.testing.fake_relay.addresses import is_loopback
from purvey_cli.deployment_options import DeploymentOptions
from purvey_cli.dev_registry import Catalog, DevServerInfo, find_dev_servers
from purvey_cli.errors import CliError, UnreachableError, get_homoglyph_hint
from purvey_cli.output import print_status, show_spinner
from purvey_cli.project import (
    SERVICE_PATH,
    find_project_root,
    format_path,
    get_missing_project_hint,
    quote_path,
)
from purvey_cli.stack import Stack

if TYPE_CHECKING:
    from purvey_cli.server_info import ServerInfo
    from purvey_cli.storage import StorageLocation


@dataclass(frozen=True)
class Target:
    url: str  # the API's base URL, without a trailing slash: append /relay, /slashx/NAME or /api/orders
    secrets: Mapping[str, str] = field(repr=False)
    stack: Stack | None = None  # None unless the data is on AWS or in the emulator
    dev: DevServerInfo | None = field(default=None, repr=False)
    server: "ServerInfo | None" = None  # these two are set for `purvey serve`
    server_storage: "StorageLocation | None" = None

    @classmethod
    def from_dev_server(cls, dev: DevServerInfo) -> "Target":
        stack = Stack(dev.stack_name, endpoint=dev.aws_endpoint) if dev.aws_endpoint else None
        return cls(dev.url, dev.secrets, stack, dev)

    @property
    def storage(self) -> "StorageLocation | None":
        """The database of `purvey dev` or `purvey serve`."""
        if not self.dev or self.stack:
            return self.server_storage
        from purvey_cli.storage import StorageLocation

        return StorageLocation(Path(self.dev.data_directory), must_exist=True)

    @property
    def command_options(self) -> str:
        """The options, after a space, that name this deployment in a suggested command."""
        if location := self.server_storage:  # a database's URL may hold a password
            if location.database_url:
                return " --database-url URL"
            return f" --data-directory {quote_path(format_path(location.data_directory))}"
        if self.dev or not self.stack:
            return ""
        return f" --stack {self.stack.name}" + (f" --region {self.stack.region}" if self.stack.region else "")

    def get_secret_values(self, name: str) -> list[str]:
        """The values of RELAY_SECRET, SLASHX_BOT_TOKEN or the like, newest first; empty if it is unset."""
        return split_rotated_values(self.secrets, name)

    def require_secret(self, name: str) -> str:
        """Return the newest value of the secret `name`, or raise `CliError` if it is unset or invalid."""
        if values := self.get_secret_values(name):
            if not (values[0].isascii() and values[0].isprintable()):
                raise CliError(
                    f"{name} contains a non-ASCII or control character.", "Copy it again, without quotes."
                )
            return values[0]
        if not (self.stack or (self.server and name not in self.server.environment_secret_names)):
            raise CliError(
                f"{name} is not set.", f"Set the environment variable {name} to its value at {self.url}."
            )
        if name == OPERATOR_KEY:
            raise CliError(
                f"{name} is not set.",
                "Set that environment variable to your operator key. To make one: "
                f"purvey secrets add-operator YOUR-NAME{self.command_options}",
            )
        raise CliError(
            f"The deployment has no {name}.", f"Set it with: purvey secrets set {name}{self.command_options}"
        )

    @property
    def has_operator_key(self) -> bool:
        return bool(self.get_secret_values(OPERATOR_KEY))

    def get_operator_headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.require_secret(OPERATOR_KEY)}"}

    def load_catalog(self) -> Catalog | None:
        """Return the actions and agents, or None if unknown. For a deployed stack, load the local app."""
        if self.dev:
            return self.dev.catalog
        root = find_project_root(Path.cwd())
        if root is None or not (root / SERVICE_PATH).is_file():
            return None
        from purvey_cli.app_loader import build_catalog, load_app

        try:
            return build_catalog(load_app(root / SERVICE_PATH))
        except CliError:  # an error in the local code does not imply one in the deployed code
            return None

    def get_agent_url(self, agent: str) -> str:
        """The streaming route, unless the stack has none."""
        pattern = self.stack.outputs.get("SlashxEndpoint", "") if self.stack and not self.dev else ""
        return f"{self.url}/slashx/{quote(agent, safe='')}" + ("/json" if pattern.endswith("/json") else "")

    def list_addresses(self, agents: Iterable[str]) -> list[tuple[str, str]]:
        """Return (label, URL) for Relay, each of `agents` on SlashX, and the admin pages."""
        slashx = [("SlashX", self.get_agent_url(agent)) for agent in agents]
        return [("Relay", f"{self.url}/relay"), *slashx, ("Desk", f"{self.url}/desk")]

    @contextmanager
    def open_http_client(self, timeout_seconds: float = 65) -> Iterator[httpx.Client]:
        """A client for paths under `url`. A transport error raises `UnreachableError`."""
        is_remote = not is_loopback(self.url)  # a proxy cannot reach our loopback
        try:
            with httpx.Client(base_url=self.url, timeout=timeout_seconds, trust_env=is_remote) as client:
                yield client
        except httpx.TransportError as error:
            raise UnreachableError(
                f"No response from {self.url}: {str(error) or type(error).__name__}.",
                "Check the address, and that the stack, the server or `purvey dev` is running. "
                "A server's log says why it stopped: journalctl -u purvey",
            ) from error


def find_target(options: DeploymentOptions) -> Target:
    """With a stack or a server's database, `options.url` is that deployment's custom domain."""
    if options.names_server:
        return _find_server_target(options)
    if options.region and options.stack is None:
        raise CliError("--region goes with --stack.", "Add --stack NAME, or leave --region out.")
    address = None if options.url is None else parse_base_url(options.url)
    if options.stack is not None:
        deployed = Stack.from_options(options.stack, options.region)
        if address is None and is_loopback(os.environ.get("AWS_ENDPOINT_URL", "")):
            raise CliError(
                "AWS_ENDPOINT_URL names an emulator, whose stacks print an address on the real AWS.",
                "Add --url with the API's address in the emulator.",
            )
        address = address or deployed.api_url
        # The stack keeps only hashes of operator keys.
        secrets = deployed.read_secret_entries() | {OPERATOR_KEY: os.environ.get(OPERATOR_KEY, "")}
        return Target(address, secrets, deployed)
    if address:
        return find_dev_target(address) or Target(address, dict(os.environ))
    dev_servers = find_dev_servers(Path.cwd())
    if not dev_servers:
        start = "Start one in another terminal, and wait until it says Ready."
        raise UnreachableError(
            "No `purvey dev` is running in this directory.",
            f"{start if find_project_root(Path.cwd()) else get_missing_project_hint()}\n"
            "For a deployed stack, add --stack NAME or --url URL. "
            "For your own server, add --data-directory purvey-data.",
        )
    if len(dev_servers) > 1:
        choices = " or ".join(f"--url {dev.url}" for dev in dev_servers)
        raise CliError(
            f"{len(dev_servers)} copies of `purvey dev` are running in this directory.", f"Add {choices}."
        )
    return find_target(DeploymentOptions(url=dev_servers[0].url))


def _find_server_target(options: DeploymentOptions) -> Target:
    from purvey.engine.stored_secrets import read_stored_secrets
    from purvey_cli.server_info import read_server_info
    from purvey_cli.storage import StorageLocation

    location = StorageLocation.from_options(options, must_exist=True)
    start_hint = "Start `purvey serve` with this database first, and run this command on that machine."
    try:
        with location.open_table() as table:
            server, secrets = read_server_info(table), read_stored_secrets(table)
    except CliError as error:
        error.next_step = error.next_step or start_hint
        raise
    if server is None:
        raise CliError("No server has used this database yet.", start_hint)
    # The database keeps only hashes of operator keys.
    secrets |= {name: os.environ.get(name, "") for name in (*server.environment_secret_names, OPERATOR_KEY)}
    is_secure = server.public_url.startswith("https://") or is_loopback(server.public_url)
    own_url = server.public_url if is_secure else server.local_url
    url = own_url if options.url is None else parse_base_url(options.url)
    return Target(url, secrets, server=server, server_storage=location)


def find_dev_target(address: str) -> Target | None:
    """Return this directory's `purvey dev` at `address`, after waiting for any reload in progress."""

    def find_server() -> DevServerInfo | None:
        expected_url = address.replace("//localhost:", "//127.0.0.1:")
        return next((dev for dev in find_dev_servers(Path.cwd()) if dev.url == expected_url), None)

    if (dev := find_server()) and dev.code_status == "loading":
        with show_spinner("Waiting for `purvey dev` to reload"):
            while (dev := find_server()) and dev.code_status == "loading":  # bounded by the load timeout
                time.sleep(0.05)
    if dev and dev.code_status == "stale":
        print_status("The last reload failed, so `purvey dev` still runs older code. See its log.", "yellow")
    return Target.from_dev_server(dev) if dev else None


def parse_base_url(url: str) -> str:
    """Validate `url` and strip a trailing route, because users paste a market's or the admin URL."""
    next_step = "Write it in full, such as https://abc123.execute-api.ap-east-1.amazonaws.com/live"
    try:
        parsed = httpx.URL(url.strip())
    except httpx.InvalidURL as error:
        raise CliError(
            f"{url!r} is not an address: {error}.", get_homoglyph_hint(url) or next_step
        ) from error
    if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
        raise CliError(
            f"{url!r} is not an address.", get_homoglyph_hint(url) or f"{next_step}, or give --stack NAME."
        )
    if parsed.scheme == "http" and not is_loopback(str(parsed)):
        raise CliError(f"{url} would carry your secrets unencrypted.", "Use https://.")
    path = re.sub(r"/(relay|desk|slashx/[^/]+(/json)?)$", "", parsed.path.rstrip("/"))
    return str(parsed.copy_with(path=path, query=None, fragment=None))
