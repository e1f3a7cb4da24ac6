"""Replay of functions that catch step errors or diverge."""

import errno
import json
import threading
from contextlib import suppress

import httpx
import pytest
from botocore.exceptions import ClientError
from msgspec.structs import replace
from pydantic import ValidationError

from purvey import Fail, Retry
from purvey.engine.migration import migrate_format_1
from tests.sample_supplier import ASYNC, STEPS, Text, create_job_market, raise_error, record_method_calls
from tests.supplier.jobs import MINUTE, fail_first_call, run_job


class QuotaError(Exception):
    def __init__(self, *, remaining):
        super().__init__(f"{remaining} left")
        self.remaining, self.lock = remaining, threading.Lock()


class LockError(QuotaError):
    def __str__(self):
        return f"locked: {self.lock.locked()}"


def raise_http_error():
    request = httpx.Request("GET", "https://shop.test", headers={"authorization": "Bearer hidden-key"})
    httpx.Response(404, json={"code": 7}, request=request).raise_for_status()


@pytest.mark.parametrize(
    ("fn", "error_class", "read_details"),
    [
        (lambda: raise_error(OSError(errno.ENOENT, "gone", "a")), FileNotFoundError, lambda e: e.filename),
        (lambda: {}["键"], KeyError, lambda e: e.args),
        (lambda: json.loads("{"), json.JSONDecodeError, lambda e: e.pos),
        (lambda: b"\xff".decode(), UnicodeDecodeError, lambda e: e.object),
        (lambda: raise_error(QuotaError(remaining=3)), QuotaError, lambda e: e.remaining),
        (lambda: raise_error(LockError(remaining=3)), LockError, lambda e: e.remaining),
        (lambda: raise_error(Fail("无货", "permanent")), Fail, lambda e: (e.message, e.code)),
        (lambda: raise_error(Retry(MINUTE)), Retry, lambda e: e.after),
        (raise_http_error, httpx.HTTPStatusError, lambda e: (e.response.status_code, e.response.json())),
        (
            lambda: raise_error(ClientError({"Error": {"Code": "X"}}, "Get")),
            ClientError,
            lambda e: e.response,
        ),
        (lambda: raise_error(ExceptionGroup("2", [OSError()])), ExceptionGroup, lambda e: repr(e.exceptions)),
    ],
)
def test_a_caught_step_error_is_replayed_with_its_class_text_and_attributes(fn, error_class, read_details):
    calls, observations = [], []

    def job(order, input):
        try:
            order.step("ask", lambda: calls.append(1) or fn())
        except error_class as error:
            observations.append((str(error), read_details(error)))
        order.sleep("rest", MINUTE)
        return input

    order = run_job(job)
    assert (order.state, calls, observations) == ("completed", [1], observations[:1] * 2)
    assert "hidden-key" not in str(order.record)


def test_a_validation_error_and_a_local_error_class_are_replayed():
    locations = []

    def job(order, input):
        class LocalError(Exception):
            pass

        with suppress(LocalError):
            order.step("local", lambda: raise_error(LocalError()))
        try:
            order.step("parse", lambda: Text(text=5))
        except ValidationError as error:
            locations.append(error.errors()[0]["loc"])
        order.sleep("rest", MINUTE)
        return input

    assert (run_job(job).state, locations) == ("completed", [("text",)] * 2)


def test_a_removed_error_class_holds_the_order():
    class StockError(Exception):
        pass

    def job(order, input):
        with suppress(Exception):
            order.step("ask", lambda: raise_error(StockError()))
        order.sleep("rest", MINUTE)
        return input

    market, _ = create_job_market(job, **STEPS)
    order = market.order("job")
    market.run(seconds=5)
    StockError.__qualname__ = "RenamedError"
    market.run()
    assert "StockError no longer exists" in order.held


@pytest.mark.parametrize("error_handling", ["reraise", "wrap", "retry_later"])
def test_a_step_error_that_ends_the_execution_is_retried_although_it_was_stored(error_handling):
    calls = []

    def job(order, input):
        try:
            return Text(text=order.step("ask", lambda: fail_first_call(calls)))
        except ConnectionError as error:
            order.step("report", int)
            if error_handling == "reraise":
                raise
            if error_handling == "wrap":
                raise RuntimeError from error
        raise Retry

    assert (run_job(job).output, len(calls)) == ({"text": "ok"}, 2)


