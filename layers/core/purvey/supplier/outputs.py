"""Serializes supplier output to the JSON that is stored once and reused in every response."""

import json
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal
from urllib.parse import quote, urlsplit, urlunsplit

import msgspec
from msgspec import Meta, Struct
from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from purvey.orders import limits
from purvey.orders.record import Value
from purvey.supplier.errors import Invalid
from purvey.supplier.inputs import SECRET_MASK, convert_validation_error, reveal_secrets
from purvey.supplier.json_text import find_result_violation
from purvey.supplier.manifest_rules import HOST_PATTERN
from purvey.supplier.parts import File, Image, Link, Markdown, Part, Result

MAX_PARTS = 50
MAX_TEXT_CHARACTERS = 200_000
_UNESCAPED_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")


class _Part(Struct, tag_field="type", omit_defaults=True, forbid_unknown_fields=True):
    def __post_init__(self) -> None:
        if (url := getattr(self, "url", None)) is not None:
            msgspec.structs.force_setattr(self, "url", _normalize_uri(url))


class _Text(_Part, tag="text"):
    text: Annotated[str, Meta(max_length=MAX_TEXT_CHARACTERS)]


class _Markdown(_Text, tag="markdown"):
    pass


class _Image(_Part, tag="image"):
    url: str | None = None
    base64: str | None = None
    mime: Annotated[str, Meta(pattern="^image/")] | None = None
    alt: Annotated[str, Meta(max_length=500)] | None = None

    def __post_init__(self) -> None:
        if (self.url is None) == (self.base64 is None) or (self.base64 is not None and not self.mime):
            raise ValueError("An image needs either a url, or base64 with a mime")
        super().__post_init__()


class _File(_Part, tag="file"):
    url: str
    name: Annotated[str, Meta(max_length=255)]
    mime: str | None = None
    size: Annotated[int, Meta(ge=0)] | None = None


class _Link(_Part, tag="link"):
    url: str
    title: Annotated[str, Meta(max_length=500)]


class _Json(_Part, tag="json"):
    value: Any


_Parts = Annotated[list[_Text | _Markdown | _Image | _File | _Link | _Json], Meta(max_length=MAX_PARTS)]
_TAGS: dict[type, Literal["markdown", "image", "file", "link"]] = {
    Markdown: "markdown",
    Image: "image",
    File: "file",
    Link: "link",
}


def encode_value(subject: str, document: object, max_bytes: int) -> Value:
    try:
        text = _encoder.encode(document)
        data = text.encode()
    except (ValueError, TypeError, RecursionError) as error:
        message = "It is not JSON: use text, finite numbers, booleans, None, lists, dicts or pydantic models"
        raise Invalid(subject, [("", message)]) from error
    if len(data) > max_bytes:
        message = f"The JSON is {len(data):,} bytes, over the limit of {max_bytes:,}. "
        message += "Attach large content as a file"
        raise Invalid(subject, [("", message)])
    if depth_error := find_result_violation(data):
        raise Invalid(subject, [("", depth_error)])
    return Value(len(data), text)


def encode_step_result(subject: str, result: object) -> Value:
    """Like `encode_value`, but secret fields keep their values: the supplier's own code reads them back."""
    value = encode_value(subject, result, limits.MAX_STEP_BYTES)
    if value.text is None or SECRET_MASK not in value.text:
        return value
    original = TypeAdapter(object).dump_python(result, by_alias=True)
    return encode_value(subject, reveal_secrets(json.loads(value.text), original), limits.MAX_STEP_BYTES)


def _convert_to_jsonable(value: object) -> object:
    """Convert pydantic models and msgspec Structs, such as a backend's `Reply` returned from a step."""
    return to_jsonable_python(value, fallback=msgspec.to_builtins)


_encoder = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_convert_to_jsonable
)


def validate_content(subject: str, model: type[BaseModel], output: object) -> Result[BaseModel]:
    """`output` is an instance of `model`, a dict valid for it, or a `Result` of either."""
    data, parts = (output.data, output.parts) if isinstance(output, Result) else (output, ())
    try:
        # Validating an instance would apply its "after" validators a second time.
        return Result(data if isinstance(data, model) else model.model_validate(data), parts)
    except ValidationError as error:
        raise convert_validation_error(subject, error) from None


def serialize_content(subject: str, model: type[BaseModel], output: object) -> dict[str, Any]:
    """Return `{"data", "parts"?}` for what `validate_content` accepts."""
    content = validate_content(subject, model, output)
    try:
        # The declared model's serializer, so that a subclass's extra fields do not leak.
        dumped = model.__pydantic_serializer__.to_python(
            content.data, mode="json", by_alias=True, warnings="error"
        )
    except ValueError as error:
        raise Invalid(
            subject, [("", f"A field holds a value that {model.__name__} does not allow")]
        ) from error
    return {"data": dumped, "parts": serialize_parts(content.parts)} if content.parts else {"data": dumped}


def encode_result(model: type[BaseModel], output: object, proposal_id: str | None) -> Value:
    document = serialize_content("output", model, output)
    if proposal_id is not None:
        document["data"]["proposal_id"] = proposal_id
    return encode_value("output", document, limits.MAX_OUTPUT_BYTES)


def serialize_parts(parts: Sequence[Part]) -> object:
    if not isinstance(parts, list | tuple):
        raise Invalid("parts", [("parts", "Give a list, even of one part")])
    try:
        return msgspec.to_builtins(
            msgspec.convert([_convert_to_wire_part(part) for part in parts], _Parts),
            enc_hook=to_jsonable_python,
        )
    except ValueError as error:
        raise Invalid("parts", [("parts", str(error))]) from None


def _convert_to_wire_part(part: Part) -> object:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, File) and (part.mime or "").startswith("image/"):
        return {"type": "image", "url": part.url, "mime": part.mime, "alt": part.name[:500] or None}
    return {"type": _TAGS[type(part)], **vars(part)} if type(part) in _TAGS else part


def _normalize_uri(url: str) -> str:
    """Percent-encode `url`. Relay rejects a message with a raw space or non-ASCII character in a URL."""
    scheme, host, path, query, fragment = urlsplit(url.strip())
    host = host.encode("idna").decode()
    if scheme not in ("http", "https") or not re.fullmatch(HOST_PATTERN, host):
        raise ValueError("A URL must be absolute, starting with https:// and a valid host")
    quoted_components = [
        quote(_UNESCAPED_PERCENT.sub("%25", text), safe="%/?:@!$&'()*+,;=")
        for text in (path, query, fragment)
    ]
    return urlunsplit((scheme, host, *quoted_components))
