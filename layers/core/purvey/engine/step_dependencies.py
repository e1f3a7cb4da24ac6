"""Finds the stored outcomes that may derive from a step's caught error, for when that step runs again."""

from collections.abc import Collection, Sequence
from itertools import takewhile
from typing import NamedTuple

from purvey.orders.record import Record
from purvey.supplier.order import IMPLICIT_STEP_PREFIX


class Outcome(NamedTuple):
    """A result, an error or a finished sleep that the supplier's function received."""

    name: str
    is_root_caller: bool  # received by the function's own thread or task, not by one that it started


def find_errors_with_dependents(
    outcomes: Sequence[Outcome], retried_names: Collection[str], *, may_be_uncaught: bool
) -> set[str]:
    """Return the `retried_names` that are followed by an outcome which stays stored.

    `may_be_uncaught`: the error itself ended the execution. The threads and tasks that ran beside its step
    have then not seen it, unless the function's own thread or task received an outcome since.
    """
    names = set()
    has_later_outcome, may_be_caught = False, not may_be_uncaught
    for name, is_root_caller in reversed(outcomes):
        may_be_caught |= is_root_caller
        if name not in retried_names:
            has_later_outcome = True
        elif has_later_outcome and may_be_caught:
            names.add(name)
    return names


def list_dependent_steps(record: Record, unreplayed_names: Collection[str]) -> list[str]:
    """Return the `unreplayed_names` to discard, now that a retried step has had another outcome.

    A finished `once` or a submitted input is never discarded, nor is anything that may have led to it.
    """
    if _has_unreplayed_input(record, unreplayed_names):
        return []
    latest_names = [*takewhile(lambda name: not record.steps[name].is_once_result, reversed(record.steps))]
    names = latest_names[::-1]
    if not has_unreplayed_commitment(record, unreplayed_names):
        names += [*record.step_errors, *record.sleeps]  # their order relative to a `once` is not stored
    names = [name for name in names if name in unreplayed_names]
    retained_names = _find_overwritten_reads(names)
    return [name for name in names if name not in retained_names]


def has_unreplayed_commitment(record: Record, unreplayed_names: Collection[str]) -> bool:
    """Whether the execution has yet to reach a finished `once` or a submitted input."""
    return _has_unreplayed_input(record, unreplayed_names) or any(
        value.is_once_result and name in unreplayed_names for name, value in record.steps.items()
    )


def _has_unreplayed_input(record: Record, unreplayed_names: Collection[str]) -> bool:
    return any(request.data and request.name in unreplayed_names for request in record.current_input_requests)


def _find_overwritten_reads(names: Sequence[str]) -> set[str]:
    """Return the storage reads that precede a write of their key. A repeat would read that write's value."""
    reads_by_key: dict[str, list[str]] = {}
    overwritten_reads: dict[str, list[str]] = {}
    for name in names:
        if name.startswith(IMPLICIT_STEP_PREFIX):
            operation, _, key = name.removeprefix(IMPLICIT_STEP_PREFIX).rpartition(" #")[0].partition(" ")
            if operation == "get":
                reads_by_key.setdefault(key, []).append(name)
            else:
                overwritten_reads.setdefault(key, reads_by_key.pop(key, []))
    return {name for reads in overwritten_reads.values() for name in reads}
