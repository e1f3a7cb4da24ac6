"""`order.customer`, `chat.customer` and the two `storage` objects."""

import json
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Protocol

from purvey.orders.record import State
from purvey.supplier.errors import UsageError

MAX_KEY_LENGTH = 200
MAX_VALUE_BYTES = 64 * 1024
MAX_LISTED_ORDERS = 100


@dataclass(frozen=True)
class OrderSummary:
    id: str
    action: str
    state: State
    created_at: datetime  # in China time
    amount_cents: int | None
    output: dict[str, Any] | None  # None until the order is completed


class ValueStore(Protocol):
    """Values are JSON text. None represents a missing value."""

    def read_value(self, key: str) -> str | None: ...
    def write_value(self, key: str, text: str | None) -> None: ...
    def add_amount(self, key: str, amount: float) -> str: ...


class TransientValueStore:
    """Keeps values for one run, for a request that identifies no user or no conversation."""

    def __init__(self) -> None:
        self._texts: dict[str, str | None] = {}
        self._lock = threading.Lock()

    def read_value(self, key: str) -> str | None:
        return self._texts.get(key)

    def write_value(self, key: str, text: str | None) -> None:
        with self._lock:
            self._texts[key] = text

    def add_amount(self, key: str, amount: float) -> str:
        with self._lock:
            text = self._texts[key] = compute_sum(self._texts.get(key), amount)
        return text


class Storage:
    """Small JSON values that belong to one customer or one conversation."""

    def __init__(self, store: ValueStore | None = None) -> None:
        self._store = store or TransientValueStore()

    def get(self, key: str, default: Any = None) -> Any:
        text = self._store.read_value(_validate_key(key))
        return default if text is None else json.loads(text)

    def set(self, key: str, value: object) -> None:
        from purvey.supplier.outputs import encode_value  # imports pydantic

        self._store.write_value(
            _validate_key(key), encode_value("storage value", value, MAX_VALUE_BYTES).text
        )

    def increment(self, key: str, amount: float = 1) -> Any:
        """Add `amount` atomically and return the sum. A missing value counts as 0."""
        if not _is_finite_number(amount):
            raise UsageError(f"storage.increment: amount must be a finite int or float, got {type(amount)}.")
        return json.loads(self._store.add_amount(_validate_key(key), amount))

    def delete(self, key: str) -> None:
        self._store.write_value(_validate_key(key), None)


class Customer:
    """The person behind an order or a chat. `user_id` is None if the market sent none."""

    def __init__(
        self,
        user_id: str | None = None,
        name: str | None = None,
        account: str | None = None,
        storage: Storage | None = None,
        load_orders: Callable[[int], list[OrderSummary]] = lambda limit: [],
    ) -> None:
        self.user_id = user_id
        self.name = name
        self.account = account
        self.storage = storage or Storage()
        self._load_orders = load_orders

    def list_orders(self, limit: int = 20) -> list[OrderSummary]:
        """Return this customer's accepted orders on this market, newest first."""
        if type(limit) is not int or not 1 <= limit <= MAX_LISTED_ORDERS:
            raise UsageError(f"list_orders: limit must be from 1 to {MAX_LISTED_ORDERS}, got {limit!r}.")
        return self._load_orders(limit)


def compute_sum(text: str | None, amount: float) -> str:
    current = 0 if text is None else json.loads(text)
    if not _is_finite_number(current) or not _is_finite_number(current + amount):
        raise UsageError(
            f"storage.increment needs a finite sum, and the key holds a {type(current).__name__}. "
            "Set it to a number first, or use another key."
        )
    return json.dumps(current + amount)


def _is_finite_number(value: object) -> bool:
    return type(value) is int or (isinstance(value, float) and math.isfinite(value))


def _validate_key(key: str) -> str:
    if not isinstance(key, str) or not 0 < len(key) <= MAX_KEY_LENGTH:
        raise UsageError(f"A storage key is text of 1 to {MAX_KEY_LENGTH} characters.")
    return key
