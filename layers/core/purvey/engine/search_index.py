"""The entries through which an order is found by text or by account. They expire with the order."""

import math
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import msgspec

from purvey.engine import sales, serialization
from purvey.engine.ports import Entry, Table
from purvey.orders.record import Record, Value, truncate_text

COLLECTION = "search"
MAX_INPUT_CHARACTERS = 1000
_MAX_IDENTITY_CHARACTERS = 256
_MAX_EXTRACTED_NUMBERS = 10
_MAX_NORMALIZED_CHARACTERS = 8 * MAX_INPUT_CHARACTERS  # of one value; leaves room for collapsed whitespace
_DIGIT_SEPARATORS = r"[ -](?<=\d.)(?=\d)"  # looks behind last, so that `re` skips other text quickly
_DIGIT_RUN = r"\d[\d\s\uff0d\ufe63-]{6,}"  # with the characters that are normalized to a separator
_PHONE_NUMBER = r"(?<!\d)\d{7,13}(?!\d)"


def normalize_text(text: str) -> str:
    """Applied to both the stored text and a query: case, width and separators between digits are ignored."""
    import unicodedata  # not at import, like compiling the patterns: the usual acceptance needs neither

    # Equal to NFKC, whose slow composition pass NFC skips for text that needs none, such as Chinese.
    text_nfkc = unicodedata.normalize("NFC", unicodedata.normalize("NFKD", text))
    words = text_nfkc.casefold().replace("\0", " ").split()
    return re.sub(_DIGIT_SEPARATORS, "", truncate_text(" ".join(words), len(text) * 4))


def build_search_text(record: Record, input_json: bytes) -> str:
    """Short input values come first, so that a long text cannot displace a name or a phone number."""
    customer = record.customer
    identities = filter(None, (record.id, customer.name, customer.account, customer.user))
    values = sorted(dict.fromkeys(_list_scalars(msgspec.json.decode(input_json))), key=len)
    input_text = ""
    for value in values:
        input_text += normalize_text(value.lstrip()[:_MAX_NORMALIZED_CHARACTERS]) + "\n"
        if len(input_text) > MAX_INPUT_CHARACTERS:
            break
    is_complete = len(input_text) <= MAX_INPUT_CHARACTERS and len(input_json) <= _MAX_NORMALIZED_CHARACTERS
    input_text = input_text.removesuffix("\n")[:MAX_INPUT_CHARACTERS]
    numbers = () if is_complete else _iter_phone_numbers(values)
    omitted_numbers = (number for number in numbers if number not in input_text)
    lines = [normalize_text(identity)[:_MAX_IDENTITY_CHARACTERS] for identity in identities]
    return "\n".join([*lines, input_text, *islice(omitted_numbers, _MAX_EXTRACTED_NUMBERS)])


def _iter_phone_numbers(values: list[str]) -> Iterator[str]:
    """Normalizes only the runs of digits, because normalizing a long input takes longer than parsing it."""
    for digit_run in re.finditer(_DIGIT_RUN, "|".join(values)):
        yield from re.findall(_PHONE_NUMBER, normalize_text(digit_run[0]))


def _list_scalars(document: object) -> list[str]:
    pending: list[Any] = [document]
    scalars = []
    while pending:
        cls = type(value := pending.pop())
        if cls is str or cls is int:
            scalars.append(str(value))
        elif cls is dict or cls is list:
            pending += reversed(value.values() if cls is dict else value)
    return scalars


def get_entry_expiry(record: Record) -> float | None:
    """Return when the order's entries expire (`math.inf`: never), or None if it needs none yet.

    An order that only waits for a worker or for its first callback gets none, so that the usual order writes
    its entries once. Searches read such orders from their status group.
    """
    if record.is_erased:
        return None
    if record.ended_at is None:
        has_waited = record.delegated or record.resumed or record.proposals or record.sleeps
        return math.inf if has_waited or record.status_group != "working" else None
    if sales.is_awaiting_first_callback(record):
        return None
    if record.status_group != "done":
        return math.inf
    return max(record.ended_at, record.reported_at or 0) + record.action_snapshot.retention_seconds


def get_account_collection(account: str) -> str:
    return "account#" + serialization.compute_customer_key(account)


def build_entries(record: Record, expiry: float, read_value: Callable[[Value], bytes]) -> list[Entry]:
    sort_key, expires_at = (
        serialization.make_sort_key(record),
        None if expiry == math.inf else math.ceil(expiry),
    )
    entries = [
        Entry(
            COLLECTION, sort_key, record.id, expires_at, build_search_text(record, read_value(record.input))
        )
    ]
    if record.customer.account:
        entries.append(
            Entry(get_account_collection(record.customer.account), sort_key, record.id, expires_at)
        )
    return entries


def delete_entries(table: Table, record: Record) -> None:
    sort_keys = [serialization.make_sort_key(record)]
    table.delete_entries(COLLECTION, sort_keys)
    if record.customer.account:
        table.delete_entries(get_account_collection(record.customer.account), sort_keys)
