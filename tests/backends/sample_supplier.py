"""A supplier whose action is a back end."""

from datetime import timedelta

import pytest
from pydantic import BaseModel, Field

from purvey import Supplier
from purvey.testing import Market
from tests.backends.stub_server import (
    BACKENDS,
    KEY,
)

PLAIN = {"title": "报价", "mode": "async", "risk": "medium", "timeout": timedelta(hours=2)}
every_backend = pytest.mark.parametrize("kind", BACKENDS)


class Job(BaseModel):
    topic: str
    words: int = 100


class Quote(BaseModel):
    cents: int = Field(gt=0)
    days: int = 1


class Text(BaseModel):
    text: str


class Notes(BaseModel):
    note: str = ""
    urgent: bool = False


def create_supplier():
    return Supplier(name="青禾内容", description="写作与发布", categories=["content"])


def run_order(backend, output=Quote, test=False, **options):
    app = create_supplier()
    app.add_action("quote", input=Job, output=output, by=backend, **PLAIN | options)
    market = Market(app, secrets={"backend": KEY})
    order = market.order("quote", topic="茶叶", test=test)
    market.run()
    return order


def get_logged_causes(caplog):
    return " ".join(getattr(record, "cause", "") for record in caplog.records)
