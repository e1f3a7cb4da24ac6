import json

import pytest
from pydantic import BaseModel, ConfigDict, Field

from purvey import Personal
from purvey.admin.masking import mask_personal_data

SECRET = "13800138000"


class Person(BaseModel):
    model_config = ConfigDict(populate_by_name=True, extra="allow")
    role: str = ""
    phone: Personal[str] | None = Field(None, alias="tel")
    boss: "Person | None" = None


class Company(BaseModel):
    tel: str


class Brief(BaseModel):
    title: str = ""
    whole: Personal[Person] | None = None
    person: Person | None = None
    people: list[Person] = []
    phones: list[Personal[str]] = []
    by_city: dict[str, Person] = {}
    by_phone: dict[Personal[str], int] = {}
    pair: tuple[str, Personal[str]] | None = None
    either: Company | Person | None = None
    anything: dict = {}


@pytest.mark.parametrize(
    "document",
    [
        {"whole": {"role": SECRET}},
        {"person": {"tel": SECRET}},
        {"person": {"phone": SECRET}},
        {"person": {"boss": {"boss": {"tel": SECRET}}}},
        {"people": [{"role": "店长"}, {"tel": SECRET}]},
        {"phones": [SECRET]},
        {"by_city": {"杭州": {"tel": SECRET}}},
        {"by_phone": {SECRET: 1}},
        {"pair": ["电话", SECRET]},
        {"either": {"tel": SECRET}},
        {"undeclared": SECRET},
        {"person": SECRET},
        {"person": [SECRET]},
        {"phones": SECRET},
    ],
    ids=str,
)
def test_personal_data_is_masked_at_any_depth(document):
    assert SECRET not in json.dumps(mask_personal_data(document, Brief))


def test_non_personal_data_is_unchanged():
    document = {
        "title": "标志",
        "people": [{"role": "店长", "tel": SECRET}],
        "anything": {"a": [1, {"b": 2}]},
    }
    assert mask_personal_data(document, Brief) == document | {"people": [{"role": "店长", "tel": "***"}]}
