import pytest

from purvey.backends import BackendError, N8n
from purvey.engine import http_connection, http_transport
from tests.aws.certificates import create_self_signed_certificate
from tests.backends.stub_server import StubServer, build_n8n_block, send_chat


@pytest.fixture
def server(tmp_path):
    server = StubServer()
    server.certificate, context = create_self_signed_certificate(tmp_path)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    server.url = server.url.replace("http", "https")
    server.queue_response(build_n8n_block("你", "好"))
    http_connection.get_ssl_context.cache_clear()
    with server:
        yield server
    http_transport.close_idle_connections()
    http_connection.get_ssl_context.cache_clear()


def test_a_trusted_server_is_called_over_one_tls_connection(server, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(server.certificate))
    assert [send_chat(N8n(server.url, key="backend")).text for _ in range(2)] == ["你好", "你好"]
    assert len({request.connection for request in server.requests}) == 1


def test_an_untrusted_server_is_sent_no_key(server):
    with pytest.raises(BackendError, match="SSLCertVerificationError"):
        send_chat(N8n(server.url, key="backend"))
    assert not server.requests
