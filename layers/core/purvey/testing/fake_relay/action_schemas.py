"""Validates an action's JSON Schemas as Relay does: draft 2020-12, with ECMAScript patterns."""

import re
from collections.abc import Iterator
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012
from regress import Regex, RegressError

from purvey.testing.fake_relay.formats import create_format_checker
from purvey.testing.fake_relay.json_types import Issue, Json, format_pointer

DIALECT = "https://json-schema.org/draft/2020-12/schema"
# An explicit empty registry disables retrieval of remote $refs.
_EMPTY_REGISTRY: Registry[Any] = Registry()
_FORMAT_CHECKER = create_format_checker()


def find_compile_errors(schema: Json) -> list[str]:
    meta = Draft202012Validator(Draft202012Validator.META_SCHEMA, registry=_EMPTY_REGISTRY)
    try:
        if errors := [
            f"{format_pointer(*error.path)}: {error.message:.200}" for error in meta.iter_errors(schema)
        ]:
            return errors
        if schema.get("$schema", DIALECT).rstrip("#") != DIALECT:
            return [f"$schema should be {DIALECT}"]
        return list(
            _find_keyword_errors(
                schema, _EMPTY_REGISTRY.resolver_with_root(DRAFT202012.create_resource(schema))
            )
        )
    except RecursionError:
        return ["the schema is nested too deeply"]


def _find_keyword_errors(schema: Json | bool, resolver: Any) -> Iterator[str]:
    """Yield the errors that the meta-schema does not detect: x-pii, patterns and $refs."""
    if isinstance(schema, bool):
        return
    if not isinstance(schema.get("x-pii", False), bool):
        yield "x-pii should be true or false"
    for pattern in (schema.get("pattern", ""), *schema.get("patternProperties", ())):
        try:
            Regex(pattern, "u")
        except RegressError as error:
            yield f"the pattern {pattern!r} is not valid in JavaScript ({error})"
    if "$ref" in schema and not _resolves_to_schema(schema["$ref"], resolver):
        yield f"the $ref {schema['$ref']!r} does not resolve to a schema"
    for subresource in DRAFT202012.create_resource(schema).subresources():
        yield from _find_keyword_errors(subresource.contents, resolver.in_subresource(subresource))


def _resolves_to_schema(reference: str, resolver: Any) -> bool:
    try:
        return isinstance(resolver.lookup(reference).contents, dict | bool)
    # ValueError and TypeError: the pointer has an invalid list index, or indexes a scalar.
    except (Unresolvable, ValueError, TypeError):
        return False


def _validate_pattern(_: object, pattern: str, value: object, __: object) -> Iterator[ValidationError]:
    if isinstance(value, str) and not Regex(pattern, "u").find(value):
        yield ValidationError(f"{value!r:.80} does not match {pattern!r}")


_Validator = validators.extend(Draft202012Validator, {"pattern": _validate_pattern})  # type: ignore[no-untyped-call]


def find_validation_issues(value: object, schema: Json) -> list[Issue]:
    """Validate `value`, including formats. `schema` must have no compile errors."""
    # A $ref to a root with $schema would make jsonschema revert to its default validator and Python's `re`.
    schema = {key: rule for key, rule in schema.items() if key != "$schema"}
    validator = _Validator(schema, format_checker=_FORMAT_CHECKER, registry=_EMPTY_REGISTRY)
    try:
        return [
            Issue(format_pointer(*error.absolute_path), f"{error.message:.200}", str(error.validator))
            for error in validator.iter_errors(value)
        ]
    except (RecursionError, Unresolvable, re.error) as error:
        return [Issue("", f"This schema cannot be applied here: {error}")]