@pytest.mark.parametrize("later_error", [ConnectionError, Retry])
def test_a_later_error_keeps_the_error_that_chose_a_once(later_error):
    calls, later_calls, bookings = [], [], []

    def job(order, input):
        try:
            order.step("ask", lambda: fail_first_call(calls))
        except ConnectionError:
            order.once("spare", lambda: bookings.append("spare"))
            fail_first_call(later_calls, later_error())
        else:
            order.once("primary", lambda: bookings.append("primary"))
        return input

    assert (run_job(job).state, bookings) == ("completed", ["spare"])


def test_retry_keeps_the_error_that_chose_a_value_which_an_operator_approved():
    calls, later_calls = [], []

    def job(order, input):
        courier = "spare"
        with suppress(ConnectionError):
            courier = order.step("ask", lambda: fail_first_call(calls))
        order.request_input("review", Text, title="审核", parts=[courier])
        fail_first_call(later_calls, Retry())
        return Text(text=courier)

    market, _ = create_job_market(job, **STEPS)
    order = market.order("job")
    market.run(minutes=1)
    order.staff.submit_input("review", {"text": "同意"})
    market.run()
    assert order.output == {"text": "spare"}


def test_a_retry_loop_may_call_a_failed_step_again_and_is_replayed():
    calls, observations = [], []

    def job(order, input):
        for attempt_index in range(3):
            with suppress(ConnectionError):
                order.step("ask", lambda: fail_first_call(calls))
                observations.append((attempt_index, order.results))
                break
        order.sleep("rest", MINUTE)
        return input

    assert (run_job(job).state, len(calls)) == ("completed", 2)
    assert observations == [(1, {"ask": "ok"})] * 2


def test_a_format_1_once_with_a_supplied_result_counts_as_finished():
    market, _ = create_job_market(lambda order, input: order.once("pay", lambda: 1 / 0), **STEPS)
    order = market.order("job")
    market.run()
    order.staff.resume("payment-1")
    record = order.record
    record.steps["pay"] = replace(record.steps["pay"], is_once_result=False)
    migrate_format_1(record, lambda values: [])
    assert record.steps["pay"].is_once_result


@pytest.mark.parametrize(("has_later_result", "expected_state"), [(False, "completed"), (True, "failed")])
def test_caught_errors_that_always_end_the_replay_are_retried_unless_a_result_follows(
    has_later_result, expected_state
):
    calls = []

    def job(order, input):
        with suppress(ConnectionError):
            return Text(text=order.step("ask", lambda: fail_first_call(calls)))
        if has_later_result:
            order.step("estimate", int)
        raise RuntimeError("No courier answered")

    assert run_job(job).state == expected_state


def test_a_fail_that_skips_a_finished_once_is_held_until_an_operator_accepts_it():
    stock = ["last item"]

    def job(order, input):
        if not stock:
            raise Fail("无货")
        order.once("reserve", stock.pop)
        order.sleep("pack", MINUTE)
        return input

    market, _ = create_job_market(job, **STEPS)
    order = market.order("job")
    market.run()
    assert 'once "reserve"' in order.held
    order.staff.resume()
    market.run()
    assert order.error["message"] == "无货"


def create_printer_market(effects, *names):
    def job(order, input):
        results = [order.once(name, lambda name=name: effects.append(name) or name) for name in names]
        order.sleep("dry", 5 * MINUTE)
        return Text(text=" ".join(results))

    return create_job_market(job, **STEPS)[0]


def deploy_printer(effects, old_names, new_names):
    market = create_printer_market(effects, *old_names)
    order = market.order("job")
    market.run(minutes=1)
    market.deploy_app(create_printer_market(effects, *new_names).app)
    market.run()
    return market, order


