"""The simulation of one seed: a supplier's stack, customers on both markets, operators and faults."""

from collections import Counter
from contextlib import contextmanager
from functools import partial
from random import Random
from types import SimpleNamespace
from unittest.mock import patch

from greenlet import getcurrent
from msgspec import json

from purvey.engine import log
from purvey.engine.ports import HttpReply, Unavailable, Unconfirmed
from purvey.markets.slashx import agent_turn, response_writer
from purvey.supplier.errors import Invalid, UsageError
from tests.simulation import chats, invariants, sales, slashx
from tests.simulation.fake_aws import FakeAws
from tests.simulation.fault_injection import FaultInjector, schedule_incidents
from tests.simulation.operators import SimulatedOperators
from tests.simulation.order_trace import (
    NEVER_LOST,
    NO_UNEXPECTED_ERROR,
    TEST_ORDERS_ISOLATED,
    OrderTrace,
    Violation,
)
from tests.simulation.relay import Relay
from tests.simulation.relay_order import RelayOrder
from tests.simulation.releases import ACTION_SPECS, BrokenDeployError, Release
from tests.simulation.sample_supplier import SupplierCodeError, build_input_document
from tests.simulation.scheduler import Scheduler
from tests.simulation.threads import patch_threading

ORDERS_PER_SEED = 10
START = 1_800_000_000.0
_MAX_CONTEXT_SWITCHES = 300_000


class Simulation:
    def __init__(self, seed, *, record_history=False):
        self.seed = seed
        self.random = random = Random(seed)
        self.history = [] if record_history else None
        self.coverage, self.final_states, self.races = Counter(), Counter(), Counter()
        self.scheduler = Scheduler(START)
        self.faults = FaultInjector(self)
        self.aws = FakeAws(self, Release(notifies=random.random() < 0.1))
        self.relay = Relay(self)
        self.operators = SimulatedOperators(self)
        self.interference_rate = random.choice((0.02, 0.08, 0.25))
        self.slashx_runs, self.interrupted_stream_count = {}, 0
        self.secrets_ever_set = set()
        self.hosts = {
            "relay.test": self.relay.connect,
            "slashx.test": partial(slashx.connect, self),
            "shop.test": self._receive_webhook,
            "bot.test": self._receive_webhook,
        }
        self.traces, self.traces_by_key = [], {}
        self.chat = chats.Chat(self)

    @property
    def price_cents(self):
        """The supplier changes its prices while the orders arrive."""
        return 5050 if self.scheduler.now < START + 25 else 7700

    def run(self):
        """Runs until no actor is scheduled. Raises `Violation` if an invariant fails."""
        schedule_incidents(self)
        for number in range(ORDERS_PER_SEED):
            trace = OrderTrace(self, number, self.random.choice(ACTION_SPECS))
            trace.input_document = build_input_document(number, trace.input_padding)
            market = RelayOrder if self.random.random() < 0.75 else slashx.Conversation
            trace.customer = market(self, trace)
            self.traces.append(trace)
            self.scheduler.schedule(self.random.random() * 50, trace.customer.run_actor)
        self.scheduler.schedule(self.random.random() * 50, self.chat.run_actor)
        for delay in (invariants.STALLED_SECONDS, 1500):
            self.scheduler.schedule(
                self.faults.faults_end_at - START + delay, invariants.require_progress, self
            )
        try:
            if not self.scheduler.run(_MAX_CONTEXT_SWITCHES):
                raise Violation(NEVER_LOST, "actors are still scheduled after _MAX_CONTEXT_SWITCHES")
            self.scheduler.schedule(0, invariants.check_final_state, self)
            self.scheduler.run(_MAX_CONTEXT_SWITCHES)
            self.scheduler.schedule(0, sales.check_sales, self)
            self.scheduler.run(_MAX_CONTEXT_SWITCHES)
        except (Exception, BaseExceptionGroup) as error:
            raise Violation(NO_UNEXPECTED_ERROR, repr(error)) from error

    def simulate_network_delay(self):
        self.scheduler.sleep(
            self.random.random() * (6 if self.faults.should_inject("slow network") else 0.05)
        )

    def on_item_stored(self, writer, trace, item):
        if trace.item is None or not writer.startswith("sweeper"):
            trace.changed_at = self.scheduler.now
        item = invariants.expand_pages(self, trace, item)
        invariants.require_operator_entries_kept(trace, item)
        trace.item, trace.deleted, self.traces_by_key[item.key] = item, False, trace
        invariants.require_customer_waiting(self, trace)
        invariants.require_proposals_current(trace)
        self.operators.schedule_review(trace)
        if self.history is not None:
            self.log_event(trace, f"stored by {writer}: {_summarize_record(json.decode(item.body))}")

    def on_item_deleted(self, writer, trace):
        self.log_event(trace, f"deleted by {writer}")
        invariants.require_retained(self, trace, self.scheduler.now)
        trace.deleted = True

    def on_objects_deleted(self, prefix):
        _, order_id, task, *_ = prefix.split("/")
        trace = self.traces_by_key.get("order#" + order_id)
        if trace and not trace.deleted and json.decode(trace.item.body)["task_id"].endswith(task):
            invariants.require_retained(self, trace, self.scheduler.now)

    def log_event(self, trace, text):
        if self.history is not None:
            process = getattr(getcurrent(), "process", None)
            line = f"{self.scheduler.now - START:11.3f}  {process.name if process else '':11} {text[:300]}"
            self.history.append((trace or (process and process.trace), line))

    def _receive_webhook(self, process, url, body, headers):
        for key, trace in self.traces_by_key.items():
            if trace is process.trace or key.removeprefix("order#").encode() in body:
                trace.require(not trace.is_test, TEST_ORDERS_ISOLATED, f"{url} was notified of a test order")
        self.coverage["webhook or notification"] += 1
        return lambda: HttpReply(
            503 if self.faults.should_inject("callback answered 5xx or 429") else 200, b'{"errcode":0}'
        )


