import itertools
import signal
import ssl
import threading
import time
from functools import cache, partial
from pathlib import Path
from unittest import mock

import pytest
from starlette.responses import JSONResponse, Response

from purvey.testing.fake_relay import listing
from purvey_cli import template
from purvey_cli.errors import UnreachableError
from purvey_cli.listing import api, authorization, conformance, deployment, state
from purvey_cli.storage import StorageLocation
from tests.listing.fixtures import CONTACT, serve_listing_api
from tests.server.fixtures import create_server_starter

SECRET = "whsec_from_relay"  # constant, so that no test waits for the server's cache of secrets to expire
SERVICE = """
from pydantic import BaseModel
from purvey import Supplier

app = Supplier(name="Print Shop", description="印刷", categories=["content"])

class Text(BaseModel):
    text: str

@app.action(title="报价", readonly=True)
def get_price(order, request: Text) -> Text:
    return request
"""
PASSED = [{"id": "ping", "status": "pass"}, {"id": "invoke.get_price", "status": "pass"}]
load_cached_template = cache(template.load_template)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("listed")
    (directory / "service.py").write_text(SERVICE, encoding="utf-8")
    with create_server_starter(directory) as start:
        running = start(env={})
        running.storage = StorageLocation(directory / "purvey-data")
        yield running


@pytest.fixture(scope="module")
def listing_server():
    with serve_listing_api(None) as running:
        yield running


def reset_listing(relay, server):
    relay.__init__(lambda *_: PASSED)
    server.storage.change_secret_entries(lambda entries: {"SESSION_KEY": entries["SESSION_KEY"]})
    for path in server.storage.data_directory.glob("relay-listing-*"):
        path.unlink()


@pytest.fixture
def relay(listing_server, server, monkeypatch):
    reset_listing(listing_server, server)
    monkeypatch.setattr(listing, "ListedSupplier", partial(listing.ListedSupplier, secret=SECRET))
    return listing_server


@pytest.fixture
def delays(monkeypatch):
    recorded = []
    for module in (api, authorization, conformance, deployment):
        monkeypatch.setattr(module, "sleep", lambda seconds: (recorded.append(seconds), time.sleep(0.005)))
    return recorded


@pytest.fixture
def run_command(purvey, server, relay, delays, monkeypatch):
    # These two take most of a run's time.
    monkeypatch.setattr(template, "load_template", load_cached_template)
    monkeypatch.setattr(ssl, "create_default_context", cache(ssl.create_default_context))
    Path("service.py").write_text(SERVICE, encoding="utf-8")
    Path("events").mkdir()
    Path("events/inputs.json").write_text('{"get_price": {"text": "a"}}')

    def run_with_data_directory(*arguments, **options):
        result = purvey(
            *arguments, "--app", "service.py", "--data-directory", server.storage.data_directory, **options
        )
        result.text = result.out + result.err
        assert not any(value in result.text for value in (SECRET, *relay.tokens, *relay.devices))
        return result

    return run_with_data_directory


@pytest.fixture
def publish(run_command, relay):
    return partial(run_command, "publish", "--relay-url", relay.url, *CONTACT)


@pytest.fixture
def get_listing_findings(run_command):
    def get_findings():
        findings = run_command("doctor", "--json").json()["findings"]
        return [(item["status"], item["detail"]) for item in findings if item["check"] == "listing"]

    return get_findings


def edit_service(old, new):
    Path("service.py").write_text(SERVICE.replace(old, new), encoding="utf-8")


def assert_submitted_once(relay, server):
    entries = server.storage.read_secret_entries()
    assert (entries["RELAY_SECRET"], entries["RELAY_SUPPLIER_ID"]) == (SECRET, relay.only_supplier.id)
    assert [version.status for version in relay.only_supplier.versions] == ["pending_review"]
    assert relay.run_count == 1


def test_a_listing_is_submitted_rejected_resubmitted_and_approved(
    publish, relay, server, get_listing_findings
):
    assert get_listing_findings()[0][0] == "skip"
    result = publish()
    assert result.code == 0, result.text
    assert f"{relay.url}/device?code=" in result.err and "█" in result.err
    assert "wait  人工审核" in result.out
    assert relay.only_supplier.profile["endpoint_url"] == f"{server.url}/relay"
    [state_path] = server.storage.data_directory.glob("relay-listing-*.json")
    assert state_path.stat().st_mode & 0o777 == 0o600 and SECRET not in state_path.read_text()
    assert publish("--json").json()["status"] == "pending_review"
    assert_submitted_once(relay, server)

    versions = relay.only_supplier.versions
    versions[0].status, versions[0].review_note = "rejected", "描述太短"
    assert ("fail", "Version 1 was rejected: 描述太短") in get_listing_findings()
    result = publish()
    assert (result.code, "描述太短" in result.err, len(versions)) == (1, True, 1)
    assert [publish("--resubmit").code, publish("--resubmit").code, len(versions)] == [0, 0, 2]

    edit_service("报价", "询价")
    assert "another is under review" in publish().err
    versions[1].status = "active"
    assert publish().code == 0
    versions[2].status = "active"
    assert "Customers can find you" in publish().out
    assert get_listing_findings() == [("pass", "It is live.")]
    assert len(relay.devices) == 1


