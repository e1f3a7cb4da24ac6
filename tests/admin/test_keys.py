"""Authentication of every route, with each kind of invalid key or session."""

import pytest

from purvey.admin.api import create_order_api
from purvey.admin.operation_specs import OPERATIONS
from purvey.admin.operators import build_operator_entry
from purvey.supplier.errors import UsageError
from tests.admin.html_form import get_hidden_fields
from tests.admin.sample_supplier import KEYS

API_ROUTES = [
    ("GET", "/api/orders"),
    ("GET", "/api/orders/{id}"),
    *[("POST", f"/api/orders/{{id}}/{operation}") for operation in OPERATIONS],
    ("GET", "/api/sales"),
    ("GET", "/api/sales/export"),
    ("DELETE", "/api/customers/{id}"),
    ("GET", "/api/conversations"),
    ("GET", "/api/conversations/{id}"),
    ("POST", "/api/conversations/{id}/reply"),
    ("POST", "/api/conversations/{id}/release"),
    ("POST", "/api/binding-codes"),
    ("DELETE", "/api/bindings/{account}"),
    ("GET", "/api/openapi.json"),
]
PAGE_ROUTES = [
    ("GET", "/desk"),
    ("GET", "/desk?q={id}"),
    ("GET", "/desk/orders/{id}"),
    *[
        ("GET", f"/desk/{page}")
        for page in ("sales", "sales/export", "customers", "customers?id=u_market_customer")
    ],
    ("GET", "/desk/conversations"),
    *[(method, "/desk/conversations/{id}") for method in ("GET", "POST")],
    *[(method, "/desk/customers/erase?id=u_market_customer") for method in ("GET", "POST")],
    *[(method, f"/desk/orders/{{id}}/{operation}") for operation in OPERATIONS for method in ("GET", "POST")],
]


def revoke_operator(market, name):
    del market.secrets[f"operator:{name}"]
    market.run(seconds=10)


def test_route_list_covers_every_api_route(market):
    paths = create_order_api(market.services, str, str).openapi()["paths"]
    assert {(method.upper(), path) for path in paths for method in paths[path]} == set(API_ROUTES[:-1])


@pytest.mark.parametrize("key", ["missing", "empty", "wrong", "its stored hash", "revoked", "none exists"])
def test_every_api_route_rejects_an_invalid_key(market, api, key):
    order = market.order("translate", text="你好")
    assert api.get("/api/orders").status_code == 200
    if key == "missing":
        del api.headers["authorization"]
    elif key in ("revoked", "none exists"):
        for name in KEYS if key == "none exists" else ["小王"]:
            revoke_operator(market, name)
    else:
        sent = {"empty": "", "wrong": "pvk_wanh", "its stored hash": market.secrets["operator:小王"]}[key]
        api.headers["authorization"] = f"Bearer {sent}"
    before = dict(market.table.items)
    for method, path in API_ROUTES:
        response = api.request(method, path.format(id=order.id, account="a"), content=b"{not even JSON")
        assert (response.status_code, response.json()["code"]) == (401, "unauthorized"), path
    assert market.table.items == before


@pytest.mark.parametrize("session", ["missing", "wrong key", "signed out", "revoked", "reissued"])
def test_every_page_rejects_an_invalid_session(market, create_browser, sign_in, session):
    order = market.order("translate", text="客户的原文")
    browser = create_browser() if session in ("missing", "wrong key") else sign_in("小王")
    token = get_hidden_fields(browser.get("/desk"))
    if session == "wrong key":
        assert "密钥不正确" in browser.post("/desk/sign-in", data=token | {"key": "pvk_wanh"}).text
    elif session == "signed out":
        browser.post("/desk/sign-out", data=token)
    elif session != "missing":
        revoke_operator(market, "小王")
    if session == "reissued":
        market.secrets.update([build_operator_entry("小王", "pvk_new")])
        market.run(seconds=10)
    before = dict(market.table.items)
    for method, path in PAGE_ROUTES:
        page = browser.request(method, path.format(id=order.id), data=token | {"f.message": "不做了"})
        assert page.status_code == 401 or page.url.path == "/live/desk/sign-in", path
        assert "操作员密钥" in page.text and "客户的原文" not in page.text
    assert market.table.items == before


def test_revoking_one_operator_leaves_the_others(market, sign_in):
    browser = sign_in("小李")
    revoke_operator(market, "小王")
    assert browser.get("/desk", follow_redirects=False).status_code == 200


def test_page_session_does_not_authenticate_the_api(sign_in):
    assert sign_in().get("/api/orders").status_code == 401


def test_pages_return_503_without_a_session_key(market, create_browser):
    del market.secrets["SESSION_KEY"]
    market.run(seconds=10)
    page = create_browser().get("/desk")
    assert page.status_code == 503 and "purvey secrets set SESSION_KEY" in page.text


@pytest.mark.parametrize("name", ["", "relay", "Purvey", "小 王", "notice:x", "a" * 33])
def test_reserved_or_malformed_operator_name_is_rejected(name):
    with pytest.raises(UsageError, match="cannot name an operator"):
        build_operator_entry(name, "key")
