"""A server's secrets and variables: from the environment, else the env file."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from purvey.admin.operators import OPERATOR_KEY, build_operator_entry
from purvey.engine.http import is_url_allowed
from purvey.engine.secrets import MARKET_SECRETS
from purvey_cli.errors import CliError, get_homoglyph_hint
from purvey_cli.files import read_env

APP_SECRET_PREFIX = "PURVEY_SECRET_"


@dataclass(frozen=True)
class ServerSettings:
    variables: dict[str, str]
    secret_entries: dict[str, str]


def read_server_settings(
    env_file: Path | None, operator_name: str, defaults: Mapping[str, str] | None = None
) -> ServerSettings:
    """`operator_name` is the name that the timeline shows for the holder of PURVEY_OPERATOR_KEY."""
    saved = _drop_blank_values(read_env(env_file)) if env_file and env_file.is_file() else {}
    variables = {**(defaults or {}), **saved, **_drop_blank_values(os.environ)}
    for name in (*MARKET_SECRETS, OPERATOR_KEY):
        value = variables.get(name, "x")
        if not (value.isascii() and value.isprintable() and value.strip(", ")):
            raise CliError(f"{name} is not a usable key.", "Copy it again, or unset it.")
    entries = saved | {name: variables[name] for name in MARKET_SECRETS if name in variables}
    for name, value in variables.items():
        if (secret_name := name.removeprefix(APP_SECRET_PREFIX)) != name:
            entries[secret_name] = entries[secret_name.lower()] = value  # Windows upper-cases every name
    entries.pop(OPERATOR_KEY, None)
    if OPERATOR_KEY in variables:
        entries.update([build_operator_entry(operator_name, variables[OPERATOR_KEY])])
    for name in {"RELAY_CALLBACK_BASE", "PURVEY_PUBLIC_URL"} & variables.keys():
        variables[name] = _parse_base_url(name, variables[name])
    return ServerSettings(variables, entries)


def _drop_blank_values(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if value.strip()}


def _parse_base_url(name: str, value: str) -> str:
    url = value.strip().rstrip("/")
    try:
        parts = urlsplit(url)
        # Purvey sends no request to its own public URL, so that may be plain HTTP on any host.
        is_permitted = is_url_allowed(url, local=True) or (name, parts.scheme) == (
            "PURVEY_PUBLIC_URL",
            "http",
        )
        is_valid = is_permitted and parts.hostname and parts.port != 0 and not parts.query
    except ValueError:
        is_valid = False
    if not is_valid:
        raise CliError(
            f"{name} is {value!r}, which is not a permitted URL.",
            get_homoglyph_hint(value) or "Write https://HOST or http://127.0.0.1:PORT, or unset it.",
        )
    return url
