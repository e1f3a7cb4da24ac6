"""Properties of each parser for arbitrary bytes. Hypothesis and atheris both call these.

The oracles are Python's `json` and the fake platforms, which share no code with the parsers.
"""

import hmac
import json
import re
import time
from contextlib import nullcontext
from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import patch

from pydantic import BaseModel, ConfigDict

from purvey import Chat, Fail, Reply, Supplier
from purvey.backends import BackendError, transport
from purvey.backends.streams import ResponseBody
from purvey.markets.relay import handler
from purvey.markets.slashx import envelopes, request
from purvey.markets.slashx import handler as slashx
from purvey.supplier import json_text
from purvey.supplier.json_text import replace_lone_surrogates
from purvey.testing import Market
from purvey.testing.chat import RecordingResponseWriter
from purvey.testing.fake_relay import signature
from purvey.testing.fake_relay.schemas import find_response_issues
from purvey.testing.slashx_schemas import find_schema_violations
from tests.backends.stub_server import BACKENDS

NOW = 1_761_055_200
SECRET, TOKEN = "whsec_fuzz", "fuzz-token"
PING = b'{"type":"ping","rsp":"1.0","issued_at":1761055200,"challenge":"0123456789abcdef"}'
CHAT = b'{"input":{"text":"hi"}}'
NOT_JSON = object()
ENVELOPE_TYPES = ("ping", "action.invoke", "task.poll", "task.cancel", "proposal.select", "binding.verify")


class Anything(BaseModel):
    model_config = ConfigDict(extra="allow")


class Answer(BaseModel):
    text: str


received_chats = []
app = Supplier("小店", "什么都接", ["content"], binding_url="https://shop.test/bind")
app.chat("listen")(lambda chat: received_chats.append(chat) or "好")


@app.action(title="办事", readonly=True, mode="async", timeout=timedelta(hours=1), needs_account=False)
def job(order, input: Anything) -> Anything:
    return input


def create_market(**secrets):
    received_chats.clear()
    market = Market(app, {"RELAY_SECRET": SECRET, "SLASHX_BOT_TOKEN": TOKEN, **secrets})
    market.clock.time, market.now = NOW, market.clock.now  # disables resynchronization with real time
    return market


def parse_with_stdlib(data, encoding="utf-8", **hooks):
    try:
        return json.loads(data.decode(encoding), parse_constant=int, **hooks)  # int("NaN") raises
    except (ValueError, RecursionError):
        return NOT_JSON


def normalize_surrogates(value):
    """Replace each lone surrogate with U+FFFD."""
    return json.loads(re.sub("[\ud800-\udfff]", "\ufffd", json.dumps(value, ensure_ascii=False)))


def reserialize_json(value):
    """Serialize `value` with different whitespace, escapes and key order."""
    return json.dumps(value, indent=1, sort_keys=True).encode()


def send_to_relay(market, body, header=None):
    header = signature.create_signature(SECRET, body, NOW) if header is None else header
    reply = handler.handle_request(market.services, body, header, market.invocation())
    return reply.status, json.loads(reply.body)


def send_to_slashx(market, body, headers=None):
    recorder, headers = (
        RecordingResponseWriter(),
        headers or {"authorization": f"Bearer {TOKEN}", "x-slashx-run-id": "run"},
    )
    slashx.handle_request(
        market.services, "POST", "/slashx/listen/json", headers, body, market.invocation(), recorder
    )
    response = json.loads(b"".join(recorder.chunks))
    assert find_schema_violations(response) == []
    return recorder.status, response


def check_relay_signature(data):
    """A header is accepted exactly when Relay accepts it. "@" stands for the correct digest."""
    header = data.decode("latin-1")
    timestamps = re.findall(r"t\s*=\s*([0-9]{1,12})", header)
    header = header.replace(
        "@", signature.compute_digest(SECRET, PING, int(timestamps[-1]) if timestamps else NOW)
    )
    status, _ = send_to_relay(create_market(), PING, header)
    if not any(timestamp.startswith("0") for timestamp in timestamps):  # RSP leaves leading zeros unspecified
        assert status == (401 if signature.find_signature_error([SECRET], PING, header, NOW) else 200)


def check_slashx_signature(data):
    """Three lines: authorization, timestamp, signature. The agent runs exactly when all are valid."""
    bearer, timestamp, signature = [*data.decode("latin-1").split("\n", 2), "", ""][:3]
    expected_digest = hmac.new(SECRET.encode(), timestamp.encode() + b"." + CHAT, "sha256").hexdigest()
    signature = signature.replace("@", expected_digest)
    headers = {"authorization": bearer, "x-slashx-timestamp": timestamp, "x-slashx-signature": signature}
    status, _ = send_to_slashx(create_market(SLASHX_SIGNING_SECRET=SECRET), CHAT, headers)
    is_valid = (
        re.fullmatch(rf"(?i:bearer) \s*{TOKEN}\s*", bearer)
        and signature.lower() in (expected_digest, f"sha256={expected_digest}")
        and (
            timestamp.isascii()
            and timestamp.isdigit()
            and len(timestamp) <= 12
            and abs(int(timestamp) - NOW) <= 300
        )
    )
    assert (status, len(received_chats)) == ((200, 1) if is_valid else (401, 0))


