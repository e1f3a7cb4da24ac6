"""A definition error is raised at import, naming the action and the fix."""

from datetime import timedelta

import pytest
from pydantic import BaseModel, RootModel

from purvey import DefinitionError, Order, Result, Supplier
from purvey.backends import Desk
from purvey.supplier.manifest_entry import build_manifest_entry
from tests.sample_supplier import ASYNC, MULTI, Text, create_empty_supplier, create_job_market


class Priced(BaseModel):
    yuan: float
    tip: int = 0


def generator_action(order, input):
    yield input


@pytest.mark.parametrize(
    ("options", "expected_hint"),
    [
        ({"timout": 1}, "Did you mean timeout=?"),
        ({"mode": "later"}, '"async_multi"'),
        ({"mode": "async"}, "add timeout=timedelta"),
        ({**ASYNC, "timeout": 3600}, "timedelta(hours=2)"),
        ({**ASYNC, "timeout": timedelta(days=8)}, "seven days"),
        ({"title": ""}, "1 to 100 characters"),
        ({"tags": "快"}, "a list of"),
        ({"risk": "low"}, "M-RISK-1"),
        ({"billing": "none", "relay_fee_cents": 200}, "M-FEE-1"),
        ({"billing": "on_accept", "relay_fee_cents": 200}, "M-BILL-1"),
        ({"amount": "price"}, "Name one of: text"),
        ({"amount": "yuan", "input": Priced}, "must be an int, in fen"),
        ({"amount": "tip", "input": Priced}, "must have no default"),
        ({"display_fields": ["phone"]}, "M-DISP-1"),
        ({"relay_fee_cents": 2}, "from 100 to 10000"),
        ({"relay_fee_cents": 2.5}, "an integer of fen"),
        ({"input": dict}, "pydantic model"),
        ({"output": RootModel[list[str]]}, "pydantic model with fields"),
        ({"steps": True}, 'Add mode="async"'),
        ({"by": Desk()}, 'Add mode="async"'),
        ({"by": Desk, **ASYNC}, "such as Desk()"),
        ({**MULTI, "proposal": None}, "proposal=YourModel"),
        ({**ASYNC, "proposal": Text}, 'needs mode="async_multi"'),
        ({"needs_account": True}, "binding_url"),
        ({"rehearsal": "yes"}, "must be a function"),
        ({"rehearsal": lambda input: input}, "(order, input)"),
        ({"function": lambda input: input}, "(order, input)"),
        ({"function": generator_action}, "return, not yield"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_action_error_names_the_action_and_the_fix(options, expected_hint):
    with pytest.raises(DefinitionError) as raised:
        create_job_market(**options)
    assert str(raised.value).startswith("Action 'job': ")
    assert expected_hint in str(raised.value)


@pytest.mark.parametrize(
    ("define", "expected_hint"),
    [
        (lambda app: app.action(generator_action), 'write @app.action(title="..."'),
        (lambda app: app.action(readonly=True)(generator_action), "add title="),
        (lambda app: app.action(title="办事")(generator_action), 'add risk="medium"'),
        (lambda app: app.action(title="办事", readonly=True)(lambda order, input: input), "second parameter"),
        (
            lambda app: app.add_action("办事", by=Desk(), title="办事", risk="high", input=Text, output=Text),
            "pass name=",
        ),
        (lambda app: [create_job_market(app=app), create_job_market(app=app)], "two of this name"),
        (lambda app: create_job_market(app=app)[1].on_cancel(lambda order, input: None), "never cancelled"),
        (
            lambda app: create_job_market(app=app, **ASYNC)[1].on_select(lambda order, input, proposal: None),
            "async_multi",
        ),
        (
            lambda app: create_job_market(app=app, **MULTI)[1].on_select(lambda order, input: None),
            "(order, input, proposal)",
        ),
        (lambda app: app.chat(name="问答")(lambda chat: ""), "part of its URL"),
        (lambda app: app.add_chat("desk", by=Desk()), "@action.chat"),
        (lambda app: Supplier("店", "介绍", "content"), "invalid categories"),
        (lambda app: create_empty_supplier(binding_url="http://example.com"), "https://"),
        (lambda app: create_empty_supplier(test_accounts="tester"), "a list of account ids"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_definition_errors_name_the_fix(define, expected_hint):
    with pytest.raises(DefinitionError) as raised:
        define(create_empty_supplier())
    assert expected_hint in str(raised.value)


def test_annotations_give_the_models_and_the_function_can_still_be_called():
    @create_empty_supplier().action(title="报价", readonly=True)
    def quote(order: Order, text: "Text") -> Priced | Result[Priced]:
        """给出价格"""
        return Priced(yuan=len(text.text))

    entry = build_manifest_entry(quote)
    assert (quote.input, quote.output) == (Text, Priced)
    assert (entry["name"], entry["description"], entry["risk"], entry["confirm"]) == (
        "quote",
        "给出价格",
        "low",
        "never",
    )
    assert quote(None, Text()) == Priced(yuan=2)