def _summarize_record(stored):
    flags = [
        flag for flag in ("committed", "held", "irreversible", "handed_over", "lingering") if flag in stored
    ]
    jobs = [name + "*" * ("lease" in job) for name, job in stored.get("jobs", {}).items()]
    events = [
        event["kind"] + "*" * ("lease" in event) + "".join(f"({m})" for m in ("parked", "void") if m in event)
        for event in stored.get("outbox", ())
    ]
    last = stored["timeline"][-1]
    last_entry = f"{last['who']} {last['what']} {last.get('note', '')}".strip()
    return " ".join(
        [stored.get("state", "working"), *flags, f"jobs={jobs} outbox={events} last: {last_entry}"]
    )


def _check_logged_failure(message, error, *, local):
    """The product logs unhandled errors and continues, so an unexpected `error` must fail the seed."""
    if not _is_expected(error):
        raise Violation(NO_UNEXPECTED_ERROR, f"{message}: {error!r}", getcurrent().process.trace) from error
    getcurrent().process.simulation.log_event(None, f"logs: {message}: {error!r}")


def _is_expected(error):
    process = getcurrent().process
    if isinstance(error, ExceptionGroup):
        return any(isinstance(member, SupplierCodeError) for member in error.exceptions)
    if isinstance(error, UsageError) and "order.progress" in str(error):
        return process.trace.misuses_progress
    if isinstance(error, Invalid | UsageError):
        return process.release.change == "input changed"
    return isinstance(error, Unavailable | Unconfirmed | SupplierCodeError | BrokenDeployError)


@contextmanager
def patch_product():
    """Replaces the product's log, and the timers and threads that it uses outside the ports."""
    timer = SimpleNamespace(monotonic=lambda: getcurrent().process.now())
    with (
        patch.object(log, "log_failure", _check_logged_failure),
        patch.object(log.logger, "disabled", True),
        patch.object(response_writer, "time", timer),
        patch.object(agent_turn, "AgentExecutor", chats.VirtualTimeAgent),
        patch_threading(),
    ):
        yield
