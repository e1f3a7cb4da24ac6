"""URL checks that every command needs. Separate from `endpoint`, whose schemas are slow to import."""

import ipaddress

import httpx


def is_loopback(url: str) -> bool:
    host = httpx.URL(url).host
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
