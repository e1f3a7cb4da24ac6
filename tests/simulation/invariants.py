"""Invariants over stored state. They read orders as plain JSON, independently of the product's rules."""

from greenlet import getcurrent
from msgspec import json, structs

from tests.simulation import operators
from tests.simulation.order_trace import (
    AGREEMENT,
    BILLING,
    CANCEL_STOPS_WORK,
    NEVER_LOST,
    STREAM_ENDS,
    Violation,
)
from tests.simulation.relay_order import RelayOrder

ENDED = ("completed", "failed", "cancelled")
KEEP_SECONDS = 8 * 86400  # the retention that Relay requires
_CALLBACK_MARGIN_SECONDS = 10  # callback latency plus clock skew
_RETRIES_EXHAUSTED_TEXT = "服务暂时无法完成这个订单"
STALLED_SECONDS = 330  # two reconciler passes over the same order, plus a margin


def expand_pages(simulation, trace, item):
    """Returns `item` as if it had no pages. Each page must be stored before the item that names it."""
    if '"pages":' not in item.body:
        return item
    simulation.coverage["page stored"] += 1
    stored, objects = json.decode(item.body), simulation.aws.bucket.objects
    keys = [f"orders/{stored['id']}/{stored['task_id'][-8:]}/{page_id}" for page_id in stored["pages"]]
    trace.require(all(key in objects for key in keys), NEVER_LOST, "it names a page that is not stored")
    collections = {}
    for patch in (*(json.decode(objects[key]) for key in keys), stored.pop("patch", {})):
        for name, rows in patch.items():
            collections[name] = collections.get(name, {}) | rows
    for name, rows in collections.items():
        if values := [rows[number] for number in sorted(rows, key=int) if rows[number] is not None]:
            stored[name] = dict(values) if isinstance(values[0], list) else values
    return structs.replace(item, body=json.encode(stored).decode())


def require_customer_waiting(simulation, trace):
    """Called after each write. An order may be committed only while a customer is waiting for it."""
    if '"committed":true' not in trace.item.body:
        trace.committed_at = None
    elif not trace.committed_at:
        trace.committed_at = simulation.scheduler.now
        writer = getattr(getcurrent(), "process", None)  # None for a write that is applied late
        if writer and not isinstance(trace.customer, RelayOrder):
            is_expected = trace.customer.is_waiting_at(writer.started_at)
            trace.require(is_expected, BILLING, "it was committed long after SlashX had refunded the user")


def require_progress(simulation):
    """Once faults stop, all due work must progress. Otherwise an order could end only by timing out."""
    since = simulation.scheduler.now - STALLED_SECONDS
    for trace in simulation.traces:
        if trace.item and not trace.deleted and trace.changed_at < since:
            stored = json.decode(trace.item.body)
            jobs, events = stored.get("jobs", {}), stored.get("outbox", ())
            leases = [task["lease"] for task in (*jobs.values(), *events) if "lease" in task]
            leases += stored.get("lingering", ())
            trace.require(
                all(lease["until"] > since for lease in leases),
                NEVER_LOST,
                "an expired lease is still stored",
            )
            if "committed" not in stored and any("answer" not in call for call in stored.get("calls", ())):
                is_expected = trace.action_spec.mode == "sync" or trace.customer.is_waiting_at(since)
                trace.require(is_expected, BILLING, "it is still open, though SlashX has refunded the user")
            if leases:
                continue
            for name, job in jobs.items():
                is_blocked = name == "work" and "held" in stored
                trace.require(is_blocked or job["due_at"] > since, NEVER_LOST, f"its {name} job has stalled")
            first = {event["to"]: event for event in reversed(events) if "parked" not in event}
            for event in first.values():
                is_blocked = stored.get("state") == "selected" and event["kind"].startswith("proposal.")
                trace.require(
                    is_blocked or event["due_at"] > since, NEVER_LOST, f"{event['kind']} has stalled"
                )


