"""Applies an action's manifest schemas in `Market`, as Relay does."""

from typing import Any
from weakref import WeakKeyDictionary

from purvey.supplier.action import Action
from purvey.supplier.errors import DefinitionError, Invalid, UsageError
from purvey.supplier.inputs import parse_input
from purvey.supplier.manifest_entry import build_manifest_entry
from purvey.testing.fake_relay.json_types import Issue, Json, decode_json

# Weak keys, because an action retains its function's closure, which may hold all of a test's data.
_entries_by_action: WeakKeyDictionary[Action[Any], Json] = WeakKeyDictionary()


def find_input_refusal(action: Action[Any], data: bytes) -> Json | None:
    """The response for an input that the action's model accepts, but Relay would never forward."""
    try:
        input = decode_json(data)
        if not (issues := _find_issues(action, "input", input)):
            return None
        parse_input(action.input, data)
    except (Invalid, ValueError):
        return None  # refused either way, and the supplier's own message is the more useful
    message = f"Relay refuses this input, which violates the manifest's schema: {_format_issues(issues)}"
    return {"status": "failed", "error": {"code": "invalid_input", "message": message}}


def require_valid_output(action: Action[Any], data: object) -> None:
    if issues := _find_issues(action, "output", data):
        raise UsageError(
            f"{action}: its output violates the manifest's schema: {_format_issues(issues)}. "
            f"Return a value that Relay accepts, or loosen the field in {action.output.__name__}."
        )


def _find_issues(action: Action[Any], schema_key: str, value: object) -> list[Issue]:
    from purvey.testing.fake_relay import action_schemas  # jsonschema is slow to import

    if action not in _entries_by_action:
        _entries_by_action[action] = _build_checked_entry(action)
    return action_schemas.find_validation_issues(value, _entries_by_action[action][schema_key])


def _build_checked_entry(action: Action[Any]) -> Json:
    from purvey.testing.fake_relay import action_schemas

    entry = build_manifest_entry(action)
    for schema_key in ("input", "output"):
        if errors := action_schemas.find_compile_errors(entry[schema_key]):
            raise DefinitionError(f"{action}: Relay cannot compile its {schema_key} schema: {errors[0]}.")
    return entry


def _format_issues(issues: list[Issue]) -> str:
    return "; ".join(map(str, issues[:5]))
