"""Every file in events/ on its built function, run as `sam local invoke` runs it inside its container."""

import json
import os
import time
from contextlib import ExitStack

import pytest

from purvey.admin.operators import build_operator_entry, generate_operator_key
from purvey.markets.relay.signature import sign_body
from purvey.testing.fake_relay.receiver import Receiver, serve_in_thread
from tests.aws.lambda_fixtures import decode_result_body
from tests.deployed.build_artifacts import FUNCTIONS
from tests.deployed.tools import ROOT

SAMPLES = {path.stem: path.read_text() for path in (ROOT / "events").glob("*.json") if path.stem != "inputs"}
KEYS = {
    "RELAY_SECRET": "whsec_samples",
    "SLASHX_BOT_TOKEN": "sample-token",
    "PURVEY_OPERATOR_KEY": generate_operator_key(),
}


class SampleRunner:
    def __init__(self, start):
        self.start, self.running, self.sent = start, {}, set()

    def invoke_function(self, function, event):
        if function not in self.running:
            self.running[function] = self.start(function)
        return self.running[function](event).json()

    def send_sample(self, function, name, **placeholders):
        self.sent.add(name)
        text = SAMPLES[name]
        for placeholder, value in (KEYS | placeholders).items():
            text = text.replace(placeholder, value)
        event = json.loads(text)
        if "X-Relay-Signature" in event.get("headers", {}):
            signature = sign_body(KEYS["RELAY_SECRET"], event["body"].encode(), int(time.time()))
            event["headers"]["X-Relay-Signature"] = signature
        return self.invoke_function(function, event)

    def request_json(self, function, name, **placeholders):
        result = self.send_sample(function, name, **placeholders)
        assert 200 <= result.get("statusCode", 0) < 300, result
        return json.loads(decode_result_body(result))


@pytest.fixture
def relay():
    receiver = Receiver([KEYS["RELAY_SECRET"]], accept_unknown_orders=True)
    with serve_in_thread(receiver, "127.0.0.1", 0) as port:
        yield receiver, f"http://127.0.0.1:{port}"


@pytest.fixture
def samples(artifacts, stack, relay, tmp_path):
    stack.set_secrets(dict([build_operator_entry("小王", KEYS["PURVEY_OPERATOR_KEY"])], **KEYS))
    stack.write_sam_env(tmp_path / "env.json", {"RELAY_CALLBACK_BASE": relay[1]})
    environ = {
        **os.environ,
        "AWS_SAM_LOCAL": "true",
        **json.loads((tmp_path / "env.json").read_text())["Parameters"],
    }
    with ExitStack() as running:
        yield SampleRunner(
            lambda function: running.enter_context(artifacts.run_in_emulator(function, environ))
        )


def test_every_sample_event_runs_on_its_built_function(samples, relay):
    request_json, send = samples.request_json, samples.send_sample
    assert (
        samples.invoke_function("intake", json.loads(SAMPLES["relay-ping"]))["statusCode"] == 401
    )  # until re-signed
    assert request_json("intake", "relay-ping")["challenge"] == "sample-challenge-0001"
    assert request_json("intake", "relay-invoke-sync")["output"]["data"] == {"cents": 29900}

    article = request_json("intake", "relay-invoke-async")["task_id"]
    assert request_json("intake", "relay-poll", TASK_ID=article)["status"] == "pending"
    assert send("worker", "worker") == send("courier", "courier") == {"batchItemFailures": []}
    assert [callback.event["type"] for order in relay[0].orders.values() for callback in order.callbacks] == [
        "completed"
    ]
    assert request_json("intake", "relay-cancel", TASK_ID=article)["status"] == "cancel_failed"
    assert request_json("desk", "desk-order")["state"] == "completed"

    proposal_task_id = request_json("intake", "relay-invoke-multi")["task_id"]
    gather = json.loads(SAMPLES["worker"].replace("ord_SampleArticle01", "ord_cfSampleVendor1"))
    for _ in range(100):  # a test order starts after two seconds
        samples.invoke_function("worker", gather)
        if (selected := request_json("intake", "relay-select", TASK_ID=proposal_task_id))[
            "status"
        ] != "failed":
            break
        time.sleep(0.2)
    assert selected["status"] in ("selected", "completed")

    code = request_json("desk", "desk-binding-code")["code"]
    assert request_json("intake", "relay-binding", BINDING_CODE=code)["supplier_user_ref"] == "青禾会员-1001"

    assert "你说的是：你好" in json.dumps(request_json("chat", "slashx-chat"), ensure_ascii=False)
    assert b"event: done" in decode_result_body(send("stream", "slashx-stream"))
    run = request_json("chat", "slashx-long-run")["nextPoll"]["url"].rpartition("/")[2]
    assert request_json("poll", "slashx-poll", RUN_ID=run)["runStatus"] == "running"
    assert request_json("cancel", "slashx-cancel", RUN_ID=run)["runStatus"] == "cancelled"

    assert send("sweeper", "sweeper") is None
    assert (samples.sent, samples.running.keys()) == (SAMPLES.keys(), FUNCTIONS.keys())
