"""Contract tests for every implementation of the ports, so that results obtained with one apply to all."""

import io
import json
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import msgspec
import pytest

from purvey import bootstrap
from purvey.engine.ports import (
    EXPIRING_OBJECT_SECONDS,
    Conflict,
    Entry,
    Item,
    ObjectInfo,
    OrderIndexEntry,
    ReceivedMessage,
    Unavailable,
)
from purvey.orders.messages import MessageBody, QueueMessage
from purvey.persistence.aws.object_store import ObjectStoreBucket
from purvey.persistence.memory import MemoryBucket, MemoryQueues, MemoryTable, VirtualClock
from purvey.persistence.store import open_store
from purvey.supplier.mime import guess_mime_type

FULL_ITEM = Item(
    "order#一",
    "v1",
    '{"文":"你好 \\u0000 😀"}',
    100,
    4_000_000_000,
    OrderIndexEntry("held", "001", "发布", "working"),
    "customer",
)


@pytest.fixture(scope="module")
def shared_database_url(postgres):
    return postgres.create_database()


@pytest.fixture(params=["memory", "aws", "sqlite", "postgres"])
def ports(request, tmp_path):
    """`table` and `bucket`. On memory and AWS also `queues` and `list_visible_messages(queue)`."""
    if request.param == "memory":
        yield build_memory_ports()
    elif request.param == "aws":
        yield build_aws_ports(request.getfixturevalue("stack"))
    elif request.param == "object store":
        stack = request.getfixturevalue("stack")
        yield SimpleNamespace(bucket=ObjectStoreBucket(f"{stack.emulator.url}/{stack.resources['Bucket']}"))
    else:
        url = request.getfixturevalue("shared_database_url") if request.param == "postgres" else None
        with open_store(tmp_path, url) as store:
            yield store
            for table in ("items", "entries", "objects"):
                store.database.write_statement(f"DELETE FROM {table}")


def parametrize_ports(*names):
    return pytest.mark.parametrize("ports", names, indirect=True)


on_every_bucket = parametrize_ports("memory", "aws", "sqlite", "postgres", "object store")


@parametrize_ports("memory", "aws")
def test_only_resolved_dead_letters_are_deleted_and_the_rest_stay_visible(ports):
    messages = [MessageBody(f"ord_{index:02}", redrive=("evt_1", 1)) for index in range(25)]
    ports.queues.send_messages([QueueMessage("dead_callbacks", message) for message in messages])
    ports.queues.delete_dead_letters(lambda message: message not in messages[::10], timeout_seconds=60)
    assert (
        sorted(ports.list_visible_messages("dead_callbacks"), key=lambda message: message.order_id)
        == messages[::10]
    )


def build_memory_ports():
    queues = MemoryQueues(VirtualClock(0))

    def list_visible_messages(queue):
        queue_messages = queues.dead_letters + [
            queue_message for at, _, queue_message in queues.pending if at <= 0
        ]
        return [queue_message.body for queue_message in queue_messages if queue_message.queue == queue]

    return SimpleNamespace(
        table=MemoryTable(),
        bucket=MemoryBucket(VirtualClock(time.time())),
        queues=queues,
        list_visible_messages=list_visible_messages,
    )


def build_aws_ports(stack):
    services = bootstrap.build_services(stack.variables)

    def list_visible_messages(queue):
        request = {"QueueUrl": stack.variables[f"PURVEY_QUEUE_{queue.upper()}"], "MaxNumberOfMessages": 10}
        found = []
        while batch := stack.emulator.get_client("sqs").receive_message(**request).get("Messages"):
            found += [msgspec.json.decode(message["Body"], type=MessageBody) for message in batch]
        return found

    return SimpleNamespace(
        table=services.table,
        bucket=services.bucket,
        queues=services.queues,
        list_visible_messages=list_visible_messages,
    )


def get_conflicting_item(write):
    with pytest.raises(Conflict) as caught:
        write()
    return caught.value.current


