"""Polls, cancels and selections, by the order's state."""

from datetime import timedelta

import pytest

from purvey import Fail
from purvey.backends import Desk
from purvey.testing import Refused
from tests.sample_supplier import (
    ASYNC,
    MULTI,
    STEPS,
    Text,
    create_job_market,
    list_callback_types,
    propose_two_quotes,
)


def create_order_in_state(state):
    market, _ = create_job_market(by=Desk(), **MULTI)
    order = market.order("job")
    if state != "working":
        for id in "ab":
            order.staff.propose(id, "方案", {"text": id})
    if state in ("selected", "completed"):
        order.select("a")
    if state == "completed":
        order.staff.complete({"text": "成了"}, "a")
    if state == "failed":
        order.staff.fail("办不成")
    if state == "cancelled":
        order.cancel()
    assert order.state == state
    return order


def get_status_or_error_code(answer):
    return answer["error"]["code"] if answer["status"] == "failed" else answer["status"]


@pytest.mark.parametrize(
    ("state", "poll", "cancel", "select_a", "select_b"),
    [
        ("working", "pending", "cancelled", "not_available", "not_available"),
        ("proposing", "proposals", "cancelled", "selected", "selected"),
        ("selected", "pending", "cancelled", "selected", "not_available"),
        ("completed", "completed", "cancel_failed", "completed", "not_available"),
        ("failed", "not_available", "cancel_failed", "not_available", "not_available"),
        ("cancelled", "permanent", "cancelled", "not_available", "not_available"),
    ],
)
def test_each_state_responds_per_protocol_and_idempotently(state, poll, cancel, select_a, select_b):
    requests = [lambda o: o.poll(), lambda o: o.cancel(), lambda o: o.select("a"), lambda o: o.select("b")]
    for send_request, expected in zip(requests, (poll, cancel, select_a, select_b), strict=True):
        order = create_order_in_state(state)
        first = send_request(order)
        assert get_status_or_error_code(first) == expected
        assert send_request(order) == first


@pytest.mark.parametrize("type", ["task.poll", "task.cancel", "proposal.select"])
def test_an_unknown_or_mismatched_task_is_refused_and_changes_nothing(type):
    market, _ = create_job_market(propose_two_quotes, **MULTI)
    one, other = market.order("job"), market.order("job")
    market.run()
    before = dict(market.table.items)
    for order_id in (one.id, "ord_0000000000"):
        fields = {"task_id": other.answer["task_id"], "reason": "expired", "proposal_id": "a"}
        assert get_status_or_error_code(market.send(type, order_id=order_id, **fields)) == "permanent"
    assert market.table.items == before


@pytest.mark.parametrize("reason", ["user_cancelled", "expired", "no_selection"])
def test_cancel_discards_unsent_callbacks_and_passes_the_reason_to_on_cancel(reason):
    market, action = create_job_market(by=Desk(), **MULTI)
    cleanup_reasons = []
    action.on_cancel(lambda order, input: cleanup_reasons.append(order.cancel_reason))
    order = market.order("job")
    order.staff.propose("a", "方案", {})
    assert order.cancel(reason) == {"status": "cancelled"}
    market.run()
    assert (cleanup_reasons, order.callbacks) == ([reason], [])


def test_plain_code_can_be_cancelled_until_it_starts():
    answers = []
    market, _ = create_job_market(
        lambda order, input: answers.append(started.cancel()["status"]) or input, **ASYNC
    )
    waiting = market.order("job")
    assert waiting.cancel()["status"] == "cancelled"
    started = market.order("job")
    market.run()
    assert (answers, started.state, list_callback_types(started), list_callback_types(waiting)) == (
        ["cancel_failed"],
        "completed",
        ["completed"],
        [],
    )


def test_cancel_stops_at_the_next_step_and_cleans_up_after_the_worker_stops():
    events = []

    def job(order, input):
        order.step("upload", lambda: "草稿")
        events.append(placed.cancel()["status"])
        market.clock.sleep(30)
        try:
            order.once("publish", lambda: events.append("published"))
        except Exception:
            events.append("swallowed")
        finally:
            events.append("stopped")

    market, action = create_job_market(job, **STEPS)
    action.on_cancel(lambda order, input: events.append(order.results))
    placed = market.order("job")
    market.run()
    assert events == ["cancelled", "stopped", {"upload": "草稿"}]


def start_render_order(try_cancel):
    def job(order, input):
        order.once("start", lambda: "任务7")
        order.sleep("render", timedelta(minutes=30))
        return input

    market, action = create_job_market(job, **STEPS)
    action.try_cancel(try_cancel)
    order = market.order("job")
    market.run(minutes=1)
    return market, order


@pytest.mark.parametrize(
    ("try_cancel", "answer", "state"),
    [
        (lambda order, input: order.results["start"] == "任务7", "cancelled", "cancelled"),
        (lambda order, input: False, "cancel_failed", "completed"),
        (lambda order, input: "yes", "cancel_failed", "completed"),
        (lambda order, input: 1 / 0, "cancel_failed", "completed"),
    ],
)
def test_try_cancel_decides_for_a_committed_order(try_cancel, answer, state):
    market, order = start_render_order(try_cancel)
    assert [order.cancel()["status"], order.cancel()["status"]] == [answer, answer]
    market.run()
    assert order.state == state
    assert list_callback_types(order) == (["completed"] if state == "completed" else [])


