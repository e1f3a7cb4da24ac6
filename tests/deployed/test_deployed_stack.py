"""End-to-end tests of the deployed stack. IAM is enforced, so each test also verifies a function's role."""

import json
import os
import re
import subprocess
import time
from contextlib import contextmanager, suppress
from functools import partial

import httpx
import msgspec
import pytest

from purvey import bootstrap
from purvey.engine import serialization
from purvey.engine.ports import Conflict
from purvey.markets.relay.signature import sign_body
from purvey.orders import limits
from purvey.orders.messages import MessageBody, QueueMessage
from purvey.testing.fake_relay.client import connect_relay
from purvey.testing.fake_slashx import FakeSlashX
from purvey_cli.emulator import isolate_aws_environment
from tests.aws.lambda_fixtures import decode_result_body
from tests.checker.assertions import assert_example_passes_checks
from tests.deployed.deployment import BOT_TOKEN, CMS_KEY, RELAY_SECRETS, STACK
from tests.deployed.tools import ROOT
from tests.dev.fixtures import wait_until
from tests.listing.fixtures import CONTACT, assert_example_is_submitted, run_real_checks, serve_listing_api
from tests.programs import run_command

LARGE = "稿" * 20_000  # too large to be kept in the table


@pytest.fixture
def relay(deployment):
    with connect_relay(
        f"{deployment.url}/relay", *RELAY_SECRETS, listen=("127.0.0.1", deployment.callback_port)
    ) as relay:
        yield relay


@pytest.fixture
def api(deployment):
    headers = {"authorization": f"Bearer {deployment.operator_key}"}
    with httpx.Client(base_url=deployment.url, headers=headers, timeout=60) as client:
        yield client


@pytest.fixture
def ports(deployment):
    """The table, queues and bucket, with the test's unrestricted credentials."""
    return bootstrap.build_services(deployment.stack.variables)


@contextmanager
def connect_slashx(deployment, agent):
    with httpx.Client() as client:
        yield FakeSlashX(client, f"{deployment.url}/slashx/{agent}/json", token=BOT_TOKEN)


def count_order_objects(deployment, order_id):
    bucket = deployment.stack.resources["Bucket"]
    return deployment.get_client("s3").list_objects_v2(Bucket=bucket, Prefix=f"orders/{order_id}/")[
        "KeyCount"
    ]


def wait_for_result(order):
    return wait_until(lambda: order.is_terminal and order.result, timeout_seconds=40)


def read_record(ports, order_id):
    return serialization.decode_body(ports.table.get(serialization.make_order_key(order_id)))


def modify_record(ports, order_id, change):
    """Apply `change` to a stored order, to simulate elapsed time."""
    item = ports.table.get(serialization.make_order_key(order_id))
    record = serialization.decode_body(item)
    change(record)
    ports.table.put(serialization.to_item(record), expected_version=item.version)


@pytest.fixture
def run_purvey(deployment, wheel_installation, tmp_path):
    """Runs the installed command, with the emulator as its AWS."""
    variables = {"AWS_ENDPOINT_URL": deployment.stack.emulator.url}

    def run_installed_command(*arguments, **options):
        options = {"cwd": tmp_path, "variables": variables} | options
        return json.loads(run_command(wheel_installation.scripts / "purvey", *arguments, "--json", **options))

    return run_installed_command


def test_the_commands_reach_the_stack_whose_code_uses_its_own_dependency(
    deployment, run_purvey, relay, ports
):
    """This test is first, because `purvey doctor` would report the dead letters of later tests."""
    target = ("--stack", STACK, "--url", deployment.url)
    assert run_purvey("chat", "version", "你好", *target)["turns"][0]["text"] == "1.2.1"
    findings = run_purvey("doctor", *target, expected_codes=(0, 1))["findings"]
    assert [finding for finding in findings if finding["status"] == "fail"] == []
    assert "quota" in next(finding["detail"] for finding in findings if finding["check"] == "concurrency")
    order = run_purvey("order", "publish_article", "title=你好", "body=正文", "--poll=0.5", *target)
    assert order["status"] == "completed"
    # `relay` takes the callback, whose retries would otherwise reach the receivers of later tests.
    wait_until(lambda: not read_record(ports, order["order_id"]).outbox)


def test_purvey_check_passes(deployment, run_purvey):
    keys = {"RELAY_SECRET": ",".join(RELAY_SECRETS), "PURVEY_OPERATOR_KEY": deployment.operator_key}
    options = f"--url {deployment.url} --callback-port {deployment.callback_port} --poll-interval 0.5"
    assert_example_passes_checks(
        run_purvey("check", "--async-timeout=60", *options.split(), cwd=ROOT, variables=keys)
    )


