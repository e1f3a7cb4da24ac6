"""Every text that the desk can show has a translation."""

import inspect
import re
import string
from pathlib import Path
from typing import get_args

import purvey
from purvey.admin.operation_specs import OPERATIONS
from purvey.admin.translations import Translator, load_catalog
from purvey.orders import transitions
from purvey.orders.record import EventKind
from purvey.orders.rules import supplier


def test_nested_cause_of_a_hold_is_translated():
    text = 'Outcome of step "付款" unknown. The process died or ran out of time'
    assert Translator("zh").translate_detail(text) == "步骤「付款」的结果不明。程序意外退出或运行超时。"


def test_every_literal_delivery_detail_has_a_translation():
    sources = "".join(path.read_text() for path in Path(purvey.__file__).parent.rglob("*.py"))
    details = re.findall(r'DeliveryResult\(\s*"\w+",\s*"([^"]+)"', sources)
    assert details and [text for text in details if not Translator("zh").translate_detail(text)] == []


def test_the_language_follows_the_browser_until_one_is_selected(create_browser):
    browser = create_browser(**{"accept-language": "en-GB,en;q=0.9"})
    assert "Operator key" in browser.get("/desk").text
    browser.get("/desk?lang=zh")
    assert "操作员密钥" in browser.get("/desk").text


def test_every_operation_has_translations():
    assert {
        f"{part}.{operation}" for part in ("operation", "about", "send", "done") for operation in OPERATIONS
    } <= load_catalog().keys()


def test_every_rejection_code_has_a_translation():
    codes = re.findall(
        r'refusal\(\s*order,\s*"(\w+)"', inspect.getsource(supplier) + inspect.getsource(transitions)
    )
    assert "ended" in codes and {f"refused.{code}" for code in codes} <= load_catalog().keys()


def test_every_event_kind_has_a_translation():
    assert {f"event_kind.{kind}" for kind in get_args(EventKind)} <= load_catalog().keys()


def test_both_languages_define_every_key_with_the_same_placeholders():
    def get_placeholders(text):
        return {name.partition(".")[0] for _, name, _, _ in string.Formatter().parse(text) if name}

    for key, (chinese, english) in load_catalog().items():
        chinese_names, english_names = get_placeholders(chinese), get_placeholders(english)
        assert chinese and english and chinese_names <= english_names, key
        # The Chinese text of a detail omits English identifiers.
        assert chinese_names == english_names or key.startswith("detail."), key
