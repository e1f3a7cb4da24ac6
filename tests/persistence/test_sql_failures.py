"""SQL stores under bad conditions. A write that raises `Unavailable` must not have been applied."""

import sqlite3
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from purvey.engine.ports import Conflict, Entry, Item, Unavailable, Unconfirmed
from purvey.persistence.sql import migrations, sqlite
from purvey.persistence.store import DATABASE_FILENAME, StoreError, open_store

ITEM = Item("order#1", "v1", "张三 13800001234")


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    return tmp_path / "data", request.getfixturevalue("database_url") if request.param == "postgres" else None


def test_each_put_of_a_batch_has_its_own_outcome(location):
    first, second = Item("a", "1", ""), Item("a", "2", "")
    puts = [
        (first, None, [Entry("c", "applied", "")]),
        (Item("a", "x", ""), None, [Entry("c", "conflicted", "")]),
        (second, "1", ()),
        (Item("deleted", "2", ""), "1", ()),
        (Item("large", "1", "字" * 140_000), None, ()),
        (Item("surrogate", "1", "\ud800"), None, ()),
        *((Item(f"k{index}", "1", ""), None, ()) for index in range(150)),
    ]
    with open_store(*location) as store:
        errors = store.table.put_many(puts)
        expected_types = [type(None), Conflict, type(None), Conflict, Unavailable, UnicodeEncodeError]
        assert [type(error) for error in errors[:6]] == expected_types
        assert (errors[1].current, errors[3].current, any(errors[6:])) == (second, None, False)
        assert store.table.list_entries("c", limit=9) == [Entry("c", "applied", "")]
        assert len(list(store.table.iter_rows())) == 152


def test_stores_that_open_concurrently_migrate_once_and_lose_no_update(location):
    def increment_shared_counters(writer_index):
        with open_store(*location) as store:
            for step in range(20):
                key = f"k{step % 2}"
                current = store.table.get(key)
                while True:
                    item = Item(key, f"{writer_index}-{step}", str(int(current.body if current else 0) + 1))
                    try:
                        store.table.put(item, expected_version=current and current.version)
                        break
                    except Conflict as conflict:
                        current = conflict.current

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment_shared_counters, range(4)))
    with open_store(*location) as store:
        assert [item.body for item in store.table.iter_rows()] == ["40", "40"]


def test_enumeration_is_one_snapshot(location):
    with open_store(*location) as store:
        store.table.put(ITEM, expected_version=None)
        rows = store.table.iter_rows()
        assert next(rows) == ITEM
        store.table.put(Item(ITEM.key, "v2", ""), expected_version="v1", entries=[Entry("c", "1", "")])
        assert list(rows) == []


def test_a_failed_migration_changes_nothing_and_a_newer_schema_is_refused(location, monkeypatch):
    with open_store(*location) as running_store:
        running_store.table.put(ITEM, expected_version=None)
        next_version = migrations.SCHEMA_VERSION + 1
        with monkeypatch.context() as patch:
            patch.setattr(migrations, "SCHEMA_VERSION", next_version)
            patch.setitem(migrations.MIGRATIONS, next_version, ("DELETE FROM items", "not a statement"))
            with pytest.raises(StoreError):
                open_store(*location)
            patch.setitem(migrations.MIGRATIONS, next_version, ("ALTER TABLE items ADD COLUMN extra BIGINT",))
            with open_store(*location) as store:
                assert store.table.get(ITEM.key) == ITEM
        with pytest.raises(StoreError, match=r"newer.*Upgrade Purvey"):
            open_store(*location)
        with pytest.raises(StoreError, match="newer"):
            migrations.read_schema_version(running_store.database.read)


def test_a_store_that_must_exist_is_not_created(location):
    with pytest.raises(StoreError, match="no Purvey data"):
        open_store(*location, must_exist=True)
    assert not location[0].exists()


def test_a_full_database_rejects_writes_and_loses_nothing(tmp_path):
    large_item = Item("large", "v1", "x" * 300_000)
    with open_store(tmp_path) as store:
        store.table.put(ITEM, expected_version=None)
        store.database.read("PRAGMA max_page_count = 1")  # SQLITE_FULL follows, as on a full disk
        for entries in ((), [Entry("c", "1", "")]):
            with pytest.raises(Unavailable, match="Free some disk space"):
                store.table.put(large_item, expected_version=None, entries=entries)
        assert list(store.table.iter_rows()) == [ITEM]
        store.database.read("PRAGMA max_page_count = 100000")
        store.table.put(large_item, expected_version=None)


