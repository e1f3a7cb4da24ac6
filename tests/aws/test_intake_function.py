"""The Relay request handler on the AWS ports: its AWS calls, and its behaviour if service.py is broken."""

import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from botocore.client import BaseClient

from functions import intake, worker
from purvey import bootstrap
from purvey.engine.repository import OrderRepository
from purvey.markets.relay.binding import issue_code
from purvey.markets.relay.signature import sign_body
from purvey.testing.fake_relay import envelopes
from purvey_cli.template import get_project_files_directory
from tests.aws.lambda_fixtures import CONTEXT, decode_result_body

SECRET = "whsec_intake"
ARTICLE = {"title": "秋季新品", "body": "正文"}
EVENT = json.loads((get_project_files_directory() / "events/relay-ping.json").read_text())


@pytest.fixture(autouse=True)
def example_service(active_stack, monkeypatch):
    active_stack.set_secrets({"RELAY_SECRET": SECRET})
    monkeypatch.syspath_prepend(get_project_files_directory() / "layers/service")
    monkeypatch.delitem(sys.modules, "service", raising=False)


def send_envelope(envelope):
    body = json.dumps({"rsp": "1.0", "issued_at": int(time.time()), **envelope})
    headers = {"Host": "127.0.0.1", "X-Relay-Signature": sign_body(SECRET, body.encode(), int(time.time()))}
    return json.loads(decode_result_body(intake.handler(EVENT | {"body": body, "headers": headers}, CONTEXT)))


def invoke_action(order_id, action, action_input, account=None):
    return send_envelope(
        envelopes.build_invoke(
            order_id, action, action_input, envelopes.build_user("u_customer1", "小李", account)
        )
    )


@pytest.fixture
def record_calls(monkeypatch):
    operations, original = [], BaseClient._make_api_call

    def record_api_call(client, operation, request):
        operations.append(operation)
        return original(client, operation, request)

    def record_calls(action):
        operations.clear()
        return action(), list(operations)

    monkeypatch.setattr(BaseClient, "_make_api_call", record_api_call)
    return record_calls


def test_once_warm_accepting_takes_two_aws_calls_and_a_repeat_or_poll_one(record_calls):
    invoke_action("ord_WarmingUp01", "publish_article", ARTICLE)
    accepted, calls = record_calls(lambda: invoke_action("ord_Counted0001", "publish_article", ARTICLE))
    assert (accepted["status"], calls) == ("accepted", ["PutItem", "SendMessageBatch"])
    assert record_calls(lambda: invoke_action("ord_Counted0001", "publish_article", ARTICLE)) == (
        accepted,
        ["PutItem"],
    )
    polled, calls = record_calls(
        lambda: send_envelope(envelopes.build_poll("ord_Counted0001", accepted["task_id"]))
    )
    assert (polled["status"], calls) == ("pending", ["GetItem"])
    assert record_calls(lambda: send_envelope(envelopes.build_ping()))[1] == []


def test_32_concurrent_duplicate_invokes_create_one_order_and_one_execution(active_stack):
    bootstrap.get_services().load_app()
    barrier = threading.Barrier(32)

    def run_concurrently(action):
        with ThreadPoolExecutor(32) as pool:
            return list(pool.map(lambda _: (barrier.wait(), action())[1], range(32)))

    responses = run_concurrently(lambda: invoke_action("ord_Copies00001", "publish_article", ARTICLE))
    assert responses == [responses[0]] * 32
    sqs, s3 = active_stack.emulator.get_client("sqs"), active_stack.emulator.get_client("s3")
    (queue_message,) = sqs.receive_message(
        QueueUrl=active_stack.resources["WorkQueue"], MaxNumberOfMessages=10
    )["Messages"]

    run_concurrently(
        lambda: worker.handler({"Records": [{"messageId": "1", "body": queue_message["Body"]}]}, CONTEXT)
    )

    assert (
        send_envelope(envelopes.build_poll("ord_Copies00001", responses[0]["task_id"]))["status"]
        == "completed"
    )
    record = OrderRepository(bootstrap.get_services()).get("ord_Copies00001")
    assert (record.execution_count, [event.kind for event in record.outbox]) == (1, ["completed"])
    assert s3.list_objects_v2(Bucket=active_stack.resources["Bucket"], Prefix="files/")["KeyCount"] == 1


def test_poll_select_and_cancel_work_when_the_service_cannot_be_imported(monkeypatch):
    code = issue_code(bootstrap.get_services(), "会员一")
    send_envelope(envelopes.build_binding_verify("u_customer1", code))
    task_id = invoke_action("ord_Tender00001", "find_vendor", {"service": "翻译"}, "会员一")["task_id"]
    worker.handler({"Records": [{"messageId": "1", "body": '{"order_id":"ord_Tender00001"}'}]}, CONTEXT)

    monkeypatch.setitem(sys.modules, "service", None)  # importing it now raises

    assert invoke_action("ord_Refused0001", "publish_article", ARTICLE)["error"]["code"] == "temporary"
    assert send_envelope(envelopes.build_poll("ord_Tender00001", task_id))["status"] == "proposals"
    assert send_envelope(envelopes.build_select("ord_Tender00001", task_id, "v1"))["status"] == "selected"
    assert (
        send_envelope(envelopes.build_cancel("ord_Tender00001", task_id, "user_cancelled"))["status"]
        == "cancelled"
    )
