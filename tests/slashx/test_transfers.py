"""`chat.transfer_to_operator`, from the customer's side."""

from concurrent.futures import Future
from datetime import timedelta

import pytest

from purvey import Fail, Supplier
from purvey.admin import erasure
from purvey.backends import WeCom
from purvey.engine import conversation_service, sales
from purvey.engine.conversation_state import MAX_TURNS
from purvey.engine.ports import Unavailable
from purvey.markets.slashx.response_writer import client_disconnection
from purvey.testing import Market
from purvey.testing.chat import Conversation


@pytest.fixture
def market():
    app = Supplier(name="客服", description="客服", categories=["support"], notify=[WeCom(key="group")])
    app.agent_texts = []

    @app.chat()
    def support(chat):
        app.agent_texts.append(chat.text)
        if chat.text == "转人工":
            return chat.transfer_to_operator("请稍候。", idle_timeout=timedelta(minutes=20))
        yield "助手："
        if chat.text == "出错":
            raise Fail("无法回答")
        yield chat.text

    return Market(app, {"group": "https://bot.test/send"})


@pytest.fixture
def user(market):
    return Conversation(market, "support", wait=False)


@pytest.fixture
def operator(user):
    user.say("你好")
    run = user.say("转人工")
    assert run.text == "请稍候。"
    return run.conversation


def list_sales(market):
    return list(sales.iter_sales(market.table, sales.get_china_month(market.now())))


def test_operators_get_the_history_and_the_agent_stops_until_the_release(market, user, operator):
    run = user.say("发票开错了")
    assert (run.poll().status, market.app.agent_texts) == ("running", ["你好", "转人工"])
    operator.reply("请给我抬头。")
    operator.reply("还有税号。")
    assert run.wait().text == "请给我抬头。\n\n还有税号。" and run.charged and not run.protocol_violations
    assert [(message["role"], message["text"]) for message in operator.messages][:5] == [
        ("customer", "你好"),
        ("agent", "助手：你好"),
        ("customer", "转人工"),
        ("agent", "请稍候。"),
        ("customer", "发票开错了"),
    ]
    assert market.chat("support", "别的对话").text == "助手：别的对话"
    operator.release()
    assert user.say("谢谢").text == "助手：谢谢"
    user.say("转人工")
    assert [message["text"] for message in operator.messages][7:] == [
        "谢谢",
        "助手：谢谢",
        "转人工",
        "请稍候。",
    ]
    assert len(list_sales(market)) == 6


@pytest.mark.parametrize("is_message_lost", [False, True])
def test_the_bots_are_notified_once_without_the_customers_text(market, user, operator, is_message_lost):
    if is_message_lost:
        market.queues.pending.clear()
    user.say("在吗")
    market.run(minutes=5)
    ((_, body),) = market.posts
    assert f"https://supplier.test/desk/conversations/{operator.id}" in str(body) and "你好" not in str(body)


@pytest.mark.parametrize(
    "options", [{}, {"long_runs": False}, {"long_runs": False, "stream": False}], ids=str
)
def test_an_unanswered_turn_is_free_and_a_late_reply_opens_the_next_turn_once(market, options):
    run = market.chat("support", "转人工", **options)
    operator, unanswered = run.conversation, run.say("在吗")
    assert (unanswered.error_code, unanswered.charged, len(list_sales(market))) == ("NO_REPLY", False, 1)
    operator.reply("在的。")
    assert run.say("好").text == "在的。"
    assert not run.say("然后呢").charged


@pytest.mark.parametrize("stream", [True, False])
def test_without_long_runs_a_reply_answers_the_waiting_connection(market, user, operator, stream):
    user.long_runs, user.stream = False, stream
    reply_at = market.now() + (100 if stream else 20)

    def reply_when_due(until):
        if until >= reply_at and operator.messages[-1]["role"] == "customer":
            operator.reply("在的。")

    market.clock.on_sleep = reply_when_due
    run = user.say("在吗")
    assert (run.text, run.streamed, run.protocol_violations) == ("在的。", stream, [])


def test_a_disconnected_turn_takes_no_reply(market, user, operator):
    user.long_runs, disconnection = False, Future()
    market.clock.on_sleep = lambda _: (disconnection.set_result(None), operator.reply("在的。"))
    token = client_disconnection.set(disconnection)
    assert not user.say("在吗").charged
    client_disconnection.reset(token)
    assert user.say("还在吗").text == "在的。"


