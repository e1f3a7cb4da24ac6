"""Relay's callback endpoint, as an ASGI app.

A supplier has one callback address, but `purvey order` and `purvey check` each keep their own state of the
orders they place. So they claim those orders at the receiver of `purvey dev`, which then forwards their
callbacks unmodified and returns the response.
"""

import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import httpx
import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from purvey.testing.fake_relay import signature
from purvey.testing.fake_relay.endpoint import Clock
from purvey.testing.fake_relay.json_types import Json, decode_json, encode_json
from purvey.testing.fake_relay.order import Callback, CallbackResult, RelayOrder
from purvey.testing.fake_relay.schemas import find_event_issues

MAX_CALLBACK_BYTES = 1_048_576
_EMPTY_SSL_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class Receiver:
    """With `accept_unknown_orders`, it also accepts claims, and callbacks for unregistered orders."""

    def __init__(
        self,
        secrets: Sequence[str],
        *,
        accept_unknown_orders: bool = False,
        on_callback: Callable[[Callback], None] = lambda _: None,
        clock: Clock = time,
    ) -> None:
        self.orders: dict[str, RelayOrder] = {}
        self._secrets = secrets
        self._accept_unknown_orders = accept_unknown_orders
        self._on_callback = on_callback
        self._clock = clock
        self._outage_statuses: Iterator[int] = iter(())
        self._ports_by_order_id: dict[str, int] = {}
        routes = [Route("/v1/callbacks/{order_id}", self._handle_callback_request, methods=["POST"])]
        if accept_unknown_orders:
            routes.append(Route("/claims", self._handle_claim_request, methods=["POST"]))
        self._app = Starlette(
            routes=routes,
            exception_handlers={
                404: lambda *_: _build_error_response(404, "not_found"),
                405: lambda *_: _build_error_response(405, "method_not_allowed"),
            },
        )
        self._app.router.redirect_slashes = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    def register_order(self, order: RelayOrder) -> None:
        self.orders[order.id] = order

    def fail_next_callbacks(self, count: int, http_status: int = 503) -> None:
        """Simulate an outage: the next `count` valid callbacks get `http_status` and have no effect."""
        self._outage_statuses = iter([http_status] * count)

    def handle_callback(self, path_id: str, body: bytes, signature_header: str | None) -> Response:
        if len(body) > MAX_CALLBACK_BYTES:
            return _build_error_response(413, "too_large")
        event = _parse_or_none(body)
        body_id = str(event.get("order_id")) if isinstance(event, dict) else ""
        signature_error = signature.find_signature_error(
            self._secrets, body, signature_header, self._clock.time()
        )
        order = self.orders.get(path_id) or self.orders.get(body_id)
        if order is None:
            if not self._accept_unknown_orders:
                return _build_error_response(404, "not_found")
            order = RelayOrder(path_id, mode=None, status="accepted")
            if not signature_error:
                order = self.orders.setdefault(path_id, order)

        if signature_error:
            event, result = {}, CallbackResult("bad signature", 401, "unauthorized", signature_error)
        elif issues := find_event_issues(event):
            event, result = (
                {},
                CallbackResult("invalid", 422, "invalid_event", "; ".join(map(str, issues[:3]))),
            )
        elif body_id != path_id:
            result = CallbackResult(
                "path mismatch", 422, "order_mismatch", f"{path_id} in the path, {body_id} in the body"
            )
        elif outage := next(self._outage_statuses, None):
            result = CallbackResult("outage", outage, "unavailable")
        else:
            result = order.handle_event(event)
        callback = Callback(order.id, event, result)
        order.record_callback(callback)
        self._on_callback(callback)
        return _build_response(result, order)

    async def _handle_callback_request(self, request: Request) -> Response:
        order_id, signature_header = request.path_params["order_id"], request.headers.get(signature.HEADER)
        return await run_in_threadpool(
            self._forward_or_handle, order_id, await _read_body(request), signature_header
        )

    def _forward_or_handle(self, order_id: str, body: bytes, signature_header: str | None) -> Response:
        if port := self._ports_by_order_id.get(order_id):
            try:
                reply = _post_signed(
                    f"http://127.0.0.1:{port}/v1/callbacks/{order_id}", body, signature_header
                )
                return Response(reply.content, reply.status_code, media_type="application/json")
            except httpx.HTTPError:  # The command that claimed the order has ended.
                self._ports_by_order_id.pop(order_id, None)
        return self.handle_callback(order_id, body, signature_header)

    async def _handle_claim_request(self, request: Request) -> Response:
        body = await _read_body(request)
        if signature.find_signature_error(
            self._secrets, body, request.headers.get(signature.HEADER), self._clock.time()
        ):
            return _build_error_response(401, "unauthorized")
        match _parse_or_none(body):
            case {"order_id": str(order_id), "port": int(port)} if (
                order_id.isidentifier() and 0 < port < 2**16
            ):
                self._ports_by_order_id[order_id] = port
                return JSONResponse({"ok": True})
        return _build_error_response(422, "invalid_claim")


def claim_order(receiver_url: str, secret: str, order_id: str, port: int) -> None:
    """Ask the receiver at `receiver_url` to forward the callbacks of `order_id` to loopback `port`."""
    body = encode_json({"order_id": order_id, "port": port})
    _post_signed(
        f"{receiver_url.rstrip('/')}/claims", body, signature.create_signature(secret, body, time.time())
    ).raise_for_status()


@contextmanager
def serve_in_thread(app: ASGIApp, host: str = "127.0.0.1", port: int = 0) -> Iterator[int]:
    """Serve `app` on a thread and yield the bound port. Raises OSError if binding fails."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, port), family=family) as listener:
        config = uvicorn.Config(
            app, log_config=None, access_log=False, lifespan="off", timeout_graceful_shutdown=2
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        bound_port: int = listener.getsockname()[1]
        thread.start()
        try:
            yield bound_port
        finally:
            server.should_exit = True
            thread.join()


def _post_signed(url: str, body: bytes, signature_header: str | None) -> httpx.Response:
    headers = {"Content-Type": "application/json"} | (
        {signature.HEADER: signature_header} if signature_header else {}
    )
    # Plain HTTP on loopback: loading the certificate store would only slow each callback down.
    return httpx.post(
        url, content=body, headers=headers, timeout=10, trust_env=False, verify=_EMPTY_SSL_CONTEXT
    )


async def _read_body(request: Request) -> bytes:
    """Stop reading once the body exceeds MAX_CALLBACK_BYTES, to bound memory use."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_CALLBACK_BYTES:
            break
    return bytes(body)


def _parse_or_none(body: bytes) -> Any:
    with suppress(ValueError):
        return decode_json(body)
    return None


def _build_error_response(http_status: int, code: str) -> Response:
    return JSONResponse({"error": {"code": code}}, http_status)


def _build_response(result: CallbackResult, order: RelayOrder) -> Response:
    body: Json = {"error": {"code": result.code, "message": result.detail}} if result.code else {"ok": True}
    if result.outcome in ("duplicate", "changed duplicate"):
        body["duplicate"] = True
    if result.outcome not in ("bad signature", "invalid", "path mismatch", "outage"):
        body["status"] = order.status
    return JSONResponse(body, result.http_status)
