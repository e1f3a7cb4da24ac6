"""The operator pages in Chromium with a mobile viewport."""

import re
from datetime import date, datetime, timedelta
from typing import Literal

import pytest
from playwright.sync_api import expect
from pydantic import BaseModel, Field, NaiveDatetime

from purvey import File, Order
from purvey.backends import Desk
from purvey.engine.attachments import store_file
from purvey.engine.ports import HttpReply
from purvey.engine.services import Invocation
from tests.admin.mobile_browser import MobileBrowser
from tests.admin.sample_supplier import PHONE, Text, create_market, create_supplier, serve_admin_app
from tests.recipes.fixtures import FakeThirdParty, load_recipe


def test_operator_workflow_in_a_mobile_browser(browser):
    market = create_market()
    held = market.order("publish", text="春季新品发布")
    market.run(crash_in="publish")
    dead_lettered = market.order("translate", text="请把这份产品说明译成英文")
    dead_lettered.staff.complete({"text": "Product guide"})
    market.relay_replies.append(HttpReply(403, b'{"error":{"code":"forbidden"}}'))
    order = market.order("design", brief="茶饮店的标志 <b>和</b> 杯套", budget_cents=150000, phone=PHONE)
    market.run()
    phone = MobileBrowser(browser, "zh-CN")

    with serve_admin_app(market.services) as base_url:
        phone.page.goto(f"{base_url}/desk")
        phone.assert_text("操作员密钥", "sign-in")
        phone.sign_in()
        phone.assert_text("需求：茶饮店的标志 <b>和</b> 杯套 · 预算：¥1,500.00 · 电话：***", "inbox")

        phone.click_control("品牌设计")
        phone.assert_text(PHONE, "order")
        phone.click_control("报价")
        phone.fill_field("方案名称", "标志加杯套")
        phone.fill_field("价格", "1,20")
        phone.fill_field("方案说明", "三稿任选，两轮修改")
        phone.page.get_by_label("交付天数").press("Enter")  # must not submit the form
        phone.click_control("发送报价")
        phone.assert_text("逗号只能用来分隔千位", "quote")
        phone.fill_field("价格", "￥１，２００．５０")
        phone.click_control("发送报价")
        phone.assert_text("¥1,200.50", "quoted")
        phone.page.go_back()
        phone.assert_text("已发出的方案", "quote-again")
        phone.fill_field("方案名称", "标志加杯套")
        phone.fill_field("价格", "1200.5")
        phone.fill_field("方案说明", "三稿任选，两轮修改")
        phone.click_control("发送报价")
        phone.assert_text("报价已提交")
        (proposal,) = order.proposals
        assert proposal["price_cents"] == 120050
        assert proposal["content"] == {
            "data": {"plan": "三稿任选，两轮修改", "level": "标准", "deposit_cents": None}
        }

        order.select(proposal["proposal_id"])
        phone.page.reload()
        phone.assert_text("客户已选", "chosen")
        phone.click_control("交付")
        phone.fill_field("交付说明", "终稿见附件")
        upload = phone.page.get_by_label("源文件")
        upload.set_input_files({"name": "大.psd", "mimeType": "image/psd", "buffer": bytes(4_400_000)})
        phone.assert_text("一次最多上传 4 MB", "deliver")
        upload.set_input_files({"name": "标志.pdf", "mimeType": "application/pdf", "buffer": b"%PDF-logo"})
        phone.click_control("再加一项")
        phone.assert_text("标志.pdf", "deliver-more")
        phone.click_control("确认交付")
        phone.assert_text("小王 交付了订单", "delivered")
        assert order.output["note"] == "终稿见附件"
        assert market.bucket.objects["files/" + order.output["source"]["url"][-32:]] == b"%PDF-logo"

        phone.click_control("工作台")
        phone.click_control("已挂起")
        phone.click_control("发布文章")
        phone.assert_text("步骤「publish」", "held")
        phone.click_control("继续执行")
        phone.page.get_by_label("核实结果").select_option(label="已经生效，不要再执行")
        phone.fill_field("这一步的返回值", '"文章-7"')
        phone.assert_text("重复发布", "resume")
        phone.click_control("确认继续")
        phone.assert_text("订单已继续")
        market.run()
        assert (held.output, market.app.published) == ({"text": "文章-7"}, ["春季新品发布"])

        phone.click_control("工作台")
        phone.click_control("未送达")
        phone.click_control("人工翻译")
        phone.assert_text("HTTP 403 forbidden", "parked")
        phone.click_control("重新发送")
        phone.assert_text("正在重新发送")
        market.run()
        assert [event["type"] for event in dead_lettered.callbacks] == ["completed"]

        phone.click_control("工作台")
        phone.click_control("已结束")
        phone.click_control("English")
        phone.assert_text("Undelivered", "inbox-english")
        phone.click_control("Sign out")
        phone.assert_text("Operator key")