def test_the_agent_resumes_when_idle_and_the_unanswered_customer_stays_listed(market, user, operator):
    market.run(minutes=19)
    assert user.say("在吗").status == "running"
    market.run(minutes=19)
    assert operator.is_transferred
    market.run(minutes=2)
    assert user.say("营业时间").text == "助手：营业时间"
    (row,) = conversation_service.list_conversations(market.services)["conversations"]
    assert (row["status"], row["is_transferred"]) == ("waiting", False)
    operator.reply("久等了。")
    assert operator.is_transferred
    market.run(minutes=21)
    assert conversation_service.list_conversations(market.services)["conversations"] == []


@pytest.mark.parametrize(
    ("text", "ending"), [("谢谢", "助手：谢谢"), ("出错", "无法回答"), ("转人工", "请稍候。")]
)
def test_a_reply_that_is_pending_at_the_release_opens_the_agents_answer(user, operator, text, ending):
    operator.reply("已退款。")
    operator.release()
    request = user.build_request(text)
    assert (
        user.send_request(request).text == user.send_request(request).text == f"已退款。\n\n---\n\n{ending}"
    )
    assert "已退款" not in user.say("再见").wait().text


def test_a_release_or_a_later_turn_or_a_cancel_ends_a_waiting_turn_without_charge(user, operator):
    first, second = user.say("一"), user.say("二")
    assert second.cancel().status == "cancelled"
    third = user.say("三")
    operator.release()
    assert [run.wait().error_code for run in (first, third)] == ["SUPERSEDED", "RELEASED"]


def test_a_repeated_run_gets_its_own_reply_even_after_the_release(market, user, operator):
    request = user.build_request("在吗")
    user.send_request(request)
    operator.reply("在的。")
    assert user.send_request(request).text == "在的。"
    operator.release()
    assert user.send_request(request).text == "在的。"
    assert user.send_request(request | {"input": {"text": "别的"}}).http_status == 409
    assert [message["text"] for message in operator.messages].count("在吗") == 1
    assert "在吗" not in market.app.agent_texts


@pytest.mark.parametrize(
    ("history_slice", "delay_seconds", "is_resent"),
    [(slice(-2), 60, True), (slice(-2), 5, False), (slice(None), 60, False), (slice(0), 60, False)],
    ids=["lost", "in flight", "shown", "no history"],
)
def test_a_reply_is_resent_only_if_the_history_proves_it_lost(
    market, user, operator, history_slice, delay_seconds, is_resent
):
    operator.reply("在的。")
    assert user.say("在吗").text == "在的。"
    user.history = user.history[history_slice]
    market.run(seconds=delay_seconds)
    assert user.say("人呢").text == "在的。" * is_resent
    assert sum(not sale.is_confirmed for sale in list_sales(market)) == is_resent


def test_a_long_conversation_keeps_a_small_item_and_repeated_texts(market, user, operator):
    for _ in range(2 * MAX_TURNS):
        run = user.say("长" * 30_000)
        operator.reply("好的")
        market.run(minutes=1)
        assert run.poll().text == "好的"
        user.history = user.history[-2:]
    assert len(market.table.items[f"conversation#{operator.id}"].body) < 12_000
    assert conversation_service.build_view(market.services, operator.id)["next"] == 25


def test_a_poll_needs_the_turns_token(user, operator):
    run = user.say("在吗")
    run.poll_url = run.poll_url[:-4] + "0000"
    assert run.poll().http_status == 404


def test_a_failed_transfer_is_not_announced_or_charged(market, user, monkeypatch):
    def raise_unavailable(key):
        raise Unavailable("Throttled")

    monkeypatch.setattr(
        market.table, "create_unless_exists", lambda item, _: market.table.put(item, expected_version=None)
    )
    monkeypatch.setattr(market.table, "get", raise_unavailable)
    run = user.say("转人工")
    assert (run.charged, run.text) == (False, "")


def test_erasure_removes_the_conversation_and_a_repeat_does_not_restore_it(market, user, operator):
    run = user.say("我的电话是 13800000000")
    erasure.erase_customer(market.services, erasure.plan_erasure(market.services, user.user))
    assert user.send_request(run.request).error_code == "ERASED"
    assert run.poll().http_status == 404
    market.run()
    stored = repr(list(market.table.iter_rows()))
    assert not any(text in stored for text in ("13800000000", "你好", user.user, operator.id))


def test_a_conversation_expires_after_the_retention_period(market, operator):
    market.run(days=91)
    assert operator.id not in repr(list(market.table.iter_rows()))
