"""Relay's manifest rules, applied to each definition at import and to the complete manifest."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from purvey.orders.limits import MAX_AMOUNT_CENTS

Risk = Literal["low", "medium", "high"]
Confirm = Literal["never", "by_grant", "always"]
Billing = Literal["none", "on_accept", "on_complete"]

_Cents = Annotated[int, Meta(ge=0, le=MAX_AMOUNT_CENTS)]
# The authority component of a URI.
HOST_PATTERN = r"([-0-9A-Za-z._~:]+@)?([-0-9A-Za-z._~]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?"
_Https = Annotated[
    str,
    Meta(pattern=rf"^https://{HOST_PATTERN}([/?#]([-0-9A-Za-z._~/?#:@!$&'()*+,;=]|%[0-9A-Fa-f]{{2}})*)?\Z"),
]
_MAX_REFS = 7


class Finding(Struct, frozen=True):
    rule: str
    level: Literal["error", "warning"]
    path: str
    message: str  # names the fix


class _Strict(Struct, forbid_unknown_fields=True):
    pass


class _AmountField(_Strict):
    source: Annotated[str, Meta(pattern=r"^input\.[A-Za-z_][A-Za-z0-9_]*\Z")] = msgspec.field(name="from")


class _ObjectSchema(Struct):
    type: Literal["object"]


class ActionEntry(_Strict):
    name: Annotated[str, Meta(pattern=r"^[a-z][a-z0-9_]{1,63}\Z")]
    title: Annotated[str, Meta(min_length=1, max_length=100)]
    input: _ObjectSchema
    risk: Risk
    confirm: Confirm
    mode: Literal["sync", "async", "async_multi"]
    billing: Billing
    fee: _Cents
    amount: Literal["none"] | _Cents | _AmountField
    description: Annotated[str, Meta(max_length=1000)] = ""
    output: _ObjectSchema | msgspec.UnsetType = msgspec.UNSET
    display_fields: Annotated[list[str], Meta(max_length=10)] = []
    readonly: bool = False
    timeout_seconds: Annotated[int, Meta(ge=60, le=604_800)] = 86_400
    tags: Annotated[list[Annotated[str, Meta(max_length=30)]], Meta(max_length=10)] = []


class _Binding(_Strict):
    help_url: _Https
    instructions: Annotated[str, Meta(max_length=500)] = ""


class SupplierEntry(_Strict):
    name: Annotated[str, Meta(min_length=1, max_length=100)]
    description: Annotated[str, Meta(min_length=1, max_length=1000)]
    locale: Annotated[str, Meta(pattern=r"^[a-z]{2}(-[A-Z]{2})?\Z")]
    categories: Annotated[
        list[Annotated[str, Meta(min_length=1, max_length=50)]], Meta(min_length=1, max_length=10)
    ]
    user_binding: Literal["none", "token", "oauth"]
    region: Annotated[str, Meta(max_length=100)] = ""
    binding: _Binding | msgspec.UnsetType = msgspec.UNSET

    def __post_init__(self) -> None:
        if len(set(self.categories)) < len(self.categories):
            raise ValueError("Each of the categories may be named only once")


class EndpointEntry(_Strict):
    url: _Https
    auth: Literal["hmac-sha256"]
    max_concurrency: Annotated[int, Meta(ge=1, le=1000)] = 1000


class Manifest(_Strict):
    rsp: Literal["1.0"]
    supplier: SupplierEntry
    endpoint: EndpointEntry
    actions: Annotated[list[ActionEntry], Meta(min_length=1, max_length=100)]


def omit_none(**fields: object) -> dict[str, Any]:
    """Relay requires an unset optional field to be omitted, not null."""
    return {key: value for key, value in fields.items() if value is not None}


def check_structure(document: object, struct_type: type[Struct]) -> Finding | None:
    try:
        msgspec.convert(document, struct_type)
    except msgspec.ValidationError as error:
        message, _, path = str(error).partition(" - at `$")
        return Finding(
            "structure", "error", path.rstrip("`").replace("]", "").translate(_PATH_TO_POINTER), message
        )
    return None


_PATH_TO_POINTER = str.maketrans(".[", "//")


def check_action_rules(entry: dict[str, Any]) -> Iterator[Finding]:
    """Apply the M rules, except M-SCHEMA-1, to a well-formed `entry`. Paths are relative to `entry`."""
    billed, readonly, sync = entry["billing"] != "none", entry.get("readonly", False), entry["mode"] == "sync"
    if entry["risk"] == "low" and (billed or not readonly):
        message = (
            'risk="low" is only for free, read-only actions. Use "medium", or "high" if it publishes or pays.'
        )
        yield Finding("M-RISK-1", "error", "/risk", message)
    if not billed and entry["fee"]:
        yield Finding(
            "M-FEE-1", "error", "/fee", 'billing="none" allows no relay_fee_cents. Remove one of them.'
        )
    if entry["billing"] == "on_accept" and sync:
        yield Finding("M-BILL-1", "error", "/billing", 'A sync action bills "on_complete", not "on_accept".')
    fields = entry["input"].get("properties", {})
    if isinstance(entry["amount"], dict):
        field = entry["amount"]["from"].removeprefix("input.")
        if field not in fields:
            message = f"amount={field!r} is not an input field. Name one of: {', '.join(fields)}."
            yield Finding("M-AMT-1", "error", "/amount", message)
        elif not _is_integer(fields[field], entry["input"]):
            yield Finding(
                "M-AMT-2", "error", "/amount", f"The amount field {field!r} must be an int, in fen."
            )
        elif field not in entry["input"].get("required", []):
            yield Finding("M-AMT-3", "error", "/amount", f"The amount field {field!r} must have no default.")
    for index, field in enumerate(entry.get("display_fields", [])):
        if field not in fields:
            message = f"display_fields: {field!r} is not an input field. Choose from: {', '.join(fields)}."
            yield Finding("M-DISP-1", "error", f"/display_fields/{index}", message)
    if readonly and billed:
        yield Finding(
            "M-BILL-2", "warning", "/readonly", "Relay ignores a read-only action's billing. Remove it."
        )
    if sync and "timeout_seconds" in entry:
        yield Finding("M-MODE-1", "warning", "/timeout_seconds", "A sync action ignores timeout. Remove it.")


def check_policy_rules(entry: dict[str, Any]) -> Iterator[Finding]:
    if entry["billing"] == "none" or entry.get("readonly") or entry["amount"] != "none":
        return
    if entry["fee"] == 0:
        yield Finding(
            "P-FEE-0",
            "warning",
            "/fee",
            "The action is billed but has no fee. Set relay_fee_cents or amount.",
        )
    elif not 100 <= entry["fee"] <= 10_000:
        yield Finding("P-FEE-1", "error", "/fee", "relay_fee_cents must be from 100 to 10000 (¥1 to ¥100).")


def resolve_reference(reference: str, root: object) -> object:
    """Return the target of the local `$ref` `reference` in `root`, or None."""
    from urllib.parse import unquote

    from jsonpointer import EndOfList, JsonPointer, JsonPointerException

    if not reference.startswith("#"):
        return None
    # Decoded per segment, so that %2F remains part of a key.
    pointer = "/".join(unquote(segment).replace("/", "~1") for segment in reference[1:].split("/"))
    try:
        target = JsonPointer(pointer).resolve(root)
    except JsonPointerException:
        return None
    return None if isinstance(target, EndOfList) else target


def _is_integer(schema: object, root: dict[str, Any]) -> bool:
    for _ in range(_MAX_REFS + 1):
        if not isinstance(schema, dict):
            return False
        if "type" in schema:
            return bool(schema["type"] == "integer")
        schema = resolve_reference(str(schema.get("$ref")), root)
    return False
