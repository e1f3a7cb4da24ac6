"""Builds a `ServerConfig` from a project and its settings."""

from collections.abc import Mapping
from typing import Any

from purvey import bootstrap
from purvey.engine.services import Settings
from purvey.hosts.environment import RELAY_BASE_URL, parse_callback_hosts
from purvey.hosts.server.config import ServerConfig
from purvey_cli import template
from purvey_cli.project import Project
from purvey_cli.server.app_snapshot import AppSnapshot


def build_server_config(
    project: Project, variables: Mapping[str, str], *, is_development: bool, **options: Any
) -> ServerConfig:
    """`options` are the remaining fields. Timeouts and default variables come from template.yaml."""
    return ServerConfig(
        app_loader=AppSnapshot(project.app_file, records_data_files=is_development),
        settings=Settings(
            relay_callback_base=variables.get("RELAY_CALLBACK_BASE", RELAY_BASE_URL),
            slashx_callback_hosts=parse_callback_hosts(variables),
            allows_loopback_http=True,
            local=is_development,
        ),
        environment={**project.read_settings(), **variables},
        routes=bootstrap.ROUTES,
        senders=bootstrap.senders,
        timeouts=template.read_function_timeouts(project.read_template()),
        public_url=variables.get("PURVEY_PUBLIC_URL", ""),
        **options,
    )
