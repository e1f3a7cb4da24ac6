"""The supplier's code. It follows the API contract, suffers faults, and records its effects in the trace."""

from datetime import timedelta
from functools import partial
from itertools import count
from typing import Annotated

from greenlet import getcurrent
from pydantic import AfterValidator, BaseModel, Field

from purvey import Fail, InputTimeoutError, Retry
from tests.simulation.order_trace import (
    AT_MOST_ONCE,
    BILLING,
    CANCEL_STOPS_WORK,
    NEVER_LOST,
    SAME_VALUES,
    TEST_ORDERS_ISOLATED,
)
from tests.simulation.threads import run_concurrently

CITY = "杭州"
_serial_numbers = count(10**11)  # of constant length, so that earlier seeds change no size


class Address(BaseModel):
    city: str = "未填"


class SampleInput(BaseModel):
    number: int = Field(alias="trace_number")
    padding: str = ""
    address: Address
    # No two validations give the same values.
    reference: int = Field(default_factory=lambda: next(_serial_numbers))
    voucher: Annotated[str, AfterValidator(lambda code: f"{code}-{next(_serial_numbers)}")]


def build_input_document(trace_number, padding):
    return {"trace_number": trace_number, "padding": padding, "address": {"city": CITY}, "voucher": "V"}


class Quote(BaseModel):
    padding: str = ""


class SampleOutput(BaseModel):
    receipt: str
    padding: str = ""


class Review(BaseModel):
    token: str = "test order"


class SupplierCodeError(Exception):
    """An ordinary error in the supplier's code."""


class CourierError(SupplierCodeError):
    """The supplier's code catches it, and takes another branch."""


def enter_real_handler(input, handler_name):
    trace = getcurrent().process.simulation.traces[input.number]
    safe = not trace.is_test or trace.action_spec.code == "readonly" or trace.action_spec.rehearsal == "same"
    trace.require(input.padding == trace.input_padding, NEVER_LOST, "the input was corrupted")
    trace.require(safe, TEST_ORDERS_ISOLATED, f"{handler_name} ran for a test order")
    trace.require([*vars(input.address).values()] == [CITY], SAME_VALUES, "a field fell back to its default")
    trace.require(input.voucher.count("-") == 1, SAME_VALUES, "a validated value was validated again")
    if handler_name != "check" and trace.action_spec.mode != "sync":  # those validate each request
        values = input.reference, input.voucher
        trace.validated_values = trace.validated_values or values
        trace.require(values == trace.validated_values, SAME_VALUES, f"{handler_name} got other input values")
    return trace


def draw_boolean(trace, probability):
    return trace.simulation.random.random() < probability


def simulate_work(trace):
    process = getcurrent().process
    trace.maybe_interfere()
    if process.should_inject("crash in supplier code"):
        process.kill()
    if process.should_inject("code hangs"):
        process.run_supplier_code(1000)
    max_seconds = 3 if process.function != "worker" else 80
    process.sleep(process.simulation.random.random() ** 6 * max_seconds + 0.01)
    if process.should_inject("code raises"):
        raise SupplierCodeError("上游出错")


def maybe_raise(trace, proposal=None):
    if trace.simulation.faults.should_inject("code raises Retry"):
        raise Retry(timedelta(seconds=2) if draw_boolean(trace, 0.5) else None)
    if draw_boolean(trace, 0.15 if proposal else 0.03):
        raise Fail("已经约满")


def run_irreversible_job(trace, proposal, name, *, finishes):
    job = trace.begin_job(proposal, name)
    simulate_work(trace)
    try:
        if name == "deliver":
            maybe_raise(trace, proposal)
            if job.blocked_cancel and draw_boolean(trace, 0.3):
                raise Retry
            if trace.stopped:
                raise Fail("已经停止")
    except (Retry, Fail):
        job.start_count -= 1
        if job.blocked_cancel and not (job.start_count or job.resumed_after_commit):
            job.allowed_starts = 0
        raise
    trace.require_open_for(proposal)
    trace.record_side_effect(job, proposal)
    job.finished, getcurrent().process.had_effect = finishes, True
    simulate_work(trace)
    return job.receipt


def check(order, input):
    maybe_raise(enter_real_handler(input, "check"))


def run_readonly(order, input, proposal=None):
    trace = enter_real_handler(input, "the action")
    simulate_work(trace)
    maybe_raise(trace, proposal)
    return SampleOutput(receipt=trace.create_receipt(proposal and proposal.id), padding=trace.padding)


def deliver_without_steps(order, input, proposal=None):
    trace = enter_real_handler(input, "the action")
    receipt = run_irreversible_job(trace, proposal and proposal.id, "deliver", finishes=True)
    return SampleOutput(receipt=receipt, padding=trace.padding)


