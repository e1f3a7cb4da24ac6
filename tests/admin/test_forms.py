import io
import re
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import StrEnum
from ipaddress import IPv4Address
from typing import Annotated, Literal
from uuid import UUID

import pytest
from pydantic import BaseModel, Field, HttpUrl, PastDatetime, create_model, field_validator
from starlette.datastructures import FormData, UploadFile

from purvey import File, Supplier
from purvey.admin.field_schemas import get_field_schema
from purvey.admin.forms import Form
from purvey.admin.order_list import format_value
from purvey.admin.translations import Translator
from purvey.backends import Desk
from tests.admin.html_form import ModelForm, get_hidden_fields
from tests.admin.sample_supplier import Text, create_market


class Paper(StrEnum):
    MATT = "哑光"
    GLOSS = "亮光"


class Line(BaseModel):
    name: str = Field(title="品名", max_length=20)
    unit_cents: int = Field(title="单价（分）", description="单位是分", ge=100)
    count: int = 1


class Address(BaseModel):
    city: str
    express: bool = False
    fallback: "Address | None" = None


class Invoice(BaseModel):
    lines: list[Line] = Field(min_length=1)
    paper: Paper
    paid: bool
    finishes: set[Literal["烫金", "覆膜"]] = set()
    address: Address | None = None
    remark: str | None = "无"
    due: date | None = None
    opens: time | None = None
    sent_at: datetime | None = Field(None, alias="sentAt")
    weight: float | None = None
    rate: Decimal | None = None
    preview: HttpUrl | None = None
    scan: File | None = None
    extra: dict[str, int] = {}

    @field_validator("remark")
    @classmethod
    def _validate_remark(cls, remark):
        if remark == "随便":
            raise ValueError("请写清楚")
        return remark


MINIMAL_VALUES = {
    "f.lines.0.name": "名片",
    "f.lines.0.unit_cents": "12.5",
    "f.paper": '"哑光"',
    "f.paid": "false",
}


def build_form(values, *extra_pairs):
    def store_upload(name, data):
        return File(f"https://files.test/{len(data)}", name)

    return Form(
        Invoice, Translator("zh"), store_upload, FormData([*(MINIMAL_VALUES | values).items(), *extra_pairs])
    )


def get_errors(form):
    assert form.validate_values() is None
    return {widget.name: widget.error for widget in form.root.iter_widgets() if widget.error}


def test_every_field_kind_is_parsed():
    values = {
        "f.lines": "3",
        "f.lines.1.count": "1",  # an unmodified row
        "f.lines.2.name": " 海报 ",
        "f.lines.2.unit_cents": "￥1,200",
        "f.lines.2.count": "２",
        "f.address.city": "杭州",
        "f.remark": "　　第一段\r\n第二段\r\n",
        "f.due": "2027-03-01",
        "f.opens": "09:30",
        "f.sentAt": "2027-03-01T09:30",
        "f.weight": "1,000.5",
        "f.rate": "0.10",
        "f.preview:upload": UploadFile(io.BytesIO(b"123"), filename="预览.png"),
        "f.scan:upload": UploadFile(io.BytesIO(b"1234"), filename="扫描.pdf"),
        "f.extra": '{"页数": 2}',
    }
    assert build_form(values, ("f.finishes", '"烫金"'), ("f.finishes", '"覆膜"')).validate_values() == {
        "lines": [
            {"name": "名片", "unit_cents": 1250, "count": 1},
            {"name": "海报", "unit_cents": 120000, "count": 2},
        ],
        "paper": "哑光",
        "paid": False,
        "finishes": ["烫金", "覆膜"],
        "address": {"city": "杭州", "express": False, "fallback": None},
        "remark": "　　第一段\n第二段",
        "due": "2027-03-01",
        "opens": "09:30",
        "sentAt": "2027-03-01T09:30+08:00",
        "weight": 1000.5,
        "rate": "0.10",
        "preview": "https://files.test/3",
        "scan": {"url": "https://files.test/4", "name": "扫描.pdf", "mime": None, "size": None},
        "extra": {"页数": 2},
    }


def test_unmodified_optional_group_is_omitted_and_cleared_default_is_null():
    value = build_form({"f.address.express": "false", "f.remark": ""}).validate_values()
    assert value["address"] is None
    assert value["remark"] is None


