"""The commands that call the API find a `purvey serve` by its data directory."""

import shlex
from datetime import datetime
from pathlib import Path

import pytest

from purvey.orders.limits import CHINA_TIMEZONE
from tests.dev.fixtures import wait_until
from tests.server.fixtures import create_server_starter

SERVICE = """
from datetime import timedelta
from pydantic import BaseModel
from purvey import Supplier

app = Supplier(name="印刷店", description="印刷", categories=["content"])

class Text(BaseModel):
    text: str

@app.action(title="报价", readonly=True)
def get_price(order, request: Text) -> Text:
    return request

@app.action(title="印刷", mode="async", risk="high", timeout=timedelta(days=1))
def print_cards(order, request: Text) -> Text:
    raise TimeoutError

@app.chat()
def echo(chat):
    return chat.text
"""
TARGET = ("--data-directory", "purvey-data")


def get_suggested_arguments(text):
    return shlex.split(text.rpartition("purvey ")[2])


@pytest.fixture
def operator_key(purvey, tmp_path):
    """Start a server whose secrets are all in its database, as after `purvey publish`."""
    Path("service.py").write_text(SERVICE, encoding="utf-8")
    for name in ("RELAY_SECRET", "SLASHX_BOT_TOKEN"):
        assert purvey("secrets", "set", name, *TARGET, input=b"whsec_server").code == 0
    key = purvey("secrets", "add-operator", "小王", *TARGET, "--json").json()["value"]
    with create_server_starter(tmp_path) as start_server:
        start_server(env={})
        yield key


def test_suggested_commands_work_on_a_server(purvey, operator_key, monkeypatch):
    assert "--data-directory purvey-data" in purvey("orders", "list").err
    assert "add-operator YOUR-NAME --data-directory purvey-data" in purvey("orders", "list", *TARGET).err
    monkeypatch.setenv("PURVEY_OPERATOR_KEY", operator_key)

    placed = purvey("order", "print_cards", "text=名片", "--real", "--no-wait", *TARGET)
    show_arguments = get_suggested_arguments(placed.out)
    wait_until(lambda: purvey(*show_arguments, "--json").json()["held"])
    order = purvey(*show_arguments, "--json").json()
    findings = purvey("doctor", "--app", "service.py", *TARGET, "--json").json()["findings"]
    [fix] = [finding["fix"] for finding in findings if finding["check"] == "held orders"]
    listed = purvey(*get_suggested_arguments(fix)).out
    assert order["id"] in listed
    assert f"{datetime.fromtimestamp(order['created_at'], CHINA_TIMEZONE):%m-%d %H:%M:%S}" in listed

    assert purvey("chat", "echo", "你好", *TARGET).out.strip() == "你好"
    assert purvey("conversations", "list", *TARGET).code == 0
    checks = purvey("check", "--app", "service.py", *TARGET, "--json").json()["checks"]
    assert ("ping", "pass") in {(check["id"], check["status"]) for check in checks}


def test_a_database_url_in_the_environment_does_not_redirect_an_order(purvey, monkeypatch):
    monkeypatch.setenv("PURVEY_DATABASE_URL", "postgresql://shop@127.0.0.1:1/shop")
    assert "No `purvey dev` is running" in purvey("order", "get_price").err
