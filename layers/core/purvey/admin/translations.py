"""Chinese and English text for the operator pages and notifications, loaded from translations.toml."""

import re
import tomllib
from collections.abc import Mapping
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

from purvey.admin.field_names import translate_field_name
from purvey.backends.bots import Language
from purvey.orders.limits import CHINA_TIMEZONE
from purvey.orders.record import NOTIFICATION_PREFIX
from purvey.supplier.money import format_yuan

# Marks a form label as a catalog key. A label without it comes from a supplier model.
TRANSLATION_KEY_PREFIX = "purvey:"


def format_china_time(iso_datetime: str) -> str:
    """Format `iso_datetime` in UTC+8. A string that cannot be parsed is returned unchanged."""
    try:
        parsed = datetime.fromisoformat(iso_datetime)
        local_time = parsed.astimezone(CHINA_TIMEZONE).replace(tzinfo=None) if parsed.tzinfo else parsed
    except (ValueError, OverflowError):
        return iso_datetime
    return local_time.isoformat(" ", "seconds" if local_time.second else "minutes")


@cache
def load_catalog() -> dict[str, list[str]]:
    """Return `[Chinese, English]` by translation key."""
    tables = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    general = tables.pop("general")
    return dict(
        general | {f"{name}.{key}": pair for name, table in tables.items() for key, pair in table.items()}
    )


@cache
def _compile_detail_patterns() -> list[tuple[re.Pattern[str], str]]:
    """Return a pattern for each English text of [detail], with its key. A placeholder is a named group."""
    return [
        (re.compile(re.sub(r"\\\{(\w+)\\\}", r"(?P<\1>.*)", re.escape(english)), re.DOTALL), key)
        for key, (_, english) in load_catalog().items()
        if key.startswith("detail.")
    ]


class Translator:
    def __init__(self, language: Language) -> None:
        self.language = language

    def __call__(self, key: str, /, **values: object) -> str:
        return load_catalog()[key][self.language == "en"].format(**values)

    def get(self, key: str, /, **values: object) -> str | None:
        return self(key, **values) if key in load_catalog() else None

    def translate_label(self, label: str) -> str:
        if label.startswith(TRANSLATION_KEY_PREFIX):
            return self(label.removeprefix(TRANSLATION_KEY_PREFIX))
        return translate_field_name(label) if self.language == "zh" else label

    def translate_actor(self, name: str) -> str:
        if name.startswith(NOTIFICATION_PREFIX):
            return self("bot", key=name.removeprefix(NOTIFICATION_PREFIX))
        return self.get(f"actor.{name}") or name

    def translate_event_type(self, event_type: str) -> str:
        return self.get(f"event_type.{event_type}") or event_type

    def translate_event_kind(self, text: str) -> str:
        """Translate an event kind, or a timeline detail of the form "KIND: DETAIL"."""
        kind, colon, detail = text.partition(": ")
        return (
            (self.get(f"event_kind.{kind}") or kind)
            + (self("colon") if colon else "")
            + self.translate_reply(detail)
        )

    def translate_reply(self, reply: str) -> str:
        """Translate Purvey's part of a delivery result. The receiver's own words are kept."""
        is_exception_name = re.fullmatch(r"\w+(Error|Exception)", reply)  # the sender raised it
        return self.translate_detail(reply) or (self("code_error") if is_exception_name else reply)

    def translate_detail(self, text: str) -> str | None:
        """Translate a hold reason or timeline detail, which is stored in English. None if it is unknown."""
        if self.language == "en":
            return text
        for pattern, key in _compile_detail_patterns():
            if match := pattern.fullmatch(text):
                values = match.groupdict()
                if "cause" in values:
                    values["cause"] = self.translate_detail(values["cause"]) or self("code_error")
                if "reason" in values:
                    values["reason"] = self.get(f"reason.{values['reason']}") or values["reason"]
                return self(key, **values)
        return None

    def translate_validation_error(self, error: Mapping[str, Any], *, is_money: bool) -> str:
        """Translate a pydantic error. With `is_money`, bounds are shown in yuan, the unit of the input."""
        kind, context = error["type"], error.get("ctx", {})
        if is_money:
            context = {k: format_yuan(v) if isinstance(v, int) else v for k, v in context.items()}
        type_prefix = kind.partition("_")[0]
        translation = self.get(f"validation_error.{kind}", **context) or self.get(
            f"validation_error.{type_prefix}_", **context
        )
        message = re.sub("^(Value error|Assertion failed), ", "", str(error["msg"]))
        # A validator's exception has the supplier's own text. Other ASCII messages are pydantic's English.
        if self.language == "zh" and message.isascii() and not isinstance(context.get("error"), Exception):
            message = self("validation_error.other")
        return translation or message
