"""Every execution gets the values that validation produced at acceptance."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, IntEnum
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypedDict
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import msgspec
import pytest
from pydantic import (
    AfterValidator,
    AliasChoices,
    AwareDatetime,
    Base64Bytes,
    BaseModel,
    ConfigDict,
    Field,
    HttpUrl,
    Json,
    PlainSerializer,
    PrivateAttr,
    RootModel,
    SecretStr,
    create_model,
    model_validator,
)

from purvey.backends import Desk
from purvey.engine import serialization
from purvey.supplier.manifest_entry import build_manifest_entry
from tests.sample_supplier import ASYNC, MULTI, STEPS, Text, create_job_market

_numbers = itertools.count(1)
UnstableInt = Annotated[int, AfterValidator(lambda value: value + next(_numbers))]


class Color(Enum):
    RED = "red"


class Size(IntEnum):
    LARGE = 3


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    age: UnstableInt = 0


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    age: UnstableInt = 0


class Tree(BaseModel):
    model_config = ConfigDict(extra="allow")
    children: list["Tree"] = []
    _serial: int = PrivateAttr(0)

    def model_post_init(self, context):
        self._serial = next(_numbers)


@dataclasses.dataclass(frozen=True)
class Box:
    width: UnstableInt


class Address(TypedDict):
    floor: UnstableInt
    since: date


class Point(NamedTuple):
    x: UnstableInt


class Phone:
    def __init__(self, digits):
        self.digits = digits

    def __eq__(self, other):
        return self.digits == other.digits


type Nested = list[Nested] | UnstableInt


def create_recorder_market(model, inputs, **options):
    """Appends to `inputs` in the check hook, and in each of the action's two executions."""

    def job(order, input):
        inputs.append(input)
        order.sleep("rest", timedelta(minutes=1))
        return Text()

    market, action = create_job_market(job, **STEPS, input=model, **options)
    action.check(lambda order, input: inputs.append(input))
    return market, action


@pytest.mark.parametrize("market_name", ["relay", "slashx"])
@pytest.mark.parametrize(
    ("field", "json_value"),
    [
        (UnstableInt, 1),
        (float, 1),
        (Decimal, "1.10"),
        (UUID, str(uuid4())),
        (AwareDatetime, "2027-01-02T03:04:05.000006+08:00"),
        (
            Annotated[datetime, AfterValidator(lambda at: at.astimezone(ZoneInfo("Asia/Shanghai")))],
            "2027-01-02T00:00:00Z",
        ),
        (tuple[date, time, timedelta], ["2027-01-02", "03:04:05Z", "P1D"]),
        (tuple[HttpUrl, IPv4Address, Path], ["https://shop.test/a?b=1", "10.0.0.1", "a/b"]),
        (SecretStr, "TEA-42"),
        (Base64Bytes, "/w=="),
        (Json[list[int]], "[1]"),
        (Annotated[UnstableInt, Field(exclude=True)], 1),
        (Annotated[int, PlainSerializer(lambda cents: f"¥{cents / 100}")], 150),
        (Annotated[str, AfterValidator(Decimal)], "2.50"),
        (Annotated[str, AfterValidator(Phone), PlainSerializer(lambda phone: phone.digits)], "138"),
        (dict[int, frozenset[Color]], {"1": ["red"]}),
        (deque[Size], [3]),
        (
            list[Annotated[Cat | Dog, Field(discriminator="kind")]],
            [{"kind": "dog", "age": 1}, {"kind": "cat"}],
        ),
        (dict[str, Cat] | None, {"$": {"age": 1}}),
        (Sequence[Box], [{"width": 1}]),
        (RootModel[list[UnstableInt]], [1]),
        (Tree, {"children": [{"label": {"$": 1}}]}),
        (Address, {"floor": 1, "since": "2027-01-02"}),
        (Point, [1]),
        (Nested, [[1], 2]),
        (Any, {"$": "bytes", "v": [1.0, True, 10**18]}),
    ],
    ids=itertools.count(),
)
def test_every_execution_and_hook_gets_the_validated_value(field, json_value, market_name):
    inputs = []
    model = create_model("Job", value=field, reference=(UUID, Field(default_factory=uuid4)))
    market, action = create_recorder_market(model, inputs)
    if market_name == "relay":
        market.order("job", value=json_value)
    else:
        action.chat(name="agent")(lambda chat: inputs.append(model(value=json_value)) or inputs[0])
        market.chat("agent", "办")
    market.run()
    assert len(inputs) == (3 if market_name == "relay" else 4)
    for input in inputs:
        assert (input, type(input.value)) == (inputs[0], type(inputs[0].value))
        assert input.model_fields_set == {"value"}
        assert not isinstance(input.value, Decimal) or str(input.value) == str(inputs[0].value)


