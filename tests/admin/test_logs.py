"""Log content in production, and the values that must appear in neither logs nor admin responses."""

import json
import logging
from datetime import timedelta

import pytest
from msgspec.structs import replace
from pydantic import BaseModel, field_validator

from purvey import Order, Personal
from purvey.backends import Webhook, WeCom
from purvey.engine import log
from purvey.engine.ports import HttpReply
from purvey.hosts.errors import report_unexpected_error
from purvey.hosts.json_logging import JsonFormatter
from tests.admin.sample_supplier import KEYS, PHONE, Text, create_market, create_supplier

BOT = "https://bot.test/send?key=the-bots-password"


class Contacts(BaseModel):
    calls: dict[Personal[str], int] = {}
    phone: Personal[str] = ""

    @field_validator("phone")
    @classmethod
    def _reject_phone(cls, phone):
        raise ValueError(f"{phone} 是空号")


@pytest.fixture
def market():
    app = create_supplier(Webhook("https://shop.test/purvey", key="shop"), [WeCom(key="group")])

    @app.action(title="查号", mode="async", readonly=True, timeout=timedelta(hours=1), output=Contacts)
    def look_up(order: Order, request: Text):
        logging.getLogger("service").info("Looking")
        return {"phone": request.text, "calls": {request.text: "很多"}}

    market = create_market(app, group=BOT, shop="whsec_" + "A" * 32)
    market.services = replace(market.services, settings=replace(market.services.settings, local=False))
    return market


@pytest.fixture
def read_log_lines(caplog):
    caplog.set_level(logging.INFO)
    caplog.set_level(logging.ERROR, "httpx")  # the test's own client
    caplog.handler.setLevel(logging.INFO)
    caplog.handler.setFormatter(JsonFormatter())
    return lambda: [json.loads(line) for line in caplog.text.splitlines()]


def test_every_log_line_has_the_order_id_and_no_personal_data(market, api, read_log_lines):
    for url in (BOT, "https://shop.test/purvey"):  # a first attempt that succeeds is not logged
        market.http.receivers[url] = lambda *_: HttpReply(403, b"")
    order = market.order("design", brief="标志", phone=PHONE)
    order.staff.propose("甲", "甲", {"plan": "三稿"})
    order.select("甲")
    market.relay_replies.append(HttpReply(503, b""))
    api.post(f"/api/orders/{order.id}/complete", json={"output": {"note": PHONE}, "proposal_id": "甲"})
    market.run()
    assert order.state == "completed" and len(read_log_lines()) > 6
    assert {line.get("order_id") for line in read_log_lines()} == {order.id}
    assert not [text for text in (PHONE, BOT, KEYS["小王"]) if text in str(read_log_lines())]


def test_invalid_value_is_logged_by_field_name_only(market, read_log_lines):
    order = market.order("look_up", text=PHONE)
    market.run()
    assert {line.get("order_id") for line in read_log_lines()} == {order.id}
    assert "Looking" in str(read_log_lines()) and "Invalid output. calls, phone" in str(read_log_lines())
    assert PHONE not in str(read_log_lines())


def test_error_logged_by_the_lambda_adapter_has_the_order_id(market, read_log_lines):
    try:
        with log.bind_order_id("ord_0123456789"):
            raise KeyError(PHONE)
    except KeyError as error:
        report_unexpected_error(market.services, error)
    assert [line["order_id"] for line in read_log_lines()] == ["ord_0123456789"]


def test_slashx_callback_token_and_urls_are_never_exposed(market, api, sign_in, read_log_lines):
    run, browser = market.chat("translator", "你好", wait=False), sign_in()
    async_extension = run.request["extensions"]["slashxAsync"]
    secret_values = [
        async_extension["callbackToken"],
        async_extension["callbackUrl"],
        run.poll_url.rpartition("/")[2],
    ]
    order, responses, sent = f"/orders/{run.order_id}", [], []

    def reject_and_echo(url, body, headers):
        sent.append(headers["x-slashx-callback-token"])
        return HttpReply(503, json.dumps({"error": {"code": sent[-1], "message": url}}).encode())

    def collect_responses():
        pages = [
            "/desk",
            "/desk?tray=done",
            *(f"/desk{order}{operation}" for operation in ("", "/complete", "/resend")),
        ]
        responses.extend(browser.get(page).text for page in pages)
        responses.extend(api.get(path).text for path in ("/api/orders", f"/api{order}"))

    market.http.receivers[async_extension["callbackUrl"]] = reject_and_echo
    collect_responses()
    responses.append(api.post(f"/api{order}/complete", json={"output": {"text": "Hello"}}).text)
    market.run(seconds=10)
    collect_responses()
    assert sent[0] == secret_values[0] and "answer: HTTP 503" in responses[-1] and market.posts
    assert not [text for text in secret_values if text in str([responses, market.posts, read_log_lines()])]
