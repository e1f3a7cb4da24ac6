"""Exceptions raised by supplier code, and by Purvey in supplier code."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Literal, get_args

from purvey.orders.limits import MAX_FAILURE_MESSAGE_LENGTH

FailCode = Literal["not_available", "invalid_input", "permanent"]


class PurveyError(Exception):
    """The message is written by Purvey and contains no customer data or secrets, so it may be logged."""


class DefinitionError(PurveyError):
    """An invalid supplier, action or agent definition. Raised at import."""


class UsageError(PurveyError):
    """Supplier code misused the Purvey API at run time."""


class Fail(Exception):
    """Fail the order or chat without a charge. `message` is shown to the customer."""

    def __init__(self, message: str, code: FailCode = "not_available") -> None:
        if code not in get_args(FailCode):
            raise UsageError(
                f"Fail(code={code!r}) is not allowed. Use one of {', '.join(get_args(FailCode))}; "
                "for a transient error, raise Retry()."
            )
        super().__init__(message)
        self.message = str(message)
        self.code = code


class Retry(Exception):
    """The attempt had no side effects and should be retried, no sooner than `after`."""

    def __init__(self, after: timedelta | None = None) -> None:
        if after is not None and not isinstance(after, timedelta):
            raise UsageError("Retry(after=) takes a timedelta, such as timedelta(seconds=30).")
        super().__init__(after)
        self.after = after


class InputTimeoutError(PurveyError, TimeoutError):
    """Nobody submitted the input of `order.request_input` within its `timeout`."""

    is_non_retryable = True  # every replay raises it again


class Invalid(PurveyError):
    """A value violates its model or a limit. `problems` holds (dotted field path, message) pairs."""

    def __init__(self, subject: str, problems: list[tuple[str, str]]) -> None:
        summary = "; ".join(f"{path}: {message}" if path else message for path, message in problems[:10])
        super().__init__(f"Invalid {subject}. {summary}"[:MAX_FAILURE_MESSAGE_LENGTH])
        self.subject = subject
        self.problems = problems


class MissingSecretError(UsageError):
    """The only usage error that is retryable, because an operator may set the secret meanwhile."""

    is_non_retryable = False


def unwrap_exception_group(group: BaseExceptionGroup[BaseException]) -> BaseException:
    """Return the member that decides an execution's outcome, or `group` if it has an ordinary error."""
    members = list(_iter_group_members(group))
    for member in members:
        if not isinstance(member, Exception):  # the execution has stopped, for example to sleep
            return member
    if not all(isinstance(member, Fail | Retry | PurveyError) for member in members):
        return group
    return min(members, key=lambda member: (isinstance(member, Retry), isinstance(member, Fail)))


def _iter_group_members(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from _iter_group_members(member)
    else:
        yield error
