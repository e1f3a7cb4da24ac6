"""`purvey secrets` against the emulator."""

import json
import uuid

import pytest

from purvey.admin import operators
from purvey.markets.relay import handler
from purvey.markets.relay.signature import sign_body
from purvey_cli import target
from purvey_cli.commands.secrets import entries as secrets_command
from purvey_cli.secret_store import change_secrets


@pytest.fixture
def stack_reference(emulator):
    return target.Stack(f"secrets-{uuid.uuid4().hex[:8]}", endpoint=emulator.url)


@pytest.fixture
def stack(emulator, stack_reference):
    return emulator.create_stack(stack_reference.name)


@pytest.fixture
def run_secrets_command(stack, stack_reference, purvey, monkeypatch):
    stack_target = target.Target("", {}, stack_reference)
    monkeypatch.setattr(target, "find_target", lambda *options: stack_target)
    return lambda *arguments, **options: purvey("secrets", *arguments, **options)


def test_a_stacks_secrets_need_no_api_address(stack, stack_reference, purvey, monkeypatch):
    monkeypatch.setattr(type(stack_reference), "from_options", lambda *options: stack_reference)
    monkeypatch.setenv("AWS_ENDPOINT_URL", stack_reference.endpoint)
    assert purvey("secrets", "list", "--stack", stack_reference.name, "--json")["operators"] == []


def test_an_operators_key_is_shown_once_and_stored_hashed(stack, run_secrets_command):
    key = run_secrets_command("add-operator", "小王", "--json")["value"]
    name, hashed = operators.build_operator_entry("小王", key)
    assert stack.get_secrets()[name] == hashed and key not in json.dumps(stack.get_secrets())
    assert "already has a key" in run_secrets_command("add-operator", "小王", expected_exit_code=2)
    assert run_secrets_command("list", "--json")["operators"] == ["小王"]
    run_secrets_command("revoke-operator", "小王")
    assert name not in stack.get_secrets() and stack.get_secrets()["SESSION_KEY"]
    run_secrets_command("revoke-operator", "小王", expected_exit_code=2)


def test_no_request_is_rejected_during_a_rotation(market, stack, run_secrets_command, monkeypatch):
    def advance_clock(seconds):
        market.secrets.update(stack.get_secrets())
        market.run(seconds=seconds)

    def is_accepted(token):
        return market.chat("translator", "你好", token=token, wait=False).order_id is not None

    monkeypatch.setattr(secrets_command, "sleep", advance_clock)
    run_secrets_command("set", "SLASHX_BOT_TOKEN", stdin_text="old-token\r\n")
    advance_clock(300)
    assert is_accepted("old-token")
    new = run_secrets_command("rotate", "SLASHX_BOT_TOKEN", "--generate", "--json")["value"]
    assert is_accepted(new) and is_accepted("old-token")
    listed = run_secrets_command("list")
    assert "being rotated" in listed and new not in listed
    run_secrets_command("rotate", "SLASHX_BOT_TOKEN", "--finish")
    advance_clock(300)
    assert is_accepted(new) and not is_accepted("old-token")


def test_request_signed_with_a_pending_secret_gets_a_retryable_error(
    market, stack, run_secrets_command, monkeypatch
):
    def advance_clock(seconds):
        market.services.secrets.get_entries(0)  # the worst case: a fetch just before the change
        market.secrets.update({"RELAY_SECRET_CHANGING_UNTIL": ""} | stack.get_secrets())
        market.run(seconds=seconds)

    def send_ping(secret):
        now = int(market.clock.now())
        body = json.dumps(
            {"type": "ping", "rsp": "1.0", "issued_at": now, "challenge": "0123456789abcdef"}
        ).encode()
        response = handler.handle_request(
            market.services, body, sign_body(secret, body, now), market.invocation()
        )
        response_body = json.loads(response.body)
        return response.status, response_body.get("error", {}).get("code")

    def enter_secret(*arguments, **options):
        assert (send_ping("whsec_old"), send_ping("whsec_new")) == ((200, None), (200, "temporary"))
        return "whsec_new"

    monkeypatch.setattr(secrets_command, "sleep", advance_clock)
    monkeypatch.setattr(secrets_command.typer, "prompt", enter_secret)
    run_secrets_command("set", "RELAY_SECRET", stdin_text="whsec_old")
    run_secrets_command("rotate", "RELAY_SECRET", stdin_text=None)
    assert send_ping("whsec_old") == send_ping("whsec_new") == (200, None)
    advance_clock(10)
    assert send_ping("whsec_other")[0] == 401


def test_concurrent_secret_changes_are_both_persisted(stack, stack_reference, run_secrets_command):
    run_secrets_command("add-operator", "小王")
    concurrent_changes = [lambda: run_secrets_command("revoke-operator", "小王")]

    def slow_change(entries):
        while concurrent_changes:
            concurrent_changes.pop()()
        return entries | {"wecom": "https://bot.test"}

    change_secrets(stack_reference, slow_change)
    assert "wecom" in stack.get_secrets() and "operator:小王" not in stack.get_secrets()


@pytest.mark.parametrize(
    ("arguments", "stdin_text", "cause"),
    [
        (["set", "RELAY_SECRET"], "", "empty"),
        (["set", "RELAY_SECRET"], "RELAY_SECRET=whsec_a", "starts with its name"),
        (["set", "RELAY_SECRET"], '"whsec_a"', "quote"),
        (["set", "RELAY_SECRET"], "whsec_a\nwhsec_b", "line break"),
        (["set", "relay-secret"], "whsec_a", "Write it as RELAY_SECRET"),
        (["set", "RELAY_SECRET", "--generate"], "", "Relay's console"),
        (["set", "operator:小王"], "plain", "add-operator"),
        (["set", "model"], "x" * 70_000, "64 KB"),
        (["set", "model"], "sk-abc\u200b", "invisible"),
        (["rotate", "SESSION_KEY"], "x", "one value at a time"),
    ],
    ids=range(10),
)
def test_invalid_secret_value_changes_nothing(stack, run_secrets_command, arguments, stdin_text, cause):
    before = stack.get_secrets()
    assert cause in run_secrets_command(*arguments, stdin_text=stdin_text, expected_exit_code=2)
    assert stack.get_secrets() == before
