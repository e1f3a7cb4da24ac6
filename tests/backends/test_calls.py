"""Behaviour common to all four HTTP backends."""

import socket
import subprocess
import sys
import threading
import time
import traceback
from datetime import timedelta
from itertools import repeat
from types import SimpleNamespace

import pytest

from purvey.backends import BackendError, Make, N8n, OpenAI, OpenClaw
from purvey.engine import http_connection
from purvey.supplier import secrets as supplier_secrets
from purvey.supplier.chat import AgentConfig, AgentInfo
from purvey.supplier.errors import DefinitionError
from tests.backends.sample_supplier import every_backend
from tests.backends.stub_server import (
    AGENTS,
    KEY,
    SYSTEM,
    StubResponse,
    build_stream,
    encode_json,
    send_chat,
)

URL = "https://example.com"


@pytest.fixture
def wall_clock(monkeypatch):
    """A manually advanced wall clock. A Lambda freeze advances it, but may not advance the monotonic one."""
    clock = SimpleNamespace(now=time.time(), time=lambda: clock.now, monotonic=time.monotonic)
    monkeypatch.setattr(http_connection, "time", clock)
    return clock


@pytest.mark.parametrize(("kind", "frozen_seconds"), [("openai", 61), *((kind, 5) for kind in AGENTS)])
def test_a_connection_from_before_a_freeze_is_not_used(
    server, create_backend, kind, frozen_seconds, wall_clock
):
    server.queue_response(build_stream(kind, "好"))
    send_chat(create_backend())
    wall_clock.now += frozen_seconds
    send_chat(create_backend())
    first, second = server.requests
    assert first.connection != second.connection


@pytest.mark.parametrize("kind", ["n8n"])
def test_a_name_lookup_cannot_outlast_the_deadline(server, create_backend, monkeypatch):
    released = threading.Event()

    def block_lookup(*_):
        released.wait(30)
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", block_lookup)
    with pytest.raises(BackendError, match=r"could not be reached \(TimeoutError\)"):
        send_chat(create_backend(timeout=timedelta(seconds=0.1)))
    released.set()


@every_backend
def test_response_in_another_encoding_is_rejected(server, create_backend, kind):
    server.queue_response(build_stream(kind, "你好").encode("gbk"))
    with pytest.raises(BackendError, match="UTF-8"):
        send_chat(create_backend())


@every_backend
def test_connections_are_reused_and_carry_no_cookie_to_the_next_customer(
    server, create_backend, kind, wall_clock
):
    server.queue_response(build_stream(kind, "好"), headers={"set-cookie": "session=first-customer"})
    for _ in range(2):
        send_chat(create_backend())
    first, second = server.requests
    assert first.connection == second.connection
    assert "cookie" not in second.headers


@every_backend
def test_a_user_chooses_no_model_header_or_address(server, create_backend, kind):
    server.queue_response(build_stream(kind, "好"))
    overrides = {
        "model": "big",
        "base_url": URL,
        "url": URL,
        "headers": {"a": "b"},
        "x-openclaw-model": "big",
    }
    send_chat(create_backend(), conversation_id="c")
    send_chat(
        create_backend(),
        conversation_id="c",
        extensions=overrides,
        agent=AgentInfo(config=AgentConfig(model="big")),
    )
    plain, with_overrides = server.requests
    assert plain.path == with_overrides.path
    assert plain.headers | {"content-length": ""} == with_overrides.headers | {"content-length": ""}
    assert kind == "n8n" or plain.body == with_overrides.body  # a workflow is given the options as data


@every_backend
@pytest.mark.parametrize("status", [307, 401, 404, 500])
def test_a_bad_status_names_its_cause_and_quotes_nothing(server, create_backend, kind, status):
    error = {"message": f"Bad key {KEY} for {SYSTEM}", "type": "invalid_request_error", "code": KEY}
    server.queue_response(
        encode_json({"error": error}), status=status, headers={"location": server.url + "/other"}
    )
    with pytest.raises(
        BackendError, match=rf"at 127.0.0.1:\d+: The backend returned HTTP {status} \(type invalid_req"
    ) as info:
        send_chat(create_backend())
    formatted_traceback = "".join(traceback.format_exception(info.value))
    assert not any(secret in formatted_traceback for secret in (KEY, SYSTEM, "secret-path"))
    assert len(server.requests) == (2 if (kind, status) == ("openai", 500) else 1)


@every_backend
def test_keep_alives_cannot_outlast_the_deadline(server, create_backend, kind, pooled_connection):
    server.responses.append(
        StubResponse(repeat('{"type":"keepalive"}\n' if kind == "n8n" else ": x\n\n"), delay_seconds=0.01)
    )
    with pytest.raises(BackendError, match="timed out"):
        send_chat(create_backend(), deadline=time.time() + 0.2)


