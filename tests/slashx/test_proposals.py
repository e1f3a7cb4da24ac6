"""An async_multi action in chat: cards, a click, and the delivery as that click's response."""

from datetime import timedelta

import pytest
from pydantic import BaseModel, Field

from purvey import Fail
from purvey.backends import Desk
from purvey.engine import customer_service
from purvey.engine.operator_service import OperatorService
from purvey.testing.chat import Conversation


class Need(BaseModel):
    text: str


class Address(BaseModel):
    city: str = Field(title="城市")


class Quote(BaseModel):
    offices: list[Address] = Field(title="办公室", default=[Address(city="杭州")])
    invoice: bool = Field(title="可开票", default=True)


class Contact(BaseModel):
    phone: str


MULTI = {
    "mode": "async_multi",
    "risk": "medium",
    "timeout": timedelta(days=2),
    "proposal": Quote,
    "output": Contact,
}
long_run_and_inline = pytest.mark.parametrize("long_runs", [True, False], ids=["long run", "inline"])


@pytest.fixture
def delivered_ids():
    return []


@pytest.fixture
def conversation(app, market, delivered_ids):
    @app.action(title="找服务商", **MULTI)
    def find(order, need: Need) -> None:
        order.propose("a", "青禾设计", Quote(), price_cents=123_450, eta_days=3)
        order.propose("b", "满员工作室", Quote())
        order.propose("c", "现成方案", Quote(), deliver=Contact(phone="139"))

    @find.on_select
    def introduce(order, need, proposal):
        if proposal.id == "b":
            raise Fail("档期已满")
        delivered_ids.append(proposal.id)
        return Contact(phone="138")

    find.chat(name="finder")(lambda chat: Need(text=chat.text))
    return Conversation(market, "finder")


@pytest.fixture
def operator_run(app, market):
    action = app.add_action("ask", title="询价", input=Need, by=Desk(), **MULTI)
    action.chat(name="desk")(lambda chat: Need(text=chat.text))
    run = market.chat("desk", "找人设计", wait=False)
    run.staff.propose("a", "青禾设计", Quote())
    return run.poll()


@long_run_and_inline
def test_proposals_are_cards_and_a_click_is_answered_with_the_delivery(
    conversation, delivered_ids, long_runs
):
    conversation.long_runs = long_runs

    proposal_run = conversation.say("找人设计")

    assert ([card["title"] for card in proposal_run.cards], proposal_run.protocol_violations) == (
        ["青禾设计", "满员工作室", "现成方案"],
        [],
    )
    assert [tuple(row.values()) for row in proposal_run.cards[0]["fields"]] == [
        ("价格", "¥1,234.50"),
        ("预计用时", "3 天"),
        ("办公室 1 · 城市", "杭州"),
        ("可开票", "是"),
    ]
    selected = proposal_run.click("选择方案 1")
    assert (selected.charged, selected.text, delivered_ids) == (True, "138", ["a"])


def test_a_buttons_value_also_works_as_a_message(conversation):
    proposal_run = conversation.say("找人设计")

    assert conversation.say(proposal_run.buttons[0]["value"]).text == "138"


@pytest.mark.parametrize("typed", ["选择方案 1", "方案1", " 我选方案１。", "“选择方案 1”"])
def test_a_typed_choice_selects_from_the_latest_list_in_the_history(conversation, delivered_ids, typed):
    earlier, latest = conversation.say("找人设计"), conversation.say("再找一次")
    assert "**方案 1**：青禾设计 · ¥1,234.50 · 3 天" in latest.text

    selected = conversation.say(typed)

    assert (selected.text, delivered_ids) == ("138", ["a"])
    assert selected.order_id == latest.order_id != earlier.order_id


def test_a_typed_choice_without_history_is_refunded_and_places_no_order(conversation, market):
    assert (conversation.say("选择方案 1").error_code, market.table.items) == ("WHICH_ORDER", {})


def test_a_stored_delivery_is_returned_inline_without_a_callback(conversation, market):
    selected = conversation.say("找人设计").click("选择方案 3", wait=False)
    market.run()

    assert (selected.text, selected.called_back) == ("139", False)


def test_only_the_order_owner_can_select_or_list(conversation, market, delivered_ids):
    proposal_run = conversation.say("找人设计")
    other_user = Conversation(market, "finder", user="别人", conversation_id=conversation.conversation_id)

    assert {other_user.click(button).error_code for button in proposal_run.buttons} == {"UNKNOWN_ORDER"}
    assert delivered_ids == []
    assert proposal_run.click(0).charged


