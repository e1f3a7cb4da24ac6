"""The `Order` API that a supplier's function receives."""

import json
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from functools import cached_property
from typing import Any, NoReturn, Protocol

from pydantic import BaseModel

from purvey.orders import commands, limits
from purvey.orders.commands import Command, Refused
from purvey.orders.record import Mode, Record
from purvey.supplier.customer import Customer
from purvey.supplier.errors import Fail, UsageError
from purvey.supplier.parts import File, Part
from purvey.supplier.proposal import Proposal, ProposalModels, encode_proposal
from purvey.supplier.reply_parts import Usage

IMPLICIT_STEP_PREFIX = "$customer."  # of the steps that store what `order.customer` returned
ATTEMPT_SEPARATOR = " $attempt "  # between a failed step's name and the number of a later attempt
_PROGRESS_TOLERANCE = 0.001  # for the rounding error of a sum of floats


class ExecutionStopped(BaseException):
    """Ends the current execution. A `BaseException`, so that `except Exception` does not catch it."""


class ActionDefinition(ProposalModels, Protocol):
    """The members of `Action` that an `Order` uses."""

    name: str
    mode: Mode
    steps: bool
    readonly: bool

    def uses_dry_run_handler(self, is_test: bool) -> bool: ...


type Step = Callable[[], object]


class StepOperations(Protocol):
    """The members of the engine's `StepRunner` that an `Order` uses."""

    @property
    def active_step_name(self) -> str | None: ...
    def run_step(self, name: str, fn: Step) -> Any: ...
    def run_once(self, name: str, fn: Step) -> Any: ...
    def poll_step(self, name: str, fn: Step, interval_seconds: float) -> Any: ...
    def sleep(self, name: str, seconds: float) -> None: ...
    def request_input[T: BaseModel](
        self, name: str, model: type[T], title: str, parts: Sequence[Part], timeout_seconds: float | None
    ) -> T: ...
    def end_execution(self, command: Command) -> NoReturn: ...
    def list_visible_steps(self) -> list[str]: ...


class ExecutionContext(Protocol):
    """The engine operations that an `Order` uses."""

    record: Record
    deadline: float

    @property
    def steps(self) -> StepOperations: ...

    def apply_command(self, command: Command) -> None:
        """Raises `ExecutionStopped` if the execution has already ended or `command` ends it."""

    def report_progress(self, fraction: float) -> None: ...

    def record_usage(self, usage: Usage) -> None: ...

    def is_defined_in_function(self, cls: type) -> bool: ...

    def create_customer(self, hook: str | None) -> Customer: ...

    def read_step_result(self, name: str) -> bytes:
        """Return the stored result of the completed step `name`."""

    def attach_file(self, name: str, data: bytes | Iterable[bytes]) -> File: ...


