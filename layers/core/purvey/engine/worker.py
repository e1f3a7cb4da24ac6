"""Runs an order's highest-priority due job."""

from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import msgspec
from pydantic import BaseModel

from purvey.engine import dispatcher, log, semaphore
from purvey.engine.completion import Completion
from purvey.engine.execution import Execution
from purvey.engine.repository import NotFound, OrderRepository
from purvey.engine.services import Invocation, Services
from purvey.orders import commands, rules, schedule
from purvey.orders.messages import MessageBody
from purvey.orders.record import JobName, Record, Value
from purvey.orders.transitions import find_leased_job
from purvey.supplier.action import Action, ActionHandlers
from purvey.supplier.errors import Invalid
from purvey.supplier.inputs import parse_input
from purvey.supplier.proposal import decode_proposal
from purvey.supplier.signatures import Function
from purvey.supplier.snapshot import create_snapshot, restore_snapshot
from purvey.supplier.value_codec import UNSET_FIELDS_KEY, IncompatibleValueError

_INCOMPATIBLE_MODELS = "The deployed models cannot read the order's input or proposal"


class _IncompatibleDeploymentError(Exception):
    """The deployed code is incompatible with the order's action snapshot."""


def run_due_job(
    services: Services,
    message: MessageBody,
    invocation: Invocation,
    senders: dispatcher.Senders | None = None,
) -> Completion | None:
    """If this raises, `message` should be redelivered; the reconciler recovers the job in any case.

    With `senders`, a job that ends its order also makes the first attempt at the market's callback.
    It returns a completion only if `invocation.may_hand_off`.
    """
    repository = OrderRepository(services)
    with log.bind_order_id(message.order_id), suppress(NotFound):
        record = repository.get(message.order_id)
        for job, due_at in schedule.get_runnable_jobs(record).items():
            if repository.wait_until_due(due_at):
                return _run_job(repository, record, job, invocation, senders)
    return None


def _run_job(
    repository: OrderRepository,
    record: Record,
    job: JobName,
    invocation: Invocation,
    senders: dispatcher.Senders | None,
) -> Completion | None:
    # Resolve the function and its arguments before taking the lease, so that a failure precedes any commit.
    action = repository.services.load_app().actions.get(record.action)
    try:
        if action is None or action.mode != record.action_snapshot.mode:
            raise _IncompatibleDeploymentError("A deploy removed the action or changed its mode.")
        handlers = action.get_handlers(record.is_test) or ActionHandlers(
            record.action_snapshot.execution_policy
        )
        function, arguments, snapshot = _resolve_function_call(repository, record, action, handlers, job)
    except _IncompatibleDeploymentError as reason:
        log.logger.error("The order cannot run: %s", reason)
        repository.apply_command(record.id, commands.Hold(job, str(reason)), cached_record=record)
        return None
    lease = repository.create_lease(invocation)
    start = commands.Start(job, lease, handlers.execution_policy, record.selected_index, snapshot)
    permit = semaphore.hold_permit(repository, action, record, lease) if job == "work" else nullcontext(True)
    with permit as may_run:
        if not may_run:
            return None
        pending_record = (
            _start_in_memory(record, start, repository.now()) if invocation.is_exclusive else None
        )
        leased_record = pending_record or repository.apply_with_retry(record, start, invocation)
        if not find_leased_job(leased_record, lease.id):
            return None
        execution = Execution(repository, leased_record, action, lease, invocation)
        if pending_record:
            execution.add_deferred_command(record, start)
        execution.may_claim_callback = bool(senders)
        execution.run_function(function, *arguments)
    if senders and execution.has_claimed_callback:
        dispatcher.dispatch_first_attempt(repository, senders, execution.record, lease, invocation)
    return execution.completion


def _start_in_memory(record: Record, start: commands.Start, now: float) -> Record | None:
    """Return the started order if, under an exclusive invocation, its lease may share the next write."""
    snapshot = record.action_snapshot
    if (
        record.execution_count
        or start.execution_policy == "plain"  # its start is the commit
        or start.input_snapshot  # a repeated step must see the same input
        or snapshot.on_cancel  # it waits for the running code, which it knows of through the lease
        or snapshot.try_cancel
    ):
        return None
    result = rules.compute_record(record, start, now)
    return result if result and find_leased_job(result, start.new_lease.id) == "work" else None


def _resolve_function_call(
    repository: OrderRepository, record: Record, action: Action[Any], handlers: ActionHandlers, job: JobName
) -> tuple[Function, list[object], Value | None]:
    selected = record.selected_proposal if job == "work" else None
    functions = {"work": handlers.function, "stop": handlers.try_cancel, "tidy": handlers.on_cancel}
    function = handlers.on_select if selected else functions[job]
    if function is None:
        raise _IncompatibleDeploymentError("A deploy removed the function that this order needs next.")
    values = [
        record.input,
        record.input_snapshot,
        *([selected.document, selected.snapshot] if selected else []),
    ]
    stored = iter(repository.read_values(record, [value for value in values if value]))  # in one batch
    data, snapshot, *proposal_values = [next(stored) if value else None for value in values]
    assert data is not None
    try:
        input, new_snapshot = _restore_input(record, action.input, data, snapshot)
        arguments: list[object] = [input]
        if proposal_values and (document := proposal_values[0]):
            arguments.append(decode_proposal(action, document, proposal_values[1]))
    except IncompatibleValueError as reason:
        raise _IncompatibleDeploymentError(f"{_INCOMPATIBLE_MODELS}: {reason}.") from None
    except Exception as error:  # the supplier's validators may raise anything
        log.log_failure(
            "The stored input or proposal failed model validation",
            error,
            local=repository.services.settings.local,
        )
        raise _IncompatibleDeploymentError(f"{_INCOMPATIBLE_MODELS}.") from None
    return function, arguments, new_snapshot


def _restore_input(
    record: Record, model: type[BaseModel], data: bytes, snapshot: bytes | None
) -> tuple[BaseModel, Value | None]:
    """Return the input, and a new snapshot if it has values that later executions could not derive."""
    document = msgspec.json.decode(data)
    parse_document = partial(parse_input, model, data, ignore_unknown_fields=True)
    if snapshot is not None:
        input = restore_snapshot(model, snapshot, document, parse_document)
        new_snapshot = create_snapshot(model, input, document)  # a deploy may have added a default
        is_unchanged = record.input_snapshot and new_snapshot.size == record.input_snapshot.size
        return input, None if is_unchanged else new_snapshot
    input = parse_document()  # a format 1 order
    new_snapshot = create_snapshot(model, input, document)
    if not record.resumed:
        if record.execution_count and create_snapshot(model, parse_document(), document) != new_snapshot:
            raise IncompatibleValueError("validation generates values, and the earlier ones were not stored")
        if UNSET_FIELDS_KEY in (new_snapshot.text or "") and _has_unknown_fields(model, data):
            raise IncompatibleValueError("it has an unknown field and lacks another, which suggests a rename")
    return input, new_snapshot


def _has_unknown_fields(model: type[BaseModel], data: bytes) -> bool:
    try:
        parse_input(model, data)
    except Invalid:
        return True
    return False
