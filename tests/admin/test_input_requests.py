"""`order.request_input`, answered in `Market`, through the order API and on the desk."""

import base64
import json
from datetime import timedelta

import pytest
from pydantic import BaseModel

from purvey import Order
from purvey.admin import erasure
from purvey.backends import Webhook, WeCom
from purvey.orders.commands import Refused
from tests.admin.html_form import HtmlForm
from tests.admin.review_supplier import PROOF_URL, STEPS, Review, create_review_supplier
from tests.admin.sample_supplier import Quote, Text, create_market

APPROVAL = {"name": "review", "data": {"approved": True, "note": "可以印"}}


class Decision(BaseModel):
    grade: int


@pytest.fixture
def market():
    return create_market(create_review_supplier())


def place_order(market, **options):
    order = market.order("print_cards", text="张三", **options)
    market.run()
    return order


def submit_form(browser, path, form, **values):
    return browser.post(path, data=dict(form.build_entries()) | values)


def test_the_order_waits_without_executions_and_every_replay_gets_equal_input(market, api):
    order = place_order(market)
    revision = order.record.revision
    market.run(days=2)
    assert (order.record.revision, order.record.execution_count) == (revision, 1)
    assert [row["id"] for row in api.get("/api/orders?tray=waiting").json()["orders"]] == [order.id]
    request = api.get(f"/api/orders/{order.id}").json()["input_request"]
    assert (request["name"], request["parts"][0]["url"]) == ("review", PROOF_URL)
    assert request["schema"]["required"] == ["approved"]

    order.staff.submit_input("review", Review(approved=True))
    market.run()
    first, second = market.app.reviews
    assert (type(first), first, order.state) == (Review, second, "completed")


def test_the_first_valid_submission_wins(market, api):
    order = place_order(market)

    def submit_input(**changes):
        response = api.post(f"/api/orders/{order.id}/submit_input", json=APPROVAL | changes)
        return response.status_code, response.json().get("code")

    for data in ({}, {"approved": "yes"}, {"approved": True, "notes": ""}, [True]):
        assert submit_input(data=data) == (422, "invalid")
    assert submit_input(name="other") == (409, "not_requested")
    for _ in ("while open", "after the end"):
        assert submit_input() == submit_input(data={"note": "可以印", "approved": True}) == (200, None)
        assert submit_input(data={"approved": False}) == (409, "already_submitted")
        market.run()
    assert json.loads(order.output["text"]) == APPROVAL["data"]
    assert market.app.published == ["张三"]


def test_the_customer_can_cancel_a_waiting_order(market):
    order = place_order(market)
    assert order.cancel()["status"] == "cancelled"
    with pytest.raises(Refused, match="already cancelled"):
        order.staff.submit_input(**APPROVAL)
    market.run(days=7)
    assert (market.app.published, order.record.pending_input) == ([], None)


@pytest.mark.parametrize("timeout", [timedelta(seconds=30), timedelta(hours=5)])
def test_a_timeout_is_final_and_is_raised_in_every_replay(timeout):
    market = create_market(create_review_supplier(timeout=timeout))
    order = place_order(market)
    market.clock.time += timeout.total_seconds() + 1  # no worker has noticed yet
    with pytest.raises(Refused, match="timed out"):
        order.staff.submit_input(**APPROVAL)
    market.run(minutes=10)
    assert (order.output, market.app.reviews) == ({"text": "超时"}, [None, None])


def test_an_uncaught_timeout_fails_the_order_without_retries():
    market = create_market(create_review_supplier(timeout=timedelta(hours=1), catches_timeout=False))
    order = place_order(market)
    market.run(hours=2)
    assert (order.state, order.record.execution_count) == ("failed", 2)


@pytest.mark.parametrize(("model", "expected"), [(Review, '{"approved":true,"note":""}'), (Decision, "超时")])
def test_a_test_order_does_not_wait(model, expected):
    market = create_market(create_review_supplier(model))
    assert place_order(market, test=True).output == {"text": expected}


def test_a_long_run_on_slashx_waits_for_the_input(market):
    run = market.chat("printer", "李四", wait=False)
    market.run()
    run.staff.submit_input(**APPROVAL)
    market.run()
    assert (run.status, market.app.published) == ("success", ["李四"])


def test_bots_and_the_webhook_are_notified_once():
    notify = [WeCom(key="wecom"), Webhook("https://erp.test/hook", key="erp")]
    secrets = {"wecom": "https://bot.test/send?key=1", "erp": "whsec_" + base64.b64encode(bytes(32)).decode()}
    market = create_market(create_review_supplier(notify=notify), **secrets)
    order = place_order(market)
    market.run(days=1)
    (event,) = [body for _, body in market.posts if body.get("type") == "order.input_requested"]
    assert (event["data"]["id"], event["data"]["input_request"]["name"]) == (order.id, "review")
    assert sum("等待审核" in str(body) for url, body in market.posts if "bot.test" in url) == 1


