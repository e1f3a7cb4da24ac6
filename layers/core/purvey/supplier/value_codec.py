"""Converts validated Python values to JSON and back, without running validators or serializers.

A value that JSON cannot express becomes `{"$": tag, "v": payload}`. Decoding instantiates only the classes
that the deployed annotations name and a fixed list of value types, so stored data cannot select code to run.
"""

import base64
import copy
import dataclasses
import hashlib
import inspect
import math
import pkgutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cached_property, lru_cache, partial
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel
from pydantic_core import PydanticUndefined

type JsonObject = dict[str, Any]

UNSET_FIELDS_KEY = "$unset"  # lists the fields of a model that have their default

_COLLECTIONS: dict[str, type] = {cls.__name__: cls for cls in (tuple, set, frozenset, deque)}
_ISO_TYPES: dict[str, Any] = {cls.__name__: cls for cls in (datetime, date, time)}
# Modules whose classes are rebuilt from their `str()`, or from a secret's value.
_VALUE_TYPE_MODULES = frozenset(
    {"decimal", "fractions", "ipaddress", "pathlib", "pathlib._local", "uuid", "zoneinfo"}
    | {"pydantic.networks", "pydantic.types"}
)


class IncompatibleValueError(Exception):
    """The deployed annotations cannot hold a stored value. The message names fields, never values."""


class OpaqueDocument(dict[str, Any]):
    """The digest of a value that JSON cannot express. It holds the value itself only in memory."""

    def __init__(self, value: Any) -> None:
        super().__init__(_tag("opaque", _compute_digest(value)))
        self.value = value


class ExpectedType:
    """The classes that a set of annotations allows at one position in a value."""

    def __init__(self, annotations: Iterable[Any]) -> None:
        self.classes: list[type] = []
        self.allows_any = False
        self._item_annotations: list[Any] = []
        for annotation in annotations:
            self._add_annotation(annotation)
        self.structured_classes = [cls for cls in self.classes if _is_structured(cls)]
        # The class that an untagged JSON object stands for, unless it stands for a dict.
        self.implied_class = None if dict in self.classes else next(iter(self.structured_classes), None)
        # Values of these classes are their own encoding. Loops test this first, to save a call per value.
        self.plain_classes = frozenset(filter(self.allows_class, (NoneType, bool, int, str)))

    @cached_property
    def item_type(self) -> "ExpectedType":
        return ExpectedType(self._item_annotations) if self._item_annotations else ANY_TYPE

    def allows_class(self, value_class: type) -> bool:
        if self.allows_any or value_class in self.classes or (value_class is int and float in self.classes):
            return True
        return any(cls in value_class.__mro__ for cls in self.classes)

    def find_class(self, name: str) -> Any:
        """Return the allowed class or subclass called `name`, or None."""
        pending = [cls for cls in self.classes if cls is not object]
        for cls in pending:
            if cls.__name__ == name:
                return cls
            pending += type.__subclasses__(cls)
        return None

    def _add_annotation(self, annotation: Any) -> None:
        origin, arguments = get_origin(annotation), get_args(annotation)
        cls = origin or annotation
        if origin in (Annotated, Union, UnionType):
            for member in arguments[:1] if origin is Annotated else arguments:
                self._add_annotation(member)
        elif origin is Literal:
            self.classes += map(type, arguments)
        elif aliased := getattr(cls, "__value__", None) or getattr(cls, "__supertype__", None):
            self._add_annotation(aliased)  # a `type` statement or a NewType
            self._item_annotations += arguments
        elif annotation is None:
            self.classes.append(type(None))
        elif isinstance(cls, type) and cls is not Any:
            self.classes.append(cls)
            self._item_annotations += [argument for argument in arguments if argument is not ...]
            # Abstract classes (Sequence) and pydantic's markers (EmailStr) stand for values of other classes.
            self.allows_any |= not _is_structured(cls) and (
                inspect.isabstract(cls) or hasattr(cls, "__get_pydantic_core_schema__")
            )
        else:
            self.allows_any = True


def _is_typed_dict(cls: type) -> bool:
    return hasattr(cls, "__required_keys__")


@lru_cache(maxsize=1024)  # the subclass check of an abstract base class is slow
def _is_model(cls: type) -> bool:
    return issubclass(cls, BaseModel)