def test_an_attached_page_is_shown_and_runs_no_script(browser):
    market = create_market()
    page = "<main>桂花乌龙</main><script>document.body.append('脚本')</script>".encode()
    file = store_file(market.services, market.order("translate", text="你好").record, "文章.html", page)
    tab = browser.new_page()
    with serve_admin_app(market.services) as base_url:
        tab.goto(f"{base_url}/files/{file.url.rpartition('/')[2]}")
        assert (tab.inner_text("body"), tab.evaluate("origin")) == ("桂花乌龙", "null")


class Shift(BaseModel):
    kind: Literal["早", "晚"] = Field("早", title="班次")
    n: int = Field(1, title="人数")


class Part(BaseModel):
    name: str = Field(title="品名", max_length=20)
    urgent: bool = Field(False, title="加急")
    size: Literal["小", "中", "大"] = Field("中", title="尺寸")


class Roster(BaseModel):
    shifts: list[Shift] = Field([], title="排班")
    backup: Shift | None = Field(None, title="替班")


class Parts(BaseModel):
    parts: list[Part] = Field([], title="物料")


class Dates(BaseModel):
    day: date | None = Field(None, title="日期")
    at: datetime | None = Field(None, title="时间")


class Files(BaseModel):
    source: File | None = Field(None, title="源文件")
    preview_url: str | None = Field(None, title="预览")


class Survey(BaseModel):
    answers: list[bool] = Field([], title="答案")
    route: list[Literal["甲", "乙"]] = Field([], title="路线")
    at: NaiveDatetime = Field(title="当地时间")
    rate: float = Field(0.00001, title="费率")
    fee_cents: int = Field(title="费用")
    page_url: str = Field(title="网页")


@pytest.fixture(scope="module")
def market():
    app = create_supplier()
    options = {"risk": "medium", "timeout": timedelta(days=1), "input": Text, "by": Desk()}
    for model in (Roster, Parts, Dates, Files, Survey):
        app.add_action(model.__name__.lower(), title="活动筹备", mode="async", output=model, **options)
    app.add_action("staffing", title="临时用工", mode="async_multi", proposal=Text, output=Shift, **options)

    @app.action(title="付款并发货", mode="async", risk="high", timeout=timedelta(hours=2), steps=True)
    def ship(order: Order, request: Text) -> Text:
        payment = order.once("付款", lambda: {"流水号": "1"})
        return Text(text=payment["流水号"] + order.once("发货", lambda: "运单"))

    return create_market(app)


@pytest.fixture(scope="module")
def phone(browser, market):
    phone = MobileBrowser(browser, "zh-CN")
    with serve_admin_app(market.services) as phone.base_url:
        phone.page.goto(f"{phone.base_url}/desk")
        phone.sign_in()
        yield phone
        phone.page.context.close()


def open_form(phone, order, operation="complete"):
    phone.page.goto(f"{phone.base_url}/desk/orders/{order.id}/{operation}")
    return order


