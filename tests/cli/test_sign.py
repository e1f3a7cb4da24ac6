import json

import pytest

from purvey_cli.template import get_project_files_directory

EVENTS = get_project_files_directory() / "events"


def send_event(dev, event):
    return dev.http.request(
        event["httpMethod"], event["path"], headers=event["headers"], content=event["body"]
    )


@pytest.mark.parametrize("name", ["relay-invoke-sync", "slashx-chat", "desk-binding-code"])
def test_sample_event_is_rejected_until_signed(purvey_with_dev, dev, name):
    path = EVENTS / f"{name}.json"
    assert send_event(dev, json.loads(path.read_bytes())).status_code == 401
    result = purvey_with_dev("sign", path)
    assert result.out.isascii()
    assert send_event(dev, result.json()).is_success


def test_placeholders_are_filled_before_signing(purvey_with_dev, dev):
    event = purvey_with_dev("sign", EVENTS / "relay-poll.json", "TASK_ID=task_1").json()
    assert json.loads(event["body"])["task_id"] == "task_1"
    assert send_event(dev, event).status_code == 200
    assert purvey_with_dev("sign", EVENTS / "relay-ping.json", "TASK_ID=task_1").code == 2


def test_directory_is_signed_into_private_copies(purvey_with_dev, dev):
    before = (EVENTS / "slashx-chat.json").read_bytes()
    assert ".purvey/events/worker.json" in purvey_with_dev("sign", EVENTS, "--json").json()["events"]
    copy = dev.directory / ".purvey/events/slashx-chat.json"
    assert (b"bot-token" in copy.read_bytes(), copy.stat().st_mode & 0o777) == (True, 0o600)
    assert (EVENTS / "slashx-chat.json").read_bytes() == before


def test_with_no_dev_the_secret_comes_from_the_environment(purvey, dev, monkeypatch):
    assert purvey("sign", EVENTS / "relay-ping.json").code == 3
    monkeypatch.setenv("RELAY_SECRET", "whsec_new")
    assert send_event(dev, purvey("sign", EVENTS / "relay-ping.json").json()).json()["status"] == "ok"
    assert "not a Lambda event" in purvey("sign", EVENTS / "inputs.json").err
