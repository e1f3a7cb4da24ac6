"""Serves the item reads and writes of all children in batches, so that their writes share one fsync."""

import time
from collections.abc import Callable, Sequence
from itertools import batched
from typing import Any

from msgspec import msgpack

from purvey.engine.ports import Conflict, Entry, Item, Unavailable

_MAX_KEYS_PER_READ = 100
_FAILURE_MEMORY_SECONDS = 60

type Reply = Callable[[object], None]


class GroupCommitter:
    def __init__(self, table: Any) -> None:
        self._table = table
        self._reads: list[tuple[Reply, str]] = []
        self._writes: list[tuple[Reply, tuple[Item, str | None, Sequence[Entry]]]] = []
        self._kept_items: dict[str, Item] = {}
        self._write_failed_at: float | None = None

    @property
    def is_writable(self) -> bool:
        """False if the last commit failed, and did so recently. Reads still succeed on a full disk."""
        failed_at = self._write_failed_at
        return failed_at is None or time.monotonic() - failed_at > _FAILURE_MEMORY_SECONDS

    def add_read(self, reply: Reply, key: str) -> None:
        """`reply` receives the item or None as MessagePack, or an exception."""
        if item := self._kept_items.get(key):
            reply(msgpack.encode(item))
        else:
            self._reads.append((reply, key))

    def keep_item(self, item: Item) -> None:
        """Until the next `flush_reads`, answer reads with `item`, which has just been committed."""
        self._kept_items[item.key] = item

    def add_write(
        self, reply: Reply, item: Item, expected_version: str | None, entries: Sequence[Entry]
    ) -> None:
        self._writes.append((reply, (item, expected_version, entries)))

    def flush_reads(self) -> None:
        self._kept_items.clear()
        if not self._reads:
            return
        reads, self._reads = self._reads, []
        for batch in batched(reads, _MAX_KEYS_PER_READ, strict=False):
            try:
                items = self._table.get_many(list({key for _, key in batch}))
            except Unavailable as error:
                items = {key: error for _, key in batch}
            for reply, key in batch:
                item = items.get(key)
                reply(item if isinstance(item, Exception) else msgpack.encode(item))

    def flush_writes(self) -> bool:
        """Blocks until the writes are durable, and returns whether there were any."""
        writes, self._writes = self._writes, []
        if not writes:
            return False
        results = self._table.put_many([write for _, write in writes])
        for (reply, _), result in zip(writes, results, strict=True):
            reply(result)
            if not isinstance(result, Conflict):
                self._write_failed_at = time.monotonic() if result else None
        return True
