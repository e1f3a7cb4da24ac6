"""Relay's rules for a manifest: its structure, then the M rules, then the P rules."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NotRequired, TypedDict
from urllib.parse import unquote

from jsonpointer import JsonPointerException, resolve_pointer
from pydantic import AfterValidator, Field, TypeAdapter
from pydantic_core import PydanticCustomError

from purvey.testing.fake_relay.action_schemas import find_compile_errors
from purvey.testing.fake_relay.json_types import (
    Cents,
    Integer,
    Issue,
    Json,
    encode_json,
    find_issues,
    format_pointer,
)
from purvey.testing.fake_relay.schemas import Uri

MAX_MANIFEST_BYTES = 128 * 1024
MAX_AMOUNT_REFS = 7
WARNING_RULES = ("M-BILL-2", "M-MODE-1", "P-FEE-0")


def _require_condition(condition: bool, message: str) -> None:
    if not condition:
        raise PydanticCustomError("manifest", "{message}", {"message": message})


def _validate_https(url: str) -> str:
    _require_condition(url.startswith("https://"), "Should start with https://")
    return url


def _validate_unique(names: list[str]) -> list[str]:
    _require_condition(len(set(names)) == len(names), "Should not contain duplicates")
    return names


def _validate_object_schema(schema: Json) -> Json:
    _require_condition(schema.get("type") == "object", 'Should have "type": "object" at its root')
    return schema


def _validate_amount(amount: object) -> object:
    match amount:
        case {"from": str(source), **rest}:
            valid = not rest and bool(re.fullmatch(r"input\.[A-Za-z_][A-Za-z0-9_]*", source))
        case _:
            valid = amount == "none" or not find_issues(amount, _CENTS)
    _require_condition(valid, 'Should be "none", an integer of fen, or {"from": "input.<field>"}')
    return amount


_CENTS: TypeAdapter[int] = TypeAdapter(Cents)
HttpsUri = Annotated[Uri, AfterValidator(_validate_https)]
ObjectSchema = Annotated[dict[str, Any], AfterValidator(_validate_object_schema)]
Name = Annotated[str, Field(min_length=1, max_length=100)]
Category = Annotated[str, Field(min_length=1, max_length=50)]


class Binding(TypedDict):
    help_url: HttpsUri
    instructions: NotRequired[Annotated[str, Field(max_length=500)]]


class Supplier(TypedDict):
    name: Name
    description: Annotated[str, Field(min_length=1, max_length=1000)]
    locale: Annotated[str, Field(pattern="^[a-z]{2}(-[A-Z]{2})?$")]
    categories: Annotated[
        list[Category], Field(min_length=1, max_length=10), AfterValidator(_validate_unique)
    ]
    region: NotRequired[Annotated[str, Field(max_length=100)]]
    user_binding: Literal["none", "token", "oauth"]
    binding: NotRequired[Binding]


class Endpoint(TypedDict):
    url: HttpsUri
    auth: Literal["hmac-sha256"]
    max_concurrency: NotRequired[Annotated[Integer, Field(ge=1, le=1000)]]


class Action(TypedDict):
    name: Annotated[str, Field(pattern="^[a-z][a-z0-9_]{1,63}$")]
    title: Name
    description: NotRequired[Annotated[str, Field(max_length=1000)]]
    input: ObjectSchema
    output: NotRequired[ObjectSchema]
    display_fields: NotRequired[Annotated[list[str], Field(max_length=10)]]
    readonly: NotRequired[bool]
    risk: Literal["low", "medium", "high"]
    confirm: Literal["never", "by_grant", "always"]
    mode: Literal["sync", "async", "async_multi"]
    billing: Literal["none", "on_accept", "on_complete"]
    fee: Cents
    amount: Annotated[Any, AfterValidator(_validate_amount)]
    timeout_seconds: NotRequired[Annotated[Integer, Field(ge=60, le=604_800)]]
    tags: NotRequired[Annotated[list[Annotated[str, Field(max_length=30)]], Field(max_length=10)]]


class Manifest(TypedDict):
    rsp: Literal["1.0"]
    supplier: Supplier
    endpoint: Endpoint
    actions: Annotated[list[Action], Field(min_length=1, max_length=100)]


_MANIFEST = TypeAdapter(Manifest)


def filter_errors(issues: list[Issue]) -> list[Issue]:
    return [issue for issue in issues if issue.rule not in WARNING_RULES]


def find_schema_issues(manifest: Any) -> list[Issue]:
    """Return the structural violations or, if there are none, the violations of the M rules."""
    if (size := len(encode_json(manifest))) > MAX_MANIFEST_BYTES:
        return [Issue("", f"The manifest has {size} bytes; Relay's limit is {MAX_MANIFEST_BYTES}")]
    if issues := find_issues(manifest, _MANIFEST, forbid_extra=True):
        return issues
    supplier = manifest["supplier"]
    if supplier["user_binding"] != "none" and "binding" not in supplier:
        issues.append(
            Issue("/supplier/binding", "Binding needs a help_url, where users get a code", "M-BIND-1")
        )
    names = [action["name"] for action in manifest["actions"]]
    for index, action in enumerate(manifest["actions"]):
        action_issues = [*_find_action_issues(action, names[:index]), *_find_input_issues(action)]
        issues += [
            issue._replace(path=format_pointer("actions", index) + issue.path) for issue in action_issues
        ]
    return issues


def _find_action_issues(action: Json, earlier_names: list[str]) -> Iterator[Issue]:
    free, readonly, sync = action["billing"] == "none", action.get("readonly"), action["mode"] == "sync"
    if action["name"] in earlier_names:
        yield Issue("/name", f"An earlier action is also named {action['name']}", "M-NAME-1")
    if action["risk"] == "low" and not (readonly and free):
        yield Issue("/risk", "Only a read-only action with billing none may have low risk", "M-RISK-1")
    if free and action["fee"]:
        yield Issue("/fee", "With billing none, the fee should be 0", "M-FEE-1")
    if sync and action["billing"] == "on_accept":
        yield Issue("/billing", "A sync action is never accepted; bill it on_complete", "M-BILL-1")
    if readonly and not free:
        yield Issue("/readonly", "Relay ignores the billing of a read-only action", "M-BILL-2")
    if sync and "timeout_seconds" in action:
        yield Issue("/timeout_seconds", "A timeout has no effect on a sync action", "M-MODE-1")
    for schema_key in ("input", "output"):
        if schema_key in action and (errors := find_compile_errors(action[schema_key])):
            yield Issue(f"/{schema_key}", f"Not JSON Schema 2020-12: {'; '.join(errors[:3])}", "M-SCHEMA-1")


def _find_input_issues(action: Json) -> Iterator[Issue]:
    """These rules run even if M-SCHEMA-1 fails, so `action["input"]` may be an invalid schema."""
    schema = action["input"]
    fields = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    if isinstance(action["amount"], dict):
        name = action["amount"]["from"].removeprefix("input.")
        if name not in fields:
            yield Issue("/amount", f"The input has no field {name}", "M-AMT-1")
        elif not _is_integer(fields[name], schema):
            yield Issue("/amount", f'The field {name} should have "type": "integer"', "M-AMT-2")
        elif name not in required:
            yield Issue("/amount", f"The field {name} should be required", "M-AMT-3")
    for index, name in enumerate(action.get("display_fields", ())):
        if name not in fields:
            yield Issue(f"/display_fields/{index}", f"The input has no field {name}", "M-DISP-1")


def _is_integer(field: Any, root: Json, remaining_refs: int = MAX_AMOUNT_REFS) -> bool:
    match field:
        case {"type": "integer"}:
            return True
        case {"$ref": str(reference)} if remaining_refs and reference.startswith("#/"):
            return _is_integer(_resolve_reference(root, reference), root, remaining_refs - 1)
    return False


def _resolve_reference(root: Json, reference: str) -> Any:
    try:
        return resolve_pointer(root, unquote(reference.removeprefix("#")))
    except (JsonPointerException, ValueError):
        return None


def find_policy_issues(manifest: Json) -> list[Issue]:
    """Return the violations of the P rules. `manifest` must have no schema errors."""
    issues = []
    if manifest["supplier"]["user_binding"] == "oauth":
        issues.append(
            Issue("/supplier/user_binding", "Relay does not offer oauth yet; use token", "P-BIND-1")
        )
    for index, action in enumerate(manifest["actions"]):
        if action["billing"] == "none" or action.get("readonly") or action["amount"] != "none":
            continue
        path = format_pointer("actions", index, "fee")
        if action["fee"] == 0:
            issues.append(Issue(path, "A billed action with no amount should have a fee", "P-FEE-0"))
        elif not 100 <= action["fee"] <= 10_000:
            issues.append(Issue(path, "A fixed fee should be 100 to 10000 fen", "P-FEE-1"))
    return issues
