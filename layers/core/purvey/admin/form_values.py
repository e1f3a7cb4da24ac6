"""Conversion between the JSON value of a scalar field and the text of its input."""

import json
import re
from datetime import time
from decimal import Decimal
from typing import Any, NoReturn

from pydantic import AnyHttpUrl, TypeAdapter

from purvey.admin.field_schemas import FieldSchema
from purvey.admin.money import parse_integer, parse_number, parse_yuan
from purvey.admin.translations import format_china_time
from purvey.orders.limits import CHINA_TIMEZONE
from purvey.supplier.money import format_yuan

JSON_ENCODED_KINDS = ("choice", "json")
_UTC_OFFSET_SUFFIX = time(tzinfo=CHINA_TIMEZONE).strftime("%:z")
_HTTP_URL = TypeAdapter(AnyHttpUrl)


def encode_option(choice: Any) -> str:
    return json.dumps(choice, ensure_ascii=False)


def parse_text(field_schema: FieldSchema, text: str) -> Any:
    """Raises `NumberParseError` for a number and `ValueError` for JSON."""
    match field_schema.kind:
        case "money":
            return parse_yuan(text)
        case "integer":
            return parse_integer(text)
        case "number":
            return float(parse_number(text))
        case "decimal":
            return f"{parse_number(text):f}"
        case _ if field_schema.kind in JSON_ENCODED_KINDS:
            return json.loads(text, parse_constant=_reject_json_constant)
        case "date-time" if not field_schema.is_naive and re.fullmatch(r"[0-9-]{10}T[0-9:.]+", text):
            return text + _UTC_OFFSET_SUFFIX
        case "text":
            return text.rstrip()  # Chinese paragraphs begin with spaces
    return text.strip()


def format_text(field_schema: FieldSchema, value: Any) -> str:
    """Format `value` as input text. This is the inverse of `parse_text`."""
    match field_schema.kind:
        case _ if value is None:
            return ""
        case "money":
            return format_yuan(value).replace("¥", "")
        case "number" | "decimal":
            return f"{Decimal(str(value)):f}"  # without an exponent
        case "date-time":
            return format_china_time(value).replace(" ", "T")
        case "time":  # a browser blanks a time input whose value has microseconds or an offset
            return re.sub(r"^(\d\d:\d\d:\d\d).*", r"\1", value).removesuffix(":00")
        case _ if field_schema.kind in JSON_ENCODED_KINDS:
            return encode_option(value)
    return str(value)


def is_http_url(text: str) -> bool:
    """The URL parser alone would repair spaces and a missing slash, but the text is sent as typed."""
    try:
        _HTTP_URL.validate_python(text)
    except ValueError:
        return False
    return bool(re.fullmatch(r"https?://[^\s/]\S*", text, re.IGNORECASE))


def _reject_json_constant(constant: str) -> NoReturn:
    raise ValueError(constant)
