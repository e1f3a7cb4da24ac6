"""Runs an execution's steps one at a time, and replays what earlier executions stored."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import dropwhile
from typing import Any, NoReturn, Protocol

import msgspec
from pydantic import BaseModel

from purvey.engine import timer
from purvey.engine.step_dependencies import (
    Outcome,
    find_errors_with_dependents,
    has_unreplayed_commitment,
    list_dependent_steps,
)
from purvey.engine.step_errors import decode_error, encode_error, is_same_failure
from purvey.orders import commands, limits
from purvey.orders.commands import Command
from purvey.orders.record import Divergence, Record, Value
from purvey.supplier import input_requests, outputs
from purvey.supplier.async_bridge import FairLock, TaskScope, call_function, wait_for_future
from purvey.supplier.errors import Fail, InputTimeoutError, Invalid, Retry, UsageError
from purvey.supplier.order import ATTEMPT_SEPARATOR, IMPLICIT_STEP_PREFIX, ExecutionStopped, Step
from purvey.supplier.parts import Part
from purvey.supplier.value_codec import IncompatibleValueError

# How long a new `once` waits for other threads and tasks to replay the finished ones.
_CONCURRENT_REPLAY_TIMEOUT_SECONDS = 10.0
# In `Record.step_errors`: the step runs again, and later outcomes are valid only if it fails in the same way.
_RETRIED_ERROR_PREFIX = "$retried."
_active_step: ContextVar[tuple["StepRunner", str] | None] = ContextVar("active_step", default=None)


class StepStorage(Protocol):
    """The members of `Execution` that a `StepRunner` uses."""

    record: Record
    deadline: float

    now: Callable[[], float]

    def apply_command(self, command: Command) -> None: ...
    def defer_command(self, command: commands.DeferrableCommand) -> None: ...
    def flush_commands(self) -> None: ...
    def require_running(self) -> None: ...
    def prepare_step(self, *, should_refresh: bool) -> None: ...
    def stop_on_error(self, error: BaseException) -> NoReturn: ...
    def log_ignored_error(self, error: Exception) -> None: ...
    def read_step_result(self, name: str) -> bytes: ...
    def read_value(self, value: Value) -> bytes: ...
    def redact_text(self, text: str) -> str: ...


class StepRunner:
    def __init__(self, execution: StepStorage) -> None:
        self._execution = execution
        record = execution.record
        self.task_scope = TaskScope()
        self._step_lock = FairLock()  # held while a step runs
        self._visit_lock = threading.RLock()  # no step is replayed while outcomes are being discarded
        self._state_lock = threading.RLock()  # guards the collections below
        self.has_new_result = False
        self._outcomes: list[Outcome] = []
        self._is_closed = False
        self._visited_names: set[str] = set()
        self._unreplayed_names = {*record.steps, *record.sleeps}
        self._unreplayed_names |= {name.removeprefix(_RETRIED_ERROR_PREFIX) for name in record.step_errors}
        self._unreplayed_names |= {request.name for request in record.current_input_requests}
        excused_names = (record.divergence or Divergence()).skipped_steps
        self._unreplayed_once_names = {
            name: None
            for name, value in record.steps.items()
            if value.is_once_result and name not in excused_names
        }
        self._once_steps_replayed = Future[None]() if self._unreplayed_once_names else None
        self._has_run_step = False
        self._raised_errors: dict[str, BaseException] = {}  # by step name, replayed ones included
        self._errors_since_once: set[str] = set()  # no `once` depends on these
        self._errors_since_result: set[str] = set()  # no stored result depends on these
        self._unsaved_errors: dict[str, Value | None] = {}
        self._root_thread = threading.current_thread()
        self._initial_threads = threading.enumerate()
        # While the root thread runs a step: its name, and the threads that existed when it began.
        self._root_step: tuple[str, list[threading.Thread]] | None = None

    @property
    def active_step_name(self) -> str | None:
        """The step whose function is the caller, if any."""
        if (active_step := _active_step.get()) and active_step[0] is self:
            return active_step[1]
        # A thread pool does not copy the context.
        if (root_step := self._root_step) and threading.current_thread() not in root_step[1]:
            return root_step[0]
        return None

    def run_step(self, name: str, fn: Step) -> Any:
        name = self._resolve_attempt_name(name)
        if self._visit_step(name):
            with self._begin_operation():
                self._execution.prepare_step(should_refresh=True)
                with self._record_error(name):
                    result = self._encode_result(name, self._call_step(name, fn))
                self._execution.defer_command(self._prepare_save(name, result))
        return self._load_outcome(name)

    def run_once(self, name: str, fn: Step) -> Any:
        if self._visit_step(name):
            is_approved = name == (self._execution.record.divergence or Divergence()).approved_step
            if not is_approved and self._once_steps_replayed and self._may_run_concurrently():
                wait_for_future(self._once_steps_replayed, _CONCURRENT_REPLAY_TIMEOUT_SECONDS)
            with self._begin_operation():
                if not is_approved:
                    self.hold_if_diverged(name)
                self._execution.prepare_step(should_refresh=False)
                self._execution.apply_command(commands.BeginOnce(name))
                self._errors_since_once = set()
                try:
                    result = self._encode_result(name, self._call_step(name, fn))
                except BaseException as error:  # not propagated: catching it would hide that the step began
                    self._execution.stop_on_error(error)
                self._execution.defer_command(commands.FinishOnce(name, result))
                self.has_new_result = True
        return self._load_outcome(name)

    def poll_step(self, name: str, fn: Step, interval_seconds: float) -> Any:
        if self._visit_step(name):
            with self._begin_operation():
                self._execution.prepare_step(should_refresh=True)
                with self._record_error(name):
                    result = self._poll_function(name, fn)
                self._execution.apply_command(
                    self._prepare_save(name, result) if result else commands.Pause(interval_seconds)
                )
        return self._load_outcome(name)

    def run_implicit_step(self, name: str, fn: Step) -> Any:
        """Store the result of Purvey's own `fn`. It takes no step lock: its caller may be a step's thread."""
        name = IMPLICIT_STEP_PREFIX + name
        if self._is_closed:
            raise ExecutionStopped
        if self._visit_step(name):
            self._execution.flush_commands()
            with self._record_error(name):
                result = self._encode_result(name, fn())
            self._execution.apply_command(self._prepare_save(name, result))
        return self._load_outcome(name)

    def sleep(self, name: str, seconds: float) -> None:
        self._visit_step(name)
        resume_at = self._execution.record.sleeps.get(name)
        if resume_at is None:
            self.end_execution(commands.Pause(seconds, sleep_name=name))
        elif resume_at > (now := self._execution.now()):  # resumed early, e.g. by an operator
            self.end_execution(commands.Pause(resume_at - now))
        self._append_outcome(name)

    def request_input[T: BaseModel](
        self, name: str, model: type[T], title: str, parts: Sequence[Part], timeout_seconds: float | None
    ) -> T:
        execution = self._execution
        self._visit_step(name)
        request = execution.record.find_input_request(name)
        if request is None or request.status == "open":
            timeout_at = None if timeout_seconds is None else execution.now() + timeout_seconds
            request = input_requests.create_request(name, model, title, parts, timeout_at)
            if not execution.record.is_test:
                self.end_execution(commands.RequestInput(request))
            input_requests.resolve_test_request(request, model)
            with self._begin_operation():
                execution.apply_command(commands.RequestInput(request))
        if not (request.data and request.snapshot):
            hint = f" A test order does not wait: give each field of {model.__name__} a default or examples=."
            raise InputTimeoutError(
                f"The input {name!r} was not submitted in time." + hint * execution.record.is_test
            )
        with self._state_lock:  # the operator's decision, like a `once`, depends on the errors before it
            self._errors_since_once, self._errors_since_result = set(), set()
        try:
            return input_requests.decode_data(
                model, execution.read_value(request.data), execution.read_value(request.snapshot)
            )
        except (IncompatibleValueError, Invalid) as reason:
            self.end_execution(
                commands.Hold("work", f'The deployed model cannot read the input "{name}": {reason}.')
            )

    def end_execution(self, command: Command) -> NoReturn:
        """Apply `command`, which releases the lease, once no step is running."""
        with self._begin_operation():
            if isinstance(command, commands.Delegate):
                self.hold_if_diverged(None)
            self._execution.apply_command(command)
        raise ExecutionStopped

    def list_visible_steps(self) -> list[str]:
        """The finished steps that this execution has reached. Earlier executions saw no others here."""
        return [name for name in self._execution.record.steps if name in self._visited_names]

    def is_replayed_progress(self, fraction: float) -> bool:
        """Whether an earlier execution already reported `fraction`, or a later value."""
        if self._has_run_step or (stored_fraction := self._execution.record.progress) is None:
            return False
        is_replay = self._execution.record.execution_count > 1
        return bool(self._unreplayed_names) or (is_replay and fraction <= stored_fraction)

    def close(self) -> None:
        """Refuse further steps, and wait for one that another thread or task is still running."""
        self._is_closed = True
        if not self._step_lock.acquire(self._execution.deadline - self._execution.now()):
            raise UsageError("The function ended, and a step was still running at order.deadline.")
        self._step_lock.release()

    def hold_if_diverged(self, new_step_name: str | None) -> None:
        with self._state_lock:
            skipped_names = tuple(self._unreplayed_once_names)
        if skipped_names:
            self._execution.apply_command(commands.HoldDiverged(new_step_name, skipped_names))

    def get_unsaved_errors(self) -> dict[str, Value | None]:
        """The updates to `Record.step_errors` that the next write must include."""
        with self._state_lock:
            return dict(self._unsaved_errors)

    def mark_errors_saved(self, saved_errors: dict[str, Value | None]) -> None:
        with self._state_lock:
            self._unsaved_errors = {
                name: value
                for name, value in self._unsaved_errors.items()
                if name not in saved_errors or saved_errors[name] is not value
            }

    def discard_errors(self, final_error: BaseException) -> None:
        """Let the next execution retry the steps whose errors led to `final_error`, which ends this one."""
        with self._state_lock:
            names = self._find_failed_steps(final_error, follow_context=False)
            if may_be_uncaught := bool(names):
                # Concurrent steps fail together in an outage, and the function sees only the first error.
                later_names = dropwhile(lambda name: name not in names, self._raised_errors)
                names = names | self._errors_since_result.intersection(later_names)
            elif not has_unreplayed_commitment(self._execution.record, self._unreplayed_names):
                # A `once` that started after a caught error relies on every replay raising that error.
                causes = self._find_failed_steps(final_error, follow_context=True)
                names = self._errors_since_once & (
                    set(self._raised_errors) if isinstance(final_error, Retry) else causes
                )
                if not self._has_run_step:  # replaying the same errors again would end the same way
                    names |= self._errors_since_result
            outcomes = [*self._outcomes, *(Outcome(name, False) for name in self._unreplayed_names)]
            for name in find_errors_with_dependents(outcomes, names, may_be_uncaught=may_be_uncaught):
                error = self._unsaved_errors.get(name) or self._execution.record.step_errors.get(name)
                self._unsaved_errors[_RETRIED_ERROR_PREFIX + name] = error
            self._unsaved_errors |= dict.fromkeys(names)

    def _prepare_save(self, name: str, result: Value) -> commands.SaveStep:
        self._discard_dependents(name)
        self.has_new_result = True
        return commands.SaveStep(name, result)

    def _discard_dependents(self, name: str) -> None:
        """If the step is being retried, discard what earlier executions derived from its error."""
        if _RETRIED_ERROR_PREFIX + name not in self._execution.record.step_errors:
            return
        with self._visit_lock:
            names = list_dependent_steps(self._execution.record, self._unreplayed_names)
            self._execution.defer_command(commands.DiscardSteps((_RETRIED_ERROR_PREFIX + name, *names)))
            self._unreplayed_names.difference_update(names)

    def _find_failed_steps(self, error: BaseException | None, *, follow_context: bool) -> set[str]:
        names: set[str] = set()
        pending_errors = [error]
        for candidate in pending_errors:
            if matches := {name for name, raised in self._raised_errors.items() if raised is candidate}:
                names |= matches
            elif candidate is not None:
                related = list(candidate.exceptions) if isinstance(candidate, BaseExceptionGroup) else []
                related += [candidate.__cause__ or candidate.__context__] if follow_context else []
                pending_errors += [other for other in related if other not in pending_errors]
        return names

    def _resolve_attempt_name(self, name: str) -> str:
        """A retry loop calls a failed step again. Each attempt stores its outcome under its own name."""
        attempt_name, attempt_number = name, 1
        with self._state_lock:
            while attempt_name in self._raised_errors:
                attempt_number += 1
                attempt_name = f"{name}{ATTEMPT_SEPARATOR}{attempt_number}"
        return attempt_name

    def _visit_step(self, name: str) -> bool:
        """Return whether the step must run, that is, has no stored outcome."""
        self._execution.require_running()
        with self._visit_lock, self._state_lock:
            record = self._execution.record
            if name in self._visited_names:
                raise UsageError(
                    f"The step name {name!r} is used twice. In a loop, add the item's number to it."
                )
            is_stored = name in self._unreplayed_names
            if not is_stored and len(self._visited_names) + len(self._unreplayed_names) >= limits.MAX_STEPS:
                raise UsageError(
                    f"An order has {limits.MAX_STEPS} steps at most. Combine work into fewer steps."
                )
            self._visited_names.add(name)
            self._unreplayed_names.discard(name)
            if name in self._unreplayed_once_names:
                del self._unreplayed_once_names[name]
                self._errors_since_once = set()
                if not self._unreplayed_once_names:
                    self._release_once_waiters()
        return name not in record.steps and name not in record.step_errors

    def _release_once_waiters(self) -> None:
        if self._once_steps_replayed:
            with suppress(InvalidStateError):
                self._once_steps_replayed.set_result(None)

    def _may_run_concurrently(self) -> bool:
        is_root_thread = threading.current_thread() is self._root_thread
        new_threads = set(threading.enumerate()).difference(self._initial_threads)
        return not is_root_thread or any(thread.name != timer.THREAD_NAME for thread in new_threads)

    @contextmanager
    def _begin_operation(self) -> Iterator[None]:
        is_acquired = self._step_lock.acquire(self._execution.deadline - self._execution.now())
        try:
            if self._is_closed:
                raise ExecutionStopped
            self._execution.require_running()
            if not is_acquired:
                raise UsageError("A step waited for another step until order.deadline. Steps cannot nest.")
            try:
                yield
            except ExecutionStopped:  # the remaining `once` steps will not be replayed
                self._release_once_waiters()
                raise
        finally:
            if is_acquired:
                self._step_lock.release()

    @contextmanager
    def _record_error(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            execution = self._execution
            raised_error: BaseException = error
            encoded_error = encode_error(error, execution.redact_text)
            earlier_error = execution.record.step_errors.get(_RETRIED_ERROR_PREFIX + name)
            if earlier_error and is_same_failure(
                earlier_data := execution.read_value(earlier_error), execution.read_value(encoded_error)
            ):
                # The later outcomes stay, so the function must see the error that they derive from.
                encoded_error, raised_error = earlier_error, decode_error(earlier_data)
            else:
                self._discard_dependents(name)
            with self._state_lock:
                self._unsaved_errors[name] = encoded_error
                if earlier_error:
                    self._unsaved_errors[_RETRIED_ERROR_PREFIX + name] = None
                self._remember_error(name, raised_error)
            if raised_error is error:
                raise
            raise raised_error from raised_error.__cause__

    def _append_outcome(self, name: str) -> None:
        is_root_caller = threading.current_thread() is self._root_thread or self.task_scope.is_in_root_task()
        self._outcomes.append(Outcome(name, is_root_caller))

    def _remember_error(self, name: str, error: BaseException) -> None:
        with self._state_lock:
            self._append_outcome(name)
            self._raised_errors[name] = error
            self._errors_since_once.add(name)
            self._errors_since_result.add(name)

    def _poll_function(self, name: str, fn: Step) -> Value | None:
        try:
            result = self._call_step(name, fn, is_poll=True)
        except (Fail, Retry, UsageError):
            raise
        except Exception as error:
            self._execution.log_ignored_error(error)
            return None
        if result is None or result is False:
            return None
        self._has_run_step = True
        return self._encode_result(name, result)

    def _call_step(self, name: str, fn: Step, *, is_poll: bool = False) -> object:
        token = _active_step.set((self, name))
        if is_root_thread := threading.current_thread() is self._root_thread:
            self._root_step = name, threading.enumerate()
        try:
            return self.task_scope.run_in_scope(lambda: call_function(fn, may_block_loop=not is_root_thread))
        finally:
            self._root_step = None
            self._has_run_step |= not is_poll
            _active_step.reset(token)

    def _load_outcome(self, name: str) -> Any:
        record = self._execution.record
        if name in record.steps:
            with self._state_lock:
                self._append_outcome(name)
                self._errors_since_result = set()
                step_name, is_later_attempt, _ = name.partition(ATTEMPT_SEPARATOR)
                if is_later_attempt:  # its failed attempts need no retry
                    self._errors_since_once = {
                        other
                        for other in self._errors_since_once
                        if other.partition(ATTEMPT_SEPARATOR)[0] != step_name
                    }
            # Decoded from JSON on the first execution too, so that a replay returns an identical value.
            return msgspec.json.decode(self._execution.read_step_result(name))
        self._execution.require_running()
        try:
            error = decode_error(self._execution.read_value(record.step_errors[name]))
        except IncompatibleValueError as reason:
            self.end_execution(commands.Hold("work", f'Cannot replay the step "{name}": {reason}.'))
        self._remember_error(name, error)
        raise error

    def _encode_result(self, name: str, result: object) -> Value:
        subject = f"result of the step {name!r}"
        value = outputs.encode_step_result(subject, result)
        stored_bytes = sum(stored_value.size for stored_value in self._execution.record.steps.values())
        if stored_bytes + value.size > limits.MAX_STEPS_BYTES:
            message = (
                f"Step results may total {limits.MAX_STEPS_BYTES:,} bytes. Attach large content as a file"
            )
            raise Invalid(subject, [("", message)])
        return value
