"""Every loss of money that Purvey can know of is prevented, or reaches an operator with its evidence."""

from datetime import timedelta

import msgspec
import pytest

from purvey import Fail, Retry
from purvey.admin import views
from purvey.backends import Desk, WeCom
from purvey.engine import serialization
from purvey.engine.ports import HttpReply, Unavailable
from purvey.engine.repository import OrderRepository
from purvey.markets.slashx.response_writer import ClientDisconnectedError
from purvey.orders import commands, limits
from purvey.testing.chat import Conversation, RecordingResponseWriter
from purvey.testing.stack import Crash
from tests.admin.html_form import get_hidden_fields
from tests.admin.sample_supplier import KEYS, create_client, create_gateway_app, create_market
from tests.sample_supplier import (
    ASYNC,
    MULTI,
    STEPS,
    Text,
    build_rejection_reply,
    create_empty_supplier,
    create_job_market,
    propose_two_quotes,
)


def get_view(market, order_id=None):
    repository = OrderRepository(market.services)
    if order_id is None:
        (key,) = (key for key in market.table.items if key.startswith(serialization.KEY_PREFIX))
        order_id = key.removeprefix(serialization.KEY_PREFIX)
    return views.build_order_view(repository, repository.get(order_id))


def list_open_incidents(market):
    """Also checks that the status group and the alarm agree with the incidents."""
    view = get_view(market)
    kinds = [incident["kind"] for incident in view["incidents"] if not incident["resolved"]]
    assert (view["tray"] == "undelivered") == bool(kinds)
    assert not kinds or market.metrics.values["UndeliveredOrders"][-1]
    return kinds


def print_poster(order, input):
    order.once("print", lambda: "job-1")
    order.sleep("dry", timedelta(minutes=6))
    return input


def create_chat_market(function=print_poster, **options):
    market, action = create_job_market(function, **options)
    action.chat(name="seller")(lambda chat: Text())
    return market, action


def test_an_accepted_callback_confirms_the_result():
    market, _ = create_job_market(print_poster, **STEPS)
    order = market.order("job")
    market.run(hours=1)
    assert (order.record.result_status, list_open_incidents(market)) == ("acknowledged", [])


def test_a_409_for_a_result_that_no_poll_returned_is_a_write_off_until_dismissed():
    market, _ = create_job_market(print_poster, **STEPS, amount=10_000)
    market.relay_replies.append(build_rejection_reply(409, "terminal"))
    order = market.order("job")
    market.run(days=400)
    assert list_open_incidents(market) == ["written_off"]
    assert get_view(market)["incidents"][0]["steps"] == {"print": "job-1"}
    order.staff.dismiss()
    assert (order.record.is_confirmed, order.record.fee_cents, list_open_incidents(market)) == (False, 0, [])


def test_a_409_after_a_poll_returned_the_result_is_no_incident():
    market, _ = create_job_market(**ASYNC)
    market.relay_replies += [HttpReply(503, b""), build_rejection_reply(409, "terminal")]
    order = market.order("job")
    market.advance(0)
    assert order.poll()["status"] == "completed"
    market.run(hours=1)
    assert (order.record.is_confirmed, list_open_incidents(market)) == (True, [])


def test_dismissing_a_dead_lettered_result_raises_no_second_alarm():
    market, _ = create_job_market(**ASYNC)
    market.relay_replies.append(HttpReply(401, b""))
    order = market.order("job")
    market.run()
    order.staff.dismiss()
    market.run(hours=1)
    assert (order.record.is_confirmed, list_open_incidents(market)) == (False, [])


@pytest.mark.parametrize("options", [{"readonly": True, "risk": "low"}, {"rehearsal": "same"}])
def test_a_result_without_side_effects_is_no_incident(options):
    market, _ = create_job_market(**ASYNC, **options)
    market.relay_replies.append(build_rejection_reply(409, "terminal"))
    order = market.order("job", test="rehearsal" in options)
    market.run(hours=1)
    assert (order.record.is_confirmed, list_open_incidents(market)) == (False, [])


@pytest.mark.parametrize("seconds, expected", [(5, []), (61, ["written_off"])])
def test_a_sync_result_is_written_off_if_relay_has_stopped_waiting(seconds, expected):
    def job(order, input):
        market.clock.time += seconds
        return input

    market, _ = create_job_market(job)
    order = market.order("job")
    market.run(hours=1)
    assert (order.record.state, list_open_incidents(market)) == ("completed", expected)


def test_a_sync_order_completed_by_hand_is_written_off_until_relay_repeats_it():
    def job(order, input):
        raise OSError

    market, _ = create_job_market(job)
    order = market.order("job")
    order.staff.complete(Text())
    market.run(hours=1)
    assert list_open_incidents(market) == ["written_off"]
    assert order.repeat()["status"] == "completed"
    assert (order.record.is_confirmed, list_open_incidents(market)) == (True, [])


