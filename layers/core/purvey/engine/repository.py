"""Persists the rules' decisions: bucket objects first, then one conditional write, then queue messages."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial

import msgspec

from purvey.engine import conditional_writes, sales, search_index, serialization
from purvey.engine.conditional_writes import confirm_write, retry_on_conflict
from purvey.engine.log import logger
from purvey.engine.ports import Conflict, Entry, Item, Unavailable, Unconfirmed, WriteAheadEntry
from purvey.engine.services import Invocation, Services
from purvey.orders import limits, rules, schedule
from purvey.orders.commands import Batch, Command, MarkHasObjects, Reconcile, Refused
from purvey.orders.messages import QueueMessage
from purvey.orders.record import Lease, Record, Value

# Maximum attempts under version conflicts. Each conflict means that another write succeeded.
MAX_CONFLICT_RETRIES = 40
_MAX_WRITE_IDS = 16
_MAX_CLOCK_SKEW_SECONDS = 1.5
_FINAL_ATTEMPT_SECONDS = 2
_MAX_RETAINED_DUE_AGE_SECONDS = 10  # less than the reconciler's grace period


class NotFound(Exception):
    """The order does not exist, or was deleted."""


class OrderRepository:
    def __init__(self, services: Services) -> None:
        self.services = services
        self._objects: dict[str, bytes] = {}  # read or written through this repository
        self._uploaded_keys: set[str] = set()
        self._stored_due_at: int | None = None  # of the item with `_stored_version`, the last one seen
        self._stored_version = ""

    def now(self) -> float:
        return round(self.services.clock.now() * 1000) / 1000  # several times faster than `round(now, 3)`

    def wait_until_due(self, due_at: float) -> bool:
        """Return whether `due_at` is reached, sleeping up to `_MAX_CLOCK_SKEW_SECONDS` if it is not."""
        remaining_seconds = due_at - self.now()
        if 0 < remaining_seconds <= _MAX_CLOCK_SKEW_SECONDS:
            self.services.clock.sleep(remaining_seconds + 0.001)
        return remaining_seconds <= _MAX_CLOCK_SKEW_SECONDS

    def create_lease(self, invocation: Invocation) -> Lease:
        """Create a lease that ends after `invocation.deadline`, when its holder has terminated."""
        return Lease(
            invocation.lease_prefix + self.services.generate_token(6),
            round(invocation.deadline + limits.LEASE_MARGIN_SECONDS, 3),
        )

    def find_order(self, order_id: str) -> Record | None:
        """Unlike `get`, this also returns the tombstone of an erased order."""
        if len(order_id) > limits.MAX_ORDER_ID_LENGTH:
            return None
        item = self.services.table.get(serialization.make_order_key(order_id))
        return self.decode_item(item) if item else None

    def decode_item(self, item: Item) -> Record:
        """Return the whole record, reading its pages if it has any. May raise `NewerFormatError`."""
        self.set_stored_due_at(item.version, item.due_at)
        return serialization.from_item(item, self._read_objects)

    def decode_items(self, items: Iterable[Item]) -> dict[str, Record]:
        """Return the records by item key, reading all pages concurrently. Omits those of a newer format."""
        bodies = {}
        for item in items:
            with suppress(serialization.NewerFormatError):
                bodies[item.key] = serialization.decode_body(item)
        self._read_objects([key for body in bodies.values() for key in serialization.list_page_keys(body)])
        return {key: serialization.complete_record(body, self._read_objects) for key, body in bodies.items()}

    def get(self, order_id: str) -> Record:
        if (record := self.find_order(order_id)) is None or record.is_erased:
            raise NotFound(order_id)
        return record

    def place_order(self, draft: Record, *, lease: Lease | None = None) -> Record:
        """Store a new order, or return the existing order with `draft.id` (which has another `task_id`)."""
        decision = rules.place_order(draft, self.now(), lease=lease)
        assert decision.record is not None
        try:
            return self._store_record(None, decision.record, decision.messages, grows_record=False)
        except Conflict as conflict:
            if conflict.current is None:
                raise Unavailable(
                    f"Inserting order {draft.id} conflicted with an item since deleted"
                ) from None
            return self.decode_item(conflict.current)

    def apply_command(
        self, order_id: str, command: Command, *, cached_record: Record | None = None, is_fresh: bool = False
    ) -> Record:
        """Apply `command` and return the updated record. Raises `NotFound` if the command deletes the order.

        `cached_record` avoids the first read. Unless `is_fresh`, a refusal is re-checked against the table.
        """
        if (stored := cached_record or self.find_order(order_id)) is None:
            raise NotFound(order_id)
        record = stored
        is_fresh = is_fresh or cached_record is None

        def try_apply() -> Record:
            nonlocal record, is_fresh
            while True:
                try:
                    return self._apply_once(record, command)
                except Refused:
                    if is_fresh:
                        raise
                    record, is_fresh = self.get(order_id), True
                except Conflict as conflict:
                    if conflict.current is None:
                        raise NotFound(order_id) from None
                    record, is_fresh = self.decode_item(conflict.current), True
                    raise

        return retry_on_conflict(
            self.services,
            try_apply,
            max_attempts=MAX_CONFLICT_RETRIES,
            subject=f"order {order_id}",
            jitter=True,
        )

    def apply_with_retry(self, cached_record: Record, command: Command, invocation: Invocation) -> Record:
        """Retry `apply_command` with backoff until `invocation.deadline`, to keep the caller's lease."""
        backoff_seconds = 0.25
        while True:
            try:
                return self.apply_command(cached_record.id, command, cached_record=cached_record)
            except (Unavailable, Unconfirmed):
                if self.now() + backoff_seconds + _FINAL_ATTEMPT_SECONDS > invocation.deadline:
                    raise
            self.services.clock.sleep(backoff_seconds)
            backoff_seconds = min(backoff_seconds * 2, 15)

    def reconcile_upload(self, key: str) -> None:
        """Attach the objects of the upload marker `key` to their order, or delete them if orphaned."""
        table = self.services.table
        if (marker := table.get(key)) is None or (marker.due_at or 0) > self.now():
            return
        record, prefix = self.find_order(marker.body), conditional_writes.get_upload_prefix(key)
        if record and serialization.get_object_prefix(record) == prefix:
            self.apply_command(record.id, MarkHasObjects(), cached_record=record, is_fresh=True)
        else:
            self.services.bucket.delete_by_prefix(prefix)
        with suppress(Conflict):
            table.delete(key, version=marker.version)

    def build_changed_entries(self, before: Record | None, after: Record, write_id: str) -> list[Entry]:
        """Return the sales and search entries of `after` that differ from those of `before`."""
        entries = []
        if (sale := sales.derive_sale(after)) and not (before and sales.derive_sale(before) == sale):
            entries += sales.build_entries(sale, self.now(), write_id)
        expiry = search_index.get_entry_expiry(after)
        if expiry and not (before and search_index.get_entry_expiry(before) == expiry):
            entries += search_index.build_entries(after, expiry, partial(self.read_value, after))
        if before and before.has_ended and not before.result_status and after.result_status == "acknowledged":
            # The ending is stored and the market has the result, whatever becomes of this write. The
            # callback stays in the outbox until the write succeeds, which also blocks erasure.
            return [WriteAheadEntry(*msgspec.structs.astuple(entry)) for entry in entries]
        return entries

    def read_value(self, record: Record, value: Value) -> bytes:
        return self.read_values(record, [value])[0]

    def read_values(self, record: Record, values: Sequence[Value]) -> list[bytes]:
        # Only an open order is replayed, so the values of an ended one would evict more useful objects.
        return serialization.read_values(
            record, values, lambda keys: self._read_objects(keys, should_cache=not record.has_ended)
        )

    def prefetch_inputs(self, records: Iterable[Record]) -> None:
        """Read the offloaded inputs of `records` concurrently, for later calls of `read_value`."""
        offloaded = (record for record in records if record.input.text is None)
        self._read_objects([serialization.get_object_key(record, record.input) for record in offloaded])

    def _read_objects(self, keys: Sequence[str], *, should_cache: bool = True) -> list[bytes]:
        cache = self.services.object_cache
        for key in keys:
            if key not in self._objects and (data := cache.get(key)) is not None:
                self._objects[key] = data
        if missing := sorted(set(keys) - self._objects.keys()):
            self._objects.update(zip(missing, self.services.bucket.get_many(missing), strict=True))
            for key in missing if should_cache else ():
                cache.put(key, self._objects[key])
        return [self._objects[key] for key in keys]

    def _upload_objects(self, record: Record, objects: dict[str, bytes]) -> None:
        for key, data in objects.items():
            if key not in self._uploaded_keys:
                self.services.bucket.put(key, data)
                self._uploaded_keys.add(key)
                self._objects[key] = data
                if "work" in record.jobs and record.execution_count:  # this process may replay the order
                    self.services.object_cache.put(key, data)

    def _apply_once(self, record: Record, command: Command) -> Record:
        decision = rules.apply_command(record, command, self.now())
        if decision.record is record and not (isinstance(command, Reconcile) and self._is_due_early(record)):
            return record
        if decision.record is None:
            self._delete_record(record)
            raise NotFound(record.id)
        last_command = command.commands[-1] if isinstance(command, Batch) else command
        return self._store_record(
            record, decision.record, decision.messages, grows_record=last_command.grows_record
        )

    def get_stored_due_at(self, record: Record) -> int | None:
        return self._stored_due_at if record.write_ids[-1] == self._stored_version else None

    def set_stored_due_at(self, version: str, due_at: int | None) -> None:
        self._stored_version, self._stored_due_at = version, due_at

    def _is_due_early(self, record: Record) -> bool:
        stored_due_at = self.get_stored_due_at(record)
        return stored_due_at is not None and stored_due_at <= self.now() < (
            schedule.get_next_due_time(record) or 0
        )

    def _retain_due_at(self, before: Record, after: Record, item: Item) -> Item:
        """Keep a recent `due_at` while a lease holder is about to write again, to save two index writes.

        An early `due_at` is safe: if the holder is slow, the reconciler reads the order and corrects it.
        """
        stored_due_at = self.get_stored_due_at(before)
        if stored_due_at is None or item.due_at is None or item.due_at <= stored_due_at:
            return item
        is_leased = schedule.is_running(after) or any(event.lease for event in after.outbox)
        if is_leased and self.now() < stored_due_at + _MAX_RETAINED_DUE_AGE_SECONDS:
            return msgspec.structs.replace(item, due_at=stored_due_at)
        return item

    def _store_record(
        self, before: Record | None, after: Record, messages: list[QueueMessage], *, grows_record: bool
    ) -> Record:
        write_id = self.services.generate_token(6)
        after = msgspec.structs.replace(
            after, revision=after.revision + 1, write_ids=[*after.write_ids[1 - _MAX_WRITE_IDS :], write_id]
        )
        after, item, objects = serialization.prepare_write(after, self._read_objects)
        item = self._retain_due_at(before, after, item) if before else item
        if grows_record and len(item.body.encode()) > limits.MAX_GROWABLE_ITEM_BYTES:
            raise Refused("full", "The order has grown too large to take more. End it.", after.state)
        if objects and not (before and before.has_objects):
            conditional_writes.write_upload_marker(self.services, after)
        self._upload_objects(after, objects)
        entries = self.build_changed_entries(before, after, write_id)

        def was_applied(current: Item | None) -> bool:
            stored = serialization.decode_body(current) if current else None
            if (
                stored
                and write_id not in stored.write_ids
                and stored.revision - after.revision >= _MAX_WRITE_IDS
            ):
                # `write_id` may have been evicted from `write_ids`; only an insert can still be identified.
                if before:
                    raise Unconfirmed(f"Write {write_id} is indeterminate: its id may have been evicted")
                return stored.task_id == after.task_id
            return stored is not None and write_id in stored.write_ids

        expected_version = before.write_ids[-1] if before else None

        def write_item() -> None:
            if put_and_enqueue := self.services.put_and_enqueue:
                put_and_enqueue(item, expected_version, entries, messages)
                messages.clear()
            else:
                self.services.table.put(item, expected_version=expected_version, entries=entries)

        confirm_write(self.services, write_item, was_applied)
        self.set_stored_due_at(item.version, item.due_at)
        self.enqueue_messages(messages)
        if before and len(after.incidents) > len(before.incidents):
            logger.warning("The order needs an operator: %s", after.incidents[-1].kind)
            self.services.metrics.publish_metrics({"UndeliveredOrders": 1})  # the reconciler keeps it raised
        if after.has_ended and not (before and before.has_ended):
            log_method = logger.debug if after.state == "completed" else logger.info
            log_method("Order %s", after.state, extra={"action": after.action})
            self._publish_ending_metrics(after)
        return after

    def _publish_ending_metrics(self, record: Record) -> None:
        if record.market != "relay" or record.is_test:
            return
        # Relay does not count "not_available" or a customer's cancel as a supplier failure.
        failed = record.failure is not None and record.failure.code != "not_available"
        expired = (
            record.state != "completed" and record.cancel is not None and record.cancel.reason == "expired"
        )
        self.services.metrics.publish_metrics(
            {"RelayOrdersEnded": 1, "RelayOrdersFailed": int(failed), "RelayOrdersExpired": int(expired)}
        )

    def enqueue_messages(self, messages: list[QueueMessage]) -> None:
        try:
            if messages:
                self.services.queues.send_messages(messages)
        except Unavailable:
            logger.warning("Sending queue messages failed; the reconciler will enqueue them again")

    def _delete_record(self, record: Record) -> None:
        table, bucket = self.services.table, self.services.bucket
        # An item cannot be read without its pages, so it is deleted first; the marker covers a crash.
        is_item_first = bool(record.page_ids) or not record.has_ended
        if record.page_ids:
            conditional_writes.write_upload_marker(self.services, record)
        # Otherwise delete the objects before the item, which is the only reference to them.
        if record.has_objects and not is_item_first:
            bucket.delete_by_prefix(f"orders/{record.id}/")
        confirm_write(
            self.services,
            lambda: table.delete(serialization.make_order_key(record.id), version=record.write_ids[-1]),
            lambda current: current is None,
        )
        if not record.has_ended and search_index.get_entry_expiry(record):  # these entries have no expiry
            with suppress(Unavailable, Unconfirmed):
                search_index.delete_entries(table, record)
        # An open order's objects are deleted after the item, because a conflict would have kept the order.
        if record.has_objects and is_item_first:
            with suppress(Unavailable):
                bucket.delete_by_prefix(serialization.get_object_prefix(record))