def check_relay_envelope(body):
    """The response is valid RSP; the input is preserved; a repeat in any serialization changes nothing."""
    market, parsed = create_market(), parse_with_stdlib(body)
    status, response = send_to_relay(market, body)
    kind = parsed.get("type") if isinstance(parsed, dict) else None
    assert status == 200
    assert find_response_issues(kind if kind in ENVELOPE_TYPES else "action.invoke", response) == []
    if response["status"] == "failed" and not market.table.items:
        return
    assert kind in ("ping", "action.invoke")
    stored, parsed = dict(market.table.items), normalize_surrogates(parsed)
    assert send_to_relay(market, body) == (200, response)
    # A field that is skipped may hold 1e999, and escapes may take a name over its limit.
    if b"Infinity" not in reserialize_json(parsed) and not json_text.find_request_violation(
        reserialize_json(parsed)
    ):
        assert send_to_relay(market, reserialize_json(parsed)) == (200, response)
    assert market.table.items == stored
    if response["status"] == "ok":
        assert response["challenge"] == parsed["challenge"]
    elif response["status"] == "accepted":
        market.run()
        (callback,) = market.callbacks
        assert callback["output"]["data"] == parsed["input"]


def check_slashx_request(body):
    """The agent runs once, on what was sent, without the callback token; or not at all, with a 400."""
    market, parsed = create_market(), parse_with_stdlib(body, "utf-8-sig")
    status, response = send_to_slashx(market, body)
    assert status in (200, 400)
    if not received_chats:
        assert not market.table.items
        assert status == 400 or parsed["event"] not in request.AGENT_EVENTS
        return
    (chat,), parsed = received_chats, normalize_surrogates(parsed)
    message = parsed["input"]
    assert chat.text == (message.get("text") or (message.get("actionClick") or {}).get("value") or "")
    assert len(chat.history) == sum(turn is not None for turn in parsed.get("history") or [])
    forwarded = chat.to_request()
    assert "slashxAsync" not in {*chat.extensions, *forwarded["extensions"]}
    if not json_text.find_request_violation(json.dumps(forwarded).encode()):
        reparsed = request.parse_request(json.dumps(forwarded).encode(), {}, chat.deadline).chat
        # `customer` and `storage` are handles that the handler attaches after parsing.
        ignored_fields = {"received": {}, "customer": None, "storage": None}
        assert reparsed.replace(**ignored_fields) == chat.replace(**ignored_fields)
    if not json_text.find_request_violation(reserialize_json(parsed)):
        assert send_to_slashx(market, reserialize_json(parsed)) == (200, response)
    assert len(received_chats) == 1


def check_json_shape(data):
    """Depth and count, taken from the bytes, are those of the parsed value; only lone surrogates change."""
    error, sanitized = json_text.find_request_violation(data), replace_lone_surrogates(data)
    parsed = parse_with_stdlib(data, object_pairs_hook=lambda pairs: [value for _, value in pairs])
    assert (parse_with_stdlib(sanitized) is NOT_JSON) == (parsed is NOT_JSON)
    if parsed is NOT_JSON:
        return
    depth, count, level = 0, 0, [parsed]
    while level:
        count += len(level)
        depth += any(isinstance(value, list) for value in level)
        level = [member for value in level if isinstance(value, list) for member in value]
    assert json_text.measure_nesting(data) == depth
    assert json_text._count_elements(json_text._strip_strings(json_text._split_at_quotes(data))) == count
    assert ("levels" in (error or "")) == (depth > json_text.MAX_NESTING)
    if not error:
        pairs = {"object_pairs_hook": lambda pairs: [list(pair) for pair in pairs]}
        assert parse_with_stdlib(sanitized, **pairs) == normalize_surrogates(parse_with_stdlib(data, **pairs))


def check_backend_stream(data):
    """The first byte picks the back end and the second the size of the reads, which changes nothing.

    The outcome is an error, or a reply that SlashX accepts.
    """
    backend_index, size = data[:2].ljust(2)
    backend, stream = _BACKENDS[backend_index % len(_BACKENDS)], data[2:]
    chunks = [stream[offset : offset + size + 1] for offset in range(0, len(stream), size + 1)]
    chat = _call_with_chunks([stream], lambda: Reply.join(backend.chat(Chat("问"))))
    if stream.decode(errors="ignore").encode() == stream:  # bad bytes after the end may never be read
        assert _call_with_chunks(chunks, lambda: Reply.join(backend.chat(Chat("问")))) == chat
    if chat is not None:
        assert (
            find_schema_violations(json.loads(envelopes.encode_success(envelopes.CorrelationIds(), chat)))
            == []
        )
        chat.as_text().text.encode()
    order = SimpleNamespace(
        id="ord_1", is_test=False, account=None, deadline=time.time() + 60, record_usage=lambda usage: None
    )
    if response := _call_with_chunks([stream], lambda: backend.ask(order, "问", Answer)):
        response.model_dump_json()
    return chat


_BACKENDS = [create_backend("https://backend.test") for create_backend in BACKENDS.values()]


def _call_with_chunks(chunks, call):
    post_stub = lambda *_, **__: nullcontext(ResponseBody(chunks, "application/json"))  # noqa: E731
    with (
        patch.object(transport, "post_json", post_stub),
        patch("purvey.backends.http_backend.read_secret", str),
    ):
        try:
            return call()
        except (BackendError, Fail):
            return None


PROPERTIES = {
    check.__name__.removeprefix("check_"): check
    for check in (
        check_relay_signature,
        check_slashx_signature,
        check_relay_envelope,
        check_slashx_request,
        check_json_shape,
        check_backend_stream,
    )
}
