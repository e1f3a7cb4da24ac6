"""Converts API Gateway proxy events to requests, and responses to proxy results."""

import base64
import os
import re
from collections.abc import Callable
from urllib.parse import unquote

from msgspec import Struct

from purvey.engine.http import resolve_called_url
from purvey.engine.ports import HttpReply
from purvey.engine.services import Invocation, Services
from purvey.hosts.aws_lambda.invocation import Context, Event, create_invocation
from purvey.hosts.errors import INTERNAL_ERROR_RESPONSE, report_unexpected_error

MAX_PREFIX_SEGMENTS = 4
# Larger bodies are base64-encoded (+33%). JSON escaping could double the size and exceed Lambda's limit.
MAX_TEXT_BYTES = 64 * 1024


class Request(Struct, frozen=True):
    path: str  # without the stage or a custom domain's base path
    parameters: dict[str, str]
    headers: dict[str, str]  # names in lower case
    body: bytes
    invocation: Invocation


def read_request(services: Services, event: Event, context: Context) -> Request:
    headers = {name.lower(): value for name, value in (event.get("headers") or {}).items()}
    text = event.get("body") or ""
    parameters = event.get("pathParameters") or {}
    route = re.sub(r"\{(\w+)\+?\}", lambda name: parameters.get(name[1], ""), event["resource"])
    request_context = event["requestContext"]
    prefix = _find_path_prefix(route, request_context.get("path") or "")
    host = request_context.get("domainName") or headers.get("host", "")
    scheme = "http" if services.settings.local else "https"
    own_url = f"{scheme}://{host}{prefix}".rstrip("/")
    base_url = os.environ.get("PURVEY_PUBLIC_URL", "").rstrip("/") or own_url
    # API Gateway sets domainName only to a domain of this API, whereas the client chooses the Host header.
    called_url = resolve_called_url(base_url, own_url, headers) if request_context.get("domainName") else ""
    return Request(
        path=event["path"].removeprefix(_find_path_prefix(route, event["path"])),
        parameters=parameters,
        headers=headers,
        body=base64.b64decode(text) if event.get("isBase64Encoded") else text.encode(),
        invocation=create_invocation(services, context, base_url, called_url),
    )


def _find_path_prefix(route: str, path: str) -> str:
    """Return the prefix of `path` before `route`: the stage, or the base path on a custom domain."""
    expected_path, segments = unquote(route).rstrip("/"), path.split("/")
    prefixes = ("/".join(segments[:count]) for count in range(1, MAX_PREFIX_SEGMENTS + 2))
    return next(
        (prefix for prefix in prefixes if unquote(path[len(prefix) :]).rstrip("/") == expected_path), ""
    )


def build_proxy_result(reply: HttpReply) -> Event:
    is_large = len(reply.body) > MAX_TEXT_BYTES
    return {
        "statusCode": reply.status,
        "headers": {"content-type": "application/json; charset=utf-8", **reply.headers},
        "body": (base64.b64encode(reply.body) if is_large else reply.body).decode(),
        "isBase64Encoded": is_large,
    }


def handle_proxy_event(
    services: Services, event: Event, context: Context, route: Callable[[Request], HttpReply]
) -> Event:
    try:
        return build_proxy_result(route(read_request(services, event, context)))
    except Exception as error:
        report_unexpected_error(services, error)
        return build_proxy_result(INTERNAL_ERROR_RESPONSE)