def test_attributes_that_are_not_fields_are_restored():
    @dataclasses.dataclass
    class Line:
        count: int

        def __post_init__(self):
            self.serial = next(_numbers)

    class Job(BaseModel):
        line: Line

        def model_post_init(self, context):
            object.__setattr__(self, "serial", next(_numbers))

    inputs = []
    market, _ = create_recorder_market(Job, inputs)
    market.order("job", line={"count": 1})
    market.run()
    serials = [(input.serial, input.line.serial) for input in inputs]
    assert serials == serials[:1] * 3


def test_a_generated_value_next_to_an_opaque_value_does_not_hold_the_order():
    class Contact(BaseModel):
        phone: Annotated[str, AfterValidator(Phone)]
        reference: UUID = Field(default_factory=uuid4)
        _color: Color = PrivateAttr(Color.RED)
        _token: UUID = PrivateAttr(default_factory=uuid4)

    inputs = []
    market, _ = create_recorder_market(create_model("Job", contacts=list[Contact]), inputs)
    order = market.order("job", contacts=[{"phone": "138"}, {"phone": "139"}, {"phone": "138"}])
    market.run()
    assert (order.state, inputs) == ("completed", inputs[:1] * 3)


def test_a_value_that_cannot_be_stored_or_reproduced_holds_the_order():
    field = Annotated[str, AfterValidator(lambda digits: Phone(f"{digits}{next(_numbers)}"))]
    inputs = []
    market, _ = create_recorder_market(create_model("Job", phone=field), inputs)
    order = market.order("job", phone="138")
    market.run()
    assert ("'phone' has another value" in order.held, len(inputs)) == (True, 1)


def test_the_snapshot_does_not_repeat_what_the_customer_sent():
    market, _ = create_recorder_market(create_model("Job", text=str, pages=list[Text], copies=(int, 1)), [])
    order = market.order("job", text="长" * 100, pages=[{"text": "页"}])
    assert order.record.input_snapshot.text == '{"copies":1,"$unset":["copies"]}'


def run_across_deploy(old_fields, new_fields, **input):
    def create_nested_model(fields):
        return create_model("Job", lines=list[create_model("Line", **fields)])

    inputs = []
    market, _ = create_recorder_market(create_nested_model(old_fields), [])
    order = market.order("job", lines=[input])
    market.deploy_app(create_recorder_market(create_nested_model(new_fields), inputs)[0].app)
    market.run()
    return order, [input.lines[0].model_dump() for input in inputs]


@pytest.mark.parametrize(
    ("new_fields", "reason"),
    [
        ({"quantity": (int, 1)}, "'lines.copies' was renamed or removed"),
        ({}, "'lines.copies' was renamed or removed"),
        ({"copies": str}, "'lines.copies' has another type"),
        ({"copies": list[int]}, "'lines.copies' has another type"),
        ({"copies": int, "paper": str}, "'lines.paper' has no default"),
    ],
)
def test_an_incompatible_deploy_holds_the_order_and_names_the_field(new_fields, reason):
    order, inputs = run_across_deploy({"copies": (int, 1)}, new_fields, copies=500)
    assert (reason in order.held, inputs) == (True, [])


@pytest.mark.parametrize(
    ("new_fields", "expected_input"),
    [
        ({"copies": (int, Field(le=10)), "paper": (str, "A3")}, {"copies": 500, "paper": "A4"}),
        ({"copies": UnstableInt | None}, {"copies": 500}),
        ({"count": (int, Field(validation_alias=AliasChoices("count", "copies")))}, {"count": 500}),
    ],
)
def test_a_compatible_deploy_keeps_the_accepted_values(new_fields, expected_input):
    if "count" in new_fields:
        new_fields, expected_input = new_fields | {"paper": str}, expected_input | {"paper": "A4"}
    _, inputs = run_across_deploy({"copies": int, "paper": (str, "A4")}, new_fields, copies=500)
    assert inputs == [expected_input] * 2


def test_a_generated_default_that_a_deploy_adds_is_generated_once():
    _, inputs = run_across_deploy({}, {"reference": (UUID, Field(default_factory=uuid4))})
    assert inputs == inputs[:1] * 2


