"""Checks that all responses and callbacks for one Relay order, including lost ones, are consistent."""

import math

from msgspec import json

from tests.simulation.order_trace import CANCEL_STOPS_WORK, ONE_RESULT, PROTOCOL, TEST_ORDERS_ISOLATED

_ALLOWED = {
    "action.invoke": {"accepted", "completed", "failed"},
    "task.poll": {"pending", "proposals", "completed", "failed"},
    "task.cancel": {"cancelled", "cancel_failed"},
    "proposal.select": {"selected", "completed", "failed"},
}


class RelayResponseMonitor:
    def __init__(self, trace):
        self._trace = trace
        self._require = trace.require
        self._scheduler = trace.simulation.scheduler
        self.first_response = self.final_response = None
        self._ended_at = math.inf
        self._bodies, self._event_ids = {}, {}
        self.proposals, self.withdrawn = {}, set()
        self._cancel_refused_at = {}

    def check_response(self, envelope, response, sent_at):
        type, status, trace = envelope["type"], response["status"], self._trace
        self._require(status in _ALLOWED[type], PROTOCOL, f"{type} was answered {status}")
        if type == "action.invoke":
            self._check_invoke_response(response)
        elif type == "task.cancel":
            self._check_cancel_response(envelope["reason"], status, sent_at)
        elif status == "completed" or (status == "failed" and type == "task.poll"):
            self._check_final_response(response)
            if type == "proposal.select":
                same = response["output"]["data"]["proposal_id"] == envelope["proposal_id"]
                self._require(same, ONE_RESULT, "a selection was answered with another proposal's result")
        elif status != "failed":
            # A selection whose result cannot be read just now may still be answered "selected".
            late = sent_at > self._ended_at and not (
                status == "selected" and "output" in (self.final_response or {})
            )
            self._require(not late, ONE_RESULT, f"{type} was answered {status} after the final response")
            for proposal in response.get("proposals", ()):
                self._check_proposal(proposal)
        if status == "selected":
            trace.simulation.coverage["selection"] += 1

    def check_callback(self, event, body, sender_started_at):
        type, event_id = event["type"], event["event_id"]
        self._require(
            self._trace.action_spec.mode != "sync" or type == "order.dispute", PROTOCOL, "sync callback"
        )
        self._require(self._bodies.setdefault(event_id, body) == body, PROTOCOL, "a resent event changed")
        proposal_id = event.get("proposal_id") or event.get("proposal", {}).get("proposal_id")
        if type != "cancel_failed":
            same = self._event_ids.setdefault((type, proposal_id), event_id) == event_id
            self._require(same, PROTOCOL, f"{type} was sent again under a new event id")
        if type in ("completed", "failed"):
            self._require(not self._trace.cancelled, PROTOCOL, f"{type} was sent for a cancelled task")
            detail = "output" if type == "completed" else "error"
            self._check_final_response({"status": type, detail: event[detail]})
        elif type != "order.dispute":
            # A callback that was already in flight cannot be revoked.
            self._require(
                sender_started_at < self._ended_at, PROTOCOL, f"{type} was sent after the final response"
            )
        if type == "proposal.add":
            self._require(
                proposal_id not in self.withdrawn,
                PROTOCOL,
                "proposal.add was sent after its proposal.withdraw",
            )
            self._check_proposal(event["proposal"])
        elif type == "proposal.withdraw":
            self.withdrawn.add(proposal_id)

    def _check_invoke_response(self, response):
        trace, action_spec = self._trace, self._trace.action_spec
        self.first_response = self.first_response or response
        self._require(
            response == self.first_response, ONE_RESULT, "a repeated invoke got a different response"
        )
        invalid_status = "accepted" if action_spec.mode == "sync" else "completed"
        self._require(
            response["status"] != invalid_status,
            PROTOCOL,
            f"a {action_spec.mode} invoke was answered {invalid_status}",
        )
        if trace.is_test and action_spec.code != "readonly" and not action_spec.rehearsal:
            self._require(
                response["status"] == "failed",
                TEST_ORDERS_ISOLATED,
                "a test order without a dry-run handler was accepted",
            )
        if response["status"] != "accepted":
            self._check_final_response(response)

    def _check_cancel_response(self, reason, status, sent_at):
        trace, now = self._trace, self._scheduler.now
        if status == "cancelled":
            # Withdrawing the chosen proposal makes a committed order cancellable again, and a cancel for
            # another reason may have succeeded meanwhile.
            cancelled_for = json.decode(trace.item.body)["cancel"]["reason"]
            changed = sent_at > self._cancel_refused_at.get(reason, math.inf) and cancelled_for == reason
            self._require(
                not changed or trace.action_spec.mode == "async_multi",
                PROTOCOL,
                "a repeated cancel got a different response",
            )
            self._require(
                "output" not in (self.final_response or {}), ONE_RESULT, "cancelled after 'completed'"
            )
            trace.cancelled = True
            self._ended_at = min(self._ended_at, now)
        else:
            self._cancel_refused_at.setdefault(reason, now)
            for job in trace.jobs.values():
                job.blocked_cancel |= bool(job.start_count) and job.started_at < sent_at
            stoppable = trace.action_spec.code == "readonly" and trace.item.index_entry.state not in (
                "completed",
                "failed",
            )
            self._require(not stoppable, CANCEL_STOPS_WORK, "a read-only order refused to be cancelled")

    def _check_final_response(self, final_response):
        self.final_response = self.final_response or final_response
        self._ended_at = min(self._ended_at, self._scheduler.now)
        self._require(
            final_response == self.final_response,
            ONE_RESULT,
            f"two final responses: {self.final_response} and {final_response}",
        )
        if "output" in final_response:
            data = final_response["output"]["data"]
            self._trace.require_valid_receipt(data["receipt"], data.get("proposal_id"))
            self._require(
                data["padding"] in ("", self._trace.padding), ONE_RESULT, "the result was corrupted"
            )

    def _check_proposal(self, proposal):
        same = self.proposals.setdefault(proposal["proposal_id"], proposal) == proposal
        self._require(same, PROTOCOL, "a proposal changed under its id")
