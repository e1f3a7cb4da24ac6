"""Paginated order lists, newest first, and the one-line input summary used in lists and notifications.

Lists read the status group index, so their cost depends on the page size and not on the table size.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NotRequired, TypedDict, get_args
from urllib.parse import unquote

import msgspec

from purvey.admin import order_search, views
from purvey.admin.field_schemas import FieldSchema, get_field_schema
from purvey.admin.masking import MASK, mask_personal_data, mask_phone_numbers
from purvey.admin.translations import Translator, format_china_time
from purvey.engine.log import logger
from purvey.engine.repository import OrderRepository
from purvey.engine.serialization import KEY_PREFIX, NewerFormatError
from purvey.engine.services import Services
from purvey.engine.status_index import list_index_entries
from purvey.orders.record import TERMINAL_STATES, Market, Record, State, StatusGroup, truncate_text
from purvey.supplier.action import Action
from purvey.supplier.money import format_yuan

_MAX_SUMMARY_FIELDS = 5
_MAX_SUMMARIZED_VALUES = 40  # of one field, at any depth; more than `_MAX_FIELD_LENGTH` can show
_EMPTY_VALUES = (b"null", b'""', b"[]", b"{}")
_MAX_FIELD_LENGTH = 40
_MAX_SUMMARY_LENGTH = 160


def summarize_input(
    repository: OrderRepository, record: Record, action: Action[Any] | None, translator: Translator
) -> str:
    """Return "" if `action` is None, because only its input model identifies the personal fields."""
    if action is None:
        return ""
    raw_fields = msgspec.json.decode(repository.read_value(record, record.input), type=dict[str, msgspec.Raw])
    fields = get_field_schema(action.input).fields
    keys = [key for key in fields if bytes(raw_fields.get(key, b"null")) not in _EMPTY_VALUES]
    keys = keys[:_MAX_SUMMARY_FIELDS]
    leading_fields = {
        key: _decode_leading_values(raw_fields[key], iter(range(_MAX_SUMMARIZED_VALUES))) for key in keys
    }
    masked_fields = mask_personal_data(leading_fields, action.input)
    if masked_fields == MASK:
        return MASK
    segments = []
    for key in keys:
        text = _truncate_line(format_value(masked_fields[key], fields[key], translator), _MAX_FIELD_LENGTH)
        segments.append(translator.translate_label(fields[key].label) + translator("colon") + text)
    return _truncate_line(" · ".join(segments), _MAX_SUMMARY_LENGTH)


def _decode_leading_values(raw: msgspec.Raw, budget: Iterator[int]) -> Any:
    """Decode the start of `raw`. Each nested value takes an item of `budget`, and is omitted without one."""
    first_byte = bytes(memoryview(raw)[:1])
    if first_byte == b"[":
        items = msgspec.json.decode(raw, type=list[msgspec.Raw])
        return [_decode_leading_values(item, budget) for item, _ in zip(items, budget, strict=False)]
    if first_byte == b"{":
        members = zip(msgspec.json.decode(raw, type=dict[str, msgspec.Raw]).items(), budget, strict=False)
        return {key: _decode_leading_values(member, budget) for (key, member), _ in members}
    return msgspec.json.decode(raw)


def format_value(value: Any, field_schema: FieldSchema | None, translator: Translator) -> str:
    if isinstance(value, bool):
        return translator("yes" if value else "no")
    if isinstance(value, int) and field_schema and field_schema.kind == "money":
        return format_yuan(value)
    if isinstance(value, str) and field_schema and field_schema.kind == "date-time":
        return format_china_time(value)
    if isinstance(value, list):
        return translator("comma").join(
            format_value(member, field_schema and field_schema.item, translator) for member in value
        )
    if isinstance(value, dict) and field_schema and field_schema.kind == "file":
        return get_file_name(value) or translator("unnamed_file")
    if isinstance(value, dict):
        return " ".join(
            format_value(value[key], field_schema and field_schema.fields.get(key), translator)
            for key in value
        )
    return "" if value is None else str(value)


def get_file_name(file: Mapping[str, Any]) -> str:
    """Return the `name` of a serialized `File`, or else the last path segment of its `url`."""
    path = str(file.get("url") or "").partition("#")[0].partition("?")[0]
    return str(file.get("name") or unquote(path.rstrip("/").rpartition("/")[2])[:255])


def _truncate_line(text: str, max_length: int) -> str:
    # Masked before it is cut, which would leave part of a number unrecognizable.
    line = mask_phone_numbers(" ".join(text[: max_length * 16].split()))
    return truncate_text(line, max_length) + "…" * (len(line) > max_length)


# An index entry's `sort_key`, with "#" replaced by "~" because "#" would start a URL fragment.
CURSOR_PATTERN = r"^[0-9.]{14}~[!-~]{1,200}$"
_MAX_SCANNED_ENTRIES = 1000  # per request, when filtering by action or state


class OrderLine(TypedDict):
    """`summary` is the start of the input, with personal fields and phone numbers masked.

    `customer_id` is the market's id for the person. `customer_name` is their name, account or id.

    `unsent` has the messages that are parked or being retried.
    """

    id: str
    market: Market
    action: str
    title: str
    state: State
    tray: StatusGroup
    is_test: bool
    created_at: int
    timeout_at: int | None
    is_overdue: bool
    unsent: list[views.Unsent]
    summary: str
    customer_id: str
    customer_name: str
    amount_cents: int | None


class Page(TypedDict):
    """Pass `next` as `before` until it is null. A page may be short, even empty, before the last.

    `unreadable` is present if orders were skipped because a newer release stored them. It holds their ids.
    """

    orders: list[OrderLine]
    unreadable: NotRequired[list[str]]
    next: str | None


def list_orders(
    services: Services,
    translator: Translator,
    *,
    tray: StatusGroup | None = None,
    state: State | None = None,
    action: str | None = None,
    q: str | None = None,
    customer_id: str | None = None,
    before: str | None = None,
    limit: int = 20,
) -> Page:
    status_groups = (
        [tray] if tray else [name for name in get_args(StatusGroup) if _can_contain_state(name, state)]
    )
    scan_limit = _MAX_SCANNED_ENTRIES if state or action else limit
    repository, actions = OrderRepository(services), views.load_deployed_actions(services)
    if q or customer_id:
        matches, next_before = order_search.find_orders(
            repository,
            text=q,
            customer_id=customer_id,
            before=before,
            limit=limit,
            predicate=lambda record: _matches_filters(record, tray, state, action),
        )
        return Page(orders=build_order_lines(repository, matches, actions, translator), next=next_before)
    page, matches = Page(orders=[], next=None), []
    index_entries = list_index_entries(
        services.table, status_groups, before=before and before.replace("~", "#", 1), limit=scan_limit + 1
    )
    matching_entries = {
        key: index_entry
        for key, index_entry in index_entries
        if state in (None, index_entry.state) and action in (None, index_entry.action)
    }
    # Sufficient unless the index is stale.
    records = repository.decode_items(services.table.get_many(list(matching_entries)[:limit]).values())
    for scanned_count, (key, index_entry) in enumerate(index_entries):
        if scanned_count == scan_limit or len(matches) + len(page.get("unreadable", ())) == limit:
            page["next"] = before
            break
        before = index_entry.sort_key.replace("#", "~", 1)
        if key not in matching_entries:
            continue
        order_id = key.removeprefix(KEY_PREFIX)
        try:
            record = records.get(key) or repository.find_order(order_id)
        except NewerFormatError as error:
            logger.warning("Skipped an order in a list: %s", error, extra={"order_id": order_id})
            page.setdefault("unreadable", []).append(order_id)
            continue
        if record and _matches_filters(record, tray, state, action):  # the index may be stale
            matches.append(record)
    page["orders"] = build_order_lines(repository, matches, actions, translator)
    return page


def build_order_lines(
    repository: OrderRepository,
    records: Sequence[Record],
    actions: Mapping[str, Action[Any]],
    translator: Translator,
) -> list[OrderLine]:
    repository.prefetch_inputs([record for record in records if record.action in actions])
    return [
        build_order_line(repository, record, actions.get(record.action), translator) for record in records
    ]


def _matches_filters(
    record: Record, tray: StatusGroup | None, state: State | None, action: str | None
) -> bool:
    return (
        not record.is_erased
        and tray in (None, *record.status_groups)
        and state in (None, record.state)
        and action in (None, record.action)
    )


def _format_customer_name(record: Record) -> str:
    customer = record.customer
    return _truncate_line(customer.name or customer.account or customer.user, _MAX_FIELD_LENGTH)


def build_order_line(
    repository: OrderRepository, record: Record, action: Action[Any] | None, translator: Translator
) -> OrderLine:
    return OrderLine(
        id=record.id,
        market=record.market,
        action=record.action,
        title=action.title if action else record.action,
        state=record.state,
        tray=record.status_groups[0],
        is_test=record.is_test,
        created_at=int(record.created_at),
        timeout_at=views.get_timeout_at(record),
        is_overdue=views.is_overdue(record, repository.now()),
        unsent=[event for event in views.list_unsent_events(record) if event["attempts"]],
        summary=summarize_input(repository, record, action, translator),
        customer_id=record.customer.user,
        customer_name=_format_customer_name(record),
        amount_cents=record.amount_cents,
    )


def _can_contain_state(status_group: StatusGroup, state: State | None) -> bool:
    return (
        state is None
        or status_group == "undelivered"
        or (status_group == "done") == (state in TERMINAL_STATES)
    )