def require_proposals_current(trace):
    """Called after each write. Relay must be notified of every withdrawn proposal that it has seen."""
    has_withdrawn = trace.item.index_entry.state == "proposing" and '"withdrawn":true' in trace.item.body
    if not (has_withdrawn and isinstance(trace.customer, RelayOrder)):
        return
    stored = json.decode(trace.item.body)
    monitor, proposals = trace.customer.monitor, stored["offers"]
    announced = {
        event.get("offer") for event in stored.get("outbox", ()) if event["kind"] == "proposal.withdraw"
    }
    for index, stored_proposal in enumerate(proposals):
        if "withdrawn" in stored_proposal and stored_proposal["id"] in monitor.proposals:
            is_notified = stored_proposal["id"] in monitor.withdrawn or index in announced
            trace.require(
                is_notified, AGREEMENT, f"Relay was never notified that {stored_proposal['id']} is withdrawn"
            )


def require_operator_entries_kept(trace, item):
    """Called before `item` replaces `trace.item`."""
    entry_count = item.body.count(f'"who":"{operators.NAME}"')
    is_kept = trace.deleted or entry_count >= trace.operator_entry_count
    trace.require(is_kept, NEVER_LOST, "an operator's entry was removed from the timeline")
    trace.operator_entry_count = entry_count


def _require_retries_match_errors(trace, stored):
    """An ordinary error is retried until the sixth failure, and a usage error is not retried."""
    timeline = stored["timeline"]
    causes = [entry["note"] for entry in timeline if (entry["who"], entry["what"]) == ("code", "crashed")]
    usage_error_count = sum(cause.startswith("UsageError") for cause in causes)
    resume_count = sum(entry["what"] == "resumed" for entry in timeline)
    trace.require(usage_error_count <= 1 + resume_count, NEVER_LOST, "a usage error was retried")
    if _RETRIES_EXHAUSTED_TEXT in trace.item.body and stored["terms"]["mode"] != "sync":
        trace.require(usage_error_count or len(causes) >= 6, NEVER_LOST, "it failed before its sixth error")


def _has_timeline_entry(stored, event_type, **details):
    return any(
        entry["what"] == event_type and details.items() <= entry.items() for entry in stored["timeline"]
    )


def _is_dead_lettered(stored, kind):
    return any(event["kind"] == kind and "parked" in event for event in stored.get("outbox", ()))


def _has_incident(stored, kind, **details):
    return any(
        incident["kind"] == kind and details.items() <= incident.items()
        for incident in stored.get("incidents", ())
    )


def _require_write_off_reported(simulation, trace, stored, *, was_notified=False):
    """For completed work that the market does not have. Only a lost response can hide that from Purvey."""
    if trace.is_test or (trace.may_have_returned_result and not was_notified):
        return
    is_reported = (
        _has_incident(stored, "written_off")
        or _is_dead_lettered(stored, "completed")
        or _is_dead_lettered(stored, "answer")
        or _has_timeline_entry(stored, "dismissed", note="completed")
        or _has_timeline_entry(stored, "dismissed", note="answer")
    )
    trace.require(is_reported, BILLING, "the market wrote the work off, and no operator was notified")
    simulation.coverage["write-off reported"] += 1


def _require_withdrawn_work_reported(simulation, trace, stored):
    if trace.is_test or stored["terms"]["code"] != "steps" or not stored["terms"].get("on_select"):
        return
    for index, proposal in enumerate(stored.get("offers", ())):
        jobs = [job for (proposal_id, _), job in trace.jobs.items() if proposal_id == proposal["id"]]
        if "withdrawn" in proposal and any(job.receipt for job in jobs):
            is_reported = _has_incident(stored, "selection_withdrawn", proposal=index)
            trace.require(is_reported, BILLING, f"work on {proposal['id']} was withdrawn without an incident")
            simulation.coverage["withdrawn work reported"] += 1


def require_retained(simulation, trace, until):
    stored = json.decode(trace.item.body)
    is_settled = all("resolved" in incident for incident in stored.get("incidents", ()))
    trace.require(is_settled, NEVER_LOST, "it is deleted with an open incident")
    if stored.get("state") in ENDED:
        trace.require(
            until >= stored["ended_at"] + KEEP_SECONDS, NEVER_LOST, "it is deleted before KEEP_SECONDS"
        )
    else:
        is_harmless = stored["terms"]["mode"] == "sync" and not any(
            job.receipt for job in trace.jobs.values()
        )
        trace.require(is_harmless, NEVER_LOST, "an open order is deleted")


