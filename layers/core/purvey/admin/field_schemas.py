"""Derives each field's widget kind, label and hint from a model's JSON schema."""

import re
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Literal, cast

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema

from purvey.supplier.manifest_rules import resolve_reference
from purvey.supplier.money import convert_label_to_yuan, is_money_field

# The first clause of a description, if it is short. Punctuation inside parentheses does not end it.
_HEADING = re.compile(
    r"((?:[^，,：:；;。\n（(]|[（(][^）)]*[）)]){1,16})(?:[，,：:；;。\n]\s*(.*))?", re.DOTALL
)
_UNIT_IN_HINT = re.compile(r"(?<![部积评百])分(?![期钟别摊])|元|\b(cents?|fen|yuan)\b", re.IGNORECASE)


def derive_label_and_hint(name: str, title: str, description: str, *, is_money: bool) -> tuple[str, str]:
    default_title = name.title().replace("_", " ").strip()  # the title that pydantic generates
    label, hint = title or default_title, description
    if label == default_title and (heading := _HEADING.fullmatch(description)):
        label, hint = heading[1], heading[2] or ""
    return _replace_fen_with_yuan(label, hint) if is_money else (label, hint)


def mentions_yuan(label: str) -> bool:
    return bool(re.search(r"[（(，,\s以位：:](元|yuan)", label))


def _replace_fen_with_yuan(label: str, hint: str) -> tuple[str, str]:
    """The input is in yuan, so a label or hint that mentions fen would cause a 100x error."""
    return convert_label_to_yuan(label), "" if _UNIT_IN_HINT.search(hint) else hint


type Schema = dict[str, Any]
type FieldKind = Literal[
    "text", "line", "link", "integer", "number", "decimal", "money", "choice", "choices",
    "date", "time", "date-time", "file", "object", "list", "json",
]  # fmt: skip

_LOWER_BOUND_KEYWORDS = {"minimum", "exclusiveMinimum"}


@dataclass(frozen=True)
class FieldSchema:
    kind: FieldKind
    label: str = ""
    hint: str = ""
    required: bool = False
    nullable: bool = False
    signed: bool = False  # a mobile numeric keypad may lack a minus key
    is_naive: bool = False  # a datetime that must have no UTC offset
    accepts_any_scheme: bool = False  # a URL type, whose own validator decides which schemes are valid
    default: Any = None
    has_default_factory: bool = False  # the default is unknown until the model is validated
    choices: tuple[Any, ...] = ()
    fields: dict[str, "FieldSchema"] = field(default_factory=dict)
    item: "FieldSchema | None" = None

    @property
    def is_optional_group(self) -> bool:
        return self.kind == "object" and (self.nullable or self.has_default_factory)


class _FormSchemaGenerator(GenerateJsonSchema):
    """Adds the distinctions that a form needs and JSON Schema does not make."""

    def datetime_schema(self, schema: core_schema.DatetimeSchema) -> Schema:
        return super().datetime_schema(schema) | {"x-naive": schema.get("tz_constraint") == "naive"}

    def decimal_schema(self, schema: core_schema.DecimalSchema) -> Schema:
        return {"type": "number", "x-decimal": True}


@cache
def get_json_schema(model: type[BaseModel]) -> Schema:
    return model.model_json_schema(schema_generator=_FormSchemaGenerator)


def resolve_subschema(reference: str, root: Schema) -> Schema:
    """Return the target of the local `$ref` `reference`. Raises KeyError if `root` does not contain it."""
    if (target := resolve_reference(reference, root)) is None:
        raise KeyError(reference)
    return cast(Schema, target)


@cache
def get_field_schema(model: type[BaseModel]) -> FieldSchema:
    schema = get_json_schema(model)
    return replace(_build_field_schema(schema, "", schema, frozenset()), required=True, hint="")


def _build_field_schema(
    schema: Schema, name: str, root: Schema, visited_references: frozenset[str]
) -> FieldSchema:
    options = schema.get("anyOf") or schema.get("oneOf") or [schema]
    non_null_options = [option for option in options if option.get("type") != "null"]
    if len(non_null_options) != 1:
        field_schema = FieldSchema("json")
    elif reference := non_null_options[0].get("$ref"):
        target = resolve_subschema(reference, root)
        # A recursive model would expand infinitely, so the recursive field is edited as JSON.
        field_schema = (
            FieldSchema("json")
            if reference in visited_references
            else _build_field_schema(target, name, root, visited_references | {reference})
        )
        field_schema = replace(field_schema, label="", hint="")  # hide the class name and docstring
    else:
        field_schema = _build_concrete_field_schema(non_null_options[0], name, root, visited_references)
    is_money = "money" in (field_schema.kind, field_schema.item and field_schema.item.kind)
    label, hint = derive_label_and_hint(
        name, schema.get("title", ""), schema.get("description", ""), is_money=is_money
    )
    return replace(
        field_schema,
        label=label,
        hint=hint,
        nullable=field_schema.nullable or len(non_null_options) < len(options),
        default=schema.get("default", schema.get("const")),
    )


def _build_concrete_field_schema(
    schema: Schema, name: str, root: Schema, visited_references: frozenset[str]
) -> FieldSchema:
    if "enum" in schema or "const" in schema:
        choices = tuple(schema.get("enum") or [schema["const"]])
        return FieldSchema("choice", choices=choices, nullable=None in choices)
    match schema:
        case {"type": "boolean"}:
            return FieldSchema("choice", choices=(True, False))
        case {"type": "integer"}:
            return FieldSchema(
                "money" if is_money_field(name) else "integer", signed=schema.get("minimum", 0) < 0
            )
        case {"x-decimal": True}:
            return FieldSchema("decimal")
        case {"type": "number"}:
            return FieldSchema(
                "number",
                signed=min(schema.get(bound, 0) for bound in _LOWER_BOUND_KEYWORDS) < 0
                or not _LOWER_BOUND_KEYWORDS & schema.keys(),
            )
        case {"type": "string", "format": "date" | "time" | "date-time" as kind}:
            return FieldSchema(kind, is_naive=schema.get("x-naive", False))
        case {"type": "string", "format": "uri"}:
            return FieldSchema("link", accepts_any_scheme=True)
        case {"type": "string"} if re.search(r"(^|_)urls?$", name):
            return FieldSchema("link")
        case {"type": "string"}:
            is_single_line = "format" in schema or "pattern" in schema or schema.get("maxLength", 999) <= 200
            return FieldSchema("line" if is_single_line else "text")
        case {"type": "array", "items": dict(items)} if "prefixItems" not in schema:
            item = _build_field_schema(items, name, root, visited_references)
            return (
                FieldSchema("choices", choices=item.choices)
                if item.kind == "choice" and schema.get("uniqueItems")  # checkboxes have no order or repeats
                else FieldSchema("list", item=replace(item, required=True))
            )
        case {"title": "File", "properties": {"url": _, "name": _, "mime": _, "size": _}}:
            return FieldSchema("file")
        case {"type": "object", "properties": properties}:
            fields = {
                key: replace(
                    _build_field_schema(value, key, root, visited_references),
                    required=key in schema.get("required", ()),
                    has_default_factory=key not in schema.get("required", ()) and "default" not in value,
                )
                for key, value in properties.items()
            }
            return FieldSchema("object", fields=fields)
    return FieldSchema("json")
