"""Conditional writes: retries after conflicts and lost responses, and the markers that precede uploads."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from purvey.engine import serialization
from purvey.engine.ports import Conflict, Entry, Item, Unavailable, Unconfirmed
from purvey.engine.services import Services
from purvey.orders import limits
from purvey.orders.record import Record

UPLOAD_KEY_PREFIX = "upload#"
_MAX_WRITE_ATTEMPTS = 3  # as many table timeouts as fit in Relay's 3 s response timeout
_CONFLICTS_WITHOUT_JITTER = 3


def retry_on_conflict[T](
    services: Services, attempt: Callable[[], T], *, max_attempts: int, subject: str, jitter: bool = False
) -> T:
    """Call `attempt`, a read-modify-write, until it returns without raising `Conflict`.

    With `jitter`, repeated conflicts are followed by a short random sleep. Raises `Unavailable`, naming
    `subject`, after `max_attempts` conflicts.
    """
    for conflict_count in range(1, max_attempts + 1):
        try:
            return attempt()
        except Conflict:
            if jitter and conflict_count > _CONFLICTS_WITHOUT_JITTER:
                services.clock.sleep(services.random.uniform(0, 0.02))
    raise Unavailable(f"Updating {subject} failed after {max_attempts} version conflicts")


def confirm_write(
    services: Services, write: Callable[[], None], was_applied: Callable[[Item | None], bool]
) -> None:
    """Call `write`, retrying if its response is lost; its condition ensures that it is applied only once.

    If such a retry conflicts, `was_applied` reports whether the conflicting item contains this write. Raises
    `Conflict` or `Unavailable` only if the write was definitely not applied, else `Unconfirmed`.
    """
    is_indeterminate = False
    for attempt in range(_MAX_WRITE_ATTEMPTS):
        if attempt:
            services.clock.sleep(services.random.uniform(0.02, 0.1) * attempt)
        try:
            return write()
        except Conflict as conflict:
            if is_indeterminate and was_applied(conflict.current):
                return None
            raise
        except Unconfirmed:
            is_indeterminate = True
        except Unavailable:
            if attempt == _MAX_WRITE_ATTEMPTS - 1 and not is_indeterminate:
                raise
    raise Unconfirmed("The table did not confirm a write")


def put_item(
    services: Services, item: Item, *, expected_version: str | None, entries: Sequence[Entry] = ()
) -> None:
    """`confirm_write` for an item that no other writer changes immediately afterwards."""
    confirm_write(
        services,
        lambda: services.table.put(item, expected_version=expected_version, entries=entries),
        lambda current: current is not None and current.version == item.version,
    )


def write_upload_marker(services: Services, record: Record) -> None:
    """Write the marker through which the reconciler finds `record`'s objects a day later.

    Objects are stored before the write that references them, so they would be orphaned if that write failed.
    """
    due_at = int(services.clock.now()) + limits.DAY  # long after the uploading process has terminated
    marker = Item(
        UPLOAD_KEY_PREFIX + serialization.get_object_prefix(record),
        services.generate_token(6),
        record.id,
        due_at=due_at,
    )
    try:
        with suppress(Conflict):  # an earlier attempt's marker is equivalent
            put_item(services, marker, expected_version=None)
    except Unconfirmed:  # the order's own write has not been attempted
        raise Unavailable(f"The write of the upload marker for order {record.id} was not confirmed") from None


def get_upload_prefix(key: str) -> str:
    return key.removeprefix(UPLOAD_KEY_PREFIX)
