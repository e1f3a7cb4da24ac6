"""The interfaces to external services. `purvey.persistence` and the hosts implement them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Protocol

from msgspec import Struct, field

from purvey.orders.messages import MessageBody, QueueMessage

MAX_ROW_BYTES = 400 * 1024  # DynamoDB's limit for an item or entry, applied by every table
MAX_KEY_BYTES = 1024
MAX_ENTRIES_PER_PUT = 99  # A DynamoDB transaction has at most 100 writes.
ENTRY_PAGE_SIZE = 500
# Objects with this prefix expire by age. template.yaml has the equivalent lifecycle rule.
EXPIRING_OBJECT_PREFIX = "chats/"
EXPIRING_OBJECT_SECONDS = 2 * 24 * 3600


class Unavailable(Exception):
    """A service call failed. A write that raises this was definitely not applied."""


class Unconfirmed(Exception):
    """A write's outcome is indeterminate: it may have been applied, or may be applied later."""


class OrderIndexEntry(Struct, frozen=True):
    """An order's entry in the status group index. The encoded field names are stored attribute names."""

    status_group: str = field(name="tray")
    # Sorts by acceptance time; unique, so it also serves as a pagination cursor.
    sort_key: str = field(name="placed")
    action: str
    state: str


class Item(Struct, frozen=True):
    key: str
    version: str  # Random per write, so that a deleted and recreated item never repeats a version.
    body: str
    due_at: int | None = None  # when the reconciler should process the item
    expires_at: int | None = None  # Deletion can lag by up to two days, so readers also check this.
    index_entry: OrderIndexEntry | None = None
    customer_key: str | None = None  # a hash of the market's user id

    @property
    def customer_cursor(self) -> str:
        """The sort key in the customer index: the item's kind, then its acceptance time or its key."""
        return f"{self.key.partition('#')[0]}#{self.index_entry.sort_key}" if self.index_entry else self.key


class CustomerItem(Struct, frozen=True):
    key: str
    cursor: str  # the `before` argument that continues after this item


class Entry(Struct, frozen=True):
    """A range-readable row. Writing it replaces the entry with the same `collection` and `sort_key`."""

    collection: str
    sort_key: str  # not empty; ordered by code point
    body: str
    expires_at: int | None = None  # Deletion can lag by up to two days, so readers also check this.
    search_text: str | None = None  # None or not empty


class WriteAheadEntry(Entry, frozen=True):
    """An entry that is correct whether or not its item's write succeeds."""


class EntryPage(Struct, frozen=True):
    entries: list[Entry]
    # The `before` argument of the next page, or None at the end. A page that is not the last may be empty.
    next_before: str | None


def check_write_limits(item: Item | None, entries: Sequence[Entry]) -> None:
    """Raise `Unavailable` for a write that DynamoDB would reject, so that every table behaves alike."""
    if item and len(entries) > MAX_ENTRIES_PER_PUT:
        raise Unavailable(f"A put takes at most {MAX_ENTRIES_PER_PUT} entries, got {len(entries)}")
    if item:
        _check_row_limits(item.key, "", item.body)
    for entry in entries:
        _check_row_limits(entry.collection, entry.sort_key, entry.body + (entry.search_text or ""))


def _check_row_limits(key: str, sort_key: str, text: str) -> None:
    if len(key.encode()) > MAX_KEY_BYTES or len(sort_key.encode()) > MAX_KEY_BYTES:
        raise Unavailable(f"A key exceeds the table's limit of {MAX_KEY_BYTES} bytes")
    if len(text.encode()) > MAX_ROW_BYTES:
        raise Unavailable(f"The row exceeds the table's limit of {MAX_ROW_BYTES} bytes")


class Conflict(Exception):
    """The item was not at the expected version. `current` is the stored item, or None if there is none."""

    def __init__(self, current: Item | None) -> None:
        self.current = current


