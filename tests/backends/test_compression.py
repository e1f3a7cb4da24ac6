"""Compressed responses from a back end."""

import gzip
import zlib

import pytest

from purvey.backends import BackendError, streams
from tests.backends.stub_server import (
    BACKENDS,
    build_stream,
    send_chat,
)

COMPRESSORS = [
    ("gzip", gzip.compress),
    ("GZIP", lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:])),
    ("deflate", zlib.compress),
    ("deflate", lambda data: zlib.compress(data, wbits=-15)),
]


@pytest.mark.parametrize("kind", BACKENDS)
def test_every_backend_reads_a_compressed_response(server, create_backend, kind):
    server.queue_response(
        gzip.compress(build_stream(kind, "好").encode()), headers={"content-encoding": "gzip"}
    )
    assert send_chat(create_backend()).text == "好"


@pytest.mark.parametrize(("encoding", "compress"), COMPRESSORS)
@pytest.mark.parametrize("chunk_size", [1, 7, 10**6])
def test_decompression_is_independent_of_chunk_size(encoding, compress, chunk_size):
    compressed = compress(data := "好茶".encode() * 50_000)
    chunks = [compressed[start : start + chunk_size] for start in range(0, len(compressed), chunk_size)]
    assert b"".join(streams.decompress_chunks(iter(chunks), encoding)) == data


@pytest.mark.parametrize("kind", ["n8n"])
@pytest.mark.parametrize(
    ("encoding", "body", "cause"),
    [
        ("gzip", gzip.compress(b"a" * 200_000), "over 100,000 bytes"),
        ("gzip", gzip.compress(b"an answer")[:-9], "truncated"),
        ("gzip", b"plain text", "not valid gzip"),
        ("br", b"\x0b\x00", "Content-Encoding br"),
    ],
    ids=["oversized", "truncated", "corrupt", "unsupported"],
)
def test_a_bad_compressed_response_names_its_cause(
    server, create_backend, monkeypatch, encoding, body, cause
):
    monkeypatch.setattr(streams, "MAX_RESPONSE_BYTES", 100_000)
    server.queue_response(body, headers={"content-encoding": encoding})
    with pytest.raises(BackendError, match=cause):
        send_chat(create_backend())
