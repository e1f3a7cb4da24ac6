import ast
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest

from purvey.testing import fake_relay
from purvey.testing.fake_relay.client import CallbackSetupError, connect_relay
from purvey.testing.fake_relay.endpoint import Endpoint, SupplierResponse
from purvey.testing.fake_relay.json_types import decode_json, encode_json
from purvey.testing.fake_relay.order import RelayOrder
from purvey.testing.fake_relay.receiver import Receiver, serve_in_thread
from purvey.testing.fake_relay.schemas import find_response_issues
from purvey.testing.fake_relay.signature import create_signature, find_signature_error
from purvey_cli import checker
from tests.checker.stub_supplier import SECRET, URL, VirtualClock

ORDER_ID = "ord_01JBK9P3R5W2YQ"
RESULT = {"output": {"data": {"说明": "好了"}}}
PROPOSAL = {"proposal_id": "甲", "title": "报价", "content": {"data": {}}}
VECTOR_BODY = (
    '{"type":"completed","rsp":"1.0","order_id":"ord_01JBK9P3R5W2YQ","event_id":"evt_7781",'
    '"occurred_at":1761058800,"output":{"data":{"article_url":"https://mp.example.com/s/abc"},'
    '"parts":[{"type":"link","url":"https://mp.example.com/s/abc","title":"查看已发布文章"}]}}'
).encode()
VECTOR_DIGEST = "60f6a93ae6b300db591e89b25844fe7c8db8c9726f34c82ee0121a16124420da"


def test_checker_and_fake_relay_import_no_server_code():
    imported = {
        getattr(node, "module", None) or node.names[0].name
        for package in (checker, fake_relay)
        for path in Path(package.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Import | ast.ImportFrom)
    }

    core_modules = {".".join(name.split(".")[:3]) for name in imported if name.split(".")[0] == "purvey"}
    assert core_modules == {"purvey.testing.fake_relay", "purvey.testing.fake_slashx"}


def test_market_imports_neither_botocore_nor_the_cli_extra():
    code = "import sys; from purvey.testing import Market; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    forbidden = {"botocore", "purvey.bootstrap", "purvey_cli", "jsonschema", "rfc3986_validator", "uvicorn"}

    assert forbidden & set(modules.split()) == set()


@pytest.mark.parametrize(
    ("header", "age", "good"),
    [
        (f"t=1761058800,v1={VECTOR_DIGEST}", 300, True),
        (f"t=1761058800,v1={VECTOR_DIGEST}", 301, False),
        (f"t=1761058800,v1={VECTOR_DIGEST}", -301, False),
        (f"t=1, t = 1761058800 ,v0=x,v1={'0' * 64},v1={VECTOR_DIGEST}", 0, True),
        (f"t=1761058800,v1={VECTOR_DIGEST.upper()}", 0, False),
        (f"t=1761058800,v1={VECTOR_DIGEST},v1=ab", 0, False),
        (f"t=1761058800,v1={VECTOR_DIGEST},", 0, False),
        (f"v1={VECTOR_DIGEST}", 0, False),
        (create_signature("", VECTOR_BODY, 1761058800), 0, False),
    ],
)
def test_signature_verification_follows_specification(header, age, good):
    error = find_signature_error(["", "whsec_example_do_not_use"], VECTOR_BODY, header, 1761058800 + age)

    assert (error is None) == good


