"""An action sold in chat."""

import json
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import msgspec
import pytest
from pydantic import BaseModel, Field

from purvey import Fail, File, Image, Link, Markdown, Result, Retry, Supplier
from purvey.backends import Desk
from purvey.engine.ports import HttpReply
from purvey.hosts.aws_lambda.gateway import read_request
from purvey.markets.slashx import handler
from purvey.markets.slashx.response_writer import ClientDisconnectedError
from purvey.testing import Market
from purvey.testing.chat import Conversation, RecordingResponseWriter
from tests.sample_supplier import get_only_order
from tests.slashx.runtime_api import build_proxy_event

ASYNC = {"mode": "async", "risk": "medium", "timeout": timedelta(hours=2)}


class Article(BaseModel):
    body: str = Field(min_length=1, title="正文")


class Published(BaseModel):
    url: str = Field(title="文章地址")
    words: int = Field(description="字数")


PUBLISHED = Published(url="https://blog.test/1", words=4)
DELIVERED = "- **文章地址**：[https://blog.test/1](https://blog.test/1)\n- **字数**：4"


def map_article(chat):
    return Article(body=chat.text)


@pytest.fixture
def action_calls():
    return []


@pytest.fixture
def publisher(app, market, action_calls):
    """The action is cancellable for 10 s, then committed for the number of seconds in the message text."""

    @app.action(title="发布文章", steps=True, **ASYNC)
    def publish(order, article: Article) -> Published:
        order.progress(0.25)
        order.sleep("draft", timedelta(seconds=10))
        order.once("publish", lambda: action_calls.append(article.body))
        order.sleep("review", timedelta(seconds=int(article.body) if article.body.isdigit() else 1))
        return PUBLISHED

    publish.chat(name="publisher")(map_article)
    return Conversation(market, "publisher", wait=False)


def register_chat_action(app, market, function, mapping=map_article, options=ASYNC, **settings):
    app.action(name="sold", title="发布", input=Article, output=Published, **options)(function).chat(
        name="sold"
    )(mapping)
    return Conversation(market, "sold", **settings)


def test_a_long_run_is_accepted_as_json_then_polled_to_its_result(publisher, action_calls):
    publisher.callback_url = None
    progress = []

    run = publisher.say("春日随笔", on_progress=progress.append)

    assert (run.streamed, run.response["runStatus"], run.response["messages"]) == (False, "running", [])
    assert run.poll_url == run.cancel_url and run.poll_url.startswith("https://supplier.test/runs/")
    assert run.poll().response["nextPoll"] == {"afterMs": 2000, "url": run.poll_url}
    run.wait()
    assert (run.charged, run.text, run.protocol_violations, run.called_back) == (True, DELIVERED, [], False)
    assert (progress, action_calls) == ([0.25], ["春日随笔"])


def test_one_action_is_sold_on_both_markets(publisher, market, action_calls):
    run, order = publisher.say("来自聊天"), market.order("publish", body="来自 Relay")

    market.run()

    assert (run.text, order.output["url"]) == (DELIVERED, PUBLISHED.url)
    assert sorted(action_calls) == ["来自 Relay", "来自聊天"]


@pytest.fixture
def callbacks(publisher, market):
    """Records callbacks in `posts`. Responds with the queued `replies`, then with HTTP 200."""
    received = SimpleNamespace(posts=[], replies=[])

    def receive(url, body, headers):
        received.posts.append((body, headers))
        return received.replies.pop(0) if received.replies else HttpReply(200, b"")

    market.http.receivers[""] = market.http.receivers[publisher.callback_url] = receive
    return received


def send_with_async_extension(conversation, **overrides):
    request = conversation.build_request("春日随笔")
    request["extensions"]["slashxAsync"] |= overrides
    return conversation.send_request(request)


def test_callback_and_poll_give_the_same_bytes(publisher, market, callbacks):
    run = publisher.say("春日随笔")
    market.run()

    ((body, headers),) = callbacks.posts
    assert headers["x-slashx-callback-token"] == run.request["extensions"]["slashxAsync"]["callbackToken"]
    assert publisher.client.get(run.poll_url, headers=publisher.build_headers(None)).content == body
    assert json.loads(body)["runId"] == run.request["runId"]


