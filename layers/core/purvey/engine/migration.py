"""Converts a record of an earlier stored format in memory. The order's next write stores the result."""

from collections.abc import Callable, Sequence

import msgspec

from purvey.orders import limits
from purvey.orders.record import MarketPolicy, Record, ResultStatus, Value

# The values that format 1 implied. They must not follow later changes to the markets' own policies.
_FORMAT_1_POLICIES = {
    "relay": MarketPolicy(has_task_events=True, timeout_extensions=1, accepts_disputes=True),
    "slashx": MarketPolicy(),
}
_FORMAT_1_RETENTION_SECONDS = 30 * limits.DAY


class _ProposalPrice(msgspec.Struct):
    price_cents: int | None = None


def migrate_format_1(record: Record, read_values: Callable[[Sequence[Value]], list[bytes]]) -> None:
    """Format 2 only added fields, so `record` was decoded as is. This sets those fields."""
    record.format = 2
    snapshot = record.action_snapshot
    snapshot.market_policy = _FORMAT_1_POLICIES[record.market]
    snapshot.retention_seconds = _FORMAT_1_RETENTION_SECONDS
    snapshot.billing = "unknown"
    proposals = record.valid_proposals
    documents = read_values([proposal.document for proposal in proposals])
    for proposal, document in zip(proposals, documents, strict=True):
        proposal.price_cents = msgspec.json.decode(document, type=_ProposalPrice).price_cents
    for entry in record.timeline:
        # A result that an operator supplied has no "once_finished" entry.
        if entry.event_type in ("once_began", "once_finished") and entry.detail in record.steps:
            record.steps[entry.detail] = msgspec.structs.replace(
                record.steps[entry.detail], is_once_result=True
            )
    if record.state == "completed":
        record.result_status = _infer_result_status(record)


def _infer_result_status(record: Record) -> ResultStatus | None:
    """Format 1 did not store which responses held the result, so an old order raises no new incident."""
    if any(record.carries_result(event) for event in record.outbox):
        return None
    entries = {(entry.event_type, entry.detail.partition(":")[0]) for entry in record.timeline}
    if ("dismissed", "completed") in entries:
        return "written_off"
    return "acknowledged" if ("sent", "completed") in entries else "returned"