def test_anonymous_requests_do_not_share_an_owner(conversation, market):
    conversation.user = ""
    proposal_run = conversation.say("找人设计")

    assert (
        Conversation(market, "finder", user="").click(proposal_run.buttons[0]).error_code == "UNKNOWN_ORDER"
    )
    assert proposal_run.click(0).charged


@pytest.mark.parametrize("first_has_ended", [True, False])
@pytest.mark.parametrize("second", [0, 2])
def test_a_second_click_is_refunded_and_delivers_nothing(
    conversation, market, delivered_ids, first_has_ended, second
):
    proposal_run = conversation.say("找人设计")
    first = proposal_run.click(0, wait=first_has_ended)

    again = proposal_run.click(second)
    market.run()

    assert (first.charged, again.charged, again.error_code, delivered_ids) == (
        True,
        False,
        "ALREADY_SELECTED",
        ["a"],
    )


def test_a_retry_of_a_click_replays_its_delivery(conversation, delivered_ids):
    selected = conversation.say("找人设计").click(0)

    assert (conversation.send_request(selected.request).text, delivered_ids) == ("138", ["a"])


@long_run_and_inline
def test_a_failed_proposal_is_refunded_and_another_can_be_selected(conversation, long_runs):
    conversation.long_runs = long_runs
    proposal_run = conversation.say("找人设计")

    withdrawn = proposal_run.click("选择方案 2")

    assert (withdrawn.charged, withdrawn.error_message) == (
        False,
        "这个方案已撤回：档期已满。如有其他方案，可以另选。",
    )
    assert proposal_run.click("选择方案 2").error_code == "PROPOSAL_WITHDRAWN"
    assert proposal_run.click("选择方案 1").text == "138"
    assert conversation.send_request(withdrawn.request).error_message == withdrawn.error_message


def test_the_response_of_the_first_run_is_immutable(conversation):
    proposal_run = conversation.say("找人设计")
    proposal_run.click("选择方案 2")

    conversation.client.delete(proposal_run.poll_url, headers=conversation.build_headers(None))
    assert proposal_run.click("选择方案 1").charged

    assert conversation.send_request(proposal_run.request).response == proposal_run.response


def test_an_unknown_proposal_or_order_is_refunded(conversation):
    value = conversation.say("找人设计").buttons[0]["value"]

    assert conversation.say(value.replace("方案 1", "方案 9")).error_code == "UNKNOWN_PROPOSAL"
    assert conversation.say(f"选择方案 1（sx_{'0' * 32}）").error_code == "UNKNOWN_ORDER"


def test_a_click_after_the_order_timed_out_is_refunded(conversation, market):
    proposal_run = conversation.say("找人设计")
    market.run(days=3)

    assert proposal_run.click(0).error_code == "ENDED"


def test_a_button_lists_the_proposals_that_an_operator_added_later(operator_run, market):
    operator_run.staff.propose("b", "后来的", Quote())
    operator_run.staff.withdraw("a")

    latest = operator_run.click("查看最新方案")

    assert [card["title"] for card in latest.cards] == ["后来的"]
    selected = latest.click("选择方案 2")
    selected.staff.complete({"phone": "137"}, "b")
    market.run()
    assert selected.text == "137"
    assert operator_run.click("查看最新方案").error_code == "ENDED"


def test_proposals_that_race_with_an_inline_timeout_are_not_charged(operator_run, market, monkeypatch):
    cancel = customer_service.cancel_order

    def propose_then_cancel(repository, record, reason):
        OperatorService(market.services, "staff").propose(record.id, "a", "最后一刻", Quote())
        return cancel(repository, record, reason)

    monkeypatch.setattr(customer_service, "cancel_order", propose_then_cancel)

    assert market.chat("desk", "找人设计", long_runs=False).error_code == "TIMEOUT"


def test_an_empty_list_is_refunded(operator_run):
    operator_run.staff.withdraw("a")

    assert operator_run.click("查看最新方案").error_code == "NO_PROPOSALS"


def test_there_is_no_list_button_after_the_action_has_finished_proposing(conversation):
    assert "查看最新方案" not in [button["label"] for button in conversation.say("找人设计").buttons]


def test_cancelling_a_click_cancels_the_order(operator_run):
    assert operator_run.click(0).cancel().status == "cancelled"
    assert operator_run.click(0).error_code == "ENDED"
