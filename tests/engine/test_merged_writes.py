"""On a host with a timer, quick results share a write, and the worker sends the first callback attempt."""

import threading
from datetime import timedelta
from functools import partial

import msgspec
import pytest

from purvey import Fail, Retry
from purvey.engine import timer, worker
from purvey.engine.repository import OrderRepository
from purvey.testing import stack
from tests.sample_supplier import ASYNC, STEPS, create_job_market


@pytest.fixture
def create_market(monkeypatch):
    """`market.timers` holds the pending timer callbacks, and `market.writes` the stored order items."""
    monkeypatch.setattr(worker, "run_due_job", partial(worker.run_due_job, senders=stack._SENDERS))

    def create_recording_market(job, call_later=None, options=STEPS):
        market, action = create_job_market(job, **options)
        market.action = action
        market.timers, market.writes, market.sent_queues = [], [], []

        def record_timer(_, callback):
            market.timers.append(callback)
            return lambda: None

        market.services = msgspec.structs.replace(market.services, call_later=call_later or record_timer)
        put_item, send_messages = market.table.put, market.queues.send_messages

        def record_item(item, **options):
            put_item(item, **options)
            market.writes += [item] if item.index_entry else []

        def record_messages(messages):
            market.sent_queues += [message.queue for message in messages]
            send_messages(messages)

        market.table.put, market.queues.send_messages = record_item, record_messages
        return market

    return create_recording_market


def read_record(market, order):
    return OrderRepository(market.services).get(order.id)


def publish(order, input):
    order.step("layout", lambda: "page")
    order.progress(0.5)
    order.once("publish", lambda: "url")
    return input


@pytest.fixture
def exclusive_worker(create_market, monkeypatch):
    run_due_job = worker.run_due_job
    monkeypatch.setattr(
        worker,
        "run_due_job",
        lambda services, message, invocation: run_due_job(
            services, message, msgspec.structs.replace(invocation, is_exclusive=True)
        ),
    )


@pytest.mark.usefixtures("exclusive_worker")
def test_an_exclusive_worker_stores_its_lease_with_the_commit(create_market):
    market = create_market(publish)
    order = market.order("job")
    market.run()
    assert (order.state, len(order.callbacks), len(market.writes)) == ("completed", 1, 4)
    assert read_record(market, order).execution_count == 1


@pytest.mark.usefixtures("exclusive_worker")
@pytest.mark.parametrize("hook", ["on_cancel", "try_cancel", None])
def test_the_lease_is_stored_first_for_plain_code_and_for_cancel_hooks(create_market, hook):
    leases = []

    def job(order, input):
        leases.append(read_record(market, order).jobs["work"].lease)
        return input

    market = create_market(job, options=STEPS if hook else ASYNC)
    if hook:
        getattr(market.action, hook)(lambda order, input: True)
    market.order("job")
    market.run()
    assert [bool(lease) for lease in leases] == [True]


@pytest.mark.usefixtures("exclusive_worker")
def test_a_timer_that_fires_before_call_later_returns_stores_the_lease(create_market):
    leases = []

    def call_immediately(_, callback):
        callback()
        return lambda: None

    def job(order, input):
        leases.append(read_record(market, order).jobs["work"].lease)
        return input

    market = create_market(job, call_immediately)
    order = market.order("job")
    market.run()
    assert ([bool(lease) for lease in leases], order.state) == ([True], "completed")


@pytest.mark.usefixtures("exclusive_worker")
@pytest.mark.parametrize("fires_timer", [False, True])
def test_a_cancel_before_the_lease_is_stored_prevents_the_once(create_market, fires_timer):
    charges = []

    def job(order, input):
        order.step("quote", lambda: [placed.cancel(), fires_timer and market.timers[0]()] and 1)
        order.once("charge", lambda: charges.append(1))
        return input

    market = create_market(job)
    placed = market.order("job")
    market.run()
    assert (placed.state, charges, read_record(market, placed).execution_count) == ("cancelled", [], 0)