def test_an_item_round_trips(ports):
    assert ports.table.get(FULL_ITEM.key) is None
    ports.table.put(FULL_ITEM, expected_version=None)
    assert ports.table.get(FULL_ITEM.key) == FULL_ITEM


def test_create_unless_exists_returns_the_other_item_instead_of_writing(ports):
    first, second = Item("chat#1", "v1", "{}"), Item("chat#2", "v1", "{}")
    assert ports.table.create_unless_exists(first, "conversation#1") is None
    with pytest.raises(Conflict) as conflict:
        ports.table.create_unless_exists(msgspec.structs.replace(first, version="v2"), "conversation#1")
    assert conflict.value.current == first
    assert ports.table.create_unless_exists(second, first.key) == first
    assert ports.table.get(second.key) is None


def test_a_version_conflict_returns_the_current_item_and_changes_nothing(ports):
    table, other = ports.table, Item(FULL_ITEM.key, "v2", "别的")
    assert get_conflicting_item(lambda: table.put(other, expected_version="v1")) is None
    assert get_conflicting_item(lambda: table.delete(FULL_ITEM.key, version="v1")) is None
    table.put(FULL_ITEM, expected_version=None)
    assert get_conflicting_item(lambda: table.put(other, expected_version=None)) == FULL_ITEM
    assert get_conflicting_item(lambda: table.put(other, expected_version="v0")) == FULL_ITEM
    assert get_conflicting_item(lambda: table.delete(FULL_ITEM.key, version="v0")) == FULL_ITEM
    assert table.get(FULL_ITEM.key) == FULL_ITEM


@pytest.mark.parametrize("successor", [Item(FULL_ITEM.key, "v2", ""), None])
def test_an_item_leaves_the_indexes_when_replaced_or_deleted(ports, successor):
    table = ports.table
    table.put(FULL_ITEM, expected_version=None)
    if successor:
        table.put(successor, expected_version="v1")
    else:
        table.delete(FULL_ITEM.key, version="v1")
    assert (
        table.get(FULL_ITEM.key),
        table.list_due_keys(100, 10),
        table.list_by_status_group("held", before=None, limit=10),
    ) == (
        successor,
        [],
        [],
    )


def test_the_size_limit_counts_bytes(ports):
    ports.table.put(Item("a", "v", "字" * 130_000), expected_version=None)
    with pytest.raises(Unavailable):
        ports.table.put(Item("b", "v", "字" * 140_000), expected_version=None)
    assert ports.table.get("b") is None


def test_list_due_keys_returns_the_most_overdue_first_across_shards(ports):
    for at in range(5, 25):
        ports.table.put(Item(f"k{at}", "v", "", due_at=at), expected_version=None)
    assert ports.table.list_due_keys(20, 100) == [f"k{at}" for at in range(5, 21)]
    assert ports.table.list_due_keys(20, 7) == [f"k{at}" for at in range(5, 12)]
    assert ports.table.list_due_keys(4, 7) == []


def test_a_status_group_is_paginated_from_newest_to_oldest(ports):
    entries = [
        (f"k{n}", OrderIndexEntry("done" if n == 3 else "held", f"00{n}", "翻译", "working"))
        for n in range(6)
    ]
    for key, entry in entries:
        ports.table.put(Item(key, "v", "", index_entry=entry), expected_version=None)
    assert ports.table.list_by_status_group("held", before=None, limit=3) == [
        entries[5],
        entries[4],
        entries[2],
    ]
    assert ports.table.list_by_status_group("held", before="002", limit=3) == [entries[1], entries[0]]
    assert ports.table.list_by_status_group("waiting", before=None, limit=3) == []