def check_final_state(simulation):
    """Called once no actor is scheduled."""
    expected_alarms = set()
    for trace in simulation.traces:
        exists = trace.item and (not trace.deleted or trace.item.index_entry.state in ENDED)
        stored = json.decode(trace.item.body) if exists else {}
        state = stored.get("state", "working") if exists else "never stored"
        if exists:
            expected_alarms.update(_require_quiescent(simulation, trace, stored, state))
            _require_withdrawn_work_reported(simulation, trace, stored)
            _require_retries_match_errors(trace, stored)
        _require_effects_match(trace, stored, state)
        if isinstance(trace.customer, RelayOrder):
            _require_relay_agreement(simulation, trace, trace.customer, stored, state)
        else:
            _require_slashx_agreement(simulation, trace, trace.customer, state)
        simulation.final_states["held" if "held" in stored else state] += 1
    _require_no_orphans(simulation)
    _require_alarms(simulation, expected_alarms)


def _require_no_orphans(simulation):
    """Every ended order is now past its retention period, so the table's TTL has deleted it."""
    for key in simulation.aws.bucket.objects:
        if key.startswith("orders/"):
            trace = simulation.traces_by_key.get("order#" + key.split("/")[1])
            if not trace or trace.deleted or trace.item.expires_at is not None:
                raise Violation(NEVER_LOST, f"{key} outlives its order", trace)


def _require_quiescent(simulation, trace, stored, state):
    trace.require(state in ENDED or "held" in stored, NEVER_LOST, f"it is left {state}, and not held")
    if trace.item.expires_at is not None:
        require_retained(simulation, trace, trace.item.expires_at)
    if "held" in stored:
        yield "HeldOrders"
    elif any("resolved" not in incident for incident in stored.get("incidents", ())):
        yield "UndeliveredOrders"
    for event in stored.get("outbox", ()):
        is_blocked = state == "selected" and event["kind"].startswith("proposal.")
        trace.require(is_blocked or "parked" in event, NEVER_LOST, f"{event['kind']} was never sent")
        if "parked" in event and "held" not in stored:
            yield "UndeliveredOrders"


def _require_effects_match(trace, stored, state):
    proposals = stored.get("offers", ())
    withdrawn = {stored_proposal["id"] for stored_proposal in proposals if "withdrawn" in stored_proposal}
    jobs = [job for (proposal, _), job in trace.jobs.items() if proposal not in withdrawn]
    if trace.cancelled:
        trace.require(state == "cancelled", CANCEL_STOPS_WORK, f"it was answered 'cancelled', yet is {state}")
    if state == "cancelled":
        trace.require(
            trace.stopped or not any(job.start_count for job in jobs), CANCEL_STOPS_WORK, "work had begun"
        )
        hook_failed = _has_incident(stored, "cleanup_failed")
        is_expected = stored["terms"].get("on_cancel")
        trace.require(
            not is_expected or trace.cleanup_finished or hook_failed, BILLING, "on_cancel never finished"
        )
    if state == "completed":
        trace.require(not trace.cleaned_up, CANCEL_STOPS_WORK, "on_cancel ran for a completed order")
    elif any(job.receipt for job in jobs):
        accounted_for = stored and (
            "held" in stored or trace.stopped or _has_timeline_entry(stored, "failed", who=operators.NAME)
        )
        trace.require(accounted_for, BILLING, f"work was done, yet the order is {state} and not reported")


