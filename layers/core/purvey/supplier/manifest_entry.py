"""Builds and validates an action's manifest entry."""

import inspect
from collections.abc import Iterator
from typing import Any, Literal, Protocol, cast

from pydantic import BaseModel
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema

from purvey.orders.record import Mode
from purvey.supplier import manifest_rules
from purvey.supplier.errors import DefinitionError
from purvey.supplier.inputs import get_extra_setting
from purvey.supplier.options import Options, get_billing, get_duration_seconds
from purvey.supplier.relay_schemas import RelaySchemaGenerator
from purvey.supplier.signatures import Function

_DEFAULT_CONFIRM_BY_RISK = {"low": "never", "medium": "by_grant", "high": "always"}
# The error message for each field that can fail the manifest's structure check.
_FIELD_ERROR_MESSAGES = {
    "name": "a name is 2 to 64 of a-z, 0-9 and _, starting with a letter. Rename it or pass name=",
    "title": "title is text of 1 to 100 characters",
    "description": "description (or the docstring) is text of 1000 characters at most",
    "mode": 'mode is "sync", "async" or "async_multi"',
    "risk": 'risk is "low", "medium" or "high"',
    "confirm": 'confirm is "never", "by_grant" or "always"',
    "billing": 'billing is "none", "on_accept" or "on_complete"',
    "fee": "relay_fee_cents is an integer of fen, such as 200 for ¥2",
    "amount": "amount is an integer of fen, or the name of a top-level input field",
    "timeout_seconds": "timeout must be from one minute to seven days",
    "display_fields": "display_fields is a list of 10 input field names at most",
    "tags": "tags is a list of 10 texts at most, each of 30 characters at most",
    "readonly": "readonly is True or False",
}


class ActionMetadata(Protocol):
    """The members of `Action` that its manifest entry is built from. `str()` gives the error prefix."""

    name: str
    title: str
    mode: Mode
    readonly: bool
    options: Options
    input: type[BaseModel]
    output: type[BaseModel]
    proposal: type[BaseModel] | None

    @property
    def function(self) -> Function | None: ...


class ClosedInputSchemaGenerator(RelaySchemaGenerator):
    """States what `parse_input` enforces: an input model that does not set `extra` has no unknown fields."""

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        return self._close_object(super().model_schema(schema), schema)

    def dataclass_schema(self, schema: Any) -> JsonSchemaValue:
        return self._close_object(super().dataclass_schema(schema), schema)

    def _close_object(self, json_schema: JsonSchemaValue, schema: CoreSchema) -> JsonSchemaValue:
        is_open = get_extra_setting(cast(Any, schema)["cls"]) is not None
        if self.mode == "validation" and "properties" in json_schema and not is_open:
            json_schema.setdefault("additionalProperties", False)
        return json_schema


def build_manifest_entry(action: ActionMetadata) -> dict[str, Any]:
    output = _build_schema(action, action.output, "serialization")
    if action.proposal:
        _build_schema(action, action.proposal, "serialization")  # validated, but not in the manifest
        output["properties"] = {**output.get("properties", {}), "proposal_id": {"type": "string"}}
    return _build_entry(action, _build_schema(action, action.input, "validation"), output)


def validate_manifest_entry(action: ActionMetadata) -> None:
    # This runs on every cold start and schema generation is slow, so it is done only if a rule needs it.
    references_input_fields = isinstance(action.options.get("amount"), str) or action.options.get(
        "display_fields"
    )
    entry = _build_entry(
        action,
        _build_schema(action, action.input, "validation") if references_input_fields else {"type": "object"},
        None,
    )
    if structure_error := manifest_rules.check_structure(entry, manifest_rules.ActionEntry):
        field = structure_error.path.removeprefix("/").partition("/")[0]
        raise DefinitionError(f"{action}: {_FIELD_ERROR_MESSAGES.get(field, structure_error.message)}.")
    for finding in (*manifest_rules.check_action_rules(entry), *manifest_rules.check_policy_rules(entry)):
        if finding.level == "error":
            raise DefinitionError(f"{action}: {finding.message} (Relay's rule {finding.rule})")


def _build_entry(action: ActionMetadata, input: object, output: object) -> dict[str, Any]:
    options = action.options
    amount: object = options.get("amount")
    billing = get_billing(options)
    risk = options.get("risk", "low" if billing == "none" else "medium")
    if isinstance(amount, str):
        amount = {"from": f"input.{amount}"}
    return manifest_rules.omit_none(
        name=action.name,
        title=action.title,
        description=options.get("description", action.function and inspect.getdoc(action.function)),
        input=input,
        output=output,
        display_fields=options.get("display_fields"),
        readonly=action.readonly,
        risk=risk,
        confirm=options.get("confirm", _DEFAULT_CONFIRM_BY_RISK.get(str(risk), "always")),
        mode=action.mode,
        billing=billing,
        fee=options.get("relay_fee_cents", 0),
        amount="none" if amount is None else amount,
        timeout_seconds=get_duration_seconds(options, "timeout"),
        tags=options.get("tags"),
    )


def _build_schema(
    action: ActionMetadata, model: type[BaseModel], mode: Literal["validation", "serialization"]
) -> dict[str, Any]:
    try:
        schema = model.model_json_schema(mode=mode, schema_generator=ClosedInputSchemaGenerator)
    except RuntimeError as error:
        hint = "Use JSON-serializable field types."
        raise DefinitionError(f"{action}: {model.__name__} has no JSON Schema ({error}). {hint}") from None
    if reference := schema.pop("$ref", None):  # a recursive model; Relay requires an object at the root
        schema |= cast(dict[str, Any], manifest_rules.resolve_reference(reference, schema))
    for name, field in schema.get("properties", {}).items():
        subschemas = list(_walk_schema(field, schema, set()))
        location = f"{action}: {model.__name__}.{name}"
        if any(node.get("x-pii") is True for node in subschemas):  # Relay reads it only on a top-level field
            field["x-pii"] = True
        if mode == "serialization" and any(node.get("writeOnly") is True for node in subschemas):
            hint = "pydantic would deliver it as asterisks. Use Personal[str] instead of SecretStr."
            raise DefinitionError(f"{location} is a secret type, and {hint}")
        if mode == "validation" and any(_is_recursive_union(node, schema) for node in subschemas):
            hint = 'Give each a Literal field, and the union Field(discriminator="that field").'
            raise DefinitionError(
                f"{location} has a union of models that contain that union recursively. {hint}"
            )
    return schema


def _is_recursive_union(union: dict[str, Any], root: dict[str, Any]) -> bool:
    """pydantic tries each member at each level, so validation time is exponential in the input's depth."""
    options = union.get("anyOf")
    models = [option for option in options if "$ref" in option] if isinstance(options, list) else []
    return sum(any(node is union for node in _walk_schema(model, root, set())) for model in models) > 1


def _walk_schema(
    node: object, root: dict[str, Any], visited_references: set[str]
) -> Iterator[dict[str, Any]]:
    """Yield `node` and every schema that it contains or references."""
    if isinstance(node, dict):
        yield node
        reference, node = node.get("$ref"), list(node.values())
        if isinstance(reference, str) and reference not in visited_references:
            visited_references.add(reference)
            node.append(manifest_rules.resolve_reference(reference, root))
    for child in node if isinstance(node, list) else ():
        yield from _walk_schema(child, root, visited_references)