@parametrize_ports("memory", "aws")
def test_messages_reach_their_own_queue_after_their_delay(ports):
    work = [MessageBody(f"ord_{n:02}") for n in range(23)]
    dead = MessageBody("ord_x", destination="notice:企业微信", redrive=("evt_1", 120))
    ports.queues.send_messages(
        [
            *(QueueMessage("work", message) for message in work),
            QueueMessage("dead_callbacks", dead),
            QueueMessage("notices", dead, 900),
        ]
    )
    assert sorted(ports.list_visible_messages("work"), key=lambda message: message.order_id) == work
    assert (
        ports.list_visible_messages("dead_callbacks"),
        ports.list_visible_messages("notices"),
        ports.list_visible_messages("callbacks"),
    ) == (
        [dead],
        [],
        [],
    )


@on_every_bucket
def test_objects_are_returned_in_key_order(ports):
    objects = {f"orders/o/{n}": f"第{n}份".encode() * n + b"\xff" * n for n in range(20)}
    for key, data in objects.items():
        ports.bucket.put(key, data)
    assert ports.bucket.get_many(list(objects)[::-1]) == list(objects.values())[::-1]
    assert ports.bucket.get_many([]) == []


def test_get_many_reads_100_keys_and_omits_missing_items(ports):
    stored = {f"k{number}": Item(f"k{number}", "v1", f"第{number}单") for number in range(99)}
    for item in stored.values():
        ports.table.put(item, expected_version=None)
    assert ports.table.get_many([*stored, "没有"]) == stored
    assert ports.table.get_many([]) == {}


@on_every_bucket
def test_delete_by_prefix_keeps_objects_with_other_prefixes(ports):
    for key in ("orders/o1/a", "orders/o1/b", "orders/o10/a"):
        ports.bucket.put(key, b"x")
    ports.bucket.delete_by_prefix("orders/o1/")
    ports.bucket.delete_by_prefix("orders/none/")
    assert ports.bucket.get_many(["orders/o10/a"]) == [b"x"]
    for key in ("orders/o1/a", "orders/o1/b"):
        with pytest.raises(Unavailable):
            ports.bucket.get_many(["orders/o10/a", key])


@parametrize_ports("memory", "aws")
def test_only_a_stored_file_has_a_download_url(ports):
    assert ports.bucket.create_download_url("files/f") is None
    ports.bucket.put_file("files/f", io.BytesIO(b""), name="空.txt", mime="text/plain")
    assert "files/f" in ports.bucket.create_download_url("files/f")


def test_a_large_file_downloads_whole_under_its_own_name(stack):
    bucket = build_aws_ports(stack).bucket
    data = "报价".encode() * 1_500_000  # over the size of one upload part
    bucket.put_file("files/f", io.BytesIO(data), name='报价"\r\n.html', mime="text/html")
    download = httpx.get(bucket.create_download_url("files/f"))
    assert download.content == data
    assert (
        download.headers["content-disposition"]
        == "attachment; filename*=UTF-8''%E6%8A%A5%E4%BB%B7%22%0D%0A.html"
    )


@pytest.mark.parametrize("character", ["报", "𠮷"])
def test_the_longest_name_fits_the_2_kb_that_s3_allows_for_headers(stack, character):
    bucket, mime = build_aws_ports(stack).bucket, guess_mime_type("a.pptx")
    bucket.put_file("files/f", io.BytesIO(b"x"), name=f"甲{character * 249}.pptx", mime=mime)
    disposition = httpx.get(bucket.create_download_url("files/f")).headers["content-disposition"]
    assert len(f"Content-Disposition{disposition}Content-Type{mime}") < 2000
    assert disposition.startswith("attachment; filename*=UTF-8''%E7%94%B2") and disposition.endswith(".pptx")


@pytest.mark.parametrize(
    ("mime", "disposition"),
    [("image/png", "inline"), ("application/pdf", "inline"), ("image/svg+xml", "attachment")],
)
def test_only_files_that_run_no_script_are_served_inline(stack, mime, disposition):
    bucket = build_aws_ports(stack).bucket
    bucket.put_file("files/f", io.BytesIO(b"x"), name="a", mime=mime)
    assert (
        httpx.get(bucket.create_download_url("files/f"))
        .headers["content-disposition"]
        .startswith(disposition + ";")
    )