def test_a_locked_sqlite_file_rejects_writes_and_serves_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "LOCK_TIMEOUT_SECONDS", 0.02)
    with open_store(tmp_path) as store, closing(sqlite3.connect(tmp_path / DATABASE_FILENAME)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(Unavailable, match="locked"):
            store.table.put(ITEM, expected_version=None)
        assert store.table.get(ITEM.key) is None
        other.rollback()
        store.table.put(ITEM, expected_version=None)


@pytest.mark.parametrize(
    ("code", "is_rolled_back"), [(sqlite3.SQLITE_IOERR_FSYNC, False), (sqlite3.SQLITE_IOERR_WRITE, True)]
)
def test_a_failed_flush_is_indeterminate_and_a_failed_write_is_not(tmp_path, code, is_rolled_back):
    error = sqlite3.OperationalError("disk I/O error")
    error.sqlite_errorcode = code
    assert sqlite.SqliteDatabase(tmp_path / "file").is_rolled_back(error) == is_rolled_back


def test_a_damaged_sqlite_file_is_reported_and_left_unchanged(tmp_path):
    (tmp_path / DATABASE_FILENAME).write_bytes(b"damaged" * 1000)
    with pytest.raises(StoreError, match="Restore a backup"):
        open_store(tmp_path)
    assert (tmp_path / DATABASE_FILENAME).read_bytes() == b"damaged" * 1000


def test_the_data_directory_is_private(tmp_path):
    tmp_path.chmod(0o755)
    with open_store(tmp_path) as store:
        store.table.put(ITEM, expected_version=None)
        store.bucket.put("orders/1/a", b"x")
        assert [
            path for path in (tmp_path, *tmp_path.rglob("*")) if stat.S_IMODE(path.stat().st_mode) & 0o77
        ] == []


def test_a_restart_of_postgres_is_unconfirmed_only_for_a_commit_in_flight(postgres, database_url, tmp_path):
    update = Item(ITEM.key, "v2", "")
    with open_store(tmp_path, database_url) as store, open_store(tmp_path, database_url) as idle_store:
        store.table.put(ITEM, expected_version=None)
        postgres.stop()
        try:
            with pytest.raises(Unconfirmed):  # sent on the connection that was open
                store.table.put(update, expected_version="v1")
            with pytest.raises(Unavailable):
                store.table.put(update, expected_version="v1")
            with pytest.raises(StoreError, match="PostgreSQL is running"):
                open_store(tmp_path, database_url)
        finally:
            postgres.start()
        assert idle_store.table.get(ITEM.key) == ITEM
        store.table.put(update, expected_version="v1")
        store.table.purge_deleted_data()


def test_a_write_that_postgres_rejects_is_unavailable_and_quotes_no_data(database_url, tmp_path):
    with open_store(tmp_path, database_url) as store, psycopg.connect(database_url, autocommit=True) as other:
        other.execute("ALTER TABLE purvey.items ADD CHECK (due_at IS NOT NULL)")
        with pytest.raises(Unavailable, match=r"CheckViolation \(PostgreSQL error 23514\)\.$"):
            store.table.put(ITEM, expected_version=None)


def test_a_hint_reaches_another_server(database_url, tmp_path):
    stop, received = threading.Event(), threading.Event()
    with open_store(tmp_path, database_url) as sender, open_store(tmp_path, database_url) as receiver:

        def publish_until_received():
            for _ in range(1000):
                sender.hints.publish(["订单'1"])
                if received.wait(0.02):
                    break
            stop.set()

        with ThreadPoolExecutor() as pool, closing(receiver.hints.listen(stop)) as hints:
            pool.submit(publish_until_received)
            hint = next(hints, None)
            received.set()
    assert hint == "订单'1"


@pytest.mark.parametrize(
    "url",
    [
        "mysql://shop:hunter2@127.0.0.1/shop",
        "postgresql://shop:a@hunter2@127.0.0.1/shop",
        "postgresql://shop:hunter2%@127.0.0.1/shop",
        "postgresql://127.0.0.1:hunter2/a@127.0.0.1/shop",
    ],
)
def test_an_invalid_database_url_is_refused_without_its_password(tmp_path, url):
    with pytest.raises(StoreError, match="postgresql://") as caught:
        open_store(tmp_path, url)
    assert "hunter2" not in str(caught.value)
