"""Structure limits, formatting and sanitizing of serialized JSON.

The limits are checked on the bytes, before parsing. Size alone does not bound the cost: a small value takes
about 100 bytes of memory, and pydantic copies the full path, keys included, into each validation error.
"""

import re
from array import array
from itertools import accumulate

import msgspec

MAX_NESTING = 64
MAX_VALUES = 200_000  # more than an input of MAX_INPUT_BYTES can contain
MAX_KEY_BYTES = 256
MAX_RESULT_NESTING = 100  # lets a result wrap an input, and is below every parser's recursion limit

# Indentation grows with the value count times the depth, so above these limits it would exceed the data.
_MAX_INDENTED_DEPTH = 8
_MAX_INDENTED_VALUES = 2_000

# Matches a surrogate pair (kept) or a lone surrogate (group 1, replaced).
_SURROGATE_ESCAPES = re.compile(rb"\\u[dD](?:[89abAB]..\\u[dD][c-fC-F]..|([89a-fA-F][0-9a-fA-F]{2}))")
_TOO_MANY_VALUES_ERROR = f"The JSON has over {MAX_VALUES:,} values. Send fewer, or link to a file"
_JOIN_BATCH_SIZE = 4096  # even; join() allocates 80 bytes per segment
_DEPTH_DELTAS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


def find_request_violation(document: bytes) -> str | None:
    """Describe the first limit that `document` exceeds, or return None. Syntax is not checked."""
    segments = _split_at_quotes(document, 4 * MAX_VALUES)  # a key and its value have at most 4 quotes
    if len(segments) > 4 * MAX_VALUES:
        return _TOO_MANY_VALUES_ERROR
    if len(document) > MAX_VALUES or _may_exceed_depth(document, MAX_NESTING):
        structure = _strip_strings(segments)
        if _measure_depth(structure) > MAX_NESTING:
            return _format_depth_error(MAX_NESTING)
        if _count_elements(structure) > MAX_VALUES:
            return _TOO_MANY_VALUES_ERROR
    if max(map(len, segments[1::2]), default=0) <= MAX_KEY_BYTES:
        return None
    for text, next_segment in zip(segments[1::2], segments[2::2], strict=False):
        if len(text) > MAX_KEY_BYTES and next_segment.lstrip().startswith(b":"):
            return f"The JSON has a field name of over {MAX_KEY_BYTES} bytes. Put long text in a value"
    return None


def find_result_violation(document: bytes) -> str | None:
    if _may_exceed_depth(document, MAX_RESULT_NESTING) and measure_nesting(document) > MAX_RESULT_NESTING:
        return _format_depth_error(MAX_RESULT_NESTING)
    return None


def _may_exceed_depth(document: bytes, limit: int) -> bool:
    return document.count(b"[") + document.count(b"{") > limit


def measure_nesting(document: bytes) -> int:
    return _measure_depth(_strip_strings(_split_at_quotes(document)))


def _split_at_quotes(document: bytes, max_splits: int = -1) -> list[bytes]:
    """The segments at odd indexes are the contents of strings."""
    if b"\\" in document:
        document = document.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    return document.split(b'"', max_splits)


def _strip_strings(segments: list[bytes]) -> bytes:
    """Return the document with each string reduced to one quote and whitespace removed."""
    structure = bytearray()
    for start in range(0, len(segments), _JOIN_BATCH_SIZE):
        structure += b'"'.join(segments[start : start + _JOIN_BATCH_SIZE : 2]) + b'"'
    return bytes(structure).translate(None, b" \t\r\n")


def _measure_depth(structure: bytes) -> int:
    return max(accumulate(array("b", structure.translate(_DEPTH_DELTAS, _NOT_BRACKETS))), default=0)


def _count_elements(structure: bytes) -> int:
    non_empty_container_count = (
        structure.count(b"[") + structure.count(b"{") - structure.count(b"[]") - structure.count(b"{}")
    )
    return 1 + non_empty_container_count + structure.count(b",")


def _format_depth_error(limit: int) -> str:
    return f"The JSON is nested too deeply, over {limit} levels. Flatten it"


def format_json(value: object) -> str:
    """`value` is decoded JSON."""
    data = msgspec.json.encode(value)
    is_compact = is_too_large_to_indent(value) or measure_nesting(data) > _MAX_INDENTED_DEPTH
    return msgspec.json.format(data, indent=0 if is_compact else 2).decode()


def is_too_large_to_indent(value: object) -> bool:
    """Whether `value` has too many elements to display one per line."""
    return has_more_values(value, _MAX_INDENTED_VALUES)


def has_more_values(value: object, limit: int) -> bool:
    """Whether the decoded JSON `value` has over `limit` values, itself included. Stops at the limit."""
    values = [value]
    for member in values:
        if isinstance(member, dict | list):
            values += member.values() if isinstance(member, dict) else member
        if len(values) > limit:
            return True
    return False


def replace_lone_surrogates(document: bytes) -> bytes:
    """Replace each lone surrogate escape with U+FFFD, so that a truncated string does not fail the order.

    Both markets run JavaScript, which can split a surrogate pair. UTF-8 cannot encode a lone surrogate.
    """
    if b"\\" not in document or (b"\\ud" not in document and b"\\uD" not in document):
        return document
    sanitized_json = bytearray(document)
    masked = document.replace(b"\\\\", b"__")  # an escaped backslash does not start an escape sequence
    for match in _SURROGATE_ESCAPES.finditer(masked):
        if match[1]:
            sanitized_json[match.start() + 2 : match.end()] = b"fffd"
    return bytes(sanitized_json)
