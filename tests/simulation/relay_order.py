"""Relay's state for one order, and the customer's behaviour."""

from tests.simulation.relay import UNAUTHORIZED, UNKNOWN, UNREACHABLE, is_temporary
from tests.simulation.response_monitor import RelayResponseMonitor

FINAL = ("completed", "failed", "cancelled", "expired")
_POLL_INTERVALS = (60, 120, 300)
_MAX_RESENDS = 8
_ATTEMPT_SECONDS = 50  # after this, an attempt has timed out and its lease has expired


class RelayOrder:
    def __init__(self, simulation, trace):
        self._simulation, self._scheduler, self._random, self._relay = (
            simulation,
            simulation.scheduler,
            simulation.random,
            simulation.relay,
        )
        self.trace = trace
        self.monitor = RelayResponseMonitor(trace)
        test_marker = self._random.choice(("id", "account")) if trace.is_test else None
        self.id = f"ord_{'cf' if test_marker == 'id' else '01'}{trace.number:010}"
        self._invoke = {
            "type": "action.invoke",
            "order_id": self.id,
            "action": trace.action_spec.name,
            "manifest_version": 1,
            "input": trace.input_document,
            "user": {
                "relay_uid": "u_customer1",
                "supplier_user_ref": "tester" if test_marker == "account" else None,
            },
            "idempotency_key": self.id,
        }
        self._relay.orders[self.id] = self
        self.state = "created"
        self.task_id = self.selected_id = self.output = None
        self.proposals, self.withdrawn, self._events = {}, set(), set()
        self._selecting, self._selections, self._selection_loop_running = None, 0, False
        self._indeterminate_until = 0
        self.abandoned_at = self.last_sent_at = None
        self.never_placed = self.lost_selection_response = self.abandoned_on_resend = (
            self.last_cancel_arrived
        ) = False
        self.received_callback_types = set()

    def list_interfering_actions(self):
        if self.task_id is None:
            return (self._repeat_invoke,)
        return (
            self._repeat_invoke,
            self._poll_task,
            self._poll_task,
            self._cancel_as_user,
            self._select_proposal,
        )

    def run_actor(self):
        self._relay.wait_until_up()
        self.state = "dispatched"
        if self._random.random() < 0.3:
            self._invoke["deadline_at"] = int(self._scheduler.now) + 60
        self._dispatch_order()
        # An administrator resends an order whose outcome is unknown.
        for resend in range(_MAX_RESENDS):
            if self.state == "dispatched":
                self._scheduler.sleep(self._random.uniform(1, 20) * 3**resend)
                self._simulation.coverage["order resent by Relay's administrator"] += 1
                self._dispatch_order()
        if self.task_id:
            if self._random.random() < 0.15:
                self._scheduler.schedule(self._random.random() ** 4 * 200, self._cancel_as_user)
            self._track_order()

    def _dispatch_order(self):
        for wait in (0, 1) if self.trace.action_spec.mode == "sync" else (0, 1, 4, 16):
            self._scheduler.sleep(wait)
            self.last_sent_at = sent_at = self._scheduler.now
            response = self._send_envelope(self._invoke)
            if response is not UNREACHABLE and not is_temporary(response):
                break
        if response is UNKNOWN:
            self._indeterminate_until = self._scheduler.now + _ATTEMPT_SECONDS
        elif response["status"] == "accepted":
            self.task_id = response["task_id"]
            if self.state == "dispatched":
                self.state = "accepted"
        elif response is not UNREACHABLE and response is not UNAUTHORIZED and not is_temporary(response):
            self._set_final_state(response["status"], response.get("output"))
        # After an unknown outcome, "nothing ran" covers the earlier attempt only once faults have stopped.
        elif not self._indeterminate_until or sent_at > max(
            self._indeterminate_until, self._simulation.faults.faults_end_at
        ):
            self.never_placed = self.state == "dispatched"
            self._set_final_state("failed")
        elif (
            self._relay.trusts_temporary_after_unknown
            and is_temporary(response)
            and self.state == "dispatched"
        ):
            self.abandoned_at, self.abandoned_on_resend = self._scheduler.now, True
            self._set_final_state("failed")

    def _repeat_invoke(self, _=None):
        if self.state != "created" and not self.never_placed:
            self._indeterminate_until = float("inf")
            self._send_envelope(self._invoke)
            self._indeterminate_until = self._scheduler.now + 3 * _ATTEMPT_SECONDS

    def _track_order(self):
        timeout, intervals = self.trace.action_spec.timeout, iter(_POLL_INTERVALS)
        expires_at, extended = self._scheduler.now + timeout, False
        poll_at = self._scheduler.now + next(intervals)
        while self.state not in FINAL:
            self._scheduler.sleep(max(0, min(poll_at, expires_at) - self._scheduler.now))
            if self.state in FINAL:
                return
            if poll_at <= expires_at:
                self._poll_task()
                poll_at = self._scheduler.now + next(intervals, 900)
                continue
            status = self._cancel_task("no_selection" if self.state == "awaiting_selection" else "expired")
            self.last_cancel_arrived = status == "cancel_failed"
            if extended and self.state not in FINAL:
                self.abandoned_at = self._scheduler.now
                self._set_final_state("expired")
            expires_at, extended = self._scheduler.now + timeout, True

    def _poll_task(self, _=None):
        known, selections, overlaps = list(self.proposals), self._selections, self._selecting
        response = self._send_request("task.poll")
        status = response["status"]
        if status == "proposals" and self.state not in FINAL:
            listed = {proposal["proposal_id"]: proposal for proposal in response["proposals"]}
            for proposal in listed.values():
                self._add_proposal(proposal)
            if not overlaps and selections == self._selections:
                for id in known:
                    if id not in listed:
                        self._withdraw_proposal(id)
        elif status == "completed":
            named = response["output"]["data"].get("proposal_id")
            if named and self.selected_id is None and self.state not in FINAL:
                if not self._relay.accepts_unselected_results:
                    return
                self.selected_id = named
            self._set_final_state(
                "completed", response["output"]
            )  # Relay does not check the id of a polled result
        elif status == "failed" and not is_temporary(response):
            self._set_final_state("failed")

    def _cancel_as_user(self, _=None):
        if self.state not in FINAL:
            self._cancel_task("user_cancelled")

    def _cancel_task(self, reason):
        if (status := self._send_request("task.cancel", reason=reason)["status"]) == "cancelled":
            self._set_final_state("cancelled" if reason == "user_cancelled" else "expired")
        return status

    def _run_selection_loop(self):
        for _ in range(4):
            self._scheduler.sleep(self._random.random() ** 3 * 60)
            if self.state != "awaiting_selection" or self._random.random() < 0.05:
                break
            self._select_proposal()
        self._selection_loop_running = False

    def _select_proposal(self, _=None):
        valid = [id for id in self.proposals if id not in self.withdrawn]
        if self.state != "awaiting_selection" or self._selecting or not valid or not self.task_id:
            return
        self._selecting = id = self._random.choice(valid)
        self._selections += 1
        response = self._send_request("proposal.select", proposal_id=id)
        self._selecting = None
        if response["status"] in ("selected", "completed") and self.state not in FINAL:
            self.withdrawn.discard(id)  # the response overrides a withdrawal that arrived before it
            self.state, self.selected_id = "accepted", id
            if "output" in response:
                self._set_final_state("completed", response["output"])

    def _send_request(self, type, **fields):
        envelope = {"type": type, "order_id": self.id, "task_id": self.task_id, **fields}
        repeats = type != "task.poll" and self._relay.repeats_cancel_and_select
        for wait in (0, 1, 4, 16) if repeats else (0,):
            self._scheduler.sleep(wait)
            response = self._send_envelope(envelope)
            self.lost_selection_response |= response is UNKNOWN and type == "proposal.select"
            if response is not UNREACHABLE and not is_temporary(response):
                break
        return response

    def _send_envelope(self, envelope):
        response = self._relay.send(self.trace, envelope, self.monitor.check_response)
        can_hold_result = (
            envelope["type"] in ("task.poll", "proposal.select") or self.trace.action_spec.mode == "sync"
        )
        if can_hold_result and (response is UNKNOWN or "output" in response):
            self.trace.may_have_returned_result = True
        return response

    def _add_proposal(self, proposal):
        self.proposals.setdefault(proposal["proposal_id"], proposal)
        if self.selected_id is None:
            self._await_selection()

    def _withdraw_proposal(self, id):
        self.withdrawn.add(id)
        if id == self.selected_id:
            self.selected_id = None
            self._await_selection()

    def _await_selection(self):
        if self.task_id is None:
            return
        self.state = "awaiting_selection"
        if not self._selection_loop_running:
            self._selection_loop_running = True
            self._scheduler.schedule(0, self._run_selection_loop)

    def _set_final_state(self, state, output=None):
        if self.state not in FINAL:
            self.state, self.output = state, output
            self._simulation.log_event(self.trace, f"Relay records the order as {state}")

    def handle_callback(self, event):
        """Returns the HTTP status and the error code."""
        key = (event["type"], event["event_id"])
        self.received_callback_types.add(event["type"])
        if key not in self._events:
            if refusal := self._apply_callback(event):
                return refusal
            self._events.add(key)
        return 200, ""

    def _apply_callback(self, event):
        type = event["type"]
        if type == "order.dispute":
            return None if self.state == "completed" else (409, "not_disputable")
        if self.state in FINAL:
            return 409, "terminal"
        if self.state == "dispatched" and not self._relay.accepts_early_callbacks:
            return 422, "invalid_transition"
        if type == "proposal.add":
            self._add_proposal(event["proposal"])
        elif type == "proposal.withdraw":
            if event["proposal_id"] not in self.proposals:
                return 422, "unknown_proposal"
            self._withdraw_proposal(event["proposal_id"])
        elif (
            type == "completed" and self.trace.action_spec.mode == "async_multi" and self.selected_id is None
        ):
            return 422, "selection_required"
        elif (
            type == "completed"
            and event["output"]["data"].get("proposal_id", self.selected_id) != self.selected_id
        ):
            return 422, "proposal_mismatch"
        elif type != "cancel_failed":
            self._set_final_state(type, event.get("output"))
        return None
