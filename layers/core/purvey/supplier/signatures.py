"""Inspects a supplier's function: its signature and the models in its annotations."""

import inspect
from collections.abc import Callable
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel

from purvey.supplier.errors import DefinitionError
from purvey.supplier.parts import Result

type Function = Callable[..., Any]


def validate_signature(
    owner: str, role: str, function: object, *parameters: str, allow_generator: bool = False
) -> None:
    """`owner` and `role` appear in the error message, for example "Action 'publish'" and "on_select"."""
    expected_signature = f"def ...({', '.join(parameters)})"
    if not callable(function):
        raise DefinitionError(f"{owner}: {role} must be a function: {expected_signature}.")
    try:
        inspect.signature(function).bind(*parameters)
    except TypeError:
        raise DefinitionError(
            f"{owner}: {role} is called as {expected_signature}. Give it those parameters."
        ) from None
    if not allow_generator and (
        inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
    ):
        raise DefinitionError(f"{owner}: {role} must return, not yield. Only @app.chat agents stream.")


def get_annotated_models(
    owner: str, function: Function
) -> tuple[type[BaseModel] | None, type[BaseModel] | None]:
    """Return the models of the second parameter and of the return value."""
    try:
        hints = get_type_hints(function)
    except (NameError, TypeError) as error:
        hint = "Define its models above it at the top level of the file, or pass input= and output=."
        raise DefinitionError(f"{owner}: its annotations cannot be read ({error}). {hint}") from None
    names = list(inspect.signature(function).parameters)
    input_annotation = hints.get(names[1]) if len(names) > 1 else None
    return _extract_model(input_annotation), _extract_model(hints.get("return"))


def is_model(candidate: object) -> bool:
    """Whether `candidate` is a pydantic model whose JSON is an object."""
    if not isinstance(candidate, type) or not issubclass(candidate, BaseModel):
        return False
    return candidate is not BaseModel and not candidate.__pydantic_root_model__


def _extract_model(annotation: Any) -> type[BaseModel] | None:
    if get_origin(annotation) in (Result, Union, UnionType):
        models = {_extract_model(argument) for argument in get_args(annotation)}
        return models.pop() if len(models) == 1 else None
    return annotation if is_model(annotation) else None
