"""A backend's JSON request on the engine's HTTP client, with each failure mapped to a `BackendError`.

Imported at the first call, not when a backend is defined, because it loads `ssl`.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from purvey.backends.errors import BackendError, create_status_error
from purvey.backends.streams import ResponseBody, decompress_chunks, parse_json_or_none
from purvey.engine.http_connection import (
    ConnectError,
    Deadline,
    DeadlineError,
    HttpError,
    Response,
    TransferError,
)
from purvey.engine.http_transport import stream_post

DRAIN_TIMEOUT_SECONDS = 0.1  # for reading the rest of a finished response, so that its connection is reused
ERROR_BODY_TIMEOUT_SECONDS = 2.0

_JSON_HEADERS = {"accept": "application/json, text/event-stream", "content-type": "application/json"}


def _open_body(response: Response) -> ResponseBody:
    # Some gateways compress whatever Accept-Encoding says.
    content = decompress_chunks(response.iter_chunks(), response.headers.get("content-encoding", ""))
    return ResponseBody(content, response.headers.get("content-type", "").lower())


def _read_error_response(url: str, response: Response, deadline: Deadline) -> BackendError:
    deadline.shorten_to(ERROR_BODY_TIMEOUT_SECONDS)
    error_body = None
    with suppress(HttpError, BackendError):
        error_body = parse_json_or_none(_open_body(response).read_text())
    return create_status_error(url, response.status, error_body, response.headers.get("retry-after", ""))


@contextmanager
def post_json(
    url: str, headers: Mapping[str, str], body: Any, timeout_seconds: float, repeatable: bool
) -> Iterator[ResponseBody]:
    """POST `body` as JSON and read a 2xx response, all within `timeout_seconds`. Follows no redirect."""
    deadline = Deadline(timeout_seconds)
    content = json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
    try:
        with stream_post(
            url, {**_JSON_HEADERS, **headers}, content, deadline, repeatable=repeatable
        ) as response:
            if not 200 <= response.status < 300:
                raise _read_error_response(url, response, deadline)
            yield _open_body(response)
            deadline.shorten_to(DRAIN_TIMEOUT_SECONDS)
            with suppress(HttpError):
                for _ in response.iter_chunks():
                    pass
    except ConnectError as error:
        message = f"The backend could not be reached ({error}). Check its URL, and that it is running."
        raise BackendError(message, "unreached") from None
    except DeadlineError:
        message = f"The backend timed out: its response was not complete after {timeout_seconds:.1f} s."
        raise BackendError(message) from None
    except TransferError as error:
        message = f"The connection closed before the response ended ({error})."
        raise BackendError(message) from None
