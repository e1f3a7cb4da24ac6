import json
from itertools import pairwise

import pytest

from purvey.backends import Desk
from purvey.markets.relay import signature
from purvey.orders.messages import QueueMessage
from purvey.testing import Refused
from tests.sample_supplier import (
    ASYNC,
    MULTI,
    build_rejection_reply,
    create_job_market,
    list_callback_types,
    propose_two_quotes,
)


def record_attempts(market):
    attempts, original_receiver = [], market.http.receivers["https://relay.test"]

    def receive_callback(url, body, headers):
        attempts.append((market.clock.now(), url, body, headers["x-relay-signature"]))
        return original_receiver(url, body, headers)

    market.http.receivers["https://relay.test"] = receive_callback
    return attempts


@pytest.mark.parametrize(
    ("status", "code", "outcome"),
    [
        (500, "", "retried"),
        (503, "", "retried"),
        (429, "", "retried"),
        (422, "selection_required", "retried"),
        (422, "invalid_transition", "retried"),
        (422, "unknown_proposal", "retried"),
        (422, "never_heard_of", "retried"),
        (409, "terminal", "dropped"),
        (409, "already_resolved", "dropped"),
        (409, "", "dropped"),
        (409, "proposal_exists", "dead_lettered"),
        (409, "not_disputable", "dead_lettered"),
        (401, "unauthorized", "dead_lettered"),
        (404, "not_found", "dead_lettered"),
        (413, "too_large", "dead_lettered"),
        (422, "invalid_event", "dead_lettered"),
        (422, "mode_mismatch", "dead_lettered"),
        (422, "order_mismatch", "dead_lettered"),
        (422, "proposal_mismatch", "dead_lettered"),
        (302, "", "dead_lettered"),
    ],
)
def test_relay_response_determines_the_delivery_result(status, code, outcome):
    market, _ = create_job_market(**ASYNC)
    market.relay_replies.append(build_rejection_reply(status, code))
    order = market.order("job")
    market.run()
    seen = (len(order.callbacks), order.record.status_group, len(market.queues.dead_letters))
    assert (
        seen
        == {"retried": (1, "done", 0), "dropped": (0, "done", 0), "dead_lettered": (0, "undelivered", 1)}[
            outcome
        ]
    )
    assert order.poll()["status"] == "completed"


def test_callback_of_a_test_order_is_signed_with_a_secret_that_was_just_set():
    market, _ = create_job_market(**ASYNC, rehearsal="same")
    attempts = record_attempts(market)
    market.order("job", test=True)
    market.secrets["RELAY_SECRET"] = "whsec_new"
    market.run()
    [(time, _, body, header)] = attempts
    assert header == signature.sign_body("whsec_new", body, int(time))


def test_retry_has_the_same_body_a_new_signature_and_increasing_backoff():
    market, _ = create_job_market(**ASYNC)
    market.secrets["RELAY_SECRET"] = "whsec_new,whsec_old"
    attempts = record_attempts(market)
    market.relay_replies += [build_rejection_reply(503)] * 6
    order = market.order("job")
    market.run()
    assert {(url, body) for _, url, body, _ in attempts} == {
        (f"https://relay.test/v1/callbacks/{order.id}", attempts[0][2])
    }
    assert all(
        header == signature.sign_body("whsec_new", body, int(time)) for time, _, body, header in attempts
    )
    delays = [later[0] - earlier[0] for earlier, later in pairwise(attempts)]
    assert len(delays) == 6 and delays[0] <= 2 and 24 <= delays[-1] <= 41


def test_retry_after_is_honoured():
    market, _ = create_job_market(**ASYNC)
    attempts = record_attempts(market)
    market.relay_replies.append(build_rejection_reply(429, **{"retry-after": "45"}))
    market.order("job")
    market.run()
    assert attempts[1][0] - attempts[0][0] == 45


def test_unknown_422_is_dead_lettered_after_limited_attempts():
    market, _ = create_job_market(**ASYNC)
    market.relay_replies += [build_rejection_reply(422, "never_heard_of")] * 20
    order = market.order("job")
    market.run()
    assert (order.record.status_group, len(market.relay_replies)) == ("undelivered", 12)


