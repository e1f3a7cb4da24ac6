"""The snapshot of a validated model, which gives every execution the values that validation produced.

It holds only the top-level fields that differ from the JSON document that is stored anyway, so it is usually
`{}`.
"""

import json
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import msgspec
from pydantic import BaseModel

from purvey.orders.record import Value
from purvey.supplier.value_codec import (
    IncompatibleValueError,
    JsonObject,
    OpaqueDocument,
    contains_opaque_value,
    decode_fields,
    encode_fields,
    map_opaque_documents,
)

_OMITTED_KEYS = "$omit"  # the document's keys that are not field names, such as aliases


def create_snapshot(model: type[BaseModel], instance: BaseModel, document: JsonObject) -> Value:
    fields = encode_fields(instance, model)
    snapshot = {
        name: field
        for name, field in fields.items()
        if name not in document or not _is_identical(field, document[name])
    }
    if omitted_keys := [key for key in document if key not in fields]:
        snapshot[_OMITTED_KEYS] = omitted_keys
    # The standard library, because a validator may produce NaN or a lone surrogate.
    text = json.dumps(snapshot, ensure_ascii=False, separators=(",", ":")) if snapshot else "{}"
    return Value.from_json(text.encode(errors="backslashreplace"))


def _is_identical(left: object, right: object) -> bool:
    # Also compared as text, because in Python 1 == 1.0 == True and dicts in any order are equal.
    return left == right and msgspec.json.encode(left) == msgspec.json.encode(right)


def restore_snapshot[T: BaseModel](
    model: type[T], snapshot: bytes, document: JsonObject, parse_document: Callable[[], T]
) -> T:
    """Rebuild the instance. `parse_document` is called only if a field's type cannot be rebuilt.

    Raises `IncompatibleValueError` if the deployed `model` cannot reproduce the validated values.
    """
    differences = {} if snapshot == b"{}" else json.loads(snapshot)
    omitted_keys = set(differences.pop(_OMITTED_KEYS, ()))
    fields = {key: item for key, item in document.items() if key not in omitted_keys} | differences
    if b'"opaque"' in snapshot and (
        opaque_names := [name for name, field in differences.items() if contains_opaque_value(field)]
    ):
        parsed_fields = encode_fields(parse_document(), model)
        for name in opaque_names:
            fields[name] = _resolve_opaque_values(name, fields[name], parsed_fields.get(name))
    instance: T = decode_fields(fields, model)
    return instance


def _resolve_opaque_values(name: str, stored_field: Any, parsed_field: Any) -> Any:
    """Take only the opaque values from `parsed_field`, because their siblings may be generated."""
    documents_by_digest: defaultdict[str, deque[OpaqueDocument]] = defaultdict(deque)
    map_opaque_documents(parsed_field, lambda document: documents_by_digest[document["v"]].append(document))
    try:
        return map_opaque_documents(
            stored_field, lambda document: documents_by_digest[document["v"]].popleft()
        )
    except IndexError:
        raise IncompatibleValueError(
            f"the field {name!r} has another value when it is parsed again"
        ) from None
