"""Group commit: many conditional puts in one transaction, each with its own outcome."""

import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from itertools import batched, compress
from typing import Any

from purvey.engine.ports import Entry, Item
from purvey.persistence.sql.database import MAX_ROWS_PER_STATEMENT, Database, Execute, format_placeholders

# (item, expected version, entries)
type Put = tuple[Item, str | None, Sequence[Entry]]

# Parameters use "" and -1 for NULL, because PostgreSQL prepares a statement for each combination of types.
_NULL_NUMBER = -1
_NULL_LITERALS = {
    **dict.fromkeys(("due_at", "expires_at"), str(_NULL_NUMBER)),
    **dict.fromkeys(("status_group", "sort_key", "action", "state", "customer_key", "customer_cursor"), "''"),
}
_ITEM_EXPRESSIONS = {
    **{name: name for name in ("key", "version", "body")},
    **{name: f"NULLIF({name}, {literal})" for name, literal in _NULL_LITERALS.items()},
}
_ITEM_PARAMETERS = {name: expression.replace(name, "?") for name, expression in _ITEM_EXPRESSIONS.items()}
_INSERT_ITEM = f"""INSERT INTO items ({", ".join(_ITEM_PARAMETERS)})
    VALUES ({", ".join(_ITEM_PARAMETERS.values())}) ON CONFLICT (key) DO NOTHING"""
_SELECT_NULLABLE_COLUMNS = f"""
    SELECT {", ".join(f"coalesce({name}, {literal})" for name, literal in _NULL_LITERALS.items())}
    FROM items WHERE key = ? AND version = ?"""


def commit_puts(database: Database, puts: Mapping[int, Put]) -> set[int]:
    """Return the indexes of the `puts` whose condition held. Puts of one key apply in index order."""
    if database.is_embedded:
        return database.write(partial(_write_singly, puts))
    # A statement can write a row only once, so the nth put of a key goes into the nth round.
    rounds: list[dict[str, int]] = []
    put_counts: Counter[str] = Counter()
    for index, (item, _, _) in puts.items():
        if put_counts[item.key] == len(rounds):
            rounds.append({})
        rounds[put_counts[item.key]][item.key] = index
        put_counts[item.key] += 1

    def write_rounds(execute: Execute) -> set[int]:
        applied_indexes: set[int] = set()
        for index_by_key in rounds:
            # Sorted, so that concurrent transactions lock rows in the same order.
            for keys in batched(sorted(index_by_key), MAX_ROWS_PER_STATEMENT, strict=False):
                parameters = [value for key in keys for value in _encode_put(puts[index_by_key[key]])]
                rows = execute(_build_put_statement(len(keys)), parameters)
                applied_indexes.update(index_by_key[key] for (key,) in rows)
        upsert_entries(execute, (entry for index in sorted(applied_indexes) for entry in puts[index][2]))
        return applied_indexes

    has_entries = any(entries for _, _, entries in puts.values())
    is_single_statement = len(rounds) == 1 and len(puts) <= MAX_ROWS_PER_STATEMENT and not has_entries
    return database.write(write_rounds, is_single_statement=is_single_statement)


def _write_singly(puts: Mapping[int, Put], execute: Execute) -> set[int]:
    """SQLite builds temporary tables for the batch statement, which cost more than the writes themselves."""
    applied_indexes = set()
    for index, put in puts.items():
        *values, expected_version = _encode_put(put)
        if (
            _update_item(execute, values, expected_version)
            if expected_version
            else _insert_item(execute, values)
        ):
            applied_indexes.add(index)
            for entry in put[2]:
                execute(_build_entry_statement(1), _encode_entry(entry))
    return applied_indexes


def _insert_item(execute: Execute, values: Sequence[Any]) -> bool:
    execute(_INSERT_ITEM, values)
    return bool(execute("SELECT changes()")[0][0])


def _update_item(execute: Execute, values: Sequence[Any], expected_version: str) -> bool:
    """SQLite rewrites the index entries of every assigned column, so only the changed ones are assigned."""
    key, version, body, *nullable_values = values
    if not (rows := execute(_SELECT_NULLABLE_COLUMNS, (key, expected_version))):
        return False
    is_changed = tuple(map(operator.ne, nullable_values, rows[0]))
    execute(_build_update_statement(is_changed), (version, body, *compress(nullable_values, is_changed), key))
    return True


def upsert_entries(execute: Execute, entries: Iterable[Entry]) -> None:
    entry_by_key = {(entry.collection, entry.sort_key): entry for entry in entries}
    for keys in batched(sorted(entry_by_key), MAX_ROWS_PER_STATEMENT, strict=False):
        parameters = [value for key in keys for value in _encode_entry(entry_by_key[key])]
        execute(_build_entry_statement(len(keys)), parameters)


def _encode_put(put: Put) -> tuple[Any, ...]:
    item, expected_version, _ = put
    entry = item.index_entry
    return (
        item.key,
        item.version,
        item.body,
        _NULL_NUMBER if item.due_at is None else item.due_at,
        _NULL_NUMBER if item.expires_at is None else item.expires_at,
        *((entry.status_group, entry.sort_key, entry.action, entry.state) if entry else ("", "", "", "")),
        *((item.customer_key, item.customer_cursor) if item.customer_key else ("", "")),
        expected_version or "",
    )


def _encode_entry(entry: Entry) -> tuple[Any, ...]:
    expires_at = _NULL_NUMBER if entry.expires_at is None else entry.expires_at
    return entry.collection, entry.sort_key, entry.body, expires_at, entry.search_text or ""


@cache
def _build_update_statement(is_changed: tuple[bool, ...]) -> str:
    names = ("version", "body", *compress(_NULL_LITERALS, is_changed))
    return (
        f"UPDATE items SET {', '.join(f'{name} = {_ITEM_PARAMETERS[name]}' for name in names)} WHERE key = ?"
    )


@cache
def _build_put_statement(row_count: int) -> str:
    columns = ", ".join(_ITEM_EXPRESSIONS)
    assignments = ", ".join(f"{name} = excluded.{name}" for name in _ITEM_EXPRESSIONS if name != "key")
    # EXISTS keeps an update from inserting a deleted item. An insert's expected "" equals no version.
    return f"""
        WITH puts ({columns}, expected)
        AS (VALUES {format_placeholders(len(_ITEM_EXPRESSIONS) + 1, row_count)})
        INSERT INTO items ({columns})
        SELECT {", ".join(_ITEM_EXPRESSIONS.values())} FROM puts
        WHERE expected = '' OR EXISTS (SELECT 1 FROM items WHERE items.key = puts.key {{lock_rows}})
        ON CONFLICT (key) DO UPDATE SET {assignments}
        WHERE items.version = (SELECT expected FROM puts WHERE puts.key = excluded.key)
        RETURNING key"""


@cache
def _build_entry_statement(row_count: int) -> str:
    return f"""
        INSERT INTO entries (collection, sort_key, body, expires_at, search_text, is_pending)
        SELECT column1, column2, column3, NULLIF(column4, {_NULL_NUMBER}), NULLIF(column5, ''),
            CASE column5 WHEN '' THEN 0 ELSE 1 END
        FROM (VALUES {format_placeholders(5, row_count)}) AS batch WHERE TRUE
        ON CONFLICT (collection, sort_key) DO UPDATE SET
            body = excluded.body, expires_at = excluded.expires_at, search_text = excluded.search_text,
            is_pending = CASE WHEN entries.search_text IS NULL AND entries.is_pending = 0
                THEN excluded.is_pending ELSE 1 END"""
