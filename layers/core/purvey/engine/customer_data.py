"""Connects `Customer` and `Storage` to the table. Nothing is read until supplier code asks for it."""

import hashlib
import json
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any

import msgspec

from purvey.engine import conditional_writes
from purvey.engine.ports import Conflict, Entry, Item, Unavailable, Unconfirmed
from purvey.engine.repository import OrderRepository
from purvey.engine.serialization import compute_customer_key
from purvey.engine.services import Services
from purvey.orders import limits, record
from purvey.supplier.async_bridge import call_blocking
from purvey.supplier.customer import MAX_LISTED_ORDERS, Customer, OrderSummary, Storage, compute_sum

KEY_PREFIX = "storage#"
CUSTOMER_RETENTION_SECONDS = 365 * limits.DAY
CONVERSATION_RETENTION_SECONDS = 90 * limits.DAY
_RENEWAL_INTERVAL_SECONDS = 30 * limits.DAY  # a read extends the expiry at most this often
_MAX_WRITE_ATTEMPTS = 500  # each conflict means that another write succeeded
_MAX_ORDER_PAGES = 10
_MAX_LABEL_LENGTH = 80

type StepRecorder = Callable[[str, Callable[[], object]], Any]


class OperationRunner:
    """Gives each operation an id that a repeat of the same run or step gives it again."""

    def __init__(
        self,
        run_id: str,
        receipt_seconds: int,
        get_step_name: Callable[[], str | None] = lambda: None,
        record_step: StepRecorder | None = None,
    ) -> None:
        """With `record_step`, an operation outside a step becomes one, so a replay sees the same result."""
        self.receipt_seconds = receipt_seconds
        self._run_id = run_id
        self._get_step_name = get_step_name
        self._record_step = record_step
        self._call_counts = Counter[tuple[str | None, str]]()
        self._lock = threading.Lock()

    def run_operation(self, label: str, operation: Callable[[str], object]) -> Any:
        """Call `operation` with its id. It returns a JSON value."""
        step_name = self._get_step_name()
        if len(label) > _MAX_LABEL_LENGTH or not label.isprintable():
            operation_name, _, key = label.partition(" ")
            label = f"{operation_name} {_compute_hash(key)}"
        with self._lock:
            self._call_counts[step_name, label] += 1
            name = f"{label} #{self._call_counts[step_name, label]}"
        call = partial(call_blocking, operation, _compute_hash(self._run_id, step_name, name))
        return self._record_step(name, call) if self._record_step and step_name is None else call()


class _Receipt(msgspec.Struct, omit_defaults=True):
    """Proof that an operation was applied. It is written atomically with the value."""

    digest: str = ""  # of the text that `set` wrote
    amount: int | float = 0
    total: str = ""


class _StoredValue(msgspec.Struct, omit_defaults=True):
    text: str | None = None  # None: deleted. The item stays, because erasure finds the receipts through it.


# Maps (stored text, the operation's earlier receipt) to (new text, new receipt).
type _Update = Callable[[str | None, _Receipt | None], tuple[str | None, _Receipt]]


