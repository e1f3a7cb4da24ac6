"""A real `purvey serve` with slow, oversized or unauthenticated requests."""

import re
import select
import socket
import stat
from contextlib import suppress

import httpx
import pytest

from purvey import bootstrap
from tests.dev.fixtures import wait_until
from tests.server.fixtures import SAMPLE_SUPPLIER_PATH, create_server_starter

# The app is imported by the web process, so it can lower that process's limits.
LOWER_LIMITS_SOURCE = """
from purvey.hosts.server import http_limits
http_limits.CLIENT_TIMEOUT_SECONDS, http_limits.MAX_BUFFERED_BYTES = 2, 2**20
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It has no secret, low limits, and a data directory that everyone could read."""
    directory = tmp_path_factory.mktemp("server")
    (directory / "purvey-data").mkdir()
    (directory / "purvey-data").chmod(0o777)
    source = SAMPLE_SUPPLIER_PATH.read_text(encoding="utf-8") + LOWER_LIMITS_SOURCE
    (directory / "service.py").write_text(source, encoding="utf-8")
    with create_server_starter(directory) as start_server:
        yield start_server(env={})


def send_raw_request(server, data):
    connection = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=30)
    connection.sendall(data)
    return connection


def test_existing_data_directory_becomes_private(server):
    assert stat.S_IMODE((server.directory / "purvey-data").stat().st_mode) == 0o700


@pytest.mark.parametrize("authorization", [None, "Bearer", "Bearer x"])
def test_every_route_refuses_requests_without_a_secret(server, authorization):
    routes = [route for _, routes in bootstrap.ROUTES.values() for route in routes]
    subpaths = {"GET": "orders", "POST": "orders/ord_1/resume", "DELETE": "customers/u_1"}
    for route in (*routes, "GET /metrics"):
        method, pattern = route.split()
        path = re.sub(r"{\w+}", "stream_until_gate", pattern.replace("{proxy+}", subpaths[method]))
        headers = {"authorization": authorization} if authorization else {}
        response = server.http.request(method, path, headers=headers, follow_redirects=True)
        is_sign_in_page = path.startswith("/desk") and 'type="password"' in response.text
        is_refused = response.status_code in ((401, 403, 404) if path[:5] in ("/desk", "/file") else (401,))
        assert is_refused or is_sign_in_page, f"{route}: {response.status_code}"


def test_slow_clients_time_out_and_oversized_ones_are_refused_before_their_body(server):
    request_starts = (
        b"",
        b"POST /relay HTTP/1.1\r\nho",
        b"POST /relay HTTP/1.1\r\ncontent-length: 9\r\n\r\nabc",
    )
    connections = [send_raw_request(server, data) for data in request_starts]
    with send_raw_request(server, b"POST /relay HTTP/1.1\r\ncontent-length: 7000000\r\n\r\n") as oversized:
        assert oversized.recv(12) == b"HTTP/1.1 413"
    for connection in connections:
        with connection, suppress(ConnectionResetError):
            assert connection.recv(100) == b""


def test_unfinished_bodies_share_one_memory_limit(server):
    body = b"x" * 700_000
    unfinished_request = b"POST /relay HTTP/1.1\r\ncontent-length: 800000\r\n\r\n" + body
    with (
        send_raw_request(server, unfinished_request) as first,
        send_raw_request(server, unfinished_request) as second,
    ):
        [refused, *_] = select.select([first, second], [], [], 30)[0]
        assert refused.recv(12) == b"HTTP/1.1 503"
    wait_until(lambda: server.http.post("/relay", content=body).status_code == 401)
