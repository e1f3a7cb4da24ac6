"""The HTTP client for callbacks and back ends. It keeps no cookies between customers and logs no URLs.

Import it at the first request, to keep cold starts short.
"""

import os
import re
import string
import sys
from base64 import b64encode
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from urllib.parse import SplitResult, quote, unquote_to_bytes, urlsplit

from purvey.engine.http_connection import ConnectError, Connection, Deadline, Origin, Response, TransferError

# If the server closes a pooled connection just as a request is sent, the request's outcome is indeterminate.
# A repeatable request is then resent. Others use only connections idle for less than Node's 5 s keep-alive.
MAX_IDLE_SECONDS_BY_REPEATABLE = {True: 60.0, False: 4.0}
_MAX_IDLE_CONNECTIONS = 64  # for each origin
_DEFAULT_HEADERS = {"user-agent": "Purvey", "accept": "*/*", "accept-encoding": "identity"}
_HOST = re.compile(r"[\w.:%-]+", re.ASCII)
_HEADER_LINE = re.compile(r"[\w!#$%&'*+.^`|~-]+: [\t -~]*", re.ASCII)

_idle_connections: defaultdict[Origin, deque[Connection]] = defaultdict(deque)


@contextmanager
def stream_post(
    url: str, headers: Mapping[str, str], body: bytes, deadline: Deadline, *, repeatable: bool
) -> Iterator[Response]:
    """POST `body` and yield the unread response. Follows no redirect. `deadline` also covers the reads.

    Only a `repeatable` request is resent, once, after a `TransferError`. Raises only `HttpError`.
    """
    origin, request = _build_request(url, headers, body)
    connection = _pop_idle_connection(origin, repeatable) or Connection(origin, deadline)
    response = None
    try:
        try:
            response = connection.send_request(request, deadline)
        except TransferError:
            if not repeatable:
                raise
            connection.close()
            connection = Connection(origin, deadline)
            response = connection.send_request(request, deadline)
        yield response
    finally:
        if response and response.is_connection_reusable:
            _add_idle_connection(origin, connection)
        else:
            connection.close()


def close_idle_connections() -> None:
    while _idle_connections:
        for connection in _idle_connections.popitem()[1]:
            connection.close()


if sys.platform != "win32":  # processes that shared a connection would read each other's responses
    os.register_at_fork(after_in_child=close_idle_connections)


def _pop_idle_connection(origin: Origin, repeatable: bool) -> Connection | None:
    with suppress(IndexError):
        connections = _idle_connections[origin]
        while not (connection := connections.pop()).is_usable(MAX_IDLE_SECONDS_BY_REPEATABLE[repeatable]):
            connection.close()
        return connection
    return None


def _add_idle_connection(origin: Origin, connection: Connection) -> None:
    connections = _idle_connections[origin]
    connections.append(connection)
    if len(connections) > _MAX_IDLE_CONNECTIONS:
        connections.popleft().close()


def _build_request(url: str, headers: Mapping[str, str], body: bytes) -> tuple[Origin, bytes]:
    try:
        parts = urlsplit(url)
        origin, default_headers, auth_headers = _parse_authority(parts.scheme, parts.netloc)
        path_and_query = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        target = quote(path_and_query, safe=string.punctuation)
    except ValueError:
        raise ConnectError("InvalidUrl") from None
    all_headers = {**default_headers, "content-length": len(body), **headers, **auth_headers}
    header_lines = [f"{name}: {value}" for name, value in all_headers.items()]
    if not all(map(_HEADER_LINE.fullmatch, header_lines)):
        raise ConnectError("InvalidHeader")
    head = "\r\n".join([f"POST {target} HTTP/1.1", *header_lines, "", ""])
    return origin, head.encode() + body


@lru_cache(maxsize=64)
def _parse_authority(scheme: str, authority: str) -> tuple[Origin, Mapping[str, str], Mapping[str, str]]:
    """Return the origin, the default headers and the headers for any credentials. Raises `ValueError`."""
    parts, default_port = SplitResult(scheme, authority, "", "", ""), 443 if scheme == "https" else 80
    host, port = (parts.hostname or "").encode("idna").decode(), parts.port or default_port
    if not _HOST.fullmatch(host):
        raise ValueError("Invalid host")
    host_header = (f"[{host}]" if ":" in host else host) + ("" if port == default_port else f":{port}")
    auth_headers = {}
    if parts.username or parts.password:
        credentials = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
        auth_headers["authorization"] = f"Basic {b64encode(credentials).decode()}"
    return Origin(host, port, scheme == "https"), {"host": host_header, **_DEFAULT_HEADERS}, auth_headers