def deliver_in_steps(order, input, proposal=None):
    trace = enter_real_handler(input, "the action")
    selected_id = proposal and proposal.id

    def create_draft():
        trace.require((selected_id, "draft") not in trace.steps, AT_MOST_ONCE, "a stored step was run again")
        simulate_work(trace)
        trace.require(not trace.cleaned_up, CANCEL_STOPS_WORK, "a step was still running after on_cancel")
        return [selected_id, trace.simulation.random.random(), trace.padding]

    returned_results = {}

    def confirm_results():
        """Called as a step starts: every result that was returned before it must have been stored."""
        trace.steps.update(returned_results)

    def poll_outcome():
        confirm_results()
        if trace.stopped:
            raise Fail("已经停止")
        if draw_boolean(trace, 0.2):
            return trace.simulation.random.choice((None, False))
        trace.jobs[selected_id, "deliver"].finished = True
        return True

    def require_same_on_replay(name, result):
        returned_results[selected_id, name] = result
        same = trace.steps.get((selected_id, name), result) == result
        trace.require(same, AT_MOST_ONCE, f"the step {name} gave another result on replay")
        return result

    def reserve_courier():
        if draw_boolean(trace, 0.4):
            raise CourierError

    def choose_carrier():
        try:
            order.step("reserve", reserve_courier)
        except CourierError:
            trace.simulation.coverage["step error caught"] += 1
            return "post"
        return "courier"

    def run_job_once(name):
        def run_job():
            confirm_results()
            trace.carriers[selected_id] = carrier
            return run_irreversible_job(trace, selected_id, name, finishes=False)

        suffix = "@v2" if getcurrent().process.release.change == "once renamed" else ""
        return order.once(name + suffix, run_job)

    def run_all(*functions):
        if trace.concurrency == "none":
            return [function() for function in functions]
        return run_concurrently(functions, as_task_group=trace.concurrency == "task group")

    if trace.misuses_progress:
        order.progress(50)
    (drafted_for, *_), carrier = run_all(
        lambda: require_same_on_replay("draft", order.step("draft", create_draft)), choose_carrier
    )
    if trace.jobs[selected_id, "deliver"].start_count:
        is_same = trace.carriers.get(selected_id, carrier) == carrier
        trace.require(is_same, SAME_VALUES, "a replay took another branch than the once before it")
    trace.require(drafted_for == selected_id, BILLING, "a selection replayed another proposal's step")
    if trace.path_selector % 5 == 0:
        order.sleep("pause", timedelta(seconds=1000 if trace.path_selector % 4 == 0 else 5))
    if trace.path_selector % 7 < 2:
        require_same_on_replay("review", request_review(order, trace, selected_id))
    receipt = require_same_on_replay("deliver", run_job_once("deliver"))
    trace.simulation.faults.maybe_redeploy()
    if trace.path_selector % 2 == 0 and trace.concurrency == "none":
        getcurrent().process.run_supplier_code(trace.simulation.random.choice((0.02, 0.2, 5)))
    if trace.path_selector % 3 == 0:
        order.progress(0.5)
        run_all(partial(run_job_once, "invoice"), partial(run_job_once, "label"))
        order.progress(0.1 * 3 / 0.3)  # slightly above 1
    if selected_id and trace.path_selector % 13 == 0:
        raise Fail("已经约满")  # withdraws a selection whose `once` has finished
    if trace.path_selector % 11 == 0:
        order.hand_over()
    run_all(partial(order.wait, "outcome", poll_outcome, every=timedelta(seconds=8)))
    trace.require(trace.jobs[selected_id, "deliver"].finished, BILLING, "wait returned before the outcome")
    return SampleOutput(receipt=receipt, padding=trace.padding)


def request_review(order, trace, selected_id):
    timeout = timedelta(seconds=15) if trace.path_selector % 2 else None
    try:
        token = order.request_input("review", Review, parts=[trace.padding], timeout=timeout).token
    except InputTimeoutError:
        token = None
    trace.simulation.coverage["input received" if token else "input timed out"] += 1
    trace.record_review(selected_id, token)
    return token


def gather_proposals(order, input):
    trace = enter_real_handler(input, "the gatherer")
    for number in range(1 + trace.path_selector % 3):
        simulate_work(trace)
        ready = trace.action_spec.code == "readonly" and number != 1
        add_proposal(order, trace, f"p{number}", trace.padding, ready=ready)
    if trace.path_selector % 7 < 3:
        simulate_work(trace)
        order.withdraw("p0", "档期已满")
    if trace.path_selector % 4 == 0:
        order.hand_over()


def add_proposal(order, trace, id, padding, *, ready):
    output = None
    if ready:
        output = SampleOutput(receipt=f"R{trace.number}x{id}")
        trace.receipts[output.receipt] = id
    order.propose(id, f"方案{id}", Quote(padding=padding), price_cents=9900, deliver=output)


def dry_run(order, input):
    trace = getcurrent().process.simulation.traces[input.number]
    trace.require(trace.is_test, TEST_ORDERS_ISOLATED, "the dry-run handler ran for a real order")
    if trace.action_spec.mode == "async_multi":
        return add_proposal(order, trace, "p0", "", ready=True)
    return SampleOutput(receipt=trace.create_receipt(None))


def try_cancel(order, input):
    trace = enter_real_handler(input, "try_cancel")
    simulate_work(trace)
    if draw_boolean(trace, 0.7) and not any(job.finished for job in trace.jobs.values()):
        trace.stopped = True
        trace.simulation.coverage["try_cancel stopped the work"] += 1
    trace.simulation.log_event(trace, f"try_cancel returned {trace.stopped}")
    simulate_work(trace)
    return trace.stopped


def on_cancel(order, input):
    trace = enter_real_handler(input, "on_cancel")
    trace.cleaned_up = True
    trace.simulation.coverage["on_cancel run"] += 1
    trace.simulation.log_event(trace, "on_cancel runs")
    simulate_work(trace)
    if trace.cleanup_always_fails:
        raise SupplierCodeError("退款接口不可用")
    trace.cleanup_finished = True


def parse_chat_input(chat):
    number, _, padding = chat.text.partition(" ")
    return build_input_document(int(number), padding), "tester" if chat.user_id == "tester" else None
