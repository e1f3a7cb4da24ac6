"""The `Http` port against a server on loopback."""

import multiprocessing
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from purvey.engine import http, http_connection, http_transport
from purvey.engine.ports import Unavailable
from tests.aws.certificates import create_self_signed_certificate


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.requests.append((self.path, self.headers, body))
        self.server.client_ports.add(self.client_address[1])
        self.close_connection = self.path != "/keep-alive"
        if self.path == "/raw":
            self.wfile.write(self.server.raw_response)
            return
        if self.path == "/disconnect":
            return
        if self.path == "/silent":
            self.rfile.read()
            return
        self.send_response(302)
        if self.path == "/keep-alive":
            self.send_header("Content-Length", "2")
        self.send_header("Location", "/other")
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(b"ok")
            while self.path == "/endless":
                self.wfile.write(b" ")
                time.sleep(0.01)
            while self.path == "/huge":
                self.wfile.write(b" " * 10_000)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.host = [], f"127.0.0.1:{server.server_port}"
        server.client_ports = set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        reset_pools()

        server.shutdown()


def reset_pools():
    http_transport.close_idle_connections()
    http_connection.get_ssl_context.cache_clear()


def post_to(url, timeout_seconds=30, header="1"):
    return http.HttpClient(local=True).post(url, b"{}", {"x-test": header}, timeout_seconds=timeout_seconds)


def test_the_url_is_encoded_and_a_redirect_is_not_followed(server):
    reply = post_to(f"http://user:p%40ss@{server.host}/茶;v=1?key=a%2Fb#fragment")

    ((target, headers, body),) = server.requests
    assert (target, body) == ("/%E8%8C%B6;v=1?key=a%2Fb", b"{}")
    assert (headers["host"], headers["x-test"]) == (server.host, "1")
    assert headers["authorization"] == "Basic dXNlcjpwQHNz"
    assert (reply.status, reply.body, reply.headers["location"]) == (302, b"ok", "/other")


def test_the_callers_host_header_replaces_the_host_of_the_url(server):
    client = http.HttpClient(local=True)
    client.post(f"http://{server.host}/", b"{}", {"host": "model.example"}, timeout_seconds=30)

    assert server.requests[0][1].get_all("host") == ["model.example"]


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize("path", ["/keep-alive", "/close"])
def test_a_forked_process_opens_its_own_connection(server, path):
    url = f"http://{server.host}{path}"
    post_to(url)
    process = multiprocessing.get_context("fork").Process(target=post_to, args=(url, 5))
    process.start()
    process.join()

    assert (process.exitcode, len(server.client_ports)) == (0, 2)
    assert post_to(url).body == b"ok"


def test_a_request_is_not_resent_after_a_disconnect(server):
    with pytest.raises(Unavailable, match="No reply"):
        post_to(f"http://{server.host}/disconnect")

    assert len(server.requests) == 1


def test_an_endless_body_ends_at_the_deadline_and_keeps_its_status(server):
    assert post_to(f"http://{server.host}/endless", timeout_seconds=2).status == 302


def test_a_request_is_not_resent_when_a_reused_connection_closes(server):
    assert post_to(f"http://{server.host}/keep-alive").body == b"ok"
    with pytest.raises(Unavailable, match="No reply"):
        post_to(f"http://{server.host}/disconnect")

    assert (len(server.requests), len(server.client_ports)) == (2, 1)


OK_HEAD = b"HTTP/1.1 200 OK\r\n"
CHUNKED_HEAD = OK_HEAD + b"Transfer-Encoding: chunked\r\n\r\n"