def test_iam_is_enforced(deployment):
    """SweeperFunction's role cannot read the secret, so the request handler must fail with that role."""
    functions = deployment.get_client("lambda")
    sweeper = deployment.stack.resources["SweeperFunction"]
    ping = json.loads((ROOT / "events/relay-ping.json").read_text())
    ping["headers"]["X-Relay-Signature"] = sign_body(
        RELAY_SECRETS[0], ping["body"].encode(), int(time.time())
    )
    functions.update_function_configuration(FunctionName=sweeper, Handler="functions.intake.handler")
    try:
        rejected = deployment.invoke_function("SweeperFunction", ping)
    finally:
        functions.update_function_configuration(FunctionName=sweeper, Handler="functions.sweeper.handler")
    assert json.loads(decode_result_body(rejected))["error"]["code"] == "temporary"
    assert (
        json.loads(decode_result_body(deployment.invoke_function("IntakeFunction", ping)))["status"] == "ok"
    )


def test_the_largest_chinese_input_and_result_are_not_truncated(relay):
    text = "".join(chr(0x4E00 + index % 20_000) for index in range(87_300))  # 261,900 bytes
    order = relay.create_order("async")
    assert relay.invoke_action(order, "repeat", {"text": text, "times": 4}).status == "accepted"
    result = wait_for_result(order)
    assert result["output"]["data"]["text"] == text * 4
    assert 1024 * 1024 - 1500 < len(msgspec.json.encode(result)) < 1024 * 1024
    assert relay.poll_order(order).body == result


def test_a_signature_covers_bytes_that_are_not_text(deployment):
    body = b'{"type":"ping","challenge":"\xff"}'
    headers = {
        "content-type": "application/json",
        "x-relay-signature": sign_body(RELAY_SECRETS[0], body, int(time.time())),
    }
    reply = httpx.post(f"{deployment.url}/relay", content=body, headers=headers, timeout=60)
    assert (reply.status_code, reply.json()["error"]["code"]) == (200, "invalid_input")


def test_files_from_the_worker_and_from_intake_can_be_downloaded(relay, deployment):
    article = relay.create_order("async")
    relay.invoke_action(article, "publish_article", {"title": "秋季新品", "body": LARGE})
    archived = relay.invoke_action(relay.create_order("sync"), "archive", {"text": LARGE}).body
    for url in (
        wait_for_result(article)["output"]["data"]["article_url"],
        archived["output"]["data"]["text"],
    ):
        assert LARGE in httpx.get(url, follow_redirects=True, timeout=60).text
    assert httpx.get(f"{deployment.url}/files/{'0' * 32}", timeout=60).status_code == 404


def test_a_sync_order_that_raises_retry_leaves_no_item_or_object(relay, deployment, ports):
    order = relay.create_order("sync")
    assert relay.invoke_action(order, "archive", {"text": LARGE, "times": 0}).error_code == "temporary"
    assert (
        ports.table.get(serialization.make_order_key(order.id)),
        count_order_objects(deployment, order.id),
    ) == (None, 0)


def test_a_failed_callback_is_retried_after_its_backoff(relay):
    order = relay.create_order("async")
    relay.receiver.fail_next_callbacks(1)
    relay.invoke_action(order, "repeat", {"text": "再来"})
    wait_for_result(order)  # Times out long before the queue's default visibility timeout of 360 s.
    assert [callback.result.http_status for callback in order.callbacks] == [503, 200]


def test_a_dead_lettered_callback_is_delivered_after_redrive(relay, deployment, ports, api):
    order = relay.create_order("async")
    relay.receiver.fail_next_callbacks(1000)
    relay.invoke_action(order, "repeat", {"text": "死信"})

    def expire_retries(record):
        record.outbox[0].retry_deadline = 0

    def receive_dead_letters():
        with suppress(Conflict, IndexError):
            modify_record(ports, order.id, expire_retries)
        dead = deployment.stack.resources["DeadCallbackQueue"]
        return deployment.get_client("sqs").receive_message(QueueUrl=dead, WaitTimeSeconds=1).get("Messages")

    (dead_letter,) = wait_until(receive_dead_letters)
    relay.receiver.fail_next_callbacks(0)
    ports.queues.send_messages(
        [QueueMessage("callbacks", msgspec.json.decode(dead_letter["Body"], type=MessageBody))]
    )
    assert wait_for_result(order)["status"] == "completed"


def test_an_operator_lists_reads_and_completes_an_order(relay, api):
    order = relay.create_order("async")
    relay.invoke_action(order, "by_hand", {"text": LARGE})
    assert order.id in api.get("/api/orders").text
    assert LARGE in api.get(f"/api/orders/{order.id}").text
    api.post(f"/api/orders/{order.id}/complete", json={"output": {"text": LARGE + "完"}}).raise_for_status()
    assert wait_for_result(order)["output"]["data"]["text"] == LARGE + "完"


def test_an_account_is_bound_and_unbound(relay, api):
    code = api.post("/api/binding-codes", json={"account": "会员一"}).json()["code"]
    assert relay.verify_binding(code).body["supplier_user_ref"] == "会员一"
    assert api.delete("/api/bindings/会员一").status_code == 204