@pytest.mark.parametrize("is_killed", [False, True], ids=["Ctrl-C", "SIGKILL"])
def test_a_run_that_is_interrupted_at_any_point_is_continued(publish, relay, server, is_killed):
    """The points follow each request and each write. An exception raised there has the effect of SIGKILL."""
    unrecoverable_count = 0
    for point in itertools.count():
        reset_listing(relay, server)
        counter = itertools.count()

        def patch_with_interrupt(owner, name, point=point, counter=counter):
            original = getattr(owner, name)

            def call_and_interrupt(*arguments):
                result = original(*arguments)
                if next(counter) == point:
                    if is_killed:
                        raise KeyboardInterrupt
                    signal.raise_signal(signal.SIGINT)
                return result

            return mock.patch.object(owner, name, call_and_interrupt)

        with (
            patch_with_interrupt(api.ListingClient, "_send_request"),
            patch_with_interrupt(state.StateFile, "write_state"),
            patch_with_interrupt(StorageLocation, "change_secret_entries"),
        ):
            if (code := publish().code) == 0:
                break
        assert code == 130
        if "returns a secret only once" in (result := publish()).err:
            unrecoverable_count += 1
            assert relay.only_supplier.versions == []
            continue
        assert result.code == 0, result.text
        assert_submitted_once(relay, server)
        assert is_killed or len(relay.tokens) == 1
    assert point >= 16
    assert unrecoverable_count == is_killed  # between Relay's response and the first write after it


def test_a_secret_that_cannot_be_stored_is_kept_for_the_next_run(
    publish, relay, server, get_listing_findings
):
    with mock.patch.object(StorageLocation, "change_secret_entries", side_effect=UnreachableError("Down.")):
        assert "The new secret is kept in" in publish().err
    assert get_listing_findings()[0][0] == "fail"
    assert "is unfinished" in publish("--relay-url", server.url).err
    assert publish().code == 0
    assert_submitted_once(relay, server)


def test_another_suppliers_secret_is_never_replaced(publish, relay, server):
    server.storage.change_secret_entries(lambda entries: entries | {"RELAY_SECRET": "whsec_other"})
    result = publish()
    assert (result.code, relay.suppliers, "purvey secrets remove RELAY_SECRET" in result.err) == (1, {}, True)
    assert server.storage.read_secret_entries()["RELAY_SECRET"] == "whsec_other"

    reset_listing(relay, server)
    assert publish().code == 0
    edit_service("Print Shop", "Other Shop")
    assert f"--supplier-id {relay.only_supplier.id}" in publish().err
    assert_submitted_once(relay, server)
    relay.only_supplier.versions[0].status = "active"
    assert publish("--supplier-id", relay.only_supplier.id).code == 0


def test_a_secret_that_is_set_during_the_registration_is_not_replaced(publish, relay, server):
    def register_supplier(body, original=relay._register_supplier):
        server.storage.change_secret_entries(lambda entries: entries | {"RELAY_SECRET": "whsec_other"})
        return original(body)

    with mock.patch.object(relay, "_register_supplier", register_supplier):
        assert "was not replaced" in publish().err
    assert server.storage.read_secret_entries()["RELAY_SECRET"] == "whsec_other"


def test_a_supplier_from_the_console_is_used_once_its_secret_is_set(publish, purvey, relay, server):
    profile = {"name": " print shop ", "endpoint_url": f"{server.url}/relay"}
    relay.suppliers = {"closed": listing.ListedSupplier("closed", profile, status="closed")}
    relay.suppliers["sup_1"] = listing.ListedSupplier("sup_1", profile)
    assert "purvey secrets set RELAY_SECRET --data-directory" in publish().err
    purvey(
        "secrets",
        "set",
        "RELAY_SECRET",
        "--data-directory",
        server.storage.data_directory,
        input=SECRET.encode(),
    )
    assert publish("--json").json()["supplier_id"] == "sup_1"