def _require_relay_agreement(simulation, trace, order, stored, state):
    monitor, relay_state = order.monitor, order.state
    mismatch_message = f"Relay's state is {relay_state}, and Purvey's is {state}"
    accepted = (monitor.first_response or {}).get("status") == "accepted"
    if accepted:
        trace.require(stored, NEVER_LOST, "it was accepted, and is not stored")
        unsent = any(event["to"] == "relay" for event in stored.get("outbox", ()))
        delivered_on_select = "chosen" in stored and "deliver" in stored["offers"][stored["chosen"]]
        if state in ("completed", "failed") and not (unsent or delivered_on_select):
            trace.require(
                state in order.received_callback_types, NEVER_LOST, f"Relay never got the {state} callback"
            )

    if stored.get("result_status") == "acknowledged":
        trace.require(relay_state == "completed", AGREEMENT, f"{mismatch_message}, and acknowledged")
    if order.never_placed:
        is_accepted = stored and trace.action_spec.mode != "sync" and "turned_down" not in stored
        ran = any(job.start_count for job in trace.jobs.values())
        trace.require(not (is_accepted or ran), BILLING, "the response said that nothing ran")
    elif relay_state == "completed":
        trace.require(state == "completed", AGREEMENT, mismatch_message)
        selected_id = stored["offers"][stored["chosen"]]["id"] if "chosen" in stored else None
        trace.require(
            order.selected_id == selected_id,
            AGREEMENT,
            f"Relay billed {order.selected_id}, and we delivered {selected_id}",
        )
    elif relay_state == "dispatched":
        # Relay flagged it for reconciliation, and has not resent it since an operator resolved it.
        asked_at = order.last_sent_at - _CALLBACK_MARGIN_SECONDS
        settled_later = (
            stored
            and _has_timeline_entry(stored, state, who=operators.NAME)
            and stored["ended_at"] > asked_at
        )
        trace.require("held" in stored or settled_later, AGREEMENT, mismatch_message)
        if state == "completed":
            _require_write_off_reported(simulation, trace, stored)
    elif order.abandoned_at:
        if state == "completed" and _has_side_effect(trace):
            simulation.races[
                f"Relay: {_explain_unbilled_result(simulation, trace, order, stored['ended_at'])}"
            ] += 1
            was_notified = simulation.relay.includes_state_in_replies and trace.action_spec.mode != "sync"
            _require_write_off_reported(simulation, trace, stored, was_notified=was_notified)
    elif relay_state == "failed":  # a poll reports a cancelled task so, if the cancel's own response was lost
        trace.require(state in ("failed", "cancelled"), AGREEMENT, mismatch_message)
    else:
        trace.require(state == "cancelled", AGREEMENT, mismatch_message)


def _has_side_effect(trace):
    """Whether the result depends on irreversible work. Any other result can go unbilled at no cost."""
    stored = json.decode(trace.item.body)
    selected_id = stored["offers"][stored["chosen"]]["id"] if "chosen" in stored else None
    return trace.jobs[selected_id, "deliver"].receipt is not None


def _explain_unbilled_result(simulation, trace, order, ended_at):
    """Returns the known race that explains the result, only if its cause affected this order."""
    if order.abandoned_on_resend:
        return "treated a 'temporary' response to a resend as the order's outcome"
    if order.lost_selection_response and order.selected_id is None:
        return "lost the response to a selection"
    if trace.committed_at > order.abandoned_at:
        trace.require(not order.last_cancel_arrived, BILLING, "it was committed after Relay's last cancel")
        return "abandoned the order, and its cancel was lost"
    if ended_at > order.abandoned_at - _CALLBACK_MARGIN_SECONDS:
        return "abandoned committed work that ended later"
    delayed_by_faults = (
        ended_at < max(simulation.faults.faults_end_at, simulation.relay.down_until) + STALLED_SECONDS
    )
    trace.require(delayed_by_faults, AGREEMENT, "it was completed in time and without faults, yet expired")
    return "abandoned the order while faults delayed the result"


def _require_slashx_agreement(simulation, trace, conversation, state):
    if trace.action_spec.eta and not conversation.long_runs:
        trace.require(state == "never stored", BILLING, "it was accepted, though its eta exceeds the wait")
    if any(run.receipt for run in conversation.runs):
        trace.require(
            state == "completed", AGREEMENT, f"SlashX billed a delivery, and Purvey's state is {state}"
        )
    elif state == "completed":
        call = json.decode(trace.item.body)["calls"][-1]
        run = next(run for run in conversation.runs if run.id in call["address"])
        trace.require(run.abandon_reason, AGREEMENT, "SlashX received a failure for a completed order")
        if _has_side_effect(trace):
            simulation.races[f"SlashX: {run.abandon_reason}"] += 1
            _require_write_off_reported(simulation, trace, json.decode(trace.item.body))


def _require_alarms(simulation, expected_alarms):
    metrics = simulation.aws.metrics.values
    unfinished = len(metrics["StreamsStarted"]) - len(metrics["StreamsFinished"])
    if unfinished != simulation.interrupted_stream_count:
        raise Violation(
            STREAM_ENDS,
            f"{simulation.interrupted_stream_count} streams were killed, and the metrics show {unfinished}",
        )
    if expected_alarms:
        simulation.aws.run_reconciler()
        for alarm in sorted(expected_alarms):
            if not metrics[alarm] or not metrics[alarm][-1]:
                raise Violation(NEVER_LOST, f"the {alarm} alarm did not fire")
