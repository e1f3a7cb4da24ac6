"""The backup file: gzip-compressed JSON lines. The raw bytes of an object follow its line."""

import gzip
import os
import tempfile
import zlib
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

import msgspec
from msgspec import Struct

from purvey.engine import serialization
from purvey.engine.ports import MAX_ROW_BYTES, Bucket, Entry, Item, ObjectInfo, Table, Unavailable
from purvey.engine.stored_secrets import SECRETS_KEY
from purvey.persistence.errors import StoreError
from purvey.persistence.file_bucket import flush_directory

BACKUP_FORMAT = 1
_SIGNATURE = b"Purvey backup "
_CHUNK_BYTES = 256 * 1024
_MAX_LINE_BYTES = 8 * MAX_ROW_BYTES  # JSON escapes a character with up to 6 bytes.


class Header(Struct, frozen=True):
    id: str
    created_at: int
    was_server_running: bool
    secrets: dict[str, str]


class BackupLine(Struct, frozen=True, omit_defaults=True):
    """Exactly one of `header`, `item`, `entry`, `object` and `is_last` is set."""

    header: Header | None = None
    item: Item | None = None
    entry: Entry | None = None
    object: tuple[str, ObjectInfo] | None = None
    is_last: bool = False

    @property
    def kind(self) -> str:
        if self.item and self.item.key.startswith(serialization.KEY_PREFIX):
            return "orders"
        return "files" if self.object and self.object[0].startswith("files/") else "other_records"


_decoder = msgspec.json.Decoder(BackupLine)


def write_backup(
    path: Path, table: Table, bucket: Bucket, header: Header, *, excluded_keys: Container[str] = ()
) -> Mapping[str, int]:
    """Replace `path` atomically with a file that only its owner can read. Return the counts by kind."""
    counts = Counter({"orders": 0, "files": 0, "other_records": 0})
    with tempfile.NamedTemporaryFile(
        dir=path.parent, prefix=".purvey-backup-", delete_on_close=False
    ) as file:
        with gzip.GzipFile("", "wb", 3, file) as stream:

            def write_line(line: BackupLine) -> None:
                stream.write(msgspec.json.encode(line) + b"\n")
                if not (line.header or line.is_last):
                    counts[line.kind] += 1

            stream.write(b"%s%d\n" % (_SIGNATURE, BACKUP_FORMAT))
            write_line(BackupLine(header=header))
            # Rows first: an object is stored before any row refers to it, so the later listing includes it.
            for row in table.iter_rows():
                if isinstance(row, Entry):
                    write_line(BackupLine(entry=row))
                elif row.key != SECRETS_KEY and row.key not in excluded_keys:
                    write_line(BackupLine(item=row))
            for key in bucket.iter_keys():
                with tempfile.SpooledTemporaryFile(16 * _CHUNK_BYTES, dir=str(path.parent)) as data:
                    if info := _download_object(bucket, key, data):
                        write_line(BackupLine(object=(key, info)))
                        while chunk := data.read(_CHUNK_BYTES):
                            stream.write(chunk)
            write_line(BackupLine(is_last=True))
        file.flush()
        os.fsync(file.fileno())
        file.close()
        Path(file.name).replace(path)
    flush_directory(path.parent)
    return counts


def _download_object(bucket: Bucket, key: str, output: IO[bytes]) -> ObjectInfo | None:
    """Write the object to `output` and rewind it. Return None if the object was deleted meanwhile."""
    try:
        for chunk in bucket.iter_chunks(key):
            output.write(chunk)
    except Unavailable:
        if bucket.get_info(key):
            raise
    output.seek(0)
    return bucket.get_info(key)


def read_backup(path: Path) -> Iterator[tuple[BackupLine, Iterator[bytes]]]:
    """Yield each line with its object's chunks. Damage may raise `StoreError` only at the end of the file."""
    try:
        with gzip.open(path) as stream:
            _check_signature(path, stream.readline(100))
            while not (line := _decoder.decode(stream.readline(_MAX_LINE_BYTES))).is_last:
                chunks = _iter_chunks(stream, line.object[1].size if line.object else 0)
                yield line, chunks
                for _ in chunks:  # Skips what the caller did not read.
                    pass
            if stream.read(1):  # Reading to the end also verifies gzip's checksum.
                raise EOFError
    except (gzip.BadGzipFile, EOFError, zlib.error, msgspec.DecodeError, UnicodeError):
        raise _create_damage_error(path) from None


def is_backup_file(path: Path) -> bool:
    with suppress(gzip.BadGzipFile, EOFError, zlib.error), gzip.open(path) as stream:
        return stream.read(len(_SIGNATURE)) == _SIGNATURE
    return False


def _iter_chunks(stream: gzip.GzipFile, byte_count: int) -> Iterator[bytes]:
    while byte_count > 0:
        if not (chunk := stream.read(min(byte_count, _CHUNK_BYTES))):
            raise EOFError
        byte_count -= len(chunk)
        yield chunk


def _check_signature(path: Path, line: bytes) -> None:
    number = line.removeprefix(_SIGNATURE).strip()
    if not (line.startswith(_SIGNATURE) and number.isdigit()):
        raise _create_damage_error(path)
    if int(number) > BACKUP_FORMAT:
        raise StoreError(f"{path} was written by a newer release. Upgrade Purvey to restore it.")


def _create_damage_error(path: Path) -> StoreError:
    return StoreError(f"{path} is damaged, incomplete or not a Purvey backup. Copy it again, or use another.")
