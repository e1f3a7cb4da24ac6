"""A single backend request outside a conversation, and the validation of its output."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct
from pydantic import BaseModel, RootModel, ValidationError

from purvey.backends.errors import BackendError
from purvey.supplier.inputs import dump_input

# A closing fence starts or ends a line. A fence inside a JSON string cannot, as its newlines are escaped.
_FENCED = re.compile(
    r"```(?:json)?[ \t]{0,8}\r?\n(.*?)(?:^[ \t]{0,8}`{3,8}|`{3,8}[ \t\r]{0,8}$|\Z)",
    re.DOTALL | re.IGNORECASE | re.MULTILINE,
)


class Task(Struct, frozen=True):
    question: str | BaseModel
    output: type[BaseModel] | None
    text_field: str | None  # the output's only field, if it is filled from the response text
    session: str
    metadata: dict[str, Any]  # identifies the order or chat

    @property
    def input_data(self) -> Any:
        if isinstance(self.question, str):
            return {"text": self.question}
        return dump_input(self.question)

    @property
    def user_message(self) -> str:
        return (
            self.question
            if isinstance(self.question, str)
            else json.dumps(self.input_data, ensure_ascii=False)
        )

    @property
    def output_schema(self) -> dict[str, Any] | None:
        """The JSON Schema of the expected response, or None for a text response."""
        return None if self.output is None or self.text_field else self.output.model_json_schema()

    @property
    def format_instruction(self) -> str:
        if (schema := self.output_schema) is None:
            return ""
        instruction = "Reply with one JSON value that fits this JSON Schema, and nothing else:"
        return f"{instruction}\n{json.dumps(schema, ensure_ascii=False)}"


def get_only_text_field(output: type[BaseModel]) -> str | None:
    if issubclass(output, RootModel) or len(output.model_fields) != 1:
        return None
    [(name, field)] = output.model_fields.items()
    return name if field.annotation is str else None


def _iter_candidates(text: str, data: Sequence[Any], text_field: str | None) -> Iterator[str]:
    """Yield the JSON texts that may be the output, most likely first."""
    yield from (json.dumps(value) for value in reversed(data))
    yield text
    if text_field and text:
        # A code block that is only part of a free text is an example in it, not the answer.
        if fenced := _FENCED.fullmatch(text):
            yield fenced[1]
        yield json.dumps({text_field: text})
        return
    yield from _FENCED.findall(text)[-1:]
    if "{" in text:
        yield text[text.index("{") :]  # skips introductory text


def parse_output[T: BaseModel](output: type[T], text: str, data: Sequence[Any], text_field: str | None) -> T:
    first_error = ""
    for candidate in _iter_candidates(text.strip(), data, text_field):
        try:
            result = output.model_validate_json(candidate, by_name=True)
        except ValidationError as error:
            first_error = first_error or _describe_validation_error(output, error)
            continue
        set_values = [getattr(result, name) for name in result.model_fields_set & output.model_fields.keys()]
        if set_values and all(isinstance(value, str) and not value.strip() for value in set_values):
            raise BackendError(f"The response is empty: every field of {output.__name__} is blank.")
        # Otherwise any object, an error included, would validate as an output whose fields all have defaults.
        if set_values or not output.model_fields:
            return result
        first_error = first_error or "it has none of its fields"
    raise BackendError(f"The response does not fit {output.__name__}: {first_error or 'it is not JSON'}.")


def _describe_validation_error(output: type[BaseModel], error: ValidationError) -> str:
    """Name only `output`'s own fields: other components of an error location may be customer data."""
    field_names = {key for name, field in output.model_fields.items() for key in (name, field.alias)}
    return ", ".join(
        f"{item['loc'][0] if item['loc'] and item['loc'][0] in field_names else 'root'} ({item['type']})"
        for item in error.errors()[:5]
        if item["type"] != "json_invalid"
    )
