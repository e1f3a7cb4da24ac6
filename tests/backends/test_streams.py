import pytest
from hypothesis import given
from hypothesis import strategies as st

from purvey.backends import BackendError, streams
from purvey.backends.streams import ResponseBody
from purvey.supplier.reply import Reply
from tests.backends.chunking import SPLIT_FRACTIONS, fast_settings, split_at_fractions
from tests.backends.stub_server import BACKENDS, build_stream, send_chat

# Includes the characters at which splitlines() would split a JSON string.
WORDS = st.lists(
    st.text("好😀é a:\n\r\u2028\u2029\u0085\ufeff", min_size=1, max_size=5), min_size=1, max_size=5
)


def parse_or_get_error(kind, chunks):
    try:
        return list(BACKENDS[kind]("https://example.com")._parse_response(ResponseBody(chunks)))
    except BackendError as error:
        return str(error)


@pytest.mark.parametrize("kind", BACKENDS)
@fast_settings
@given(
    WORDS,
    st.sampled_from(["\n", "\r", "\r\n"]),
    st.sampled_from(["", "\ufeff"]),
    SPLIT_FRACTIONS,
    st.floats(0, 1),
)
def test_result_is_independent_of_chunk_boundaries(
    kind, words, newline, byte_order_mark, fractions, truncation_fraction
):
    data = (byte_order_mark + build_stream(kind, *words).replace("\n", newline)).encode()
    assert Reply.join(parse_or_get_error(kind, [data])).text == "".join(words)
    for stream in (data, data[: int(truncation_fraction * len(data))]):
        bytewise = [bytes([byte]) for byte in stream]
        assert (
            parse_or_get_error(kind, split_at_fractions(stream, fractions))
            == parse_or_get_error(kind, bytewise)
            == parse_or_get_error(kind, [stream])
        )


@pytest.mark.parametrize("kind", BACKENDS)
def test_a_stream_sent_byte_by_byte_is_utf8_whatever_its_header_says(server, create_backend, kind):
    stream = build_stream(kind, "你好\u2028", "😀").replace("\n", "\r\n").encode()
    server.queue_response(
        *(bytes([byte]) for byte in stream), headers={"content-type": "text/plain; charset=gbk"}
    )
    assert send_chat(create_backend()).text == "你好\u2028😀"


def test_events_follow_the_sse_rules():
    stream = "\ufeffdata:甲\ndata:  乙\n: 注释\nid: 1\n\nevent: step\ndata\n\n\ndata: 丙"
    assert list(ResponseBody([stream.encode()]).iter_events()) == [("", "甲\n 乙"), ("step", ""), ("", "丙")]


def test_response_over_the_size_limit_is_aborted(monkeypatch):
    monkeypatch.setattr(streams, "MAX_RESPONSE_BYTES", 100_000)
    with pytest.raises(BackendError, match="over 100,000 bytes"):
        ResponseBody(iter(lambda: b"x" * 999, None))