@pytest.mark.parametrize(
    ("part", "valid"),
    [
        ({"type": "text", "text": "😀" * 200_000, "later": 1}, True),
        ({"type": "markdown", "text": "字" * 200_001}, False),
        ({"type": "image", "base64": "AA==", "mime": "image/png"}, True),
        ({"type": "image", "base64": "AA=="}, False),
        ({"type": "image", "url": "https://a.test/a", "base64": "AA==", "mime": "image/png"}, False),
        ({"type": "file", "url": "https://a.test/%E6%8A%A5", "name": "报", "size": 5.0}, True),
        ({"type": "file", "url": "https://a.test/a", "name": "报", "size": True}, False),
        ({"type": "link", "url": "https://a.test/报", "title": "看"}, False),
        ({"type": "link", "url": "https://a.test/\n", "title": "看"}, False),
        ({"type": "link", "url": "/a", "title": "看"}, False),
        ({"type": "json", "value": None}, True),
        ({"type": "json"}, False),
        ({"type": ["video"]}, False),
    ],
)
def test_parts_are_validated_as_json_not_as_python(part, valid):
    response = {"status": "completed", "output": {"data": {}, "parts": [part]}}

    assert (find_response_issues("task.poll", response) == []) == valid


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (httpx.Response(302, headers={"Location": URL}), "HTTP 302"),
        (httpx.Response(201, json={"status": "cancelled"}), "HTTP 201"),
        (httpx.Response(403), "check the secret"),
        (httpx.Response(200, text="<html>"), "not JSON"),
        (httpx.Response(200, text='{"status": "cancelled", "x": NaN}'), "not JSON"),
        (httpx.Response(200, text="[" * 100_000), "not JSON"),
        (httpx.Response(200, json=[]), "JSON object"),
        (httpx.Response(200, json={"status": "pending"}), "cancelled or cancel_failed or failed"),
    ],
)
def test_an_unusable_reply_is_described_and_has_no_status(reply, cause):
    response = Endpoint(URL, SECRET, transport=httpx.MockTransport(lambda _: reply)).send_envelope(
        {"type": "task.cancel"}
    )

    assert response.status is None
    assert cause in str(response)


def test_timeout_applies_to_slowly_streamed_response():
    clock = VirtualClock()
    slow_stream = (clock.sleep(1) or b" " for _ in range(1000))
    transport = httpx.MockTransport(lambda _: httpx.Response(200, content=slow_stream))

    response = Endpoint(URL, SECRET, timeout_seconds=5, transport=transport, clock=clock).send_envelope(
        {"type": "ping"}
    )

    assert (response.protocol_error, response.duration_ms) == (f"no reply from {URL} within 5 s", 6000)


def encode_event(type, event_id="e1", order_id=ORDER_ID, **fields):
    head = {"type": type, "rsp": "1.0", "order_id": order_id, "event_id": event_id}
    return encode_json(head | {"occurred_at": 1_800_000_000} | fields)


def create_receiver(order=None):
    clock = VirtualClock()
    receiver = Receiver([SECRET], accept_unknown_orders=order is None, clock=clock)
    if order:
        receiver.register_order(order)

    def post(body):
        reply = receiver.handle_callback(ORDER_ID, body, create_signature(SECRET, body, clock.now))
        content = decode_json(reply.body)
        return reply.status_code, content.get("error", {}).get("code") or content.get("duplicate")

    return receiver, post


@pytest.mark.parametrize(
    ("mode", "bodies", "last_reply"),
    [
        ("async", [b"{"], (422, "invalid_event")),
        ("async", [b" " * (2**20 + 1)], (413, "too_large")),
        ("async", [encode_event("completed", order_id="ord_0000000000", **RESULT)], (422, "order_mismatch")),
        ("async", [encode_event("completed", **RESULT)] * 2, (200, True)),
        (
            "async",
            [encode_event("completed", **RESULT), encode_event("completed", "e2", **RESULT)],
            (409, "terminal"),
        ),
        (
            "async",
            [encode_event("completed", **RESULT), encode_event("order.dispute", reason="多扣了")],
            (200, None),
        ),
        ("async", [encode_event("proposal.add", proposal=PROPOSAL)], (422, "mode_mismatch")),
        ("async", [encode_event("cancel_failed")], (422, "invalid_transition")),
        ("async_multi", [encode_event("proposal.withdraw", proposal_id="甲")], (422, "unknown_proposal")),
        ("async_multi", [encode_event("completed", **RESULT)] * 2, (422, "selection_required")),
        (
            "async_multi",
            [
                encode_event("proposal.add", proposal=PROPOSAL),
                encode_event("proposal.add", "e2", proposal=PROPOSAL | {"title": "改"}),
            ],
            (409, "proposal_exists"),
        ),
    ],
)
def test_receiver_responses_match_relay_documentation(mode, bodies, last_reply):
    _, post = create_receiver(RelayOrder(ORDER_ID, mode))

    assert [post(body) for body in bodies][-1] == last_reply


