"""The user is charged only for a complete response."""

import asyncio
import itertools
import sys
import threading

import pytest

from purvey import Card, Fail, Media, Reply, Retry
from purvey.markets.slashx import response_writer, sse
from tests.slashx.assertions import assert_refunded, both_modes


def return_text(chat):
    return "你好"


async def return_reply_async(chat):
    await asyncio.sleep(0)
    return Reply("你好")


def yield_text(chat):
    yield from "你好"


async def yield_text_async(chat):
    for character in "你好":
        await asyncio.sleep(0)
        yield character


async def return_generator_async(chat):
    return yield_text(chat)


@pytest.fixture
def block_until_teardown():
    released = threading.Event()
    yield released.wait
    released.set()


@pytest.mark.parametrize(
    ("agent", "chunks"),
    [
        (return_text, 1),
        (return_reply_async, 1),
        (yield_text, 2),
        (yield_text_async, 2),
        (return_generator_async, 2),
    ],
)
def test_sync_async_and_generator_functions_are_valid_agents(open_conversation, agent, chunks):
    run = open_conversation(agent).say("好")

    assert (run.charged, run.text, len(run.pieces), run.protocol_violations) == (True, "你好", chunks, [])
    assert run.events == (["delta", "delta", "done"] if chunks == 2 else [])


def test_async_agents_keep_their_loop_between_chats(open_conversation):
    async def agent(chat):
        return str(id(asyncio.get_running_loop()))

    conversation = open_conversation(agent)

    assert conversation.say("一").text == conversation.say("二").text


@both_modes
@pytest.mark.parametrize(
    ("error", "code", "message"),
    [
        (RuntimeError("密钥 sk-123"), "INTERNAL_ERROR", "服务出错了，请稍后再试。"),
        (SystemExit("密钥 sk-123"), "INTERNAL_ERROR", "服务出错了，请稍后再试。"),
        (Fail("没有这个套餐"), "NOT_AVAILABLE", "没有这个套餐"),
        (Retry(), "TEMPORARY", "服务繁忙，请稍后再试。"),
    ],
)
def test_an_exception_after_some_text_is_refunded(open_conversation, stream, error, code, message):
    def agent(chat):
        yield "前半句"
        raise error

    run = open_conversation(agent, stream=stream).say("好")

    assert_refunded(run, code)
    assert run.error_message == message


@both_modes
@pytest.mark.parametrize("chunks", [[], [""], [" ", "\n"], [None], [Reply(title="只有标题")]])
def test_an_empty_response_is_refunded(open_conversation, stream, chunks):
    assert_refunded(open_conversation(lambda chat: iter(chunks), stream=stream).say("好"), "EMPTY_ANSWER")


def test_returning_none_is_refunded(open_conversation):
    assert_refunded(open_conversation(lambda chat: None).say("好"), "EMPTY_ANSWER")


@both_modes
@pytest.mark.parametrize(
    "chunk",
    [
        7,
        b"x",
        {"text": "好"},
        Reply(7),
        Reply(files=[Media(base64="eA==")]),
        Reply(extensions={"a": float("nan")}),
    ],
)
def test_an_unserializable_chunk_is_refunded(open_conversation, stream, chunk):
    assert_refunded(
        open_conversation(lambda chat: iter(["前半句", chunk]), stream=stream).say("好"), "INTERNAL_ERROR"
    )


@both_modes
def test_an_infinite_response_is_stopped_at_the_size_limit_and_refunded(open_conversation, stream):
    stopped = threading.Event()

    def agent(chat):
        try:
            yield from itertools.repeat("字" * 10_000)
        finally:
            stopped.set()

    assert_refunded(open_conversation(agent, stream=stream).say("好"), "ANSWER_TOO_LARGE")
    assert stopped.wait(30)


def test_the_longest_error_fits_after_the_longest_text(open_conversation):
    def agent(chat):
        yield "a" * (4_000_000 - sse.ERROR_RESERVE_BYTES - 100)
        raise Fail("😀" * 5_000)

    assert_refunded(open_conversation(agent).say("好"), "NOT_AVAILABLE")


def test_100000_single_character_chunks_fit_the_size_limit(open_conversation):
    run = open_conversation(lambda chat: itertools.repeat("字", 100_000)).say("好")

    assert (run.charged, run.text) == (True, "字" * 100_000)


def test_a_slow_stream_fits_the_size_limit_for_the_maximum_lambda_duration():
    frames = sse.FrameEncoder()
    most_frames = sse.MAX_UNBATCHED_FRAMES + int(900 / sse.BATCH_INTERVAL_SECONDS)

    assert sum(len(frames.encode_deltas(["字"] * 5)) for _ in range(most_frames)) < 4_000_000


@both_modes
def test_a_blocked_agent_is_refunded_before_the_functions_deadline(
    open_conversation, block_until_teardown, stream
):
    def agent(chat):
        yield "前半句"
        block_until_teardown()

    assert_refunded(open_conversation(agent, stream=stream, seconds=0.1).say("好"), "TIMEOUT")


def test_an_async_agent_that_blocks_its_loop_cannot_delay_the_deadline(
    open_conversation, block_until_teardown
):
    async def agent(chat):
        yield "前半句"
        block_until_teardown()

    assert_refunded(open_conversation(agent, seconds=0.1).say("好"), "TIMEOUT")


def test_an_async_agent_is_cancelled_at_the_deadline(open_conversation):
    started, cancelled = threading.Event(), threading.Event()

    async def agent(chat):
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    assert_refunded(open_conversation(agent, seconds=0.4).say("好"), "TIMEOUT")
    assert not started.is_set() or cancelled.wait(30)  # under load, the agent may never start


@pytest.fixture
def wait_for_heartbeats(monkeypatch):
    """Blocks until three heartbeats have been sent."""
    sent, heartbeat = threading.Semaphore(0), sse.FrameEncoder.encode_heartbeat
    monkeypatch.setattr(response_writer, "HEARTBEAT_SECONDS", 0.005)
    monkeypatch.setattr(
        sse.FrameEncoder, "encode_heartbeat", lambda frames: sent.release() or heartbeat(frames)
    )
    return lambda: all(sent.acquire(timeout=30) for _ in range(3))


def test_heartbeats_keep_an_idle_stream_alive_and_add_no_text(open_conversation, wait_for_heartbeats):
    def agent(chat):
        yield "想"
        assert wait_for_heartbeats()
        yield "好了"

    run = open_conversation(agent).say("好")

    assert (run.charged, run.pieces) == (True, ["想", "好了"])
    assert run.events.count("delta") >= 5


def test_a_slow_json_response_falls_back_to_a_stream(open_conversation, wait_for_heartbeats, monkeypatch):
    monkeypatch.setattr(response_writer, "JSON_TIMEOUT_SECONDS", 0.005)

    run = open_conversation(lambda chat: wait_for_heartbeats() and Reply("好了", cards=[Card("白牡丹")])).say(
        "好"
    )

    assert (run.charged, run.streamed) == (True, True)
    assert "**白牡丹**" in run.text


def test_every_stream_that_starts_is_counted_as_finished(open_conversation, market):
    open_conversation(yield_text).say("好")
    open_conversation(lambda chat: (sys.exit() for _ in "一")).say("好")

    assert market.metrics.values["StreamsStarted"] == market.metrics.values["StreamsFinished"] == [1, 1]
