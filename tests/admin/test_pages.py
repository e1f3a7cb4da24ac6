import re

import pytest

from purvey.engine.ports import HttpReply, Unavailable
from purvey.testing.stack import RELAY_URL
from tests.admin.html_form import get_hidden_fields
from tests.admin.sample_supplier import KEYS, create_client, create_gateway_app

UPLOAD = {"f.files.0:upload": ("译文.docx", b"docx")}
QUOTE = {"f.title": "标准版", "f.price_cents": "1200", "f.data.plan": "三稿任选"}


class OperationForm:
    def __init__(self, browser, order, operation):
        self.browser = browser
        self.url = f"/desk/orders/{order.id}/{operation.partition('?')[0]}"
        self.page = browser.get(f"/desk/orders/{order.id}/{operation}")

    def submit_values(self, values=None, files=None):
        self.page = self.browser.post(
            self.url, data=get_hidden_fields(self.page) | (values or {}), files=files
        )
        return self.page


def test_second_concurrent_complete_names_the_first_operator_and_keeps_its_input(market, sign_in):
    order = market.order("translate", text="你好")
    wang, li = (OperationForm(sign_in(name), order, "complete") for name in KEYS)
    wang.submit_values({"f.output.text": "Hello"})
    page = li.submit_values({"f.output.text": "Good morning"})
    assert page.status_code == 409
    assert (
        "订单已经结束" in page.text
        and "小王 交付了订单" in page.text
        and "Good morning</textarea>" in page.text
    )
    assert order.output == {"text": "Hello"}


def test_concurrent_proposal_requires_confirmation(market, sign_in):
    order = market.order("design", brief="标志")
    wang, li = (OperationForm(sign_in(name), order, "propose") for name in KEYS)
    wang.submit_values(QUOTE)
    page = li.submit_values(QUOTE | {"f.price_cents": "900"})
    assert "小王 发出方案" in page.text and 'value="900"' in page.text
    assert len(order.proposals) == 1
    li.submit_values(QUOTE | {"f.price_cents": "900"})
    assert [proposal["price_cents"] for proposal in order.proposals] == [120000, 90000]


def test_proposal_after_a_concurrent_selection_requires_confirmation(market, sign_in):
    order = market.order("design", brief="标志")
    order.staff.propose("甲", "甲", {"plan": "三稿"})
    form = OperationForm(sign_in(), order, "propose")
    order.select("甲")
    assert "AI Relay 选中方案" in form.submit_values(QUOTE).text
    assert len(order.record.proposals) == 1


def test_duplicate_submission_creates_one_proposal(market, sign_in):
    order = market.order("design", brief="标志")
    form = OperationForm(sign_in(), order, "propose")
    data = get_hidden_fields(form.page) | QUOTE
    assert [form.browser.post(form.url, data=data).status_code for _ in range(2)] == [200, 200]
    assert len(order.proposals) == 1


def test_identical_proposal_is_deduplicated_until_withdrawn(market, sign_in):
    browser, order = sign_in(), market.order("design", brief="标志")
    for _ in range(2):
        OperationForm(browser, order, "propose").submit_values(QUOTE)
    (proposal,) = order.record.proposals
    order.staff.withdraw(proposal.id)
    OperationForm(browser, order, "propose").submit_values(QUOTE)
    assert [proposal.withdrawn for proposal in order.record.proposals] == [True, False]


def test_edited_and_resubmitted_proposal_requires_confirmation(market, sign_in):
    order = market.order("design", brief="标志")
    form = OperationForm(sign_in(), order, "propose")
    first = form.page
    form.submit_values(QUOTE)
    form.page = first
    page = form.submit_values(QUOTE | {"f.price_cents": "900"})
    assert (page.status_code, len(order.proposals)) == (409, 1) and "¥1,200.00" in page.text


def test_withdraw_never_defaults_to_the_selected_proposal(market, create_browser):
    browser, order = create_browser(), market.order("design", brief="标志")
    for name in "甲乙":
        order.staff.propose(name, name, {"plan": "三稿"})
    order.select("甲")
    sign_in_page = browser.get(f"/desk/orders/{order.id}/withdraw?proposal=乙")
    page = browser.post("/desk/sign-in", data=get_hidden_fields(sign_in_page) | {"key": KEYS["小王"]})
    assert page.url.path.endswith(order.id)


