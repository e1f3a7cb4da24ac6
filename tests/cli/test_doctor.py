import json
from datetime import timedelta
from types import SimpleNamespace

import pytest
from pydantic import BaseModel
from starlette.responses import Response

from purvey import Supplier
from purvey.backends import Feishu, OpenAI, Webhook
from purvey.engine.ports import Item, OrderIndexEntry
from purvey.persistence.aws.clients import Clients
from purvey.persistence.aws.dynamodb import DynamoTable
from purvey.testing.fake_relay.receiver import serve_in_thread
from purvey_cli import template
from purvey_cli.doctor import account, code, endpoints
from purvey_cli.doctor.runner import run_check
from purvey_cli.stack import Stack
from purvey_cli.target import Target


class Text(BaseModel):
    text: str


@pytest.fixture
def app():
    bot = Feishu(key="feishu", signing_key="feishu_sign")
    app = Supplier(name="青禾", description="翻译", categories=["content"], notify=[bot])
    options = {"mode": "async", "risk": "medium", "timeout": timedelta(days=1), "input": Text, "output": Text}
    app.add_action("translate", title="人工翻译", by=Webhook("https://shop.invalid/", key="shop"), **options)
    app.add_chat("assistant", by=OpenAI(base_url="https://model.invalid/v1", model="m", key="deepseek"))
    return app


def test_a_healthy_dev_passes_and_no_order_is_placed(purvey_with_dev):
    def list_order_ids():
        orders = purvey_with_dev("orders", "list", "--json").json()["orders"]
        return {order["id"] for order in orders}

    earlier_order_ids = list_order_ids()
    statuses = {
        finding["check"]: finding["status"]
        for finding in purvey_with_dev("doctor", "--json").json()["findings"]
    }
    assert {statuses[name] for name in ("code", "rehearsals", "secrets", "ping", "streaming")} == {"pass"}
    assert statuses["concurrency"] == "skip"
    assert list_order_ids() == earlier_order_ids


def test_failures_set_the_exit_code_and_do_not_stop_other_checks(purvey, dev, monkeypatch, tmp_path):
    monkeypatch.setenv("RELAY_SECRET", "whsec_wrong")
    (tmp_path / "supplier.py").write_text("def f(:")
    result = purvey("doctor", "--url", dev.url, "--app", "supplier.py")
    assert result.code == 1
    assert "fail  code" in result.out
    assert "fail  ping" in result.out
    assert "Check RELAY_SECRET" in result.out
    assert f"SlashX     {dev.url}/slashx/AGENT\n" in result.out


def test_each_unset_secret_comes_with_its_command(app):
    assert [finding.fix for finding in account.check_secrets({"RELAY_SECRET": " , "}, app, " --stack s")] == [
        "purvey secrets set RELAY_SECRET --stack s",
        "purvey secrets set SLASHX_BOT_TOKEN --generate --stack s",
        *(f"purvey secrets set {name} --stack s" for name in ("deepseek", "feishu", "feishu_sign", "shop")),
        "purvey secrets add-operator YOUR-NAME --stack s",
    ]


def test_action_without_dry_run_handler_is_reported(app):
    (finding,) = code.check_dry_run_handlers(app)
    assert (finding.status, "translate" in finding.detail) == ("fail", True)


def test_a_manifest_error_is_named(app):
    assert [finding.status for finding in code.check_manifest(app)] == ["pass"]
    app.manifest_entry["user_binding"] = "token"
    assert [(finding.status, finding.detail[:8]) for finding in code.check_manifest(app)] == [
        ("fail", "M-BIND-1")
    ]


@pytest.mark.parametrize(
    ("quota", "declared", "status"),
    [(10, 10, "warn"), (10, 100, "fail"), (400, 1000, "fail"), (400, 100, "pass"), (1000, 10, "warn")],
)
def test_quota_is_compared_with_account_concurrency(quota, declared, status):
    assert account.evaluate_quota(quota, declared).status == status


