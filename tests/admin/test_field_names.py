"""The Chinese desk's labels for untitled fields, and its text for details that are stored in English."""

import pytest
from pydantic import BaseModel, Field

from purvey.admin.field_schemas import get_field_schema
from purvey.admin.translations import Translator


class Shipment(BaseModel):
    article_url: str
    tracking_number: str
    is_urgent: bool
    price_cents: int
    paper_grade: str
    title: str = Field(title="稿件名")


@pytest.mark.parametrize(
    ("language", "expected_labels"),
    [
        ("zh", ["文章链接", "快递单号", "是否加急", "价格", "Paper Grade", "稿件名"]),
        ("en", ["Article Url", "Tracking Number", "Is Urgent", "Price", "Paper Grade", "稿件名"]),
    ],
)
def test_an_untitled_field_is_translated_if_every_word_is_known(language, expected_labels):
    fields = get_field_schema(Shipment).fields.values()
    assert [Translator(language).translate_label(field.label) for field in fields] == expected_labels


RESTORED = "Restored from a backup of 2027-01-08 09:00 China time. Its work may have been done since."


@pytest.mark.parametrize(
    ("detail", "expected_text"),
    [
        (RESTORED, "的备份恢复"),
        (f"{RESTORED} The deadline passed after the order was committed.", "超过了期限"),
        ("HTTP 409 terminal: Relay already has the result", "Relay 已经收到结果"),
        ("The market asked to cancel (expired) after the commit, and took no result.", "（已超时）"),
    ],
)
def test_a_stored_detail_is_shown_in_chinese(detail, expected_text):
    assert expected_text in Translator("zh").translate_detail(detail)