def test_a_long_chat_answer_is_stored_and_replayed(deployment):
    with connect_slashx(deployment, "parrot") as user:
        request = user.build_request(LARGE)
        first, again = user.send_request(request), user.send_request(request)
    assert (first.status, first.text[-20_000:]) == ("success", LARGE)
    assert again.text == first.text


def test_a_sync_action_sold_as_a_chat_can_attach_a_file(deployment):
    with connect_slashx(deployment, "archivist") as user:
        assert f"{deployment.url}/files/" in user.say(LARGE).text


def test_a_chat_orders_and_is_transferred_answered_and_cancelled(deployment, api):
    with connect_slashx(deployment, "front_desk") as user:
        assert user.say(LARGE, wait=False).cancel().status == "cancelled"
        run = user.say("转人工").say("在吗", wait=False)
        assert run.order_id in api.get("/api/conversations").text
        api.post(f"/api/conversations/{run.order_id}/reply", json={"text": "在的"}).raise_for_status()
        assert run.poll().text == "在的"
        assert user.say("还有", wait=False).cancel().status == "cancelled"


def test_long_runs_are_polled_and_cancelled(deployment, api):
    with connect_slashx(deployment, "staff") as user:
        cancelled_run, completed_run = user.say(LARGE, wait=False), user.say("请翻译", wait=False)
        cancelled_run.cancel()
        (waiting,) = re.findall(r"sx_[0-9a-f]{32}", api.get("/api/orders", params={"tray": "waiting"}).text)[
            :1
        ]
        api.post(f"/api/orders/{waiting}/complete", json={"output": {"text": LARGE}}).raise_for_status()
        completed_run.poll()
    assert (cancelled_run.status, completed_run.status) == ("cancelled", "success")
    assert LARGE in completed_run.text


def test_the_reconciler_fails_an_overdue_order_and_later_deletes_it_with_its_objects(
    relay, deployment, ports
):
    order = relay.create_order("async")
    relay.invoke_action(order, "by_hand", {"text": LARGE})
    modify_record(ports, order.id, lambda record: setattr(record, "deadline_at", time.time() - limits.DAY))
    deployment.invoke_function("SweeperFunction", {})
    assert wait_for_result(order)["status"] == "failed"
    wait_until(lambda: not read_record(ports, order.id).outbox)
    assert count_order_objects(deployment, order.id) == 1

    modify_record(
        ports,
        order.id,
        lambda record: setattr(record, "ended_at", time.time() - limits.RETENTION_SECONDS - limits.DAY),
    )
    deployment.invoke_function("SweeperFunction", {})
    assert (
        ports.table.get(serialization.make_order_key(order.id)),
        count_order_objects(deployment, order.id),
    ) == (None, 0)


def test_logs_carry_the_order_id_and_neither_input_nor_secret(relay, deployment):
    order = relay.create_order("async")
    relay.invoke_action(order, "repeat", {"text": "张三13800001234"})
    wait_for_result(order)
    lines = wait_until(
        lambda: [line for line in deployment.read_log_lines() if order.id in line and "开始重复" in line]
    )
    assert json.loads(lines[0])["order_id"] == order.id
    log_text = "\n".join(deployment.read_log_lines())
    for private in ("13800001234", *RELAY_SECRETS, BOT_TOKEN, deployment.operator_key):
        assert private not in log_text


def test_the_suppliers_code_reads_its_own_secret(relay, deployment):
    order = relay.create_order("async")
    relay.invoke_action(order, "unlock", {})
    assert wait_for_result(order)["output"]["data"]["text"] == CMS_KEY[::-1]


def test_four_commands_lead_from_nothing_to_a_submitted_listing(deployment, wheel_installation, tmp_path):
    """They are `purvey new`, the `sam build` and `sam deploy` of the fixtures, and `purvey publish`.

    This test is last, because it replaces the stack's RELAY_SECRET.
    """
    environ = dict(os.environ)
    isolate_aws_environment(environ, deployment.stack.emulator.url)
    run_process = partial(subprocess.run, env=environ, capture_output=True, text=True)
    executable = wheel_installation.scripts / "purvey"
    [wheel] = wheel_installation.directory.glob("*/layers/core/*.whl")  # the fixture deleted the original
    run_process([executable, "new", STACK, "--source", wheel], cwd=tmp_path, check=True)
    deployment.stack.set_secrets({"RELAY_SECRET": ""})
    try:
        with serve_listing_api(partial(run_real_checks, deployment.callback_port)) as relay:
            options = ["--relay-url", relay.url, "--public-url", deployment.url, *CONTACT]
            process = run_process([executable, "publish", *options], cwd=tmp_path / STACK)
        assert process.returncode == 0, process.stderr
        assert_example_is_submitted(relay, process.stdout + process.stderr)
    finally:
        deployment.stack.set_secrets({"RELAY_SECRET": ",".join(RELAY_SECRETS)})
