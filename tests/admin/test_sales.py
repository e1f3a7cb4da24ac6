import csv
import io
from collections import Counter
from datetime import datetime
from random import Random

import openpyxl
import pytest

from purvey.admin import sales_downloads
from purvey.engine import sales, sales_totals
from purvey.engine.ports import HttpReply, Unavailable
from purvey.orders.limits import CHINA_TIMEZONE
from purvey.supplier.errors import DefinitionError
from tests.admin.sales_supplier import MONTH_START, create_supplier, list_all_pages, place_order, store_sale
from tests.admin.sample_supplier import KEYS, create_client, create_gateway_app, create_market

MONTH = "2090-03"


@pytest.fixture
def market():
    market = create_market(create_supplier())
    market.clock.time = MONTH_START + 3600
    return market


def test_each_ended_real_order_and_billed_chat_has_one_sale_that_outlives_it(market, api):
    completed, failed = place_order(market, name="张三"), place_order(market, text="fail")
    cancelled, _still_open = place_order(market, "design"), place_order(market, "design")
    market.order("print_cards", test=True)
    cancelled.cancel()
    for text in ("你好", "fail"):
        market.chat("advisor", text)
    market.run()
    completed.repeat()
    page = api.get("/api/sales").json()
    rows = {sale["id"]: (sale["state"], sale["amount_cents"], sale["fee_cents"]) for sale in page["sales"]}
    [chat] = [sale for sale in page["sales"] if sale["kind"] == "chat"]
    assert rows == {
        completed.id: ("completed", 9900, 297),
        failed.id: ("failed", 9900, 0),
        cancelled.id: ("cancelled", 50_000, 0),
        chat["id"]: ("completed", None, 0),
    }
    assert [chat[f"{name}_tokens"] for name in ("prompt", "completion", "total")] == [30, 12, 42]
    assert list(page["totals"].values()) == [2, 1, 1, 9900, 297, 0, 0, 1, 1, 42]
    market.run(days=400)
    assert api.get(f"/api/orders/{completed.id}").status_code == 404
    kept = list_all_pages(api, "/api/sales", "sales", month=MONTH, limit=2)
    assert kept[1:] == page["sales"]  # the open order has failed since
    assert "张三" not in str(list(market.table.iter_rows()))


def test_price_and_rate_are_those_at_acceptance(market, api):
    earlier = place_order(market)
    market.app = create_supplier(amount=1050, relay_fee_percent=1)
    later = place_order(market)
    market.run()
    amounts = {
        sale["id"]: (sale["amount_cents"], sale["fee_cents"])
        for sale in api.get("/api/sales").json()["sales"]
    }
    assert amounts == {earlier.id: (9900, 297), later.id: (1050, 11)}  # 10.5 is rounded half up


@pytest.mark.parametrize("percent", [-1, 101, "3", True, 0.125, float("nan")])
def test_invalid_fee_rate_is_refused(percent):
    with pytest.raises(DefinitionError, match="relay_fee_percent"):
        create_supplier(relay_fee_percent=percent)


def test_usual_order_writes_its_entries_once(market):
    put, collections = market.table.put, []

    def record_entries(item, *, expected_version, entries=()):
        collections.extend(entry.collection for entry in entries)
        put(item, expected_version=expected_version, entries=entries)

    market.table.put = record_entries
    place_order(market)
    market.run()
    assert collections == [f"sales#{MONTH}", "search"]


def test_unconfirmed_work_is_listed_until_the_market_takes_it(market, api, sign_in):
    market.relay_replies.append(HttpReply(401, b""))
    order = place_order(market)
    market.run()
    place_order(market)
    market.run()
    page = api.get("/api/sales?unconfirmed=true").json()
    assert [sale["id"] for sale in page["sales"]] == [order.id]
    assert (page["totals"]["unconfirmed_count"], page["totals"]["unconfirmed_amount_cents"]) == (1, 9900)
    assert "1 笔已完成，但平台没有确认" in sign_in().get("/desk/sales").text
    order.staff.resend()
    market.run()
    page = api.get("/api/sales?unconfirmed=true").json()
    assert (page["sales"], page["totals"]["completed_count"]) == ([], 2)


def test_chat_is_a_sale_even_if_its_answer_cannot_be_stored(market, api, monkeypatch):
    def fail_put(key, data):
        raise Unavailable("down")

    monkeypatch.setattr(market.bucket, "put", fail_put)
    assert market.chat("advisor", "长" * 20_000).charged
    assert api.get("/api/sales").json()["totals"]["chat_count"] == 1


def test_months_follow_china_time(market, api):
    store_sale(market, 1, MONTH_START - 0.001)
    store_sale(market, 2, MONTH_START)
    for month, expected_id in [("2090-02", "ord_1"), (MONTH, "ord_2")]:
        assert [sale["id"] for sale in api.get(f"/api/sales?month={month}").json()["sales"]] == [expected_id]
    for query in ("month=2090-13", "month=2090-3", "mounth=2090-03", "before=x"):
        assert api.get(f"/api/sales?{query}").status_code == 422


