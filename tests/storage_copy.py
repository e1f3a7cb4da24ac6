"""Copies a deployment's data between tables and buckets."""

import io

from purvey.engine.ports import Entry


def copy_data(source, target):
    """`source` and `target` each have a `table` and a `bucket`. Items that `target` has are kept."""
    for key in source.bucket.iter_keys():
        info, content = source.bucket.get_info(key), b"".join(source.bucket.iter_chunks(key))
        if info.name and info.mime:
            target.bucket.put_file(key, io.BytesIO(content), name=info.name, mime=info.mime)
        else:
            target.bucket.put(key, content)
    rows = list(source.table.iter_rows())
    for row in rows:
        if not isinstance(row, Entry) and target.table.get(row.key) is None:
            target.table.put(row, expected_version=None)
    target.table.put_entries([row for row in rows if isinstance(row, Entry)])