def test_dismiss_requires_confirmation_after_another_message_is_dead_lettered(market, sign_in):
    order = market.order("design", brief="标志")
    market.relay_replies += [HttpReply(403, b"")] * 2
    order.staff.propose("甲", "甲", {"plan": "三稿"})
    market.run(seconds=1)
    order.staff.propose("乙", "乙", {"plan": "三稿"})
    form = OperationForm(sign_in(), order, "dismiss")
    market.run(seconds=1)
    assert form.submit_values().text.count("HTTP 403") == len(order.record.outbox) == 2


LOST_RESULT = {"f.outcome": '"happened"', "f.result": '"文章-7"'}


@pytest.mark.parametrize("values", [LOST_RESULT, {"f.outcome": '"again"'}])
def test_second_concurrent_resume_is_rejected(market, sign_in, values):
    order = market.order("publish", text="新品")
    market.run(crash_in="publish")
    wang, li = (OperationForm(sign_in(name), order, "resume") for name in KEYS)
    wang.submit_values(LOST_RESULT | {"f.result": '"文章-8"'})
    page = li.submit_values(values)
    assert page.status_code == 409 and "小王 继续执行" in page.text
    assert ("文章-7" in page.text) == ("f.result" in values)


def test_stale_resume_form_does_not_resume_a_later_hold(market, sign_in):
    order = market.order("publish", text="新品")
    market.run(crash_in="publish")
    form = OperationForm(sign_in(), order, "resume")
    order.staff.resume()
    market.run(crash_in="publish")
    for _ in range(2):
        assert "又挂起了" in form.submit_values(LOST_RESULT).text
    assert order.record.held


def test_stale_complete_form_does_not_apply_to_another_proposal(market, sign_in):
    order = market.order("design", brief="标志")
    for name in "甲乙":
        order.staff.propose(name, name, {"plan": "三稿"})
    order.select("甲")
    form = OperationForm(sign_in(), order, "complete")
    OperationForm(sign_in("小李"), order, "withdraw?proposal=甲").submit_values({"f.reason": "排不开"})
    order.select("乙")
    for _ in range(2):
        assert "另一个方案" in form.submit_values({"f.output.note": "甲的终稿"}).text
    assert order.state == "selected"


def test_lost_step_reruns_only_with_explicit_confirmation(market, sign_in):
    order = market.order("publish", text="新品")
    market.run(crash_in="publish")
    form = OperationForm(sign_in(), order, "resume")
    for values in ({}, {"f.outcome": '"happened"'}, {"f.outcome": '"again"', "f.result": '"文章-7"'}):
        assert form.submit_values(values).status_code == 422
    form.submit_values({"f.outcome": '"again"'})
    market.run()
    assert market.app.published == ["新品", "新品"]


def test_commit_fail_dismiss_and_dispute_work_from_their_pages(market, sign_in):
    browser, order = sign_in(), market.order("translate", text="你好")
    OperationForm(browser, order, "commit").submit_values()
    assert order.cancel()["status"] == "cancel_failed"
    assert "市场曾要求取消（客户取消）" in browser.get(f"/desk/orders/{order.id}").text
    market.relay_replies.append(HttpReply(403, b""))
    OperationForm(browser, order, "fail").submit_values({"f.message": "译员请假"})
    market.run()
    OperationForm(browser, order, "dismiss").submit_values()
    assert (order.error["message"], order.record.status_group) == ("译员请假", "done")

    order = market.order("translate", text="你好")
    order.staff.complete({"text": "Hello"})
    OperationForm(browser, order, "dispute").submit_values({"f.reason": "重复扣费"})
    market.run()
    assert order.callbacks[-1]["reason"] == "重复扣费"


def test_form_without_a_valid_csrf_token_has_no_effect(market, sign_in):
    order = market.order("translate", text="你好")
    browser, others = sign_in(), get_hidden_fields(sign_in("小李").get("/desk"))
    for token in ({}, others):
        values = token | {"f.output.text": "Hello"}
        files = {"f.files.0:upload": ("a.txt", b"a")}
        assert browser.post(f"/desk/orders/{order.id}/complete", data=values, files=files).status_code == 403
    assert (order.state, market.bucket.objects) == ("working", {})


def test_form_input_is_preserved_across_sign_in(market, sign_in):
    order = market.order("translate", text="你好")
    form = OperationForm(sign_in(), order, "complete")
    form.browser.cookies.clear()
    sign_in_page = form.submit_values({"f.output.text": "Hello"}, UPLOAD)
    form.page = form.browser.post(
        "/desk/sign-in", data=get_hidden_fields(sign_in_page) | {"key": KEYS["小王"]}
    )
    assert "Hello</textarea>" in form.page.text and KEYS["小王"] not in form.page.text
    assert order.state == "working" and "译文.docx 还没有上传" in form.page.text
    form.submit_values({"f.output.text": "Hello"})
    assert order.state == "completed"


