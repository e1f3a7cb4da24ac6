"""Signing in to the desk and out of it."""

import re

import pytest

from tests.admin.html_form import get_hidden_fields
from tests.admin.sample_supplier import (
    KEYS,
)


def test_sign_out_ends_the_session_for_a_copied_cookie_but_no_other_session(sign_in, create_browser):
    browser, other_device, copy = sign_in(), sign_in(), create_browser()
    copy.cookies.update(browser.cookies)
    assert copy.get("/desk").url.path == "/live/desk"
    browser.post("/desk/sign-out", data={"csrf_token": "from an older tab"})
    paths = [client.get("/desk").url.path for client in (browser, copy, other_device)]
    assert paths == ["/live/desk/sign-in", "/live/desk/sign-in", "/live/desk"]


def test_session_expires_on_the_server(market, sign_in):
    browser = sign_in()
    market.clock.sleep(14 * 86400 + 1)
    page = browser.get("/desk")
    assert page.url.path == "/live/desk/sign-in"
    page = browser.post("/desk/sign-in", data=get_hidden_fields(page) | {"key": KEYS["小王"]})
    assert page.url.path == "/live/desk"


@pytest.mark.parametrize("then", ["https://elsewhere.test", "//elsewhere.test", "/desk/orders/../../api"])
def test_sign_in_redirects_only_to_admin_pages(create_browser, then):
    browser = create_browser()
    values = get_hidden_fields(browser.get("/desk")) | {"key": f" {KEYS['小王']}\n", "next": then}
    response = browser.post("/desk/sign-in", data=values, follow_redirects=False)
    assert response.headers["location"] == "/live/desk"
    assert re.search("path=/live/desk;.*httponly; samesite=lax; secure", response.headers["set-cookie"])


def test_duplicate_sign_in_succeeds(create_browser):
    browser = create_browser()
    values = get_hidden_fields(browser.get("/desk")) | {"key": KEYS["小王"]}
    assert [browser.post("/desk/sign-in", data=values).url.path for _ in range(2)] == ["/live/desk"] * 2


def test_notification_link_redirects_to_its_order_after_sign_in(market, create_browser):
    browser, path = create_browser(), f"/desk/orders/{market.order('translate', text='你好').id}"
    page = browser.post("/desk/sign-in", data=get_hidden_fields(browser.get(path)) | {"key": KEYS["小王"]})
    assert page.url.path == "/live" + path
