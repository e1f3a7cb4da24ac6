"""What the lists and the order view report about waiting, overdue and undelivered orders."""

import pytest

from purvey.backends import WeCom
from purvey.engine.ports import HttpReply, Unavailable
from purvey.engine.reconciler import reconcile_due_items
from purvey.engine.services import Invocation
from purvey_cli.commands.orders.client import format_status
from tests.admin.sample_supplier import create_market, create_supplier

BOT_URL = "https://bot.test/send"


def list_status_group(api, status_group, **parameters):
    return api.get("/api/orders", params={"tray": status_group, **parameters}).json()


def list_ids(api, status_group):
    return [order["id"] for order in list_status_group(api, status_group)["orders"]]


def create_dead_letter(market):
    order = market.order("translate", text="你好")
    market.relay_replies.append(HttpReply(403, b""))
    order.staff.complete({"text": "Hello"})
    market.run(seconds=1)
    return order


class TestBrokenBot:
    @pytest.fixture
    def market(self):
        market = create_market(create_supplier(notify=[WeCom(key="wecom")]), wecom=BOT_URL)
        reply = HttpReply(200, b'{"errcode": 93000, "errmsg": "invalid webhook url"}')
        market.http.receivers[BOT_URL] = lambda *request: reply
        return market

    def test_order_stays_in_waiting_and_is_also_undelivered(self, market, api, sign_in):
        order = market.order("translate", text="你好")
        market.run(seconds=60)
        assert list_ids(api, "waiting") == list_ids(api, "undelivered") == [order.id]
        assert format_status(api.get(f"/api/orders/{order.id}").json()) == "working, waiting, undelivered"
        page = sign_in().get("/desk").text
        assert "93000 invalid webhook url（请检查群机器人的地址）" in page
        assert (
            '<span class="tag waiting">1</span>' in page and '<span class="tag undelivered">1</span>' in page
        )

    def test_waiting_orders_are_paged_without_reading_ended_undelivered_ones(self, market, api):
        orders = []
        for _ in range(8):
            orders.append(market.order("translate", text="你好"))
            market.run(seconds=60)
        for order in orders[3:]:
            order.staff.fail("排不开")
        list_by_status_group, read_keys = market.table.list_by_status_group, set()

        def record_keys(*arguments, **options):
            entries = list_by_status_group(*arguments, **options)
            read_keys.update(key for key, _ in entries)
            return entries

        market.table.list_by_status_group = record_keys
        first_page = list_status_group(api, "waiting", limit=2)
        second_page = list_status_group(api, "waiting", limit=2, before=first_page["next"])
        listed_ids = [order["id"] for order in first_page["orders"] + second_page["orders"]]
        assert (listed_ids, second_page["next"]) == ([order.id for order in orders[2::-1]], None)
        assert read_keys == {f"order#{order.id}" for order in orders[:3]}
        assert list_ids(api, "undelivered") == [order.id for order in reversed(orders)]
        assert len(api.get("/api/orders", params={"state": "working"}).json()["orders"]) == 3


def test_retried_message_is_marked_with_the_reply(market, api, sign_in):
    order = market.order("translate", text="你好")
    market.relay_replies += [HttpReply(503, b"")] * 9
    order.staff.complete({"text": "Hello"})
    market.run(seconds=2)
    (row,) = list_status_group(api, "done")["orders"]
    assert (row["unsent"][0]["reply"], format_status(row)) == ("HTTP 503", "completed, retrying")
    page = sign_in().get("/desk?tray=done").text
    assert "消息重试中" in page and "交付结果：HTTP 503" in page


def test_open_order_past_its_timeout_is_overdue(market, api, sign_in):
    order = market.order("translate", text="你好")
    assert not list_status_group(api, "waiting")["orders"][0]["is_overdue"]
    market.clock.sleep(2 * 86400 + 1)
    assert format_status(list_status_group(api, "waiting")["orders"][0]) == "working, waiting, overdue"
    assert "已超期" in sign_in().get("/desk").text
    order.staff.complete({"text": "Hello"})
    assert not api.get(f"/api/orders/{order.id}").json()["is_overdue"]


def test_order_shows_deliver_content_file_name_and_cancel_reason(market, api, sign_in):
    order = market.order("design", brief="标志")
    source = {"url": "https://pan.test/%E7%BB%88%E7%A8%BF.zip?pwd=1"}
    order.staff.propose("甲", "甲", {"plan": "三稿"}, deliver={"note": "现成的", "source": source})
    order.cancel()
    assert api.get(f"/api/orders/{order.id}").json()["proposals"][0]["deliver"]["note"] == "现成的"
    page = sign_in().get(f"/desk/orders/{order.id}").text
    assert "现成的" in page and ">终稿.zip</a>" in page and "取消原因</dt><dd>客户取消" in page


@pytest.mark.parametrize("operation", ["resend", "dismiss"])
def test_operation_deletes_only_its_own_dead_letter(market, api, operation):
    resolved, unresolved = create_dead_letter(market), create_dead_letter(market)
    api.post(f"/api/orders/{resolved.id}/{operation}").raise_for_status()
    assert [message.body.order_id for message in market.queues.dead_letters] == [unresolved.id]


def test_reconciler_deletes_a_dead_letter_that_the_operation_could_not(market, api, monkeypatch):
    def raise_unavailable(*arguments, **options):
        raise Unavailable("The queue is down")

    order = create_dead_letter(market)
    with monkeypatch.context() as patch:
        patch.setattr(market.queues, "delete_dead_letters", raise_unavailable)
        api.post(f"/api/orders/{order.id}/dismiss").raise_for_status()
    assert len(market.queues.dead_letters) == 1
    reconcile_due_items(market.services, Invocation(market.clock.now() + 55))
    assert market.queues.dead_letters == []


@pytest.mark.parametrize("path", ["//elsewhere.test", "https://elsewhere.test", "/../api"])
def test_back_link_stays_on_the_desk(market, sign_in, path):
    order = market.order("translate", text="你好")
    page = sign_in().get(f"/desk/orders/{order.id}", params={"back": path})
    assert 'class="back" href="/live/desk?tray=waiting"' in page.text