class Table(Protocol):
    """Reads raise only `Unavailable`. Writes are sent once; retrying is the caller's decision."""

    def get(self, key: str) -> Item | None:
        """A strongly consistent read."""

    def get_many(self, keys: Sequence[str]) -> dict[str, Item]:
        """Return the items that exist among `keys` (at most 100), in one strongly consistent batch read."""

    def put(self, item: Item, *, expected_version: str | None, entries: Sequence[Entry] = ()) -> None:
        """Write if the stored version is `expected_version` (None: no item exists); else raise `Conflict`.

        `item` and `entries` are written atomically. If all are `WriteAheadEntry`, they may be written first.
        """

    def create_unless_exists(self, item: Item, other_key: str) -> Item | None:
        """Return the item at `other_key`. If there is none, `put` the new `item` and return None.

        On DynamoDB this is one call. Elsewhere the read and the write are not atomic.
        """

    def delete(self, key: str, *, version: str) -> None:
        """Delete if the stored version is `version`; else raise `Conflict`."""

    def list_due_keys(self, until: int, limit: int) -> list[str]:
        """Return keys with `due_at <= until`, earliest first. The index may be stale: re-read each item."""

    def list_by_status_group(
        self, status_group: str, *, before: str | None, limit: int
    ) -> list[tuple[str, OrderIndexEntry]]:
        """Return the keys and entries with `sort_key < before`, newest first. May be stale."""

    def list_customer_items(
        self, customer_key: str, *, kind: str | None = None, before: str | None = None, limit: int
    ) -> list[CustomerItem]:
        """Return the items with `cursor < before`, by descending `Item.customer_cursor`. May be stale.

        `kind` selects the keys that start with `kind + "#"`. Orders are returned newest first.
        """

    def put_entries(self, entries: Sequence[Entry]) -> None:
        """Idempotent, and not atomic: after a failure, any subset may have been written."""

    def delete_entries(self, collection: str, sort_keys: Sequence[str]) -> None:
        """Idempotent, and not atomic."""

    def list_entries(
        self,
        collection: str,
        *,
        before: str | None = None,
        after: str | None = None,
        limit: int,
        ascending: bool = False,
    ) -> list[Entry]:
        """Return the entries with `after < sort_key < before`, in a strongly consistent read."""

    def search_entries(
        self, collection: str, text: str, *, before: str | None = None, limit: int
    ) -> EntryPage:
        """Return entries whose `search_text` contains `text` (case-sensitive), by descending `sort_key`."""

    def delete_expired(self, now: int) -> None:
        """Delete items and entries with `expires_at < now`. A large backlog may need several calls."""

    def purge_deleted_data(self) -> None:
        """Remove deleted and overwritten data from the database's files, as far as the database allows."""

    def iter_rows(self) -> Iterator[Item | Entry]:
        """Yield every item, then every entry, in constant memory. On SQL they are one snapshot."""


def get_then_create(table: Table, item: Item, other_key: str) -> Item | None:
    """`Table.create_unless_exists` for a table whose reads are cheap."""
    if (other_item := table.get(other_key)) is None:
        table.put(item, expected_version=None)
    return other_item


def iter_entries(
    table: Table,
    collection: str,
    *,
    after: str | None = None,
    before: str | None = None,
    ascending: bool = True,
    page_size: int = ENTRY_PAGE_SIZE,
) -> Iterator[Entry]:
    """`Table.list_entries` without a limit, in constant memory."""
    while True:
        page = table.list_entries(
            collection, after=after, before=before, limit=page_size, ascending=ascending
        )
        yield from page
        if len(page) < page_size:
            return
        after, before = (page[-1].sort_key, before) if ascending else (after, page[-1].sort_key)


class ReceivedMessage(Struct, frozen=True):
    source: str  # the queue's ARN on SQS, else its `QueueName`
    body: MessageBody
    receipt_handle: str = ""


class Queues(Protocol):
    def send_messages(self, messages: Sequence[QueueMessage]) -> None:
        """Send in batches of ten per queue. Attempts every batch, then raises `Unavailable` if any failed."""

    def delay_redelivery(self, message: ReceivedMessage, seconds: int) -> None:
        """Deliver `message`, which its consumer has not deleted, again after `seconds`."""

    def delete_dead_letters(
        self, is_resolved: Callable[[MessageBody], bool], *, timeout_seconds: float
    ) -> None:
        """Delete the "dead_callbacks" messages that `is_resolved`. May miss some, so call it repeatedly."""


class ObjectInfo(Struct, frozen=True):
    size: int
    name: str | None = None  # `name` and `mime` are set by `put_file`
    mime: str | None = None


class Bucket(Protocol):
    """Keys are content-addressed, so writes are idempotent. Failures raise `Unavailable`."""

    def put(self, key: str, data: bytes) -> None: ...

    def get_many(self, keys: Sequence[str]) -> list[bytes]:
        """Fetch concurrently; results are in the order of `keys`."""

    def delete_by_prefix(self, prefix: str) -> None: ...

    def put_file(self, key: str, data: IO[bytes], *, name: str, mime: str) -> None:
        """Store a downloadable file of any size."""

    def create_download_url(self, key: str) -> str | None:
        """Return a short-lived URL for the file at `key`; None if it is missing or the bucket has no URLs."""

    def get_info(self, key: str) -> ObjectInfo | None:
        """Return None if the object does not exist."""

    def iter_chunks(self, key: str, start: int = 0) -> Iterator[bytes]:
        """Yield the object's bytes from offset `start`, which is 0 or less than its size."""

    def iter_keys(self, prefix: str = "") -> Iterator[str]:
        """Yield the keys that start with `prefix`, in no particular order."""

    def delete(self, key: str) -> None:
        """Succeeds if the object does not exist."""

    def delete_expired(self, now: int) -> None:
        """Delete objects under `EXPIRING_OBJECT_PREFIX` that are older than `EXPIRING_OBJECT_SECONDS`."""


class Clock(Protocol):
    def now(self) -> float:
        """Unix seconds."""

    def sleep(self, seconds: float) -> None: ...


class Metrics(Protocol):
    def publish_metrics(self, values: Mapping[str, float]) -> None:
        """Never raises and makes no network call."""


class HttpReply(Struct, frozen=True):
    status: int
    body: bytes
    headers: Mapping[str, str] = {}  # names in lower case


class Http(Protocol):
    def post(self, url: str, body: bytes, headers: Mapping[str, str], *, timeout_seconds: float) -> HttpReply:
        """Follows no redirects. Raises `Unavailable`, with a log-safe message, if there is no response."""
