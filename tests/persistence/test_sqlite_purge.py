"""Purging SQLite: no byte of a deleted row stays, and no concurrent write is lost."""

import random
import re
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from purvey.engine.ports import Entry, Item
from purvey.persistence.sql import sqlite
from purvey.persistence.store import open_store

ITEM = Item("order#1", "v1", "")


class RowWriter:
    """Rewrites rows with changing sizes, which makes SQLite move cells between pages."""

    def __init__(self, table, seed=0):
        self.table, self.generator, self.items = table, random.Random(seed), {}

    def write_batch(self, keys):
        puts = []
        for key in self.generator.sample(keys, 60):
            body = key * self.generator.randrange(self.generator.choice([250, 250, 2000]))
            item, previous = (
                Item(key, str(self.generator.random()), body, customer_key=key),
                self.items.get(key),
            )
            puts.append((item, previous and previous.version, [Entry("c", key, "", search_text=key)]))
            self.items[key] = item
        assert not any(self.table.put_many(puts))

    def fill_and_delete(self, erasing_table):
        for _ in range(40):
            self.write_batch([f"<{number:04}>" for number in range(800)])
        self.table.put_entries([Entry("c", "name", "", search_text="龘")])
        self.table.delete_expired(0)
        deleted_keys = self.generator.sample(sorted(self.items), 300)
        for key in deleted_keys:
            erasing_table.delete(key, version=self.items.pop(key).version)
        erasing_table.delete_entries("c", [*deleted_keys, "name"])


def get_database_path(directory):
    return next(path.with_name(path.name.removesuffix("-wal")) for path in directory.glob("*-wal"))


def read_directory(directory):
    """In another process: closing the database file here would release this process's locks."""
    program = "import os, sys\nfor name in os.listdir(): sys.stdout.buffer.write(open(name, 'rb').read())"
    return subprocess.run(
        [sys.executable, "-S", "-c", program], cwd=directory, capture_output=True, check=True
    ).stdout


def find_keys(data):
    return {key.decode() for key in re.findall(rb"<\d{4}>", data)}


@pytest.mark.parametrize("has_concurrent_writer", [False, True])
def test_no_byte_of_a_deleted_row_survives_a_purge(tmp_path, has_concurrent_writer):
    with open_store(tmp_path) as store, open_store(tmp_path) as erasing_store, ThreadPoolExecutor(1) as pool:
        writer = RowWriter(store.table)
        writer.fill_and_delete(erasing_store.table)
        purge = pool.submit(erasing_store.table.purge_deleted_data)
        while has_concurrent_writer and not purge.done():
            writer.write_batch(sorted(writer.items))
            time.sleep(0.01)
        purge.result()
        writer.write_batch(sorted(writer.items))  # would write back a page that was cached before the purge
        data = read_directory(tmp_path)
        assert find_keys(data) == writer.items.keys()
        assert "龘".encode() not in data
        assert "龘".encode("utf-16-be").hex().encode() not in data  # its term in the search index
        assert erasing_store.table.get_many(sorted(writer.items)) == writer.items
        with closing(sqlite3.connect(get_database_path(tmp_path))) as connection:
            assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_a_write_waits_for_a_vacuum_that_outlasts_the_lock_timeout(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "LOCK_TIMEOUT_SECONDS", 0.05)
    execute, is_locked = sqlite.SqliteDatabase.execute, threading.Event()

    def execute_slow_vacuum(database, connection, statement, parameters=()):
        if statement == "VACUUM":
            connection.execute("BEGIN IMMEDIATE")
            is_locked.set()
            time.sleep(0.5)
            connection.execute("COMMIT")
        return execute(database, connection, statement, parameters)

    monkeypatch.setattr(sqlite.SqliteDatabase, "execute", execute_slow_vacuum)
    with open_store(tmp_path) as store, open_store(tmp_path) as erasing_store, ThreadPoolExecutor(1) as pool:
        purge = pool.submit(erasing_store.table.purge_deleted_data)
        assert is_locked.wait(30)
        store.table.put(ITEM, expected_version=None)
        purge.result()
        assert erasing_store.table.get(ITEM.key) == ITEM
