"""Attachments. Each has a table item, through which it is expired or erased.

A file that was delivered outlives its order, because old conversations link to it. Any other expires with it.
"""

import hashlib
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import PurePath
from typing import TYPE_CHECKING

import msgspec

from purvey.engine import conditional_writes, serialization
from purvey.engine.ports import Conflict, Entry, Item, Unavailable, Unconfirmed
from purvey.engine.repository import OrderRepository
from purvey.engine.services import Services
from purvey.orders import limits, schedule
from purvey.orders.incidents import is_delivery_unknown
from purvey.orders.record import Record, Value
from purvey.supplier.errors import UsageError
from purvey.supplier.mime import guess_mime_type

if TYPE_CHECKING:
    from purvey.supplier.parts import File

_IN_MEMORY_BYTES = 16 * 1024 * 1024
_MAX_NAME_LENGTH = 255
_SEPARATORS_TO_UNDERSCORE = str.maketrans("/\\", "__")
# The admin function serves a file id with this suffix as a page, within Lambda's 6 MB base64 response limit.
PAGE_SUFFIX = ".html"
_MAX_PAGE_BYTES = 4_000_000
KEY_PREFIX = "file#"
_FILE_LINK = re.compile(rb"/files\\?/([0-9a-f]{32}(?:\.html)?)")


class FileState(msgspec.Struct, omit_defaults=True):
    order_id: str
    object_prefix: str  # distinguishes the order from a later one with the same id
    account_collection: str | None = None
    is_undelivered: bool = False  # set once the order has ended
    is_uploaded: bool = False  # set only for a file that a replay attaches again


def store_file(
    services: Services,
    record: Record,
    name: str | PurePath,
    data: bytes | Iterable[bytes],
    *,
    may_be_replayed: bool = False,
) -> "File":
    """Store an attachment. Idempotent: the same `record`, `name` and `data` produce the same URL."""
    from tempfile import SpooledTemporaryFile

    from purvey.supplier.parts import File  # imports pydantic, which downloads do not need

    name = name.name if isinstance(name, PurePath) else name.translate(_SEPARATORS_TO_UNDERSCORE)
    name = "".join(filter(str.isprintable, " ".join(name.split())))
    if not 0 < len(name) <= _MAX_NAME_LENGTH:
        raise UsageError(f"attach: name must have 1 to {_MAX_NAME_LENGTH} characters, got {len(name)}.")
    if isinstance(data, str):
        raise UsageError("attach: data must be bytes, got str. For text, pass text.encode().")
    mime = guess_mime_type(name) or "application/octet-stream"
    digest = hashlib.sha256(f"{record.task_id}/{name}/".encode())  # the task id makes it unguessable
    with SpooledTemporaryFile(_IN_MEMORY_BYTES) as spool:
        for chunk in [data] if isinstance(data, bytes | bytearray | memoryview) else data:
            digest.update(chunk)
            spool.write(chunk)
        size, file_id = spool.tell(), digest.hexdigest()[:32]
        if mime == "text/html" and size <= _MAX_PAGE_BYTES:
            file_id += PAGE_SUFFIX
        spool.seek(0)
        item = services.table.get(KEY_PREFIX + file_id) if may_be_replayed else None
        if item is None or not decode_state(item).is_uploaded:
            item = item or _register_file(services, record, file_id, int(services.clock.now()) + limits.DAY)
            services.bucket.put_file(f"files/{file_id}", spool, name=name, mime=mime)
            if may_be_replayed:
                _mark_uploaded(services, item)
    return File(f"{record.base_url}/files/{file_id}", name, mime, size)


def _mark_uploaded(services: Services, item: Item) -> None:
    body = msgspec.json.encode(msgspec.structs.replace(decode_state(item), is_uploaded=True)).decode()
    updated = msgspec.structs.replace(item, version=services.generate_token(6), body=body)
    with suppress(Conflict, Unavailable, Unconfirmed):  # the next replay then uploads the file again
        conditional_writes.put_item(services, updated, expected_version=item.version)