def test_a_repeated_request_gets_its_order_although_validation_now_fails():
    market, _ = create_recorder_market(create_model("Job", copies=int), [])
    order = market.order("job", copies=5)
    first_answer = order.answer
    market.deploy_app(create_recorder_market(create_model("Job", quantity=int), [])[0].app)
    assert order.repeat() == first_answer


def test_an_external_backend_sees_validated_values():
    model = create_model("Job", code=SecretStr, copies=(int, 2))
    market, _ = create_job_market(by=Desk(), input=model, **ASYNC)
    assert market.order("job", code="TEA").record.input.text == '{"code":"TEA","copies":2}'


def test_a_proposal_and_an_output_are_validated_once():
    class Quote(BaseModel):
        cents: int
        cost: Annotated[Decimal, Field(exclude=True)] = Decimal(0)

        @model_validator(mode="after")
        def add_postage(self):
            self.cents += 800
            return self

    def propose_quote(order, input):
        order.propose("a", "甲", Quote(cents=100, cost="0.5"))

    market, action = create_job_market(propose_quote, **MULTI | {"proposal": Quote, "output": Quote})
    action.on_select(
        lambda order, input, proposal: Quote(cents=int(proposal.data.cents * proposal.data.cost))
    )
    order = market.order("job")
    market.run()
    assert order.proposals[0]["content"]["data"] == {"cents": 900}
    order.select("a")
    market.run()
    assert order.output == {"cents": 450 + 800, "proposal_id": "a"}


class Lenient(BaseModel):
    model_config = ConfigDict(extra="ignore")
    cat: Cat | None = Field(None, alias="pet")


class Mixed(BaseModel):
    lenient: list[Lenient] = []
    tree: Tree | int = 0


class Aliased(BaseModel):
    copies: int = Field(1, alias="qty")
    boxes: list[Box] = []


@pytest.mark.parametrize(
    ("model", "input", "refused_path"),
    [
        (Text, {"txet": "错"}, "txet"),
        (Aliased, {"copies": 5}, "copies"),
        (Aliased, {"boxes": [{"width": 1, "depth": 2}]}, "boxes.0.depth"),
        (Lenient, {"other": 1}, None),
        (Mixed, {"lenient": [{"other": 1}], "tree": {"other": 1}}, None),
        (Mixed, {"other": 1}, "other"),
        (Mixed, {"lenient": [{"pet": {"other": 1}}]}, "lenient.0.pet.other"),
    ],
)
def test_an_unknown_field_is_refused_unless_its_own_model_sets_extra(model, input, refused_path):
    market, _ = create_recorder_market(model, [])
    user, order_id = {"relay_uid": "u_0123456789"}, "ord_0123456789"
    answer = market.send(
        "action.invoke",
        manifest_version=1,
        order_id=order_id,
        idempotency_key=order_id,
        action="job",
        input=input,
        user=user,
    )
    if refused_path is None:
        assert answer["status"] == "accepted"
    else:
        assert (
            answer["error"]["code"] == "invalid_input" and f" {refused_path}: " in answer["error"]["message"]
        )


def test_the_manifest_says_which_models_refuse_unknown_fields():
    entry = build_manifest_entry(create_recorder_market(Mixed, [])[1])
    schemas = {"Mixed": entry["input"], **entry["input"]["$defs"], "Text": entry["output"]}
    assert {name: schema.get("additionalProperties") for name, schema in schemas.items()} == {
        "Mixed": False,
        "Cat": False,
        "Lenient": None,
        "Tree": True,
        "Text": None,
    }


@pytest.mark.parametrize(
    ("fields", "input", "execution_count", "reason"),
    [
        ({"copies": int}, {"copies": 5, "unknown": 1}, 1, None),
        ({"copies": UnstableInt}, {"copies": 5}, 0, None),
        ({"copies": UnstableInt}, {"copies": 5}, 1, "generates values"),
        ({"quantity": (int, 1)}, {"copies": 5}, 0, "suggests a rename"),
    ],
)
def test_a_format_1_input_is_parsed_again_and_then_kept(fields, input, execution_count, reason):
    market, _ = create_recorder_market(Lenient, [])
    order = market.order("job", input)
    record = msgspec.structs.replace(order.record, input_snapshot=None, execution_count=execution_count)
    market.table.put(item := serialization.to_item(record), expected_version=item.version)
    inputs = []
    market.deploy_app(create_recorder_market(create_model("Job", **fields), inputs)[0].app)
    market.run()
    if reason:
        assert (reason in order.held, inputs) == (True, [])
        order.staff.resume()
        market.run()
    assert (order.state, inputs) == ("completed", inputs[:1] * 2)
