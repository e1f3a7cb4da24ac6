"""Runs `purvey serve` in this process."""

import ipaddress
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from purvey.engine.log import logger
from purvey.engine.secrets import MARKET_SECRETS
from purvey.hosts.json_logging import configure_json_logging
from purvey.hosts.server.data_directory import lock_data_directory
from purvey.hosts.server.peers import exchange_hints
from purvey.hosts.server.supervisor import Supervisor, set_stop_handler
from purvey_cli.errors import CliError
from purvey_cli.project import Project
from purvey_cli.server.config import build_server_config
from purvey_cli.server.listener import bind_listener
from purvey_cli.server.schema_monitor import monitor_schema
from purvey_cli.server.secret_sources import add_session_key, merge_secrets
from purvey_cli.server.settings import read_server_settings
from purvey_cli.server_info import ServerInfo, write_server_info
from purvey_cli.storage import StorageLocation, translate_storage_errors

OPERATOR_NAME = "admin"


def run_server(
    project: Project,
    location: StorageLocation,
    *,
    host: str,
    port: int,
    env_file: Path | None,
    trusted_proxies: Sequence[str],
    worker_count: int,
    drain_seconds: float,
) -> None:
    """Returns after SIGTERM or Ctrl-C, when every child has ended."""
    settings = read_server_settings(env_file, OPERATOR_NAME)
    config = build_server_config(
        project,
        settings.variables,
        is_development=False,
        data_directory=location.data_directory,
        open_storage=location.open_store,
        read_secrets=partial(merge_secrets, settings.secret_entries),
        configure_logging=configure_json_logging,
        trusted_proxies=[_parse_proxy(proxy) for proxy in trusted_proxies],
        worker_count=worker_count,
        drain_seconds=drain_seconds,
        is_only_server=not location.database_url,
    )
    with (
        translate_storage_errors(),
        lock_data_directory(location.data_directory),
        bind_listener(host, port) as listener,
    ):
        location.change_secret_entries(add_session_key)
        entries = location.read_secret_entries() | settings.secret_entries
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        local_url = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
        configure_json_logging()
        supervisor = Supervisor(config, listener, partial(_log_ready, url, location.data_directory, entries))
        set_stop_handler(supervisor.request_stop)
        with (
            location.open_store() as store,
            monitor_schema(store, supervisor.request_stop),
            exchange_hints(store.hints, supervisor),
        ):
            write_server_info(
                store.table, ServerInfo(local_url, config.public_url, sorted(settings.secret_entries))
            )
            supervisor.run_until_stopped()
        logger.info("Stopped")


def _log_ready(url: str, data_directory: Path, secret_entries: Mapping[str, str], _: object) -> None:
    logger.info("Ready on %s", url, extra={"url": url, "data_directory": str(data_directory)})
    if not any(secret_entries.get(name) for name in MARKET_SECRETS):
        logger.warning(
            "No market's secret is set, so every order and chat is refused. "
            "Run `purvey publish`, or set RELAY_SECRET or SLASHX_BOT_TOKEN with `purvey secrets set`."
        )


def _parse_proxy(address: str) -> str:
    try:
        return str(ipaddress.ip_network(address.strip(), strict=False))
    except ValueError:
        raise CliError(
            f"--trusted-proxy is {address!r}, which is not an IP address or network.",
            "Write it as 127.0.0.1 or 10.0.0.0/8. Repeat the option for each proxy.",
        ) from None
