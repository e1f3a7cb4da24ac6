"""Each runId executes once, and a repeat gets its stored response."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from purvey.engine.ports import Unavailable, Unconfirmed
from tests.slashx.assertions import assert_refunded, both_modes


@both_modes
def test_a_repeated_run_id_replays_its_response(echo, received_chats, stream):
    echo.stream = stream
    request = echo.build_request("你好")
    first = echo.send_request(request)
    retry = request | {
        "traceId": "0" * 8 + request["traceId"][8:],
        "extensions": echo.build_request("")["extensions"],
    }

    replayed = echo.send_request(retry)

    assert (replayed.text, replayed.streamed, replayed.charged, len(received_chats)) == (
        first.text,
        stream,
        True,
        1,
    )


def test_a_streamed_response_is_replayed_as_json_to_a_non_streaming_client(echo):
    request = echo.build_request("你好")
    echo.send_request(request)

    replayed = echo.send_request(request | {"client": {}})

    assert (replayed.text, replayed.streamed) == ("你说：你好", False)


def test_a_failure_is_replayed_too(open_conversation, received_chats):
    conversation = open_conversation(lambda chat: received_chats.append(chat) or 1 / 0)
    request = conversation.build_request("好")

    assert [conversation.send_request(request).error_code for _ in range(2)] == ["INTERNAL_ERROR"] * 2
    assert len(received_chats) == 1


def test_a_run_id_reused_by_another_request_is_rejected_and_leaks_nothing(echo, received_chats):
    request = echo.build_request("我的地址")
    echo.send_request(request)

    for other in ({"userId": "别人"}, {"input": {"text": "别的"}}):
        run = echo.send_request(request | other)
        assert (run.error_code, run.text) == ("HTTP_409", "")
    assert len(received_chats) == 1


def test_a_large_response_is_replayed_from_the_bucket_and_expires_after_a_day(
    open_conversation, market, received_chats
):
    conversation = open_conversation(lambda chat: received_chats.append(chat) or "长" * 500_000)
    request = conversation.build_request("好")
    conversation.send_request(request)

    assert conversation.send_request(request).text == "长" * 500_000
    assert [key.split("/")[0] for key in market.bucket.objects] == ["chats"]
    assert len(received_chats) == 1

    market.run(days=1)
    assert conversation.send_request(request).charged
    assert len(received_chats) == 2


def test_concurrent_duplicates_wait_for_the_first_response(open_conversation, market, received_chats):
    started, waiting = threading.Event(), threading.Event()
    market.clock.sleep = lambda seconds: waiting.set() or time.sleep(0.005)

    def agent(chat):
        received_chats.append(chat)
        started.set()
        waiting.wait(30)
        yield "只答一次"

    conversation = open_conversation(agent)
    request = conversation.build_request("好")
    with ThreadPoolExecutor(8) as pool:
        first = pool.submit(conversation.send_request, request)
        started.wait(30)
        runs = [*pool.map(conversation.send_request, [request] * 7), first.result()]

    assert ({run.text for run in runs}, len(received_chats)) == ({"只答一次"}, 1)


def test_an_unconfirmed_idempotency_write_still_runs_the_agent_once(
    echo, received_chats, market, monkeypatch
):
    put, pending_errors = market.table.put, [Unconfirmed()]

    def put_then_raise_once(item, *, expected_version, entries=()):
        put(item, expected_version=expected_version, entries=entries)
        if pending_errors:
            raise pending_errors.pop()

    monkeypatch.setattr(market.table, "put", put_then_raise_once)

    assert (echo.say("好").charged, len(received_chats)) == (True, 1)


def test_a_response_that_could_not_be_stored_is_delivered_and_never_run_again(
    echo, received_chats, market, monkeypatch
):
    put = market.table.put

    def reject_updates(item, *, expected_version, entries=()):
        if expected_version:
            raise Unavailable("down")
        put(item, expected_version=expected_version, entries=entries)

    monkeypatch.setattr(market.table, "put", reject_updates)
    request = echo.build_request("好")
    assert echo.send_request(request).charged

    market.run(minutes=11)

    assert_refunded(echo.send_request(request), "RUN_INTERRUPTED")
    assert len(received_chats) == 1
