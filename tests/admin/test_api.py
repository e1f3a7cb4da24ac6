from datetime import date, timedelta
from importlib import import_module

import pytest
from msgspec.structs import replace
from pydantic import BaseModel

from purvey.backends import Desk
from purvey.engine.ports import HttpReply, Unavailable
from tests.admin.sample_supplier import KEYS, PHONE, Text, create_client, create_gateway_app

QUOTE = {"id": "甲", "title": "标准版", "data": {"plan": "三稿"}, "price_cents": 120050}


def post_operation(api, order, operation, **body):
    return api.post(f"/api/orders/{order.id}/{operation}", json=body)


def test_each_operation_is_idempotent_and_the_timeline_names_the_operator(market, api):
    order = market.order("design", brief="标志")

    def post_twice(operation, **body):
        first, second = (
            post_operation(api, order, operation, **body),
            post_operation(api, order, operation, **body),
        )
        assert (first.status_code, second.json()) == (200, first.json())
        return second.json()

    post_twice("propose", **QUOTE)
    post_twice("propose", **QUOTE | {"id": "乙"})
    assert post_twice("withdraw", id="乙", reason="排不开")["proposals"][1]["reason"] == "排不开"
    order.select("甲")
    assert post_twice("commit")["committed"]
    link = {"type": "link", "url": "https://shop.test/1", "title": "预览"}
    post_twice("complete", output={"note": "终稿"}, proposal_id="甲", parts=[link])
    timeline = post_twice("dispute", reason="重复扣费")["timeline"]
    assert (order.output["note"], order.parts) == ("终稿", [link])
    assert [entry["what"] for entry in timeline if entry["who"] == "小王"] == [
        "proposed", "proposed", "withdrawn", "committed", "completed", "disputed",
    ]  # fmt: skip


def test_rejection_returns_code_message_and_state(market, api):
    order = market.order("translate", text="你好")
    order.cancel()
    response = post_operation(api, order, "complete", output={"text": "Hello"})
    assert response.status_code == 409
    assert response.json() == {"code": "ended", "message": response.json()["message"], "state": "cancelled"}


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"data": {"level": "标准"}}, "plan"),
        ({"deliver": {"note": 5}}, "note"),
        ({"price_cents": 12.5}, "price_cents"),
        ({"price_cents": "1200"}, "price_cents"),
        ({"price": 1200}, "price"),
        ({"data": {"plan": "三稿", "deposit_cents": "48.00"}}, "deposit_cents"),
        ({"data": {"plan": "三稿", "deposit_cents": 48.0}}, "deposit_cents"),
        ({"data": {"plan": "三稿", "deposit_cent": 4800}}, "deposit_cent"),
        ({"deliver": {"note": "终稿", "source": {"url": "https://shop.test/1", "nmae": "a"}}}, "source.nmae"),
        ({"parts": [{"type": "link"}]}, "parts"),
    ],
)
def test_body_is_validated_against_the_action_models(market, api, change, field):
    order = market.order("design", brief="标志")
    response = post_operation(api, order, "propose", **QUOTE | change)
    assert (response.status_code, response.json()["problems"][0]["field"]) == (422, field)
    assert order.proposals == []


@pytest.mark.parametrize(
    "body",
    [
        b"{",
        b"[]",
        '{"output":{"text":"你好"}}'.encode("gbk"),
        rb'{"output":{"text":"\ud83d"}}',
        b'{"output":{"a":NaN}}',
        b"[" * 100_000,
    ],
    ids=range(6),
)
def test_a_body_that_is_not_a_json_object_is_a_422(market, api, body):
    order = market.order("translate", text="你好")
    assert api.post(f"/api/orders/{order.id}/complete", content=body).status_code == 422


@pytest.mark.parametrize(("body", "published"), [({"result": "文章-7"}, 1), ({"result": None}, 1), ({}, 2)])
def test_resume_runs_the_lost_step_again_only_without_a_result(market, api, body, published):
    order = market.order("publish", text="新品")
    market.run(crash_in="publish")
    assert api.get(f"/api/orders/{order.id}").json()["lost_step"] == "publish"
    post_operation(api, order, "resume", **body)
    market.run()
    assert len(market.app.published) == published


@pytest.mark.parametrize(
    ("first", "status"), [({}, 409), ({"result": "文章-8"}, 409), ({"result": "文章-7"}, 200)]
)
def test_conflicting_result_after_a_resume_is_rejected(market, api, first, status):
    order = market.order("publish", text="新品")
    market.run(crash_in="publish")
    post_operation(api, order, "resume", **first)
    assert post_operation(api, order, "resume", result="文章-7").status_code == status
    market.run()
    assert post_operation(api, order, "resume", result="文章-7").status_code == status


