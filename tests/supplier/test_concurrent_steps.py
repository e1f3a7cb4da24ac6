"""Steps in threads and tasks."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from purvey import Fail, Retry
from purvey.engine import replay
from purvey.supplier import async_bridge
from tests.sample_supplier import ASYNC, STEPS, Text, create_job_market
from tests.supplier.jobs import MINUTE, fail_first_call, run_job


def test_a_pause_releases_a_once_that_waits_for_the_replay(monkeypatch):
    outcomes, is_waiting = [], threading.Event()

    def wait_for_replay(future, timeout_seconds):
        is_waiting.set()
        outcomes.append(async_bridge.wait_for_future(future, timeout_seconds))

    def job(order, input):
        if order.retry_count:
            with ThreadPoolExecutor() as pool:
                pool.submit(order.once, "new", int)
                is_waiting.wait()
                order.sleep("rest", timedelta(days=1))
        order.once("old", int)
        raise Retry

    monkeypatch.setattr(replay, "wait_for_future", wait_for_replay)
    run_job(job)
    assert outcomes == [True]


def test_steps_that_fail_together_are_retried_together():
    calls_by_index = [[] for _ in range(8)]

    async def job(order, input):
        async def fetch_page(index):
            return order.step(f"page-{index}", lambda: fail_first_call(calls_by_index[index]))

        await asyncio.gather(*map(fetch_page, range(8)))
        return input

    order = run_job(job)
    assert (order.state, order.record.execution_count) == ("completed", 2)


def test_steps_in_threads_run_one_at_a_time_and_may_report_progress():
    events = []

    def job(order, input):
        def post(name):
            events.append(name)
            order.progress(0.5)
            time.sleep(0.01)
            events.append(name)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda name: order.once(name, lambda: post(name)), "abcd"))
        return input

    assert run_job(job).state == "completed"
    assert events[::2] == events[1::2] and sorted(events[::2]) == list("abcd")


def test_a_new_once_waits_for_a_slower_thread_to_replay_a_finished_one():
    effects, calls = [], []

    def job(order, input):
        def replay_slowly():
            time.sleep(0.05)
            order.once("a", lambda: effects.append("a"))

        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(replay_slowly)
            if not calls:
                future.result()
            fail_first_call(calls)
            order.once("b", lambda: effects.append("b"))
        return input

    assert (run_job(job).state, effects) == ("completed", ["a", "b"])


def test_a_renamed_once_in_async_code_is_held(monkeypatch):
    monkeypatch.setattr(replay, "_CONCURRENT_REPLAY_TIMEOUT_SECONDS", 0.01)
    effects = []

    async def job(order, input):
        order.once(f"post-{len(effects)}", lambda: effects.append(1))
        order.sleep("rest", MINUTE)

    assert ("skipped" in run_job(job).held, effects) == (True, [1])


def test_a_step_nested_through_a_thread_pool_is_refused():
    def job(order, input):
        with ThreadPoolExecutor(1) as pool:
            order.step("outer", lambda: pool.submit(order.step, "inner", int).result())

    assert any("inside the step 'outer'" in entry.detail for entry in run_job(job).record.timeline)


def test_the_order_ends_only_after_a_once_in_a_background_thread():
    def job(order, input):
        started = threading.Event()
        threading.Thread(target=order.once, args=("a", lambda: started.set() or time.sleep(0.05))).start()
        started.wait()
        return input

    order = run_job(job)
    assert (order.state, list(order.record.steps)) == ("completed", ["a"])


def test_a_failing_task_does_not_interrupt_a_running_once():
    effects, calls = [], []

    async def job(order, input):
        started = asyncio.Event()

        async def pay():
            started.set()
            await asyncio.sleep(0.02)
            effects.append("paid")

        async def run_payment():
            order.once("pay", pay)

        async with asyncio.TaskGroup() as group:
            group.create_task(run_payment())
            if not calls:
                await started.wait()
            fail_first_call(calls)
        return input

    assert (run_job(job).state, effects) == ("completed", ["paid"])


@pytest.mark.parametrize(
    ("errors", "expected_outcome"),
    [
        ([Fail("无货")], "failed"),
        ([Retry(), Fail("无货")], "failed"),
        ([Retry(timedelta(hours=1.5))], "working"),
        ([Fail("无货"), ConnectionError()], "held"),
    ],
)
def test_fail_and_retry_pass_through_task_groups_unless_another_error_occurred(errors, expected_outcome):
    async def raise_in_group(error):
        raise ExceptionGroup("inner", [error])

    async def job(order, input):
        async with asyncio.TaskGroup() as group:
            for error in errors:
                group.create_task(raise_in_group(error))

    order = run_job(job, **ASYNC)
    assert ("held" if order.held else order.state) == expected_outcome


def test_a_swallowed_pause_starts_no_further_step():
    start_times = []

    async def job(order, input):
        async def rest():
            order.sleep("rest", MINUTE)

        await asyncio.gather(rest(), return_exceptions=True)
        order.once("post", lambda: start_times.append(market.now()))
        return input

    market, _ = create_job_market(job, **STEPS)
    accepted_at = market.order("job").record.created_at
    market.run()
    assert len(start_times) == 1 and start_times[0] >= accepted_at + 60


def test_executions_on_different_threads_share_one_loop_and_cancel_their_tasks():
    loops, tasks = set(), []

    async def start_task():
        loops.add(asyncio.get_running_loop())
        tasks.append(asyncio.create_task(asyncio.sleep(600)))

    async def async_job(order, input):
        await start_task()
        await asyncio.to_thread(order.step, "a", start_task)
        return input

    for job in (async_job, lambda order, input: order.step("a", start_task) or input):
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(run_job, job).result().state == "completed"
    assert (len(loops), [task.cancelled() for task in tasks]) == (1, [True] * 3)


def test_an_async_action_may_block_on_a_thread_pool_that_runs_an_async_step(monkeypatch):
    monkeypatch.setattr(async_bridge, "_BLOCKED_LOOP_TIMEOUT_SECONDS", 0.01)

    async def job(order, input):
        with ThreadPoolExecutor(1) as pool:
            return Text(text=pool.submit(order.once, "a", lambda: asyncio.sleep(0, "ok")).result())

    assert run_job(job).output == {"text": "ok"}


def test_sys_exit_in_a_task_does_not_stop_the_event_loop():
    calls = []

    async def exit_on_first_call():
        return fail_first_call(calls, SystemExit())

    async def job(order, input):
        return Text(text=await asyncio.create_task(exit_on_first_call()))

    assert run_job(job).output == {"text": "ok"}