def test_a_deploy_that_replaces_the_model_requests_the_input_again(market):
    class Draft(BaseModel):
        approved: bool

    market.deploy_app(create_review_supplier(Draft))
    order = place_order(market)
    Draft.__qualname__ = "Unloaded"  # a new process would not have the class
    market.deploy_app(create_review_supplier(Decision))
    with pytest.raises(Refused, match="replaced this input's model"):
        order.staff.submit_input("review", {"grade": 3})
    market.run(seconds=1)
    order.staff.submit_input("review", {"grade": 3})
    market.run()
    assert order.output == {"text": '{"grade":3}'}


def test_an_order_is_held_if_the_deployed_model_cannot_read_its_input(market):
    order = place_order(market)
    order.staff.submit_input(**APPROVAL)
    market.deploy_app(create_review_supplier(Decision))
    market.run()
    assert 'cannot read the input "review"' in order.held and market.app.published == []


def test_each_selection_requests_its_own_input(market):
    @market.app.action(mode="async_multi", proposal=Quote, output=Text, **STEPS)
    def quote_cards(order: Order, cards: Text):
        for id in "ab":
            order.propose(id, id, Quote(plan=id))

    @quote_cards.on_select
    def print_selected(order: Order, cards: Text, proposal):
        note = order.request_input("review", Review).note
        order.sleep("dry", timedelta(days=1))
        return Text(text=note)

    order = market.order("quote_cards", text="张三")
    market.run()
    for id in "ab":
        order.select(id)
        market.run(minutes=1)
        order.staff.submit_input("review", {"approved": True, "note": id})
        market.run(minutes=1)
        order.staff.withdraw("a")
    market.run(days=2)
    assert order.output["text"] == "b"


def test_a_model_defined_inside_the_action_is_refused(market):
    @market.app.action(mode="async", **STEPS)
    def hidden_model(order: Order, cards: Text) -> Text:
        class Answer(BaseModel):
            text: str

        return Text(text=order.request_input("review", Answer).text)

    order = market.order("hidden_model", text="张三")
    market.run()
    assert order.state == "failed" and "define Answer at the top level" in repr(order)


def test_the_desk_form_is_the_main_button_and_a_second_operator_is_refused(market, sign_in):
    order = place_order(market)
    path = f"/desk/orders/{order.id}/submit_input"
    first, second = sign_in(), sign_in("小李")
    page = first.get(f"/desk/orders/{order.id}").text
    assert 'submit_input">审核&lt;b&gt;样稿</a>' in page.partition("button primary")[2].partition("\n")[0]
    assert f'src="{PROOF_URL}"' in page and "&lt;i&gt;正面" in page
    first_form, second_form = HtmlForm(first.get(path).text), HtmlForm(second.get(path).text)

    assert submit_form(first, path, first_form).status_code == 422
    for _ in ("sent", "sent twice"):
        assert "已提交" in submit_form(first, path, first_form, **{"f.approved": "true"}).text
    response = submit_form(second, path, second_form, **{"f.approved": "false", "f.note": "错字"})
    assert response.status_code == 409 and "已经有人提交" in response.text and "错字" in response.text
    market.run()
    assert market.app.reviews[0].approved


def test_delivering_over_waiting_code_needs_a_confirmation(market, sign_in):
    browser, order = sign_in(), market.order("print_cards", text="张三")
    path = f"/desk/orders/{order.id}/complete"
    form = HtmlForm(browser.get(path).text)  # opened before the code began to wait
    form.set_value("f.output.text", "已手工印好")
    market.run()
    response = submit_form(browser, path, form)
    assert (response.status_code, order.state) == (409, "working")
    form = HtmlForm(response.text)
    form.find_controls("skipped_input")[0].is_checked = True
    submit_form(browser, path, form)
    assert (order.output, market.app.published) == ({"text": "已手工印好"}, [])


@pytest.mark.parametrize("padding", [0, 50_000])
def test_erasure_covers_submitted_input(market, padding):
    def is_stored():
        return "13912345678" in repr([*market.table.iter_rows(), *market.bucket.objects.values()])

    order = place_order(market)
    order.staff.submit_input("review", {"approved": True, "note": "13912345678" + "x" * padding})
    order.staff.fail("缺纸")
    market.run()
    assert is_stored()
    erasure.erase_customer(market.services, erasure.plan_erasure(market.services, order.record.customer.user))
    assert not is_stored()
