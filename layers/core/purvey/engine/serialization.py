"""Serialization between `Record` and table `Item`, and offloading of large values to the bucket."""

import hashlib
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import attrgetter

import msgspec
from msgspec.structs import force_setattr

from purvey.engine import migration, pages, status_index
from purvey.engine.ports import Item, OrderIndexEntry, Unavailable
from purvey.orders import limits, schedule
from purvey.orders.record import FORMAT, Record, Value

KEY_PREFIX = "order#"
_get_size = attrgetter("size")
_decode_record = msgspec.json.Decoder(Record).decode


type ObjectReader = Callable[[Sequence[str]], list[bytes]]


class NewerFormatError(Unavailable):
    """A later release stored the order. Rewriting it would drop the fields that this release lacks."""


class _Header(msgspec.Struct):
    format: int


def make_order_key(order_id: str) -> str:
    return KEY_PREFIX + order_id


def make_sort_key(record: Record) -> str:
    return f"{record.created_at:014.3f}#{record.id}"


@lru_cache(maxsize=16)
def compute_customer_key(user_id: str) -> str:
    """The value of `Item.customer_key` for the market's `user_id`."""
    return hashlib.sha256(f"customer\n{user_id}".encode(errors="replace")).hexdigest()[:24]


def build_index_entry(record: Record) -> OrderIndexEntry:
    index_key = status_index.format_index_key(record)
    return OrderIndexEntry(index_key, make_sort_key(record), record.action, record.state)


def to_item(record: Record, patch: bytes | None = None) -> Item:
    """`patch` is required if `record` has pages; see `prepare_write`."""
    assert (patch is not None) == bool(record.page_ids)
    due_at, expiry = schedule.get_next_due_time(record), schedule.get_expiry_time(record)
    return Item(
        key=make_order_key(record.id),
        version=record.write_ids[-1],
        body=msgspec.json.encode(pages.replace_collections(record, patch) if patch else record).decode(),
        due_at=None if due_at is None else math.ceil(due_at),
        expires_at=None if expiry is None or record.has_objects else math.ceil(expiry),
        index_entry=None if record.is_erased else build_index_entry(record),
        customer_key=None if record.is_erased else compute_customer_key(record.customer.user),
    )


def decode_body(item: Item) -> Record:
    """Return the record as the item holds it: not migrated, and with empty collections if it has pages."""
    try:
        record = _decode_record(item.body)
    except msgspec.ValidationError:
        _require_known_format(msgspec.json.decode(item.body, type=_Header).format)
        raise
    _require_known_format(record.format)
    return record


def _require_known_format(stored_format: int) -> None:
    if stored_format > FORMAT:
        raise NewerFormatError(
            f"The order has format {stored_format}; this release reads {FORMAT}. Deploy a newer release."
        )


def complete_record(stored: Record, read_objects: ObjectReader) -> Record:
    """Turn the result of `decode_body` into a whole record of the current format."""
    if stored.format == 1:
        migration.migrate_format_1(stored, lambda values: read_values(stored, values, read_objects))
    if stored.page_ids:
        return pages.restore_collections(stored, read_objects(list_page_keys(stored)))
    return stored


def from_item(item: Item, read_objects: ObjectReader) -> Record:
    return complete_record(decode_body(item), read_objects)


def read_values(record: Record, values: Sequence[Value], read_objects: ObjectReader) -> list[bytes]:
    keys = [get_object_key(record, value) for value in values if value.text is None]
    objects = iter(read_objects(keys) if keys else ())
    return [next(objects) if value.text is None else value.text.encode() for value in values]


def list_page_keys(record: Record) -> list[str]:
    return [get_object_prefix(record) + page_id for page_id in record.page_ids]


def get_object_prefix(record: Record) -> str:
    # The task id separates a deleted sync order's objects from those of a repeat with the same order id.
    return f"orders/{record.id}/{record.task_id[-8:]}/"


def get_object_key(record: Record, value: Value) -> str:
    return get_object_prefix(record) + value.compute_digest()


def prepare_write(record: Record, read_objects: ObjectReader) -> tuple[Record, Item, dict[str, bytes]]:
    """Return the record as it will be read back, its item, and the objects to store before the item."""
    objects: dict[str, bytes] = {}
    patch = None
    if _select_oversized_values(record):
        record = record.deep_copy()
        _offload_values(record, _select_oversized_values(record), objects)
    if not pages.fits_in_item(record):
        record = record.deep_copy()
        patch = _update_pages(record, read_objects(list_page_keys(record)), objects)
    return record, to_item(record, patch), objects


def _select_oversized_values(record: Record) -> list[Value]:
    """Return the largest values outside the collections, until the others fit in `limits.INLINE_BYTES`."""
    if sum(map(_get_size, values := record.list_item_values())) <= limits.INLINE_BYTES:
        return []
    values = sorted([value for value in values if value.text], key=_get_size)
    oversized = []
    while sum(map(_get_size, values)) > limits.INLINE_BYTES:
        oversized.append(values.pop())
    return oversized


def _update_pages(record: Record, stored_pages: list[bytes], objects: dict[str, bytes]) -> bytes | None:
    """Return the item's patch, or None if `record` needs no page. Adds any new page to `objects`."""
    patch = pages.compute_patch(record, stored_pages)
    if record.page_ids and len(patch) <= limits.MAX_PATCH_BYTES:
        return patch
    values = record.list_collection_values()
    _offload_values(record, [value for value in values if value.size > limits.MAX_PAGED_VALUE_BYTES], objects)
    if pages.fits_in_item(record):
        return None
    patch = pages.compute_patch(record, stored_pages)
    if record.page_ids and len(patch) <= limits.MAX_PATCH_BYTES:
        return patch
    kept_count, page = pages.build_page(record, stored_pages, patch)
    record.page_ids = (*record.page_ids[:kept_count], hashlib.sha256(page).hexdigest()[:20])
    record.has_objects = True
    objects[list_page_keys(record)[-1]] = page
    return b"{}"


def _offload_values(record: Record, values: list[Value], objects: dict[str, bytes]) -> None:
    """Changes `values` in place, so `record` must be a deep copy."""
    for value in values:
        if value.text is not None:
            data = value.text.encode()
            force_setattr(value, "sha", value.compute_digest())
            force_setattr(value, "text", None)
            objects[get_object_key(record, value)] = data
            record.has_objects = True