@pytest.mark.parametrize("kind", ["openai"])
def test_stalled_response_fails_at_the_backend_timeout(server, create_backend, kind, pooled_connection):
    server.queue_response(released := threading.Event(), build_stream(kind, "太迟"))
    with pytest.raises(BackendError, match=r"timed out.* 0.1 s"):
        send_chat(create_backend(timeout=timedelta(seconds=0.1)))
    released.set()


@every_backend
def test_nothing_is_sent_after_the_deadline(server, create_backend):
    with pytest.raises(BackendError, match="No time was left"):
        send_chat(create_backend(), deadline=time.time() - 1)
    assert not server.requests


@pytest.mark.parametrize("kind", ["openai"])
def test_model_request_is_retried_once_after_a_disconnect(server, create_backend, kind):
    server.queue_response(status=None)
    server.queue_response(build_stream(kind, "好"))
    assert send_chat(create_backend()).text == "好"


@pytest.mark.parametrize("kind", AGENTS)
def test_agent_request_is_not_retried_after_a_disconnect(server, create_backend):
    server.queue_response(status=None)
    with pytest.raises(BackendError, match="connection closed"):
        send_chat(create_backend())
    assert len(server.requests) == 1


@every_backend
@pytest.mark.parametrize("secret", ["", "sk-一二三", "sk-1\nsk-2"])
def test_an_unusable_secret_is_named_and_not_quoted(server, create_backend, secrets, secret):
    secrets["backend"] = secret
    with pytest.raises(BackendError, match="purvey secrets set backend") as info:
        send_chat(create_backend())
    assert "sk-" not in str(info.value)
    assert not server.requests


@pytest.mark.parametrize(
    ("define", "expected_hint"),
    [
        (lambda: OpenAI("http://example.com/v1", "m"), "must start with https://"),
        (lambda: N8n("http://127.0.0.1.example.com/webhook/a"), "must start with https://"),
        (lambda: OpenAI("api.example.com/v1", "m"), "absolute URL"),
        (lambda: OpenAI("https://user:pass@example.com", "m"), "no user or password"),
        (lambda: OpenAI("https://example.com:port", "m"), "absolute URL"),
        (lambda: OpenAI(None, "m"), r"base_url=\) is required"),
        (lambda: OpenAI(URL, " "), r"model=\) is required"),
        (lambda: OpenAI(URL, "m", key=KEY), "not the key itself"),
        (lambda: N8n(URL, key="3f2a9c1e-7b1d-4c55-9e0a-1a2b3c4d5e6f"), "not the key itself"),
        (lambda: OpenAI(URL, "m", timeout=30), "timedelta"),
        (lambda: OpenAI(URL, "m", context_rounds=-1), "0 or more"),
        (lambda: OpenAI(URL, "m", params={"stream": False}), "cannot hold 'stream'"),
        (lambda: OpenAI(URL, "m", adjustable={"model": (0, 1)}), "for any of temperature"),
        (lambda: OpenAI(URL, "m", adjustable={"temperature": 1}), "lowest and a highest"),
        (lambda: OpenAI(URL, "m", headers={"x-title": "青禾"}), "plain ASCII"),
        (lambda: OpenAI(URL, "m", json_mode="json"), "prompt, object, schema"),
        (lambda: OpenClaw(URL, key="k", agent="openai/gpt"), "agent's id"),
        (lambda: Make(URL, team_id="", agent_id="a", key="k"), r"team_id=\) is required"),
        (lambda: N8n(URL, mode="chat_trigger"), '"chat" for a Chat Trigger'),
        (lambda: N8n(URL, auth="basic"), "needs key="),
    ],
)
def test_definition_error_includes_a_hint(define, expected_hint):
    with pytest.raises(DefinitionError, match=expected_hint):
        define()


def test_a_backend_needs_no_secret_at_import_and_says_so_if_called_there(server, monkeypatch):
    monkeypatch.setattr(supplier_secrets, "_lookup", None)
    model = OpenAI(server.url, "m", key="backend")
    with pytest.raises(BackendError, match=r"not available at import\. Read it inside your function"):
        send_chat(model)


def test_defining_backends_imports_no_http_library():
    program = f"""
import sys
from purvey.backends import Make, N8n, OpenAI, OpenClaw
OpenAI({URL!r}, "m"), OpenClaw({URL!r}, key="k"), N8n({URL!r})
Make({URL!r}, team_id=1, agent_id="a", key="k")
print(*{{"httpx", "httptools"}} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == ""
