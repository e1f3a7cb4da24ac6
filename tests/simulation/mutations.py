"""Planted bugs, each a single text replacement in one function of the product.

They prove that the simulation can fail. If one no longer matches the source, retarget it at the moved logic.
Match code, never comments.
"""

import inspect
import pkgutil
import textwrap
from contextlib import contextmanager
from types import CodeType

# Maps a description to (target function, source fragment, replacement).
MUTATIONS = {
    "no version condition": (
        "engine.repository:OrderRepository._store_record",
        "expected_version=expected_version,",
        'expected_version=getattr(self.services.table.get(item.key), "version", None) if before else None,',
    ),
    "a sale is not updated when the market confirms it": (
        "engine.repository:OrderRepository.build_changed_entries",
        "sales.derive_sale(before) == sale",
        "sales.derive_sale(before)",
    ),
    "a sale is written after its order": (
        "engine.repository:OrderRepository._store_record",
        "entries=entries)",
        "entries=()) or self.services.table.put_entries(entries)",
    ),
    "commit after the side effect": (
        "engine.replay:StepRunner.run_once",
        "self._execution.apply_command(commands.BeginOnce(name))",
        "pass",
    ),
    "the commit is deferred": (
        "engine.replay:StepRunner.run_once",
        "apply_command(commands.BeginOnce(name))",
        "defer_command(commands.BeginOnce(name))",
    ),
    "plain code does not commit the order": (
        "orders.rules.execution:_enter_irreversible_section",
        "order.committed or not order.is_collecting_proposals",
        "order.committed or step is not None",
    ),
    "a new event id on resend": (
        "markets.relay.callbacks:render_callback",
        '"event_id": event.id',
        '"event_id": f"{event.id}_{event.attempts}"',
    ),
    "a resent event gets a new timestamp": (
        "markets.relay.callbacks:render_callback",
        '"occurred_at": event.at',
        '"occurred_at": int(repository.now())',
    ),
    "a resent event keeps its first signature": (
        "markets.relay.callbacks:send_callback",
        "int(services.clock.now())",
        "event.at",
    ),
    "outbox not discarded on cancel": (
        "orders.transitions:_end_order",
        "outbox.is_task_event(order, event)",
        'outbox.is_task_event(order, event) and state != "cancelled"',
    ),
    "a failed callback for a cancelled task": (
        "orders.transitions:end_cancelled",
        "schedule_cleanup(order, now, request)",
        'schedule_cleanup(order, now, request); outbox.publish_task_event(order, "failed", now)',
    ),
    "cancel ignores the commit": (
        "orders.rules.customer:cancel_order",
        "if not order.committed:",
        "if not order.irreversible:",
    ),
    "irreversible code is rerun after a crash": (
        "orders.rules.execution:_handle_crash",
        'if name == "work" and order.irreversible:',
        "if False:",
    ),
    "a lease ends before its process does": (
        "engine.repository:OrderRepository.create_lease",
        "invocation.deadline + limits.LEASE_MARGIN_SECONDS",
        "self.now() + 5",
    ),
    "an active lease does not exclude a second worker": (
        "orders.schedule:get_runnable_jobs",
        " and not jobs[name].lease",
        "",
    ),
    "a lost reply counts as a failed write": (
        "engine.conditional_writes:confirm_write",
        "raise Unconfirmed(",
        "raise Unavailable(",
    ),
    "an unconfirmed write counts as done": (
        "engine.conditional_writes:confirm_write",
        "is_indeterminate = True",
        "return None",
    ),
    "the reconciler does not enqueue again": (
        "orders.rules:_list_tasks_to_enqueue",
        "if isinstance(command, commands.Reconcile):",
        "if False:",
    ),
    "a worker's lease is left out of the index": (
        "orders.schedule:get_next_due_time",
        "*[job.lease.until for job in order.jobs.values() if job.lease],",
        "",
    ),
    "a committed order fails at its deadline": (
        "orders.rules.execution:apply_timeouts",
        "if order.committed:",
        "if False:",
    ),
    "a 5xx ends a callback": ("engine.dispatcher:classify_http_reply", '"retry"', '"obsolete"'),
    "a withdrawal is sent before its proposal": (
        "orders.outbox:get_head_events",
        "event.destination in head_events",
        "(event.destination in head_events and not head_events[event.destination].attempts)",
    ),
    "a second selection replaces the first": (
        "orders.rules.customer:select_proposal",
        "if index == order.selected_index and not request:",
        "if not request:",
    ),
    "a selection inherits the last one's steps": (
        "orders.transitions:begin_phase",
        "order.steps, order.sleeps = {}, {}",
        "pass",
    ),
    "an operator can end an order while its code runs": (
        "orders.rules.supplier:fail_order",
        "_require_not_running(order, command)",
        "pass",
    ),
    "on_cancel does not wait for the worker": (
        "orders.schedule:_is_blocked",
        "bool(order.revoked_leases)",
        "False",
    ),
    "a repeated invoke gets the result": (
        "markets.relay.invoke:_build_invoke_response",
        "not record.rejected",
        "not record.has_ended",
    ),
    "a test account orders for real": (
        "engine.acceptance:_validate_order",
        " or account in app.test_accounts",
        "",
    ),
    "a stream fails without an error frame": (
        "markets.slashx.response_writer:_write_stream",
        "sse.encode_error_frame(failure)",
        'b""',
    ),
    "an unset secret is an empty key": (
        "engine.secrets:split_rotated_values",
        "if (value := part.strip())",
        "if (value := part.strip()) is not None",
    ),
    "results are kept for one day": (
        "orders.schedule:get_expiry_time",
        "order.action_snapshot.retention_seconds",
        "limits.DAY",
    ),
    "a polled proposal is withdrawn without a callback": (
        "orders.rules.supplier:withdraw_proposal",
        "proposal.polled or not never_sent",
        "not never_sent",
    ),
    "a Retry ignores the refused cancel": (
        "orders.rules.execution:postpone_job",
        "order.cancel.refused",
        "False",
    ),
    "an order outlives the request that waited for it": (
        "orders.schedule:get_abandonment_time",
        "order.has_ended or order.committed",
        "True",
    ),
    "Relay's refusal of finished work counts as a delivery": (
        "markets.relay.callbacks:_classify_response",
        'event.kind == state == "completed"',
        'event.kind == "completed"',
    ),
    "a result that nobody collected raises no incident": (
        "orders.schedule:get_write_off_time",
        "if order.result is None or",
        "if True or",
    ),
    "a withdrawal erases finished work silently": (
        "orders.rules.supplier:withdraw_proposal",
        "if _has_irreversible_steps(order, command):",
        "if False:",
    ),
    "an order with an open incident is listed as done": (
        "orders.record:Record.status_group.fget",
        "self.open_incidents or ",
        "",
    ),
    "a removed row stays in its page": (
        "engine.pages:compute_patch",
        "if row is not None and number not in rows",
        "if False",
    ),
    "an upload has no marker": (
        "engine.repository:OrderRepository._store_record",
        "conditional_writes.write_upload_marker(self.services, after)",
        "pass",
    ),
    "an existing order's upload is deleted": (
        "engine.repository:OrderRepository.reconcile_upload",
        "if record and",
        "if False and",
    ),
    "a repeated chat runs again": (
        "markets.slashx.agent_turn:AgentTurn.serve_request",
        "existing = self._record.acquire_or_get_existing()",
        "existing = None",
    ),
    "a failed stream ends with done": (
        "markets.slashx.response_writer:_write_stream",
        "sse.encode_error_frame(failure)",
        'sse.encode_frame("done", {})',
    ),
    "a caught step error is not stored": (
        "engine.replay:StepRunner.get_unsaved_errors",
        "dict(self._unsaved_errors)",
        "{}",
    ),
    "each execution validates the input again": (
        "engine.worker:_restore_input",
        "restore_snapshot(model, snapshot, document, parse_document)",
        "parse_document()",
    ),
    "a chat order's generated values are not stored": (
        "markets.slashx.order_handler:OrderRequestHandler._place_order",
        "input_snapshot=order_input.snapshot,",
        "",
    ),
    "a renamed field falls back to its default": (
        "supplier.value_codec:decode_fields",
        "key not in unset_names or not field_types.keys() <= document.keys()",
        "False",
    ),
    "a renamed once runs again": (
        "engine.replay:StepRunner.hold_if_diverged",
        "if skipped_names:",
        "if False:",
    ),
    "a change from steps to plain code is not held": (
        "orders.rules.execution:_begin_execution",
        "if job.code_changed:",
        "if False:",
    ),
    "steps of two threads overlap": (
        "supplier.async_bridge:FairLock.acquire",
        "if not self._is_held:",
        "if True:",
    ),
    "a task group hides a pause": (
        "supplier.async_bridge:call_function",
        "unwrap_exception_group(group)",
        "group",
    ),
    "wait takes False for a result": ("engine.replay:StepRunner._poll_function", " or result is False", ""),
    "a rounding error in progress is refused": (
        "supplier.order:Order.progress",
        "1 + _PROGRESS_TOLERANCE",
        "1",
    ),
    "a usage error is retried": (
        "orders.rules.execution:record_crash",
        "if command.non_retryable:",
        "if False:",
    ),
    "on_cancel is abandoned silently": (
        "orders.rules.execution:_abandon_hook",
        'incidents.open_incident(order, now, "cleanup_failed", cause)',
        "pass",
    ),
    "a chat order starts though its eta cannot fit": (
        "markets.slashx.order_handler:OrderRequestHandler._require_time_for_eta",
        "if eta_seconds and",
        "if False and",
    ),
    "a real order has an execution limit": (
        "orders.rules.execution:_begin_execution",
        "order.is_test and order.execution_count >= limits.MAX_TEST_EXECUTIONS",
        "order.execution_count >= 3",
    ),
    "the timeline evicts operators' entries": (
        "orders.transitions:append_timeline_entry",
        "_omit_old_repeats(order)",
        "del order.timeline[1:-3]",
    ),
    "held orders trigger no alarm": (
        "engine.reconciler:reconcile_due_items",
        'count_orders(services.table, "held"',
        'count_orders(services.table, "undelivered"',
    ),
}


@contextmanager
def apply_mutation(name):
    target, old, new = MUTATIONS[name]
    function = pkgutil.resolve_name(f"purvey.{target}")
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(old) == 1, f"{target} no longer contains exactly one {old!r}"
    compiled = compile(source.replace(old, new), f"<{name}>", "exec")
    original_code = function.__code__
    function.__code__ = next(code for code in compiled.co_consts if isinstance(code, CodeType))
    try:
        yield
    finally:
        function.__code__ = original_code