@pytest.mark.usefixtures("exclusive_worker")
def test_a_pause_that_is_stored_with_the_lease_enqueues_the_job_again(create_market):
    def job(order, input):
        order.sleep("yield", timedelta(0))
        return input

    market = create_market(job)
    order = market.order("job")
    started_at = market.clock.now()
    market.run()
    assert (order.state, market.sent_queues) == ("completed", ["work", "work"])
    assert read_record(market, order).ended_at == started_at


def test_a_quick_order_takes_five_writes_one_message_and_one_due_time(create_market):
    market = create_market(publish)
    order = market.order("job")
    market.run()
    assert (order.state, len(order.callbacks)) == ("completed", 1)
    assert (len(market.writes), market.sent_queues) == (5, ["work"])
    assert [item.due_at for item in market.writes] == [market.writes[0].due_at] * 4 + [None]
    for callback in market.timers:
        callback()
    assert len(market.writes) == 5


@pytest.mark.parametrize("method", ["step", "once", "wait"])
def test_a_result_is_stored_before_the_next_step_starts(create_market, method):
    stored_steps = []

    def job(order, input):
        order.once("charge", lambda: 1)
        getattr(order, method)("next", lambda: stored_steps.extend(read_record(market, order).steps) or 1)
        return input

    market = create_market(job)
    market.order("job")
    market.run()
    assert stored_steps == ["charge"]


def test_the_timer_thread_stores_a_finished_once_while_other_code_runs(create_market):
    has_fired, records = threading.Event(), []

    def call_later(seconds, callback):
        return timer.call_later(seconds, lambda: (callback(), has_fired.set()))

    def job(order, input):
        order.once("charge", lambda: 1)
        has_fired.wait(30)
        records.append(read_record(market, order))
        return input

    market = create_market(job, call_later)
    order = market.order("job")
    market.run()
    assert (list(records[0].steps), records[0].irreversible, order.state) == (["charge"], None, "completed")


def test_a_cancelled_timer_does_not_fire():
    fired_names, has_fired = [], threading.Event()
    timer.call_later(0.2, lambda: fired_names.append("cancelled"))()
    timer.call_later(0.2, lambda: (fired_names.append("kept"), has_fired.set()))
    assert has_fired.wait(30)
    assert fired_names == ["kept"]


def test_the_result_of_a_slow_once_is_stored_immediately(create_market):
    def job(order, input):
        order.once("charge", lambda: market.clock.sleep(2))
        assert list(read_record(market, order).steps) == ["charge"]
        return input

    market = create_market(job)
    order = market.order("job")
    market.run()
    assert (order.state, market.timers) == ("completed", [])


@pytest.mark.parametrize("error", [Retry(), RuntimeError()])
def test_an_error_after_a_once_stores_its_result(create_market, error):
    errors, charges = [error], []

    def job(order, input):
        order.once("charge", lambda: charges.append(1))
        if errors:
            raise errors.pop()
        return input

    market = create_market(job)
    order = market.order("job")
    market.run()
    assert (order.state, charges) == ("completed", [1])


def test_a_cancel_before_a_merged_commit_prevents_the_once(create_market):
    charges = []

    def job(order, input):
        order.step("quote", lambda: 1)
        placed.cancel()
        order.once("charge", lambda: charges.append(1))
        return input

    market = create_market(job)
    placed = market.order("job")
    market.run()
    assert (placed.state, charges) == ("cancelled", [])


def test_the_callback_queue_carries_the_retry_of_the_workers_attempt(create_market):
    def job(order, input):
        raise Fail("已经约满")

    market = create_market(job)
    post = market.http.post
    failures = [ConnectionError()]

    def fail_first_post(*arguments, **options):
        if failures:
            raise failures.pop()
        return post(*arguments, **options)

    market.http.post = fail_first_post
    order = market.order("job")
    market.run()
    assert (order.state, len(order.callbacks), market.sent_queues) == ("failed", 1, ["work", "callbacks"])


def test_the_reconciler_corrects_the_retained_due_time_of_a_slow_order(create_market):
    due_times = []

    def job(order, input):
        market.advance(90)
        due_times.append((market.writes[-1].due_at, read_record(market, order).jobs["work"].lease.until))
        return input

    market = create_market(job)
    order = market.order("job")
    market.run()
    [(due_at, lease_until)] = due_times
    assert (due_at, order.state) == (lease_until, "completed")
