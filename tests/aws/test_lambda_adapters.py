"""The Lambda adapters for proxy events and SQS events."""

import asyncio
import base64
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse

from purvey import bootstrap
from purvey.engine.ports import HttpReply
from purvey.hosts.aws_lambda.asgi import serve_asgi
from purvey.hosts.aws_lambda.gateway import handle_proxy_event, read_request
from purvey.hosts.aws_lambda.sqs import consume_messages
from purvey.hosts.json_logging import JsonFormatter
from purvey.orders.messages import MessageBody, QueueMessage
from tests.aws.lambda_fixtures import CONTEXT, DEPLOYED_ENVIRON, decode_result_body

AWS_HOST = "abc123.execute-api.ap-east-1.amazonaws.com"


@pytest.fixture
def services():
    return bootstrap.build_services(DEPLOYED_ENVIRON)


def make_proxy_event(
    resource="/relay", path="/relay", request_path="/live/relay", host=AWS_HOST, **extra_fields
):
    context = {"path": request_path, "domainName": host}
    return {
        "resource": resource,
        "path": path,
        "httpMethod": "POST",
        "requestContext": context,
        **extra_fields,
    }


@pytest.mark.parametrize(
    ("event", "base_url", "path"),
    [
        (make_proxy_event(), f"https://{AWS_HOST}/live", "/relay"),
        (
            make_proxy_event(path="/relay/", request_path="/live/relay/"),
            f"https://{AWS_HOST}/live",
            "/relay/",
        ),
        (
            make_proxy_event(request_path="/relay", host="api.example.com"),
            "https://api.example.com",
            "/relay",
        ),
        (
            make_proxy_event(
                "/runs/{id}", "/ai/runs/r1", "/ai/runs/r1", "api.example.com", pathParameters={"id": "r1"}
            ),
            "https://api.example.com/ai",
            "/runs/r1",
        ),
        (
            make_proxy_event(
                "/desk/{proxy+}",
                "/desk/orders/o1",
                "/live/desk/orders/o1",
                pathParameters={"proxy": "orders/o1"},
            ),
            f"https://{AWS_HOST}/live",
            "/desk/orders/o1",
        ),
        (
            make_proxy_event(
                "/api/{proxy+}",
                "/api/bindings/a%2Fb",
                "/live/api/bindings/a%2Fb",
                pathParameters={"proxy": "bindings/a/b"},
            ),
            f"https://{AWS_HOST}/live",
            "/api/bindings/a%2Fb",
        ),
        (  # `sam local start-api` gives the route in place of the path
            make_proxy_event("/runs/{id}", "/runs/r1", "/runs/{id}", "127.0.0.1:3000"),
            "https://127.0.0.1:3000",
            "/runs/r1",
        ),
    ],
)
def test_base_url_is_derived_from_the_request_url(services, event, base_url, path):
    request = read_request(services, event | {"headers": {"Host": "other.example"}}, CONTEXT)
    assert (request.invocation.base_url, request.path) == (base_url, path)


def test_public_url_overrides_the_request_url(services, monkeypatch):
    monkeypatch.setenv("PURVEY_PUBLIC_URL", "https://api.example.com/")
    assert (
        read_request(services, make_proxy_event(), CONTEXT).invocation.base_url == "https://api.example.com"
    )


def test_bodies_arrive_as_their_exact_bytes_and_header_names_in_lower_case(services):
    raw = "你好".encode() + b"\xff"
    encoded = make_proxy_event(
        body=base64.b64encode(raw).decode(), isBase64Encoded=True, headers={"X-Relay-Signature": "S"}
    )
    request = read_request(services, encoded, CONTEXT)
    assert (request.body, request.headers) == (raw, {"x-relay-signature": "S"})
    assert read_request(services, make_proxy_event(body="你好"), CONTEXT).body == "你好".encode()
    assert read_request(services, make_proxy_event(body=None, headers=None), CONTEXT).body == b""


def test_a_reply_keeps_its_status_headers_and_bytes(services):
    reply = HttpReply(429, "请稍后".encode(), {"retry-after": "3"})
    result = handle_proxy_event(services, make_proxy_event(), CONTEXT, lambda _: reply)
    assert (result["statusCode"], result["headers"]["retry-after"]) == (429, "3")
    assert decode_result_body(result) == reply.body