@parametrize_ports("aws", "sqlite", "postgres")
def test_exactly_one_concurrent_write_succeeds(ports):
    table = ports.table

    def try_put(number):
        try:
            table.put(Item("k", str(number), json.dumps(number)), expected_version=None)
        except Conflict as conflict_error:
            return False, conflict_error.current.version
        return True, str(number)

    with ThreadPoolExecutor(32) as pool:
        outcomes = list(pool.map(try_put, range(32)))
    assert sum(succeeded for succeeded, _ in outcomes) == 1
    assert {version for _, version in outcomes} == {table.get("k").version}


def list_sort_keys(entries):
    return [entry.sort_key for entry in entries]


def test_an_item_and_its_entries_are_written_together_or_not_at_all(ports):
    table, entry = ports.table, Entry("销售", "1", '{"额":1}', 4_000_000_000, "张三")
    other_entry = Entry("销售", "1", "other")
    assert get_conflicting_item(lambda: table.put(FULL_ITEM, expected_version="v0", entries=[entry])) is None
    assert table.list_entries("销售", limit=9) == []
    table.put(FULL_ITEM, expected_version=None, entries=[other_entry, entry])
    update = Item(FULL_ITEM.key, "v2", "")
    assert (
        get_conflicting_item(lambda: table.put(update, expected_version="v0", entries=[other_entry]))
        == FULL_ITEM
    )
    with pytest.raises(Unavailable):
        table.put(update, expected_version="v1", entries=[Entry("销售", "2", "字" * 140_000)])
    assert list(table.iter_rows()) == [FULL_ITEM, entry]
    table.put(update, expected_version="v1", entries=[other_entry])
    assert list(table.iter_rows()) == [update, other_entry]


def test_entries_are_read_by_exclusive_range_in_code_point_order(ports):
    table, keys = ports.table, ["1", "10", "2", "Z", "a", "a\0b", "张", "😀"]
    table.put_entries([Entry(collection, key, key) for key in reversed(keys) for collection in ("c", "c2")])
    assert list_sort_keys(table.list_entries("c", limit=99, ascending=True)) == keys
    assert list_sort_keys(table.list_entries("c", limit=2)) == ["😀", "张"]
    assert list_sort_keys(table.list_entries("c", before="2", limit=9)) == ["10", "1"]
    assert list_sort_keys(table.list_entries("c", after="张", limit=9)) == ["😀"]
    assert list_sort_keys(table.list_entries("c", after="1", before="a", limit=2)) == ["Z", "2"]
    assert table.list_entries("c", after="a", before="1", limit=9) == []
    table.delete_entries("c", [*keys[1:], "missing"])
    assert list_sort_keys(table.list_entries("c", limit=9)) == ["1"]
    assert len(table.list_entries("c2", limit=9)) == len(keys)


def test_search_finds_substrings_of_any_length_and_paginates(ports, monkeypatch):
    monkeypatch.setattr("purvey.persistence.sql.table.SEARCH_SCAN_SIZE", 1)
    table = ports.table
    texts = ["张三 13800001234", "张三丰", "李四 100%_off", None, '𠮷田 "OR" 张', "三张 ord_ab12"]
    table.put_entries([Entry("c", str(index), "", search_text=text) for index, text in enumerate(texts)])
    table.put_entries([Entry("other", "0", "", search_text="张三")])
    queries = [
        "张",
        "张三",
        "张三丰",
        "三 1",
        "0000",
        "4",
        "%",
        "_o",
        "𠮷",
        "𠮷田",
        '"OR"',
        "b12",
        "王",
        "AB",
    ]
    for _ in ("before indexing", "after indexing"):
        for query in queries:
            page = table.search_entries("c", query, limit=2)
            found = page.entries
            while page.next_before:
                page = table.search_entries("c", query, before=page.next_before, limit=2)
                found += page.entries
            assert [entry.search_text for entry in found] == [
                text for text in texts[::-1] if query in (text or "")
            ]
        table.delete_expired(0)
    table.put_entries([Entry("c", "0", "", search_text="王五")])
    table.delete_entries("c", ["1"])
    table.delete_expired(0)
    assert table.search_entries("c", "张三", limit=9).entries == []
    assert list_sort_keys(table.search_entries("c", "王", limit=9).entries) == ["0"]


