"""The commands that `rules.apply_command` applies to an order."""

from typing import ClassVar, Literal

from msgspec import Struct

from purvey.orders.record import (
    CancelReason,
    ExecutionPolicy,
    Failure,
    InputRequest,
    JobName,
    Lease,
    Record,
    State,
    StoredProposal,
    TokenCounts,
    Value,
    WaitingRequest,
)


class Refused(Exception):
    """The order's state does not allow the command. Nothing was changed."""

    def __init__(self, code: str, message: str, state: State) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.state = state


class LeaseLostError(Refused):
    """The execution lost its lease, possibly through its own write.

    `record` is the current record, so the caller needs no further read, which could fail.
    """

    def __init__(self, record: Record) -> None:
        super().__init__("stale_worker", "This execution no longer holds the order's lease.", record.state)
        self.record = record


class Command(Struct, frozen=True, kw_only=True, tag=True, omit_defaults=True):
    actor: str = "purvey"
    lease_id: str | None = None  # If set, the command is refused unless a job still holds this lease.
    # Updates to `Record.step_errors` that are stored in the same write. None deletes an entry.
    step_errors: dict[str, Value | None] | None = None
    token_counts: TokenCounts | None = None  # the order's running totals, so that a repeat adds nothing
    grows_record: ClassVar[bool] = False  # If true, refused above `limits.MAX_GROWABLE_ITEM_BYTES`.


class Batch(Command, frozen=True):
    """Applies `commands` in order, in one write. If one is refused, none is applied.

    Each has its own `actor` and `lease_id`. The first raises `LeaseLostError` as it would alone. A later one
    is skipped if its lease is not held at its turn, because an earlier one declined or ended the execution.
    """

    commands: tuple[Command, ...]


# Customer commands


class Select(Command, frozen=True):
    proposal_id: str
    waiting_request: WaitingRequest | None = None
    grows_record = True


class Cancel(Command, frozen=True):
    reason: CancelReason
    may_wait: bool = True  # False after the requester's wait for try_cancel has timed out.


class Poll(Command, frozen=True):
    """Marks the valid proposals as listed in a Relay poll response."""


class MarkResultReturned(Command, frozen=True):
    """A response returns the order's result to the market."""


# Supplier commands: from the supplier's code, an operator or an external system


class Propose(Command, frozen=True):
    proposal: StoredProposal
    grows_record = True


class Withdraw(Command, frozen=True):
    proposal_id: str
    reason: str | None = None


class Commit(Command, frozen=True):
    proposal_id: str | None = None


class Complete(Command, frozen=True):
    result: Value
    proposal_id: str | None = None


class Fail(Command, frozen=True):
    failure: Failure


class Progress(Command, frozen=True):
    fraction: float


class Dispute(Command, frozen=True):
    reason: str


class Resume(Command, frozen=True):
    result: Value | None = None
    # The `Record.execution_count` that the operator saw. Prevents resuming a later hold unseen.
    execution_count: int | None = None


class SubmitInput(Command, frozen=True):
    name: str
    data: Value
    snapshot: Value


class RefreshInputRequest(Command, frozen=True):
    """A deploy removed the pending request's model. The code runs again, to request it with its new one."""


class Resend(Command, frozen=True):
    target_event: tuple[str, int] | None = None  # (id, attempts) of a single dead-lettered event


class Dismiss(Command, frozen=True):
    pass


# Worker commands


class Start(Command, frozen=True):
    job: JobName
    new_lease: Lease
    execution_policy: ExecutionPolicy  # of the currently deployed action
    # The `Record.selected_index` for which the worker resolved its function.
    selected_index: int | None = None
    input_snapshot: Value | None = None  # set if the worker derived values that the stored snapshot lacks


class Hold(Command, frozen=True):
    """The deployed code cannot run this job."""

    job: JobName
    reason: str


class BeginOnce(Command, frozen=True):
    step: str
    grows_record = True


class HoldDiverged(Command, frozen=True):
    """The code reached the new `once` named `step` (None: it returned) without replaying `skipped_steps`."""

    step: str | None
    skipped_steps: tuple[str, ...]


class SaveStep(Command, frozen=True):
    step: str
    result: Value
    grows_record = True


class DiscardSteps(Command, frozen=True):
    """Deletes the results, errors and sleeps of `steps`, so that they run again. None may be a `once`."""

    steps: tuple[str, ...]


class FinishOnce(Command, frozen=True):
    step: str
    result: Value


class Pause(Command, frozen=True):
    seconds: float
    sleep_name: str | None = None  # the key in `Record.sleeps` for the resume time


class RequestInput(Command, frozen=True):
    request: InputRequest  # releases the lease if it is open
    grows_record = True


class Postpone(Command, frozen=True):
    """The supplier's code raised `Retry`, which declares that it had no side effect."""

    seconds: float | None = None


class RecordCrash(Command, frozen=True):
    cause: str  # safe for notifications and logs
    detail: str = ""  # the error's own text, for the timeline only
    non_retryable: bool = False  # a retry would fail in the same way


class Delegate(Command, frozen=True):
    pass


class FinishJob(Command, frozen=True):
    """The proposal-collecting function or on_cancel has returned."""


class RecordTryCancelResult(Command, frozen=True):
    """The return value of try_cancel."""

    stopped: bool


class ReleaseLease(Command, frozen=True):
    """A worker whose lease was revoked has stopped."""

    revoked_lease_id: str


# What an execution may apply in memory, and store with its next write.
DeferrableCommand = Start | SaveStep | FinishOnce | DiscardSteps | Progress


# Dispatcher and reconciler commands

# "written_off": the result was refused because the market has ended the order without it.
# "unknown": as "obsolete", but the receiver may have accepted an earlier attempt.
DeliveryOutcome = Literal["delivered", "obsolete", "unknown", "retry", "refused", "written_off"]


class ClaimEvent(Command, frozen=True):
    destination: str
    new_lease: Lease


class ReportDelivery(Command, frozen=True):
    destination: str
    event_lease_id: str
    outcome: DeliveryOutcome
    detail: str
    retry_after: float
    jitter: float  # from 0 to 1


class Reconcile(Command, frozen=True):
    pass


class MarkHasObjects(Command, frozen=True):
    """The bucket may hold objects under the order's prefix, which must be deleted with the order."""
