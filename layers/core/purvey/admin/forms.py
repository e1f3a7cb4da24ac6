"""HTML forms from pydantic models. One traversal builds the widgets and parses the submitted value.

The value is what the widgets display, whether or not it equals a default. templates/widgets.html renders a
`Form`; a page passes it the submitted data, and applies `validate_values()` unless `is_layout_change`.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
from pydantic import BaseModel, ValidationError
from starlette.datastructures import FormData, UploadFile

from purvey.admin.field_schemas import FieldSchema, get_field_schema
from purvey.admin.form_values import JSON_ENCODED_KINDS, encode_option, format_text, is_http_url, parse_text
from purvey.admin.money import NumberParseError
from purvey.admin.order_list import get_file_name
from purvey.admin.translations import Translator
from purvey.supplier import json_text
from purvey.supplier.errors import UsageError
from purvey.supplier.parts import File

MAX_REQUEST_BYTES = 4_300_000  # Lambda's payload limit is 6 MB, and the body is base64-encoded
MAX_ROWS = 200
MAX_FIELDS = 5000
_UNSET: Any = object()

# Stores an upload, given its file name and content.
type UploadStore = Callable[[str, bytes], File]


@dataclass
class Widget:
    schema: FieldSchema
    name: str
    # The name under which it was submitted, which differs after a row is removed. None if it is new.
    submitted_name: str | None
    text: str = ""
    checked_values: list[str] = field(default_factory=list)
    file: dict[str, Any] | None = None  # a stored upload
    default_text: str = ""  # the default that applies when the input is cleared
    children: dict[str | int, "Widget"] = field(default_factory=dict)
    submitted_rows: list["Widget"] = field(default_factory=list)  # a list's rows that are part of its value
    is_included: bool = True  # false for an optional group whose checkbox is not checked
    was_included: bool = False  # the checkbox has been checked before, so an unchecked one is deliberate
    value: Any = _UNSET
    error: str = ""

    @property
    def has_errors(self) -> bool:
        return any(widget.error for widget in self.iter_widgets())

    @property
    def is_blank(self) -> bool:
        if self.schema.is_optional_group:
            return not self.is_included
        has_content = self.text.strip() or self.checked_values or self.file or self.error
        return not has_content and all(child.is_blank for child in self.children.values())

    @property
    def is_incomplete(self) -> bool:
        """Whether a required field has no value."""
        if self.schema.kind == "object" and self.is_included:
            return any(child.is_incomplete for child in self.children.values())
        return self.value is _UNSET and self.schema.required

    def iter_widgets(self) -> Iterator["Widget"]:
        yield self
        for widget in self.children.values():
            yield from widget.iter_widgets()


class Form:
    def __init__(
        self,
        model: type[BaseModel],
        translator: Translator,
        store_upload: UploadStore | None,
        form_data: FormData | None = None,
        initial_values: dict[str, Any] | None = None,
    ) -> None:
        """Uploads are stored immediately, because a re-rendered form cannot prefill a file input."""
        self._model = model
        self._translator = translator
        self._store_upload = store_upload
        self._form_data = form_data or FormData()
        self._remaining_field_count = MAX_FIELDS
        self.is_submitted = form_data is not None
        # The list that gains a row, and the row or file that is removed.
        self._extended_name = self._get_submitted_text("add_row")
        self._removed_name = self._get_submitted_text("remove")
        self.root = self._build_widget(
            get_field_schema(model), "f", "f" if self.is_submitted else None, initial_values
        )

    @property
    def is_layout_change(self) -> bool:
        """Whether the submission only adds or removes a row or a file."""
        return bool(self._extended_name or self._removed_name)

    def is_expanded(self, group: Widget) -> bool:
        changed_name = self._extended_name or self._removed_name
        return group.is_included or changed_name.startswith(f"{group.name}.")

    def validate_values(self) -> dict[str, Any] | None:
        """Return the submitted value as JSON data, or set `error` on each invalid widget and return None."""
        value: dict[str, Any] = self.root.value
        try:
            self._model.model_validate_json(json.dumps(value))
        except ValidationError as error:
            for detail in error.errors():
                widget = self._find_widget(detail["loc"])
                widget.error = widget.error or self._translator.translate_validation_error(
                    detail, is_money=widget.schema.kind == "money"
                )
        return None if self.root.has_errors else value

    def _find_widget(self, location: tuple[str | int, ...]) -> Widget:
        widget = self.root
        for segment in location:
            members: Mapping[Any, Widget] = (
                dict(enumerate(widget.submitted_rows)) if widget.schema.kind == "list" else widget.children
            )
            if segment not in members:
                break
            widget = members[segment]
        return widget

    def _build_widget(
        self, schema: FieldSchema, name: str, submitted_name: str | None, initial: Any
    ) -> Widget:
        """`initial` is the field's default, or its member of the enclosing object's or list's default."""
        self._remaining_field_count -= submitted_name is not None
        widget = Widget(schema, name, submitted_name)
        match schema.kind:
            case "object":
                self._fill_object(widget, initial or {})
                if schema.is_optional_group:
                    self._apply_group_checkbox(widget, initial)
            case "list":
                self._fill_list(widget, initial or [])
            case "choices":
                self._fill_choices(widget, initial or [])
            case "file" | "link":
                self._fill_file(widget, initial)
            case _:
                self._fill_scalar(widget, initial)
        if widget.value == [] and schema.kind != "json" and schema.nullable and initial != []:
            widget.value = None
        # A blank nullable field is null, unless the form says that its default factory applies.
        if widget.value is _UNSET and schema.nullable and not schema.has_default_factory:
            widget.value = None
        return widget

    def _is_modified(self, widget: Widget, initial: Any) -> bool:
        """Compare the members of the object `widget` with those of a new one."""
        new_widget = Widget(widget.schema, widget.name, None)
        self._fill_object(new_widget, initial or {})
        return widget.has_errors or widget.value != new_widget.value

    def _fill_object(self, widget: Widget, initial: dict[str, Any]) -> None:
        for key, schema in widget.schema.fields.items():
            submitted_name = widget.submitted_name and f"{widget.submitted_name}.{key}"
            widget.children[key] = self._build_widget(
                schema, f"{widget.name}.{key}", submitted_name, initial.get(key, schema.default)
            )
        widget.value = {
            key: child.value for key, child in widget.children.items() if child.value is not _UNSET
        }

    def _apply_group_checkbox(self, widget: Widget, initial: Any) -> None:
        if (name := widget.submitted_name) is None:
            widget.is_included = initial is not None
        else:
            widget.was_included = bool(self._get_submitted_text(f"{name}:was_included"))
            # desk.js checks the box on input. Without it, typed values must not be dropped.
            widget.is_included = f"{name}:include" in self._form_data or (
                not widget.was_included and self._is_modified(widget, initial)
            )
        widget.was_included |= widget.is_included
        if not widget.is_included:
            widget.value = None if widget.schema.nullable else _UNSET
            for member in widget.iter_widgets():
                member.error = ""

    def _fill_list(self, widget: Widget, initial: list[Any]) -> None:
        item_schema, name = widget.schema.item, widget.submitted_name
        assert item_schema is not None
        submitted_count = self._get_submitted_text(name)
        if re.fullmatch("[0-9]{1,3}", submitted_count):
            row_count = int(submitted_count)
        else:
            row_count = len(initial) or int(self._starts_with_row(widget.schema, item_schema))
        initial_rows = dict(enumerate(initial))
        sources = [(name and f"{name}.{index}", initial_rows.get(index)) for index in range(row_count)]
        sources = [source for source in sources if source[0] != self._removed_name]
        if self._extended_name == name:
            sources.append((None, None))
        for index, (submitted_name, initial_row) in enumerate(sources):
            if index == MAX_ROWS or self._remaining_field_count <= 0:
                widget.error = self._translator("too_many_rows", rows=index)
                break
            widget.children[index] = self._build_widget(
                item_schema, f"{widget.name}.{index}", submitted_name, initial_row
            )
        widget.submitted_rows = [row for row in widget.children.values() if not self._is_unused_row(row)]
        widget.value = [None if row.value is _UNSET else row.value for row in widget.submitted_rows]

    def _starts_with_row(self, list_schema: FieldSchema, item_schema: FieldSchema) -> bool:
        """An optional list gets no initial row that would be sent if left untouched."""
        is_required = list_schema.required and not list_schema.nullable and not item_schema.nullable
        return is_required or self._is_unused_row(self._build_widget(item_schema, "", None, None))

    def _is_unused_row(self, row: Widget) -> bool:
        """A row is left out if it is blank, or if it is untouched and its required fields are blank."""
        if row.schema.nullable:
            return False
        return row.is_blank or (
            row.schema.kind == "object" and row.is_incomplete and not self._is_modified(row, None)
        )

    def _fill_choices(self, widget: Widget, initial: list[Any]) -> None:
        widget.checked_values = (
            [encode_option(choice) for choice in initial]
            if widget.submitted_name is None
            else [str(value) for value in self._form_data.getlist(widget.submitted_name)]
        )
        widget.value = [
            choice for choice in widget.schema.choices if encode_option(choice) in widget.checked_values
        ]

    def _fill_scalar(self, widget: Widget, initial: Any) -> None:
        schema, initial_text = widget.schema, format_text(widget.schema, initial)
        widget.text = self._get_submitted_text(widget.submitted_name, initial_text)
        is_plain_text = schema.kind in ("text", "line", "link")
        if not schema.nullable and not is_plain_text:
            widget.default_text = format_text(schema, schema.default)
        if initial is not None and widget.text == initial_text:
            widget.value = initial  # may be more precise than the input, e.g. a time with microseconds
        elif not widget.text.strip():
            if is_plain_text and not schema.nullable and schema.default is not None:
                widget.value = ""
        elif schema.kind in JSON_ENCODED_KINDS and _exceeds_json_limits(widget.text):
            widget.error = self._translator(
                "json_limits",
                levels=json_text.MAX_NESTING,
                values=json_text.MAX_VALUES,
                bytes=json_text.MAX_KEY_BYTES,
            )
        elif schema.kind == "link" and not schema.accepts_any_scheme and not is_http_url(widget.text.strip()):
            widget.error = self._translator("validation_error.url_")
        else:
            try:
                widget.value = parse_text(schema, widget.text)
            except NumberParseError as error:
                widget.error = self._translator(error.code)
            except ValueError:
                widget.error = self._translator("not_json")

    def _fill_file(self, widget: Widget, initial: Any) -> None:
        """Both kinds take an upload or a URL. The value of a "link" is a URL, of a "file" a `File`."""
        name, is_link = widget.submitted_name, widget.schema.kind == "link"
        if is_link:
            self._fill_scalar(widget, initial)
        else:
            widget.text = self._get_submitted_text(name and f"{name}:link")
        if name is None:
            widget.file = None if is_link else initial
        else:
            self._read_upload(widget, name)

        url = widget.text.strip()
        if widget.file and url:
            widget.error = self._translator("file_and_link")
        elif widget.file:
            widget.value = widget.file.get("url") if is_link else widget.file
        elif url and not is_link and is_http_url(url):
            widget.value = vars(File(url, get_file_name({"url": url})))
        elif url and not is_link:
            widget.error = self._translator("validation_error.url_")
        elif not is_link and not widget.schema.nullable and widget.schema.default:
            # Without an error, the default file would be sent.
            widget.error = widget.error or self._translator("validation_error.missing")

    def _read_upload(self, widget: Widget, name: str) -> None:
        stored_text = self._get_submitted_text(f"{name}:file")
        if stored_text and self._removed_name != f"{name}:file":
            widget.file = _decode_file(stored_text)
        upload = self._form_data.get(f"{name}:upload")
        # A str is the file name that an intermediate page preserved.
        if not (file_name := upload.filename if isinstance(upload, UploadFile) else upload):
            return
        if not isinstance(upload, UploadFile) or self._store_upload is None:
            widget.error = self._translator("attach_again", name=file_name)
        elif (upload.size or 0) > MAX_REQUEST_BYTES:
            widget.error = self._translator("too_large")
        else:
            try:
                widget.file = vars(self._store_upload(file_name, upload.file.read()))
            except UsageError:
                widget.error = self._translator("file_name")

    def _get_submitted_text(self, name: str | None, default: str = "") -> str:
        text = self._form_data.get(name) if name else None
        return text.replace("\r\n", "\n") if isinstance(text, str) else default


def _exceeds_json_limits(text: str) -> bool:
    return bool(json_text.find_request_violation(text.encode(errors="replace")))


def _decode_file(text: str) -> dict[str, Any] | None:
    try:
        return vars(msgspec.json.decode(text, type=File))
    except (ValueError, RecursionError):
        return None