def _is_structured(cls: type) -> bool:
    return _is_model(cls) or dataclasses.is_dataclass(cls) or _is_typed_dict(cls)


ANY_TYPE = ExpectedType([Any])


@lru_cache(maxsize=1024)
def get_field_types(cls: type) -> dict[str, ExpectedType]:
    if issubclass(cls, BaseModel):
        return {name: ExpectedType([field.annotation]) for name, field in cls.model_fields.items()}
    hints: dict[str, Any] = {}
    with suppress(NameError):  # a forward reference to a local class
        hints = get_type_hints(cls)
    names = getattr(cls, "_fields", None) or getattr(cls, "__annotations__", ())  # a named tuple, a TypedDict
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls)]
    return {name: ExpectedType([hints.get(name, Any)]) for name in names}


def encode_value(value: Any, expected: ExpectedType = ANY_TYPE) -> Any:
    """A value of an unsupported type becomes an `OpaqueDocument`, which cannot be decoded once stored."""
    cls: type = type(value)
    if cls in expected.plain_classes:
        return value
    implied_class = expected.implied_class
    if implied_class and (
        cls is implied_class
        or (
            cls is dict
            and _is_typed_dict(implied_class)
            and value.keys() <= get_field_types(implied_class).keys()
        )
    ):
        return encode_fields(value, implied_class)
    if not expected.allows_class(cls):  # an unvalidated default, or a validator that changed the type
        return _tag("any", encode_value(value))
    if cls is float and math.isfinite(value):
        return value
    if cls is list:
        plain_classes = expected.item_type.plain_classes
        return [
            item if type(item) in plain_classes else encode_value(item, expected.item_type) for item in value
        ]
    if cls in _ISO_TYPES.values():
        zone_key = getattr(getattr(value, "tzinfo", None), "key", None)
        return _tag(cls.__name__, [value.isoformat(), zone_key] if zone_key else [value.isoformat()])
    if cls is Decimal:  # common in orders, and its `str()` needs no check
        return _tag("value", ["decimal:Decimal", str(value)])
    if cls is dict:
        if not implied_class and all(type(key) is str and key[:1] != "$" for key in value):
            return {key: encode_value(item, expected.item_type) for key, item in value.items()}
        return _tag(
            "dict", [[encode_value(member, expected.item_type) for member in pair] for pair in value.items()]
        )
    if cls in _COLLECTIONS.values():
        return _tag(cls.__name__, [encode_value(item, expected.item_type) for item in value])
    if isinstance(value, tuple) and hasattr(cls, "_make") and expected.find_class(cls.__name__) is cls:
        field_types = get_field_types(cls)
        fields = {name: encode_value(getattr(value, name), field_types[name]) for name in field_types}
        return _tag("model", [cls.__name__, fields])
    if isinstance(value, Enum) and expected.find_class(cls.__name__) is cls:
        return _tag("enum", [cls.__name__, encode_value(value.value)])
    if _is_structured(cls) and expected.find_class(cls.__name__) is cls:
        return _tag("model", [cls.__name__, encode_fields(value, cls)])
    return _encode_scalar(value) or OpaqueDocument(value)


def encode_fields(instance: Any, cls: type) -> JsonObject:
    """Encode the fields that `cls`, a model, dataclass or TypedDict, declares."""
    field_types = get_field_types(cls)
    if isinstance(instance, dict):
        return {name: encode_value(item, field_types[name]) for name, item in instance.items()}
    is_model, attributes = _is_model(cls), getattr(instance, "__dict__", {})
    fields = {}
    for name, expected in field_types.items():
        item = attributes[name] if is_model else getattr(instance, name)
        fields[name] = item if type(item) in expected.plain_classes else encode_value(item, expected)
    if not attributes.keys() <= field_types.keys() and (
        other_attributes := {  # set by __post_init__ or a validator
            name: value
            for name, value in attributes.items()
            if name not in field_types
            and not name.startswith("__")
            and not isinstance(getattr(cls, name, None), cached_property)
        }
    ):
        fields["$attributes"] = encode_value(other_attributes)
    if is_model:
        if not (fields_set := instance.model_fields_set).issuperset(field_types):
            fields[UNSET_FIELDS_KEY] = [name for name in field_types if name not in fields_set]
        if extra := instance.model_extra:
            fields["$extra"] = encode_value(extra)
        if private := instance.__pydantic_private__:
            fields["$private"] = encode_value(private)
    return fields


