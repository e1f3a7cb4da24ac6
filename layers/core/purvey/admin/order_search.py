"""Finds orders by text or by customer, newest first, through indexes and never by a scan."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import batched
from typing import NamedTuple

from purvey.engine import backfill, search_index
from purvey.engine.repository import OrderRepository
from purvey.engine.serialization import KEY_PREFIX, compute_customer_key, make_order_key, make_sort_key
from purvey.orders.record import Record

MAX_QUERY_LENGTH = 300
# Running orders, and ended ones that await their first callback, have no entries yet and are read directly.
_WORKING_PAGE_SIZE = 1000
_RECENTLY_DONE_COUNT = 20
_MAX_BATCH_KEYS = 100  # the limit of `Table.get_many`


class Matches(NamedTuple):
    records: list[Record]
    next: str | None  # the `before` argument of the next page


class _Candidates(NamedTuple):
    sort_keys: list[str]
    next_before: str | None  # the source has not been read below this sort key


def find_orders(
    repository: OrderRepository,
    *,
    text: str | None = None,
    customer_id: str | None = None,
    before: str | None = None,
    limit: int = 20,
    predicate: Callable[[Record], bool] = lambda record: True,
) -> Matches:
    """`customer_id` is a market's user id or an account. Cursors have the form of the order list's."""
    backfill.backfill_before_read(repository.services)
    before, query = before and before.replace("~", "#", 1), normalize_query(text or "")
    if not query and customer_id is None:
        return Matches([], None)

    def is_match(record: Record) -> bool:
        return (
            customer_id in (None, record.customer.user, record.customer.account)
            and predicate(record)
            and (
                not query or query in search_index.build_search_text(record, read_value(record, record.input))
            )
        )

    read_value = repository.read_value
    if customer_id is None:
        page = repository.services.table.search_entries(
            search_index.COLLECTION, query, before=before, limit=limit
        )
        sources = [_Candidates([entry.sort_key for entry in page.entries], page.next_before)]
    else:
        sources = _list_customer_candidates(repository, customer_id, before, limit)
    unindexed_records, working_cursor = _load_unindexed_orders(repository, before)
    next_before = max(
        filter(None, (working_cursor, *(source.next_before for source in sources))), default=None
    )
    order_ids = {sort_key.partition("#")[2] for source in sources for sort_key in source.sort_keys}
    records = {
        make_sort_key(record): record
        for record in (*unindexed_records, *iter_orders(repository, order_ids))
        if not record.is_erased
    }
    candidates = [
        records[sort_key]
        for sort_key in sorted(records, reverse=True)
        if sort_key >= (next_before or "") and (not before or sort_key < before)
    ]
    if query:
        repository.prefetch_inputs(candidates)
    matches = list(filter(is_match, candidates))
    if len(matches) > limit:
        next_before = make_sort_key(matches[limit - 1])
    return Matches(matches[:limit], next_before and next_before.replace("#", "~", 1))


def normalize_query(text: str) -> str:
    """A leading or trailing dash is dropped, because the stored text has none between digits."""
    query = re.sub(r"^(?:\+|00)86(?=1\d{10}$)", "", search_index.normalize_text(text))
    return query.strip("- ") or query


def iter_orders(repository: OrderRepository, order_ids: Iterable[str]) -> Iterator[Record]:
    """Yield the orders and tombstones that exist among `order_ids`."""
    for keys in batched(map(make_order_key, order_ids), _MAX_BATCH_KEYS, strict=False):
        yield from repository.decode_items(repository.services.table.get_many(keys).values()).values()


def iter_unindexed_orders(repository: OrderRepository) -> Iterator[Record]:
    """Yield every order that has no search entries yet, however many are queued."""
    before = None
    while True:
        records, before = _load_unindexed_orders(repository, before)
        yield from records
        if before is None:
            return


def _load_unindexed_orders(
    repository: OrderRepository, before: str | None
) -> tuple[list[Record], str | None]:
    """Return one page of the orders without search entries, and the `before` argument of the next."""
    table = repository.services.table
    working = table.list_by_status_group("working", before=before, limit=_WORKING_PAGE_SIZE)
    done = table.list_by_status_group("done", before=before, limit=_RECENTLY_DONE_COUNT)
    records = iter_orders(repository, {key.removeprefix(KEY_PREFIX) for key, _ in (*working, *done)})
    return (
        [record for record in records if search_index.get_entry_expiry(record) is None],
        working[-1][1].sort_key if len(working) == _WORKING_PAGE_SIZE else None,
    )


def _list_customer_candidates(
    repository: OrderRepository, customer_id: str, before: str | None, limit: int
) -> list[_Candidates]:
    table = repository.services.table
    items = table.list_customer_items(
        compute_customer_key(customer_id),
        kind="order",
        before=before and KEY_PREFIX + before,
        limit=limit + 1,
    )
    entries = table.list_entries(
        search_index.get_account_collection(customer_id), before=before, limit=limit + 1
    )
    return [
        _Candidates(sort_keys[:limit], sort_keys[limit - 1] if len(sort_keys) > limit else None)
        for sort_keys in (
            [item.cursor.removeprefix(KEY_PREFIX) for item in items],
            [entry.sort_key for entry in entries],
        )
    ]
