"""One HTTP/1.1 connection, on which every operation counts against the request's deadline.

llhttp, through httptools, parses the responses. The general clients do not fit: httpx and urllib3 have no
total deadline and take several times the CPU, and libcurl adds 17 MB to the layer.
"""

import os
import selectors
import socket
import ssl
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

import httptools

from purvey.engine import waiting

CONNECT_TIMEOUT_SECONDS = 10.0
_MAX_HEAD_BYTES = 100 * 1024
_READ_BYTES = 64 * 1024
# Unlike select(), poll() accepts any descriptor number. Windows lacks it, and has no such limit.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class HttpError(Exception):
    """Its message is only the type of the cause, whose own message could quote a URL or a header."""


class ConnectError(HttpError):
    """Nothing was sent."""


class TransferError(HttpError):
    """The connection broke, or the response is malformed."""


class DeadlineError(HttpError):
    """The deadline passed after the connection was established."""


class Deadline:
    """The total time limit of a request. A per-read timeout never expires while keep-alive bytes arrive."""

    def __init__(self, timeout_seconds: float) -> None:
        self._expires_at = time.monotonic() + timeout_seconds

    def shorten_to(self, timeout_seconds: float) -> None:
        self._expires_at = min(self._expires_at, time.monotonic() + timeout_seconds)

    def get_remaining_seconds(self) -> float:
        """Raises `TimeoutError` if the deadline has passed."""
        if (remaining_seconds := self._expires_at - time.monotonic()) <= 0:
            raise TimeoutError
        return remaining_seconds


class Origin(NamedTuple):
    host: str
    port: int
    is_secure: bool


class Connection:
    def __init__(self, origin: Origin, deadline: Deadline) -> None:
        try:
            self._socket = _open_socket(origin, deadline)
        except OSError as error:
            raise ConnectError(type(error).__name__) from None
        self._socket.setblocking(False)
        self._selector = _Selector()
        self._selector.register(self._socket, selectors.EVENT_READ)
        self._last_read_at = 0.0

    def is_usable(self, max_idle_seconds: float) -> bool:
        """An idle connection is readable only if the server has closed it."""
        # Wall time, because the monotonic clock may stop while Lambda is frozen.
        return time.time() - self._last_read_at <= max_idle_seconds and not self._selector.select(0)

    def send_request(self, request: bytes, deadline: Deadline) -> "Response":
        """Return when the response's headers have arrived."""
        unsent = memoryview(request)
        with suppress(OSError):  # the server may have responded early; otherwise the read fails too
            while unsent:
                unsent = unsent[self._call_socket(self._socket.send, unsent, True, deadline) :]
            self._wait_until_ready(False, deadline)  # saves a read that would find nothing
        return Response(self, deadline)

    def read_bytes(self, deadline: Deadline) -> bytes:
        try:
            data = self._call_socket(self._socket.recv, _READ_BYTES, False, deadline)
        except OSError as error:
            error_class = DeadlineError if isinstance(error, TimeoutError) else TransferError
            raise error_class(type(error).__name__) from None
        self._last_read_at = time.time()
        return data

    def close(self) -> None:
        self._socket.close()

    def _call_socket[A, T](
        self, method: Callable[[A], T], argument: A, is_write: bool, deadline: Deadline
    ) -> T:
        while True:
            deadline.get_remaining_seconds()  # a server that keeps sending never causes a wait
            try:
                return method(argument)
            except BlockingIOError:
                self._wait_until_ready(is_write, deadline)
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as error:
                self._wait_until_ready(isinstance(error, ssl.SSLWantWriteError), deadline)

    def _wait_until_ready(self, is_write: bool, deadline: Deadline) -> None:
        timeout_seconds = deadline.get_remaining_seconds()
        if waiter := waiting.current_waiter.get():
            waiter.wait_for_socket(self._socket.fileno(), is_write, timeout_seconds)
        elif is_write:
            with _Selector() as selector:
                selector.register(self._socket, selectors.EVENT_WRITE)
                selector.select(timeout_seconds)
        else:
            self._selector.select(timeout_seconds)


class Response:
    """The `on_` methods are the parser's callbacks."""

    def __init__(self, connection: Connection, deadline: Deadline) -> None:
        self.status = 0
        self.headers: dict[str, str] = {}  # lower-case names; for a repeated header, the first value
        self.is_connection_reusable = False
        self._connection = connection
        self._deadline = deadline
        self._parser = httptools.HttpResponseParser(self)
        # Other clients accept these deviations. Their danger is request smuggling, which needs a proxy.
        self._parser.set_dangerous_leniencies(
            lenient_headers=True,
            lenient_chunked_length=True,
            lenient_optional_cr_before_lf=True,
            lenient_spaces_after_chunk_size=True,
        )
        self._chunks: deque[bytes] = deque()
        self._is_complete = False
        self._error: TransferError | None = None
        head_byte_count = 0
        while not self.status:
            if head_byte_count > _MAX_HEAD_BYTES:
                raise TransferError("HeadersTooLarge")
            head_byte_count += self._parse_next_bytes()

    def iter_chunks(self) -> Iterator[bytes]:
        while self._chunks or not self._is_complete:
            if self._chunks:
                yield self._chunks.popleft()
            else:
                self._parse_next_bytes()

    def _parse_next_bytes(self) -> int:
        if self._error:
            raise self._error
        if data := self._connection.read_bytes(self._deadline):
            try:
                self._parser.feed_data(data)
            except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
                # Raised later, so that what preceded the error is read first.
                self._error, self.is_connection_reusable = TransferError(type(error).__name__), False
        elif not self.status or self.headers.keys() & {"content-length", "transfer-encoding"}:
            raise TransferError("ConnectionClosed")
        else:  # without a declared length, closing ends the body
            self._is_complete = True
        return len(data)

    def on_message_begin(self) -> None:
        if self.status:
            raise TransferError("SecondResponse")
        self.headers.clear()  # of an informational response

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.setdefault(name.decode("latin-1").lower(), value.decode("latin-1").strip())

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status = status

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        if self.status:
            self._is_complete, self.is_connection_reusable = True, self._parser.should_keep_alive()


def _open_socket(origin: Origin, deadline: Deadline) -> socket.socket:
    timeout_seconds = min(CONNECT_TIMEOUT_SECONDS, deadline.get_remaining_seconds())
    # Connect on another thread: a socket timeout excludes DNS resolution and restarts for each address.
    future = _get_connect_executor(os.getpid()).submit(_connect_socket, origin, timeout_seconds)
    try:
        return waiting.call_blocking(partial(future.result, deadline.get_remaining_seconds()))
    except TimeoutError:
        future.add_done_callback(_close_abandoned_socket)
        raise


@cache
def _get_connect_executor(process_id: int) -> ThreadPoolExecutor:
    """Cached by `process_id`, because a forked process inherits no threads."""
    return ThreadPoolExecutor(256, "connect")  # threads are created on demand


def _connect_socket(origin: Origin, timeout_seconds: float) -> socket.socket:
    endpoint = socket.create_connection((origin.host, origin.port), timeout_seconds)
    endpoint.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if origin.is_secure:
        return get_ssl_context().wrap_socket(endpoint, server_hostname=origin.host)
    return endpoint


def _close_abandoned_socket(future: Future[socket.socket]) -> None:
    if not future.exception():
        future.result().close()


@cache
def get_ssl_context() -> ssl.SSLContext:
    """Trusts the system's certificates and certifi's, as python.org's macOS build has none of its own."""
    import certifi

    context = ssl.create_default_context()
    context.load_verify_locations(certifi.where())
    return context
