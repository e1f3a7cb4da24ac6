"""What only the DynamoDB adapter does: compression and sharding."""

import base64
import time

import pytest

from purvey.engine.ports import Conflict, Entry, Item, OrderIndexEntry, WriteAheadEntry
from purvey.persistence.aws import shards
from purvey.persistence.aws.clients import Clients
from purvey.persistence.aws.compression import compress_body, decompress_body
from purvey.persistence.aws.dynamodb import DynamoTable

STORED_BODY = '{"format":2,"id":"ord_1","market":"relay","input":{"size":9,"text":"订单€😀\ue7c7"}}'
STORED_BYTES = "AcOeCg2xJUO04LOEB8e2lVuXLno8xfKP2Yo9SrW1AA=="


@pytest.fixture
def open_table(stack):
    clients, names = Clients(stack.emulator.url), (stack.resources["Table"], stack.resources["EntryTable"])
    return lambda shard_count=1: DynamoTable(clients, *names, shard_count=shard_count)


def build_order_item(number, body="{}"):
    return Item(
        f"order#{number}",
        "v1",
        body,
        100 + number,
        None,
        OrderIndexEntry("working", f"{number:03}", "a", "working"),
    )


def test_a_stored_compressed_body_is_still_readable():
    assert decompress_body(base64.b64decode(STORED_BYTES), "order#ord_1") == STORED_BODY


def test_every_code_point_survives_compression():
    text = "".join(chr(code) for code in (*range(0xD800), *range(0xE000, 0x11000), 0x1F600, 0x10FFFF))
    assert decompress_body(compress_body(text, "order#一"), "order#一") == text


def test_a_compressed_order_is_read_back_and_returned_by_a_conflict(open_table):
    table, item = open_table(), build_order_item(1, STORED_BODY * 20)
    table.put(item, expected_version=None)
    with pytest.raises(Conflict) as conflict:
        table.put(item, expected_version=None, entries=[WriteAheadEntry("notes", "1", "正文")])
    assert table.get(item.key) == conflict.value.current == item
    assert table.list_entries("notes", limit=9) == [Entry("notes", "1", "正文")]


def test_changing_the_shard_count_loses_and_duplicates_nothing(open_table, stack):
    now, orders, entries = int(time.time()), [], []
    for phase, shard_count in enumerate((1, 8, 1, 5)):
        table = open_table(shard_count)
        for number in range(phase * 10, phase * 10 + 10):
            orders.append(build_order_item(number))
            entries.append(
                Entry("search", f"{now + phase * 3600}.000#{number:02}", "", None, f"n{number % 2}")
            )
            table.put(orders[-1], expected_version=None, entries=entries[-1:])
    table = open_table()
    table.put_entries(entries)  # a rewrite under another setting replaces each entry
    scanned = stack.emulator.get_client("dynamodb").scan(TableName=stack.resources["EntryTable"])["Items"]
    assert len(scanned) == 40
    assert len({row["pk"]["S"] for row in scanned}) > 5

    assert table.list_due_keys(1000, 25) == [order.key for order in orders[:25]]
    listed = table.list_by_status_group("working", before="035", limit=30)
    assert listed == [(order.key, order.index_entry) for order in orders[34:4:-1]]
    assert table.list_entries("search", after=entries[3].sort_key, limit=30, ascending=True) == entries[4:34]
    assert set(table.iter_rows()) == {*orders, *entries}
    found, before = [], None
    while before or not found:
        page = table.search_entries("search", "n1", before=before, limit=7)
        found, before = found + page.entries, page.next_before
    assert found == entries[::-2]
    table.delete_entries("search", [entry.sort_key for entry in entries])
    assert table.list_entries("search", limit=50) == []


def test_an_unsharded_stack_writes_an_order_without_reading_the_shard_history():
    layout = shards.ShardLayout(1, lambda: pytest.fail("The history was read"), None)
    assert layout.select_status_key("working", "order#1") == "working"
    assert layout.select_due_shard("order#1") in range(shards.MIN_DUE_SHARDS)
