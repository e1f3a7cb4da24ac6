from datetime import timedelta
from typing import Literal

import pytest
from jsonschema import validate
from pydantic import BaseModel, Field, SecretStr

from purvey import Personal
from purvey.markets.relay.manifest import build_manifest, check_manifest
from purvey.supplier.errors import DefinitionError
from tests.sample_supplier import MULTI, Text, create_empty_supplier, create_job_market

URL = "https://example.com/relay"


class Purchase(BaseModel):
    price_cents: int = Field(alias="price")
    phone: Personal[str] = Field(description="手机号")


def test_every_manifest_field_can_be_set():
    app = create_empty_supplier(
        locale="zh-HK",
        region="香港",
        binding_url="https://example.com/bind",
        binding_instructions="登录后获取",
        max_concurrency=5,
    )
    action = app.action(
        name="job",
        title="办事",
        output=Text,
        input=Purchase,
        description="说明",
        mode="async",
        risk="high",
        billing="on_accept",
        amount="price",
        timeout=timedelta(minutes=5),
        display_fields=("price",),
        tags=["快"],
    )(lambda order, purchase: Text())
    action.check(lambda order, purchase: None)
    manifest = build_manifest(app, URL)
    assert check_manifest(manifest) == []
    assert manifest["supplier"] == {
        "name": "小店",
        "description": "测试用的小店",
        "locale": "zh-HK",
        "categories": ["content"],
        "region": "香港",
        "user_binding": "token",
        "binding": {"help_url": "https://example.com/bind", "instructions": "登录后获取"},
    }
    assert manifest["endpoint"] == {"url": URL, "auth": "hmac-sha256", "max_concurrency": 5}
    [entry] = manifest["actions"]
    assert entry.pop("input")["properties"]["phone"] == {
        "type": "string",
        "title": "Phone",
        "description": "手机号",
        "x-pii": True,
    }
    assert entry.pop("output")["type"] == "object"
    assert entry == {
        "name": "job",
        "title": "办事",
        "description": "说明",
        "display_fields": ["price"],
        "readonly": False,
        "risk": "high",
        "confirm": "always",
        "mode": "async",
        "billing": "on_accept",
        "fee": 0,
        "amount": {"from": "input.price"},
        "timeout_seconds": 300,
        "tags": ["快"],
    }


def test_a_fee_turns_on_billing_on_completion():
    [entry] = build_manifest(create_job_market(relay_fee_cents=200)[0].app, URL)["actions"]
    assert (entry["billing"], entry["fee"], entry["amount"]) == ("on_complete", 200, "none")


def test_a_closed_output_model_still_allows_the_proposal_id():
    class Closed(BaseModel, extra="forbid"):
        text: str

    market, _ = create_job_market(
        lambda order, need: order.propose("a", "甲", Text(), deliver={"text": "货"}), **MULTI, output=Closed
    )
    order = market.order("job")
    market.run()
    output = order.select("a")["output"]["data"]
    validate(output, build_manifest(market.app, URL)["actions"][0]["output"])
    assert output["proposal_id"] == "a"


class Outline(BaseModel):
    children: list["Outline"] = []


def test_a_model_that_contains_itself_has_an_object_at_its_root():
    assert check_manifest(build_manifest(create_job_market(input=Outline)[0].app, URL)) == []


@pytest.mark.parametrize(
    "field",
    [
        Field(pattern=r"(?P<year>\d+)"),
        Field(json_schema_extra={"x-pii": "yes"}),
        Field(json_schema_extra={"minLength": -1}),
    ],
)
def test_a_schema_that_relay_cannot_compile_is_found(field):
    class UncompilableInput(BaseModel):
        text: str = field

    [finding] = check_manifest(build_manifest(create_job_market(input=UncompilableInput)[0].app, URL))
    assert (finding.rule, finding.level, finding.path) == ("M-SCHEMA-1", "error", "/actions/0/input")
    assert "'job'" in finding.message


@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({"readonly": True, "relay_fee_cents": 200}, "M-BILL-2"),
        ({"timeout": timedelta(hours=1)}, "M-MODE-1"),
        ({"billing": "on_complete"}, "P-FEE-0"),
    ],
)
def test_warnings_do_not_stop_an_import_but_are_found(options, rule):
    manifest_findings = check_manifest(build_manifest(create_job_market(**options)[0].app, URL))
    assert [(finding.rule, finding.level) for finding in manifest_findings] == [(rule, "warning")]


class Family(BaseModel):
    children: list["Family"] = []
    phone: Personal[str]


class Visit(BaseModel):
    optional: Personal[str] | None = None
    listed: list[Personal[str]]
    nested: Family
    nested_again: dict[str, Family]
    plain: Text


def test_nested_personal_data_is_marked_on_the_top_level_field():
    app = create_empty_supplier()
    create_job_market(app=app, input=Visit, output=Visit)
    (entry,) = build_manifest(app, URL)["actions"]
    for schema_key in ("input", "output"):
        unmarked = [name for name, field in entry[schema_key]["properties"].items() if not field.get("x-pii")]
        assert unmarked == ["plain"]


class Voucher(BaseModel):
    codes: list[SecretStr]


@pytest.mark.parametrize("options", [{"output": Voucher}, MULTI | {"proposal": Voucher}])
def test_a_field_that_would_be_delivered_as_asterisks_is_refused(options):
    app = create_empty_supplier()
    create_job_market(app=app, **options)
    with pytest.raises(DefinitionError, match=r"Voucher\.codes is a secret type"):
        build_manifest(app, URL)


class AllOf(BaseModel):
    part: "AllOf | AnyOf | None" = None


class AnyOf(BaseModel):
    part: "AllOf | AnyOf | None" = None


class Folder(BaseModel):
    kind: Literal["folder"]
    inside: "Folder | Archive | None" = Field(None, discriminator="kind")
    link: "Folder | Text | None" = None


class Archive(BaseModel):
    kind: Literal["archive"]
    inside: "Folder | Archive | None" = Field(None, discriminator="kind")


def test_an_input_whose_cost_would_double_with_each_level_is_refused():
    app = create_empty_supplier()
    create_job_market(app=app, input=Folder)
    assert check_manifest(build_manifest(app, URL)) == []
    create_job_market(app=(app := create_empty_supplier()), input=AllOf)
    with pytest.raises(DefinitionError, match=r"AllOf\.part has a union .* Field\(discriminator="):
        build_manifest(app, URL)
