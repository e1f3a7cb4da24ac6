"""Substring search with an n-gram index, which is updated in batches so that it adds nothing to a write.

The index only selects candidates. Every result is checked against its `search_text`.
"""

import time

from purvey.persistence.sql.database import BATCH_PAUSE_SECONDS, Database, Execute, format_placeholders

INDEX_BATCH_SIZE = 200
_MAX_QUERY_TERMS = 24
_MAX_QUERY_LENGTH = 200


def format_index_terms(text: str) -> str:
    """Return the unigrams, bigrams and ASCII trigrams of `text` in hexadecimal, separated by spaces.

    Digits and letters need trigrams to be selective. A change to this function needs a migration.
    """
    code_units, ascii_bytes = text.encode("utf-16-be"), text.encode("ascii", "replace")
    return " ".join(
        [
            code_units.hex(" ", -2),
            *(code_units[offset:].hex(" ", -4) for offset in (0, 2)),
            *(ascii_bytes[offset:].hex(" ", -3) for offset in (0, 1, 2)),
        ]
    )


def format_query_terms(text: str) -> str:
    """Return terms that `format_index_terms` yields for every string that contains `text`."""
    text = text[:_MAX_QUERY_LENGTH]
    terms = []
    for index in range(max(1, len(text) - 1)):
        trigram = text[index : index + 3]
        if len(trigram) == 3 and trigram.isascii():
            terms.append(trigram.encode().hex())
        else:
            terms.append(trigram.encode("utf-16-be")[:4].hex())
    return " ".join(list(dict.fromkeys(terms))[:_MAX_QUERY_TERMS])


def index_pending_entries(database: Database, *, min_backlog: int = 1, timeout_seconds: float) -> None:
    """Index batches while at least `min_backlog` entries are pending."""
    deadline = time.monotonic() + timeout_seconds
    backlog_query = "SELECT 1 FROM entries WHERE is_pending = 1 LIMIT 1 OFFSET ?"
    while database.read(backlog_query, [min_backlog - 1]):
        indexed_count = database.write(_index_batch)  # 0 if another server is indexing them
        if not indexed_count or time.monotonic() > deadline:
            return
        time.sleep(BATCH_PAUSE_SECONDS)


def _index_batch(execute: Execute) -> int:
    rows = execute(
        "SELECT id, search_text FROM entries WHERE is_pending = 1 ORDER BY id LIMIT ? {lock_free_rows}",
        [INDEX_BATCH_SIZE],
    )
    if rows:
        terms = [value for row_id, text in rows for value in (row_id, format_index_terms(text or ""))]
        execute(f"{{insert_terms}} {format_placeholders(2, len(rows))} {{insert_terms_suffix}}", terms)
        row_ids = [row_id for row_id, _ in rows]
        execute(f"UPDATE entries SET is_pending = 0 WHERE id IN {format_placeholders(len(rows))}", row_ids)
    return len(rows)
