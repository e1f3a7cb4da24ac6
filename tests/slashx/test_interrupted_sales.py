"""SlashX bills a stream that dies after some text, so such a chat leaves an unconfirmed sale."""

import msgspec
import pytest

from purvey import Fail
from purvey.engine.ports import Unavailable
from purvey.markets.slashx import sse
from purvey.testing.chat import RecordingResponseWriter
from purvey.testing.stack import Crash


def list_confirmations(market):
    market.run(minutes=30)
    assert not market.table.list_due_keys(2**40, 10)
    return [sale["is_confirmed"] for sale in market.list_sales()["sales"]]


@pytest.mark.parametrize(("method", "expected"), [("encode_deltas", []), ("encode_done", [False])])
def test_a_killed_stream_leaves_a_sale_only_after_text(echo, market, monkeypatch, method, expected):
    def kill_process(*arguments):
        raise Crash

    monkeypatch.setattr(sse.FrameEncoder, method, kill_process)
    echo.say("好")
    assert list_confirmations(market) == expected


def test_a_stream_that_ends_with_an_error_leaves_no_sale(open_conversation, market):
    def fail_after_text(chat):
        yield "你好"
        raise Fail("不行")

    assert not open_conversation(fail_after_text).say("好").charged
    assert list_confirmations(market) == []


def test_a_sale_that_was_stored_without_its_response_is_not_repeated(echo, market, monkeypatch):
    put = market.table.put

    def reject_response(item, **options):
        market.clock.time += 1
        if '"answer"' in item.body:
            raise Unavailable("down")
        put(item, **options)

    monkeypatch.setattr(market.table, "put", reject_response)
    assert echo.say("好").charged
    assert list_confirmations(market) == [True]


def test_a_stream_that_ends_before_the_timer_makes_no_further_write(echo, market, monkeypatch):
    callbacks = []
    market.services = msgspec.structs.replace(
        market.services, call_later=lambda _, callback: callbacks.append(callback)
    )
    assert echo.say("好").charged
    monkeypatch.setattr(market.table, "put", None)
    [callback] = callbacks
    callback()
    monkeypatch.undo()
    assert [sale["is_confirmed"] for sale in market.list_sales()["sales"]] == [True]


@pytest.mark.parametrize("agent_streams", [True, False])
@pytest.mark.parametrize("is_killed", [True, False])
def test_on_a_server_the_sale_precedes_the_first_text(
    open_conversation, market, monkeypatch, agent_streams, is_killed
):
    def answer(chat):
        yield "你好"

    def kill_process(writer, data):
        raise Crash

    market.services = msgspec.structs.replace(
        market.services, stores_sale_before_text=True, call_later=lambda *_: None
    )
    if is_killed:
        monkeypatch.setattr(RecordingResponseWriter, "write", kill_process)
    open_conversation(answer, agent_streams=agent_streams).say("好")
    assert list_confirmations(market) == [not is_killed]


def test_on_a_server_a_failed_chat_leaves_no_sale(open_conversation, market, monkeypatch):
    def decline(chat):
        raise Fail("不行")

    def kill_process(writer, data):
        raise Crash

    market.services = msgspec.structs.replace(market.services, stores_sale_before_text=True)
    monkeypatch.setattr(RecordingResponseWriter, "write", kill_process)
    open_conversation(decline).say("好")
    assert list_confirmations(market) == []