def test_work_that_outlasts_a_chat_request_is_written_off():
    market, _ = create_chat_market(**STEPS)
    run = market.chat("seller", "海报", long_runs=False)
    market.run(hours=1)
    assert (run.error_code, list_open_incidents(market)) == ("UNFINISHED", ["written_off"])


@pytest.mark.parametrize("long_runs", [False, True])
@pytest.mark.parametrize("options", [{}, ASYNC], ids=["sync", "async"])
def test_a_result_that_a_chat_received_is_confirmed(options, long_runs):
    market, _ = create_chat_market(None, **options)
    assert market.chat("seller", "海报", long_runs=long_runs).charged
    market.run(hours=1)
    assert (get_view(market)["is_confirmed"], list_open_incidents(market)) == (True, [])


@pytest.mark.parametrize("options", [{}, ASYNC], ids=["sync", "async"])
def test_a_result_that_was_written_to_a_closed_connection_is_written_off(options, monkeypatch):
    def raise_disconnect(self, data):
        raise ClientDisconnectedError

    monkeypatch.setattr(RecordingResponseWriter, "write", raise_disconnect)
    market, _ = create_chat_market(None, **options)
    conversation = Conversation(market, "seller", long_runs=False)
    conversation.send_request(conversation.build_request("海报"))
    market.run(hours=1)
    assert list_open_incidents(market) == ["written_off"]


def test_a_long_run_that_slashx_stopped_polling_is_written_off():
    market, _ = create_chat_market(**STEPS)
    conversation = Conversation(market, "seller", wait=False)
    conversation.send_request(conversation.build_request("海报"))
    market.http.receivers = {"https://slashx.test": lambda *_: HttpReply(409, b"")}
    market.run(hours=1)
    assert list_open_incidents(market) == ["written_off"]


@pytest.mark.parametrize("interruption", [Crash, Unavailable], ids=["killed", "reply_lost"])
def test_a_refusal_after_an_interrupted_callback_is_not_reported_as_a_loss(interruption):
    def send_poster(order, input):
        order.sleep("dry", timedelta(minutes=6))
        return Text(text=order.attach("poster.txt", b"poster").url)

    def accept_once(*_):
        callbacks.append(1)
        if len(callbacks) == 1:
            raise interruption
        return HttpReply(401, b"")

    market, callbacks = create_chat_market(send_poster, **STEPS)[0], []
    conversation = Conversation(market, "seller", wait=False)
    conversation.send_request(conversation.build_request("海报"))
    market.http.receivers = {"https://slashx.test": accept_once}
    market.run(hours=1)
    assert list_open_incidents(market) == ["delivery_unknown"]
    view = get_view(market)
    assert "earlier attempt" in view["incidents"][0]["detail"]

    OrderRepository(market.services).apply_command(view["id"], commands.Dismiss())
    market.run(days=400)
    assert any(key.startswith("files/") for key in market.bucket.objects)  # the customer may have its URL


@pytest.mark.parametrize(
    "eta_seconds, long_runs, is_refused", [(1800, False, True), (1800, True, False), (20, False, False)]
)
def test_a_chat_order_starts_only_if_its_eta_fits_the_request(eta_seconds, long_runs, is_refused):
    calls = []
    market, _ = create_chat_market(
        lambda order, input: calls.append(1) or input, **ASYNC, eta=timedelta(seconds=eta_seconds)
    )
    run = market.chat("seller", "海报", long_runs=long_runs)
    market.run()
    expected = ("LONG_RUN_REQUIRED", False, []) if is_refused else (None, True, [1])
    assert (run.error_code, run.charged, calls) == expected


def raise_fail(*_):
    raise Fail("满房")


def select_first_quote(on_select, app=None):
    market, action = create_job_market(propose_two_quotes, app, **MULTI, steps=True)
    action.on_select(on_select)
    market.secrets["bot"] = "https://bot.test/send"
    order = market.order("job")
    market.run()
    order.select("a")
    return market, order


def pay_deposit_and_decline(order, input, proposal):
    order.step("contract", lambda: "长" * 200_000)
    order.once("deposit", lambda: f"payment-{proposal.id}")
    raise_fail()


def test_each_withdrawn_selection_keeps_the_results_of_its_steps():
    market, order = select_first_quote(pay_deposit_and_decline)
    market.run()
    order.select("b")
    market.run()
    order.cancel()
    market.run(days=400)
    assert list_open_incidents(market) == ["selection_withdrawn"] * 2
    assert [
        (item["proposal_id"], item["steps"], item["omitted_steps"]) for item in get_view(market)["incidents"]
    ] == [
        ("a", {"deposit": "payment-a"}, ["contract"]),
        ("b", {"deposit": "payment-b"}, ["contract"]),
    ]


