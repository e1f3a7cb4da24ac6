"""Lost responses, lost messages, deadlines, deployments and the stored item's size limits."""

from contextlib import suppress
from datetime import timedelta

import msgspec
import pytest
from pydantic import BaseModel

from purvey.backends import Desk
from purvey.engine import sales
from purvey.engine.ports import Conflict, Unavailable, Unconfirmed
from purvey.engine.repository import OrderRepository
from purvey.orders import commands, limits
from purvey.testing import Refused
from purvey.testing.stack import Crash
from tests.sample_supplier import ASYNC, MULTI, STEPS, Text, create_job_market, list_callback_types


def drop_write_responses(market, after_write=lambda: None, max_count=None):
    """Apply each write, then raise `Unconfirmed` as if its first response had been lost."""
    put, lost = market.table.put, set()

    def put_and_drop_response(item, *, expected_version, entries=()):
        put(item, expected_version=expected_version, entries=entries)
        if max_count is None or len(lost) < max_count:
            lost.add(item.version)
            after_write()
            raise Unconfirmed("timeout")

    market.table.put = put_and_drop_response


def test_write_with_a_lost_response_is_detected_as_applied():
    executions = []
    market, _ = create_job_market(
        lambda order, input: Text(text=order.once("pay", lambda: executions.append(1) or "付了")), **STEPS
    )
    drop_write_responses(market)
    order = market.order("job")
    market.run()
    assert (order.answer["status"], order.output, executions, list_callback_types(order)) == (
        "accepted",
        {"text": "付了"},
        [1],
        ["completed"],
    )


def test_unconfirmed_write_returns_500_instead_of_temporary():
    market, _ = create_job_market(**ASYNC)

    def put_unconfirmed(item, *, expected_version, entries=()):
        raise Unconfirmed("timeout")

    market.table.put = put_unconfirmed
    assert "Outcome unknown" in market.order("job").answer["message"]


def test_unconfirmed_but_stored_sync_result_is_returned_when_reads_fail():
    def job(order, input):
        put, pending_errors = market.table.put, [Unconfirmed("timeout")] * 3

        def put_unconfirmed(item, *, expected_version, entries=()):
            if not pending_errors:
                return put(item, expected_version=expected_version, entries=entries)
            with suppress(Conflict):
                put(item, expected_version=expected_version, entries=entries)
            raise pending_errors.pop()

        def get_unavailable(key):
            raise Unavailable("throttled")

        market.table.put, market.table.get = put_unconfirmed, get_unavailable
        return input

    market, _ = create_job_market(job)
    assert market.order("job").answer["status"] == "completed"


def test_sync_order_ended_before_execution_returns_its_terminal_state():
    def job(order, input):
        executions.append(order.id)
        raise Crash

    def delete_then_apply_delayed_put_and_fail(key, *, version):
        delete(key, version=version)
        put(attempts[0], expected_version=None)
        order.staff.fail("不办了")

    executions, attempts = [], []
    market, _ = create_job_market(job, readonly=True, risk="low")
    order = market.order("job")
    market.clock.time += 60
    put, delete = market.table.put, market.table.delete
    market.table.put = lambda item, *, expected_version, entries=(): (
        attempts.append(item) or put(item, expected_version=expected_version, entries=entries)
    )
    market.table.delete = delete_then_apply_delayed_put_and_fail
    assert (order.repeat()["error"]["message"], len(executions)) == ("不办了", 1)


def test_lost_response_is_unconfirmed_after_its_write_id_is_evicted():
    market, _ = create_job_market(by=Desk(), **ASYNC)
    order, repository = market.order("job"), OrderRepository(market.services)
    drop_write_responses(
        market,
        lambda: [repository.apply_command(order.id, commands.Progress(n / 100)) for n in range(20)],
        max_count=1,
    )
    with pytest.raises(Unconfirmed):
        order.staff.commit()


def test_worker_retries_through_an_outage_to_store_an_irreversible_result():
    def job(order, input):
        put, outage_ends_at = market.table.put, market.clock.now() + 120

        def put_during_outage(item, *, expected_version, entries=()):
            if market.clock.now() < outage_ends_at:
                raise Unavailable("throttled")
            put(item, expected_version=expected_version, entries=entries)

        market.table.put = put_during_outage
        return input

    market, _ = create_job_market(job, **ASYNC)
    order = market.order("job")
    market.run()
    assert order.state == "completed"