def test_rows_and_groups_that_equal_their_defaults_are_sent(phone, market):
    order = open_form(phone, market.order("roster", text="周六"))
    for _ in range(3):
        phone.click_control("再加一项")
    phone.get_field("output.shifts.1.kind").select_option(label="晚")
    phone.get_field("output.shifts.1.n").fill("2")
    phone.page.get_by_text("替班").click()
    phone.page.get_by_label("提交这部分内容").check()
    phone.assert_text("将提交", "rows")
    phone.click_control("确认交付")
    early, late = {"kind": "早", "n": 1}, {"kind": "晚", "n": 2}
    assert order.output == {"shifts": [early, late, early], "backup": early}


def test_typing_includes_a_group_and_unchecking_excludes_it(phone, market):
    order = open_form(phone, market.order("roster", text="周六"))
    phone.page.get_by_text("替班").click()
    phone.get_field("output.backup.n").fill("很多")
    expect(phone.page.get_by_label("提交这部分内容")).to_be_checked()
    phone.page.get_by_label("提交这部分内容").uncheck()
    phone.click_control("确认交付")
    assert order.output == {"shifts": [], "backup": None}


def test_deliver_content_that_equals_its_defaults_is_sent_and_shown(phone, market):
    order = open_form(phone, market.order("staffing", text="周六"), "propose")
    phone.fill_field("方案名称", "早班一人")
    phone.fill_field("正文", "八点到岗")
    phone.page.get_by_text("选中后立即交付").click()
    phone.page.get_by_label("提交这部分内容").check()
    phone.click_control("发送报价")
    phone.assert_text("选中后立即交付的内容 班次 早 人数 1", "deliver-content")
    order.select(order.proposals[0]["proposal_id"])
    assert (order.output["kind"], order.output["n"]) == ("早", 1)


def test_added_row_has_the_defaults_and_can_be_removed_or_left_untouched(phone, market):
    order = open_form(phone, market.order("parts", text="周六"))
    phone.fill_field("品名", "横幅")
    for _ in range(2):
        phone.click_control("再加一项")
    expect(phone.get_field("output.parts.2.urgent")).to_have_value("false")
    expect(phone.get_field("output.parts.2.size")).to_have_value('"中"')
    phone.get_field("output.parts.2.name").fill("海报")
    phone.click_control("移除")
    phone.click_control("确认交付")
    assert order.output == {"parts": [{"name": "海报", "urgent": False, "size": "中"}]}


@pytest.mark.parametrize("name", ["day", "at"])
def test_impossible_or_incomplete_date_is_an_error(phone, market, name):
    order = open_form(phone, market.order("dates", text="周六"))
    field = phone.get_field(f"output.{name}")
    field.fill("2027-01-30" if name == "day" else "2027-01-30T09:30")
    # The segments' order depends on the system's locale, so change each in turn until the value is invalid.
    field.focus()
    for _ in range(3):
        phone.page.keyboard.press("ArrowUp" if name == "day" else "Tab")
        if name == "day" and field.input_value():
            phone.page.keyboard.press("ArrowRight")
        elif name == "day":
            break
    if name == "at":
        phone.page.keyboard.press("Backspace")
    assert field.evaluate("input => input.validity.badInput")
    phone.click_control("确认交付")
    phone.assert_text("日期或时间不完整", f"invalid-{name}")
    assert order.state == "working"


def test_file_and_link_in_one_field_is_an_error(phone, market):
    order = open_form(phone, market.order("files", text="周六"))
    for name, link_name in (("source", "source:link"), ("preview_url", "preview_url")):
        file = {"name": "样张.pdf", "mimeType": "application/pdf", "buffer": b"%PDF"}
        phone.get_field(f"output.{name}:upload").set_input_files(file)
        phone.get_field(f"output.{link_name}").fill("https://pan.test/终稿.zip")
    phone.click_control("确认交付")
    phone.assert_text("文件还是链接", "file-and-link")
    expect(phone.page.get_by_text("文件还是链接")).to_have_count(2)
    phone.click_control("删除文件")
    phone.get_field("output.preview_url").fill("")
    phone.click_control("确认交付")
    assert order.output["source"]["url"] == "https://pan.test/终稿.zip"
    assert "/files/" in order.output["preview_url"]