def register_linked_files(repository: OrderRepository, record: Record) -> None:
    """Create items for the files of a format 1 order. They do not expire, as that release promised."""
    values = [value for value in record.list_values() if value is not record.input]
    input_ids = _find_linked_ids(repository, record, [record.input])  # these may be another customer's
    for file_id in sorted(_find_linked_ids(repository, record, values) - input_ids):
        _register_file(repository.services, record, file_id, None)


def get_account_collection(account: str) -> str:
    """Its entries' sort keys are the item keys of the account's files, which can outlive their orders."""
    return "account-files#" + serialization.compute_customer_key(account)


def decode_state(item: Item) -> FileState:
    return msgspec.json.decode(item.body, type=FileState)


def reconcile_file(repository: OrderRepository, key: str) -> None:
    """Check the file's order daily until it has ended; then keep the file, or schedule its deletion."""
    services, now = repository.services, repository.now()
    if (item := services.table.get(key)) is None or item.due_at is None or item.due_at > now:
        return
    state = decode_state(item)
    record = repository.find_order(state.order_id)
    due_at: float | None = now + limits.DAY
    if record is None or serialization.get_object_prefix(record) != state.object_prefix:
        # After a long outage, the order may have delivered the file and expired since the last check.
        if state.is_undelivered or now < item.due_at - limits.DAY + limits.MIN_RETENTION_SECONDS:
            delete_file(services, item)
            return
        due_at = None
    elif (expiry := schedule.get_expiry_time(record)) is not None:
        state.is_undelivered = key.removeprefix(KEY_PREFIX) not in _find_delivered_ids(repository, record)
        if state.is_undelivered and expiry <= now:
            delete_file(services, item)
            return
        due_at = expiry if state.is_undelivered else None
    updated = msgspec.structs.replace(
        item,
        version=services.generate_token(6),
        body=msgspec.json.encode(state).decode(),
        due_at=None if due_at is None else math.ceil(due_at),
    )
    with suppress(Conflict):
        services.table.put(updated, expected_version=item.version)


def delete_file(services: Services, item: Item) -> None:
    """The item is deleted last, because it is the only reference to the object."""
    services.bucket.delete("files/" + item.key.removeprefix(KEY_PREFIX))
    if collection := decode_state(item).account_collection:
        services.table.delete_entries(collection, [item.key])
    with suppress(Conflict):
        services.table.delete(item.key, version=item.version)


def _register_file(services: Services, record: Record, file_id: str, due_at: int | None) -> Item:
    collection = get_account_collection(record.customer.account) if record.customer.account else None
    state = FileState(record.id, serialization.get_object_prefix(record), collection)
    item = Item(
        KEY_PREFIX + file_id,
        services.generate_token(6),
        msgspec.json.encode(state).decode(),
        due_at=due_at,
        customer_key=serialization.compute_customer_key(record.customer.user),
    )
    entries = [Entry(collection, item.key, record.id)] if collection else []
    try:
        with suppress(Conflict):  # an earlier attempt's item is equivalent
            conditional_writes.put_item(services, item, expected_version=None, entries=entries)
    except Unconfirmed:  # the file has not been stored
        raise Unavailable(f"The write of a file item for order {record.id} was not confirmed") from None
    return item


def _find_delivered_ids(repository: OrderRepository, record: Record) -> set[str]:
    values = [
        value for proposal in record.proposals for value in (proposal.document, proposal.reason) if value
    ]
    if record.result and (record.result_status != "written_off" or is_delivery_unknown(record)):
        values.append(record.result)
    if record.failure:
        values.append(Value.from_json(msgspec.json.encode(record.failure.message)))
    return _find_linked_ids(repository, record, values)


def _find_linked_ids(repository: OrderRepository, record: Record, values: list[Value]) -> set[str]:
    documents = repository.read_values(record, values)
    return {file_id.decode() for document in documents for file_id in _FILE_LINK.findall(document)}