def test_reconciler_completes_the_order_when_every_message_is_lost():
    market, _ = create_job_market(**ASYNC)
    send = market.queues.send_messages

    def send_only_reconciler_messages(messages):
        if OrderRepository(market.services).get(messages[0].body.order_id).reconciled_at is None:
            raise Unavailable("down")
        send(messages)

    market.queues.send_messages = send_only_reconciler_messages
    order = market.order("job")
    assert order.answer["status"] == "accepted"
    market.run(minutes=5)
    assert list_callback_types(order) == ["completed"]


@pytest.mark.parametrize("committed", [False, True])
def test_past_its_deadline_an_order_fails_or_if_committed_is_held(committed):
    market, _ = create_job_market(by=Desk(), **ASYNC)
    order = market.order("job")
    if committed:
        order.staff.commit()
    market.advance(4 * 3600 + 14 * 60)  # without Relay's own cancel
    assert (order.state, order.held) == ("working", None)
    market.advance(3 * 60)
    assert (order.state, bool(order.held)) == (("working", True) if committed else ("failed", False))


class StricterInput(BaseModel):
    phone: str


@pytest.mark.parametrize(
    "deploy",
    [
        lambda: create_job_market(lambda order, input: 1 / 0, **STEPS, input=StricterInput),
        lambda: create_job_market(lambda order, input: 1 / 0, **ASYNC),
        lambda: create_job_market(lambda order, input: 1 / 0),
        lambda: create_job_market(by=Desk(), **ASYNC),
    ],
)
def test_incompatible_deployment_holds_the_order_until_rollback_and_resume(deploy):
    market, _ = create_job_market(
        lambda order, input: order.sleep("rest", timedelta(minutes=5)) or input, **STEPS
    )
    order, original = market.order("job"), market.app
    market.run(minutes=1)
    market.app = deploy()[0].app
    market.run()
    assert "deploy" in order.held and not order.record.committed
    market.app = original
    order.staff.resume()
    market.run()
    assert order.state == "completed"


def test_order_at_its_size_limits_can_still_be_ended():
    market, _ = create_job_market(by=Desk(), **MULTI)
    order = market.order("job", text="长" * 80_000)
    for index in range(limits.MAX_PROPOSALS):
        id = f"{index:03}" + "\x01" * 125
        order.staff.propose(id, "题" * 200, {"text": "文" * 200}, deliver={"text": "货" * 200})
        if index >= limits.MAX_VALID_PROPOSALS - 1:
            order.staff.withdraw(id, "由" * 1000)
    with pytest.raises(Refused, match="200 proposals in all"):
        order.staff.propose("more", "题", {})
    assert len(order.proposals) == 49
    order.staff.fail("败" * 2000)
    market.run()
    assert list_callback_types(order) == ["failed"]


def test_objects_are_deleted_with_their_order_and_never_by_age():
    market, _ = create_job_market(by=Desk(), **ASYNC)
    done, held = (market.order("job", text="长" * 50_000) for _ in range(2))
    done.staff.complete({})
    held.staff.commit()
    market.run(days=29)
    assert len(market.bucket.objects) == 2
    market.run(days=300)
    assert [key.split("/")[1] for key in market.bucket.objects] == [held.id]
    assert market.table.items.keys() == {f"order#{held.id}", "backfill#2"}


def test_ended_orders_are_counted_once_and_test_orders_are_excluded():
    market, _ = create_job_market(by=Desk(), **ASYNC, rehearsal="same")
    for code, test in [("not_available", False), ("permanent", False), ("permanent", True)]:
        order = market.order("job", test=test)
        for _ in range(2):
            order.staff.fail("不行", code)
    market.run()
    month = sales.get_china_month(market.clock.now())
    assert [sale.state for sale in sales.iter_sales(market.table, month)] == ["failed", "failed"]
    assert market.metrics.values["RelayOrdersFailed"] == [0, 1]


def test_error_text_is_not_logged_on_aws_and_secrets_are_redacted_in_the_timeline(caplog):
    def job(order, input):
        raise ValueError(f"{input.text} {market.app.secret('cms')}")

    market, _ = create_job_market(job, **ASYNC)
    market.secrets["cms"] = "sk-very-secret"
    settings = msgspec.structs.replace(market.services.settings, local=False)
    market.services = msgspec.structs.replace(market.services, settings=settings)
    order = market.order("job", text="13800001234")
    market.run()
    logged = repr([vars(record) for record in caplog.records])
    assert "ValueError" in logged and "13800001234" not in logged and "sk-very-secret" not in logged
    assert "13800001234 ***" in repr(order.record.timeline)
