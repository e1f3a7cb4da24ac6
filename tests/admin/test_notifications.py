import json
import logging
from urllib.parse import parse_qs, urlsplit

import pytest

from purvey import DefinitionError
from purvey.backends import DingTalk, Feishu, Slack, WeCom
from purvey.backends.bot_apis import build_bot_request
from purvey.engine.ports import HttpReply
from tests.admin.bots import TEXT_GETTER_BY_BOT, URL
from tests.admin.sample_supplier import PHONE, create_market, create_supplier


def create_market_with_bot(bot):
    return create_market(create_supplier(notify=[bot]), group=URL)


@pytest.mark.parametrize("kind", TEXT_GETTER_BY_BOT)
def test_new_order_notification_is_masked_and_has_no_mentions(kind):
    market = create_market_with_bot(kind(key="group"))
    order = market.order("design", brief='<!all> <at user_id="all">\n标志', budget_cents=150000, phone=PHONE)
    market.run()
    ((url, body),) = market.posts
    heading, summary, link = TEXT_GETTER_BY_BOT[kind](body).split("\n")
    assert (url, heading) == (URL, "[Purvey] 新订单：品牌设计")
    assert summary.endswith("标志 · 预算：¥1,500.00 · 电话：***") and "<" not in summary
    assert link == f"https://supplier.test/desk/orders/{order.id}"
    assert order.record.timeline[-1].event_type == "sent"


def test_held_orders_and_selections_send_notifications():
    market = create_market_with_bot(WeCom(key="group", language="en"))
    market.order("publish", text="𠮷" * 20_000)
    market.run(crash_in="publish")
    order = market.order("design", brief="标志")
    order.staff.propose("甲", "标准版", {"plan": "三稿"}, price_cents=120050)
    order.select("甲")
    market.run()
    texts = [body["text"]["content"] for _, body in market.posts]
    assert texts[1].startswith("[Purvey] Held, and needs a person: 发布文章\nThe code was cut off")
    assert "please deliver: 品牌设计\n¥1,200.50" in texts[3]
    assert max(len(text.encode()) for text in texts) <= 2048


def test_feishu_and_dingtalk_signatures_match_reference_values():
    # The expected values are from `openssl dgst -sha256 -hmac`.
    _, body = build_bot_request("feishu", URL, "SEC123", "你好", 1_800_000_000)
    assert (body["timestamp"], body["sign"]) == ("1800000000", "BSlq9zlQHOi4nI0BHdvGnMZEEp60r5CvxpBiH+xwsx8=")
    url, _ = build_bot_request("dingtalk", URL, "SEC123", "你好", 1_800_000_000)
    assert parse_qs(urlsplit(url).query) == {
        "key": ["the-bots-password"],
        "timestamp": ["1800000000000"],
        "sign": ["VdaF2rBvqsj7gP+i4bKai93s1fiQ0T5Nq4DYwpgA1CI="],
    }


def test_signing_bot_retries_until_its_secret_is_set():
    market = create_market_with_bot(Feishu(key="group", signing_key="group_sign"))
    market.order("translate", text="你好")
    market.run(minutes=1)
    assert market.posts == []
    market.secrets["group_sign"] = "SEC123"
    market.run()
    assert "sign" in market.posts[0][1]


@pytest.mark.parametrize(
    ("kind", "status", "body", "outcome", "pause"),
    [
        (WeCom, 200, {"errcode": 45009, "errmsg": "api freq out of limit"}, "send_failed", 60),
        (WeCom, 200, {"errcode": -1, "errmsg": "system busy"}, "send_failed", 0),
        (WeCom, 200, {"errcode": 93000, "errmsg": f"invalid webhook url {URL}"}, "parked", 0),
        (WeCom, 200, {"errcode": 93004, "errmsg": "robot disabled"}, "parked", 0),
        (WeCom, 200, "<html>", "parked", 0),
        (WeCom, 502, "<html>", "send_failed", 0),
        (Feishu, 200, {"code": 11232, "msg": "frequency limited"}, "send_failed", 60),
        (Feishu, 200, {"code": 19021, "msg": "sign match fail"}, "parked", 0),
        (DingTalk, 200, {"errcode": 410100, "errmsg": "send too fast"}, "send_failed", 600),
        (DingTalk, 200, {"errcode": 310000, "errmsg": "sign not match"}, "parked", 0),
        (DingTalk, 200, {"errcode": 400013, "errmsg": "群已被解散"}, "parked", 0),
        (DingTalk, 200, {"errcode": 400106, "errmsg": "机器人不存在"}, "parked", 0),
        (DingTalk, 200, {"errcode": 430101, "errmsg": "含有不安全的外链"}, "parked", 0),
        (DingTalk, 200, {"errcode": 430104, "errmsg": "含有不合适的内容"}, "parked", 0),
        (Slack, 429, "rate_limited", "send_failed", 30),
        (Slack, 404, "no_service", "parked", 0),
    ],
)
def test_error_response_is_retried_or_dead_lettered_by_code(kind, status, body, outcome, pause, caplog):
    market = create_market_with_bot(kind(key="group"))
    text = body if isinstance(body, str) else json.dumps(body)
    market.http.receivers[URL] = lambda *_: HttpReply(
        status, text.encode(), {"retry-after": "30"} if pause else {}
    )
    with caplog.at_level(logging.INFO):
        order = market.order("design", brief="标志", phone=PHONE)
        market.run(seconds=0.1)
    entry, (event,) = order.record.timeline[-1], order.record.outbox
    assert entry.event_type == outcome
    assert pause <= event.due_at - event.at < pause + 2
    assert "the-bots-password" not in entry.detail + caplog.text and PHONE not in caplog.text


def test_failing_notification_does_not_delay_a_relay_callback():
    market = create_market_with_bot(WeCom(key="group"))
    market.http.receivers[URL] = lambda *_: HttpReply(503, b"")
    order = market.order("translate", text="你好")
    market.run(minutes=10)
    order.staff.complete({"text": "Hello"})
    market.run(seconds=0.001)
    assert [event["type"] for event in order.callbacks] == ["completed"]
    assert [event.destination for event in order.record.outbox] == ["notice:group"]


def test_bot_url_in_source_code_is_rejected():
    with pytest.raises(DefinitionError, match="purvey secrets set wecom"):
        WeCom(key=URL)
