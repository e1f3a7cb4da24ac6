"""A SlashX request waiting on its order, when its process crashes or the bucket is unavailable."""

from datetime import timedelta

import pytest

from purvey import Fail, Retry
from purvey.backends import Desk
from purvey.engine.operator_service import OperatorService
from purvey.engine.ports import Unavailable
from purvey.testing import Refused
from purvey.testing.chat import Conversation
from purvey.testing.stack import Crash
from tests.sample_supplier import ASYNC, MULTI, STEPS, Text, create_job_market, get_only_order

LARGE = "长" * 50_000


def create_chat_market(function=None, *, long_runs=False, stream=False, **options):
    market, action = create_job_market(function, **options)
    action.chat(name="job")(lambda chat: Text(text=chat.text))
    return market, action, Conversation(market, "job", long_runs=long_runs, stream=stream)


def crash_while_waiting(market, conversation):
    def raise_crash(until):
        raise Crash

    original_hook, market.clock.on_sleep = market.clock.on_sleep, raise_crash
    assert not conversation.say("好").charged
    market.clock.on_sleep = original_hook
    assert get_only_order(market).state == "working"


@pytest.mark.parametrize(("stream", "timeout_seconds"), [(False, 50), (True, 300)])
def test_order_of_a_crashed_request_is_cancelled_once_its_user_is_refunded(stream, timeout_seconds):
    market, _, conversation = create_chat_market(by=Desk(), stream=stream, **ASYNC)
    crash_while_waiting(market, conversation)
    market.clock.time += timeout_seconds + 1
    with pytest.raises(Refused, match="refunded"):
        OperatorService(market.services, "小王").commit(get_only_order(market).id)
    market.run(minutes=2)
    assert (get_only_order(market).state, get_only_order(market).cancel.reason) == ("cancelled", "expired")


@pytest.mark.parametrize(
    "delay",
    [
        lambda market, order: order.sleep("draft", timedelta(seconds=55)),
        lambda market, order: order.step("draft", lambda: market.clock.sleep(55)),
    ],
    ids=["between executions", "within an execution"],
)
def test_irreversible_code_does_not_begin_for_a_user_who_was_refunded(delay):
    published = []

    def job(order, input):
        delay(market, order)
        order.once("publish", lambda: published.append(1))
        return input

    market, _, conversation = create_chat_market(job, **STEPS)
    crash_while_waiting(market, conversation)
    market.run()
    assert (published, get_only_order(market).state) == ([], "cancelled")


def test_long_run_is_not_limited_by_the_connection_timeout():
    _, _, conversation = create_chat_market(
        lambda order, input: order.sleep("draft", timedelta(minutes=20)) or input, long_runs=True, **STEPS
    )
    assert conversation.say("好").charged


def test_withdrawal_of_the_last_proposal_returns_the_reason_and_refunds_the_user():
    _, action, conversation = create_chat_market(
        lambda order, need: order.propose("a", "方案甲", Text()), **MULTI
    )

    @action.on_select
    def book(order, need, proposal):
        raise Fail("对方没空")

    (card,) = conversation.say("找人").response["messages"][0]["content"]["cards"]
    run = conversation.say(card["actions"][0]["value"])
    assert (run.charged, run.error_message) == (False, "这个方案已撤回：对方没空。如有其他方案，可以另选。")


def test_repeat_of_a_running_sync_order_gets_no_poll_url_for_a_deletable_record():
    repeats = []

    def repeat_request_then_retry(order, input):
        def delete_first_order(until):
            market.table.items.clear()  # simulates the first request's Retry

        market.clock.on_sleep = delete_first_order
        repeats.append(conversation.send_request(request))
        raise Retry

    market, _, conversation = create_chat_market(repeat_request_then_retry, long_runs=True)
    conversation.wait = False
    request = conversation.build_request("好")
    conversation.send_request(request)
    assert (repeats[0].status, repeats[0].error_code) == ("error", "TEMPORARY")


@pytest.mark.parametrize(("failures", "code"), [(2, None), (99, "UNFINISHED")])
def test_failed_result_reads_are_retried_and_then_reported_as_unfinished(failures, code):
    market, _, conversation = create_chat_market(lambda order, input: Text(text=LARGE), **ASYNC)
    get, errors = market.bucket.get_many, [Unavailable("throttled")] * failures

    def get_with_failures(keys):
        if errors:
            raise errors.pop()
        return get(keys)

    market.bucket.get_many = get_with_failures
    run = conversation.say("好")
    assert (run.charged, run.error_code, get_only_order(market).state) == (code is None, code, "completed")