def test_the_callback_uses_its_own_run_id_and_idempotency_key_when_given(publisher, market, callbacks):
    other = "11111111-2222-4333-8444-555555555555"
    send_with_async_extension(publisher, callbackRunId=other, idempotencyKey="key-1")
    market.run()

    ((body, headers),) = callbacks.posts
    assert (json.loads(body)["runId"], headers["idempotency-key"]) == (other, "key-1")


@pytest.mark.parametrize(
    ("statuses", "expected_posts"), [([503, 429, 500], 4), ([401], 1), ([409], 1), ([302], 1)]
)
def test_only_transient_callback_errors_are_retried_and_none_fails_the_run(
    publisher, market, callbacks, statuses, expected_posts
):
    callbacks.replies += [
        HttpReply(status, b"", {"location": "https://slashx.test/x"}) for status in statuses
    ]
    run = publisher.say("春日随笔")
    market.run()

    assert (len(callbacks.posts), market.queues.dead_letters) == (expected_posts, [])
    assert run.poll().charged


@pytest.mark.parametrize(
    "format_expiry", [int, lambda at: at * 1000, lambda at: datetime.fromtimestamp(at, UTC).isoformat()]
)
@pytest.mark.parametrize(("lifetime_seconds", "expected_posts"), [(5, 0), (500, 1)])
def test_an_expired_token_is_not_used_and_polling_continues(
    publisher, market, callbacks, format_expiry, lifetime_seconds, expected_posts
):
    run = send_with_async_extension(
        publisher, callbackExpiresAt=format_expiry(market.clock.now() + lifetime_seconds)
    )
    market.run()

    assert len(callbacks.posts) == expected_posts
    assert run.poll().charged


@pytest.mark.parametrize(
    "overrides",
    [
        {"callbackUrl": "https://other.test/cb"},
        {"callbackUrl": "https://slashx.test.other.test/cb"},
        {"callbackUrl": "https://slashx.test@other.test/cb"},
        {"callbackUrl": "https://other.test\\@slashx.test/cb"},
        {"callbackUrl": "http://slashx.test/cb"},
        {"callbackUrl": "https://[slashx.test/cb"},
        {"callbackUrl": ["https://slashx.test/cb"]},
        {"callbackToken": "a\r\nx-other: 1"},
        {"callbackToken": None},
    ],
)
def test_only_an_allowlisted_https_host_is_called_back(publisher, market, callbacks, overrides):
    run = send_with_async_extension(publisher, **overrides)
    market.run()

    assert callbacks.posts == []
    assert run.poll().charged


def test_a_callback_is_retried_until_slashx_can_be_reached(publisher, market):
    receivers, market.http.receivers = market.http.receivers, {}
    run = publisher.say("春日随笔")
    market.run(minutes=30)
    assert not run.called_back

    market.http.receivers = receivers
    market.run(hours=2)

    assert (run.called_back, run.text) == (True, DELIVERED)


def test_the_callback_token_is_stored_only_in_the_reply_context(publisher, market, callbacks, get_log_text):
    callbacks.replies.append(HttpReply(503, b""))
    run = send_with_async_extension(publisher, callbackToken="secret-token")
    market.run()

    assert len(callbacks.posts) == 2
    rest = msgspec.json.encode(msgspec.structs.replace(get_only_order(market), waiting_requests=[])).decode()
    assert "secret-token" not in get_log_text() + rest + str(run.poll().response)


def test_a_duplicate_request_returns_the_same_order_and_later_its_result(publisher, market, action_calls):
    request = publisher.build_request("春日随笔")
    first, second = publisher.send_request(request), publisher.send_request(request)
    market.run()

    assert second.poll_url == first.poll_url
    assert (publisher.send_request(request).text, action_calls) == (DELIVERED, ["春日随笔"])
    assert publisher.send_request(request | {"userId": "别人"}).error_code == "HTTP_409"


def test_a_duplicate_request_returns_the_order_even_if_the_mapping_now_fails(app, market):
    inputs = [Article(body="只有一次")]
    conversation = register_chat_action(
        app, market, lambda order, article: PUBLISHED, lambda chat: inputs.pop()
    )
    request = conversation.build_request("好")

    assert [conversation.send_request(request).text for _ in range(2)] == [DELIVERED] * 2


