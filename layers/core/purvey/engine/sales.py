"""Sales records: one per ended real order or billed chat, with no expiry and no personal data.

A record is an entry in its month's collection, written in the same transaction as its order or chat.
"""

from collections.abc import Iterator
from datetime import date, datetime
from typing import Literal

import msgspec
from msgspec import Struct

from purvey.engine.ports import ENTRY_PAGE_SIZE, Entry, Table, iter_entries
from purvey.orders import limits, outbox
from purvey.orders.record import Market, Record, State, TokenCounts

MONTH_PATTERN = r"^20[0-9]{2}-(0[1-9]|1[0-2])$"
# A sale that is written later than this after `ended_at` may already be summarized (see sales_totals.py),
# so a change marker is written with it.
MAX_WRITE_DELAY_SECONDS = 10
COLLECTION_PREFIX = "sales#"  # followed by the month
CHANGES_COLLECTION = "sales-changes"


class Sale(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The stored form. Fields may be added with a default, and never renamed."""

    id: str
    kind: Literal["order", "chat"] = "order"
    market: Market
    action: str  # for a chat, the agent
    state: State
    ended_at: float
    amount_cents: int | None = None  # None: the price is unknown, or the market sets it
    fee_cents: int | None = 0  # an estimate; None: unknown
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    is_confirmed: bool = False

    @property
    def sort_key(self) -> str:
        return f"{format_time_key(self.ended_at)}~{self.id}"

    @property
    def is_unconfirmed_work(self) -> bool:
        return self.state == "completed" and not self.is_confirmed


def format_time_key(timestamp: float) -> str:
    return f"{timestamp:014.3f}"


def get_china_date(timestamp: float) -> date:
    return datetime.fromtimestamp(timestamp, limits.CHINA_TIMEZONE).date()


def get_china_month(timestamp: float) -> str:
    return get_china_date(timestamp).isoformat()[:7]


def is_awaiting_first_callback(record: Record) -> bool:
    """An ended order's entries wait for this attempt, so that they are usually written only once."""
    event = outbox.get_head_events(record).get(record.market)
    return bool(
        event and event.kind != "order.dispute" and not event.failed_attempts and not record.is_confirmed
    )


def derive_sale(record: Record) -> Sale | None:
    if record.ended_at is None or record.is_test or record.is_erased or is_awaiting_first_callback(record):
        return None
    token_counts = record.token_counts or TokenCounts()
    return Sale(
        id=record.id,
        market=record.market,
        action=record.action,
        state=record.state,
        ended_at=record.ended_at,
        amount_cents=record.amount_cents,
        fee_cents=record.fee_cents,
        prompt_tokens=token_counts.prompt,
        completion_tokens=token_counts.completion,
        total_tokens=token_counts.total,
        is_confirmed=record.is_confirmed,
    )


def build_entries(sale: Sale, now: float, write_id: str) -> list[Entry]:
    entries = [
        Entry(
            COLLECTION_PREFIX + get_china_month(sale.ended_at),
            sale.sort_key,
            msgspec.json.encode(sale).decode(),
        )
    ]
    if now - sale.ended_at > MAX_WRITE_DELAY_SECONDS:
        entries.append(Entry(CHANGES_COLLECTION, f"{sale.sort_key}~{write_id}", sale.sort_key))
    return entries


def iter_sales(
    table: Table,
    month: str,
    *,
    after: str | None = None,
    before: str | None = None,
    ascending: bool = True,
    page_size: int = ENTRY_PAGE_SIZE,
) -> Iterator[Sale]:
    """Yield the sales with `after < sort_key < before`."""
    entries = iter_entries(
        table, COLLECTION_PREFIX + month, after=after, before=before, ascending=ascending, page_size=page_size
    )
    return (msgspec.json.decode(entry.body, type=Sale) for entry in entries)
