"""Simulated operators. They check the ground truth before acting, with delays and concurrent changes."""

from contextlib import suppress

from purvey.engine.operator_service import OperatorService
from purvey.engine.repository import NotFound, OrderRepository
from purvey.orders.commands import Refused
from purvey.supplier.errors import Invalid
from tests.simulation.order_trace import AT_MOST_ONCE, CANCEL_STOPS_WORK
from tests.simulation.sample_supplier import Quote, SampleOutput

NAME = "小王"
_STATUS_GROUPS = ("held", "waiting", "undelivered", "waiting+undelivered")


class SimulatedOperators:
    def __init__(self, simulation):
        self._simulation = simulation
        self._random = simulation.random

    def schedule_review(self, trace):
        """Schedules an operator's review if the order is in a status group that needs one."""
        if (
            trace.item.index_entry.status_group in _STATUS_GROUPS
            and not trace.review_scheduled
            and not trace.ignored_by_operators
        ):
            trace.review_scheduled = True
            self._simulation.scheduler.schedule(self._random.random() ** 4 * 600, self._review_order, trace)

    def interfere(self, trace):
        if trace.item:
            self._simulation.aws.invoke_function(
                "desk", trace, self._run_operation, trace, self._apply_random_operation
            )

    def _review_order(self, trace):
        resolved = (
            self._simulation.aws.invoke_function(
                "desk", trace, self._run_operation, trace, self._handle_order
            )
            is True
        )
        if not resolved:
            self._simulation.scheduler.sleep(20)
        trace.review_scheduled = False
        if not trace.deleted and (not resolved or trace.item.index_entry.status_group != "waiting"):
            self.schedule_review(trace)

    def _run_operation(self, services, trace, operation, invocation):
        with suppress(NotFound, Invalid):
            record = OrderRepository(services).get(trace.item.key.removeprefix("order#"))
            try:
                return operation(OperatorService(services, NAME), trace, record)
            except Refused as refused:
                self._simulation.log_event(trace, f"operation refused: {refused.code}")
        return False

    def _handle_order(self, service, trace, record):
        if record.held:
            self._resolve_held_order(service, trace, record)
        elif record.status_group == "undelivered":
            self._redeliver_events(service, record)
        elif record.pending_input:
            self._submit_review(service, trace, record)
        elif record.status_group == "waiting" and record.is_collecting_proposals:
            for _ in range(self._random.randrange(3) if len(record.proposals) < 4 else 0):
                self._add_proposal(service, trace, record)
        elif record.status_group == "waiting":
            self._fulfil_order(service, trace, record)
        return True

    def _resolve_held_order(self, service, trace, record):
        proposal = _get_selected_proposal_id(record)
        lost_step = record.irreversible and (record.irreversible.step or "").removesuffix("@v2")
        delivered, lost = trace.jobs[proposal, "deliver"], trace.jobs[proposal, lost_step or "deliver"]
        self._simulation.coverage["held order resolved"] += 1
        if trace.stopped or (
            not delivered.receipt and (record.action_snapshot.mode == "sync" or self._draw_boolean(0.2))
        ):
            self._fail_order(service, trace, record)
        elif lost_step and lost.receipt and self._draw_boolean(0.7):
            service.resume(record.id, lost.receipt, runs=record.execution_count)
        elif lost.receipt or (delivered.receipt and not lost_step):
            self._complete_order(service, trace, record, delivered)
        else:
            lost.allowed_starts = lost.start_count + 1
            lost.resumed_after_commit |= record.committed
            service.resume(record.id, runs=record.execution_count)

    def _submit_concurrent_review(self, trace):
        self._simulation.aws.invoke_function("desk", trace, self._run_operation, trace, self._submit_review)

    def _submit_review(self, service, trace, record):
        if self._draw_boolean(0.5):  # races against a second operator, or against the customer
            actions = (*trace.customer.list_interfering_actions(), self._submit_concurrent_review)
            self._simulation.scheduler.schedule(self._random.random(), self._random.choice(actions), trace)
        self._simulation.scheduler.sleep(self._random.random())
        token, was_cancelled = f"T{self._random.randrange(10**9)}", trace.cancelled
        try:
            updated = service.submit_input(record.id, "review", {"token": token})
        except Refused as refused:
            if refused.code in ("already_submitted", "input_timed_out") or refused.state == "cancelled":
                self._simulation.coverage[f"input refused: {refused.code}"] += 1
            raise
        trace.require(not was_cancelled, CANCEL_STOPS_WORK, "input was accepted after 'cancelled'")
        trace.record_review(_get_selected_proposal_id(updated), token)

    def _fulfil_order(self, service, trace, record):
        proposal = _get_selected_proposal_id(record)
        job = trace.jobs[proposal, "deliver"]
        if not job.receipt:
            if self._draw_boolean(0.1):
                return self._withdraw_proposal(service, trace, record, proposal)
            if service.commit(record.id, proposal).has_ended:
                return None
            if not trace.stopped:
                trace.record_side_effect(trace.begin_job(proposal, "deliver"), proposal)
            trace.maybe_interfere()
            self._simulation.scheduler.sleep(self._random.random() * 2)
        if trace.stopped:
            return self._fail_order(service, trace, record)
        return self._complete_order(service, trace, record, job)

    def _complete_order(self, service, trace, record, job):
        trace.require(job.receipt, AT_MOST_ONCE, "a later step began before the first had taken effect")
        job.finished = True
        service.complete(
            record.id,
            SampleOutput(receipt=job.receipt, padding=trace.padding),
            _get_selected_proposal_id(record),
        )

    def _redeliver_events(self, service, record):
        replies = {
            entry.detail.split(":")[0]: entry.detail
            for entry in record.timeline
            if entry.event_type == "parked"
        }
        if all("HTTP 409" in replies.get(event.kind, "") for event in record.outbox if event.dead_lettered):
            service.dismiss(record.id)
        elif self._simulation.aws.dead_letters and self._draw_boolean(0.5):
            self._simulation.aws.redrive_dead_letters()
        else:
            service.resend(record.id)

    def _apply_random_operation(self, service, trace, record):
        if record.input_requests and self._draw_boolean(0.5):
            self._submit_review(service, trace, record)
        elif record.state == "completed":
            service.dispute(record.id, "重复下单")
        elif record.proposals and self._draw_boolean(0.7):
            stored_proposal = record.selected_proposal or self._random.choice(record.proposals)
            self._withdraw_proposal(service, trace, record, stored_proposal.id)
        elif record.action_snapshot.mode == "async_multi" and self._draw_boolean(0.7):
            self._add_proposal(service, trace, record)
        elif self._draw_boolean(0.5):
            self._fail_order(service, trace, record)
        else:
            service.resend(record.id)

    def _add_proposal(self, service, trace, record):
        if not (trace.is_test and callable(trace.action_spec.rehearsal)):
            id = f"s{self._random.randrange(10_000)}"
            service.propose(record.id, id, "人工方案", Quote(padding=trace.padding), price_cents=12_000)

    def _withdraw_proposal(self, service, trace, record, proposal):
        if proposal is None:
            return self._fail_order(service, trace, record)
        service.withdraw(record.id, proposal, "对方没有档期")
        return trace.closed.add(proposal)

    def _fail_order(self, service, trace, record):
        service.fail(record.id, "无法办理")
        trace.closed.add(None)

    def _draw_boolean(self, probability):
        return self._random.random() < probability


def _get_selected_proposal_id(record):
    return record.selected_proposal and record.selected_proposal.id