def test_late_quote_withdrawal_and_commit_report_what_happened(phone, market):
    order = market.order("design", brief="标志")
    for name in "甲乙":
        order.staff.propose(name, name, {"plan": "三稿"})
    open_form(phone, order, "propose")
    phone.fill_field("方案名称", "丙")
    phone.fill_field("方案说明", "五稿")
    order.select("甲")
    for _ in range(2):
        phone.click_control("发送报价")
        phone.assert_text("客户已经选定方案，这份报价没有发出", "late-quote")
    assert len(order.record.proposals) == 2

    open_form(phone, order, "withdraw?proposal=乙")
    order.staff.withdraw("乙")
    phone.click_control("确认撤回")
    phone.assert_text("这次提交没有生效")
    phone.assert_text("撤回方案。")

    open_form(phone, order, "commit")
    order.staff.complete({"note": "终稿"}, "甲")
    phone.click_control("确认开工")
    phone.assert_text("这次提交没有生效")
    phone.assert_text("交付了订单。")


def resume_with_result(phone, result):
    phone.page.get_by_label("核实结果").select_option(label="已经生效，不要再执行")
    phone.fill_field("这一步的返回值", result)
    phone.click_control("确认继续")
    phone.assert_text("订单已继续")


def test_back_shows_an_empty_form_for_the_next_lost_step(phone, market):
    order = market.order("ship", text="周六")
    market.run(crash_in="付款")
    open_form(phone, order, "resume")
    resume_with_result(phone, '{"流水号": "7"}')
    market.run(crash_in="发货")
    phone.page.go_back()
    phone.assert_text("步骤「发货」")
    expect(phone.page.get_by_label("核实结果")).to_have_value("")
    expect(phone.page.get_by_label("这一步的返回值")).to_have_value("")


def test_supplied_result_of_the_wrong_shape_is_shown_and_corrected(phone, market):
    order = market.order("ship", text="周六")
    market.run(crash_in="付款")
    open_form(phone, order, "resume")
    resume_with_result(phone, '"七号"')
    market.run(seconds=600)
    assert [entry.detail[:9] for entry in order.record.timeline].count("TypeError") == 1
    phone.page.reload()
    phone.assert_text('补填的返回值 "七号"', "wrong-result")
    visible_text = phone.page.inner_text("body").replace(order.id, "").replace(order.record.customer.user, "")
    assert set(re.findall("[A-Za-z]+", visible_text)) <= {"Purvey", "AI", "Relay", "English"}
    phone.click_control("修改返回值")
    expect(phone.page.get_by_label("这一步的返回值")).to_have_value('"七号"')
    phone.fill_field("这一步的返回值", '{"流水号": "7"}')
    phone.click_control("确认继续")
    market.run(seconds=60)
    assert order.output == {"text": "7运单"}


def test_typed_form_survives_being_offline_and_following_a_link(phone, market):
    order = open_form(phone, market.order("parts", text="周六"))
    phone.click_control("再加一项")
    phone.get_field("output.parts.1.name").fill("海报")
    phone.get_field("files.0:upload").set_input_files({"name": "单.txt", "mimeType": "", "buffer": b"1"})
    phone.page.context.set_offline(True)
    phone.click_control("确认交付")
    phone.assert_text("网络已断开", "offline")
    phone.page.context.set_offline(False)
    phone.click_control("活动筹备")
    phone.page.go_back()
    phone.assert_text("单.txt 还没有上传", "draft")
    expect(phone.get_field("output.parts.1.name")).to_have_value("海报")

    # The browser may believe that it is online while the request fails.
    phone.get_field("output.parts.1.urgent").select_option(label="是")
    phone.page.route("**/complete", lambda route: route.abort("connectionreset"), times=1)
    phone.click_control("确认交付")
    phone.page.wait_for_url("chrome-error://*/")
    phone.page.go_back()
    phone.click_control("确认交付")
    phone.assert_text("已交付")
    assert order.output == {"parts": [{"name": "海报", "urgent": True, "size": "中"}]}
    assert order.id not in phone.page.evaluate("Object.keys(sessionStorage).join()")


