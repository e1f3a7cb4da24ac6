"""Parses JSON input into the supplier's models."""

from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from functools import lru_cache, partial
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, ValidationError
from pydantic_core import InitErrorDetails, to_json, to_jsonable_python

from purvey.supplier.errors import Invalid
from purvey.supplier.value_codec import get_field_types, list_input_keys

_T = TypeVar("_T")
# `phone: Personal[str]` marks personal data: x-pii in the manifest, masked in lists and notifications.
Personal = Annotated[_T, Field(json_schema_extra={"x-pii": True})]

_WRONG_JSON_TYPE = frozenset({"int_type", "float_type", "bool_type"})
_UNKNOWN_FIELD = frozenset({"extra_forbidden", "unexpected_keyword_argument"})
_MAX_ANNOTATION_DEPTH = 8
SECRET_MASK = "**********"  # what pydantic serializes a secret field as


def parse_input[T: BaseModel](model: type[T], data: bytes, *, ignore_unknown_fields: bool = False) -> T:
    """Validate as the manifest's JSON Schema does: "5" and true are not numbers."""

    def validate_json(strict: bool | None) -> T:
        validate = partial(model.model_validate_json, data, strict=strict)
        return validate() if ignore_unknown_fields else refuse_unknown_fields(model, validate)

    try:
        return validate_json(strict=True)
    except ValidationError as error:
        if any(detail["type"] in _WRONG_JSON_TYPE for detail in error.errors(include_input=False)):
            raise convert_validation_error("input", error) from None
    # A "before" validator converts JSON to Python values, for which strict mode rejects a date string.
    try:
        return validate_json(strict=None)
    except ValidationError as error:
        raise convert_validation_error("input", error) from None


def refuse_unknown_fields[T: BaseModel](model: type[T], validate: Callable[..., T]) -> T:
    """Call `validate` as if each model, at any depth, that does not set `extra` had `extra="forbid"`."""
    if not tolerates_extra_fields(model):
        return validate(extra="forbid")
    # pydantic's override applies to every model, so a second validation finds the unknown fields.
    instance = validate()
    try:
        validate(extra="forbid")
    except ValidationError as error:
        unknown_fields = [
            InitErrorDetails(type="extra_forbidden", loc=detail["loc"], input=None)
            for detail in error.errors()
            if detail["type"] in _UNKNOWN_FIELD and _forbids_extra_field(instance, detail["loc"])
        ]
        if unknown_fields:
            raise ValidationError.from_exception_data(error.title, unknown_fields) from None
    return instance


def dump_input(instance: BaseModel, *, round_trip: bool = False) -> Any:
    """The JSON form of a validated input for the backend or operator, so secret fields are not masked."""
    dump = partial(instance.model_dump, by_alias=True, round_trip=round_trip, warnings=False)
    document = dump(mode="json")
    # Only then dumped as Python values, which fails for a set of models.
    return reveal_secrets(document, dump()) if SECRET_MASK.encode() in to_json(document) else document


def reveal_secrets(document: Any, value: Any) -> Any:
    """`value` is the Python form of the JSON `document`, with its secret objects intact."""
    if hasattr(value, "get_secret_value"):
        return to_jsonable_python(value.get_secret_value())
    if isinstance(document, dict) and isinstance(value, dict) and len(document) == len(value):
        return dict(zip(document, map(reveal_secrets, document.values(), value.values()), strict=True))
    if isinstance(document, list) and isinstance(value, list | tuple) and len(document) == len(value):
        return list(map(reveal_secrets, document, value))
    return document


def get_extra_setting(cls: type) -> str | None:
    """The `extra` that a model, dataclass or TypedDict sets itself."""
    config = getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})
    extra: str | None = config.get("extra")
    return extra


@lru_cache(maxsize=256)
def tolerates_extra_fields(model: type[BaseModel]) -> bool:
    classes: list[type] = [model]
    for cls in classes:
        if get_extra_setting(cls) in ("allow", "ignore"):
            return True
        for field_type in get_field_types(cls).values():
            for _ in range(_MAX_ANNOTATION_DEPTH):  # bounded, because a type alias may be recursive
                classes += [nested for nested in field_type.structured_classes if nested not in classes]
                field_type = field_type.item_type
    return False


def _forbids_extra_field(instance: BaseModel, location: tuple[int | str, ...]) -> bool:
    owner: Any = instance
    for key in location[:-1]:  # a key that matches nothing is the label of a union's member
        if isinstance(owner, BaseModel):
            cls = type(owner)
            name = next((name for name in cls.model_fields if key in list_input_keys(cls, name)), None)
            owner = getattr(owner, name) if name else owner
        elif isinstance(owner, dict):
            owner = next((item for name, item in owner.items() if str(name) == key), owner)
        elif isinstance(key, int):
            owner = owner[key] if isinstance(owner, Sequence) and key < len(owner) else None
        else:
            owner = getattr(owner, key, owner)
    is_structured = isinstance(owner, BaseModel) or is_dataclass(owner)
    return is_structured and get_extra_setting(type(owner)) in (None, "forbid")


def convert_validation_error(subject: str, error: ValidationError) -> Invalid:
    """The result names the fields but omits their values, which may be personal data."""
    details = error.errors(include_url=False, include_context=False, include_input=False)[:50]
    return Invalid(subject, [(".".join(map(str, detail["loc"])), detail["msg"]) for detail in details])
