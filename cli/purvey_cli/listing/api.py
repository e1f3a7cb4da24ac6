"""A client of Relay's listing API. Most response fields are optional, as few are documented."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from time import sleep
from typing import Any

import httpx
import msgspec
from msgspec import Struct

from purvey.testing.fake_relay.addresses import is_loopback
from purvey_cli.errors import CommandFailedError, UnreachableError
from purvey_cli.output import print_status

RERUN_HINT = "Run this command again: it continues where it stopped."
_MAX_ATTEMPTS = 3
_MAX_RETRY_AFTER_SECONDS = 60


class SupplierSummary(Struct):
    supplier_id: str
    name: str
    status: str = ""


class SupplierList(Struct):
    suppliers: list[SupplierSummary]


class Token(Struct):
    access_token: str


class SavedManifest(Struct):
    version: int | str
    status: str
    warnings: list[Any] | None = None
    policy_errors: list[Any] | None = None


class Check(Struct):
    id: str
    status: str
    detail: str | None = None


class Report(Struct):
    checks: list[Check] = []


class Run(Struct):
    status: str
    message: str | None = None


class Conformance(Struct):
    run: Run | None = None
    passed: bool | None = False
    report: Report | None = None

    @property
    def is_running(self) -> bool:
        return self.run is not None and self.run.status == "running"


class ChecklistItem(Struct):
    state: str
    label: str = ""
    detail: str | None = None


class Version(Struct):
    version: int | str
    status: str
    review_note: str | None = None


class ListingStatus(Struct):
    live: bool
    checklist: list[ChecklistItem] = []
    versions: list[Version] = []


class RelayError(CommandFailedError):
    """An error response. `code` is empty if the body has none."""

    def __init__(self, response: httpx.Response) -> None:
        self.http_status = response.status_code
        try:
            self.body = msgspec.json.decode(response.content, type=dict[str, Any])
        except msgspec.DecodeError:
            self.body = {}
        error = self.body.get("error")
        self.details: dict[str, Any] = error if isinstance(error, dict) else {"code": error}
        self.code = str(self.details.get("code") or "")
        issues = [
            line
            for source in (self.body, self.details)
            for key in ("errors", "input_issues", "fields")
            for line in format_issues(source.get(key))
        ]
        summary = f"Relay answered HTTP {self.http_status} {self.code}".strip()
        next_step = RERUN_HINT
        if self.http_status == 429:
            next_step = f"Wait {_get_retry_delay(response):.0f} s. {RERUN_HINT}"
        elif self.http_status < 500:
            next_step = "Correct that, and run this command again."
        super().__init__(
            "\n".join([f"{summary}. {self.details.get('message', '')}".strip(), *issues]), next_step
        )


def format_issues(issues: object) -> list[str]:
    if isinstance(issues, dict):
        return [f"  {path}: {message}" for path, message in issues.items()]
    return [
        f"  {issue.get('path') or '/'}: {issue.get('message')}" if isinstance(issue, dict) else f"  {issue}"
        for issue in (issues if isinstance(issues, list) else [])
    ]


def _get_retry_delay(response: httpx.Response) -> float:
    value = response.headers.get("retry-after", "")
    return float(value) if value.isdecimal() else _MAX_RETRY_AFTER_SECONDS


class ListingClient:
    def __init__(self, relay_url: str, get_token: Callable[[], str]) -> None:
        self._relay_url = relay_url
        self._get_token = get_token
        self._http = httpx.Client(
            base_url=f"{relay_url}/v1/listing", timeout=60, trust_env=not is_loopback(relay_url)
        )

    def close(self) -> None:
        self._http.close()

    def call_api[T](
        self,
        method: str,
        path: str,
        response_type: type[T],
        body: object = None,
        *,
        save: Callable[[T], None] | None = None,
    ) -> T:
        """`save` receives a response that Relay gives only once. Signals are deferred until it returns."""
        attempt = 1
        while True:
            try:
                with _defer_stop_signals() if save else nullcontext():
                    response = self._send_request(method, path, body)
                    if response.is_success:
                        result = self._decode_response(response, response_type)
                        if save:
                            save(result)
                        return result
            except UnreachableError:
                if method != "GET" or attempt == _MAX_ATTEMPTS:
                    raise
                delay_seconds: float = attempt
            else:
                is_rate_limited = response.status_code == 429
                delay_seconds = _get_retry_delay(response) if is_rate_limited else attempt
                is_retryable = is_rate_limited or (method == "GET" and response.is_server_error)
                if not is_retryable or attempt == _MAX_ATTEMPTS or delay_seconds > _MAX_RETRY_AFTER_SECONDS:
                    raise RelayError(response)
            print_status(f"Relay is busy or unreachable. Trying again in {delay_seconds:.0f} s.")
            sleep(delay_seconds)
            attempt += 1

    def _send_request(self, method: str, path: str, body: object) -> httpx.Response:
        headers = {"authorization": f"Bearer {token}"} if (token := self._get_token()) else {}
        try:
            return self._http.request(method, path, json=body, headers=headers)
        except httpx.RequestError as error:  # its text may quote a header
            raise UnreachableError(
                f"No response from {self._relay_url} ({type(error).__name__}).",
                f"Check your network. {RERUN_HINT}",
            ) from None

    def _decode_response[T](self, response: httpx.Response, response_type: type[T]) -> T:
        try:
            return msgspec.json.decode(response.content, type=response_type)
        except msgspec.DecodeError as error:  # its text names fields, never values
            raise CommandFailedError(
                f"The response to {response.request.url} is not the listing API's: {error}.",
                "Check --relay-url, or upgrade Purvey.",
            ) from None


@contextmanager
def _defer_stop_signals() -> Iterator[None]:
    """Deliver Ctrl-C, SIGTERM and SIGHUP after the block, which receives and saves a one-time value."""
    received: list[int] = []
    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    handlers = {
        number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])
