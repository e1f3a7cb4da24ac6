"""Whether validating a model runs any Python code, which could block."""

from functools import lru_cache
from typing import Any

from pydantic import BaseModel

# The core schema types that pydantic-core validates by itself. Any other type counts as Python code.
_NATIVE_TYPES = frozenset(
    {
        *("any", "none", "bool", "int", "float", "decimal", "str", "bytes", "literal", "uuid", "enum"),
        *("date", "time", "datetime", "timedelta", "list", "tuple", "set", "frozenset", "dict"),
        *("default", "nullable", "union", "tagged-union", "definitions", "definition-ref"),
        *("model", "model-fields", "model-field", "typed-dict", "typed-dict-field"),
    }
)
_CHILD_KEYS = (
    "schema",
    "items_schema",
    "keys_schema",
    "values_schema",
    "extras_schema",
    "extras_keys_schema",
    "definitions",
)
_NAMED_CHILD_KEYS = ("fields", "choices")


@lru_cache(maxsize=256)
def has_python_validation(model: type[BaseModel]) -> bool:
    if not model.__pydantic_complete__ or model.model_validate_json.__module__ != BaseModel.__module__:
        return True
    pending: list[Any] = [model.__pydantic_core_schema__]
    while pending:
        schema = pending.pop()
        if isinstance(schema, list | tuple):
            pending += schema
        elif isinstance(schema, dict):
            if _calls_python(schema):
                return True
            pending += [schema.get(key) for key in _CHILD_KEYS]
            for children in map(schema.get, _NAMED_CHILD_KEYS):
                pending.append(list(children.values()) if isinstance(children, dict) else children)
    return False


def _calls_python(schema: dict[str, Any]) -> bool:
    return bool(
        schema["type"] not in _NATIVE_TYPES
        or schema.get("custom_init")
        or schema.get("post_init")
        or schema.get("missing")  # an enum's `_missing_`
        or callable(schema.get("discriminator"))
        or schema.get("default_factory") not in (None, list, dict, set)
    )
