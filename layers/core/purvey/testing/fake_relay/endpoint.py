"""Sends signed requests to a supplier and validates the responses."""

import time
from dataclasses import dataclass, field
from typing import Protocol

import httpx

from purvey.testing.fake_relay import envelopes, signature
from purvey.testing.fake_relay.addresses import is_loopback
from purvey.testing.fake_relay.json_types import Issue, Json, decode_json, encode_json
from purvey.testing.fake_relay.schemas import RETRYABLE_CODES, find_response_issues

# Exceeds API Gateway's 10 MB payload limit.
MAX_RESPONSE_BYTES = 32 * 2**20


class Clock(Protocol):
    """The `time` module implements this protocol."""

    def time(self) -> float: ...
    def sleep(self, seconds: float, /) -> None: ...


@dataclass(frozen=True)
class SupplierResponse:
    """`body` is set only for a valid response; otherwise `protocol_error` gives the cause."""

    http_status: int | None
    duration_ms: int
    body: Json = field(default_factory=dict)
    protocol_error: str | None = None
    issues: list[Issue] = field(default_factory=list)

    @property
    def status(self) -> str | None:
        return self.body.get("status")

    @property
    def error_code(self) -> str | None:
        return self.body["error"]["code"] if self.status == "failed" else None

    @property
    def is_retryable(self) -> bool:
        return self.error_code in RETRYABLE_CODES

    def __str__(self) -> str:
        if self.protocol_error:
            return "; ".join([self.protocol_error, *map(str, self.issues[:3])])
        return describe_failure(self.body["error"]) if self.error_code else str(self.status)


def describe_failure(error: Json) -> str:
    return f"failed ({error['code']}" + (f": {error['message']})" if error.get("message") else ")")


class Endpoint:
    def __init__(
        self,
        url: str,
        secret: str,
        *,
        timeout_seconds: float = 60,
        transport: httpx.BaseTransport | None = None,
        clock: Clock = time,
    ) -> None:
        self.url = url
        self.secret = secret
        self.clock = clock
        self.timings: list[tuple[str, int]] = []
        self._timeout_seconds = timeout_seconds
        self._http = httpx.Client(
            transport=transport,
            timeout=timeout_seconds,
            trust_env=not is_loopback(url),  # A proxy cannot reach this machine's loopback.
            # Nothing is retried, so never reuse a connection that the server may be closing.
            limits=httpx.Limits(keepalive_expiry=1),
        )

    def close(self) -> None:
        self._http.close()

    def encode_envelope(self, envelope: Json) -> bytes:
        return encode_json(envelopes.add_protocol_fields(envelope, self.clock.time()))

    def sign_body(self, body: bytes) -> str:
        return signature.create_signature(self.secret, body, self.clock.time())

    def send_envelope(self, envelope: Json) -> SupplierResponse:
        body = self.encode_envelope(envelope)
        return self.post(envelope["type"], body, self.sign_body(body), envelope.get("order_id"))

    def post(
        self, envelope_type: str, body: bytes, signature_header: str | None, order_id: str | None = None
    ) -> SupplierResponse:
        headers = {
            "Content-Type": "application/json; charset=utf-8",
            "X-Relay-RSP": "1.0",
            "X-Relay-Order-Id": order_id,
            signature.HEADER: signature_header,
        }
        started_at = self.clock.time()
        status, content, protocol_error = None, b"", None
        try:
            status, content = self._send_request(
                body, {name: value for name, value in headers.items() if value}, started_at
            )
        except httpx.TimeoutException:
            protocol_error = f"no reply from {self.url} within {self._timeout_seconds:g} s"
        except httpx.HTTPError as error:
            protocol_error = f"no reply from {self.url}: {error}"
        duration_ms = round((self.clock.time() - started_at) * 1000)
        self.timings.append((envelope_type, duration_ms))
        return (
            SupplierResponse(None, duration_ms, protocol_error=protocol_error)
            if status is None
            else _parse_response(envelope_type, status, content, duration_ms)
        )

    def _send_request(self, body: bytes, headers: dict[str, str], started_at: float) -> tuple[int, bytes]:
        content = bytearray()
        with self._http.stream("POST", self.url, content=body, headers=headers) as response:
            for chunk in response.iter_bytes():
                content += chunk
                # httpx's timeout applies to each read, so enforce the total here.
                if self.clock.time() - started_at > self._timeout_seconds:
                    raise httpx.ReadTimeout("")
                if len(content) > MAX_RESPONSE_BYTES:
                    break
        return response.status_code, bytes(content)


def _parse_response(envelope_type: str, status: int, content: bytes, duration_ms: int) -> SupplierResponse:
    if status in (401, 403):
        return SupplierResponse(
            status,
            duration_ms,
            protocol_error=f"HTTP {status}: rejected; check the secret, the address and both clocks",
        )
    if status != 200:
        excerpt = content[:200].decode(errors="replace")
        return SupplierResponse(status, duration_ms, protocol_error=f"HTTP {status}, not 200: {excerpt!r}")
    if len(content) > MAX_RESPONSE_BYTES:
        return SupplierResponse(
            status, duration_ms, protocol_error=f"the response is over {MAX_RESPONSE_BYTES // 2**20} MB"
        )
    try:
        body = decode_json(content)
    except ValueError as error:
        return SupplierResponse(status, duration_ms, protocol_error=f"the response is not JSON ({error})")
    if issues := find_response_issues(envelope_type, body):
        return SupplierResponse(
            status, duration_ms, protocol_error=f"not a valid response to {envelope_type}", issues=issues
        )
    return SupplierResponse(status, duration_ms, body)