def test_a_cancel_before_commit_stops_the_action_and_is_idempotent(publisher, market, action_calls):
    run = publisher.say("春日随笔").cancel()
    market.run()

    assert (run.status, run.charged, run.protocol_violations, action_calls) == ("cancelled", False, [], [])
    assert (
        publisher.client.delete(run.cancel_url, headers=publisher.build_headers(None)).json() == run.response
    )


def test_a_committed_run_is_never_reported_as_cancelled(publisher, market):
    run = publisher.say("100")
    market.run(seconds=20)

    assert run.cancel().status == "running"
    assert run.wait().charged
    again = publisher.client.delete(run.cancel_url, headers=publisher.build_headers(None))
    assert again.json()["runStatus"] == "success"


@pytest.mark.parametrize("method", ["GET", "DELETE"])
def test_a_run_needs_the_token_and_its_unguessable_id_but_no_signature(publisher, market, method):
    market.secrets["SLASHX_SIGNING_SECRET"] = publisher.signing_secret = "密钥"
    run = publisher.say("春日随笔")
    base, task_id, _ = run.poll_url.rsplit("-", 2)

    def get_status(url, headers):
        return publisher.client.request(method, url, headers=headers).status_code

    assert get_status(run.poll_url, {}) == 401
    for url in (base, f"{base}-{'0' * 32}-0", f"{base}-{task_id}-1", f"{base}-{task_id}-零"):
        assert get_status(url, publisher.build_headers(None)) == 404
    assert get_only_order(market).state == "working"
    assert get_status(run.poll_url, publisher.build_headers(None)) == 200


@pytest.mark.parametrize(
    ("domain", "prefix"), [("abc.execute-api.test", "/live"), ("api.shop.test", "/v1"), ("shop.test", "")]
)
def test_poll_urls_keep_the_origin_and_stage_that_were_called(publisher, market, domain, prefix):
    services = msgspec.structs.replace(
        market.services, settings=msgspec.structs.replace(market.services.settings, local=False)
    )
    body = json.dumps(publisher.build_request("好")).encode()
    event = build_proxy_event("publisher", body, publisher.build_headers(body), domain=domain, prefix=prefix)
    request = read_request(services, event, SimpleNamespace(get_remaining_time_in_millis=lambda: 29_000))
    sent = RecordingResponseWriter()

    handler.handle_request(services, "POST", request.path, request.headers, body, request.invocation, sent)

    assert json.loads(sent.chunks[0])["nextPoll"]["url"].startswith(f"https://{domain}{prefix}/runs/sx_")


def test_a_failed_action_is_refunded_with_its_message(app, market):
    def fail_order(order, article):
        raise Fail("栏目已关闭")

    run = register_chat_action(app, market, fail_order).say("春日随笔")

    assert (run.charged, run.error_message, run.called_back) == (False, "栏目已关闭", True)


@pytest.mark.parametrize(
    ("mapping", "text", "code", "message"),
    [
        (map_article, "", "INVALID_INPUT", "正文"),
        (map_article, "长" * 90_000, "INVALID_INPUT", "256 KB"),
        (lambda chat: chat.text, "好", "INTERNAL_ERROR", "服务出错了"),
        (lambda chat: {}["密钥"], "好", "INTERNAL_ERROR", "服务出错了"),
    ],
    ids=["invalid", "too long", "wrong type", "raises"],
)
def test_a_message_without_valid_input_is_refunded_and_stores_nothing(
    app, market, mapping, text, code, message
):
    run = register_chat_action(app, market, lambda order, article: PUBLISHED, mapping).say(text)

    assert (run.http_status, run.error_code, market.table.items) == (200, code, {})
    assert message in run.error_message


@pytest.mark.parametrize("account", ["青禾", None])
def test_an_action_that_needs_an_account_runs_only_if_the_mapping_names_one(action_calls, account):
    app = Supplier("青禾", "写作", ["content"], binding_url="https://shop.test/bind")

    async def mapping(chat):
        return map_article(chat), account

    run = register_chat_action(
        app, Market(app), lambda order, article: action_calls.append(order.account) or PUBLISHED, mapping
    ).say("好")

    assert (run.error_code, action_calls) == ((None, ["青禾"]) if account else ("UNAUTHORIZED", []))


