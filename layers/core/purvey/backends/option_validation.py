"""Validates and normalizes backend constructor options."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlsplit

from purvey.engine.http import is_url_allowed
from purvey.supplier.errors import DefinitionError

HEADER_VALUE = re.compile(r"[!-~]([ -~]*[!-~])?")
_HEADER_NAME = re.compile(r"[A-Za-z0-9_-]+")
_HOST = re.compile(r"([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[0-9]+)?")


def normalize_endpoint(option_name: str, raw_value: str, path: str = "", *, optional_prefix: str = "") -> str:
    """Return an ASCII URL ending in `path`. `raw_value` may end in `path` or `optional_prefix`."""
    try:
        parts = urlsplit(require_value(option_name, raw_value))
        host = parts.netloc.lower().encode("idna").decode()
        valid = parts.scheme in ("http", "https") and _HOST.fullmatch(host) and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise DefinitionError(
            f"{option_name} must be an absolute URL, such as https://example.com/v1, "
            "with no user or password. Keys go in the stack's secret, named by key=."
        )
    if not is_url_allowed(f"{parts.scheme}://{host}", local=True):
        raise DefinitionError(f"{option_name} must start with https://. Plain HTTP is for loopback only.")
    base = parts.path.rstrip("/").removesuffix(path).removesuffix(optional_prefix) if path else parts.path
    target = (base + path or "/") + (f"?{parts.query}" if parts.query else "")
    return f"{parts.scheme}://{host}{quote(target, safe="/%?&=:@+,;!$'()*")}"


def require_value(option_name: str, raw_value: object) -> str:
    if not isinstance(raw_value, str | int) or not (value := str(raw_value).strip()):
        raise DefinitionError(f"{option_name} is required, and has no default.")
    return value


def normalize_headers(option_name: str, raw_value: Mapping[str, str] | None) -> dict[str, str]:
    for name, value in (raw_value or {}).items():
        if not (_HEADER_NAME.fullmatch(name) and HEADER_VALUE.fullmatch(str(value))):
            raise DefinitionError(f"{option_name} cannot be sent as a header. Use one line of plain ASCII.")
    return {name.lower(): str(value) for name, value in (raw_value or {}).items()}


def validate_rounds(option_name: str, raw_value: Any) -> int | None:
    if raw_value is not None and (type(raw_value) is not int or raw_value < 0):
        raise DefinitionError(f"{option_name} must be an integer, 0 or more.")
    return raw_value
