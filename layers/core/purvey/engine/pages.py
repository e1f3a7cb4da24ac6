"""Splits a record's growing collections into immutable pages and a small patch that stays in the item.

Each collection is a set of numbered rows. A patch sets or deletes (None) rows, and a page is a patch that was
moved to the bucket. The collections are the result of applying the pages in order, then the item's patch.
"""

from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any

import msgspec

from purvey.orders import limits
from purvey.orders.record import Patch, Record

PAGED_FIELDS = (
    "proposals",
    "steps",
    "step_errors",
    "proposing_steps",
    "sleeps",
    "outbox",
    "timeline",
    "incidents",
    "input_requests",
)

_FIELDS = [field for field in msgspec.structs.fields(Record) if field.name in PAGED_FIELDS]
_get_collections = attrgetter(*(field.name for field in _FIELDS))
_patch_decoder = msgspec.json.Decoder(Patch)


def fits_in_item(record: Record) -> bool:
    return not record.page_ids and len(_encode_collections(record)) <= limits.MAX_UNPAGED_BYTES


def compute_patch(record: Record, pages: Sequence[bytes]) -> bytes:
    """Return the encoded patch that turns `pages` into the collections of `record`."""
    stored_rows, patch = _merge_pages(*pages), {}
    for field, collection in zip(_FIELDS, msgspec.json.decode(_encode_collections(record)), strict=True):
        rows, stored = _number_rows(field.name, collection), stored_rows.get(field.encode_name, {})
        changes = {number: row for number, row in rows.items() if stored.get(number) != row}
        changes |= {number: None for number, row in stored.items() if row is not None and number not in rows}
        if changes:
            patch[field.encode_name] = changes
    return msgspec.json.encode(patch)


def build_page(record: Record, pages: Sequence[bytes], patch: bytes) -> tuple[int, bytes]:
    """Return how many of `pages` to keep, and the page that replaces the others and `patch`.

    Each kept page is at least twice as large as the next, so the page count is logarithmic in the size.
    """
    kept_count = len(pages)
    while kept_count and len(pages[kept_count - 1]) < 2 * len(patch):
        kept_count -= 1
        patch = compute_patch(record, pages[:kept_count])
    return kept_count, patch


def replace_collections(record: Record, patch: bytes) -> Record:
    """Return the form of `record` that the item stores: `patch` instead of the collections."""
    empty = {field.name: type(getattr(record, field.name))() for field in _FIELDS}
    return msgspec.structs.replace(record, patch=_patch_decoder.decode(patch), **empty)


def restore_collections(stored: Record, pages: Sequence[bytes]) -> Record:
    """The inverse of `replace_collections`."""
    stored_rows, collections = _merge_pages(*pages), {}
    for field in _FIELDS:
        numbered_rows = stored_rows.get(field.encode_name, {}) | stored.patch.get(field.encode_name, {})
        rows = [row for _, row in sorted(numbered_rows.items()) if row is not None]
        is_mapping = isinstance(getattr(stored, field.name), dict)
        collections[field.name] = msgspec.convert(dict(rows) if is_mapping else rows, field.type)
    return msgspec.structs.replace(stored, patch={}, **collections)


def _encode_collections(record: Record) -> bytes:
    return msgspec.json.encode(_get_collections(record))


def _number_rows(name: str, collection: Any) -> dict[int, Any]:
    if name == "outbox":  # Events leave from the front, so their indexes are not stable.
        return {int(event["id"].rpartition("_")[2]): event for event in collection}
    return dict(enumerate(map(list, collection.items()) if isinstance(collection, dict) else collection))


@lru_cache(maxsize=8)
def _merge_pages(*pages: bytes) -> Patch:
    """The result is shared between callers, so it must not be modified."""
    merged: Patch = {}
    for page in pages:
        for name, rows in _patch_decoder.decode(page).items():
            merged.setdefault(name, {}).update(rows)
    return merged