@pytest.mark.parametrize(
    "raw_response",
    [
        b"HTTP/1.0 200 OK\r\n\r\nok",
        b"HTTP/1.1 200\r\nContent-Length: 2\r\n\r\nok",
        b"HTTP/1.1 103 Early Hints\r\nContent-Length: 0\r\n\r\n" + OK_HEAD + b"\r\nok",
        CHUNKED_HEAD + b"1\r\no\r\n1;name=value\r\nk\r\n0\r\nX-Trailer: 1\r\n\r\n",
        OK_HEAD + "X-Name: 茶\r\nContent-Length: 2\r\n\r\nok".encode(),
        b"HTTP/1.1 200 OK\nContent-Length: 2\n\nok",
        OK_HEAD + b"X-Folded: a\r\n b\r\nContent-Length: 2\r\n\r\nok",
        OK_HEAD + b"Set-Cookie: a=\x01\r\nContent-Length: 2\r\n\r\nok",
        OK_HEAD + b"Upgrade: h2,h2c\r\nConnection: Upgrade\r\nContent-Length: 2\r\n\r\nok",
        OK_HEAD + b"Content-Length: 99\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n",
        CHUNKED_HEAD + b"2   \r\nok\r\n0\r\n\r\n",
        OK_HEAD + b"Content-Length: 2\r\n\r\nok, and surplus bytes",
        OK_HEAD + b"Content-Length: 2\r\n\r\nokHTTP/1.1 500 Error\r\nContent-Length: 2\r\n\r\nno",
    ],
)
def test_each_framing_of_a_response_is_read(server, raw_response):
    server.raw_response = raw_response
    reply = post_to(f"http://{server.host}/raw")

    assert (reply.status, reply.body) == (200, b"ok")


@pytest.mark.parametrize(
    "raw_response",
    [
        OK_HEAD,
        OK_HEAD + b"Content-Length: 3\r\n\r\nok",
        CHUNKED_HEAD + b"2\r\nok\r\n",
        CHUNKED_HEAD + b"2\r\nok\r\nnot a size\r\n",
        b"SSH-2.0-OpenSSH\r\n",
        b"HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n",
        pytest.param(OK_HEAD + b"X-Padding: 1\r\n" * 20_000 + b"\r\nok", id="large head"),
    ],
)
def test_a_truncated_or_malformed_response_is_no_reply(server, raw_response):
    server.raw_response = raw_response
    with pytest.raises(Unavailable, match="No reply"):
        post_to(f"http://{server.host}/raw")


def test_a_connection_that_the_server_closed_is_replaced(server):
    server.raw_response = OK_HEAD + b"Content-Length: 2\r\n\r\nok"
    closed = threading.Event()
    server.close_request = lambda request: (request.close(), closed.set())
    post_to(f"http://{server.host}/raw")
    assert closed.wait(10)

    assert post_to(f"http://{server.host}/raw").body == b"ok"


def test_a_body_larger_than_the_socket_buffer_is_sent_whole(server):
    body = bytes(range(256)) * 40_000
    http.HttpClient(local=True).post(f"http://{server.host}/", body, {}, timeout_seconds=30)

    assert server.requests[0][2] == body


def test_a_silent_server_times_out(server):
    with pytest.raises(Unavailable, match="Timeout"):
        post_to(f"http://{server.host}/silent", timeout_seconds=0.2)


def test_a_huge_body_is_truncated(server):
    assert http._MAX_REPLY_BYTES < len(post_to(f"http://{server.host}/huge").body) < 3 * http._MAX_REPLY_BYTES


def test_a_header_with_a_line_break_is_not_sent(server):
    with pytest.raises(Unavailable):
        post_to(f"http://{server.host}/", header="1\r\nx-other: 2")

    assert not server.requests


def test_proxy_variables_are_ignored(server, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://{server.host}")
    monkeypatch.setenv("no_proxy", "")
    post_to(f"http://{server.host}/a/../b")

    assert server.requests[0][0] == "/a/../b"


def test_only_a_trusted_certificate_for_the_host_is_accepted(server, tmp_path, monkeypatch):
    certificate, context = create_self_signed_certificate(tmp_path)
    server.get_request = lambda: (
        context.wrap_socket((client := server.socket.accept())[0], server_side=True),
        client[1],
    )

    with pytest.raises(Unavailable):
        post_to(f"https://{server.host}/keep-alive")
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    reset_pools()
    with pytest.raises(Unavailable):
        post_to(f"https://localhost:{server.server_port}/keep-alive")
    assert not server.requests
    assert post_to(f"https://{server.host}/keep-alive").body == b"ok"


def test_an_invalid_url_is_unavailable_and_not_quoted():
    with pytest.raises(Unavailable, match=r"^No reply \(InvalidUrl\)$"):
        post_to("http://127.0.0.1:secret/")
