"""Hosts an ASGI app on a buffered route, through Mangum."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from mangum import Mangum

from purvey.engine.services import Services
from purvey.hosts.aws_lambda.gateway import read_request
from purvey.hosts.aws_lambda.invocation import Context, Event
from purvey.hosts.errors import report_unexpected_error

_thread_local = threading.local()


def serve_asgi(
    services: Services, app: Callable[..., Awaitable[None]], event: Event, context: Context
) -> Event:
    request = read_request(services, event, context)

    async def wrapped_app(scope: Any, receive: Any, send: Any) -> None:
        try:
            await app({**scope, "purvey.invocation": request.invocation}, receive, send)
        except Exception as error:
            report_unexpected_error(services, error)
            # Mangum sends a 500 if no response has started. It logs the exception, so omit the message.
            raise RuntimeError("See the previous log record for the cause") from None

    # Mangum requires a current event loop, and asyncio.run() in the supplier's code unsets it.
    if not hasattr(_thread_local, "loop"):
        _thread_local.loop = asyncio.new_event_loop()
    asyncio.set_event_loop(_thread_local.loop)
    lambda_context: Any = context
    # Base64-encode every body (see `gateway.MAX_TEXT_BYTES`). An empty list would select Mangum's defaults.
    mangum = Mangum(wrapped_app, lifespan="off", text_mime_types=["none/none"])
    # Over HTTP/2 each cookie is a separate header, and Mangum would join them with commas.
    headers = {
        name: ["; ".join(values)] if name.lower() == "cookie" else values
        for name, values in (event.get("multiValueHeaders") or {}).items()
    }
    return mangum({**event, "path": request.path, "multiValueHeaders": headers}, lambda_context)