def test_an_operator_who_withdraws_after_a_once_is_shown_its_result():
    market, order = select_first_quote(lambda order, input, proposal: print_poster(order, input))
    market.run(seconds=10)
    order.staff.withdraw("a")
    assert list_open_incidents(market) == ["selection_withdrawn"]
    assert get_view(market)["incidents"][0]["steps"] == {"print": "job-1"}


def test_a_once_that_declines_is_no_incident():
    market, order = select_first_quote(
        lambda order, *_: order.step("look", list) or order.once("pay", raise_fail)
    )
    market.run()
    assert (order.record.state, list_open_incidents(market)) == ("proposing", [])


def test_on_cancel_sees_the_steps_from_before_the_selection():
    def job(order, input):
        order.once("reserve", lambda: "reservation-1")
        propose_two_quotes(order, input)

    def wait_for_vendor(order, input, proposal):
        order.step("ask", lambda: "ticket-1")
        order.sleep("reply", timedelta(hours=1))

    seen_results = []
    market, action = create_job_market(job, **MULTI, steps=True)
    action.on_select(wait_for_vendor)
    action.on_cancel(lambda order, input: seen_results.append(order.results))
    order = market.order("job")
    market.run()
    order.select("a")
    market.run(seconds=10)
    order.cancel()
    market.run()
    assert seen_results == [{"reserve": "reservation-1", "ask": "ticket-1"}]


def test_an_incident_notifies_the_group_bots():
    market, order = select_first_quote(
        pay_deposit_and_decline, create_empty_supplier(notify=[WeCom(key="bot")])
    )
    texts = []
    market.http.receivers["https://bot.test"] = lambda url, body, headers: (
        texts.append(body.decode()) or HttpReply(200, b'{"errcode":0}')
    )
    market.run(hours=1)
    assert [order.id in text and "payment-a" not in text for text in texts if "可能有损失" in text] == [True]


def test_an_exhausted_on_cancel_is_an_incident_and_resume_runs_it_again():
    is_down, released = [True], []

    def release_stock(order, input):
        if is_down:
            raise ConnectionError
        released.append(order.results["reserve"])

    def job(order, input):
        order.step("reserve", lambda: "reservation-1")
        order.sleep("pickup", timedelta(hours=1))

    market, action = create_job_market(job, **STEPS)
    action.on_cancel(release_stock)
    order = market.order("job")
    market.run(seconds=5)
    order.cancel()
    market.run(days=3)
    assert list_open_incidents(market) == ["cleanup_failed"]
    is_down.clear()
    order.staff.resume()
    order.staff.resume()
    market.run()
    assert (released, list_open_incidents(market)) == (["reservation-1"], [])


def test_only_the_deadline_limits_the_executions_of_an_order():
    is_paid = []
    market, _ = create_job_market(
        lambda order, input: order.wait("paid", lambda: is_paid or None) and input, **STEPS
    )
    order = market.order("job")
    market.run(seconds=5)
    item = market.table.items[serialization.make_order_key(order.id)]
    record = msgspec.structs.replace(order.record, execution_count=1_000_000)
    market.table.put(serialization.to_item(record), expected_version=item.version)
    is_paid.append(True)
    market.run()
    assert order.state == "completed"


def test_a_retry_loop_without_a_delay_runs_once_a_second():
    def job(order, input):
        raise Retry(after=timedelta(0))

    market, _ = create_job_market(job, **ASYNC)
    order = market.order("job")
    market.run(seconds=20)
    assert order.record.execution_count == limits.MAX_IMMEDIATE_RETRIES + 21


def test_an_operator_sees_and_settles_an_incident_on_the_desk():
    market = create_market()
    market.app.add_action("poster", title="海报", risk="medium", input=Text, output=Text, by=Desk(), **ASYNC)
    market.relay_replies.append(build_rejection_reply(409, "terminal"))
    order = market.order("poster")
    order.staff.complete(Text())
    market.run(hours=1)
    app, url = create_gateway_app(market.services), f"/desk/orders/{order.id}"
    api, browser = create_client(app, {"authorization": f"Bearer {KEYS['小王']}"}), create_client(app, {})
    browser.post("/desk/sign-in", data=get_hidden_fields(browser.get("/desk")) | {"key": KEYS["小王"]})

    assert order.id in browser.get("/desk?tray=undelivered").text
    assert api.get(f"/api/orders/{order.id}").json()["incidents"][0]["kind"] == "written_off"
    assert "客户可能没有付款" in browser.get(url).text
    form = browser.get(f"{url}/dismiss")
    assert "标记为已处理" in form.text
    page = browser.post(f"{url}/dismiss", data=get_hidden_fields(form))
    assert "客户可能没有付款" not in page.text and "结果没有送达市场" in page.text
    assert (order.record.status_group, order.record.timeline[-1].actor) == ("done", "小王")
