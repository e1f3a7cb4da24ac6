"""One execution of a supplier's function under a lease, and the persistence of its outcome."""

import inspect
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from typing import Any, NoReturn

import msgspec

from purvey.engine import customer_data, dispatcher, log
from purvey.engine.attachments import store_file
from purvey.engine.completion import Completion
from purvey.engine.ports import Unavailable, Unconfirmed
from purvey.engine.replay import StepRunner
from purvey.engine.repository import NotFound, OrderRepository
from purvey.engine.services import Invocation
from purvey.orders import commands, limits, rules
from purvey.orders.commands import Command, DeferrableCommand, LeaseLostError, Refused
from purvey.orders.record import Failure, JobName, Lease, Record, TokenCounts, Value
from purvey.orders.transitions import find_leased_job
from purvey.supplier import outputs
from purvey.supplier.action import Action
from purvey.supplier.async_bridge import call_function
from purvey.supplier.customer import Customer
from purvey.supplier.errors import Fail, Invalid, Retry, UsageError
from purvey.supplier.order import ExecutionStopped, Order
from purvey.supplier.parts import File
from purvey.supplier.reply_parts import Usage
from purvey.supplier.signatures import Function

_STORE_RESERVE_SECONDS = 3  # subtracted from the function's deadline, to store its result
_MAX_AGE_BEFORE_STEP_SECONDS = 60  # an older execution starts its next step in a new invocation
_REFRESH_INTERVAL_SECONDS = 1
_MAX_DEFERRAL_SECONDS = 0.05  # how long a command may wait to share the execution's next write
_MAX_TOKEN_COUNT = 10**12  # a back end's invalid count must not overflow the stored 64-bit integer
_PACKAGE_DIRECTORY = PurePath(__file__).parents[1]
_HOOKS: dict[JobName, str] = {"stop": "try_cancel", "tidy": "on_cancel"}


class _StorageUnavailable(ExecutionStopped):
    """The table stayed unavailable. The lease will expire, and the rules then handle it as a crash."""