def decode_value(document: Any, expected: ExpectedType = ANY_TYPE, path: str = "") -> Any:
    """Raises `IncompatibleValueError` if `expected` has changed so that it cannot hold the value."""
    if isinstance(document, list):
        plain_classes = expected.item_type.plain_classes
        value: Any = [
            item if type(item) in plain_classes else decode_value(item, expected.item_type, path)
            for item in document
        ]
    elif not isinstance(document, dict):
        value = document
    elif isinstance(document, OpaqueDocument):
        value = document.value
    elif document.get("$") == "any":
        return decode_value(document["v"], ANY_TYPE, path)
    elif "$" in document:
        value = _decode_tagged(document["$"], document["v"], expected, path)
    elif expected.implied_class:
        return decode_fields(document, expected.implied_class, path)
    else:
        value = {key: decode_value(item, expected.item_type, path) for key, item in document.items()}
    if not expected.allows_class(type(value)):
        raise IncompatibleValueError(f"the field {path!r} has another type")
    return value


def decode_fields(document: JsonObject, cls: Any, path: str = "") -> Any:
    """Rebuild an instance of `cls`, a model, dataclass, named tuple or TypedDict."""
    field_types, prefix = get_field_types(cls), f"{path}." if path else ""
    values: dict[str, Any] = {}
    state: dict[str, Any] = {}
    unset_names = document.get(UNSET_FIELDS_KEY, ())
    for key, item in document.items():
        if expected := field_types.get(key):
            is_plain = type(item) in expected.plain_classes
            values[key] = item if is_plain else decode_value(item, expected, prefix + key)
        elif key == UNSET_FIELDS_KEY:
            continue
        elif key.startswith("$"):
            state[key] = decode_value(item, ANY_TYPE, prefix + key)
        elif name := _find_renamed_field(cls, key):
            values[name] = decode_value(item, field_types[name], prefix + name)
        # A default that no new field replaces, as after a rollback, is dropped.
        elif key not in unset_names or not field_types.keys() <= document.keys():
            raise IncompatibleValueError(f"the field {prefix + key!r} was renamed or removed")
    fields_set = values.keys() - unset_names
    if len(values) < len(field_types):
        for name, create_default in _list_defaults(cls, values):
            if create_default is None:
                raise IncompatibleValueError(f"the new field {prefix + name!r} has no default")
            values[name] = create_default()
    is_model = _is_model(cls)
    if not is_model and (_is_typed_dict(cls) or issubclass(cls, tuple)):
        return cls(**values)
    # Not model_construct or __init__: they run model_post_init and __post_init__ again.
    instance = object.__new__(cls)
    attributes = {name: value for name, value in state.get("$attributes", {}).items() if name not in values}
    if not is_model:
        for name, value in (values | attributes).items():
            object.__setattr__(instance, name, value)
        return instance
    extra = state.get("$extra", {} if cls.model_config.get("extra") == "allow" else None)
    private = state.get("$private", {})
    for name, attribute in cls.__private_attributes__.items():
        if name not in private and (attribute.default_factory or attribute.default is not PydanticUndefined):
            private[name] = (
                attribute.default_factory() if attribute.default_factory else copy.deepcopy(attribute.default)
            )
    instance.__setstate__(
        {
            "__dict__": {name: values[name] for name in field_types} | attributes,
            "__pydantic_fields_set__": fields_set | set(extra or ()),
            "__pydantic_extra__": extra,
            "__pydantic_private__": private if cls.__private_attributes__ else None,
        }
    )
    return instance


def contains_opaque_value(document: Any) -> bool:
    if isinstance(document, dict):
        return document.get("$") == "opaque" or any(map(contains_opaque_value, document.values()))
    return isinstance(document, list) and any(map(contains_opaque_value, document))


def map_opaque_documents(document: Any, convert: Callable[[Any], Any]) -> Any:
    """Return a copy of `document` with each opaque digest replaced by `convert(digest)`, in order."""
    if isinstance(document, list):
        return [map_opaque_documents(item, convert) for item in document]
    if not isinstance(document, dict):
        return document
    if document.get("$") == "opaque":
        return convert(document)
    return {key: map_opaque_documents(item, convert) for key, item in document.items()}


