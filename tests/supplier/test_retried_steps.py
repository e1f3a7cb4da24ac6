"""A step that runs again after its error was caught, and the results that were derived from the fallback."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import httpx
import pytest

from purvey import Retry
from tests.sample_supplier import STEPS, Text, create_job_market, raise_error
from tests.supplier.jobs import fail_first_call, run_job


def get_courier(order, fn):
    try:
        return order.step("courier", fn)
    except Exception as error:
        return f"spare after {type(error).__name__}"


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("ending", ["retry", "reraise", "wrap"])
def test_results_derived_from_a_fallback_are_computed_again(ending, is_async):
    calls, earlier_calls = [], []

    def job(order, input):
        order.step("earlier", lambda: earlier_calls.append(1))
        courier, caught_error = "spare", None
        try:
            courier = order.step("courier", lambda: fail_first_call(calls))
        except ConnectionError as error:
            caught_error = error
        label = order.step("label", lambda: f"label for {courier}")
        if caught_error and ending == "wrap":
            raise RuntimeError from caught_error
        if caught_error:
            raise caught_error if ending == "reraise" else Retry
        return Text(text=label)

    async def async_job(order, input):
        return job(order, input)

    order = run_job(async_job if is_async else job)
    assert (order.output, earlier_calls, order.record.step_errors) == ({"text": "label for ok"}, [1], {})


def test_a_finished_once_and_the_results_before_it_are_kept():
    calls, effects = [], []

    def job(order, input):
        order.step("quote", lambda: effects.append("quote"))
        order.once("pay", lambda: effects.append("pay"))
        courier = get_courier(order, lambda: fail_first_call(calls))
        label = order.step("label", lambda: courier)
        if courier != "ok":
            raise Retry
        return Text(text=order.once("ship", lambda: effects.append(label) or label))

    assert (run_job(job).output, effects) == ({"text": "ok"}, ["quote", "pay", "ok"])


def test_a_once_that_a_slower_thread_has_yet_to_replay_is_kept():
    calls, effects = [], []

    def job(order, input):
        may_pay = threading.Event()

        def pay():
            may_pay.wait()
            order.step("quote", lambda: effects.append("quote"))
            order.once("pay", lambda: effects.append("pay"))

        with ThreadPoolExecutor(1) as pool:
            payment = pool.submit(pay)
            if not calls:
                may_pay.set()
                payment.result()
            courier = get_courier(order, lambda: fail_first_call(calls))
            may_pay.set()
        label = order.step("label", lambda: courier)
        return Text(text=label) if courier == "ok" else raise_error(Retry())

    assert (run_job(job).output, effects) == ({"text": "ok"}, ["quote", "pay"])


def test_later_results_are_kept_while_the_step_fails_in_the_same_way_and_a_once_ends_its_retries():
    calls, submissions = [], []

    def job(order, input):
        get_courier(order, lambda: calls.append(1) or raise_error(OSError(f"request {len(calls)}")))
        order.step("submit", lambda: submissions.append(1))
        if order.retry_count < 3:
            raise Retry
        order.once("ship", int)
        order.sleep("rest", timedelta(minutes=1))
        return input

    assert (run_job(job).state, len(calls), submissions) == ("completed", 4, [1])


def test_another_http_status_is_another_outcome():
    statuses = [503, 404]

    def fetch_courier():
        httpx.Response(statuses.pop(0), request=httpx.Request("GET", "https://shop.test")).raise_for_status()

    def job(order, input):
        try:
            order.step("courier", fetch_courier)
        except httpx.HTTPStatusError as error:
            status = error.response.status_code
        text = order.step("label", lambda: str(status))
        return Text(text=text) if status == 404 else raise_error(Retry())

    assert run_job(job).output == {"text": "404"}


def test_later_errors_and_sleeps_are_discarded_too():
    calls, wake_times = [], []

    def job(order, input):
        courier = get_courier(order, lambda: fail_first_call(calls))
        label = "none"
        with suppress(KeyError):
            label = order.step("label", lambda: {"ok": "printed"}[courier])
        order.sleep("dry", timedelta(minutes=5))
        wake_times.append(market.now())
        return Text(text=label) if courier == "ok" else raise_error(Retry())

    market, _ = create_job_market(job, **STEPS)
    order = market.order("job")
    market.run()
    assert order.output == {"text": "printed"}
    assert wake_times[1] - wake_times[0] >= 300


def test_storage_is_rewritten_without_counting_twice():
    calls = []

    def job(order, input):
        storage = order.customer.storage
        courier = get_courier(order, lambda: fail_first_call(calls))
        storage.set("visits", storage.get("visits", 0) + 1)
        storage.increment("total")
        storage.set("courier", courier)
        values = [storage.get(key) for key in ("visits", "total", "courier")]
        return Text(text=str(values)) if courier == "ok" else raise_error(Retry())

    assert run_job(job).output == {"text": "[1, 1, 'ok']"}


def test_a_failed_attempt_is_not_retried_after_a_later_attempt_succeeded():
    calls, later_calls = [], []

    def job(order, input):
        while get_courier(order, lambda: fail_first_call(calls)) != "ok":
            pass
        fail_first_call(later_calls, Retry())
        return input

    assert (run_job(job).state, len(calls)) == ("completed", 2)


@pytest.mark.parametrize("concurrency", ["tasks", "threads"])
def test_an_uncaught_error_keeps_the_results_of_concurrent_steps(concurrency):
    calls, fetched_indexes = [], []

    def fetch_page(order, index):
        order.step(
            f"page-{index}", lambda: fetched_indexes.append(index) if index else fail_first_call(calls)
        )

    async def run_tasks(order, input):
        async def fetch_in_task(index):
            fetch_page(order, index)

        await asyncio.gather(*map(fetch_in_task, range(4)))
        return input

    def run_threads(order, input):
        with ThreadPoolExecutor(1) as pool:
            for future in [pool.submit(fetch_page, order, index) for index in range(4)]:
                future.result()
        return input

    order = run_job(run_tasks if concurrency == "tasks" else run_threads)
    assert (order.state, fetched_indexes) == ("completed", [1, 2, 3])


def test_an_execution_that_retries_early_does_not_forget_the_later_results():
    calls = []

    def job(order, input):
        courier = get_courier(order, lambda: calls.append(1) or (len(calls) > 2 and "ok") or 1 / 0)
        if len(calls) == 2:
            raise Retry
        label = order.step("label", lambda: courier)
        return Text(text=label) if courier == "ok" else raise_error(Retry())

    assert run_job(job).output == {"text": "ok"}
