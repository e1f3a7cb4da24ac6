"""Discovers defaults for `purvey check`: target, secrets, samples, callback address and binding code."""

import os
from pathlib import Path
from zoneinfo import ZoneInfo

import httpx

from purvey.testing.fake_relay.addresses import is_loopback
from purvey.testing.fake_relay.json_types import Json
from purvey_cli.errors import CliError
from purvey_cli.files import read_json
from purvey_cli.target import Target, find_dev_target

SAMPLES_PATH = Path("events/inputs.json")
CHECK_ACCOUNT = "purvey-check"


def find_dev_for_endpoint(endpoint: str) -> Target | None:
    return find_dev_target(endpoint.removesuffix("/relay")) if endpoint.endswith("/relay") else None


def find_secrets(secret: str | None, old_secret: str | None, target: Target | None) -> list[str]:
    """Return the current secret, then the old one if set. Stored secrets override the environment's."""
    if secret is None and target and (target.stack or target.storage):
        target.require_secret("RELAY_SECRET")  # Raises CliError with instructions if it is missing.
        secrets = target.get_secret_values("RELAY_SECRET")
    else:
        secret_list = os.environ.get("RELAY_SECRET", "") if secret is None else secret
        secrets = [value.strip() for value in secret_list.split(",") if value.strip()]
    if not secrets:
        raise CliError("No secret was given.", "Set RELAY_SECRET, or add --secret, to the supplier's secret.")
    old = (old_secret or os.environ.get("RELAY_OLD_SECRET", "")).strip()
    return [secrets[0], old] if old else secrets[:2]


def read_samples(path: Path) -> dict[str, Json]:
    samples = read_json(path)
    example = 'Write one input for each action, such as {"get_price": {"plan": "basic"}}.'
    if not isinstance(samples, dict):
        raise CliError(f"{path} is not a JSON object.", example)
    for name, sample in samples.items():
        if not isinstance(sample, dict):
            raise CliError(f'In {path}, the value of "{name}" is not a JSON object.', example)
    return samples


def find_time_zone(name: str | None) -> ZoneInfo | None:
    try:
        return None if name is None else ZoneInfo(name)
    except (LookupError, ValueError, OSError) as error:
        raise CliError(f"{name!r} is not a time zone.", "Use a name such as Asia/Shanghai.") from error


def find_callback_address(target: Target | None) -> tuple[str, int] | None:
    """Return the host and port of `purvey dev`'s RELAY_CALLBACK_BASE, if that is a loopback HTTP URL."""
    if not (target and target.dev) or target.dev.fake_relay_url:
        return None
    base = httpx.URL(target.dev.callback_base)
    is_local = base.scheme == "http" and is_loopback(str(base)) and base.path == "/"
    return (base.host, base.port) if is_local and base.port else None


def issue_binding_code(target: Target, account: str) -> str:
    with target.open_http_client() as http:
        reply = http.post(
            "/api/binding-codes", json={"account": account}, headers=target.get_operator_headers()
        )
    try:
        return str(reply.raise_for_status().json()["code"])
    except (httpx.HTTPStatusError, ValueError, LookupError, TypeError) as error:
        raise CliError(
            f"{target.url} returned no binding code (HTTP {reply.status_code}).",
            "Check the address and PURVEY_OPERATOR_KEY, or give a code with --binding-code.",
        ) from error
