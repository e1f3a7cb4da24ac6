"""Transferred conversations in the API, on the desk and on the command line."""

import pytest

from purvey.engine.conversation_state import MAX_PENDING_REPLIES
from purvey.testing.chat import Conversation
from tests.admin.html_form import get_hidden_fields
from tests.admin.mobile_browser import MobileBrowser
from tests.admin.sample_supplier import KEYS, create_market, create_supplier, serve_admin_app


@pytest.fixture
def market():
    app = create_supplier()

    @app.chat()
    def support(chat):
        return chat.transfer_to_operator() if chat.text == "转人工" else "您好，请问需要什么帮助？"

    return create_market(app)


@pytest.fixture
def run(market):
    """A turn that waits for an operator."""
    user = Conversation(market, "support", wait=False)
    user.say("你好").say("转人工")
    request = user.build_request("名片上的 <b>电话</b> 印错了")
    request["input"]["images"] = [
        {"url": "https://files.test/card.png", "fileName": "名片.png"},
        {"url": "javascript:alert(1)", "fileName": "背面.png"},
    ]
    return user.send_request(request)


def test_the_api_replies_once_and_refuses_a_release_that_missed_a_message(api, create_browser, run):
    (row,) = api.get("/api/conversations").json()["conversations"]
    assert (row["status"], row["is_turn_waiting"], row["customer_id"]) == ("waiting", True, "user-1")
    path = f"/api/conversations/{row['id']}"
    assert create_browser().post(f"{path}/reply", json={"text": "假的"}).status_code == 401
    for body in ({"text": "抱歉"}, {"text": "抱歉"}, {"text": "马上重印", "id": "r1"}):
        view = api.post(f"{path}/reply", json=body).json()
    assert [(message["operator"], message["is_pending"]) for message in view["messages"][5:]] == [
        ("小王", True)
    ] * 2
    assert run.wait().text == "抱歉\n\n马上重印"
    next_run = run.say("多久？")
    api.post(f"{path}/reply", json={"text": "马上重印", "id": "r1"})
    assert next_run.poll().status == "running"
    refusal = api.post(f"{path}/release", json={"last_number": 7})
    assert (refusal.status_code, refusal.json()["code"]) == (409, "new_messages")
    assert [api.post(f"{path}/release").json()["status"] for _ in range(2)] == ["released"] * 2
    assert api.get("/api/conversations").json()["conversations"] == []


def test_the_api_refuses_bad_input(api, run):
    path = f"/api/conversations/{run.conversation.id}"
    for body in ({}, {"text": " "}, {"text": "长" * 4001}, {"text": "好", "unknown": 1}):
        assert api.post(f"{path}/reply", json=body).status_code == 422
    assert api.get("/api/conversations", params={"before": "x"}).status_code == 422
    assert api.get(path, params={"before": 10**30}).status_code == 200
    assert [api.get(f"/api/conversations/{id}").status_code for id in ("x", "cv_" + "0" * 32)] == [404, 404]
    statuses = [
        api.post(f"{path}/reply", json={"text": str(n)}).status_code for n in range(MAX_PENDING_REPLIES + 1)
    ]
    assert statuses == [200] * MAX_PENDING_REPLIES + [409]


def test_the_list_is_paged_and_has_a_retransferred_conversation_once(market, api):
    runs = []
    for _ in range(3):
        runs.append(market.chat("support", "转人工"))
        market.run(seconds=1)
    runs[0].conversation.release()
    runs[0].say("转人工")
    parameters = {"limit": 2, "include_released": True}
    first = api.get("/api/conversations", params=parameters).json()
    second = api.get("/api/conversations", params=parameters | {"before": first["next"]}).json()
    ids = [row["id"] for row in first["conversations"] + second["conversations"]]
    assert (ids, second["next"]) == ([runs[index].conversation.id for index in (0, 2, 1)], None)


def test_the_desk_keeps_the_text_of_a_refused_form_and_sends_a_double_submit_once(sign_in, run):
    desk, path = sign_in(), f"/desk/conversations/{run.conversation.id}"
    page = desk.get(path)
    assert "javascript:" not in page.text and "<b>" not in page.text
    values = get_hidden_fields(page) | {"text": "马上重印"}
    refused = desk.post(path, data=values | {"csrf_token": ""})
    assert refused.status_code == 422 and "马上重印</textarea>" in refused.text
    assert desk.post(path, data=values | {"text": ""}).status_code == 422
    assert [desk.post(path, data=values).status_code for _ in range(2)] == [200, 200]
    assert run.wait().text == "马上重印"
    run.say("还有")
    assert desk.post(path, data=values | {"text": "", "release": "1"}).status_code == 409
    assert run.conversation.is_transferred and desk.get("/desk/conversations/x").status_code == 404


def test_the_commands_list_show_reply_and_release(market, run, purvey, monkeypatch):
    monkeypatch.setenv("PURVEY_OPERATOR_KEY", KEYS["小王"])
    conversation_id = run.conversation.id
    with serve_admin_app(market.services) as base_url:

        def run_command(*arguments, **options):
            return purvey("conversations", *arguments, "--url", base_url, **options)

        assert conversation_id in run_command("list")
        assert "印错了 [https://files.test/card.png]" in run_command("show", conversation_id)
        assert "Sent" in run_command("reply", conversation_id, "马上重印")
        assert run.wait().text == "马上重印"
        assert "next turn" in run_command("reply", conversation_id, "明天发货")
        assert "Read that" in run_command(
            "release", conversation_id, "--last-number", "1", expected_exit_code=1
        )
        assert run_command("release", conversation_id, "--json")["status"] == "released"
        assert "No conversation is open" in run_command("list")


def test_an_operator_answers_a_transferred_chat_in_a_mobile_browser(browser, market, run):
    phone = MobileBrowser(browser, "zh-CN")
    with serve_admin_app(market.services) as base_url:
        phone.page.goto(f"{base_url}/desk")
        phone.sign_in()
        phone.click_control("对话")
        phone.assert_text("待回复", "conversations")
        phone.click_control("user-1")
        phone.assert_text("名片上的 <b>电话</b> 印错了")
        phone.fill_field("回复", "抱歉，我们马上重印。")
        phone.click_control("发送")
        phone.assert_text("待送达")
        assert run.wait().text == "抱歉，我们马上重印。"

        phone.fill_field("回复", "明天发货。")
        next_run = run.say("多久能到？")
        phone.assert_text("多久能到？", "conversation")  # appears without a reload, which would lose the text
        phone.click_control("交回助手")
        phone.assert_text("现在由助手回答", "conversation-released")
    assert next_run.wait().text == "明天发货。" and "需要什么帮助" in next_run.say("谢谢").text
