"""Validates and stores a new order from either market."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast

import msgspec
from msgspec import Struct
from pydantic import BaseModel

from purvey.engine import log, semaphore, waiting
from purvey.engine.repository import NotFound, OrderRepository
from purvey.engine.services import Invocation, Services
from purvey.orders import commands, limits
from purvey.orders.record import (
    FORMAT,
    ActionSnapshot,
    Customer,
    Failure,
    Lease,
    Market,
    MarketPolicy,
    Record,
    Value,
    WaitingRequest,
)
from purvey.orders.transitions import find_leased_job
from purvey.supplier.action import Action, ActionHandlers
from purvey.supplier.errors import Fail, Invalid, Retry
from purvey.supplier.inputs import dump_input, parse_input
from purvey.supplier.order import Order
from purvey.supplier.python_validation import has_python_validation
from purvey.supplier.signatures import Function
from purvey.supplier.snapshot import create_snapshot, restore_snapshot

_NO_ACCOUNT = Failure("unauthorized", "这项服务需要先绑定账号。")


class OrderRequest(Struct, frozen=True, kw_only=True):
    id: str
    market: Market
    market_policy: MarketPolicy = MarketPolicy()
    deadline_at: float | None = None  # when the market stops waiting for the response, if it says so
    action: str
    input: bytes  # a JSON object
    input_snapshot: Value | None = None  # set if the market's adapter has validated `input` already
    fingerprint: str  # equal only for repeats of this request
    customer: Customer
    is_test: bool = False  # the market's test flag; `_validate_order` also checks `app.test_accounts`
    waiting_request: WaitingRequest | None = None
    is_bound: Callable[[], bool] = lambda: True  # called only if the request has an account


class TemporaryRejectionError(Exception):
    """Nothing was executed or stored, so the request may be retried."""

    def __init__(self, retry_after: float | None = None) -> None:
        self.retry_after = retry_after


def compute_fingerprint(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()[:32]


def accept_order(services: Services, request: OrderRequest, invocation: Invocation) -> Record:
    """Return the order `request.id`: accepted, rejected, executed to completion (sync), or already stored.

    The caller compares its fingerprint. A sync order that has not ended is held, or is running elsewhere.
    Raises `TemporaryRejectionError` or `Unavailable` if definitely nothing was executed, and `Unconfirmed` if
    that is indeterminate.
    """
    if services.accept_in_child:
        action = services.load_app().actions.get(request.action)
        if action and action.mode == "sync":
            return cast(Record, services.accept_in_child(request, invocation))
    repository = OrderRepository(services)
    draft = Record(
        format=FORMAT,
        id=request.id,
        market=request.market,
        task_id=services.generate_token(),
        action=request.action,
        action_snapshot=ActionSnapshot("sync", "readonly", market_policy=request.market_policy),
        customer=request.customer,
        is_test=request.is_test,
        base_url=invocation.base_url,
        input=Value.from_json(request.input),
        fingerprint=request.fingerprint,
        created_at=repository.now(),
        deadline_at=request.deadline_at or 0,
        waiting_requests=[request.waiting_request] if request.waiting_request else [],
    )
    is_large = draft.input.size > limits.INLINE_BYTES
    if (
        is_large
        and (existing := repository.find_order(request.id))
        and not (existing.action_snapshot.mode == "sync" and existing.jobs)
    ):
        return existing  # the write below would first upload the input again
    # Validate first and let the conditional write detect duplicates: a repeat conflicts and gets the stored
    # record, regardless of the current validation result.
    try:
        validation_result = _validate_order(repository, request, draft, invocation)
    except Exception as error:
        if not isinstance(error, Retry):
            log.log_failure("Validating the order failed", error, local=services.settings.local)
        if existing := repository.find_order(request.id):
            return existing
        after = error.after if isinstance(error, Retry) else None
        raise TemporaryRejectionError(None if after is None else after.total_seconds()) from None
    if isinstance(validation_result, Failure):
        draft.failure = validation_result
        if is_large:
            draft.input = Value.from_json(b"{}")
        draft.input_snapshot = None
        return repository.place_order(draft)
    if draft.action_snapshot.mode == "sync":
        lease = repository.create_lease(invocation)
        with semaphore.hold_permit(repository, validation_result[0], draft, lease) as may_run:
            if may_run:
                return _execute_sync_order(repository, draft, validation_result, lease, invocation)
        if existing := repository.find_order(request.id):
            return existing
        raise TemporaryRejectionError
    record = repository.place_order(draft)
    if record.task_id == draft.task_id:
        log.logger.info("Order accepted", extra={"action": record.action})
    return record


type _ValidatedOrder = tuple[Action[Any], ActionHandlers, object]


def _validate_order(
    repository: OrderRepository, request: OrderRequest, draft: Record, invocation: Invocation
) -> Failure | _ValidatedOrder:
    """Validate `request`. Also sets `action_snapshot`, `is_test` and `customer` on `draft`."""
    app = repository.services.load_app()
    account = request.customer.account
    draft.action_snapshot.retention_seconds = app.retention_seconds
    draft.is_test = request.is_test or account in app.test_accounts
    if (action := app.actions.get(request.action)) is None:
        return Failure("invalid_input", f"There is no action {request.action!r}. Fetch the manifest again.")
    if draft.input.size > limits.MAX_INPUT_BYTES:
        return make_input_size_failure(draft.input.size)
    if action.needs_account and not (account and request.is_bound()):
        return _NO_ACCOUNT
    if not action.needs_account and account and app.binding_url and not request.is_bound():
        draft.customer = msgspec.structs.replace(request.customer, account=None)
    if (handlers := action.get_handlers(draft.is_test)) is None:
        return Failure(
            "permanent",
            f"This is a test order, and {action.name!r} has no rehearsal. Add rehearsal=<function> to the "
            'action, or rehearsal="same" if it is safe to run for real.',
        )
    draft.action_snapshot = action.create_snapshot(handlers, draft.is_test, request.market_policy)
    action.validate_hooks()
    try:
        validate = partial(_validate_input, action, request, draft)
        input = waiting.call_blocking(validate) if _may_block(action, draft) else validate()
    except Invalid as error:
        return Failure("invalid_input", str(error))
    except Fail as error:
        return Failure(error.code, error.message)
    draft.action_snapshot.amount_cents = action.get_amount_cents(input)
    if _has_negative_amount(action, request, draft.action_snapshot.amount_cents):
        return Failure(
            "invalid_input", f"Invalid input. {action.options['amount']}: A price cannot be negative"
        )
    if handlers.check:
        try:
            waiting.call_blocking(
                partial(_run_check, repository, draft, action, handlers.check, input, invocation)
            )
        except Fail as error:
            return Failure(error.code, error.message)
    return action, handlers, input


def _run_check(
    repository: OrderRepository,
    draft: Record,
    action: Action[Any],
    check: Function,
    input: BaseModel,
    invocation: Invocation,
) -> None:
    from purvey.engine.execution import Execution  # most async orders are accepted without it

    execution = Execution(repository, draft, action, repository.create_lease(invocation), invocation)
    try:
        execution.call_function(check, Order(execution, action, hook="check"), input)
    finally:
        draft.token_counts = execution.token_counts


def _may_block(action: Action[Any], draft: Record) -> bool:
    """Whether `_validate_input` may run supplier code: validators, or the serializers of `dump_input`."""
    return has_python_validation(action.input) or draft.action_snapshot.execution_policy == "outside"


def _validate_input(action: Action[Any], request: OrderRequest, draft: Record) -> BaseModel:
    """Return the input. Also sets on `draft` what later executions need to get an equal one."""
    parse_document = partial(parse_input, action.input, request.input)
    if request.input_snapshot and request.input_snapshot.text:
        draft.input_snapshot = request.input_snapshot
        snapshot = request.input_snapshot.text.encode()
        return restore_snapshot(action.input, snapshot, msgspec.json.decode(request.input), parse_document)
    input = parse_document()
    if action.mode != "sync":  # a sync order is never replayed
        document = msgspec.json.decode(request.input)
        if draft.action_snapshot.execution_policy == "outside":  # the webhook and the desk show `draft.input`
            document |= dump_input(input)
            draft.input = Value.from_json(msgspec.json.encode(document))
        draft.input_snapshot = create_snapshot(action.input, input, document)
    return input


def _has_negative_amount(action: Action[Any], request: OrderRequest, amount_cents: int | None) -> bool:
    if not isinstance(field_name := action.options.get("amount"), str):
        return False
    # Relay reads the amount from the request, before any validator has changed it.
    amounts = amount_cents, msgspec.json.decode(request.input).get(field_name)
    return any(isinstance(amount, int | float) and amount < 0 for amount in amounts)


def make_input_size_failure(size: int) -> Failure:
    return Failure("invalid_input", f"The input is {size:,} bytes, over the limit of 256 KB. Send less.")


def _execute_sync_order(
    repository: OrderRepository,
    draft: Record,
    validated: _ValidatedOrder,
    lease: Lease,
    invocation: Invocation,
) -> Record:
    from purvey.engine.execution import Execution

    action, handlers, input = validated
    record = repository.place_order(draft, lease=lease)
    if record.task_id != draft.task_id:
        job = record.jobs.get("work")
        if (
            record.action_snapshot.mode != "sync"
            or not job
            or not job.lease
            or job.lease.until > repository.now()
        ):
            return record
        # The lease expired: reconciling holds the order, or deletes it if it can be re-executed.
        with suppress(NotFound):
            return repository.apply_command(record.id, commands.Reconcile(), cached_record=record)
        record = repository.place_order(draft, lease=lease)
    # Another request's order, or this write was applied late and the order has since ended.
    if not find_leased_job(record, lease.id):
        return record
    assert handlers.function is not None
    execution = Execution(repository, record, action, lease, invocation)
    execution.run_function(handlers.function, input)
    if execution.is_record_deleted or execution.record.task_id != draft.task_id:
        raise TemporaryRejectionError(execution.retry_after)
    return execution.record
