import pytest

from purvey.backends import model_profile, openai
from purvey.engine import active_services, http_transport
from purvey.supplier import secrets as supplier_secrets
from tests.backends.stub_server import BACKENDS, KEY, StubServer, build_stream, send_chat


@pytest.fixture(autouse=True)
def secrets(monkeypatch):
    entries = {"backend": KEY}
    monkeypatch.setattr(supplier_secrets, "_lookup", entries.get)
    return entries


@pytest.fixture(autouse=True)
def isolate_models(monkeypatch):
    monkeypatch.setattr(active_services, "_services", None)
    monkeypatch.setattr(model_profile, "_profiles", {})
    monkeypatch.setattr(openai, "RETRY_DELAY_SECONDS", 0)


@pytest.fixture
def server():
    with StubServer() as server:
        yield server
    http_transport.close_idle_connections()


@pytest.fixture
def kind():
    """The key of BACKENDS to test, unless the module or the test sets another."""
    return "openai"


@pytest.fixture
def create_backend(server, kind):
    """Creates a back end of `kind` that calls `server`."""
    return lambda **options: BACKENDS[kind](server.url, **options)


@pytest.fixture
def pooled_connection(server, create_backend, kind):
    """Opens a pooled connection, so that under load a short timeout cannot expire while connecting."""
    server.queue_response(build_stream(kind, "好"))
    send_chat(create_backend())
    server.responses.clear()
    server.requests.clear()