class _TableValueStore:
    """One item for each value. Its receipts are the entries of the collection named as the item."""

    def __init__(
        self,
        services: Services,
        runner: OperationRunner,
        owner_id: str,
        namespace: tuple[str, ...],
        retention_seconds: int,
    ) -> None:
        self._services = services
        self._runner = runner
        self._owner_id = owner_id
        self._namespace = namespace
        self._retention_seconds = retention_seconds

    def read_value(self, key: str) -> str | None:
        text: str | None = self._runner.run_operation(f"get {key}", lambda _: self._read_and_renew(key))
        return text

    def write_value(self, key: str, text: str | None) -> None:
        receipt = _Receipt(digest=_compute_hash(text))
        self._runner.run_operation(f"set {key}", partial(self._apply_update, key, lambda *_: (text, receipt)))

    def add_amount(self, key: str, amount: float) -> str:
        def add_difference(text: str | None, earlier: _Receipt | None) -> tuple[str | None, _Receipt]:
            if earlier and earlier.amount == amount:
                return text, earlier
            # A repeat with another amount, as when threads run in another order, replaces the earlier one.
            total = compute_sum(text, amount - (earlier.amount if earlier else 0))
            return total, _Receipt(amount=amount, total=total)

        return str(
            self._runner.run_operation(f"increment {key}", partial(self._apply_update, key, add_difference))
        )

    def _read_and_renew(self, key: str) -> str | None:
        item = self._services.table.get(self._make_item_key(key))
        text = self._decode_text(item)
        if item and text and (item.expires_at or 0) < self._services.clock.now() + self._retention_seconds:
            with suppress(Conflict, Unavailable, Unconfirmed):  # the next read renews it
                self._services.table.put(self._build_item(item.key, text), expected_version=item.version)
        return text

    def _apply_update(self, key: str, update: _Update, operation_id: str) -> str:
        """Return the receipt's total."""
        services, item_key = self._services, self._make_item_key(key)

        def try_update() -> str:
            # The item is read first: if a duplicate writes its receipt after this, the version conflicts.
            item = services.table.get(item_key)
            entries = services.table.list_entries(
                item_key, after=operation_id, before=operation_id + "$", limit=1
            )
            earlier = msgspec.json.decode(entries[0].body, type=_Receipt) if entries else None
            text, receipt = update(self._decode_text(item), earlier)
            if receipt != earlier:
                lifetime = min(self._runner.receipt_seconds, self._retention_seconds)
                body, expires_at = msgspec.json.encode(receipt).decode(), int(services.clock.now()) + lifetime
                conditional_writes.put_item(
                    services,
                    self._build_item(item_key, text),
                    expected_version=item.version if item else None,
                    entries=[Entry(item_key, operation_id + "#", body, expires_at)],
                )
            return receipt.total

        return conditional_writes.retry_on_conflict(
            services, try_update, max_attempts=_MAX_WRITE_ATTEMPTS, subject="a storage value", jitter=True
        )

    def _make_item_key(self, key: str) -> str:
        return KEY_PREFIX + _compute_hash(self._owner_id, *self._namespace, key)

    def _decode_text(self, item: Item | None) -> str | None:
        if item is None or (item.expires_at or 0) <= self._services.clock.now():
            return None
        return msgspec.json.decode(item.body, type=_StoredValue).text

    def _build_item(self, item_key: str, text: str | None) -> Item:
        return Item(
            item_key,
            self._services.generate_token(6),
            msgspec.json.encode(_StoredValue(text)).decode(),
            expires_at=int(self._services.clock.now()) + self._retention_seconds + _RENEWAL_INTERVAL_SECONDS,
            customer_key=compute_customer_key(self._owner_id),
        )


def create_customer(
    services: Services, market: record.Market, stored: record.Customer, runner: OperationRunner
) -> Customer:
    if not stored.user or stored.user.startswith(record.ANONYMOUS_OWNER_PREFIX):
        return Customer(account=stored.account)

    def load_orders(limit: int) -> list[OrderSummary]:
        summaries = runner.run_operation(
            "list_orders", lambda _: msgspec.to_builtins(_list_orders(services, market, stored.user, limit))
        )
        return msgspec.convert(summaries, list[OrderSummary])

    # The markets assign their ids independently, so equal ids do not mean the same person.
    store = _TableValueStore(services, runner, stored.user, (market,), CUSTOMER_RETENTION_SECONDS)
    return Customer(stored.user, stored.name, stored.account, Storage(store), load_orders)


def create_conversation_storage(
    services: Services, owner_id: str, conversation_id: str, runner: OperationRunner
) -> Storage:
    if not conversation_id:
        return Storage()
    namespace = ("conversation", conversation_id)
    return Storage(_TableValueStore(services, runner, owner_id, namespace, CONVERSATION_RETENTION_SECONDS))


def _list_orders(services: Services, market: record.Market, user_id: str, limit: int) -> list[OrderSummary]:
    repository, cursor, page_size = OrderRepository(services), None, limit
    orders: list[record.Record] = []
    for _ in range(_MAX_ORDER_PAGES):
        page = services.table.list_customer_items(
            compute_customer_key(user_id), kind="order", before=cursor, limit=page_size
        )
        items = services.table.get_many([row.key for row in page]) if page else {}
        records = repository.decode_items(
            item for item in items.values() if not item.expires_at or item.expires_at > services.clock.now()
        )
        orders += [
            order
            for row in page
            if (order := records.get(row.key))
            and (order.market, order.customer.user) == (market, user_id)
            and not (order.rejected or order.is_erased)
        ]
        if len(orders) >= limit or len(page) < page_size:
            break
        cursor, page_size = page[-1].cursor, MAX_LISTED_ORDERS
    return [
        OrderSummary(
            order.id,
            order.action,
            order.state,
            datetime.fromtimestamp(order.created_at, limits.CHINA_TIMEZONE),
            order.amount_cents,
            json.loads(repository.read_value(order, order.result))["data"] if order.result else None,
        )
        for order in orders[:limit]
    ]


def _compute_hash(*parts: str | None) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
