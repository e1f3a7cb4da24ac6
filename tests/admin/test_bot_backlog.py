import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from purvey.backends import DingTalk, Feishu, Slack, WeCom
from purvey.engine.bot_backlog import BacklogFullError, BotBacklog, notify_bots
from purvey.engine.ports import HttpReply
from purvey.testing.stack import Crash
from tests.admin.bots import TEXT_GETTER_BY_BOT, URL
from tests.admin.sample_supplier import create_market, create_supplier

SUCCESS = HttpReply(200, b'{"errcode":0,"code":0}')
REFUSAL = HttpReply(200, b'{"errcode":430104}')
# (message count, window in seconds), from each provider's documentation
LIMITS_BY_BOT = {WeCom: [(20, 60)], DingTalk: [(20, 60)], Feishu: [(5, 1), (100, 60)], Slack: [(1, 1)]}


def create_recording_market(bot, responses=()):
    market = create_market(create_supplier(notify=[bot]), group=URL)
    messages, remaining_responses = [], list(responses)

    def receive_message(url, body, headers):
        response = remaining_responses.pop(0) if remaining_responses else SUCCESS
        if response is Crash:
            raise Crash
        if response is SUCCESS:
            messages.append((market.clock.time, TEXT_GETTER_BY_BOT[type(bot)](json.loads(body))))
        return response

    market.http.receivers[URL] = receive_message
    return market, messages


@pytest.mark.parametrize("kind", LIMITS_BY_BOT)
def test_burst_is_combined_within_the_rate_limit_and_names_each_order_once(kind):
    market, messages = create_recording_market(kind(key="group"))
    order_ids = []
    for _ in range(40):
        order_ids += [market.order("design", brief="<标志> & @名片").id for _ in range(3)]
        market.run(seconds=0.5)
    market.run(minutes=5)
    times, texts = zip(*messages, strict=True)
    assert sorted(re.findall(r"/orders/(\w+)", "\n".join(texts))) == sorted(order_ids)
    assert len(texts) < 30
    assert max(len(text.encode()) for text in texts) <= kind.limits.max_bytes
    for count, seconds in LIMITS_BY_BOT[kind]:
        assert all(later - earlier >= seconds for earlier, later in zip(times, times[count:], strict=False))


def test_orders_wait_in_their_outbox_while_the_backlog_is_full():
    market, messages = create_recording_market(WeCom(key="group"))
    order_ids = [market.order("design", brief="标志" * 30).id for _ in range(250)]
    market.run(seconds=0.1)
    assert any(message[0] > market.now() + 30 for message in market.queues.pending)
    notify_bots(market.services, "告警")
    market.run(minutes=20)
    text = "\n".join(text for _, text in messages)
    assert sorted(re.findall(r"/orders/(\w+)", text)) == sorted(order_ids) and "告警" in text


def test_concurrent_hosts_share_one_limit():
    market, _ = create_recording_market(DingTalk(key="group"))

    def reserve_send(number):
        return BotBacklog(market.services, "group", DingTalk.limits).reserve_or_append(str(number), "文本")

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(reserve_send, range(20))) == DingTalk.limits.burst_count


def test_text_is_localized_and_truncated_in_the_middle():
    market, messages = create_recording_market(WeCom(key="group", language="en"))
    notify_bots(market.services, {"zh": "告警", "en": "Alarm " + "@长" * 5000 + " https://a.test/desk"})
    market.run(seconds=1)
    ((_, text),) = messages
    assert (
        text.startswith("Alarm ＠长") and text.endswith(" https://a.test/desk") and len(text.encode()) <= 2048
    )


@pytest.mark.parametrize("fault", [Crash, HttpReply(503, b""), HttpReply(200, b'{"errcode":410100}'), None])
def test_text_survives_a_crash_a_failure_or_a_lost_queue_message(fault):
    market, messages = create_recording_market(DingTalk(key="group"), [fault] if fault else [])
    notify_bots(market.services, "转人工")
    if fault is None:
        market.queues.pending.clear()
    market.run(minutes=15)
    assert [text for _, text in messages] == ["转人工"]


def test_rate_limit_response_pauses_other_orders_too():
    market, messages = create_recording_market(DingTalk(key="group"), [HttpReply(200, b'{"errcode":410100}')])
    started_at = market.now()
    market.order("design", brief="甲")
    market.order("design", brief="乙")
    market.run(minutes=15)
    assert messages[0][0] >= started_at + 600
    assert "".join(text for _, text in messages).count("/orders/") == 2


def test_refused_texts_raise_an_alarm_and_are_retried_singly_after_later_texts():
    market, messages = create_recording_market(DingTalk(key="group"), [REFUSAL])
    for texts in ("甲乙", "丙"):
        for text in texts:
            notify_bots(market.services, text)
        market.run(seconds=10)
    market.run(minutes=5)
    assert [text for _, text in messages] == ["丙", "甲", "乙"]
    assert market.metrics.values["HandlerErrors"] == [1]


def test_text_that_is_always_refused_is_dropped_after_three_days():
    market, _ = create_recording_market(DingTalk(key="group"), [REFUSAL] * 100)
    notify_bots(market.services, "甲")
    market.run(hours=72)
    assert "bot#group" in market.table.due_at
    market.run(hours=8)
    assert "bot#group" not in market.table.due_at


@pytest.mark.parametrize("bot_keys", [("group", "unset"), ("unset", "group")])
def test_full_backlog_neither_repeats_nor_drops_a_transfer_notification_in_another_bot(bot_keys):
    app = create_supplier(notify=[WeCom(key=key) for key in bot_keys])
    app.add_agent("support", lambda chat: chat.transfer_to_operator())
    market = create_market(app, group=URL)
    full_backlog = BotBacklog(market.services, "unset", WeCom.limits)
    for text in ("长" * 600, "短"):
        with pytest.raises(BacklogFullError):
            for index in range(1000):
                full_backlog.append_text(f"{len(text)}-{index}", text)
    market.chat("support", "转人工")
    market.run(minutes=10)
    assert ["有客户转人工" in body["text"]["content"] for _, body in market.posts] == [True]


def test_backlog_is_bounded_and_is_discarded_with_its_bot():
    market, messages = create_recording_market(WeCom(key="group"))
    with pytest.raises(BacklogFullError):
        for _ in range(100):
            notify_bots(market.services, "长" * 600)
    market.app.notify = ()
    market.run(minutes=1)
    assert messages == [] and "bot#group" not in market.table.due_at