def raise_with_customer_data(*_):
    raise ValueError("张三" + "13800001234")


async def failing_app(scope, receive, send):
    raise_with_customer_data()


@pytest.mark.parametrize("host", ["plain", "asgi"])
def test_an_unexpected_error_is_a_500_that_is_counted_and_quotes_nothing(services, host, caplog, capsys):
    if host == "plain":
        result = handle_proxy_event(services, make_proxy_event(), CONTEXT, raise_with_customer_data)
    else:
        result = serve_asgi(services, failing_app, make_proxy_event(), CONTEXT)
    assert result["statusCode"] == 500
    lines = "".join(JsonFormatter().format(record) for record in caplog.records)
    assert "ValueError" in lines
    assert "张三13800001234" not in lines + decode_result_body(result).decode()
    assert json.loads(capsys.readouterr().out)["HandlerErrors"] == [1]


def test_an_asgi_app_gets_its_invocation_and_survives_the_suppliers_asyncio_run(services):
    async def app(scope, receive, send):
        await JSONResponse([scope["path"], scope["purvey.invocation"].base_url, "好"])(scope, receive, send)

    def serve_twice():
        event = make_proxy_event("/desk", "/ai/desk", "/ai/desk", "api.example.com")
        serve_asgi(services, app, event, CONTEXT)
        asyncio.run(asyncio.sleep(0))
        return serve_asgi(services, app, event, CONTEXT)

    with ThreadPoolExecutor() as pool:
        result = pool.submit(serve_twice).result()
    assert result["isBase64Encoded"]
    assert json.loads(decode_result_body(result)) == ["/desk", "https://api.example.com/ai", "好"]


def receive_records(stack, queue):
    url = stack.resources[queue]
    messages = stack.emulator.get_client("sqs").receive_message(QueueUrl=url).get("Messages", [])
    source = f"arn:aws:sqs:us-east-1:000000000000:{url.rpartition('/')[2]}"
    return [
        {
            "messageId": m["MessageId"],
            "receiptHandle": m["ReceiptHandle"],
            "body": m["Body"],
            "eventSourceARN": source,
        }
        for m in messages
    ]


@pytest.mark.parametrize(("name", "queue"), [("callbacks", "CallbackQueue"), ("notices", "NoticeQueue")])
def test_a_retried_message_is_redelivered_by_its_own_queue_after_the_backoff(active_stack, name, queue):
    services = bootstrap.get_services()
    services.queues.send_messages([QueueMessage(name, MessageBody("ord_1", destination="relay"))])
    (record,) = receive_records(active_stack, queue)
    assert receive_records(active_stack, queue) == []
    result = consume_messages(services, {"Records": [record]}, CONTEXT, lambda *_: 0)
    assert result == {"batchItemFailures": [{"itemIdentifier": record["messageId"]}]}
    assert [redelivered["messageId"] for redelivered in receive_records(active_stack, queue)] == [
        record["messageId"]
    ]


def test_only_unprocessed_messages_are_reported_as_batch_failures(services):
    bodies = {"done": '{"order_id":"好"}', "garbled": "不是 JSON", "crashes": '{"order_id":"坏"}'}
    event = {"Records": [{"messageId": name, "body": body} for name, body in bodies.items()]}
    result = consume_messages(
        services,
        event,
        CONTEXT,
        lambda message, _: None if message.order_id == "好" else raise_with_customer_data(),
    )
    assert [failure["itemIdentifier"] for failure in result["batchItemFailures"]] == ["garbled", "crashes"]


@pytest.mark.parametrize("name", ["cookie", "Cookie"])
def test_cookies_that_http2_sent_as_separate_headers_all_arrive(services, name):
    async def app(scope, receive, send):
        await JSONResponse(Request(scope).cookies)(scope, receive, send)

    cookies = ["Hm_lvt=1,2", "purvey_desk=abc", "theme=dark"]
    event = make_proxy_event(headers={name: cookies[-1]}, multiValueHeaders={name: cookies})
    with ThreadPoolExecutor() as pool:
        result = pool.submit(serve_asgi, services, app, event, CONTEXT).result()
    assert json.loads(decode_result_body(result)) == {"Hm_lvt": "1,2", "purvey_desk": "abc", "theme": "dark"}