def test_late_try_cancel_success_fails_the_order_without_a_charge():
    market, order = start_render_order(lambda order, input: True)
    market.clock.on_sleep = lambda until: None  # the worker is slow to start
    assert order.cancel()["status"] == "cancel_failed"
    market.run()
    assert (order.error["code"], list_callback_types(order)) == ("not_available", ["failed"])


def test_cancel_failed_is_called_back_only_when_no_response_said_so():
    market, order = start_render_order(lambda order, input: False)

    def simulate_crash(until):
        raise KeyboardInterrupt

    market.clock.on_sleep = simulate_crash
    with pytest.raises(KeyboardInterrupt):
        order.cancel()
    market.clock.on_sleep = lambda until: None
    market.clock.time += 10
    market.run()
    assert list_callback_types(order) == ["cancel_failed", "completed"]


def test_callback_poll_and_select_give_one_result_which_names_the_proposal():
    market, action = create_job_market(propose_two_quotes, **MULTI)
    executions = []
    action.on_select(lambda order, need, proposal: executions.append(proposal.price_cents) or proposal.data)
    order = market.order("job")
    market.run()
    assert order.select("b") == order.select("b") == {"status": "selected"}
    market.run(seconds=1.9)
    assert "completed" not in list_callback_types(order)  # the callback must not arrive before the response
    market.run()
    output = {"data": {"text": "乙", "proposal_id": "b"}}
    assert order.callbacks[-1]["output"] == order.poll()["output"] == order.select("b")["output"] == output
    assert executions == [200]


def test_a_proposal_with_deliver_completes_at_once_with_no_callback():
    market, _ = create_job_market(
        lambda order, need: order.propose("a", "方案", Text(), deliver=Text(text="货")), **MULTI
    )
    order = market.order("job")
    market.run()
    assert order.select("a")["output"]["data"] == {"text": "货", "proposal_id": "a"}
    market.run()
    assert list_callback_types(order) == ["proposal.add"]


def test_fail_in_on_select_withdraws_that_proposal_and_the_next_choice_has_its_own_steps():
    market, action = create_job_market(propose_two_quotes, **MULTI, steps=True)

    @action.on_select
    def book(order, need, proposal):
        if order.once("book", lambda: proposal.id) == "a":
            raise Fail("对方没空")
        return Text()

    order = market.order("job")
    market.run()
    order.select("a")
    market.run()
    assert (
        order.callbacks[-1] | {"type": "proposal.withdraw", "proposal_id": "a", "reason": "对方没空"}
        == order.callbacks[-1]
    )
    assert [proposal["proposal_id"] for proposal in order.proposals] == ["b"]
    assert get_status_or_error_code(order.select("a")) == "not_available"
    order.select("b")
    market.run()
    assert order.output["proposal_id"] == "b"


def test_a_late_delivery_for_a_withdrawn_choice_is_refused():
    order = create_order_in_state("selected")
    order.staff.withdraw("a")
    order.select("b")
    with pytest.raises(Refused) as refused:
        order.staff.complete({"text": "迟到"}, "a")
    assert (refused.value.code, refused.value.state) == ("proposal_mismatch", "selected")


def test_the_chosen_proposal_cannot_be_withdrawn_while_its_irreversible_code_runs():
    market, action = create_job_market(propose_two_quotes, **MULTI)
    refusals = []

    @action.on_select
    def deliver(_, need, proposal):
        for operation in (lambda: order.staff.withdraw("a"), lambda: order.staff.fail("不办了")):
            with pytest.raises(Refused) as refused:
                operation()
            refusals.append(refused.value.code)
        return Text()

    order = market.order("job")
    market.run()
    order.select("a")
    market.run()
    assert (refusals, order.state) == (["running", "running"], "completed")


def test_proposal_events_are_deferred_during_a_selection_and_sent_after_its_withdrawal():
    order = create_order_in_state("selected")
    order._market.run()
    assert order.callbacks == []
    order.staff.withdraw("a")
    order._market.run()
    assert list_callback_types(order) == ["proposal.add", "proposal.withdraw"]
    assert order.callbacks[0]["proposal"]["proposal_id"] == "b"


def test_a_proposal_withdrawn_before_it_was_sent_is_never_mentioned():
    order = create_order_in_state("proposing")
    order.staff.withdraw("a")
    order._market.run()
    assert [event["proposal"]["proposal_id"] for event in order.callbacks] == ["b"]


def test_action_that_proposes_nothing_fails_the_order():
    market, _ = create_job_market(lambda order, need: None, **MULTI)
    order = market.order("job")
    market.run()
    assert (
        order.callbacks[0]["error"]
        == order.error
        == {"code": "not_available", "message": "没有找到合适的方案。"}
    )


def test_cancel_waits_for_an_inflight_callback():
    market, _ = create_job_market(propose_two_quotes, **MULTI)
    cancel_results = []
    original_receiver = market.http.receivers["https://relay.test"]

    def cancel_during_callback(*request):
        start = market.clock.now()
        cancel_results.append((order.cancel()["status"], 1.4 < market.clock.now() - start < 1.7))
        return original_receiver(*request)

    market.http.receivers["https://relay.test"] = cancel_during_callback
    order = market.order("job")
    market.run()
    assert (cancel_results, list_callback_types(order)) == ([("cancelled", True)], ["proposal.add"])