def test_nothing_is_uploaded_until_the_secret_is_in_use(publish, relay, monkeypatch):
    monkeypatch.setattr(listing, "ListedSupplier", partial(listing.ListedSupplier, secret="whsec_unread"))
    monkeypatch.setattr(deployment, "SECRET_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(deployment.Deployment, "require_reachable", lambda _: None)
    with serve_listing_api(None) as other_service:
        assert "does not accept the stored RELAY_SECRET" in publish("--public-url", other_service.url).err
    assert relay.only_supplier.versions == []


def test_each_blocking_check_says_what_to_fix(publish, relay, monkeypatch):
    statuses = {
        "async.get_price": "fail",
        "invoke.get_price": "skip",
        "cancel.get_price": "skip",
        "future": "fail",
    }
    finished = threading.Event()
    checks = [{"id": id, "status": status, "detail": "原因"} for id, status in statuses.items()]
    relay.run_checks = lambda *_: finished.wait(30) and checks
    monkeypatch.setattr(conformance, "_PROGRESS_SECONDS", 0)
    monkeypatch.setattr(conformance, "sleep", lambda _: finished.set())
    result = publish()
    assert result.code == 1 and "Still checking" in result.err
    assert "fail  async.get_price: 原因\n      A test order of get_price must end within 90 s" in result.err
    assert "skip  invoke.get_price: 原因\n      Check the sample of get_price" in result.err
    assert "skip  cancel.get_price: 原因\nfail  future: 原因\n      Run `purvey check`" in result.err
    assert ("POST", "submit") not in relay.requests
    relay.run_checks = mock.Mock(side_effect=TimeoutError)
    assert "did not finish its online check: TimeoutError" in publish().err


def test_rate_limits_outages_and_a_revoked_token_are_survived(publish, relay, server, delays):
    relay.queued_responses = {
        "token": [JSONResponse({"error": "slow_down", "interval": 7}, 400)],
        "manifest": [Response(status_code=429, headers={"retry-after": "11"})],
        "conformance": [Response("<html>", 502)],
        "submit": [listing.build_error(401, "unauthorized")],
    }
    assert publish().code == 0
    assert {7, 11} <= set(delays) and len(relay.tokens) == 2
    assert_submitted_once(relay, server)


@pytest.mark.parametrize(
    ("name", "response", "expected"),
    [
        ("token", JSONResponse({"error": "access_denied"}, 400), "was denied"),
        ("token", JSONResponse({"error": "expired_token"}, 400), "has expired"),
        ("device", Response("<html>"), "Check --relay-url"),
        ("manifest", Response(status_code=429, headers={"retry-after": "3000"}), "Wait 3000 s"),
        ("submit", listing.build_error(409, "endpoint_mismatch"), "Change it in Relay's console"),
    ],
)
def test_a_refusal_names_the_next_step_and_the_next_run_succeeds(
    publish, relay, server, name, response, expected
):
    relay.queued_responses = {name: [response]}
    result = publish()
    assert (result.code, expected in result.err) == (1, True), result.text
    assert publish().code == 0
    assert_submitted_once(relay, server)


def test_rejected_inputs_and_policy_errors_are_listed(publish, relay):
    Path("events/inputs.json").write_text('{"get_price": {}}')
    assert "/get_price/text: is required" in publish().err
    Path("events/inputs.json").write_text('{"get_price": {"text": "a"}}')
    relay.policy_errors = [{"path": "/actions/0", "message": "费用过低"}]
    assert "/actions/0: 费用过低" in publish().err
    assert relay.run_count == 0


@pytest.mark.parametrize(("answer", "expected_kind"), [("y", "business"), ("n", "individual")])
def test_a_terminal_is_asked_whether_the_supplier_is_a_company(run_command, relay, answer, expected_kind):
    answers = f"王芳\nwang@example.com\n{answer}\n".encode()
    result = run_command("publish", "--relay-url", relay.url, input=answers, is_terminal=True)
    assert result.code == 0, result.text
    assert relay.only_supplier.profile["kind"] == expected_kind


def test_local_errors_are_found_before_any_request(publish, run_command, relay, server):
    assert "Add --contact-name" in run_command("publish", "--relay-url", relay.url).err
    assert "input method" in publish("--contact-email", "wang＠example.com").err
    with state.StateFile(Path(), server.storage).hold_lock():
        assert "Another `purvey publish` is running" in publish().err
    with serve_listing_api(None) as other_service:
        assert "unlike a healthy Purvey" in publish("--public-url", other_service.url).err
    Path("events/inputs.json").write_text("{}")
    assert "purvey order get_price" in publish().err
    assert relay.requests == []


def test_a_token_is_sent_only_to_the_relay_that_issued_it(publish, relay):
    assert publish().code == 0
    with serve_listing_api(None) as other_relay:
        assert publish("--relay-url", other_relay.url).code == 1
    assert other_relay.requests[0] == ("POST", "device") and other_relay.suppliers == {}
