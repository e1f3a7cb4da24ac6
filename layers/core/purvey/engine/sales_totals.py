"""A month's totals, without reading all its sales and without a write for each sale.

The month's summary item holds daily totals for segments of consecutive sales. A reader adds the sales after
the last segment, and recomputes any segment that a change marker points into.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import batched, islice

import msgspec
from msgspec import Struct

from purvey.engine import sales
from purvey.engine.ports import Conflict, Entry, Item, Table, Unavailable, Unconfirmed, iter_entries
from purvey.engine.sales import Sale
from purvey.engine.services import Services
from purvey.orders import limits

SUMMARY_KEY_PREFIX = "totals#"
SEGMENT_SIZE = 500
_MAX_SEGMENTS = 1000  # More are merged in pairs, to keep the summary within the item size limit.
_MIN_SEGMENT_AGE_SECONDS = 3 * sales.MAX_WRITE_DELAY_SECONDS
# A stalled write, or one from a host with a slow clock, has no marker. Segments are recomputed at this age.
_VERIFICATION_AGE_SECONDS = limits.HOUR
_MAX_SEGMENTS_PER_RUN = 40
_MAX_MARKERS_PER_RUN = 500


class Totals(Struct, array_like=True):
    """Stored as an array: append new fields. Amounts and fees omit the sales where they are unknown."""

    completed_count: int = 0
    failed_count: int = 0
    cancelled_count: int = 0
    completed_amount_cents: int = 0
    fee_cents: int = 0
    unconfirmed_count: int = 0
    unconfirmed_amount_cents: int = 0
    unpriced_count: int = 0
    chat_count: int = 0
    total_tokens: int = 0

    def add_sale(self, sale: Sale) -> None:
        self.failed_count += sale.state == "failed"
        self.cancelled_count += sale.state == "cancelled"
        self.fee_cents += sale.fee_cents or 0
        self.total_tokens += sale.total_tokens or 0
        self.chat_count += sale.kind == "chat"
        if sale.state == "completed":
            self.completed_count += 1
            self.completed_amount_cents += sale.amount_cents or 0
            self.unpriced_count += sale.amount_cents is None
        if sale.is_unconfirmed_work:
            self.unconfirmed_count += 1
            self.unconfirmed_amount_cents += sale.amount_cents or 0


type DailyTotals = dict[int, Totals]  # by day of the month


class Segment(Struct, array_like=True):
    """The sales after the previous segment's `last_key`, up to and including this one's."""

    last_key: str
    days: DailyTotals
    is_verified: bool = False


class MonthSummary(Struct, frozen=True):
    month: str
    segments: list[Segment]
    days: DailyTotals  # of the segments and of the later sales

    @property
    def totals(self) -> Totals:
        return _sum_totals(self.days.values())


def summarize_month(services: Services, month: str) -> MonthSummary:
    item, segments = _read_segments(services.table, month)
    has_changed = _apply_markers(services.table, month, segments, _iter_markers(services.table, month))
    segment_count = len(segments)
    tail = _append_segments(services, month, segments)
    if has_changed or len(segments) > segment_count:
        with suppress(Conflict, Unavailable, Unconfirmed):  # the next reader repeats the work
            _write_segments(services, month, segments, item)
    return MonthSummary(month, segments, _merge_days([*(segment.days for segment in segments), tail]))


def iter_unconfirmed_sales(table: Table, summary: MonthSummary, before: str | None) -> Iterator[Sale]:
    """Yield completed sales that the market did not confirm, newest first. Skips segments without any."""
    segments = summary.segments
    for index in reversed(range(len(segments) + 1)):
        if index == len(segments) or any(day.unconfirmed_count for day in segments[index].days.values()):
            after, end = _get_key_range(segments, index)
            end = min(filter(None, (end, before)), default=None)
            candidates = sales.iter_sales(table, summary.month, after=after, before=end, ascending=False)
            yield from (sale for sale in candidates if sale.is_unconfirmed_work)


def update_summaries(services: Services) -> None:
    """Add and verify segments, and consume change markers. Called by the reconciler."""
    table, now = services.table, services.clock.now()
    markers_by_month: dict[str, list[Entry]] = {
        sales.get_china_month(now - age): [] for age in (0, limits.DAY)
    }
    for marker in table.list_entries(sales.CHANGES_COLLECTION, limit=_MAX_MARKERS_PER_RUN, ascending=True):
        markers_by_month.setdefault(sales.get_china_month(_parse_time(marker.body)), []).append(marker)
    for month, markers in markers_by_month.items():
        item, segments = _read_segments(table, month)
        _apply_markers(table, month, segments, markers)
        segment_count = len(segments)
        _append_segments(services, month, segments, _MAX_SEGMENTS_PER_RUN)
        unverified_indexes = [
            index
            for index, segment in enumerate(segments)
            if not segment.is_verified and now - _parse_time(segment.last_key) > _VERIFICATION_AGE_SECONDS
        ]
        for index in unverified_indexes[:_MAX_SEGMENTS_PER_RUN]:
            _recompute_segment(table, month, segments, index)
            segments[index].is_verified = True
        if markers or unverified_indexes or len(segments) > segment_count:
            with suppress(Conflict):
                # Written even if no marker is in a segment: the new version makes a concurrent reader's
                # write conflict, whose segments could predate a marker that is deleted here.
                _write_segments(services, month, segments, item)
                table.delete_entries(sales.CHANGES_COLLECTION, [marker.sort_key for marker in markers])


def _read_segments(table: Table, month: str) -> tuple[Item | None, list[Segment]]:
    item = table.get(SUMMARY_KEY_PREFIX + month)
    return item, msgspec.json.decode(item.body, type=list[Segment]) if item else []


def _write_segments(services: Services, month: str, segments: list[Segment], previous: Item | None) -> None:
    if len(segments) > _MAX_SEGMENTS:
        segments = [
            Segment(pair[-1].last_key, _merge_days(segment.days for segment in pair), pair[-1].is_verified)
            for pair in batched(segments, 2, strict=False)
        ]
    item = Item(
        SUMMARY_KEY_PREFIX + month, services.generate_token(6), msgspec.json.encode(segments).decode()
    )
    services.table.put(item, expected_version=previous.version if previous else None)


def _iter_markers(table: Table, month: str) -> Iterator[Entry]:
    start = datetime.strptime(month, "%Y-%m").replace(tzinfo=limits.CHINA_TIMEZONE)
    end = (start + timedelta(days=31)).replace(day=1)
    after, before = (sales.format_time_key(boundary.timestamp()) for boundary in (start, end))
    return iter_entries(table, sales.CHANGES_COLLECTION, after=after, before=before)


def _apply_markers(table: Table, month: str, segments: list[Segment], markers: Iterable[Entry]) -> bool:
    """Recompute the segments that `markers` point into. Returns whether any totals changed."""
    last_keys = [segment.last_key for segment in segments]
    previous_days = [segment.days for segment in segments]
    for index in {bisect_left(last_keys, marker.body) for marker in markers} - {len(segments)}:
        _recompute_segment(table, month, segments, index)
    return previous_days != [segment.days for segment in segments]


def _recompute_segment(table: Table, month: str, segments: list[Segment], index: int) -> None:
    after, before = _get_key_range(segments, index)
    segments[index].days = _sum_by_day(sales.iter_sales(table, month, after=after, before=before))


def _get_key_range(segments: list[Segment], index: int) -> tuple[str | None, str | None]:
    """Exclusive bounds. `len(segments)` selects the sales after the last segment."""
    after = segments[index - 1].last_key if index else None
    # A space sorts before every character of an id.
    return after, segments[index].last_key + " " if index < len(segments) else None


def _append_segments(
    services: Services, month: str, segments: list[Segment], max_count: int | None = None
) -> DailyTotals:
    """Append a segment for each full batch of older sales. Returns the totals of the other sales read."""
    tail: DailyTotals = {}
    newest_time = services.clock.now() - _MIN_SEGMENT_AGE_SECONDS
    later_sales = sales.iter_sales(services.table, month, after=segments[-1].last_key if segments else None)
    for batch in islice(batched(later_sales, SEGMENT_SIZE, strict=False), max_count):
        if len(batch) == SEGMENT_SIZE and batch[-1].ended_at <= newest_time:
            segments.append(Segment(batch[-1].sort_key, _sum_by_day(batch)))
        else:
            tail = _merge_days([tail, _sum_by_day(batch)])
    return tail


def _sum_by_day(month_sales: Iterable[Sale]) -> DailyTotals:
    days: DailyTotals = {}
    for sale in month_sales:
        days.setdefault(sales.get_china_date(sale.ended_at).day, Totals()).add_sale(sale)
    return days


def _merge_days(parts: Iterable[DailyTotals]) -> DailyTotals:
    totals_by_day: dict[int, list[Totals]] = {}
    for part in parts:
        for day, totals in part.items():
            totals_by_day.setdefault(day, []).append(totals)
    return {day: _sum_totals(totals) for day, totals in totals_by_day.items()}


def _sum_totals(parts: Iterable[Totals]) -> Totals:
    return Totals(*map(sum, zip(*map(msgspec.structs.astuple, parts), strict=True)))


def _parse_time(sort_key: str) -> float:
    return float(sort_key.partition("~")[0])
