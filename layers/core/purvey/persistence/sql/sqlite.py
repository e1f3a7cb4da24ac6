"""The SQLite dialect: one file in WAL mode, flushed at every commit."""

import sqlite3
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar

import filelock

from purvey.engine.ports import Unavailable
from purvey.persistence.sql.database import BATCH_PAUSE_SECONDS, LOCK_TIMEOUT_SECONDS, Database, Row
from purvey.persistence.sql.search import format_index_terms

_PRAGMAS = (
    "journal_mode = WAL",
    "synchronous = FULL",
    "fullfsync = ON",  # On macOS, fsync does not flush the drive's cache.
    "secure_delete = ON",
    "journal_size_limit = 16777216",
    "wal_autocheckpoint = 4000",  # pages, just under that limit; a checkpoint delays all writers
)
_CHECKPOINT_TIMEOUT_SECONDS = 15
# How long a statement waits for a purge's VACUUM. Relay and SlashX wait 60 s for a response.
_VACUUM_WAIT_SECONDS = 20
_MERGE_PAGE_COUNT = 200
# After these errors the WAL may contain the whole transaction, which recovery would apply.
_INDETERMINATE_ERROR_CODES = frozenset({sqlite3.SQLITE_IOERR, sqlite3.SQLITE_NOMEM})
_NEXT_STEP_BY_ERROR_CODE = {
    sqlite3.SQLITE_BUSY: "Another program has locked it; close that program.",
    sqlite3.SQLITE_FULL: "Free some disk space.",
    sqlite3.SQLITE_IOERR: "Check the disk and its free space.",
    sqlite3.SQLITE_CORRUPT: "Restore a backup into a new data directory.",
    sqlite3.SQLITE_NOTADB: "Restore a backup into a new data directory.",
}
# A contentless FTS5 table deletes a row only when given its terms.
_DELETE_TERMS = """WHEN old.is_pending = 0 AND old.search_text IS NOT NULL BEGIN
    INSERT INTO entry_terms (entry_terms, rowid, terms)
    VALUES ('delete', old.id, index_terms(old.search_text));
END"""


class SqliteDatabase(Database):
    driver_error = sqlite3.Error
    is_embedded = True
    fragments: ClassVar[Mapping[str, str]] = {
        "text": "TEXT",
        "bytes": "BLOB",
        "row_id": "INTEGER PRIMARY KEY",
        "begin_write": "BEGIN IMMEDIATE",
        "begin_snapshot": "BEGIN",
        "lock_rows": "",  # A write transaction locks the whole database.
        "lock_free_rows": "",
        "prepare_migration": "SELECT 1",
        "find_migration_table": "SELECT 1 FROM sqlite_master WHERE name = 'migrations'",
        "contains_text": "instr(search_text, ?) > 0",
        "insert_terms": "INSERT INTO entry_terms (rowid, terms) VALUES",
        "insert_terms_suffix": "",
        "is_search_candidate": """id IN (SELECT rowid FROM entry_terms WHERE entry_terms MATCH ?
            UNION ALL SELECT id FROM entries WHERE is_pending = 1)""",
    }
    dialect_migrations: ClassVar[Mapping[int, Sequence[str]]] = {
        1: (
            """CREATE VIRTUAL TABLE entry_terms
                USING fts5(terms, content='', detail=none, columnsize=0, tokenize=ascii)""",
            f"CREATE TRIGGER entry_deleted AFTER DELETE ON entries {_DELETE_TERMS}",
            f"CREATE TRIGGER entry_replaced AFTER UPDATE OF search_text ON entries {_DELETE_TERMS}",
        )
    }

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self._vacuum_lock_path = path.with_name(f"{path.name}-vacuum.lock")
        # Exclusive creation only: closing a descriptor of an open database would release its POSIX locks.
        with suppress(FileExistsError):
            path.touch(0o600, exist_ok=False)

    def connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            self._path, timeout=0, isolation_level=None, check_same_thread=False, cached_statements=256
        )
        try:
            connection.create_function("index_terms", 1, format_index_terms, deterministic=True)
            for pragma in _PRAGMAS:
                self.execute(connection, f"PRAGMA {pragma}")
        except BaseException:
            connection.close()
            raise
        return connection

    def execute(self, connection: Any, statement: str, parameters: Sequence[Any] = ()) -> list[Row]:
        # SQLite's own busy handler sleeps up to 100 ms, in which other processes take the lock again.
        started_at, delay_seconds = time.monotonic(), 0.0002
        deadline = started_at + LOCK_TIMEOUT_SECONDS
        while True:
            try:
                rows: list[Row] = connection.execute(_render_statement(statement), parameters).fetchall()
                return rows
            except sqlite3.OperationalError as error:
                if _get_primary_code(error) != sqlite3.SQLITE_BUSY:
                    raise
                if (now := time.monotonic()) > deadline:
                    if now - started_at > _VACUUM_WAIT_SECONDS or not self._is_vacuuming():
                        raise
                    deadline = now + LOCK_TIMEOUT_SECONDS
            time.sleep(delay_seconds)
            delay_seconds = min(delay_seconds * 1.5, 0.003)

    def is_rolled_back(self, error: Any) -> bool:
        return (
            _get_primary_code(error) not in _INDETERMINATE_ERROR_CODES
            or error.sqlite_errorcode == sqlite3.SQLITE_IOERR_WRITE
        )

    def describe_error(self, error: Any) -> str:
        return f"{error} ({self._path}). {_NEXT_STEP_BY_ERROR_CODE.get(_get_primary_code(error), '')}".strip()

    def purge_deleted_data(self) -> None:
        with self.borrow_connection() as execute:
            # FTS5 retains deleted terms until all segments are merged. A negative count starts that merge.
            page_count, change_count = -_MERGE_PAGE_COUNT, 2
            while change_count >= 2:
                [(previous_total,)] = execute("SELECT total_changes()")
                execute("INSERT INTO entry_terms (entry_terms, rank) VALUES ('merge', ?)", [page_count])
                change_count = execute("SELECT total_changes()")[0][0] - previous_total
                page_count = _MERGE_PAGE_COUNT
                time.sleep(BATCH_PAUSE_SECONDS)
            with filelock.FileLock(self._vacuum_lock_path, mode=0o600):
                # secure_delete misses the copies that b-tree rebalancing leaves in a page's unused part.
                execute("VACUUM")
                execute("PRAGMA wal_checkpoint(PASSIVE)")  # Copies most pages without blocking writers.
                deadline = time.monotonic() + _CHECKPOINT_TIMEOUT_SECONDS
                while execute("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]:
                    if time.monotonic() > deadline:
                        raise Unavailable(
                            "A long read, such as a backup, prevents WAL truncation. Try again."
                        )
                    time.sleep(0.005)

    def _is_vacuuming(self) -> bool:
        try:
            # The timeout outlasts another waiting writer's probe of the same lock.
            with filelock.FileLock(self._vacuum_lock_path, timeout=0.02, mode=0o600):
                return False
        except filelock.Timeout:
            return True


@lru_cache(512)
def _render_statement(statement: str) -> str:
    return statement.format_map(SqliteDatabase.fragments)


def _get_primary_code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