def test_rejected_event_is_revalidated_after_state_change():
    order = RelayOrder(ORDER_ID, "async_multi")
    _, post = create_receiver(order)
    post(encode_event("proposal.add", proposal=PROPOSAL))
    post(encode_event("completed", **RESULT))

    order.apply_select_response("甲", SupplierResponse(200, 0, {"status": "selected"}))

    assert (post(encode_event("completed", **RESULT)), order.status) == ((200, None), "completed")


def test_poll_omitting_selected_proposal_withdraws_it_permanently():
    order = RelayOrder(ORDER_ID, "async_multi")
    listing = SupplierResponse(200, 0, {"status": "proposals", "proposals": [PROPOSAL]})
    order.apply_poll_response(listing)
    order.apply_select_response("甲", SupplierResponse(200, 0, {"status": "selected"}))

    order.apply_poll_response(SupplierResponse(200, 0, {"status": "proposals", "proposals": []}))
    order.apply_poll_response(listing)

    assert (order.selected_id, order.valid_proposals, order.status) == (None, [], "awaiting_selection")


def test_callbacks_for_unknown_order_are_accepted_after_outage():
    receiver, post = create_receiver()
    receiver.fail_next_callbacks(2)

    statuses = [post(encode_event("completed", **RESULT))[0] for _ in range(3)]

    assert statuses == [503, 503, 200]
    assert [
        callback.result.outcome for order in receiver.orders.values() for callback in order.callbacks
    ] == [
        "outage",
        "outage",
        "applied",
    ]


def test_callbacks_over_limit_are_counted_but_not_stored():
    order = RelayOrder(ORDER_ID, "async")
    receiver, post = create_receiver(order)

    for _ in range(300):
        receiver.handle_callback(ORDER_ID, b"{}", None)
        post(b"{}")

    assert order.outcome_counts == {"bad signature": 300, "invalid": 300}
    assert [callback.result.outcome for callback in order.callbacks].count("bad signature") == 5
    assert len(order.callbacks) == 200


def test_claimed_order_callbacks_are_forwarded_while_claimant_runs():
    shared = Receiver([SECRET], accept_unknown_orders=True)
    with (
        serve_in_thread(shared) as port,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http,
    ):
        with connect_relay(URL, SECRET, via=str(http.base_url)) as relay:
            order = relay.create_order("async_multi")
            body = encode_event("completed", order_id=order.id, **RESULT)
            request = {
                "content": body,
                "headers": {"X-Relay-Signature": create_signature(SECRET, body, time.time())},
            }
            during = http.post(f"/v1/callbacks/{order.id}", **request)
        after = http.post(f"/v1/callbacks/{order.id}", **request)
        unrouted_responses = [http.get(f"/v1/callbacks/{order.id}"), http.post("/v1/callbacks")]
        with (
            connect_relay(URL, "whsec_other", via=str(http.base_url)) as relay,
            pytest.raises(CallbackSetupError),
        ):
            relay.create_order("async")

    assert (during.status_code, during.json()["error"]["code"]) == (422, "selection_required")
    assert after.json() == {"ok": True, "status": "completed"}
    assert [unrouted_response.json()["error"]["code"] for unrouted_response in unrouted_responses] == [
        "method_not_allowed",
        "not_found",
    ]
