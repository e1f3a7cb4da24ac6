"""The server's ASGI app: the routes of `bootstrap.ROUTES`, and those that only the server has."""

from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from re import Pattern
from typing import Any, NamedTuple

import msgspec
from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from purvey.admin.operators import find_operator_by_key
from purvey.engine.http import resolve_called_url
from purvey.engine.ports import HttpReply, Unavailable
from purvey.engine.services import Invocation, Services
from purvey.hosts.errors import INTERNAL_ERROR_RESPONSE, report_unexpected_error
from purvey.hosts.server.alarms import SLOW_RELAY_REQUEST_SECONDS, read_active_alarms
from purvey.hosts.server.client import SupervisorClient
from purvey.hosts.server.config import ServerConfig
from purvey.hosts.server.fibers import FiberPool
from purvey.hosts.server.http_limits import RequestBodyError, read_request_body
from purvey.hosts.server.thread_pool import ThreadPool
from purvey.markets.relay.binding import issue_code, unbind_account

_MAX_HANDLER_THREADS = 256
_MAX_FIBER_BODY_BYTES = 32 * 2**10  # parsing a larger body would stall the event loop's streams
_HEALTH_TIMEOUT_SECONDS = 5
_NOT_FOUND_MESSAGE = (
    "No such route. Relay posts to /relay, SlashX posts to /slashx/AGENT, and operators open /desk."
)


class Request(NamedTuple):
    parameters: dict[str, str]
    headers: dict[str, str]  # names in lower case
    body: bytes
    invocation: Invocation


class _Route(NamedTuple):
    method: str
    pattern: Pattern[str]
    timeout_seconds: float
    app: ASGIApp


