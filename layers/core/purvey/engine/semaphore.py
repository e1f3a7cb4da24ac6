"""Enforces `max_concurrent_orders` across hosts, with one table item of leased permits.

A permit ends with its holder's lease, so a crash frees it. Waiting orders are entries, and a release enqueues
the oldest. Those are only hints: a waiting order stays due, so the reconciler enqueues it in any case.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import msgspec

from purvey.engine import conditional_writes, log, serialization
from purvey.engine.ports import Entry, Item, Unavailable, Unconfirmed
from purvey.engine.repository import MAX_CONFLICT_RETRIES, OrderRepository
from purvey.orders import schedule
from purvey.orders.record import Lease, Record
from purvey.supplier.action import Action
from purvey.supplier.app import Supplier

KEY = "semaphore"
_WAITER_COLLECTION_PREFIX = "waiters#"  # followed by the action's name


class Permit(msgspec.Struct, frozen=True, array_like=True):
    action: str
    until: float


type Permits = dict[str, Permit]  # by lease id


@contextmanager
def hold_permit(
    repository: OrderRepository, action: Action[Any], record: Record, lease: Lease
) -> Iterator[bool]:
    """Yield whether the order's code may run now. Makes no call unless a limit applies."""
    app = repository.services.load_app()
    is_limited = app.max_concurrent_orders or action.max_concurrent_orders
    if not is_limited or action.uses_dry_run_handler(record.is_test):
        yield True
        return

    def add_permit(permits: Permits) -> Permits:
        has_capacity = _count_free_permits(app, permits).get(action.name, 0) > 0
        return permits | {lease.id: Permit(action.name, lease.until)} if has_capacity else permits

    try:
        is_acquired = lease.id in _update_permits(repository, add_permit)
        if not is_acquired and action.mode != "sync":
            _add_waiter(repository, record)
            # A release since the first attempt did not see this waiter.
            is_acquired = lease.id in _update_permits(repository, add_permit)
        yield is_acquired
    except Exception:  # not `finally`: a simulated process death must keep its permit
        _release_permit(repository, app, action, lease)
        raise
    if is_acquired:
        _release_permit(repository, app, action, lease)


def release_dead_permits(repository: OrderRepository, lease_prefixes: tuple[str, ...]) -> None:
    """Free the permits of processes that are known to be dead, without loading the supplier's code."""
    dead_permits: Permits = {}

    def remove_permits(permits: Permits) -> Permits:
        dead_permits.update((id, permit) for id, permit in permits.items() if id.startswith(lease_prefixes))
        return {id: permit for id, permit in permits.items() if id not in dead_permits}

    _update_permits(repository, remove_permits)
    _enqueue_waiters(
        repository, Counter(permit.action for permit in dead_permits.values()), len(dead_permits)
    )


def _release_permit(repository: OrderRepository, app: Supplier, action: Action[Any], lease: Lease) -> None:
    try:
        permits = _update_permits(
            repository, lambda permits: {id: permit for id, permit in permits.items() if id != lease.id}
        )
        free_counts = {
            name: count
            for name, count in _count_free_permits(app, permits).items()
            if app.actions[name].mode != "sync" and (app.max_concurrent_orders or name == action.name)
        }
        _enqueue_waiters(repository, free_counts, max(free_counts.values(), default=0))
    except (Unavailable, Unconfirmed):
        log.logger.warning("Releasing a max_concurrent_orders permit failed; it ends with its lease")


def _count_free_permits(app: Supplier, permits: Permits) -> dict[str, int]:
    """By name, for each action that has a limit."""
    used_counts = Counter(permit.action for permit in permits.values())
    free_counts = {}
    for name, action in app.actions.items():
        usage = (app.max_concurrent_orders, len(permits)), (action.max_concurrent_orders, used_counts[name])
        if remainders := [limit - used_count for limit, used_count in usage if limit]:
            free_counts[name] = max(0, min(remainders))
    return free_counts


def _update_permits(repository: OrderRepository, update: Callable[[Permits], Permits]) -> Permits:
    """`update` must be idempotent: after a lost response it may be applied to its own result."""
    services = repository.services

    def try_update() -> Permits:
        item, now = services.table.get(KEY), repository.now()
        stored = msgspec.json.decode(item.body, type=dict[str, Permit]) if item else {}
        active = {id: permit for id, permit in stored.items() if permit.until > now}
        if (updated := update(active)) != active:
            new_item = Item(KEY, services.generate_token(6), msgspec.json.encode(updated).decode())
            conditional_writes.put_item(services, new_item, expected_version=item.version if item else None)
        return updated

    return conditional_writes.retry_on_conflict(
        services, try_update, max_attempts=MAX_CONFLICT_RETRIES, subject="the semaphore", jitter=True
    )


def _add_waiter(repository: OrderRepository, record: Record) -> None:
    collection, sort_key = _WAITER_COLLECTION_PREFIX + record.action, serialization.make_sort_key(record)
    repository.services.table.put_entries(
        [Entry(collection, sort_key, record.id, math.ceil(record.deadline_at))]
    )


def _enqueue_waiters(repository: OrderRepository, free_counts: Mapping[str, int], max_count: int) -> None:
    """Enqueue the oldest `max_count` waiters, and of each action at most its `free_counts`."""
    table, remaining_counts = repository.services.table, dict(free_counts)
    while max_count:
        waiters = [
            (waiter.sort_key, name, waiter)
            for name, count in remaining_counts.items()
            if count
            for waiter in table.list_entries(_WAITER_COLLECTION_PREFIX + name, limit=count, ascending=True)
        ]
        has_skipped = False
        for _, name, waiter in sorted(waiters)[:max_count]:
            # Deleted first: the enqueued worker may have to add the same entry again.
            table.delete_entries(waiter.collection, [waiter.sort_key])
            if _enqueue_work(repository, waiter.body):
                remaining_counts[name] -= 1
                max_count -= 1
            else:
                has_skipped = True
        if not has_skipped:
            return


def _enqueue_work(repository: OrderRepository, order_id: str) -> bool:
    """Return False if the order no longer waits, for example after a cancel."""
    with suppress(serialization.NewerFormatError):
        record, now = repository.find_order(order_id), repository.now()
        if record and (due_at := schedule.get_runnable_jobs(record).get("work", math.inf)) <= now:
            repository.enqueue_messages(
                schedule.build_queue_messages(record, [schedule.Task("work", None, due_at)], now)
            )
            return True
    return False
