"""Restores a backup into a table and bucket."""

import math
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from itertools import batched
from pathlib import Path
from secrets import token_hex
from typing import IO

from purvey.engine import backfill, sales, sales_totals, search_index, serialization
from purvey.engine.ports import Bucket, Conflict, Entry, Item, ObjectInfo, Table
from purvey.engine.stored_secrets import SecretsChange
from purvey.orders import limits, transitions
from purvey.orders.record import TERMINAL_STATES
from purvey.persistence.backup_file import Header, read_backup
from purvey.persistence.errors import StoreError
from purvey.persistence.sql.table import SqlTable

_RESTORE_MARKER_KEY = "restore"  # Its body is the id of the backup whose restore has not finished.
_BATCH_SIZE = 256
_THREAD_COUNT = 8
_IN_MEMORY_BYTES = 8 * 1024 * 1024


def verify_backup(path: Path, *, is_source_stopped: bool) -> Header:
    """Read the whole file, and raise `StoreError` unless all of it can be restored."""
    header, has_newer_order = None, False
    for line, _ in read_backup(path):
        header = header or line.header
        if line.item and line.kind == "orders":
            try:
                serialization.decode_body(line.item)
            except serialization.NewerFormatError:
                has_newer_order = True
    if header is None or has_newer_order:
        raise StoreError(f"{path} was written by a newer release. Upgrade Purvey to restore it.")
    if is_source_stopped and header.was_server_running:
        raise StoreError(
            "A server was running when this backup was taken, so its orders may have advanced since. "
            "Omit --source-stopped, or stop the server and take another backup."
        )
    return header


def restore_backup(
    path: Path,
    header: Header,
    table: Table,
    bucket: Bucket,
    change_secrets: Callable[[SecretsChange], None],
    *,
    is_source_stopped: bool,
) -> dict[str, int]:
    """Restore the file that `verify_backup` returned `header` for. Return the counts by kind.

    Each order is written once, after its objects and already held if necessary, so the target may be running.
    """
    marker = _begin_restore(table, header)
    counts = Counter({"orders": 0, "held_orders": 0, "files": 0, "other_records": 0})
    for line, chunks in read_backup(path):
        if line.object:
            with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as data:
                for chunk in chunks:
                    data.write(chunk)
                data.seek(0)
                _upload_object(bucket, *line.object, data)
            counts[line.kind] += 1
    change_secrets(lambda entries: entries | header.secrets)

    def iter_restored_rows() -> Iterator[Item | Entry]:
        for line, _ in read_backup(path):
            if (item := line.item) and line.kind == "orders":
                if not _has_objects(item, bucket):
                    continue
                if not is_source_stopped:
                    item, entries = _hold_order(item, bucket, header.created_at)
                    yield from entries
                counts["held_orders"] += bool(item.index_entry and item.index_entry.status_group == "held")
            if row := item or line.entry:
                counts[line.kind] += 1
                yield row

    _insert_rows(table, iter_restored_rows())
    table.delete(marker.key, version=marker.version)
    return counts


def _begin_restore(table: Table, header: Header) -> Item:
    if marker := table.get(_RESTORE_MARKER_KEY):
        if marker.body == header.id:
            return marker
        raise StoreError("The restore of another backup here did not finish. Repeat it, or use a new target.")
    for row in table.iter_rows():
        if isinstance(row, Entry):
            break
        if row.key.startswith(serialization.KEY_PREFIX) and not serialization.decode_body(row).is_test:
            raise StoreError(
                "The target already has orders. Restore into a new directory, database or stack."
            )
    marker = Item(_RESTORE_MARKER_KEY, token_hex(6), header.id)
    try:
        table.put(marker, expected_version=None)
    except Conflict:
        raise StoreError("Another restore into this target is running. Wait for it to finish.") from None
    return marker