@pytest.mark.parametrize("method", ["redrive", "resend"])
def test_event_is_dead_lettered_after_72_hours_until_redriven(method):
    market, _ = create_job_market(**ASYNC)
    relay = market.http.receivers.pop("https://relay.test")
    del market.http.receivers[""]
    order = market.order("job")
    market.run(hours=71)
    assert market.queues.dead_letters == []
    market.run(days=60)
    [dead_letter] = market.queues.dead_letters
    assert order.record.outbox[0].attempts < 120  # the queue's maxReceiveCount allows for this many
    assert order.record.timeline[0].event_type == "accepted" and "completed" in [
        e.event_type for e in order.record.timeline
    ]
    market.http.receivers["https://relay.test"] = relay
    if method == "redrive":
        market.queues.send_messages([QueueMessage("callbacks", dead_letter.body)] * 2)
    else:
        order.staff.resend()
    market.run()
    assert (list_callback_types(order), order.record.status_group) == (["completed"], "done")


def test_a_dismissed_event_lets_the_order_expire():
    market, _ = create_job_market(**ASYNC)
    market.relay_replies.append(build_rejection_reply(404))
    order = market.order("job")
    market.run()
    assert market.table.items[f"order#{order.id}"].expires_at is None
    order.staff.dismiss()
    assert market.table.items[f"order#{order.id}"].expires_at is not None


def test_404_for_a_test_order_is_not_dead_lettered():
    market, _ = create_job_market(**ASYNC, rehearsal="same")
    market.relay_replies.append(build_rejection_reply(404))
    order = market.order("job", test=True)
    market.run()
    assert (order.record.status_group, market.queues.dead_letters) == ("done", [])


def test_waiting_events_are_sent_in_order_with_one_write_each():
    market, _ = create_job_market(by=Desk(), **MULTI)
    order = market.order("job")
    for proposal_id in "abcde":
        order.staff.propose(proposal_id, "方案", {})
    previous_revision = order.record.revision
    market.run(seconds=1)
    assert [event["proposal"]["proposal_id"] for event in order.callbacks] == list("abcde")
    assert order.record.revision - previous_revision == 1 + 5  # the first claim, then a report for each


def test_a_withdrawal_never_overtakes_its_proposal():
    market, _ = create_job_market(propose_two_quotes, **MULTI)
    market.relay_replies += [build_rejection_reply(500)] * 3
    order = market.order("job")
    market.run(seconds=1)
    order.staff.withdraw("a", "改价")
    market.run()
    assert list_callback_types(order) == ["proposal.add", "proposal.add", "proposal.withdraw"]
    assert len({event["event_id"] for event in order.callbacks}) == 3
    assert "null" not in json.dumps(order.callbacks)


@pytest.mark.parametrize("options", [{}, ASYNC])
def test_a_completed_order_can_be_disputed_once_within_72_hours(options):
    market, _ = create_job_market(**options)
    order, old = market.order("job"), market.order("job")
    market.run(hours=71)
    for _ in range(2):
        order.staff.dispute("重复扣费")
    market.run(hours=2)
    assert [event["reason"] for event in order.callbacks if event["type"] == "order.dispute"] == ["重复扣费"]
    with pytest.raises(Refused, match="72 hours"):
        old.staff.dispute("太晚了")


def test_an_open_order_cannot_be_disputed():
    with pytest.raises(Refused, match="completed"):
        create_job_market(by=Desk(), **ASYNC)[0].order("job").staff.dispute("还没扣费")


def test_withdrawing_what_relay_never_had_does_not_block_later_proposals():
    market, _ = create_job_market(by=Desk(), **MULTI)
    market.relay_replies += [
        build_rejection_reply(401),
        *[build_rejection_reply(422, "unknown_proposal")] * 3,
    ]
    order = market.order("job")
    order.staff.propose("a", "甲", {})
    market.run()
    order.staff.withdraw("a")
    order.staff.propose("b", "乙", {})
    market.run(seconds=10)
    assert (list_callback_types(order), order.record.outbox) == (["proposal.add"], [])
