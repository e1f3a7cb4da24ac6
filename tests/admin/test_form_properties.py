"""Generates a model and a value, enters the value into the rendered form, and expects it back."""

import json
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any, Literal, NamedTuple

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import AwareDatetime, NaiveDatetime, create_model

from purvey import File
from tests.admin.html_form import ModelForm

CHINA = timezone(timedelta(hours=8))
SETTINGS = settings(
    derandomize=True, database=None, deadline=None, max_examples=80, suppress_health_check=list(HealthCheck)
)


class FieldType(NamedTuple):
    annotation: Any
    values: st.SearchStrategy
    enter_value: Callable  # (form, field name, value)
    name_suffix: str = ""
    is_group: bool = False


def create_scalar_type(annotation, values, format_text=str, name_suffix=""):
    def enter_value(form, name, value):
        form.page.set_value(name, "" if value is None else format_text(value))

    return FieldType(annotation, values, enter_value, name_suffix)


def encode_json(value):
    return json.dumps(value, ensure_ascii=False)


def enter_file(form, name, value):
    if form.page.find_controls(f"{name}:file"):
        form.click_button("remove", f"{name}:file")
    form.page.set_value(f"{name}:link", value.url if value else "")


def enter_set(form, name, value):
    for checkbox in form.page.find_controls(name):
        checkbox.is_checked = json.loads(checkbox.value) in (value or ())


DATETIMES = st.datetimes(datetime(1990, 1, 1), datetime(2100, 1, 1)).map(lambda at: at.replace(microsecond=0))
# Surrounding white space is trimmed by design.
TEXTS = st.text("早a0 \n<>&\"'", min_size=1, max_size=6).map(lambda text: text.strip() or "晚")
LEAF_TYPES = [
    create_scalar_type(str, TEXTS),
    create_scalar_type(int, st.integers(-(10**12), 10**12) | st.just(1)),
    create_scalar_type(int, st.integers(0, 10**9), lambda fen: f"{fen // 100}.{fen % 100:02}", "_cents"),
    create_scalar_type(float, st.sampled_from([0.0, 0.00001, -2.5, 1e16]), lambda value: f"{value:.5f}"),
    create_scalar_type(Decimal, st.decimals(-99, 99, places=7), lambda value: f"{value:f}"),
    create_scalar_type(bool, st.booleans(), encode_json),
    create_scalar_type(Literal["小", "中", "大"], st.sampled_from("小中大"), encode_json),
    create_scalar_type(date, DATETIMES.map(datetime.date)),
    create_scalar_type(time, DATETIMES.map(datetime.time)),
    create_scalar_type(NaiveDatetime, DATETIMES, datetime.isoformat),
    create_scalar_type(
        AwareDatetime, DATETIMES.map(lambda at: at.replace(tzinfo=CHINA)), lambda at: at.isoformat()[:19]
    ),
    create_scalar_type(
        str, st.sampled_from(["https://a.test/?b=1&c", "http://例子.test"]), name_suffix="_url"
    ),
    create_scalar_type(dict[str, int], st.dictionaries(TEXTS, st.integers(0, 9), max_size=2), encode_json),
    FieldType(File, st.sampled_from("ab").map(lambda name: File(f"https://a.test/{name}", name)), enter_file),
    FieldType(set[Literal["甲", "乙"]], st.sets(st.sampled_from("甲乙"), min_size=1), enter_set),
]


def create_list_type(item):
    def enter_rows(form, name, value):
        rows = value or []
        while (row_count := int(form.page.find_controls(name)[0].value)) < len(rows) + 1:
            form.click_button("add_row", name)
        for index, row in enumerate(rows, row_count - len(rows)):
            item.enter_value(form, f"{name}.{index}", row)
        for _ in range(row_count - len(rows)):  # renumbers the rows that were just entered
            form.click_button("remove", f"{name}.0")

    values = st.lists(item.values, min_size=1, max_size=3)
    return FieldType(list[item.annotation], values, enter_rows, item.name_suffix)


def create_optional_type(inner):
    def enter_value(form, name, value):
        if inner.is_group:
            form.page.find_controls(f"{name}:include")[0].is_checked = value is not None
        if value is not None or not inner.is_group:
            inner.enter_value(form, name, value)

    return FieldType(inner.annotation | None, st.none() | inner.values, enter_value, inner.name_suffix)


@st.composite
def draw_model_type(draw, depth, *, is_root=False, has_defaults_only=False):
    types, definitions, strategies = {}, {}, {}
    for index in range(draw(st.integers(1, 3))):
        field_type = draw(st.sampled_from(LEAF_TYPES))
        if depth and draw(st.booleans()):
            field_type = draw(draw_model_type(depth - 1))
        if draw(st.integers(0, 2)) == 1:
            field_type = create_list_type(field_type)
        # A row that is entirely blank is left out by design, so a group's first field is never null.
        if (index or is_root) and draw(st.booleans()):
            field_type = create_optional_type(field_type)
        name = f"field{index}{field_type.name_suffix}"
        types[name], strategies[name] = field_type, field_type.values
        definitions[name] = (field_type.annotation, ...)
        if has_defaults_only or draw(st.booleans()):
            default = draw(field_type.values)
            definitions[name] = (field_type.annotation, default)
            strategies[name] = st.just(default) | field_type.values
    model = create_model("Generated", **definitions)

    def enter_members(form, name, value):
        for key, field_type in types.items():
            field_type.enter_value(form, f"{name}.{key}", getattr(value, key))

    return FieldType(model, st.builds(model, **strategies), enter_members, is_group=True)


@SETTINGS
@given(draw_model_type(2, is_root=True), st.data())
def test_entered_value_is_submitted_unchanged(model_type, data):
    expected, form = data.draw(model_type.values), ModelForm(model_type.annotation)
    model_type.enter_value(form, "f", expected)
    assert form.submit_form() == expected
    assert form.submit_form() == expected  # the re-rendered form, as after a refusal


@SETTINGS
@given(draw_model_type(2, is_root=True, has_defaults_only=True))
def test_untouched_form_submits_the_defaults(model_type):
    assert ModelForm(model_type.annotation).submit_form() == model_type.annotation()
