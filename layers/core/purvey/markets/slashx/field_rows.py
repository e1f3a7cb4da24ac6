"""Flattens a result's data to (label, value) rows, by the layout stored with the request."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from purvey.supplier.money import format_yuan, is_money_field

ANY_KEY = "*"  # the field that describes the values of a dict
_MAX_LABEL_PREFIX_CHARACTERS = 40


class FieldLayout(Struct, frozen=True, omit_defaults=True, array_like=True):
    label: str = ""
    model_indexes: tuple[int, ...] = ()  # the models that the value or its items may be, in `Layout.models`
    is_money: bool = False
    tag: str | int | None = None  # a constant value, which discriminates the members of a union


type ModelLayout = dict[str, FieldLayout]


class Layout(Struct, frozen=True, omit_defaults=True):
    """What rendering needs to know of an action's models, since polls never import the action."""

    models: list[ModelLayout] = []
    output_indexes: tuple[int, ...] = ()
    proposal_indexes: tuple[int, ...] = ()

    @classmethod
    def from_flat_labels(cls, labels: Mapping[str, str]) -> "Layout":
        """Stored format 1 has one label for each field name, at any depth."""
        fields = {name: FieldLayout(label, (0,), is_money_field(name)) for name, label in labels.items()}
        return cls([{ANY_KEY: FieldLayout("", (0,)), **fields}], (0,), (0,))

    def select_model(self, model_indexes: Sequence[int], data: Mapping[str, Any]) -> ModelLayout:
        def score_model(fields: ModelLayout) -> tuple[bool, int]:
            tags_match = all(field.tag in (None, data.get(name)) for name, field in fields.items())
            return tags_match, -len(fields.keys() ^ data.keys())

        if len(model_indexes) == 1:
            return self.models[model_indexes[0]]
        return max((self.models[index] for index in model_indexes), key=score_model, default={})


_UNKNOWN_FIELD = FieldLayout()


def iter_rows(
    layout: Layout, model_indexes: Sequence[int], data: Mapping[str, Any]
) -> Iterator[tuple[str, str]]:
    def iter_object(
        members: Mapping[str, Any], indexes: Sequence[int], prefix: str, is_money: bool
    ) -> Iterator[tuple[str, str]]:
        fields = layout.select_model(indexes, members)
        for name, value in members.items():
            field = fields.get(name)
            # The values of `fees_cents: dict[str, int]` are money, whatever their keys.
            is_money_value = field.is_money if field else is_money or is_money_field(name)
            field = field or fields.get(ANY_KEY, _UNKNOWN_FIELD)
            yield from iter_value(value, field.model_indexes, prefix + (field.label or name), is_money_value)

    def iter_value(
        value: object, indexes: Sequence[int], label: str, is_money: bool
    ) -> Iterator[tuple[str, str]]:
        if isinstance(value, dict):
            yield from iter_object(value, indexes, _shorten_prefix(f"{label} · "), is_money)
        elif not isinstance(value, list):
            if value is not None:
                yield label, _format_scalar(value, is_money)
        elif _contains_object(value):
            prefix = _shorten_prefix(f"{label} ")
            for number, item in enumerate(value, 1):
                yield from iter_value(item, indexes, f"{prefix}{number}", is_money)
        else:
            yield label, "、".join([_format_scalar(item, is_money) for item in value])

    return iter_object(data, model_indexes, "", False)


def _contains_object(items: list[Any]) -> bool:
    types = set(map(type, items))
    return dict in types or (
        list in types and any(_contains_object(item) for item in items if isinstance(item, list))
    )


def _shorten_prefix(prefix: str) -> str:
    """Every row repeats the prefix."""
    is_long = len(prefix) > _MAX_LABEL_PREFIX_CHARACTERS
    return "…" + prefix[-_MAX_LABEL_PREFIX_CHARACTERS:] if is_long else prefix


def _format_scalar(value: object, is_money: bool) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return "是" if value else "否"
    if isinstance(value, int):
        return format_yuan(value) if is_money else str(value)
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
