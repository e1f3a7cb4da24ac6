"""An order's input, from a file and from NAME=VALUE arguments."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from purvey.supplier.manifest_rules import resolve_reference
from purvey.testing.fake_relay.json_types import Json
from purvey_cli.customer.file_fields import FileUploader, build_file_value, refuse_upload
from purvey_cli.errors import CliError, create_unknown_name_error, normalize_homoglyphs
from purvey_cli.files import parse_json, read_json
from purvey_cli.output import print_status

_FIELD_PATTERN = re.compile(r"([^=＝]+?)([:：]?)[=＝](.*)", re.DOTALL)
_NON_TEXT_SCALAR_TYPES = {"boolean", "integer", "null", "number"}


def build_input(
    fields: Sequence[str], file: Path | None, schema: Json | None, upload: FileUploader = refuse_upload
) -> Json:
    """Values in `fields` override those in `file`. `schema` is the action's input schema, if known."""
    file_values = read_json(file) if file else {}
    if not isinstance(file_values, dict):
        raise CliError(f"{file} is not a JSON object.", 'Write the input alone, such as {"title": "你好"}.')
    for name in file_values:
        _check_field_name(name, schema, f" in {file}")
    argument_values: Json = {}
    for field in fields:
        name, value = _parse_field(field, schema, upload)
        if name in argument_values:
            raise CliError(f"{name} is given twice.", f"Keep one. For a list, write {name}:='[1, 2]'")
        argument_values[name] = value
    return file_values | argument_values


def format_order_command(action: str, schema: Json) -> str:
    """Return the command that orders `action`, with a placeholder for each required field."""
    return " ".join(["purvey order", action, *(f"{name}=..." for name in schema.get("required", []))])


def _parse_field(field: str, schema: Json | None, upload: FileUploader) -> tuple[str, Any]:
    if field.lstrip().startswith("{") or not (match := _FIELD_PATTERN.fullmatch(field)):
        raise CliError(
            f"{field!r} is not NAME=VALUE.",
            'Write it as title="two words": = with no space beside it, and plain quotes around a value '
            "that has spaces. For a JSON file, use --input FILE.",
        )
    name, is_json, text = match[1].strip(), match[2], match[3]
    _check_field_name(name, schema)
    if is_json:
        return name, parse_json(text, f"The value of {name}")
    properties = (schema or {}).get("properties", {})
    _check_is_one_field(name, text, properties)
    if text.startswith("@"):
        return name, build_file_value(name, text, properties.get(name), schema or {}, upload)
    types = _get_schema_types(properties.get(name, {}), schema or {})
    if not types or "string" in types:
        if re.fullmatch("“.*”|‘.*’", text):
            print_status(
                f'The curly quotes are sent as part of {name}. Only plain " quotes are left out.', "yellow"
            )
        return name, text
    try:
        return name, parse_json(
            normalize_homoglyphs(text).lower() if types <= _NON_TEXT_SCALAR_TYPES else text, name
        )
    except CliError as error:
        raise CliError(
            f"{name} takes {' or '.join(sorted(types))}, not {text!r}.",
            'Write it as JSON does, with plain punctuation: 1200, 0.5, true, ["a", "b"].',
        ) from error


def _check_field_name(name: str, schema: Json | None, location_suffix: str = "") -> None:
    """Reject a `name` that is not in `schema`, because the action would ignore it silently."""
    if (
        schema
        and name not in (properties := schema.get("properties", {}))
        and not schema.get("additionalProperties")
    ):
        error = create_unknown_name_error("input field", name, properties)
        raise CliError(f"{error.message.removesuffix('.')}{location_suffix}.", error.next_step)


def _check_is_one_field(name: str, text: str, properties: Json) -> None:
    """Reject `text` that contains another field: shells do not split on commas or full-width spaces."""
    for other in re.findall(r"[,;，；、\u3000\xa0] ?(\w+)[=＝]", text):
        if other in properties and other != name:
            raise CliError(
                f"{other}= has become part of the value of {name}.",
                f"Put only a plain space between fields. If you meant it as text, write {name}:='\"...\"'.",
            )


def _get_schema_types(schema: Any, root: Json) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    if "$ref" in schema:
        schema = resolve_reference(schema["$ref"], root) or {}
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return {name for option in options for name in _get_schema_types(option, root)}
    declared = schema.get("type", [])
    return {declared} if isinstance(declared, str) else set(declared)