def test_each_error_is_attached_to_its_widget_after_a_blank_row():
    values = {
        "f.lines": "3",
        "f.lines.2.unit_cents": "0.5",
        "f.paid": "",
        "f.remark": "随便",
        "f.extra": "{a",
    }
    assert get_errors(build_form(values)) == {
        "f.lines.2.name": "请填写这一项。",
        "f.lines.2.unit_cents": "不能小于 ¥1.00。",
        "f.paid": "请填写这一项。",
        "f.remark": "请写清楚",
        "f.extra": Translator("zh")("not_json"),
    }


def test_unparsable_optional_field_is_an_error():
    assert list(get_errors(build_form({"f.weight": "1,5"}))) == ["f.weight"]


def test_file_field_accepts_a_url():
    link = "https://pan.test/s/%E6%89%AB%E6%8F%8F.pdf?pwd=1"
    assert File(**build_form({"f.scan:link": f" {link} "}).validate_values()["scan"]) == File(
        link, "扫描.pdf"
    )
    assert list(get_errors(build_form({"f.scan:link": "见网盘"}))) == ["f.scan"]


def test_only_money_field_names_are_entered_in_yuan():
    names = ["cents", "fee_cents", "priceCents", "total_fen", "ping_fen", "percents"]
    fields = get_field_schema(create_model("Names", **dict.fromkeys(names, int))).fields
    assert [field_schema.kind for field_schema in fields.values()] == ["money"] * 4 + ["integer"] * 2


@pytest.mark.parametrize(
    ("name", "title", "description", "label", "hint"),
    [
        ("unit_cents", "单价（分）", "单位是分", "单价", ""),
        ("unit_cents", "单价（分/份）", "500分起", "单价（元/份）", ""),
        ("unit_cents", "单价（含税，以分计）", "100 表示 1 元", "单价（含税，以元计）", ""),
        ("unit_cents", "Price in cents per copy", None, "Price in yuan per copy", ""),
        ("unit_cents", "分期部分", "其余部分席后结清", "分期部分", "其余部分席后结清"),
        ("budget_cents", None, None, "Budget", ""),
        ("budget_cents", None, "预算上限（单位：分）", "预算上限", ""),
        ("body", None, "正文，空行分段", "正文", "空行分段"),
        ("score", None, "评分（分）", "评分（分）", ""),
        ("word_count", None, "How many words the text has", "Word Count", "How many words the text has"),
    ],
)
def test_label_comes_from_the_model_and_yuan_input_never_mentions_fen(name, title, description, label, hint):
    field = Field(title=title, description=description)
    field_schema = get_field_schema(create_model("One", **{name: (int, field)})).fields[name]
    assert (field_schema.label, field_schema.hint) == (label, hint)


class Transport(BaseModel):
    fee_cents: int = 0
    vans: int = 1


class Banquet(BaseModel):
    transport: Transport = Transport(fee_cents=8000, vans=2)
    waiters: Transport | None = Transport()
    gifts: list[str] = ["果盘", "喜糖"]
    starts: datetime = datetime.fromisoformat("2027-02-01T10:00Z")


class Tender(BaseModel):
    banquet: Banquet
    deliver: Banquet | None = None
    others: list[Banquet] = []


def submit_initial_form(changes):
    """Submit a `Tender` form with its initial values plus `changes`. Return those values and the result."""
    form = ModelForm(Tender)
    displayed = dict(form.page.build_entries())
    for name, text in changes.items():
        form.page.set_value(name, text)
    return displayed, form.submit_form()


def test_group_and_list_defaults_are_rendered_and_submitted_without_optional_fields():
    displayed, sent = submit_initial_form({})
    names = ("transport.fee_cents", "gifts.1", "starts")
    assert [displayed[f"f.banquet.{name}"] for name in names] == ["80.00", "喜糖", "2027-02-01T18:00"]
    assert sent == Tender(banquet=Banquet())


def test_modified_or_cleared_default_is_not_restored():
    cleared = dict.fromkeys(["gifts.0", "gifts.1"], "")
    _, sent = submit_initial_form(
        {f"f.banquet.{k}": v for k, v in (cleared | {"transport.fee_cents": "0"}).items()}
    )
    assert sent.banquet == Banquet(transport=Transport(vans=2), gifts=[])