def test_a_customers_items_are_listed_by_kind_with_the_newest_order_first(ports):
    table = ports.table
    for key, sort_key in (("order#b", "1"), ("order#c", "2"), ("order#a", "3")):
        index_entry = OrderIndexEntry("done", sort_key, "a", "completed")
        table.put(Item(key, "v", "", index_entry=index_entry, customer_key="甲"), expected_version=None)
    for key, customer_key in (("chat#1", "甲"), ("orders#1", "甲"), ("order#d", "乙"), ("order#e", None)):
        table.put(Item(key, "v", "", customer_key=customer_key), expected_version=None)
    first_page = table.list_customer_items("甲", kind="order", limit=2)
    second_page = table.list_customer_items("甲", kind="order", before=first_page[-1].cursor, limit=2)
    assert [item.key for item in first_page + second_page] == ["order#a", "order#c", "order#b"]
    table.put(Item("order#a", "v2", ""), expected_version="v")
    table.delete("order#b", version="v")
    assert [item.key for item in table.list_customer_items("甲", limit=9)] == [
        "orders#1",
        "order#c",
        "chat#1",
    ]


@parametrize_ports("memory", "sqlite", "postgres")
def test_only_expired_rows_are_deleted(ports):
    for key, expires_at in (("expired", 99), ("last second", 100), ("permanent", None)):
        entries = [Entry("c", key, "", expires_at, "张三")]
        ports.table.put(Item(key, "v", "", expires_at=expires_at), expected_version=None, entries=entries)
    ports.table.delete_expired(100)
    assert [row.expires_at for row in ports.table.iter_rows()] == [100, None, 100, None]


@parametrize_ports("memory", "sqlite", "postgres", "object store")
def test_only_chat_objects_expire_by_age(ports):
    for key in ("chats/a/1", "orders/a/1", "files/a"):
        ports.bucket.put(key, b"x")
    ports.bucket.delete_expired(int(time.time()) + EXPIRING_OBJECT_SECONDS - 7200)
    assert len(list(ports.bucket.iter_keys())) == 3
    ports.bucket.delete_expired(int(time.time()) + EXPIRING_OBJECT_SECONDS + 60)
    assert sorted(ports.bucket.iter_keys()) == ["files/a", "orders/a/1"]


@on_every_bucket
@pytest.mark.parametrize("size", [0, 1024 * 1024])
def test_a_file_is_described_streamed_listed_and_deleted(ports, size):
    bucket, data = ports.bucket, bytes(range(256)) * (size // 256)
    bucket.put_file("files/a.html", io.BytesIO(data), name='报价 "1".pdf', mime="application/pdf")
    bucket.put("files/b", b"xy")
    assert bucket.get_info("files/a.html") == ObjectInfo(size, '报价 "1".pdf', "application/pdf")
    assert bucket.get_info("files/b") == ObjectInfo(2)
    assert b"".join(bucket.iter_chunks("files/a.html")) == data
    assert b"".join(bucket.iter_chunks("files/a.html", size * 3 // 5)) == data[size * 3 // 5 :]
    assert list(bucket.iter_keys("files/a")) == ["files/a.html"]
    for _ in range(2):
        bucket.delete("files/a.html")
    assert (bucket.get_info("files/a.html"), list(bucket.iter_keys())) == (None, ["files/b"])


def test_a_delayed_redelivery_is_not_visible_before_its_delay():
    queues = MemoryQueues(VirtualClock(10))
    queues.delay_redelivery(ReceivedMessage("callbacks", MessageBody("a")), 3600)
    assert [(at, message.queue) for at, _, message in queues.pending] == [(3610, "callbacks")]
