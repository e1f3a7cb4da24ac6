import json
import re
import ssl
from pathlib import Path

import httpx
import pytest

from purvey.testing.fake_relay.client import FakeRelay
from purvey.testing.fake_relay.endpoint import Endpoint
from purvey_cli.emulator import find_free_port
from purvey_cli.scaffold.project_files import read_deployment_files
from tests.admin.html_form import sign_in
from tests.server import proxies
from tests.server.fixtures import CHAT_HEADERS, SECRETS, build_chat_request, create_server_starter


@pytest.fixture(scope="module", params=["Caddyfile", "nginx.conf"])
def server_and_client(request, tmp_path_factory):
    """The server, and an HTTPS client of its proxy."""
    directory, port = tmp_path_factory.mktemp("proxied"), find_free_port()
    site = read_deployment_files("server")[Path("deploy", request.param)].decode()
    run_proxy = proxies.run_caddy if request.param == "Caddyfile" else proxies.run_nginx
    context = ssl.create_default_context(cafile=proxies.create_certificate(directory))
    transport = httpx.HTTPTransport(verify=context)
    url = f"https://127.0.0.1:{port}"
    with create_server_starter(directory) as start:
        server = start("--trusted-proxy", "127.0.0.1", env=SECRETS | {"PURVEY_PUBLIC_URL": url})
        with (
            run_proxy(site, directory, port, httpx.URL(server.url).port),
            httpx.Client(base_url=url, transport=transport, trust_env=False, timeout=30) as client,
        ):
            client.shared_transport = transport
            yield server, client


def open_chat_stream(client, gate):
    return client.stream(
        "POST", "/slashx/stream_until_gate", json=build_chat_request(gate), headers=CHAT_HEADERS
    )


def iter_delta_texts(response):
    for line in response.iter_lines():
        if line.startswith('data: {"messages"'):
            yield json.loads(line.removeprefix("data: "))["messages"][0]["content"]["text"]


def test_a_chunk_arrives_before_the_agent_produces_the_next(server_and_client):
    server, client = server_and_client
    with open_chat_stream(client, "gate") as response:
        texts = iter_delta_texts(response)
        assert next(texts) == "前半"
        (server.directory / "gate").touch()
        assert "".join(texts) == "后半"


def test_the_agent_stops_when_the_client_disconnects(server_and_client):
    server, client = server_and_client
    with open_chat_stream(client, "never") as response:
        assert next(iter_delta_texts(response)) == "前半"
    server.wait_for_effect("closed-never")


def test_a_large_signed_order_returns_a_link_on_the_public_address(server_and_client):
    _, client = server_and_client
    endpoint = Endpoint(
        f"{client.base_url}/relay", SECRETS["RELAY_SECRET"], transport=client.shared_transport
    )
    relay = FakeRelay(endpoint, None)
    response = relay.invoke_action(relay.create_order("sync"), "describe_process", {"text": "稿" * 50_000})
    url = response.body["output"]["data"]["text"].split()[-1]
    assert url.startswith(f"{client.base_url}/files/") and client.get(url).content == b"a"
    assert (
        client.post("/relay", content=b" " * 2_000_000).headers["content-type"].startswith("application/json")
    )


def test_the_desk_has_a_secure_cookie_and_stays_on_the_public_address(server_and_client):
    _, client = server_and_client
    assert client.get("/desk", follow_redirects=True).url.path == "/desk/sign-in"
    page = sign_in(client, SECRETS["PURVEY_OPERATOR_KEY"])
    assert page.url == f"{client.base_url}/desk" and "退出" in page.text
    assert {"secure", "httponly", "path=/desk"} <= set(
        page.history[0].headers["set-cookie"].lower().split("; ")
    )
    links = re.findall(r'(?:href|src|action)="(?!data:)([^"]*)"', page.text)
    assert links and all(str(page.url.join(link)).startswith(f"{client.base_url}/desk") for link in links)
