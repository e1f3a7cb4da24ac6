import pytest

from purvey.admin import order_search
from purvey.admin.masking import mask_phone_numbers
from tests.admin.sales_supplier import create_supplier, list_all_pages, place_order
from tests.admin.sample_supplier import create_market


@pytest.fixture
def market():
    return create_market(create_supplier())


def find_ids(api, **filters):
    return [order["id"] for order in list_all_pages(api, "/api/orders", "orders", **filters)]


@pytest.mark.parametrize(
    ("action", "is_run"), [("print_cards", False), ("print_cards", True), ("design", False)]
)
def test_search_finds_queued_ended_and_waiting_orders(market, api, action, is_run):
    place_order(market, action, user="u_customer2", name="李四", text="海报")
    details = {"name": "张三丰", "account": "VIP/007", "order_id": "ord_AbC123456xyz00000"}
    order = place_order(market, action, **details, text="废话" * 2000 + "打 139-1234-5678", note="Blue 烫金")
    if is_run:
        market.run()
    for text in (
        "张",
        "三丰",
        "vip/0",
        "abc1",
        "23456XY",
        "-5678",
        "5678",
        "+86 139 1234 5678",
        "ＢＬＵＥ 烫",
        "u_customer1",
    ):
        assert find_ids(api, q=text) == [order.id], text
    for text in ("王五", "note", "%"):
        assert find_ids(api, q=text) == []
    assert find_ids(api, customer_id="u_customer1") == find_ids(api, customer_id="VIP/007") == [order.id]
    assert find_ids(api, customer_id="u_customer1", q="海报") == find_ids(api, q="张", state="failed") == []


def test_query_without_searchable_characters_is_refused_or_finds_nothing(market, api):
    place_order(market, "design")
    assert api.get("/api/orders", params={"q": " "}).status_code == 422
    assert find_ids(api, q="\0") == []


def test_pages_hold_each_order_once_and_in_order_even_if_the_table_returns_short_pages(market, api):
    expected_ids = []
    for number in range(14):
        action, user = ("design", "print_cards")[number % 2], f"u_customer{number % 3}"
        expected_ids.insert(0, place_order(market, action, user=user, account="acme", text="名片").id)
        if number == 8:
            market.run()
    for limit in (1, 3, 20):
        assert (
            find_ids(api, q="名片", limit=limit)
            == find_ids(api, customer_id="acme", limit=limit)
            == expected_ids
        )
        assert find_ids(api, customer_id="u_customer1", limit=limit) == expected_ids[::3]
    search_entries = market.table.search_entries

    def return_one_entry(*arguments, **options):
        return search_entries(*arguments, **options | {"limit": 1})

    market.table.search_entries = return_one_entry
    assert find_ids(api, q="名片") == expected_ids


def test_search_reaches_every_queued_order(market, api, monkeypatch):
    monkeypatch.setattr(order_search, "_WORKING_PAGE_SIZE", 3)
    orders = [place_order(market, ("print_cards", "design")[n % 4 == 3], account="acme") for n in range(11)]
    expected_ids = [order.id for order in reversed(orders)]
    assert find_ids(api, q=orders[0].id) == [orders[0].id]
    for limit in (2, 20):
        assert find_ids(api, q="acme", limit=limit) == expected_ids
        assert find_ids(api, customer_id="acme", limit=limit) == expected_ids


def test_search_entries_expire_with_their_order(market):
    place_order(market, name="张三", account="acme")
    market.run(days=89)
    assert "张三" in str(market.table.entries)
    market.run(days=2)
    assert {name.partition("#")[0] for name, entries in market.table.entries.items() if entries} == {"sales"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("电话13800138000。", "电话138****8000。"),
        ("+86 138-0013-8000 或 139 0013 9000", "138****8000 或 139****9000"),
        ("１３８００１３８０００", "１３８****８０００"),
        ("(010) 6552 9988", "010****9988"),
        ("0571-8888666", "057****8666"),
        ("+1 (415) 555-2671", "141****2671"),
        ("2027-01-08 11:00 印 1500 张，¥1,380.00", "2027-01-08 11:00 印 1500 张，¥1,380.00"),
    ],
)
def test_phone_numbers_are_masked_in_text(text, expected):
    assert mask_phone_numbers(text) == expected


@pytest.mark.parametrize("number", ["13800138000", "138 0013\n8000", "１３８－００１３－８０００"])
def test_a_phone_number_is_found_at_the_end_of_a_long_text(market, api, number):
    order = place_order(market, "design", text=f"{'很长的说明，' * 3000}订单号 {'7' * 20}，电话{number}。")
    assert [line["id"] for line in api.get("/api/orders?q=13800138000").json()["orders"]] == [order.id]
    assert api.get("/api/orders?q=7777777").json()["orders"] == []  # too long for a phone number


def test_desk_names_customers_masks_phones_and_lists_a_customers_orders(market, api, sign_in):
    order = place_order(
        market, "design", name="<b>张三 13900139000", account="a/b", text="字" * 33 + "13800138000"
    )
    other = place_order(market, "design", user="u_customer2", name="李四")
    browser = sign_in()
    for path in ("/desk", "/desk?q=张", "/desk/customers", "/desk/customers?q=8000"):
        page = browser.get(path).text
        assert "&lt;b&gt;张三 139****9000" in page and "1380013" not in page, path
    assert "1380013" not in api.get("/api/orders").text
    assert "查找范围" in browser.get("/desk?q=王五").text
    assert "customers?id=u_customer1" in browser.get(f"/desk/orders/{order.id}").text
    for customer_id in ("u_customer1", "a/b"):
        page = browser.get("/desk/customers", params={"id": customer_id}).text
        assert order.id in page and other.id not in page
