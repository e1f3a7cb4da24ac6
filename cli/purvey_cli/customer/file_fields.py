"""Converts the NAME=@FILE argument of `purvey order` to the value that the field's schema describes."""

import base64
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from purvey.supplier.manifest_rules import resolve_reference
from purvey.supplier.mime import guess_mime_type
from purvey.testing.fake_relay.json_types import Json
from purvey_cli.errors import CliError
from purvey_cli.files import parse_json, read_bytes
from purvey_cli.output import print_status

# Returns a URL from which the supplier's code can download (file name, content).
type FileUploader = Callable[[str, bytes], str]


def build_file_value(name: str, argument: str, field_schema: Any, root: Json, upload: FileUploader) -> Any:
    """`argument` starts with @. In a text field it stays text, such as @alice, unless it names a file."""
    schema, path = _resolve_schema(field_schema, root), Path(argument[1:])
    with suppress(RuntimeError):  # a shell does not expand ~ after the @
        path = path.expanduser()
    is_link = schema.get("format") == "uri" or bool(re.search(r"(^|_)urls?$", name))
    is_base64 = schema.get("format") in ("base64", "base64url") or schema.get("contentEncoding") == "base64"
    is_text = schema.get("type", "string") == "string" and not (is_link or is_base64)
    if is_text and not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises for a long text)
        print_status(f"There is no file {path}, so {name} is sent as the text {argument}", "yellow")
        return argument
    if schema.get("type") == "array" and path.suffix != ".json":
        return [build_file_value(name, argument, schema.get("items"), root, upload)]
    data = read_bytes(path)
    if "url" in (properties := schema.get("properties", {})):
        file = {"url": upload(path.name, data), "name": path.name, "mime": guess_mime_type(path.name)}
        return {key: value for key, value in (file | {"size": len(data)}).items() if key in properties}
    if schema.get("type", "string") != "string":
        return parse_json(data, str(path))
    if is_base64:
        encode = base64.urlsafe_b64encode if schema.get("format") == "base64url" else base64.b64encode
        return encode(data).decode()
    if is_text and not (guess_mime_type(path.name) or "").startswith(("image/", "application/pdf")):
        with suppress(UnicodeDecodeError):
            return data.decode("utf-8-sig")
    return upload(path.name, data)


def refuse_upload(file_name: str, data: bytes) -> str:
    raise CliError(
        f"{file_name} would be sent as a link, which works only on purvey dev and without --save.",
        "Put the file on a web server and give its URL. Text files must be UTF-8.",
    )


def _resolve_schema(schema: Any, root: Json) -> Json:
    """Follow a reference, and select the first alternative that is not null."""
    if not isinstance(schema, dict):
        return {}
    if "$ref" in schema:
        target = resolve_reference(schema["$ref"], root)
        return target if isinstance(target, dict) else {}
    options = schema.get("anyOf") or schema.get("oneOf") or ()
    option = next((option for option in options if option.get("type") != "null"), None)
    return _resolve_schema(option, root) if option else schema