def _has_objects(item: Item, bucket: Bucket) -> bool:
    """False if the order was deleted or erased while the backup was being taken."""
    body = serialization.decode_body(item)
    input_keys = [serialization.get_object_key(body, body.input)] if body.input.text is None else []
    return all(map(bucket.get_info, [*serialization.list_page_keys(body), *input_keys]))


def _hold_order(item: Item, bucket: Bucket, backup_time: int) -> tuple[Item, list[Entry]]:
    """Hold the order if it could repeat irreversible work. Return its item and its new search entries."""
    body = serialization.decode_body(item)
    may_run_irreversible_code = body.action_snapshot.execution_policy in ("plain", "steps")
    if body.has_ended or body.is_test or not may_run_irreversible_code:
        return item, []
    order = serialization.complete_record(body, bucket.get_many)
    taken_at = datetime.fromtimestamp(backup_time, limits.CHINA_TIMEZONE)
    reason = (
        f"Restored from a backup of {taken_at:%Y-%m-%d %H:%M} China time. Its work may have been done since."
    )
    transitions.hold_order(order, round(time.time(), 3), f"{reason} {order.held or ''}".strip())
    order.revision += 1
    order.write_ids = [*order.write_ids[1:], token_hex(6)]
    _, held_item, objects = serialization.prepare_write(order, bucket.get_many)
    for key, data in objects.items():
        bucket.put(key, data)
    return held_item, search_index.build_entries(
        order, math.inf, lambda value: serialization.read_values(order, [value], bucket.get_many)[0]
    )


def _upload_object(bucket: Bucket, key: str, info: ObjectInfo, data: IO[bytes]) -> None:
    if info.name and info.mime:
        bucket.put_file(key, data, name=info.name, mime=info.mime)
    else:
        bucket.put(key, data.read())


def _insert_items(table: Table, items: list[Item]) -> None:
    """Skips the items that exist, which an interrupted restore has written."""
    if isinstance(table, SqlTable):  # one transaction and flush for all of them
        for error in table.put_many([(item, None, ()) for item in items]):
            if error and not isinstance(error, Conflict):
                raise error
        return
    for item in items:
        with suppress(Conflict):
            table.put(item, expected_version=None)


def _insert_rows(table: Table, rows: Iterable[Item | Entry]) -> None:
    """`rows` has all items before the sales entries."""
    open_order_ids: set[str] = set()
    # A running target may have computed these from incomplete data. It computes them again when deleted.
    derived_keys = {backfill.PROGRESS_KEY}

    def should_insert(row: Item | Entry) -> bool:
        if isinstance(row, Item):
            if row.index_entry and row.index_entry.state not in TERMINAL_STATES:
                open_order_ids.add(row.key.removeprefix(serialization.KEY_PREFIX))
        elif row.collection.startswith(sales.COLLECTION_PREFIX):
            month = row.collection.removeprefix(sales.COLLECTION_PREFIX)
            derived_keys.add(sales_totals.SUMMARY_KEY_PREFIX + month)
            # A DynamoDB scan is no snapshot. The order will end again, which would add a second sale.
            return row.sort_key.partition("~")[2] not in open_order_ids
        return True

    def insert_rows(batch: tuple[Item | Entry, ...]) -> None:
        _insert_items(table, [row for row in batch if isinstance(row, Item)])
        table.put_entries([row for row in batch if isinstance(row, Entry)])

    # Concurrent calls hide DynamoDB's latency. On SQL they would only compete for the write lock.
    thread_count = 1 if isinstance(table, SqlTable) else _THREAD_COUNT
    with ThreadPoolExecutor(thread_count) as pool:
        for batch in batched(filter(should_insert, rows), _BATCH_SIZE, strict=False):
            list(pool.map(insert_rows, batched(batch, _BATCH_SIZE // thread_count, strict=False)))
    for key in derived_keys:
        while item := table.get(key):
            with suppress(Conflict):
                table.delete(key, version=item.version)
