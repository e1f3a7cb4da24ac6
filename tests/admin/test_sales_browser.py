"""The sales and customer pages in Chromium with a mobile viewport."""

from tests.admin.mobile_browser import MobileBrowser
from tests.admin.sales_supplier import MONTH_START, create_supplier, place_order, store_sale
from tests.admin.sample_supplier import create_market, serve_admin_app


def test_owner_reads_the_chart_exports_and_erases_a_customer(browser):
    market = create_market(create_supplier())
    for day in range(1, 19):
        market.clock.time = MONTH_START + (day - 1) * 86400 + 36_000
        store_sale(
            market, day, amount_cents=day % 7 * 1_234_500, fee_cents=day % 7 * 37_035, is_confirmed=day != 5
        )
        if day % 6 == 0:
            store_sale(market, 100 + day, state="failed")
    place_order(market, name="欧阳小雨", account="qinghe-0012", text="名片两盒，到了打 13800138000")
    market.chat("advisor", "你好")
    market.run()
    phone = MobileBrowser(browser, "zh-CN")

    with serve_admin_app(market.services) as base_url:
        phone.page.goto(f"{base_url}/desk/sales")
        phone.sign_in()
        phone.assert_text("3 月 18 日：收入 ¥49,479.00", "sales")
        phone.page.locator(".day").nth(5).click()
        phone.assert_text("3 月 6 日：收入 ¥74,070.00，平台费约 ¥2,222.10")
        with phone.page.expect_download() as download:
            phone.page.get_by_role("link", name="导出 Excel").click()
        assert download.value.suggested_filename == "sales-2090-03.xlsx"
        phone.click_control("查看这些记录")
        assert phone.page.locator(".card.order").count() == 1

        phone.click_control("客户")
        phone.page.get_by_role("searchbox").fill("8000")
        phone.click_control("查找")
        phone.assert_text("138****8000", "customers")
        phone.click_control("欧阳小雨")
        phone.assert_text("qinghe-0012", "customer")
        phone.click_control("删除客户数据")
        phone.assert_text("销售记录和合计不含个人信息", "erasure")
        phone.page.get_by_label("我知道").check()
        phone.click_control("永久删除")
        phone.assert_text("这位客户的数据已删除")
