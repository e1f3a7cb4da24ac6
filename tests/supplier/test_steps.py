"""What happens when the supplier's code pauses, raises or crashes."""

import asyncio
import sys
from contextlib import suppress
from datetime import date, timedelta

import pytest

from purvey import Fail, Retry
from purvey.testing import Refused
from tests.sample_supplier import (
    ASYNC,
    MULTI,
    STEPS,
    Text,
    create_job_market,
    list_callback_types,
    raise_error,
)


def create_publisher_market(calls, failing_step=None):
    def record_call(name):
        calls.append(name)
        if name == failing_step:
            raise ConnectionError("连不上")
        return name

    def job(order, input):
        order.step("upload", lambda: record_call("upload"))
        published = order.once("publish", lambda: record_call("publish"))
        order.step("notify", lambda: record_call("notify"))
        return Text(text=published)

    return create_job_market(job, **STEPS)[0]


@pytest.mark.parametrize(
    ("crash_in", "expected_calls", "state"),
    [
        ("upload", "upload upload publish notify", "completed"),
        ("publish", "upload publish", "working"),
        ("notify", "upload publish notify notify", "completed"),
        ("job", "upload publish notify", "completed"),
    ],
)
def test_after_a_crash_steps_run_again_but_once_does_not(crash_in, expected_calls, state):
    calls = []
    market = create_publisher_market(calls)
    order = market.order("job")
    market.run(crash_in=crash_in)
    assert (" ".join(calls), order.state, bool(order.held)) == (expected_calls, state, state == "working")


@pytest.mark.parametrize(
    ("failing_step", "attempt_count", "cancel", "final_state"),
    [
        ("upload", 6, "cancel_failed", "failed"),
        ("publish", 1, "cancel_failed", "held"),
        ("notify", 6, "cancel_failed", "held"),
    ],
)
def test_code_that_keeps_raising_fails_before_the_commit_and_is_held_after_it(
    failing_step, attempt_count, cancel, final_state
):
    calls = []
    market = create_publisher_market(calls, failing_step)
    order = market.order("job")
    market.run()
    assert (calls.count(failing_step), "held" if order.held else order.state) == (attempt_count, final_state)
    assert order.cancel()["status"] == cancel
    assert order.poll()["status"] == ("pending" if order.held else "failed")
    assert "连不上" not in f"{order.poll()} {order.held}"
    assert any(
        "ConnectionError at test_steps.py" in e.detail and "连不上" in e.detail for e in order.record.timeline
    )


@pytest.mark.parametrize(("result", "publishes", "text"), [(("找回的",), 1, "找回的"), ((), 2, "publish")])
def test_operator_resumes_a_held_step_with_its_result_or_runs_it_again(result, publishes, text):
    calls = []
    market = create_publisher_market(calls)
    order = market.order("job")
    market.run(crash_in="publish", days=20)
    assert market.metrics.values["HeldOrders"][-1] == 1
    for _ in range(2):
        order.staff.resume(*result)
    market.run()
    assert (calls.count("publish"), order.output) == (publishes, {"text": text})


def test_a_resume_meant_for_an_earlier_hold_is_refused():
    market = create_publisher_market([], "publish")
    order = market.order("job")
    market.run()
    execution_count = order.record.execution_count
    order.staff.resume(runs=execution_count)
    market.run()
    with pytest.raises(Refused, match="held again"):
        order.staff.resume(runs=execution_count)


@pytest.mark.parametrize(
    ("fault", "readonly_execution_count"), [(lambda: 1 / 0, 6), (sys.exit, 6), (lambda: "not a model", 1)]
)
@pytest.mark.parametrize(("readonly", "final_state"), [(True, "failed"), (False, "held")])
def test_read_only_action_fails_after_retries_and_plain_code_is_held_immediately(
    fault, readonly_execution_count, readonly, final_state
):
    executions = []
    market, _ = create_job_market(
        lambda order, input: executions.append(1) or fault(), **ASYNC, readonly=readonly
    )
    order = market.order("job")
    market.run()
    assert ("held" if order.held else order.state) == final_state
    assert len(executions) == (readonly_execution_count if readonly else 1)


def test_an_error_inside_once_cannot_be_swallowed():
    def job(order, input):
        with suppress(Exception):
            order.once("pay", lambda: 1 / 0)
        return input

    market, _ = create_job_market(job, **STEPS)
    order = market.order("job")
    market.run()
    assert 'step "pay"' in order.held


@pytest.mark.parametrize(
    ("job", "options", "cancel"),
    [
        (lambda order, input: raise_error(Retry(timedelta(hours=1))), ASYNC, "cancelled"),
        (lambda order, input: order.once("pay", lambda: raise_error(Retry())), STEPS, "cancelled"),
        (
            lambda order, input: [order.once("a", int), order.once("b", lambda: raise_error(Retry()))],
            STEPS,
            "cancel_failed",
        ),
    ],
)
def test_retry_undoes_only_that_attempts_commit(job, options, cancel):
    market, _ = create_job_market(job, **options)
    order = market.order("job")
    market.run(minutes=30)
    assert (order.held, order.cancel()["status"]) == (None, cancel)


def test_fail_inside_once_ends_the_order_with_a_message_valid_for_relay():
    market, _ = create_job_market(
        lambda order, input: order.once("pay", lambda: raise_error(Fail("\ud83d" + "长" * 3000))), **STEPS
    )
    order = market.order("job")
    market.run()
    assert order.callbacks[0]["error"] == {"code": "not_available", "message": "?" + "长" * 1999}