class Order:
    def __init__(
        self, execution: ExecutionContext, action: ActionDefinition, *, hook: str | None = None
    ) -> None:
        self._execution = execution
        self._action = action
        self._hook = hook
        self._proposed_ids: set[str] = set()
        record = execution.record
        self.id = record.id
        self.market = record.market
        self.is_test = record.is_test
        self.account = record.customer.account
        self.amount_cents = record.amount_cents  # the selected proposal's price, or the price at acceptance
        self.deadline = execution.deadline  # Unix seconds by which this execution must return

    @cached_property
    def customer(self) -> Customer:
        # Threads must share one instance, because it numbers their operations.
        customer: Customer = vars(self).setdefault("customer", self._execution.create_customer(self._hook))
        return customer

    @property
    def cancel_reason(self) -> str | None:
        request = self._execution.record.cancel
        return request.reason if request else None

    @property
    def retry_count(self) -> int:
        """How often the action has raised `Retry` since its last completed step."""
        job = self._execution.record.jobs.get("work")
        return job.retries if job else 0

    @property
    def is_readonly(self) -> bool:
        return self._action.readonly

    @property
    def is_repeatable(self) -> bool:
        """Whether the caller is in an action with steps and outside `once`, where code may run again."""
        has_steps = self._action.steps and not (self._hook or self.is_readonly)
        return has_steps and self._execution.record.irreversible is None

    @property
    def results(self) -> dict[str, Any]:
        """The results of completed steps, by step name. In the action, of those that it has passed."""
        execution = self._execution
        record = execution.record
        names = record.proposing_steps | record.steps if self._hook else execution.steps.list_visible_steps()
        return {
            name.partition(ATTEMPT_SEPARATOR)[0]: json.loads(execution.read_step_result(name))
            for name in names
            if not name.startswith(IMPLICIT_STEP_PREFIX)
        }

    def record_usage(self, usage: Usage) -> None:
        """Add a model call's tokens to the order's sales record. Purvey's backends call this themselves."""
        if not isinstance(usage, Usage):
            raise UsageError(f"order.record_usage: usage must be a purvey.Usage, got {type(usage).__name__}.")
        self._execution.record_usage(usage)

    def step(self, name: str, fn: Step) -> Any:
        """Run `fn` and store its result. After a crash it may run again."""
        self._validate_step("step", name, fn)
        return self._execution.steps.run_step(name, fn)

    def once(self, name: str, fn: Step) -> Any:
        """Commit the order, then run `fn`, never twice. If its outcome is lost, the order is held."""
        self._validate_step("once", name, fn)
        return self._execution.steps.run_once(name, fn)

    def wait(self, name: str, fn: Step, every: timedelta = timedelta(minutes=1)) -> Any:
        """Poll `fn` until it returns a value other than None or False, and store that value."""
        seconds = max(1, _convert_to_seconds("every", every))
        self._validate_step("wait", name, fn)
        return self._execution.steps.poll_step(name, fn, seconds)

    def sleep(self, name: str, duration: timedelta) -> None:
        seconds = _convert_to_seconds("duration", duration)
        self._validate_step_name("sleep", name)
        self._execution.steps.sleep(name, seconds)

    def request_input[T: BaseModel](
        self,
        name: str,
        model: type[T],
        *,
        title: str | None = None,
        parts: Sequence[Part] = (),
        timeout: timedelta | None = None,
    ) -> T:
        """Wait until an operator or another system submits a `model`, or raise `InputTimeoutError`."""
        seconds = None if timeout is None else _convert_to_seconds("timeout", timeout)
        self._validate_step_name("request_input", name)
        if not (isinstance(model, type) and issubclass(model, BaseModel)) or model.__pydantic_root_model__:
            raise UsageError("order.request_input: model must be a pydantic model class with fields.")
        if self._execution.is_defined_in_function(model):
            raise UsageError(
                f"order.request_input: define {model.__name__} at the top level of the file, "
                "where the desk can find it without running the action."
            )
        if not isinstance(title := title or name, str) or len(title) > limits.MAX_PROPOSAL_TITLE_LENGTH:
            raise UsageError(
                f"order.request_input: title has at most {limits.MAX_PROPOSAL_TITLE_LENGTH} characters."
            )
        return self._execution.steps.request_input(name, model, title, parts, seconds)

    def propose(
        self,
        id: str,
        title: str,
        data: object,
        *,
        price_cents: int | None = None,
        eta_days: int | None = None,
        deliver: object = None,
    ) -> None:
        """Add a proposal. With `deliver`, selecting it completes the order immediately."""
        self._require_action("propose")
        if self._action.proposal is None:
            raise UsageError('order.propose needs an action with mode="async_multi".')
        if deliver is None and self._action.uses_dry_run_handler(self.is_test):
            raise Fail(
                f"The rehearsal of {self._action.name!r} replaces on_select too, "
                "so each of its proposals needs deliver=.",
                "permanent",
            )
        stored_proposal = encode_proposal(
            self._action, Proposal(id, title, data, price_cents, eta_days), deliver
        )
        try:
            self._execution.apply_command(commands.Propose(stored_proposal))
        except Refused as refused:
            # A replay may compute another price. The proposal that the customer already has is kept.
            if (
                refused.code != "proposal_exists"
                or id in self._proposed_ids
                or self._execution.record.execution_count == 1
            ):
                raise
        self._proposed_ids.add(id)

    def withdraw(self, id: str, reason: str | None = None) -> None:
        self._require_action("withdraw")
        self._execution.apply_command(commands.Withdraw(id, reason))

    def progress(self, fraction: float) -> None:
        self._require_action("progress")
        if not -_PROGRESS_TOLERANCE <= fraction <= 1 + _PROGRESS_TOLERANCE:
            raise UsageError(f"order.progress: fraction must be from 0 to 1, got {fraction!r}.")
        # Rounding limits a tight loop to 100 writes.
        self._execution.report_progress(abs(round(float(fraction), 2)))

    def attach(self, name: str, data: bytes | Iterable[bytes]) -> File:
        """Store a file at an unguessable URL, which is permanent once the file has been delivered."""
        return self._execution.attach_file(name, data)

    def hand_over(self) -> NoReturn:
        """Delegate the order to an operator or an external system."""
        self._require_action("hand_over")
        self._require_outside_steps("hand_over")
        if self._action.mode == "sync":
            raise UsageError('A sync action cannot hand over. Give it mode="async" and a timeout.')
        self._execution.steps.end_execution(commands.Delegate())

    def _validate_step(self, method_name: str, name: str, fn: object) -> None:
        self._validate_step_name(method_name, name)
        if not callable(fn):
            raise UsageError(
                f"order.{method_name} takes a function, not its result: write lambda: before the call."
            )

    def _validate_step_name(self, method_name: str, name: str) -> None:
        self._require_action(method_name)
        self._require_outside_steps(method_name)
        if not self._action.steps:
            raise UsageError(f"order.{method_name} needs steps=True on the action {self._action.name!r}.")
        if not isinstance(name, str) or not 0 < len(name) <= limits.MAX_STEP_NAME_LENGTH:
            raise UsageError(f"A step's name is text of 1 to {limits.MAX_STEP_NAME_LENGTH} characters.")

    def _require_action(self, method_name: str) -> None:
        if self._hook:
            raise UsageError(
                f"order.{method_name} cannot be used in {self._hook}. Use it in the action itself."
            )

    def _require_outside_steps(self, method_name: str) -> None:
        if step_name := self._execution.steps.active_step_name:
            raise UsageError(
                f"order.{method_name} was called inside the step {step_name!r}. Steps cannot nest."
            )


def _convert_to_seconds(argument: str, duration: object) -> float:
    if not isinstance(duration, timedelta):
        raise UsageError(f"{argument} takes a timedelta, such as timedelta(seconds=30).")
    return duration.total_seconds()