def test_each_renamed_once_is_held_until_an_operator_supplies_its_result():
    effects = []
    market, order = deploy_printer(effects, ["a", "b"], ["a2", "b2", "c"])
    assert 'once "a", "b" and reached "a2"' in order.held
    order.staff.resume("a")
    market.run()
    assert 'once "b" and reached "b2"' in order.held
    order.staff.resume("b")
    market.run()
    assert (order.output, effects) == ({"text": "a b c"}, ["a", "b", "c"])


def test_running_a_new_once_does_not_let_a_renamed_once_after_it_repeat():
    effects = []
    market, order = deploy_printer(effects, ["a"], ["new", "a2"])
    assert 'once "a" and reached "new"' in order.held
    order.staff.resume()
    market.run()
    assert 'once "a" and reached "a2"' in order.held
    order.staff.resume("a")
    market.run()
    assert (order.output, effects) == ({"text": "new a"}, ["a", "new"])


def test_a_rollback_resolves_a_renamed_once():
    effects = []
    market, order = deploy_printer(effects, ["a"], ["a2"])
    market.deploy_app(create_printer_market(effects, "a").app)
    order.staff.resume()
    market.run()
    assert (order.output, effects) == ({"text": "a"}, ["a"])


def test_a_result_that_omits_a_finished_once_is_held():
    market, order = deploy_printer([], ["a", "b"], ["a"])
    assert 'once "b" and returned' in order.held
    order.staff.resume()
    market.run()
    assert order.output == {"text": "a"}


def test_a_change_from_steps_to_plain_code_holds_the_order():
    effects = []
    market = create_printer_market(effects, "a")
    order = market.order("job")
    market.run(minutes=1)
    market.deploy_app(create_job_market(lambda order, input: effects.append("plain"), **ASYNC)[0].app)
    market.run()
    assert ("from steps to plain" in order.held, effects) == (True, ["a"])


def test_results_hold_only_the_steps_that_the_execution_has_passed():
    observations = []

    def job(order, input):
        order.step("a", int)
        observations.append(order.results)
        order.step("b", int)
        order.sleep("rest", MINUTE)
        return input

    run_job(job)
    assert observations == [{"a": 0}] * 2


@pytest.mark.parametrize("final_value", [0, "", [], True])
def test_wait_treats_only_none_and_false_as_not_yet(final_value):
    values = [False, None, final_value]
    order = run_job(lambda order, input: Text(text=repr(order.wait("paid", lambda: values.pop(0)))))
    assert order.output == {"text": repr(final_value)}


def test_a_usage_error_is_not_retried_unless_it_is_a_missing_secret():
    assert run_job(lambda order, input: order.progress(50)).record.execution_count == 1
    market, action = create_job_market(lambda order, input: Text(text=action.app.secret("key")), **STEPS)
    order = market.order("job")
    market.run(seconds=10)
    market.secrets["key"] = "set late"
    market.run()
    assert order.output == {"text": "set late"}


def test_a_step_costs_one_write_and_a_replay_writes_no_progress():
    def count_calls(step_count, poll_count):
        values = [False] * poll_count + [True]

        def job(order, input):
            for index in range(step_count):
                order.step(str(index), int)
            order.progress(-1e-17)
            order.progress(1 + 1e-9)
            order.wait("paid", lambda: values.pop(0))
            return input

        market, _ = create_job_market(job, **STEPS)
        calls = []
        for method in ("get", "put"):
            record_method_calls(market.table, method, calls)
        market.order("job")
        market.run()
        return calls.count("put"), calls.count("get")

    write_count, read_count = count_calls(0, 0)
    assert count_calls(5, 0) == (write_count + 5, read_count)
    assert count_calls(0, 5)[0] == write_count + 5 * 2  # each poll takes the lease and releases it


def test_a_replay_uploads_an_attachment_only_if_its_content_changed():
    contents = [b"first", b"first", b"second"]

    def job(order, input):
        file = order.attach("a.txt", contents.pop(0))
        for name in "ab":
            order.sleep(name, MINUTE)
        return Text(text=file.url)

    market, _ = create_job_market(job, **STEPS)
    uploads = []
    record_method_calls(market.bucket, "put_file", uploads)
    order = market.order("job")
    market.run()
    key = "files/" + order.output["text"].rpartition("/")[2]
    assert (len(uploads), market.bucket.get_many([key])) == (2, [b"second"])
