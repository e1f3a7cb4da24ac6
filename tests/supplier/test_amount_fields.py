"""The input field that an action names as its amount."""

from typing import Annotated

import pytest
from pydantic import (
    AfterValidator,
    Field,
    create_model,
)

from purvey import DefinitionError
from purvey.testing import Market
from tests.sample_supplier import ASYNC, Text, create_empty_supplier


def create_priced_action(price_field):
    model = create_model("Purchase", price=price_field)
    options = {"title": "买", "risk": "high", "input": model, "output": Text, **ASYNC}
    return create_empty_supplier().action(name="buy", amount="cents", **options)(lambda order, input: Text())


def test_an_amount_field_needs_a_check_hook():
    with pytest.raises(DefinitionError, match=r"@buy\.check"):
        Market(create_priced_action((int, Field(alias="cents"))).app)


@pytest.mark.parametrize(
    ("validator", "cents", "is_accepted"),
    [(int, 0, True), (int, -1, False), (abs, -1, False), (lambda cents: cents - 5, 1, False)],
)
def test_a_negative_amount_is_refused_even_if_the_check_hook_passes(validator, cents, is_accepted):
    action = create_priced_action(
        Annotated[int, Field(alias="cents"), AfterValidator(lambda n: validator(n))]
    )
    action.check(lambda order, input: None)
    order = Market(action.app).order("buy", cents=cents)
    assert order.answer["status"] == "accepted" if is_accepted else order.error["code"] == "invalid_input"