def test_dead_letters_and_held_orders_are_counted(emulator):
    emulated_stack = emulator.create_stack("doctor")
    stack = Stack("doctor", endpoint=emulator.url)

    def run_checks():
        return [*account.check_dead_letters(stack, ""), *account.check_held_orders(stack, "")]

    assert [finding.status for finding in run_checks()] == ["pass", "pass"]
    for _ in range(2):
        emulator.get_client("sqs").send_message(
            QueueUrl=emulated_stack.resources["DeadCallbackQueue"], MessageBody="{}"
        )
    table = DynamoTable(Clients(emulator.url), emulated_stack.resources["Table"])
    table.put(
        Item("order", "1", "{}", index_entry=OrderIndexEntry("held", "1", "publish", "working")),
        expected_version=None,
    )
    assert [(finding.status, finding.detail) for finding in run_checks()] == [
        ("fail", "Messages in DeadCallbackQueue: 2."),
        ("fail", "Held orders: 1."),
    ]


def test_unconfirmed_subscription_and_active_alarm_are_reported(emulator, monkeypatch):
    full_template = template.load_template()
    logical_ids = ("AlarmTopic", "AlarmSubscription", "SilentSweeperAlarm", "HeldOrdersAlarm")
    partial_template = template.extract_data_stack(full_template) | {
        "Resources": {name: full_template["Resources"][name] for name in logical_ids}
    }
    cloudformation = emulator.get_client("cloudformation")
    cloudformation.create_stack(StackName="alarms", TemplateBody=json.dumps(partial_template))
    cloudformation.get_waiter("stack_create_complete").wait(StackName="alarms", WaiterConfig={"Delay": 1})
    stack = Stack("alarms", endpoint=emulator.url)

    def get_alarm_details():
        return [finding.detail for finding in account.check_alarms(stack)]

    assert get_alarm_details() == ["No email address gets the alarms."]
    stack.description["Parameters"] = [{"ParameterKey": "AlarmEmail", "ParameterValue": "boss@example.com"}]
    # The emulator confirms an address at once, so this is AWS's response until the link is clicked.
    pending = {"Subscriptions": [{"SubscriptionArn": "PendingConfirmation", "Protocol": "email"}]}
    sns, client = SimpleNamespace(list_subscriptions_by_topic=lambda TopicArn: pending), Stack.create_client
    with monkeypatch.context() as patch:
        patch.setattr(Stack, "create_client", lambda self, name: sns if name == "sns" else client(self, name))
        assert get_alarm_details() == ["boss@example.com is not confirmed, so it gets no alarms."]
    topic = stack.get_physical_id("AlarmTopic")
    emulator.get_client("sns").subscribe(TopicArn=topic, Protocol="email", Endpoint="boss@example.com")
    assert get_alarm_details() == ["No alarm is active, and a subscription is confirmed."]
    emulator.get_client("cloudwatch").set_alarm_state(
        AlarmName=stack.get_physical_id("HeldOrdersAlarm"), StateValue="ALARM", StateReason="test"
    )
    assert get_alarm_details() == [
        "HeldOrdersAlarm is in ALARM. An order is held and needs an operator. Open /desk."
    ]


def test_a_check_that_aws_refuses_fails_with_its_reason(emulator):
    (finding,) = run_check(lambda: account.check_dead_letters(Stack("absent", endpoint=emulator.url), ""))
    assert (finding.status, "could not be checked" in finding.detail) == ("fail", True)


def test_buffered_stream_is_detected():
    delta = 'event: delta\ndata: {"messages":[{"content":{"text":"字"}}]}\n\n'
    with serve_in_thread(
        Response(delta * 3 + "event: done\ndata: {}\n\n", media_type="text/event-stream")
    ) as port:
        (finding,) = endpoints.check_streaming(Target(f"http://127.0.0.1:{port}", {"SLASHX_BOT_TOKEN": "x"}))
    assert (finding.status, finding.detail) == ("fail", "All chunks arrived simultaneously.")
