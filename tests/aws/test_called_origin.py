from datetime import timedelta

import pytest
from pydantic import BaseModel

from purvey import Supplier
from purvey.backends import Desk
from purvey.engine.services import Invocation
from purvey.hosts.aws_lambda.gateway import read_request
from purvey.testing import Market
from purvey.testing.stack import BASE_URL
from tests.aws.lambda_fixtures import CONTEXT

PUBLIC_URL, AWS_HOST = "https://shop.example/ai", "abc.execute-api.ap-east-1.amazonaws.com"


class Empty(BaseModel):
    pass


@pytest.fixture
def market():
    app = Supplier(name="小店", description="测试", categories=["content"])
    options = {"title": "设计", "mode": "async", "risk": "medium", "timeout": timedelta(hours=1)}
    app.add_action("design", **options, input=Empty, output=Empty, by=Desk())
    app.actions["design"].chat(name="seller")(lambda chat: Empty())
    return Market(app)


@pytest.mark.parametrize(
    ("domain", "headers", "expected"),
    [
        (AWS_HOST, {"X-Forwarded-For": "192.0.2.1", "Host": "other.example"}, f"http://{AWS_HOST}/live"),
        (AWS_HOST, {"X-Forwarded-For": "192.0.2.1, 192.0.2.2"}, PUBLIC_URL),
        (AWS_HOST, {"Via": "1.1 cdn", "X-Forwarded-Host": "other.example"}, PUBLIC_URL),
        ("shop.example", {}, PUBLIC_URL),
        (None, {"Host": "other.example"}, PUBLIC_URL),
    ],
)
def test_called_url_is_the_gateway_domain_unless_a_proxy_forwarded(
    market, monkeypatch, domain, headers, expected
):
    monkeypatch.setenv("PURVEY_PUBLIC_URL", PUBLIC_URL)
    request_context = {"domainName": domain, "path": "/live/relay"}
    event = {"resource": "/relay", "path": "/relay", "headers": headers, "requestContext": request_context}
    invocation = read_request(market.services, event, CONTEXT).invocation
    assert (invocation.base_url, invocation.called_url or invocation.base_url) == (PUBLIC_URL, expected)


def test_run_is_polled_and_cancelled_on_the_called_origin(market):
    market.invocation = lambda seconds=29: Invocation(market.now() + seconds, PUBLIC_URL, called_url=BASE_URL)
    run = market.chat("seller", "要", wait=False)
    assert run.poll().poll().status == "running"  # the fake SlashX refuses a URL on another origin
    assert run.cancel().status == "cancelled"
