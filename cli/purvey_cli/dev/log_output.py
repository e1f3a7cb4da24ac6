"""The dev server's log output, on stderr."""

import logging
import os
import re
import time
from contextlib import suppress

import msgspec
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import purvey
import purvey_cli
from purvey.engine.log import logger, order_id
from purvey.hosts.json_logging import QUIET_LIBRARIES
from purvey_cli import output

_PURVEY_FRAME_PREFIXES = tuple(f'  File "{package.__path__[0]}' for package in (purvey, purvey_cli))
_STYLES = {logging.WARNING: "yellow", logging.ERROR: "red", logging.CRITICAL: "red"}
_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime", "stack", "error", "cause"}


def write_line(text: object, style: str | None = None) -> None:
    try:
        output.print_status(f"{time.strftime('%H:%M:%S')}  {text}", style)
    except (OSError, SystemExit):  # a closed terminal must not interrupt a graceful shutdown
        return


class ConsoleLogHandler(logging.Handler):
    """Formats records as text instead of the JSON lines that CloudWatch receives."""

    def emit(self, record: logging.LogRecord) -> None:
        fields = vars(record)
        details = [f"{name}={value}" for name, value in fields.items() if name not in _STANDARD_FIELDS]
        lines = [" ".join(filter(None, [order_id.get(), self.format(record), *details]))]
        frames = re.split(r"(?m)^(?=  File )", fields.get("stack") or "")
        supplier_frames = "".join(frame for frame in frames if not frame.startswith(_PURVEY_FRAME_PREFIXES))
        lines.append((supplier_frames or "".join(frames)).rstrip())
        lines.append(": ".join(str(fields[name]) for name in ("error", "cause") if fields.get(name)))
        write_line("\n".join(filter(None, lines)), _STYLES.get(record.levelno))


def configure_console_logging() -> None:
    os.dup2(2, 1)  # the supplier's print() must not corrupt the output of --json
    logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[ConsoleLogHandler()], force=True)
    logger.setLevel(logging.DEBUG)  # also an order's ordinary completion and callback
    for name in QUIET_LIBRARIES:
        logging.getLogger(name).setLevel(logging.ERROR)


class AccessLogMiddleware:
    """Writes one line for each request, when its response starts."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started_at = time.monotonic()
        unlogged_statuses: list[int] = []

        async def log_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                unlogged_statuses.append(message["status"])
            elif unlogged_statuses:
                status, request = unlogged_statuses.pop(), scope.get("purvey.request")
                summary = _summarize_body(request.body if request else b"", "type", "action", "order_id")
                outcome = f"{status} {_summarize_body(message.get('body', b''), 'status', 'runStatus')}"
                write_line(
                    f"{scope['method']} {scope['path']} {summary}".rstrip()
                    + f"  {outcome.rstrip()}  {(time.monotonic() - started_at) * 1000:.0f} ms",
                    "yellow" if status >= 400 else None,
                )
            await send(message)

        await self._app(scope, receive, log_and_send)


def _summarize_body(body: bytes, *names: str) -> str:
    """Return the values of the fields `names` and the error code, never customer content."""
    with suppress(ValueError, RecursionError):
        if isinstance(message := msgspec.json.decode(body), dict):
            error = message.get("error")
            words = [*map(message.get, names), error.get("code") if isinstance(error, dict) else None]
            return " ".join(word[:64].replace("\n", " ") for word in words if isinstance(word, str))
    return ""