class WebApp:
    def __init__(self, config: ServerConfig, services: Services, client: SupervisorClient) -> None:
        self._public_url = config.public_url
        self._services = services
        self._client = client
        self.threads = ThreadPool(_MAX_HANDLER_THREADS)
        self._fibers = FiberPool(self.threads)
        self._routes: list[_Route] = []
        for function_name, (entry_point, routes) in config.routes.items():
            app = self._adapt_entry_point(function_name, resolve_name(entry_point))
            for route in routes:
                self._add_route(route, config.timeouts[function_name], app)
        # The supervisor blocks only on the database, so a check that times out has found that failing.
        health_app = self._adapt_handler(self._check_health, _build_health_reply({"database": False}))
        self._add_route("GET /healthz", _HEALTH_TIMEOUT_SECONDS, health_app)
        self._add_route("GET /metrics", _HEALTH_TIMEOUT_SECONDS, self._adapt_handler(self._export_metrics))

    def _add_route(self, route: str, timeout_seconds: float, app: ASGIApp) -> None:
        method, path = route.split()
        self._routes.append(
            _Route(method, compile_path(path.replace("+}", ":path}"))[0], timeout_seconds, app)
        )

    def _adapt_entry_point(self, function_name: str, entry_point: Callable[..., Any]) -> ASGIApp:
        """The counterpart of the modules in functions/."""
        services = self._services
        app: ASGIApp
        match function_name:
            case "intake":
                app = self._adapt_handler(partial(self._handle_relay_request, entry_point), uses_fiber=True)
            case "poll" | "cancel":
                app = self._adapt_handler(
                    lambda request: entry_point(
                        services, request.parameters["id"], request.headers, request.invocation
                    )
                )
            case "desk":
                app = entry_point(services, issue_code=issue_code, unbind=unbind_account)
            case _:
                app = entry_point(services)
        return app

    def _adapt_handler(
        self,
        handler: Callable[[Request], HttpReply],
        timeout_reply: HttpReply | None = None,
        *,
        uses_fiber: bool = False,
    ) -> ASGIApp:
        """Return an app that runs the blocking `handler` on a thread, or in a fiber."""

        async def run_handler(scope: Scope, _: Receive, send: Send) -> None:
            request: Request = scope["purvey.request"]
            pool = self._fibers if uses_fiber and len(request.body) <= _MAX_FIBER_BODY_BYTES else self.threads
            future = pool.submit_call(partial(handler, request))
            timer = future.get_loop().call_later(
                request.invocation.deadline - self._services.clock.now() + 1,
                lambda: None if future.done() else future.set_result(timeout_reply or _TIMEOUT_REPLY),
            )
            try:
                reply = await future
            finally:
                timer.cancel()
            await _send_reply(send, reply)

        return run_handler

    def _handle_relay_request(self, entry_point: Callable[..., HttpReply], request: Request) -> HttpReply:
        services, signature = self._services, request.headers.get("x-relay-signature")
        started_at = services.clock.now()
        reply = entry_point(services, request.body, signature, request.invocation)
        if reply.status != 401:  # anyone can send those, which would lower the share of slow requests
            is_slow = services.clock.now() - started_at > SLOW_RELAY_REQUEST_SECONDS
            record_metrics = self._client.publish_metrics if is_slow else self._client.defer_metrics
            record_metrics({"RelayRequests": 1, "RelayRequestsSlow": int(is_slow)})
        return reply

    def _export_metrics(self, request: Request) -> HttpReply:
        from purvey.hosts.server.prometheus import build_metrics_reply

        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not find_operator_by_key(self._services.secrets, key):
            reply = _build_message_reply(401, "Send an operator key as 'Authorization: Bearer KEY'.")
            return msgspec.structs.replace(reply, headers={"www-authenticate": "Bearer"})
        metrics, accept_header = self._client.call_method("get_metrics"), request.headers.get("accept", "")
        return build_metrics_reply(self._services.table, metrics, self._run_health_checks(), accept_header)

    def _run_health_checks(self) -> dict[str, bool]:
        checks: dict[str, bool] = self._client.call_method("get_health")
        try:
            self._services.table.get("health")
        except Unavailable:
            checks["database"] = False
        return checks

    def _check_health(self, _: Request) -> HttpReply:
        return _build_health_reply(self._run_health_checks())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"].removesuffix("/")
        method = "GET" if scope["method"] == "HEAD" else scope["method"]
        path_exists = False
        for route in self._routes:
            if match := route.pattern.match(path):
                if route.method == method:
                    return await self._serve_route(route, match.groupdict(), scope, receive, send)
                path_exists = True
        if path_exists:
            return await _send_reply(send, _build_message_reply(405, f"This route does not accept {method}."))
        return await _send_reply(send, _build_message_reply(404, _NOT_FOUND_MESSAGE))

    async def _serve_route(
        self, route: _Route, parameters: dict[str, str], scope: Scope, receive: Receive, send: Send
    ) -> None:
        try:
            body = await read_request_body(scope, receive)
        except RequestBodyError as error:
            await _send_reply(send, _build_message_reply(error.status, error.message))
            return
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        own_url = f"{scope['scheme']}://{headers.get('host', '')}"
        # In production a proxy may send its upstream's address as the host, so the public URL always applies.
        is_local = self._services.settings.local
        invocation = Invocation(
            self._services.clock.now() + route.timeout_seconds,
            self._public_url or own_url,
            called_url=resolve_called_url(self._public_url, own_url, headers) if is_local else "",
        )
        scope["purvey.invocation"] = invocation
        scope["purvey.read_alarms"] = read_active_alarms
        scope["purvey.request"] = Request(parameters, headers, body, invocation)
        unread_messages: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]
        has_started = False

        async def receive_buffered() -> Message:
            return unread_messages.pop() if unread_messages else await receive()

        async def send_tracked(message: Message) -> None:
            nonlocal has_started
            has_started = True
            if message.get("status", 0) >= 500 and scope["path"].strip("/") != "healthz":
                self.threads.submit_call(partial(self._services.metrics.publish_metrics, {"ApiErrors": 1}))
            await send(message)

        try:
            await route.app(scope, receive_buffered, send_tracked)
        except Exception as error:  # uvicorn would log its message, which may contain customer data
            report_unexpected_error(self._services, error)
            if not has_started:
                await _send_reply(send_tracked, INTERNAL_ERROR_RESPONSE)


def _build_health_reply(checks: dict[str, bool]) -> HttpReply:
    body = {name: "ok" if is_healthy else "failing" for name, is_healthy in checks.items()}
    return HttpReply(200 if all(checks.values()) else 503, msgspec.json.encode(body))


def _build_message_reply(status: int, message: str) -> HttpReply:
    return HttpReply(status, msgspec.json.encode({"message": message}))


_TIMEOUT_REPLY = _build_message_reply(504, "The request timed out, and its outcome is unknown.")


async def _send_reply(send: Send, reply: HttpReply) -> None:
    headers = {
        "content-type": "application/json; charset=utf-8",
        **reply.headers,
        "content-length": str(len(reply.body)),
    }
    encoded_headers = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": reply.status, "headers": encoded_headers})
    await send({"type": "http.response.body", "body": reply.body})