class Execution:
    def __init__(
        self,
        repository: OrderRepository,
        record: Record,
        action: Action[Any],
        lease: Lease,
        invocation: Invocation,
    ) -> None:
        self.record = record
        self.now = repository.now
        self.deadline = invocation.deadline - _STORE_RESERVE_SECONDS
        self.is_record_deleted = False  # true once a sync order's record has been deleted
        self.retry_after: float | None = None
        # Whether the write that ends the order also claims the market's callback under `lease`.
        self.may_claim_callback = False
        self.has_claimed_callback = False
        self.completion: Completion | None = None  # if set, the host has yet to store the result
        self._deferred_commands: list[DeferrableCommand] = []  # applied to `record`, and not stored yet
        self._stored_record = record  # `record` without those commands; valid only while there are any
        self._cancel_flush_timer: Callable[[], None] | None = None
        self._repository = repository
        self._action = action
        self._lease = lease
        self._invocation = invocation
        self._job = find_leased_job(record, lease.id)
        self._selected_index = record.selected_index
        self._started_at = self._refreshed_at = self.now()
        self._function: Function | None = None
        self.token_counts: TokenCounts | None = None  # None until this execution adds to the stored counts
        self._usage_lock = threading.Lock()  # never held during I/O, so the event loop's thread may take it
        self._record_lock = threading.RLock()  # the supplier's threads share `record`
        self._fatal_error: BaseException | None = None  # after it, no thread may write or start a step
        self.steps = StepRunner(weakref.proxy(self))  # without a cycle, the records are freed at once

    def run_function(self, function: Function, *arguments: object) -> None:
        """Raises `Unconfirmed` if the outcome could not be stored."""
        assert self._job is not None
        self._function = function
        order = Order(self, self._action, hook=_HOOKS.get(self._job))
        try:
            try:
                returned = self.call_function(function, order, *arguments)
                command = self._build_result_command(returned)
                if isinstance(command, commands.Complete) and self._can_hand_off(command):
                    self._hand_off(command)
                else:
                    self._store_command(command)
            except BaseException as error:
                self.stop_on_error(error)
        except _StorageUnavailable:
            raise Unconfirmed(f"Storing the execution outcome of order {self.record.id} failed") from None
        except ExecutionStopped:
            pass
        if self._lease.id in [lease.id for lease in self.record.revoked_leases]:
            release = commands.ReleaseLease(self._lease.id, token_counts=self.token_counts)
            self._repository.apply_with_retry(self.record, release, self._invocation)

    def call_function(self, function: Function, *arguments: object) -> object:
        """Call the supplier's function. Afterwards none of its steps or tasks is running."""
        with self.steps.task_scope:
            try:
                return call_function(function, *arguments)
            finally:
                self.steps.close()

    def apply_command(self, command: Command) -> None:
        with self._record_lock:
            self._store_command(command)
            self._refresh_stale_record()

    def _store_command(self, command: Command) -> None:
        """Store the deferred commands and `command` in one write."""
        with self._record_lock:
            self.require_running()
            batch: list[Command] = [command := self._bind_command(command)]
            is_final = isinstance(command, commands.Complete | commands.Fail)
            if (
                is_final
                and self.may_claim_callback
                and dispatcher.has_time_to_send(self._repository, self._invocation)
            ):
                batch.append(commands.ClaimEvent(self.record.market, self._lease))
                self.has_claimed_callback = True
            self._write_commands(batch)
            if command.step_errors:
                self.steps.mark_errors_saved(command.step_errors)

    def _can_hand_off(self, command: commands.Complete) -> bool:
        return (
            self._invocation.may_hand_off
            and not self.record.action_snapshot.on_cancel  # it waits for this worker's `ReleaseLease`
            # A large order would delay the others that are stored in the same process.
            and not self.record.has_objects
            and command.result.size <= limits.INLINE_BYTES
        )

    def _hand_off(self, command: commands.Complete) -> None:
        with self._record_lock:
            self.require_running()
            stored = self._get_stored_record()
            batch = (*self._deferred_commands, self._bind_command(command))
            self.completion = Completion(stored, self._repository.get_stored_due_at(stored), batch)
            self._clear_deferred_commands()
            self._fatal_error = ExecutionStopped()

    def defer_command(self, command: DeferrableCommand) -> None:
        """Apply `command` to `record`, and store it with the next write or after `_MAX_DEFERRAL_SECONDS`."""
        with self._record_lock:
            # So the result of slow code never waits.
            if self._repository.services.call_later is None or self._is_record_stale():
                self.apply_command(command)
                return
            self.require_running()
            command, before = self._bind_command(command), self.record
            self.record = rules.compute_record(before, command, self.now()) or before
            if command.step_errors:
                self.steps.mark_errors_saved(command.step_errors)
            if self.record is not before:
                self.add_deferred_command(before, command)

    def add_deferred_command(self, before: Record, command: DeferrableCommand) -> None:
        """`record` is the result of applying `command` to `before`."""
        self._deferred_commands.append(command)
        if len(self._deferred_commands) == 1:
            call_later = self._repository.services.call_later
            assert call_later is not None
            self._stored_record = before
            flush = partial(self._flush_on_timeout, self._deferred_commands)
            # Last, because the worker calls this method without `_record_lock`.
            self._cancel_flush_timer = call_later(_MAX_DEFERRAL_SECONDS, flush)

    def flush_commands(self) -> None:
        with self._record_lock:
            self.require_running()
            if self._deferred_commands:
                self._write_commands([])

    def _flush_on_timeout(self, deferred_commands: list[DeferrableCommand]) -> None:
        # The supplier's thread encounters the same error in its next operation.
        with self._record_lock, suppress(ExecutionStopped, Refused):
            if deferred_commands is self._deferred_commands:
                self.flush_commands()

    def _bind_command[T: Command](self, command: T) -> T:
        return msgspec.structs.replace(
            command,
            actor="code",
            lease_id=self._lease.id,
            token_counts=self.token_counts,
            step_errors=self.steps.get_unsaved_errors(),
        )

    def _get_stored_record(self) -> Record:
        return self._stored_record if self._deferred_commands else self.record

    def _clear_deferred_commands(self) -> None:
        self._deferred_commands = []
        if self._cancel_flush_timer:
            self._cancel_flush_timer()

    def _write_commands(self, new_commands: list[Command]) -> None:
        before = self._get_stored_record()
        batch = (*self._deferred_commands, *new_commands)
        try:
            self.record = self._repository.apply_with_retry(
                before, batch[0] if len(batch) == 1 else commands.Batch(batch), self._invocation
            )
        except NotFound:
            self.is_record_deleted = True
        except (Unavailable, Unconfirmed) as error:
            self._fatal_error = _StorageUnavailable()
            raise self._fatal_error from error
        except LeaseLostError as stale:
            self.record, self._deferred_commands = stale.record, []
            raise ExecutionStopped from None
        except BaseException as error:
            if not isinstance(error, Exception):
                self._fatal_error = error
            raise
        self._clear_deferred_commands()
        if self.record is not before:
            self._refreshed_at = self.now()

    def report_progress(self, fraction: float) -> None:
        if self.steps.is_replayed_progress(fraction):
            self._refresh_stale_record()
        else:
            self.defer_command(commands.Progress(fraction))

    def record_usage(self, usage: Usage) -> None:
        """The counts are stored with the execution's next write."""
        with self._usage_lock:
            counts = self.token_counts or self.record.token_counts or TokenCounts()
            total = Usage(counts.prompt, counts.completion, counts.total) + usage
            sums = (total.prompt_tokens, total.completion_tokens, total.total_tokens)
            self.token_counts = TokenCounts(*(count and min(count, _MAX_TOKEN_COUNT) for count in sums))

    def prepare_step(self, *, should_refresh: bool) -> None:
        is_old = self.now() - self._started_at > _MAX_AGE_BEFORE_STEP_SECONDS
        if self.steps.has_new_result and (is_old or self._repository.services.is_draining()):
            self.apply_command(commands.Pause(0))
        if should_refresh:
            with self._record_lock:  # the step may act on earlier results, so those are stored first
                if self._deferred_commands and not isinstance(self._deferred_commands[-1], commands.Start):
                    self.flush_commands()
            self._refresh_stale_record()

    def require_running(self) -> None:
        if self._fatal_error:
            raise self._fatal_error
        if self.is_record_deleted or find_leased_job(self.record, self._lease.id) is None:
            raise ExecutionStopped

    def stop_on_error(self, error: BaseException) -> NoReturn:
        if self._fatal_error:  # a task group or `except BaseException` may have replaced it
            raise self._fatal_error
        if not _is_supplier_error(error):
            raise error
        if isinstance(error, Fail) and self._job == "work" and not self.record.irreversible:
            self.steps.hold_if_diverged(None)  # failing would write off a `once` that this execution skipped
        self.steps.discard_errors(error)
        selected = self.record.selected_proposal
        if isinstance(error, Retry):
            self.retry_after = error.after.total_seconds() if error.after is not None else None
            self.apply_command(commands.Postpone(self.retry_after))
        elif not isinstance(error, Fail) or self._job != "work":
            log.log_failure(
                "The supplier's code failed", error, local=self._repository.services.settings.local
            )
            self.apply_command(self._build_crash_command(error))
        elif selected:
            self.apply_command(commands.Withdraw(selected.id, error.message))
        else:
            self.apply_command(commands.Fail(Failure(error.code, error.message)))
        raise ExecutionStopped

    def log_ignored_error(self, error: Exception) -> None:
        log.log_failure(
            "order.wait: fn raised and will be polled again",
            error,
            local=self._repository.services.settings.local,
        )

    def read_step_result(self, name: str) -> bytes:
        steps = self.record.steps
        if name not in steps:
            return self.read_value(self.record.proposing_steps[name])
        if name == next(iter(steps)):  # prefetch: a replay is about to read every step
            self._repository.read_values(self.record, list(steps.values()))
        return self._repository.read_value(self.record, steps[name])

    def read_value(self, value: Value) -> bytes:
        return self._repository.read_value(self.record, value)

    def redact_text(self, text: str) -> str:
        return self._repository.services.secrets.redact_text(text)

    def attach_file(self, name: str, data: bytes | Iterable[bytes]) -> File:
        may_be_replayed = self._action.steps and self.steps.active_step_name is None
        return store_file(self._repository.services, self.record, name, data, may_be_replayed=may_be_replayed)

    def is_defined_in_function(self, cls: type) -> bool:
        return cls.__qualname__.startswith(f"{getattr(self._function, '__qualname__', '')}.<locals>.")

    def create_customer(self, hook: str | None) -> Customer:
        record = self.record
        runner = customer_data.OperationRunner(
            f"{record.id}\n{self._selected_index}\n{hook}",
            customer_data.CUSTOMER_RETENTION_SECONDS,  # a held order may be resumed much later
            lambda: self.steps.active_step_name,
            self.steps.run_implicit_step if self._action.steps and not hook else None,
        )
        return customer_data.create_customer(
            self._repository.services, record.market, record.customer, runner
        )

    def _build_result_command(self, returned: object) -> Command:
        if self._job == "stop":
            if not isinstance(returned, bool):
                raise UsageError("try_cancel must return True if the work has stopped, and False if not.")
            return commands.RecordTryCancelResult(returned)
        if self._job == "work":
            self.steps.hold_if_diverged(None)
        if self._job == "tidy" or self.record.is_collecting_proposals:
            return commands.FinishJob()
        self.require_running()
        proposal_id = selected.id if (selected := self.record.selected_proposal) else None
        return commands.Complete(
            outputs.encode_result(self._action.output, returned, proposal_id), proposal_id
        )

    def _build_crash_command(self, error: BaseException) -> commands.RecordCrash:
        return commands.RecordCrash(
            type(error).__name__ + _format_error_location(error, self._function),
            self.redact_text(str(error)),
            non_retryable=getattr(
                error, "is_non_retryable", isinstance(error, Invalid | Refused | UsageError)
            ),
        )

    def _is_record_stale(self) -> bool:
        return self.now() - self._refreshed_at >= _REFRESH_INTERVAL_SECONDS

    def _refresh_stale_record(self) -> None:
        """Notice a cancel. A recent write has noticed one already, so a run of steps needs no reads."""
        with self._record_lock:
            if (is_stale := self._is_record_stale()) and self._deferred_commands:
                self.flush_commands()
            elif is_stale:
                # Continue if the table is unavailable: conditional writes guard every state change.
                with suppress(Unavailable):
                    stored = self._repository.find_order(self.record.id)
                    self.record, self.is_record_deleted = stored or self.record, stored is None
                    self._refreshed_at = self.now()
            self.require_running()


def _format_error_location(error: BaseException, function: Function | None) -> str:
    """Format the last frame in `function`'s directory, which is more useful than a library's frame."""
    code = getattr(inspect.unwrap(function), "__code__", None) if function else None
    if code is None or (file := PurePath(code.co_filename)).is_relative_to(_PACKAGE_DIRECTORY):
        return ""
    stack = traceback.extract_tb(error.__traceback__)
    frames = [frame for frame in stack if PurePath(frame.filename).parent == file.parent]
    return f" at {PurePath(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""


def _is_supplier_error(error: BaseException) -> bool:
    """Match `Exception`, and the `BaseException`s of ordinary code: sys.exit() and task cancellation."""
    return isinstance(error, Exception | SystemExit) or type(error).__name__ == "CancelledError"