def test_dismiss_discards_a_dead_lettered_callback(market, api):
    order = market.order("translate", text="你好")
    market.relay_replies.append(HttpReply(403, b""))
    post_operation(api, order, "fail", message="排不开")
    market.run()
    assert api.get(f"/api/orders/{order.id}").json()["unsent"][0]["parked"]
    assert api.post(f"/api/orders/{order.id}/dismiss").json()["tray"] == "done"


def test_pagination_returns_each_order_once_and_applies_filters(market, api):
    orders = []
    for number in range(23):
        orders.append(
            market.order("translate", text="你好") if number % 3 else market.order("design", brief="标志")
        )
        if number % 2:
            orders[-1].cancel()
        market.run(seconds=number % 2)
    orders.sort(key=lambda order: (order.record.created_at, order.id), reverse=True)

    def list_order_ids(**filters):
        order_ids, cursor = [], {}
        while cursor is not None:
            query = "".join(f"&{name}={value}" for name, value in (filters | cursor).items())  # unescaped
            page = api.get(f"/api/orders?limit=4{query}").json()
            order_ids += [row["id"] for row in page["orders"]]
            cursor = page["next"] and {"before": page["next"]}
        return order_ids

    assert list_order_ids() == [order.id for order in orders]
    assert list_order_ids(tray="waiting") == [order.id for order in orders if order.state == "working"]
    assert list_order_ids(state="cancelled", action="design") == [
        order.id for order in orders if (order.state, order.record.action) == ("cancelled", "design")
    ]


def test_an_unknown_filter_is_rejected(api):
    assert api.get("/api/orders?status=failed").json()["problems"][0]["field"] == "status"


def test_strict_model_is_validated_as_json_and_allowed_extra_fields_are_kept(market, api):
    class Booking(BaseModel, strict=True, extra="allow"):
        day: date

    options = {"mode": "async", "risk": "medium", "timeout": timedelta(days=1)}
    market.app.add_action("book", title="订座", input=Text, output=Booking, by=Desk(), **options)
    order = market.order("book", text="两位")
    post_operation(api, order, "complete", output={"day": "2027-02-01", "table": 7})
    assert order.output == {"day": "2027-02-01", "table": 7}


def test_complete_is_rejected_and_fail_works_when_the_app_cannot_be_imported(market):
    order = market.order("translate", text="你好")
    broken = replace(market.services, load_app=lambda: import_module("no_such_service"))
    api = create_client(create_gateway_app(broken), {"authorization": f"Bearer {KEYS['小王']}"})
    assert post_operation(api, order, "complete", output={"text": "Hello"}).json()["code"] == "action_removed"
    assert post_operation(api, order, "fail", message="暂停服务").json()["state"] == "failed"


def test_a_list_masks_personal_fields_and_the_order_itself_has_them(market, api):
    order = market.order("design", brief="标志", phone=PHONE)
    assert api.get("/api/orders").json()["orders"][0]["summary"] == "需求: 标志 · 电话: ***"
    assert api.get(f"/api/orders/{order.id}").json()["input"]["phone"] == PHONE


def test_outage_returns_a_retryable_503(market, api, monkeypatch):
    def raise_unavailable(key):
        raise Unavailable("The table is down")

    monkeypatch.setattr(market.table, "get", raise_unavailable)
    response = api.get("/api/orders/ord_0123456789")
    assert (response.status_code, response.json()["code"]) == (503, "unavailable")


def test_a_binding_code_binds_its_account_until_it_is_unbound(market, api):
    market.app.binding_url = "https://shop.test/bind"
    code = api.post("/api/binding-codes", json={"account": "门店/7"}).json()["code"]
    assert market.send("binding.verify", relay_uid="u_customer_1", code=code)["supplier_user_ref"] == "门店/7"
    assert api.delete("/api/bindings/门店%2F7").status_code == 204
    assert not [key for key in market.table.items if key.startswith("account#")]


def test_proposal_after_a_selection_is_stored_with_a_warning(market, api):
    order = market.order("design", brief="标志")

    def post_proposal(proposal_id):
        body = {"id": proposal_id, "title": "方案", "data": {"plan": "三稿"}}
        return api.post(f"/api/orders/{order.id}/propose", json=body).raise_for_status().json()

    assert "warning" not in post_proposal("first")
    market.run(seconds=5)
    order.select("first")
    late = post_proposal("second")
    assert (late["warning"]["code"], len(late["proposals"])) == ("already_selected", 2)
    assert "'first'" in late["warning"]["message"]
    assert "warning" not in post_proposal("first")
