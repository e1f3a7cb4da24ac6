import json
from datetime import date, timedelta

import pytest
from pydantic import BaseModel, model_validator

from purvey import Fail, Retry
from purvey.engine.ports import Unavailable
from purvey.markets.relay import handler, signature
from purvey.testing import Market
from purvey.testing.stack import Crash
from tests.relay.envelopes import build_envelope, send_invoke
from tests.sample_supplier import (
    ASYNC,
    MULTI,
    Text,
    create_job_market,
    propose_two_quotes,
    record_method_calls,
)


def post_signed_body(market, body):
    header = signature.sign_body("whsec_market", body, int(market.clock.now()))
    return handler.handle_request(market.services, body, header, market.invocation())


def build_raw_body(input):
    head = json.dumps(
        {"type": "action.invoke", "rsp": "1.0", "issued_at": 1761055200, **build_envelope(input=0)}
    )
    return head.encode().replace(b'"input": 0', b'"input": ' + input)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not UTF-8 JSON"),
        (b"{broken", "not UTF-8 JSON"),
        (b"[]", "Expected `object`"),
        (b'{"type":5}', "$.type"),
        (build_raw_body(b'{"text":"\xff"}'), "not UTF-8 JSON"),
        (build_raw_body(b'{"text":NaN}'), "not UTF-8 JSON"),
        (build_raw_body(b'{"text":1e999}'), "out of range"),
        (build_raw_body(b'"text"'), "$.input"),
        (build_raw_body(b'{"a":' + b"[" * 100_000 + b"]" * 100_000 + b"}"), "nested too deeply"),
        (build_raw_body(b'{"text":"' + b"x" * 300_000 + b'"}'), "over the limit of 256 KB"),
        (build_raw_body(b'{"text":"' + b"x" * 3_000_000 + b'"}'), "over the limit"),
        (build_raw_body(b"{}").replace(b"ord_0123456789", b"ord_0123456789\\n"), "$.order_id"),
        (build_raw_body(b"{}").replace(b"ord_0123456789", b"ord_0123456780", 1), "idempotency_key"),
        (build_raw_body(b"{}").replace(b'"1.0"', b'"2.0"'), "$.rsp"),
        (
            build_raw_body(b"{}").replace(b'"manifest_version": 1', b'"manifest_version": true'),
            "$.manifest_version",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_envelope_gets_invalid_input_with_its_cause_and_changes_nothing(body, cause):
    market, _ = create_job_market(**ASYNC)
    reply = post_signed_body(market, body)
    error = json.loads(reply.body)["error"]
    assert (reply.status, error["code"]) == (200, "invalid_input")
    assert cause in error["message"]
    assert market.table.items == {}


def test_an_unknown_type_is_not_supported_whatever_else_is_wrong():
    assert (
        json.loads(post_signed_body(create_job_market()[0], b'{"type":"future"}').body)["error"]["code"]
        == "not_supported"
    )


def test_later_versions_unknown_fields_and_integral_floats_are_accepted():
    market, _ = create_job_market()
    answer = send_invoke(market, rsp="1.9", manifest_version=7.0, issued_at=1761055200.0, future={"a": 1})
    assert answer == {"status": "completed", "output": {"data": {"text": "你好"}}}


@pytest.mark.parametrize("changes", [{"action": "missing"}, {"input": {"text": 13800001234}}])
def test_unknown_action_or_invalid_input_is_rejected_permanently_and_runs_nothing(changes):
    executions = []
    market, _ = create_job_market(lambda order, input: executions.append(1), **ASYNC)
    first = send_invoke(market, **changes)
    market.run()
    assert first["error"]["code"] == "invalid_input"
    assert "13800001234" not in first["error"]["message"]
    assert send_invoke(market, **changes) == first
    assert (executions, market.callbacks) == ([], [])


class Booking(BaseModel):
    seats: int
    day: date = date(2027, 1, 1)

    @model_validator(mode="before")
    @classmethod
    def return_unchanged(cls, data):
        return data


@pytest.mark.parametrize(
    ("seats", "status"), [(5, "completed"), (5.0, "completed"), ("5", "failed"), (True, "failed")]
)
def test_input_validation_matches_its_json_schema(seats, status):
    market, _ = create_job_market(input=Booking, output=Booking)
    assert send_invoke(market, input={"seats": seats, "day": "2027-02-03"})["status"] == status


def test_async_order_replays_its_first_response_after_it_ended_and_after_a_restart():
    executions = []
    market, _ = create_job_market(
        lambda order, input: executions.append(1) or input, **ASYNC, eta=timedelta(minutes=5)
    )
    first = send_invoke(market)
    market.run(days=9)
    restarted, _ = create_job_market(title="另一个")
    restarted.app.actions.clear()
    restarted.table.items = market.table.items
    assert first == {"status": "accepted", "task_id": first["task_id"], "eta_seconds": 300}
    assert send_invoke(restarted) == send_invoke(market) == first
    assert executions == [1]


def test_idempotency_key_with_different_input_is_rejected_ignoring_key_order():
    market, _ = create_job_market(**ASYNC)
    first = send_invoke(market, input={"text": "甲", "n": 1})
    assert send_invoke(market, input={"n": 1.0, "text": "甲"}) == first
    assert send_invoke(market, input={"text": "乙", "n": 1})["error"]["code"] == "invalid_input"


def test_duplicate_during_a_sync_execution_gets_temporary_and_later_the_stored_response():
    duplicate_responses = []

    def job(order, input):
        duplicate_responses.append(send_invoke(market))
        return Text(text=f"第{len(duplicate_responses)}次")

    market, _ = create_job_market(job, readonly=True)
    first = send_invoke(market)
    assert [answer["error"]["code"] for answer in duplicate_responses] == ["temporary"]
    assert send_invoke(market) == first == {"status": "completed", "output": {"data": {"text": "第1次"}}}


@pytest.mark.parametrize("text", ["短", "长" * 50_000])
def test_temporary_is_never_stored(text):
    outcomes = [Retry(timedelta(seconds=7))]

    def job(order, input):
        if outcomes:
            raise outcomes.pop()
        return Text()

    market, _ = create_job_market(job)
    error = send_invoke(market, input={"text": text})["error"]
    assert (error["code"], error["retry_after"]) == ("temporary", 7)
    orders = [item for item in market.table.items.values() if item.index_entry]
    assert (orders, market.bucket.objects) == ([], {})
    assert send_invoke(market, input={"text": text})["status"] == "completed"


def test_sync_action_with_side_effects_that_raises_returns_500_until_resolved():
    executions = []
    market, _ = create_job_market(lambda order, input: executions.append(1) or 1 / 0)
    assert [post_signed_body(market, build_raw_body(b"{}")).status for _ in range(2)] == [500, 500]
    order = market.order("job")
    order.staff.complete({"text": "人工"})
    assert order.repeat()["output"] == {"data": {"text": "人工"}}
    assert executions == [1, 1]


@pytest.mark.parametrize(("readonly", "expected_run_count"), [(True, 2), (False, 1)])
def test_after_a_crash_only_a_read_only_sync_action_runs_again(readonly, expected_run_count):
    executions = []
    market, _ = create_job_market(lambda order, input: executions.append(1) or input, readonly=readonly)
    market.table.crash_in = "job"
    order = market.order("job")
    assert order.repeat()["error"]["code"] == "temporary"
    market.clock.time += 60
    assert order.repeat().get("status") == ("completed" if readonly else None)
    assert len(executions) == expected_run_count


def test_invoke_past_its_deadline_does_nothing_unless_a_response_is_stored():
    market, _ = create_job_market()
    late = {"deadline_at": int(market.clock.now()) - 1}
    assert send_invoke(market, **late)["error"]["code"] == "temporary"
    assert market.table.items == {}
    assert send_invoke(market) == send_invoke(market, **late)


def test_check_rejects_a_wrong_price_and_cannot_change_an_earlier_response():
    price = ["100"]
    market, action = create_job_market(**ASYNC)

    @action.check
    def check_price(order, input):
        if not price:
            raise Retry
        if input.text != price[0]:
            raise Fail("价格不对", "invalid_input")

    assert market.order("job", text="1").error == {"code": "invalid_input", "message": "价格不对"}
    order = market.order("job", text="100")
    first = order.answer
    price[0] = "200"
    assert order.repeat() == first
    price.clear()
    assert order.repeat() == first
    assert market.order("job", text="100").error["code"] == "temporary"


def test_accepting_takes_two_calls_and_a_repeat_or_poll_one():
    market, _ = create_job_market(**ASYNC)
    calls = []
    for port, method in [
        (market.table, "get"),
        (market.table, "put"),
        (market.queues, "send_messages"),
        (market.bucket, "put"),
    ]:
        record_method_calls(port, method, calls)
    task = send_invoke(market)["task_id"]
    send_invoke(market)
    market.send("task.poll", order_id="ord_0123456789", task_id=task)
    assert calls == ["put", "send_messages", "put", "get"]


def test_unavailable_table_returns_temporary():
    market, _ = create_job_market(**ASYNC)
    order = market.order("job")

    def raise_unavailable(*arguments, **keywords):
        raise Unavailable("down")

    market.table.get = market.table.put = raise_unavailable
    assert [answer["error"]["code"] for answer in (send_invoke(market), order.poll(), order.cancel())] == [
        "temporary"
    ] * 3


def test_a_broken_deploy_still_replays_polls_selects_and_cancels():
    market, _ = create_job_market(propose_two_quotes, **MULTI)
    order = market.order("job")
    first = order.answer
    market.run()
    del market.app
    assert send_invoke(market)["error"]["code"] == "temporary"
    assert order.repeat() == first
    assert [order.poll()["status"], order.select("a")["status"], order.cancel()["status"]] == [
        "proposals",
        "selected",
        "cancelled",
    ]


def test_largest_input_and_result_are_not_truncated():
    market, _ = create_job_market(lambda order, input: Text(text=input.text * 3 + "尾" * 87_000), **ASYNC)
    order = market.order("job", text="文" * 87_380)
    market.run()
    expected = {"text": "文" * 262_140 + "尾" * 87_000}
    assert order.output == order.callbacks[0]["output"]["data"] == expected
    assert len(json.dumps(order.callbacks[0], ensure_ascii=False).encode()) <= 1_048_576
    assert len(market.table.items[f"order#{order.id}"].body) < 2000


def test_market_run_without_orders_does_not_advance_the_clock():
    market = Market(create_job_market()[0].app)
    before = market.clock.now()
    market.run()
    assert market.clock.now() == before


def test_lone_surrogate_is_replaced_and_the_order_completes():
    reply = post_signed_body(
        create_job_market()[0], build_raw_body(rb'{"text":"\ud83d \ud83d\ude00 \\ud83d \uDE00"}')
    )
    assert json.loads(reply.body)["output"]["data"]["text"] == "\ufffd 😀 \\ud83d \ufffd"


def test_crashed_sync_execution_never_returns_temporary_after_its_lease_expires():
    market, _ = create_job_market()
    market.table.crash_in = "job"
    with pytest.raises(Crash):
        send_invoke(market)
    market.clock.time += 60
    assert "Outcome unknown" in send_invoke(market, deadline_at=int(market.clock.now()) - 1)["message"]


def test_a_repeat_of_a_large_order_takes_one_call():
    market, _ = create_job_market(**ASYNC)
    order, calls = market.order("job", text="长" * 50_000), []
    for port, method in [(market.table, "get"), (market.table, "put"), (market.bucket, "put")]:
        record_method_calls(port, method, calls)
    assert order.repeat()["status"] == "accepted"
    assert calls == ["get"]
