"""Erases a customer. Every step is idempotent, and references are deleted after the data they refer to."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, TypedDict

import msgspec

from purvey.admin.order_search import iter_orders, iter_unindexed_orders
from purvey.engine import (
    attachments,
    backfill,
    conditional_writes,
    conversations,
    search_index,
    serialization,
)
from purvey.engine.bot_backlog import delete_order_texts
from purvey.engine.log import logger
from purvey.engine.ports import Entry, Item, Table, Unavailable, iter_entries
from purvey.engine.repository import OrderRepository
from purvey.engine.services import Services
from purvey.markets.relay import binding
from purvey.markets.slashx import idempotency
from purvey.orders import schedule
from purvey.orders.commands import Refused
from purvey.orders.record import ERASED_MESSAGE, FORMAT, ActionSnapshot, Customer, Failure, Record, Value

_PAGE_SIZE = 500
_MAX_ATTEMPTS = 10
_MAX_NAMED_ORDERS = 20
_DEADLINE_MARGIN_SECONDS = 4


class OpenOrdersError(Refused):
    def __init__(self, records: list[Record]) -> None:
        self.order_ids = [record.id for record in records]
        names = ", ".join(self.order_ids[:_MAX_NAMED_ORDERS]) + " …" * (len(records) > _MAX_NAMED_ORDERS)
        message = (
            f"Nothing was erased, because these orders are open or unsettled: {names}. "
            "End each one, and resend or dismiss what is undelivered; then erase again."
        )
        super().__init__("open_orders", message, records[0].state)


class ErasureCounts(TypedDict):
    """`other_count` covers storage values, conversations and bindings."""

    order_count: int
    chat_count: int
    file_count: int
    other_count: int


class ErasurePlan(NamedTuple):
    customer_id: str
    user_ids: set[str]
    records: list[Record]  # includes the tombstones of an interrupted erasure
    item_keys: list[str]  # everything that is not an order

    @property
    def open_records(self) -> list[Record]:
        return [record for record in self.records if _is_unsettled(record)]

    @property
    def counts(self) -> ErasureCounts:
        chat_count = sum(key.startswith(idempotency.KEY_PREFIX) for key in self.item_keys)
        file_count = sum(key.startswith(attachments.KEY_PREFIX) for key in self.item_keys)
        return ErasureCounts(
            order_count=len(self.records),
            chat_count=chat_count,
            file_count=file_count,
            other_count=len(self.item_keys) - chat_count - file_count,
        )


def plan_erasure(services: Services, customer_id: str, deadline: float = math.inf) -> ErasurePlan:
    """An account's erasure includes its market users, except for their orders under another account."""
    if not backfill.backfill_orders(services, deadline - _DEADLINE_MARGIN_SECONDS, first_pass_only=True):
        raise Unavailable("The previous release's orders are still being indexed")
    table, repository = services.table, OrderRepository(services)
    entries = iter_entries(table, search_index.get_account_collection(customer_id))
    records = {
        record.id: record
        for record in (
            *iter_unindexed_orders(repository),
            *iter_orders(repository, (entry.body for entry in entries)),
        )
        if record.is_erased or customer_id in (record.customer.account, record.customer.user)
    }
    # A rejected order may name an account that its user does not hold.
    user_ids = {record.customer.user for record in records.values() if not record.rejected}
    user_ids |= {customer_id, *binding.list_bound_users(services, customer_id)}
    keys = {key for user_id in user_ids for key in _iter_customer_keys(table, user_id)}
    order_ids = {key.partition("#")[2] for key in keys if key.startswith(serialization.KEY_PREFIX)}
    retained_ids = set()
    for order_id in order_ids - records.keys():
        if record := repository.find_order(order_id):  # raises for a newer format, which must not be skipped
            if record.customer.account in (None, customer_id) or record.customer.user == customer_id:
                records[record.id] = record
            else:
                retained_ids.add(record.id)
    keys |= {entry.sort_key for entry in iter_entries(table, attachments.get_account_collection(customer_id))}
    item_keys = [
        key
        for key in sorted(keys)
        if not key.startswith(serialization.KEY_PREFIX) and not _is_file_of(table, key, retained_ids)
    ]
    # The account's own orders come last: after an interruption, a repeat finds its users through them.
    ordered_records = sorted(records.values(), key=lambda record: record.customer.account == customer_id)
    return ErasurePlan(customer_id, user_ids, ordered_records, item_keys)


def erase_customer(services: Services, plan: ErasurePlan, deadline: float = math.inf) -> ErasureCounts:
    """Raises `OpenOrdersError` before any change, or `Unavailable` if a repeat must finish the work."""
    if open_records := plan.open_records:
        raise OpenOrdersError(open_records)
    link_keys = [key for key in plan.item_keys if key.startswith(binding.LINK_KEY_PREFIX)]
    steps = [partial(_erase_item, services, key) for key in plan.item_keys if key not in link_keys]
    if plan.user_ids == {plan.customer_id}:  # a format 1 binding is found only through the user's orders
        steps.append(partial(_remove_bindings, services, plan, link_keys))
    steps += [partial(_erase_order, services, record.id) for record in plan.records]
    steps.append(partial(_remove_bindings, services, plan, link_keys))
    for step in steps:
        if services.clock.now() > deadline - _DEADLINE_MARGIN_SECONDS:
            raise Unavailable("The erasure reached the request's deadline before it finished")
        conditional_writes.retry_on_conflict(
            services, step, max_attempts=_MAX_ATTEMPTS, subject="an erased item"
        )
    collection = search_index.get_account_collection(plan.customer_id)
    _delete_collection(services.table, collection)
    services.table.purge_deleted_data()
    logger.info("Erased a customer: %s", plan.counts)
    return plan.counts


