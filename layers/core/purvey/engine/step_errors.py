"""Serializes the error of a step, so that a replay can raise it again as the same class."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import MemberDescriptorType
from typing import Any

from pydantic import ValidationError
from pydantic_core import InitErrorDetails, PydanticCustomError

from purvey.orders.record import Value, truncate_text
from purvey.supplier.class_paths import format_class_path, iter_matching_classes
from purvey.supplier.value_codec import (
    IncompatibleValueError,
    JsonObject,
    contains_opaque_value,
    decode_value,
    encode_value,
)

_MAX_ATTRIBUTE_LENGTH = 8000
_MAX_NESTED_ERRORS = 50
_MAX_DEPTH = 3


@dataclass(frozen=True)
class RecordedResponse:
    """Replaces an HTTP client's response in a replay. Headers may hold credentials, so none are stored."""

    status_code: int
    text: str

    def json(self) -> Any:
        return json.loads(self.text)


def encode_error(error: BaseException, redact_text: Callable[[str], str]) -> Value:
    text = json.dumps(_describe_error(error, _MAX_DEPTH), ensure_ascii=False, separators=(",", ":"))
    redacted_text = json.dumps(_redact_strings(json.loads(text), redact_text), separators=(",", ":"))
    return Value.from_json(redacted_text.encode())


def decode_error(data: bytes) -> BaseException:
    """Raises `IncompatibleValueError` if the deployed code no longer has the error's class."""
    return _rebuild_error(json.loads(data))


def is_same_failure(first: bytes, second: bytes) -> bool:
    """Compare the class and the codes of encoded errors. Their text often has a request id or a time."""
    return _get_failure_kind(json.loads(first)) == _get_failure_kind(json.loads(second))


def _get_failure_kind(document: JsonObject) -> tuple[object, ...]:
    attributes = document.get("attributes", {})
    statuses = [value["response"][0] for value in attributes.values() if "response" in value]
    codes = [attributes.get(name) for name in ("code", "errno", "status", "status_code")]
    return document["class"], statuses, codes


def _redact_strings(document: Any, redact_text: Callable[[str], str]) -> Any:
    if isinstance(document, dict):
        return {
            key: value if key in ("class", "$") else _redact_strings(value, redact_text)
            for key, value in document.items()
        }
    if isinstance(document, list):
        return [_redact_strings(item, redact_text) for item in document]
    return redact_text(document) if isinstance(document, str) else document


def _describe_error(error: BaseException, depth: int) -> JsonObject:
    document: JsonObject = {"class": format_class_path(type(error))}
    if isinstance(error, ValidationError):
        details = error.errors()[:_MAX_NESTED_ERRORS]
        return document | {
            "title": error.title,
            "problems": [(detail["type"], detail["loc"], detail["msg"]) for detail in details],
        }
    if isinstance(error, BaseExceptionGroup):
        members = [_describe_error(member, depth) for member in error.exceptions[:_MAX_NESTED_ERRORS]]
        return document | {"title": error.message, "members": members}
    document["text"] = truncate_text(str(error), _MAX_ATTRIBUTE_LENGTH)
    document["args"] = [
        _describe_attribute(argument, depth) or {"value": truncate_text(str(argument), _MAX_ATTRIBUTE_LENGTH)}
        for argument in error.args[:_MAX_NESTED_ERRORS]
    ]
    document["attributes"] = {
        name: description
        for name, value in _iter_attributes(error)
        if (description := _describe_attribute(value, depth))
    }
    return document


def _iter_attributes(error: BaseException) -> Iterator[tuple[str, Any]]:
    yield from vars(error).items()
    slot_names = [  # such as OSError.errno
        name
        for cls in type(error).__mro__[:-2]
        for name, member in vars(cls).items()
        if isinstance(member, MemberDescriptorType)
    ]
    for name in (*slot_names, "__cause__"):
        if (value := getattr(error, name, None)) is not None:
            yield name, value


def _describe_attribute(value: Any, depth: int) -> JsonObject | None:
    """Return None for a value that cannot be stored, such as a connection."""
    if isinstance(value, BaseException):
        return {"error": _describe_error(value, depth - 1)} if depth else None
    with suppress(Exception):  # the attributes of third-party objects may raise anything
        if isinstance(status_code := getattr(value, "status_code", None), int):
            text = ""
            with suppress(Exception):  # a streamed response has no text
                text = truncate_text(value.text, _MAX_ATTRIBUTE_LENGTH)
            return {"response": [int(status_code), text]}
        encoded = encode_value(value)
        if not contains_opaque_value(encoded) and len(json.dumps(encoded)) <= 6 * _MAX_ATTRIBUTE_LENGTH:
            return {"value": encoded}
    return None


def _rebuild_error(document: JsonObject) -> BaseException:
    cls = _find_error_class(document["class"])
    if "problems" in document:
        details = [
            InitErrorDetails(type=PydanticCustomError(kind, message), loc=tuple(location), input=None)
            for kind, location, message in document["problems"]
        ]
        return ValidationError.from_exception_data(document["title"], details)
    if "members" in document:
        members = [_rebuild_error(member) for member in document["members"]]
        return BaseExceptionGroup.__new__(cls, document["title"], members)  # type: ignore[type-var]
    error = _instantiate_error(cls, document)
    with suppress(Exception):
        if str(error) == document["text"]:
            return error
    # `__str__` reads an attribute that could not be stored.
    namespace = {"__module__": cls.__module__, "__str__": lambda _: document["text"]}
    return _instantiate_error(type(cls.__name__, (cls,), namespace | {"_is_replay_class": True}), document)


def _instantiate_error(cls: type[BaseException], document: JsonObject) -> BaseException:
    """`__init__` is not called: its parameters often differ from `args`."""
    builtin_base: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    error: BaseException = builtin_base.__new__(cls)
    error.args = tuple(map(_rebuild_attribute, document["args"]))
    for name, description in document["attributes"].items():
        with suppress(AttributeError, TypeError, IncompatibleValueError):  # read-only, or a removed class
            object.__setattr__(error, name, _rebuild_attribute(description))
    return error


def _rebuild_attribute(description: JsonObject) -> Any:
    if "error" in description:
        return _rebuild_error(description["error"])
    if "response" in description:
        return RecordedResponse(*description["response"])
    return decode_value(description["value"])


def _find_error_class(path: str) -> type[BaseException]:
    for cls in iter_matching_classes(path, BaseException):
        if "_is_replay_class" not in vars(cls):
            return cls
    raise IncompatibleValueError(f"the error class {path} no longer exists")
