"""`purvey sign`: fresh credentials for the sample events."""

import base64
import json
import os
import re
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from purvey_cli.commands.options import ApiOptions, AsJson, expand_deployment_options
from purvey_cli.errors import CliError, UnreachableError
from purvey_cli.files import read_json
from purvey_cli.output import print_json, print_result

if TYPE_CHECKING:
    from purvey_cli.target import Target

_CREDENTIAL_HEADERS = ("x-relay-signature", "authorization", "x-slashx-signature", "x-slashx-timestamp")


@expand_deployment_options
def command(
    deployment: ApiOptions,
    path: Annotated[
        Path | None, typer.Argument(help="An event, or a directory of them.", show_default="events")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME=VALUE]...", help="Values for TASK_ID, RUN_ID or BINDING_CODE in the event."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Sign sample events again. A signature lasts five minutes.

    One event is printed, to pipe into `sam local invoke -e -`. The events of a directory are written to
    .purvey/events/, since some carry a token.
    """
    from purvey_cli.dev_registry import RUNTIME_DIRECTORY, write_private_json
    from purvey_cli.project import find_project_root, format_path, get_missing_project_hint

    root = find_project_root(Path.cwd()) or Path.cwd()
    if path is None and not (root / "events").is_dir():
        raise CliError("There is no events directory here.", get_missing_project_hint())
    path = path or Path(format_path(root / "events"))
    if not path.is_dir():
        if not _is_event(event := read_json(path)):
            raise CliError(
                f"{path} is not a Lambda event.", "Start from a copy of one of the files in events/."
            )
        event = _substitute_placeholders(event, assignments or [], path)
        # ASCII, because a pipe in Windows PowerShell turns other characters into question marks.
        return print_result(json.dumps(_sign_event(event, path, _resolve_target(deployment)), indent=2))
    if assignments:
        raise CliError("NAME=VALUE fills in one event.", "Name a file, not a directory.")
    events = {file: event for file in sorted(path.glob("*.json")) if _is_event(event := read_json(file))}
    if not events:
        raise CliError(f"{path} holds no Lambda event.", "Name the directory that has them, such as events.")
    target, output_directory = _resolve_target(deployment), root / RUNTIME_DIRECTORY / "events"
    for file, event in events.items():
        write_private_json(output_directory / file.name, _sign_event(event, file, target))
    if as_json:
        return print_json({"events": [format_path(output_directory / file.name) for file in events]})
    return print_result(
        f"Wrote {len(events)} events to {format_path(output_directory)}. Their signatures last five minutes."
    )


def _resolve_target(deployment: ApiOptions) -> "Target":
    from purvey_cli.target import Target, find_target

    try:
        return find_target(deployment)
    except UnreachableError:
        if deployment.stack or not any(name.startswith(("RELAY_", "SLASHX_")) for name in os.environ):
            raise
        return Target("the stack that will get the event", dict(os.environ))


def _substitute_placeholders(event: dict[str, Any], assignments: list[str], path: Path) -> dict[str, Any]:
    text = json.dumps(event)
    for assignment in assignments:
        # A placeholder may be in nested JSON text, so only values that need no escaping are accepted.
        if not (match := re.fullmatch(r"([A-Z_]+)=([\w.:-]+)", assignment)):
            raise CliError(
                f"{assignment!r} is not NAME=VALUE.", "Write it as TASK_ID=task_123, and name one event."
            )
        if match[1] not in text:
            raise CliError(f"{path} has no {match[1]} to fill in.", "Leave that argument out.")
        text = text.replace(match[1], match[2])
    return dict(json.loads(text))


def _is_event(document: object) -> bool:
    return isinstance(document, dict) and any(key in document for key in ("httpMethod", "Records", "source"))


def _sign_event(event: dict[str, Any], path: Path, target: "Target") -> dict[str, Any]:
    """Only headers change. Events from a queue or the schedule carry no credentials."""
    if "httpMethod" not in event:
        return event
    text, headers, multi_value_headers = (
        event.get("body") or "",
        event.get("headers") or {},
        event.get("multiValueHeaders"),
    )
    if not (
        isinstance(text, str) and isinstance(headers, dict) and isinstance(multi_value_headers or {}, dict)
    ):
        raise CliError(
            f'In {path}, "body" must be a string and "headers" an object.', "Compare it with a sample."
        )
    try:
        body = base64.b64decode(text) if event.get("isBase64Encoded") else text.encode()
    except ValueError as error:
        raise CliError(f"The body of {path} is not base64.", 'Set "isBase64Encoded" to false.') from error
    credential_headers = _build_credential_headers(
        str(event.get("resource") or event.get("path")), body, target
    )
    event = event | {"headers": _remove_credential_headers(headers) | credential_headers}
    if multi_value_headers:
        event["multiValueHeaders"] = _remove_credential_headers(multi_value_headers) | {
            name: [credential_headers[name]] for name in credential_headers
        }
    return event


def _build_credential_headers(route: str, body: bytes, target: "Target") -> dict[str, str]:
    from purvey.markets.relay.signature import sign_body
    from purvey_cli.customer.chat_session import create_fake_slashx

    if route.startswith("/relay"):
        return {"X-Relay-Signature": sign_body(target.require_secret("RELAY_SECRET"), body, int(time.time()))}
    if route.startswith("/api/"):
        return target.get_operator_headers()
    if route.startswith(("/slashx/", "/runs/")):
        import httpx

        with httpx.Client(trust_env=False) as unused:
            headers = create_fake_slashx(target, unused, "").build_headers(body or None)
        return {name.title(): value for name, value in headers.items() if name in _CREDENTIAL_HEADERS}
    return {}


def _remove_credential_headers(headers: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in headers.items() if name.lower() not in _CREDENTIAL_HEADERS}