@pytest.mark.parametrize(("error", "status"), [(Unavailable("The table is down"), 503), (KeyError(), 500)])
def test_form_input_is_preserved_after_a_server_error(market, sign_in, monkeypatch, error, status):
    def raise_error(*arguments, **options):
        raise error

    form = OperationForm(sign_in(), market.order("translate", text="你好"), "complete")
    with monkeypatch.context() as patch:
        patch.setattr(market.table, "put", raise_error)
        assert form.submit_values({"f.output.text": "Hello"}, UPLOAD).status_code == status
    page = form.submit_values({"add_row": "none"})
    assert "Hello</textarea>" in page.text and "译文.docx 还没有上传" in page.text


@pytest.mark.parametrize("public_url", ["https://api.shop.test", "https://api.shop.test/purvey"])
def test_pages_work_at_a_url_other_than_the_public_url(market, public_url):
    browser = create_client(create_gateway_app(market.services, public_url), {})
    path = f"/desk/orders/{market.order('translate', text='你好').id}/complete"
    sign_in_page = browser.get(path)
    action = re.search('<form[^>]* action="([^"]*)"', sign_in_page.text)[1]
    page = browser.post(
        sign_in_page.url.join(action), data=get_hidden_fields(sign_in_page) | {"key": KEYS["小王"]}
    )
    assert page.url == f"https://supplier.test/live{path}"
    for link in re.findall('(?:href|src)="([^"]*desk[^"]*)"', page.text):
        assert browser.get(page.url.join(link), follow_redirects=False).status_code == 200, link


def test_customer_text_is_html_escaped(market, sign_in):
    markup = '"><script>alert(1)</script>'
    browser, order = sign_in(), market.order("design", brief=markup)
    order.staff.propose(markup, markup, {"plan": markup})
    order.select(markup)
    for path in ("", "/complete", "/withdraw", None):
        page = browser.get("/desk" if path is None else f"/desk/orders/{order.id}{path}")
        assert "&lt;script&gt;" in page.text and "<script>" not in page.text
        assert "default-src 'none'" in page.headers["content-security-policy"]


def test_search_finds_an_id_however_it_was_pasted(market, sign_in):
    browser, order = sign_in(), market.order("translate", text="你好")
    full_width_id = "".join(chr(ord(letter) + 0xFEE0) for letter in order.id)
    link = f"https://abcdefghij.execute-api.ap-east-1.amazonaws.com/live/desk/orders/{order.id}"
    for pasted in (f" {order.id}\n", f"订单号：{order.id}。", full_width_id, order.id[4:], link):
        assert browser.get("/desk", params={"q": pasted}).url.path.endswith(order.id)
    assert "没有找到" in browser.get("/desk", params={"q": "ord_0000000000"}).text


def test_repeated_attempts_are_grouped_in_the_timeline(market, sign_in):
    order = market.order("translate", text="你好")
    market.relay_replies += [HttpReply(503, b"")] * 3
    order.staff.complete({"text": "Hello"})
    market.run()
    page = sign_in().get(f"/desk/orders/{order.id}").text
    assert page.count("交付结果：HTTP 503") == page.count("×3") == 1


def test_inflight_first_attempt_is_not_shown_as_undelivered(market, sign_in):
    browser, order, pages = sign_in(), market.order("translate", text="你好"), []

    def receive_callback(*request):
        pages.append(browser.get(f"/desk/orders/{order.id}").text)
        return HttpReply(200, b"{}")

    market.http.receivers[RELAY_URL] = receive_callback
    order.staff.complete({"text": "Hello"})
    market.run()
    assert "Hello" in pages[0] and "未送达的消息" not in pages[0]


def test_an_order_can_be_seen_and_failed_while_the_suppliers_code_is_broken(market, sign_in):
    order = market.order("design", brief="客户的需求")
    del market.app.actions["design"]
    browser = sign_in()
    assert "客户的需求" not in browser.get("/desk").text  # nothing says what is personal
    assert "客户的需求" in browser.get(f"/desk/orders/{order.id}").text
    assert "重新部署" in browser.get(f"/desk/orders/{order.id}/propose").text
    OperationForm(browser, order, "fail").submit_values({"f.message": "服务已下线"})
    assert order.state == "failed"