def _is_unsettled(record: Record) -> bool:
    """Unsent webhooks and notifications do not count: they are discarded with the order's data."""
    return (
        not record.has_ended
        or bool(record.jobs or record.open_incidents)
        or schedule.get_write_off_time(record) is not None
        or any(event.destination == record.market for event in record.outbox)
    )


def _iter_customer_keys(table: Table, user_id: str) -> Iterator[str]:
    customer_key, before = serialization.compute_customer_key(user_id), None
    while page := table.list_customer_items(customer_key, before=before, limit=_PAGE_SIZE):
        yield from (item.key for item in page)
        before = page[-1].cursor


def _is_file_of(table: Table, key: str, order_ids: set[str]) -> bool:
    item = table.get(key) if order_ids and key.startswith(attachments.KEY_PREFIX) else None
    return item is not None and attachments.decode_state(item).order_id in order_ids


def _erase_item(services: Services, key: str) -> None:
    if (item := services.table.get(key)) is None:
        return
    if key.startswith(idempotency.KEY_PREFIX):
        idempotency.erase_chat(services, item)
    elif key.startswith(attachments.KEY_PREFIX):
        attachments.delete_file(services, item)
    else:
        if key.startswith(conversations.KEY_PREFIX):
            conversations.delete_index_entries(services, item)
        _delete_collection(services.table, key)  # an item owns the collection that has its key
        services.table.delete(key, version=item.version)


def _delete_collection(table: Table, collection: str) -> None:
    while entries := table.list_entries(collection, limit=_PAGE_SIZE):
        table.delete_entries(collection, [entry.sort_key for entry in entries])


def _remove_bindings(services: Services, plan: ErasurePlan, link_keys: list[str]) -> None:
    binding.unbind_account(services, plan.customer_id)
    accounts = {record.customer.account for record in plan.records if record.customer.account}
    links = [item for key in link_keys if (item := services.table.get(key))]
    if plan.user_ids == {plan.customer_id}:  # an account's users keep their other accounts
        binding.unbind_user(services, plan.customer_id, accounts=accounts, links=links)
    for link in links:
        if not binding.list_linked_users(services, link) & plan.user_ids:
            services.table.delete(link.key, version=link.version)


def _erase_order(services: Services, order_id: str) -> None:
    table, repository = services.table, OrderRepository(services)
    if (item := table.get(serialization.make_order_key(order_id))) is None:
        return
    record = repository.decode_item(item)
    if _is_unsettled(record):
        raise OpenOrdersError([record])
    if any(event.lease and event.lease.until > services.clock.now() for event in record.outbox):
        # Its dispatcher could append the text to a bot's backlog after the deletion below.
        raise Unavailable(f"A notification or webhook of order {order_id} is being sent")
    delete_order_texts(services, record)
    version = item.version
    if record.has_objects:
        # The order cannot be read without its objects, so it is replaced first. It keeps its customer key
        # until they are deleted.
        version = _store_tombstone(services, record, version, customer_key=item.customer_key)
    services.bucket.delete_by_prefix(f"orders/{order_id}/")  # also those of writes that were never applied
    _store_tombstone(services, record, version, customer_key=None)
    search_index.delete_entries(table, record)


def _store_tombstone(services: Services, record: Record, version: str, *, customer_key: str | None) -> str:
    now = services.clock.now()
    tombstone = Record(
        format=FORMAT,
        id=record.id,
        market=record.market,
        task_id=services.generate_token(),  # polls and cancels then find no order
        action=record.action,
        action_snapshot=ActionSnapshot(
            "sync", "readonly", retention_seconds=record.action_snapshot.retention_seconds
        ),
        customer=Customer(""),
        input=Value.from_json(b"{}"),
        fingerprint="",
        created_at=record.created_at,
        state="failed",
        rejected=True,
        failure=Failure("permanent", ERASED_MESSAGE),
        ended_at=round(now, 3),
        is_erased=True,
        has_objects=customer_key is not None,
        revision=record.revision + 1,
        write_ids=[services.generate_token(6)],
    )
    item: Item = msgspec.structs.replace(serialization.to_item(tombstone), customer_key=customer_key)
    # Replaces the search text in the same transaction: after a crash, the tombstone has no reference to it.
    blank_entry = Entry(search_index.COLLECTION, serialization.make_sort_key(record), "", int(now))
    conditional_writes.put_item(services, item, expected_version=version, entries=[blank_entry])
    return item.version
