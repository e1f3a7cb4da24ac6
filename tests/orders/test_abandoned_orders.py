"""Cancelled or abandoned work does not start, and no customer waits for a result that cannot arrive."""

import json
from datetime import timedelta

import pytest

from purvey import Fail, Retry
from purvey.backends import Desk
from purvey.engine.ports import HttpReply
from purvey.engine.repository import OrderRepository
from purvey.orders import commands
from tests.sample_supplier import (
    ASYNC,
    MULTI,
    STEPS,
    Text,
    build_rejection_reply,
    create_job_market,
    list_callback_types,
)


@pytest.mark.parametrize("options", [ASYNC, STEPS])
def test_retry_that_reverts_the_commit_applies_the_refused_cancel(options):
    statuses, cleanup_reasons = [], []

    def publish():
        statuses.append(order.cancel()["status"])
        raise Retry

    market, action = create_job_market(
        lambda job, input: job.once("go", publish) if "steps" in options else publish(), **options
    )
    action.on_cancel(lambda job, input: cleanup_reasons.append(job.cancel_reason))
    order = market.order("job")
    market.run()
    assert (statuses, cleanup_reasons, list_callback_types(order)) == (
        ["cancel_failed"],
        ["user_cancelled"],
        ["failed"],
    )
    assert (order.error["code"], order.cancel()["status"]) == ("not_available", "cancel_failed")


def test_retry_in_a_later_once_keeps_the_order_committed_and_running():
    outcomes = [Retry()]

    def invoice():
        if outcomes:
            order.cancel()
            raise outcomes.pop()

    def job(job, input):
        job.once("publish", lambda: 1)
        job.once("invoice", invoice)
        return input

    market, _ = create_job_market(job, **STEPS)
    order = market.order("job")
    market.run()
    assert (outcomes, order.state) == ([], "completed")


def test_retry_while_try_cancel_is_pending_cancels_regardless_of_its_result():
    def publish():
        OrderRepository(market.services).apply_command(order.id, commands.Cancel("user_cancelled"))
        raise Retry(timedelta(0))

    market, action = create_job_market(lambda job, input: job.once("go", publish), **STEPS)
    action.try_cancel(lambda job, input: False)
    order = market.order("job")
    market.run()
    assert (order.state, order.record.execution_count) == ("cancelled", 1)


def test_repeated_cancel_returns_its_first_response_after_an_intervening_cancel():
    market, action = create_job_market(by=Desk(), **ASYNC)
    try_cancel_results = [True, False, False]
    action.try_cancel(lambda job, input: try_cancel_results.pop())
    order = market.order("job")
    order.staff.commit()
    statuses = [order.cancel(reason)["status"] for reason in ("expired", "user_cancelled", "expired")]
    assert (statuses, try_cancel_results) == (["cancel_failed"] * 3, [True])


def test_fail_in_on_select_for_the_last_proposal_leaves_the_order_waiting_for_an_operator():
    market, action = create_job_market(lambda order, need: order.propose("a", "方案甲", Text()), **MULTI)

    @action.on_select
    def book(order, need, proposal):
        raise Fail("对方没空")

    order = market.order("job")
    market.run()
    order.select("a")
    market.run()
    assert (order.record.status_group, list_callback_types(order)) == (
        "waiting",
        ["proposal.add", "proposal.withdraw"],
    )


def test_operator_can_withdraw_the_last_proposal_to_replace_it():
    market, _ = create_job_market(lambda order, need: order.propose("a", "方案甲", Text()), **MULTI)
    order = market.order("job")
    market.run()
    order.select("a")
    order.staff.withdraw("a")
    order.staff.propose("b", "方案乙", {})
    assert order.select("b") == {"status": "selected"}


def test_a_proposal_that_relay_saw_only_in_a_poll_is_withdrawn_by_callback():
    market, _ = create_job_market(by=Desk(), **MULTI)
    order = market.order("job")
    order.staff.propose("a", "方案甲", {})
    assert [proposal["proposal_id"] for proposal in order.proposals] == ["a"]
    revision = order.record.revision
    order.poll()
    assert order.record.revision == revision
    order.staff.withdraw("a")
    market.run()
    assert [(event["type"], event["proposal_id"]) for event in order.callbacks] == [
        ("proposal.withdraw", "a")
    ]


def test_proposal_withdrawn_during_a_refused_send_is_never_resent():
    market, _ = create_job_market(by=Desk(), **MULTI)
    original_receiver = market.http.receivers["https://relay.test"]

    def refuse_once(url, body, headers):
        market.http.receivers["https://relay.test"] = original_receiver
        order.staff.withdraw("a")
        return build_rejection_reply(401)

    market.http.receivers["https://relay.test"] = refuse_once
    order = market.order("job")
    order.staff.propose("a", "方案甲", {})
    market.run()
    order.staff.resend()
    market.run()
    assert (list_callback_types(order), order.record.outbox) == (["proposal.withdraw"], [])


@pytest.mark.parametrize(
    ("options", "relay_status", "status_group"),
    [
        ({}, "expired", "undelivered"),
        ({}, "cancelled", "undelivered"),
        ({}, "failed", "undelivered"),
        ({}, "completed", "done"),
        ({}, {"unexpected": 409}, "done"),
        ({"readonly": True, "risk": "low"}, "expired", "done"),
    ],
)
def test_completed_callback_for_an_order_that_relay_ended_unbilled_is_dead_lettered(
    options, relay_status, status_group
):
    market, _ = create_job_market(**ASYNC, **options)
    body = json.dumps({"error": {"code": "terminal"}, "status": relay_status})
    market.relay_replies.append(HttpReply(409, body.encode()))
    order = market.order("job")
    market.run()
    assert order.record.status_group == status_group
    assert (f"Relay has the order as {relay_status}" in order.record.timeline[-1].detail) == (
        status_group == "undelivered"
    )
