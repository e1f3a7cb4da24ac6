"""The outbound URL policy, and the `Http` port on `http_transport`. Importing it loads no HTTP library."""

from collections.abc import Mapping
from urllib.parse import urlsplit

from purvey.engine.ports import HttpReply, Unavailable

LOOPBACK_HOSTS = frozenset({"127.0.0.1", "localhost", "::1"})
_MAX_REPLY_BYTES = 64 * 1024  # callers read only the status and an error code


def is_url_allowed(url: str, *, local: bool) -> bool:
    """HTTPS is always allowed; plain HTTP only to a loopback host, and only if `local`."""
    url_parts = urlsplit(url)
    return url_parts.scheme == "https" or (
        url_parts.scheme == "http" and local and url_parts.hostname in LOOPBACK_HOSTS
    )


def resolve_called_url(public_url: str, own_url: str, headers: Mapping[str, str]) -> str:
    """Return which of the two base URLs the client called, for a request that arrived at `own_url`.

    A CDN or reverse proxy that serves `public_url` also forwards to `own_url`, and adds a header.
    """
    is_proxied = "," in headers.get("x-forwarded-for", "") or any(
        name in headers for name in ("via", "forwarded", "x-forwarded-host", "cdn-loop")
    )
    is_same_host = urlsplit(public_url).netloc.lower() == urlsplit(own_url).netloc.lower()
    return public_url if public_url and (is_proxied or is_same_host) else own_url


class HttpClient:
    """Sends each request once. The dispatcher decides whether to retry."""

    def __init__(self, local: bool) -> None:
        self._local = local

    def post(self, url: str, body: bytes, headers: Mapping[str, str], *, timeout_seconds: float) -> HttpReply:
        from purvey.engine.http_connection import Deadline, DeadlineError, HttpError
        from purvey.engine.http_transport import stream_post

        if not is_url_allowed(url, local=self._local):
            raise Unavailable("The URL must start with https://")

        received = bytearray()
        try:
            with stream_post(url, headers, body, Deadline(timeout_seconds), repeatable=False) as response:
                try:
                    for chunk in response.iter_chunks():
                        received += chunk
                        if len(received) > _MAX_REPLY_BYTES:
                            break
                except DeadlineError:
                    if not received:  # otherwise the body is only slow, and the status is still valid
                        raise
        except HttpError as error:
            raise Unavailable(f"No reply ({error})") from None
        return HttpReply(response.status, bytes(received), response.headers)