def create_field_form(annotation, default=..., name="value"):
    return ModelForm(create_model("One", **{name: (annotation, default)}))


def test_cleared_text_is_sent_empty_and_not_as_its_default():
    form = create_field_form(str, "无")
    form.page.set_value("f.value", "")
    assert form.submit_form().value == ""


@pytest.mark.parametrize(
    "annotation", [list[Line], list[Transport], list[bool], list[int | None], list[File]]
)
def test_untouched_optional_list_is_empty(annotation):
    assert create_field_form(annotation, []).submit_form().value == []


def test_list_shown_empty_is_not_filled_by_its_default_factory():
    assert create_field_form(list[str], Field(default_factory=lambda: ["果盘"])).submit_form().value == []


def test_group_with_a_default_factory_is_sent_only_if_included():
    form = create_field_form(Transport, Field(default_factory=lambda: Transport(vans=2)))
    assert form.submit_form().value.vans == 2
    form.page.find_controls("f.value:include")[0].is_checked = True
    assert form.submit_form().value.vans == 1


def test_float_or_text_union_is_not_read_as_a_decimal():
    form = create_field_form(float | str)
    form.page.set_value("f.value", "1.5")
    assert form.submit_form().value == 1.5


@pytest.mark.parametrize(
    ("name", "annotation", "text"),
    [
        *[
            ("page_url", str, text)
            for text in ("见网盘", "www.a.test", "https://", "https://a b", "https://[")
        ],
        ("page_url", str, "javascript:alert(1)"),
        ("fee_cents", int, "100 200"),
        ("count", int, "1 000"),
        ("value", UUID, "abc"),
        ("value", IPv4Address, "1.2"),
        ("value", timedelta, "两天"),
        ("value", tuple[int, int], '["a", 1]'),
        ("value", dict[str, int], "[]"),
        ("value", Annotated[Decimal, Field(decimal_places=1)], "1.25"),
        ("value", PastDatetime, "2999-01-01T00:00"),
    ],
)
def test_invalid_value_is_refused_in_chinese(name, annotation, text):
    form = create_field_form(annotation, name=name)
    form.page.set_value(f"f.{name}", text)
    (error,) = form.submit_form().values()
    assert not re.search("[A-Za-z]", error.replace("https://", ""))


def test_rows_past_the_field_limit_are_an_error(monkeypatch):
    monkeypatch.setattr("purvey.admin.forms.MAX_FIELDS", 8)
    assert "f.lines" in get_errors(build_form({"f.lines": "5"}))


@pytest.mark.parametrize(
    ("iso_datetime", "displayed"),
    [
        ("2027-02-01T18:30:00Z", "2027-02-02 02:30"),
        ("2027-02-01T18:30:05", "2027-02-01 18:30:05"),
        ("周五", "周五"),
    ],
)
def test_datetime_is_displayed_in_china_time(iso_datetime, displayed):
    assert (
        format_value(iso_datetime, get_field_schema(Banquet).fields["starts"], Translator("zh")) == displayed
    )


class TestRenderedForm:
    @pytest.fixture
    def market(self):
        app = Supplier(name="印刷", description="印刷", categories=["content"])
        options = {"mode": "async", "risk": "medium", "timeout": timedelta(days=1)}
        app.add_action("print_it", title="印刷", input=Text, output=Invoice, by=Desk(), **options)
        return create_market(app)

    def test_upload_and_text_are_preserved_after_a_validation_error(self, market, sign_in):
        order, browser = market.order("print_it", text="名片"), sign_in()
        url = f"/desk/orders/{order.id}/complete"
        values = {name.replace("f.", "f.output."): text for name, text in MINIMAL_VALUES.items()}
        files = {"f.output.scan:upload": ("扫描.pdf", b"pdf"), "f.files.0:upload": ("样张.txt", b"txt")}
        invalid_values = get_hidden_fields(browser.get(url)) | values | {"f.output.weight": "很重"}
        page = browser.post(url, data=invalid_values, files=files)
        assert page.status_code == 422
        assert 'value="很重"' in page.text and 'value="名片"' in page.text

        page = browser.post(url, data=get_hidden_fields(page) | values)
        assert order.output["scan"]["name"] == "扫描.pdf"
        assert [(part["type"], part["name"]) for part in order.parts] == [("file", "样张.txt")]
        assert "¥12.50" in page.text