def test_unusual_fields_are_entered_exactly_or_refused_in_chinese(phone, market):
    order = open_form(phone, market.order("survey", text="周六"))
    for name, labels in (("answers", "否是否"), ("route", "乙甲乙")):
        for index, label in enumerate(labels):
            if index:
                phone.page.locator(f'[name=add_row][value="f.output.{name}"]').click()
                phone.page.wait_for_load_state()
            phone.get_field(f"output.{name}.{index}").select_option(label=label)
    phone.fill_field("当地时间", "2027-03-01T09:30")
    phone.get_field("output.fee_cents").fill("100 200")
    phone.fill_field("网页", "见网盘")
    phone.click_control("确认交付")
    phone.assert_text("请以元为单位填写一个金额")
    phone.assert_text("请填写完整的链接", "survey")
    phone.get_field("output.fee_cents").fill("100")
    phone.fill_field("网页", "https://a.test")
    phone.click_control("确认交付")
    assert order.output == {
        "answers": [False, True, False],
        "route": ["乙", "甲", "乙"],
        "at": "2027-03-01T09:30:00",
        "rate": 0.00001,
        "fee_cents": 10000,
        "page_url": "https://a.test",
    }


def test_busy_inbox_fits_the_viewport_and_back_keeps_the_page(phone, market):
    orders = [market.order("design", brief="长" * 50 + "x" * 80) for _ in range(101)]
    market.relay_replies += [HttpReply(403, b'{"error":{"code":"forbidden"}}'), *[HttpReply(503, b"")] * 9]
    for order in orders[-2:]:
        order.staff.propose("甲", "甲", {"plan": "三稿"})
    market.run(seconds=1)
    phone.page.goto(f"{phone.base_url}/desk")
    phone.assert_text("99+", "busy")
    phone.click_control("更早的订单")
    list_url = phone.page.url
    phone.click_control("品牌设计")
    phone.click_control("标记失败")
    phone.fill_field("给客户的说明", "排不开")
    phone.click_control("确认失败")
    phone.click_control("待处理")
    assert phone.page.url.partition("#")[0] == list_url
    market.relay_replies.clear()


def test_approving_a_proof_in_a_mobile_browser(browser):
    phone = MobileBrowser(browser, "zh-CN")
    phone.page.set_content(
        '<p style="width: 900px; padding: 200px 0; font-size: 120px; text-align: center">张三 · 青禾茶铺</p>'
    )
    recipe = load_recipe("print_shop")
    proof = phone.page.locator("p").screenshot()
    recipe.printer = FakeThirdParty({"POST /proofs": [proof], "POST /jobs": [{"tracking": "SF1"}]})
    market = create_market(recipe.app, printer="key")
    market.bucket.create_download_url = lambda key: None  # as on the server, which sends files itself

    with serve_admin_app(market.services) as base_url:
        market.invocation = lambda seconds=29: Invocation(market.now() + seconds, base_url)
        order = market.order("print_cards", name="张三")
        market.run()
        phone.page.goto(f"{base_url}/desk")
        phone.sign_in()
        phone.click_control("印名片")
        phone.assert_text("审核样稿", "proof-order")
        phone.click_control("交付")
        phone.assert_text("程序正在等待「审核样稿」", "proof-skip")
        phone.page.go_back()
        phone.page.locator("a.primary").click()
        phone.assert_text("可以印刷", "proof-form")
        assert phone.page.locator("img.preview").evaluate("image => image.naturalWidth") >= 900
        phone.get_field("approved").select_option(label="是")
        phone.click_control("提交")
        phone.assert_text("已提交，订单将继续执行", "proof-approved")
    market.run()
    assert order.output == {"tracking_number": "SF1", "points": 99}
