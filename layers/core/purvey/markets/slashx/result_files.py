"""The file that replaces a result or proposal too large for a chat message.

The file is the order's stored JSON, read at download. Nothing is written, so a poll needs no further grant.
"""

import hashlib
import hmac
import re

import msgspec

from purvey.engine.repository import OrderRepository
from purvey.markets.slashx.envelopes import ORDER_ID_PATTERN
from purvey.orders.record import Record
from purvey.supplier.chat import Media
from purvey.supplier.json_text import measure_nesting

FILE_ID = re.compile(rf"(?P<order>{ORDER_ID_PATTERN})-(?P<number>[0-9]{{1,3}})-[0-9a-f]{{32}}\.json")
_MAX_INDENTED_DEPTH = 8
_MAX_INDENTED_BYTES = 4_000_000  # within Lambda's 6 MB base64 response limit


def describe_file(record: Record, proposal_index: int | None = None) -> Media:
    """The link to the result, or to the proposal at `proposal_index`."""
    number = 0 if proposal_index is None else proposal_index + 1
    url = f"{record.base_url}/files/{_format_file_id(record, number)}"
    return Media(url, f"方案 {number}.json" if number else "完整结果.json", "application/json")


def read_file(repository: OrderRepository, file_id: str) -> bytes | None:
    if not (match := FILE_ID.fullmatch(file_id)) or not (record := repository.find_order(match["order"])):
        return None
    number = int(match["number"])
    values = [record.result, *(proposal.document for proposal in record.proposals)]
    if not hmac.compare_digest(file_id, _format_file_id(record, number)) or number >= len(values):
        return None
    if (value := values[number]) is None:
        return None
    data = repository.read_value(record, value)
    indented = msgspec.json.format(data) if measure_nesting(data) <= _MAX_INDENTED_DEPTH else data
    return indented if len(indented) <= _MAX_INDENTED_BYTES else data


def _format_file_id(record: Record, number: int) -> str:
    token = hashlib.sha256(f"{record.task_id}/file/{number}".encode()).hexdigest()[:32]
    return f"{record.id}-{number}-{token}.json"