def test_results_are_equal_on_the_first_execution_and_on_replay():
    observed_results = []

    def job(order, input):
        observed_results.append(order.step("a", lambda: {1: (date(2027, 1, 2), Text()), "none": None}))
        order.sleep("rest", timedelta(hours=1))
        return input

    market, _ = create_job_market(job, **STEPS)
    order = market.order("job")
    market.run(minutes=59)
    assert order.state == "working"
    market.run(minutes=3)
    assert observed_results == [{"1": ["2027-01-02", {"text": "你好"}], "none": None}] * 2
    assert order.state == "completed"


def test_wait_polls_again_after_none_or_an_error():
    poll_results = [None, *[ZeroDivisionError()] * 10, "好了"]

    def poll_status():
        answer = poll_results.pop(0)
        return raise_error(answer) if isinstance(answer, Exception) else answer

    market, _ = create_job_market(
        lambda order, input: Text(text=order.wait("live", poll_status, every=timedelta(seconds=30))), **STEPS
    )
    order, start = market.order("job"), market.clock.now()
    market.run()
    assert (order.output, order.record.ended_at - start) == ({"text": "好了"}, 330)


@pytest.mark.parametrize(
    ("job", "options", "expected_hint"),
    [
        (lambda order, input: order.step("a", int), ASYNC, "needs steps=True"),
        (lambda order, input: [order.step("a", int), order.step("a", int)], STEPS, "used twice"),
        (lambda order, input: order.step("a", 5), STEPS, "write lambda:"),
        (lambda order, input: order.step("a", lambda: order.step("b", int)), STEPS, "inside the step 'a'"),
        (lambda order, input: order.step("a", object), STEPS, "It is not JSON"),
        (lambda order, input: order.sleep("a", 5), STEPS, "takes a timedelta"),
        (lambda order, input: [order.step(str(n), int) for n in range(501)], STEPS, "500 steps at most"),
        (lambda order, input: order.progress(50), ASYNC, "from 0 to 1"),
        (lambda order, input: order.propose("a", "甲", Text()), ASYNC, "async_multi"),
        (
            lambda order, input: order.propose("a", "甲", Text(), price_cents=9.9),
            MULTI,
            "price_cents: Expected `int",
        ),
        (lambda order, input: [order.propose(str(n), "甲", Text()) for n in range(51)], MULTI, "At most 50"),
        (lambda order, input: raise_error(Fail("无", "temporary")), ASYNC, "raise Retry()"),
        (lambda order, input: Text(text="大" * 350_000), ASYNC, "Attach large content"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_misuse_is_explained_in_the_timeline(job, options, expected_hint):
    market, _ = create_job_market(job, **options)
    order = market.order("job")
    market.run(seconds=1)
    assert any(expected_hint in entry.detail for entry in order.record.timeline), order
    assert order.state != "completed"


def test_async_functions_work_with_async_steps():
    async def upload():
        await asyncio.sleep(0)
        return "草稿"

    async def job(order, input):
        await asyncio.sleep(0)
        draft = order.step("upload", upload)
        order.sleep("rest", timedelta(seconds=5))
        return Text(text=draft)

    market, _ = create_job_market(job, **STEPS)
    order = market.order("job")
    market.run()
    assert order.output == {"text": "草稿"}


def test_long_execution_continues_in_a_new_invocation_before_its_next_step():
    remaining_seconds = []

    def job(order, input):
        order.step("slow", lambda: market.clock.sleep(850))
        order.once("publish", lambda: remaining_seconds.append(order.deadline - market.clock.now()))
        return input

    market, _ = create_job_market(job, **STEPS)
    market.order("job")
    market.run()
    assert remaining_seconds == [897]


def test_hand_over_delegates_the_order_to_an_operator():
    market, _ = create_job_market(lambda order, input: order.hand_over(), **ASYNC)
    order = market.order("job")
    market.run()
    assert (order.record.status_group, order.poll()) == ("waiting", {"status": "pending"})
    for _ in range(2):
        order.staff.complete({"text": "人工"})
    market.run()
    assert list_callback_types(order) == ["completed"]


def test_replayed_proposal_keeps_its_original_price():
    prices = [200, 100]

    def gather(order, need):
        order.propose("a", "甲", Text(), price_cents=prices.pop())
        order.sleep("more", timedelta(minutes=1))

    market, _ = create_job_market(gather, **MULTI, steps=True)
    order = market.order("job")
    market.run()
    assert ([proposal["price_cents"] for proposal in order.proposals], prices, order.held) == (
        [100],
        [],
        None,
    )


def test_proposal_phase_never_commits():
    market, _ = create_job_market(
        lambda order, need: [order.once("ask", int), order.hand_over()], **MULTI, steps=True
    )
    order = market.order("job")
    market.run()
    assert order.cancel()["status"] == "cancelled"


def test_a_held_order_names_the_suppliers_line_and_not_the_librarys():
    def job(order, input):
        return Text(text=5)

    market, _ = create_job_market(job, **ASYNC)
    order = market.order("job")
    market.run()
    assert order.held.endswith(f"ValidationError at test_steps.py:{job.__code__.co_firstlineno + 1}")