def list_input_keys(cls: type[BaseModel], field_name: str) -> list[Any]:
    """The JSON keys that fill a field, starting with the one in the manifest."""
    alias = cls.model_fields[field_name].validation_alias
    return [*getattr(alias, "choices", [alias] if alias else []), field_name]


def _find_renamed_field(cls: type, old_name: str) -> str | None:
    """A renamed field can keep its old name as a validation alias."""
    if not issubclass(cls, BaseModel):
        return None
    return next((name for name in cls.model_fields if old_name in list_input_keys(cls, name)), None)


def _list_defaults(cls: Any, values: dict[str, Any]) -> Iterator[tuple[str, Callable[[], Any] | None]]:
    """Yield each field that `values` lacks, with the function that creates its default if it has one."""
    for name in [name for name in get_field_types(cls) if name not in values]:
        if issubclass(cls, BaseModel):
            field = cls.model_fields[name]
            get_default = partial(field.get_default, call_default_factory=True, validated_data=values)
            yield name, None if field.is_required() else get_default
        elif issubclass(cls, tuple):
            yield name, None
        elif not _is_typed_dict(cls):
            factory = cls.__dataclass_fields__[name].default_factory
            get_attribute = partial(getattr, cls, name) if hasattr(cls, name) else None
            yield name, factory if callable(factory) else get_attribute
        elif name in cls.__required_keys__:
            yield name, None


def _tag(name: str, payload: Any) -> JsonObject:
    return {"$": name, "v": payload}


def _encode_scalar(value: Any) -> JsonObject | None:
    cls = type(value)
    if cls is timedelta:
        return _tag("timedelta", [value.days, value.seconds, value.microseconds])
    if cls is bytes:
        return _tag("bytes", base64.b64encode(value).decode())
    if cls is float:
        return _tag("float", str(value))
    if cls.__module__ in _VALUE_TYPE_MODULES:
        argument = value.get_secret_value() if hasattr(value, "get_secret_value") else str(value)
        class_path = f"{cls.__module__.removesuffix('._local')}:{cls.__name__}"
        document = _tag("value", [class_path, encode_value(argument)])
        with suppress(Exception):  # not every class of those modules accepts its own `str()`
            if decode_value(document) == value:
                return document
    return None


_resolve_class = lru_cache(maxsize=64)(pkgutil.resolve_name)


def _decode_tagged(tag: str, payload: Any, expected: ExpectedType, path: str) -> Any:
    if tag == "dict":
        return dict([decode_value(member, expected.item_type, path) for member in pair] for pair in payload)
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](decode_value(item, expected.item_type, path) for item in payload)
    if tag in _ISO_TYPES:
        value = _ISO_TYPES[tag].fromisoformat(payload[0])
        if len(payload) == 1:
            return value
        zone = _resolve_class("zoneinfo:ZoneInfo")(payload[1])
        return value.astimezone(zone) if tag == "datetime" else value.replace(tzinfo=zone)
    if tag == "timedelta":
        return timedelta(*payload)
    if tag == "bytes":
        return base64.b64decode(payload)
    if tag == "float":
        return float(payload)
    if tag == "value" and payload[0].partition(":")[0] in _VALUE_TYPE_MODULES:
        return _resolve_class(payload[0])(decode_value(payload[1]))
    if tag == "model" and (cls := expected.find_class(payload[0])):
        return decode_fields(payload[1], cls, path)
    if tag == "enum":
        enums = [cls for cls in expected.classes if issubclass(cls, Enum)]  # the class may have been renamed
        for cls in filter(None, [expected.find_class(payload[0]), *enums]):
            with suppress(ValueError):
                return cls(decode_value(payload[1]))
    raise IncompatibleValueError(f"the field {path!r} no longer allows its value")


def _compute_digest(value: object) -> str:
    """Identify `value` well enough to tell whether parsing the input again has reproduced it."""
    text = repr(value)
    if " at 0x" in text:  # the default repr differs between processes
        attributes = sorted(getattr(value, "__dict__", {}).items())
        text = repr([(name, item) for name, item in attributes if " at 0x" not in repr(item)])
    return hashlib.sha256(f"{type(value).__name__}:{text}".encode(errors="replace")).hexdigest()[:32]