def test_result_parts_are_rendered_and_file_urls_do_not_expire(app, market):
    def deliver(order, article):
        parts = [
            "*原样*",
            Markdown("**加粗**"),
            Link("https://blog.test/1", "去看看"),
            {"type": "json", "value": {"篇": 1}},
            Image("https://cdn.test/cover", "封面"),
            File("https://cdn.test/a.mp3", "朗读.mp3"),
            order.attach("稿件.txt", "正文".encode()),
        ]
        return Result(PUBLISHED, parts)

    run = register_chat_action(app, market, deliver).say("好")

    assert run.text.split("\n\n") == [
        r"\*原样\*",
        "**加粗**",
        "[去看看](https://blog.test/1)",
        '```json\n{\n  "篇": 1\n}\n```',
        DELIVERED,
    ]
    assert [file["fileName"] for file in run.files] == ["封面", "朗读.mp3", "稿件.txt"]
    assert run.files[2]["url"].startswith("https://supplier.test/files/") and "?" not in run.files[2]["url"]


def test_an_operator_can_complete_a_chat_order(app, market):
    app.add_action("write", title="代写", input=Article, output=Article, by=Desk(), **ASYNC).chat(map_article)
    run = market.chat("map_article", "写首诗", wait=False)

    run.staff.complete({"body": "床前明月光\n<疑是>地上霜"})
    market.run()

    assert run.text == "床前明月光  \n\\<疑是\\>地上霜"


@pytest.mark.parametrize("long_runs", [True, False])
def test_a_sync_action_responds_inline_and_runs_once(app, market, action_calls, long_runs):
    conversation = register_chat_action(
        app,
        market,
        lambda order, article: action_calls.append(1) or PUBLISHED,
        options={"risk": "medium"},
        long_runs=long_runs,
        wait=False,
    )
    request = conversation.build_request("好")

    runs = [conversation.send_request(request) for _ in range(2)]
    market.run()

    assert ([(run.text, run.called_back) for run in runs], action_calls) == ([(DELIVERED, False)] * 2, [1])


@pytest.mark.parametrize(("error", "code"), [(Retry(), "TEMPORARY"), (RuntimeError("密钥"), "UNFINISHED")])
def test_a_sync_action_without_a_result_is_refunded(app, market, error, code):
    def raise_error(order, article):
        raise error

    run = register_chat_action(app, market, raise_error, options={"risk": "medium"}, long_runs=False).say(
        "好"
    )

    assert (run.charged, run.error_code) == (False, code)


@pytest.mark.parametrize(("text", "streamed"), [("1", False), ("100", True)])
def test_without_slashx_async_the_result_comes_inline(publisher, text, streamed):
    publisher.long_runs = False

    run = publisher.say(text)

    assert (run.charged, run.text, run.streamed) == (True, DELIVERED, streamed)


@pytest.mark.parametrize("stream", [True, False])
def test_an_inline_run_that_times_out_is_refunded_and_cancelled(app, market, stream):
    app.add_action("write", title="代写", input=Article, output=Article, by=Desk(), **ASYNC).chat(map_article)
    started_at = market.clock.now()

    run = market.chat("map_article", "写首诗", long_runs=False, stream=stream)

    assert (run.status, run.error_code, get_only_order(market).state) == ("error", "TIMEOUT", "cancelled")
    assert run.streamed or (run.response["runStatus"] == "error" and market.clock.now() - started_at < 60)


def test_a_committed_inline_run_that_times_out_is_refunded_with_its_order_id(publisher, market, action_calls):
    publisher.long_runs = False

    run = publisher.say("1000")
    market.run()

    assert (run.charged, run.error_code, action_calls) == (False, "UNFINISHED", ["1000"])
    assert get_only_order(market).id in run.error_message


def test_client_disconnect_during_an_inline_run_cancels_its_order(app, market):
    class DisconnectedWriter(RecordingResponseWriter):
        def write(self, data):
            raise ClientDisconnectedError

    app.add_action("write", title="代写", input=Article, output=Article, by=Desk(), **ASYNC).chat(map_article)
    slashx = Conversation(market, "map_article", long_runs=False)
    body = json.dumps(slashx.build_request("好")).encode()

    handler.handle_request(
        market.services,
        "POST",
        "/slashx/map_article",
        slashx.build_headers(body),
        body,
        market.invocation(600),
        DisconnectedWriter(),
    )

    assert get_only_order(market).cancel.reason == "user_cancelled"
