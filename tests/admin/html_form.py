"""Reads the controls of a rendered form and submits them by the HTML standard's rules, without a browser."""

import html
import re
from dataclasses import dataclass, field
from html.parser import HTMLParser

from starlette.datastructures import FormData

from purvey.admin.forms import Form
from purvey.admin.templating import get_template_environment
from purvey.admin.translations import Translator

# A browser blanks a value that does not match its input's type.
VALUE_PATTERNS = {
    "date": r"\d{4}-\d\d-\d\d",
    "time": r"\d\d:\d\d(:\d\d(\.\d{1,3})?)?",
    "datetime-local": r"\d{4}-\d\d-\d\dT\d\d:\d\d(:\d\d(\.\d{1,3})?)?",
}
TEMPLATE = get_template_environment().from_string(
    '{% from "widgets.html" import render_form with context %}{% call render_form("", "") %}{% endcall %}'
)


@dataclass
class Control:
    type: str
    name: str
    value: str
    is_checked: bool = False
    options: list = field(default_factory=list)


class HtmlForm(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.controls = []
        self._is_in_textarea = False
        self.feed(html)

    def handle_starttag(self, tag, attribute_pairs):
        attributes = dict(attribute_pairs)
        self._is_in_textarea = tag == "textarea"
        if tag == "option":
            select = self.controls[-1]
            if not select.options or "selected" in attributes:
                select.value = attributes["value"]
            select.options.append(attributes["value"])
        elif tag in ("input", "select", "textarea", "button") and "name" in attributes:
            control_type = attributes.get("type", tag)
            value = attributes.get("value", "on" if control_type == "checkbox" else "")
            self.controls.append(Control(control_type, attributes["name"], value, "checked" in attributes))

    def handle_data(self, data):
        if self._is_in_textarea:
            self.controls[-1].value = data.removeprefix("\n")

    def handle_endtag(self, tag):
        self._is_in_textarea = False

    def find_controls(self, name):
        return [control for control in self.controls if control.name == name]

    def set_value(self, name, text):
        (control,) = self.find_controls(name)
        assert control.type != "hidden"
        assert control.type != "select" or text in control.options
        control.value = text

    def build_entries(self, button=None):
        """`button` is the (name, value) of the submitter."""
        assert not button or button[1] in [control.value for control in self.find_controls(button[0])]
        entries = []
        for control in self.controls:
            if control.type in ("button", "file") or (control.type == "checkbox" and not control.is_checked):
                continue
            value = control.value
            if control.type == "textarea":
                value = re.sub(r"\r\n?|\n", "\r\n", value)
            elif not re.fullmatch(VALUE_PATTERNS.get(control.type, "(?s).*"), value):
                value = ""
            elif control.type == "input":
                value = re.sub("[\r\n]", "", value)
            entries.append((control.name, value))
        return entries + [button] * bool(button)


class ModelForm:
    """A model's form across submissions. `page` is what a browser would display."""

    def __init__(self, model):
        self._model = model
        self._load_page(None)

    def click_button(self, name, value):
        self._load_page(FormData(self.page.build_entries((name, value))))

    def submit_form(self):
        """Return the validated model, or the errors by field name."""
        self._load_page(FormData(self.page.build_entries()))
        if (values := self._form.validate_values()) is None:
            return {widget.name: widget.error for widget in self._form.root.iter_widgets() if widget.error}
        return self._model.model_validate(values)

    def _load_page(self, form_data):
        translator = Translator("zh")
        self._form = Form(self._model, translator, None, form_data)
        self.page = HtmlForm(TEMPLATE.render(form=self._form, t=translator, form_url="", csrf=""))


def get_hidden_fields(page):
    tags = "".join(tag for tag in re.findall("<input[^>]*>", page.text) if 'type="hidden"' in tag)
    pairs = re.findall(r'<input[^>]* name="([^"]+)"[^>]* value="([^"]*)"', tags)
    return {name: html.unescape(value) for name, value in pairs}


def sign_in(browser, key):
    """Submit the desk's sign-in form, and return the page that it redirects to."""
    values = get_hidden_fields(browser.get("/desk/sign-in")) | {"key": key}
    return browser.post("/desk/sign-in", data=values, follow_redirects=True)