@pytest.mark.parametrize("seed", range(5))
def test_totals_equal_the_sum_of_the_sales_through_late_writes_and_changes(market, monkeypatch, seed):
    monkeypatch.setattr(sales_totals, "SEGMENT_SIZE", 4)
    monkeypatch.setattr(sales_totals, "_MAX_SEGMENTS", 12)
    random, stored = Random(seed), {}
    for number in range(120):
        market.clock.time += random.choice([0, 1, 40, 20_000])
        number = random.choice([number, number, random.randrange(number + 1)])
        ended_at = (
            stored[number].ended_at if number in stored else market.clock.time - random.choice([0, 9, 3000])
        )
        fields = {"amount_cents": random.randrange(1000), "is_confirmed": random.random() < 0.9}
        stored[number] = store_sale(market, number, ended_at, **fields)
        if random.random() < 0.2:
            sales_totals.update_summaries(market.services)
        if random.random() < 0.4:
            summary, daily_amounts = sales_totals.summarize_month(market.services, MONTH), Counter()
            for sale in stored.values():
                daily_amounts[datetime.fromtimestamp(sale.ended_at, CHINA_TIMEZONE).day] += sale.amount_cents
            assert {
                day: totals.completed_amount_cents for day, totals in summary.days.items()
            } == daily_amounts
            unconfirmed = list(sales_totals.iter_unconfirmed_sales(market.table, summary, None))
            assert Counter(unconfirmed) == Counter(sale for sale in stored.values() if not sale.is_confirmed)
    sales_totals.update_summaries(market.services)
    assert not market.table.entries[sales.CHANGES_COLLECTION]


def test_totals_read_only_unsummarized_sales_and_a_stalled_write_is_repaired(market, monkeypatch):
    stalled = sales.Sale(
        id="ord_x", market="relay", action="design", state="failed", ended_at=market.clock.now()
    )
    stalled_entries = sales.build_entries(stalled, market.clock.now(), "w")
    for number in range(2020):
        market.clock.time += 0.1
        store_sale(market, number)
    market.clock.time += 60
    sales_totals.update_summaries(market.services)
    market.table.put_entries(stalled_entries)
    market.clock.time += 4000
    sales_totals.update_summaries(market.services)
    list_entries, rows = market.table.list_entries, []

    def count_rows(*arguments, **options):
        rows.extend(page := list_entries(*arguments, **options))
        return page

    monkeypatch.setattr(market.table, "list_entries", count_rows)
    totals = sales_totals.summarize_month(market.services, MONTH).totals
    assert (totals.completed_count, totals.failed_count, len(rows)) == (2020, 1, 20)


def test_exports_open_in_excel_with_text_as_text(market, api, sign_in):
    texts = ["=1+1", "007", "1e5", "@a", "TRUE", "mar-1", "ord_1"]
    for number, text in enumerate(texts):
        store_sale(market, number, MONTH_START + number, id=text, amount_cents=123_405, fee_cents=None)
    content = api.get("/api/sales/export").content
    header, *rows = csv.reader(io.StringIO(content.decode("utf-8-sig")))
    assert content.startswith(b"\xef\xbb\xbf") and content.count(b"\xef\xbb\xbf") == 1
    assert [row[0] for row in rows] == ["'" + text for text in texts[:-1]] + ["ord_1"]
    cells = dict(zip(header, rows[0], strict=True))
    assert (cells["价格（元）"], cells["平台费（估算，元）"], cells["服务名称"]) == ("1234.05", "", "设计")
    response = sign_in().get("/desk/sales/export?format=xlsx")
    assert f"sales-{MONTH}.xlsx" in response.headers["content-disposition"]
    _, *rows = openpyxl.load_workbook(io.BytesIO(response.content)).active.iter_rows()
    assert [(row[0].value, row[0].data_type) for row in rows] == [(text, "s") for text in texts]
    assert [rows[0][index].value for index in (1, 7, 9)] == [datetime(2090, 3, 1), 1234.05, None]


def test_exported_revenue_sums_to_the_months_revenue(market, api):
    for number, state in enumerate(["completed", "failed", "cancelled"]):
        store_sale(market, number, state=state, amount_cents=9900)
    rows = csv.DictReader(io.StringIO(api.get("/api/sales/export").content.decode("utf-8-sig")))
    assert [row["收入（元）"] for row in rows] == ["99.00", "0.00", "0.00"]
    assert api.get("/api/sales").json()["totals"]["completed_amount_cents"] == 9900


def test_on_lambda_a_large_export_is_a_redirect_and_a_slow_one_names_the_command(market, monkeypatch):
    monkeypatch.setattr(sales_downloads, "MAX_LAMBDA_BYTES", 100)
    store_sale(market, 1)
    app = create_gateway_app(market.services)
    client = create_client(
        lambda scope, *rest: app({**scope, "aws.event": {}}, *rest),
        {"authorization": f"Bearer {KEYS['小王']}"},
    )
    response = client.get("/api/sales/export", follow_redirects=False)
    [(key, content)] = market.bucket.objects.items()
    assert (response.status_code, response.headers["location"]) == (302, f"https://bucket.test/{key}")
    assert b"ord_1" in content
    market.run(days=3)
    assert not market.bucket.objects
    monkeypatch.setattr(sales_downloads, "_LAMBDA_RESERVE_SECONDS", 30)
    assert "purvey sales --month" in client.get("/api/sales/export").json()["message"]


def test_sales_page_shows_today_and_the_month(market, sign_in):
    place_order(market)
    market.run(days=1)
    place_order(market), place_order(market, text="fail")
    market.run()
    browser = sign_in()
    today, month = browser.get("/desk/sales").text.split('id="today"')[1].split('id="month"')
    assert "¥99.00" in today and "¥2.97" in today and "¥198.00" in month and "¥5.94" in month
    assert "已完成 1，失败 1，已取消 0" in month
    assert "这个月没有销售记录" in browser.get("/desk/sales?month=2089-12&before=x").text
    assert "Mar 2090" in browser.get("/desk/sales?month=x&lang=en").text
