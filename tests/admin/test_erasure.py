import itertools
from urllib.parse import quote

import msgspec
import pytest

from purvey import bootstrap
from purvey.admin import erasure, order_search
from purvey.backends import WeCom
from purvey.engine import sales
from purvey.engine.attachments import store_file
from purvey.engine.ports import Entry, HttpReply, Item, Unavailable
from purvey.engine.repository import OrderRepository
from purvey.engine.serialization import compute_customer_key
from purvey.markets.relay import binding
from purvey.persistence.store import open_store
from tests.admin.html_form import get_hidden_fields
from tests.admin.sales_supplier import create_supplier, place_order
from tests.admin.sample_supplier import create_market
from tests.storage_copy import copy_data

USER, NAME, ACCOUNT, TEXT = "u_erased001", "欧阳锋", "shop/erased", "白驼山13712345678"
MARKERS = (USER, NAME, ACCOUNT, "白驼山", "13712345678")


@pytest.fixture
def market():
    return create_market(create_supplier())


def create_history(market):
    """Returns the customer's Relay orders. Another customer has the same kinds of data."""
    customer = {"user": USER, "name": NAME}
    orders = [
        place_order(market, **customer, account=ACCOUNT, text=TEXT * 3000, note="attach"),
        place_order(market, **customer, text=TEXT),
        place_order(market, "design", **customer, account=ACCOUNT, text=TEXT),
    ]
    orders[2].staff.fail(TEXT)
    place_order(market, user="u_kept00001", name="洪七公", account="kept", text="桃花岛", note="attach")
    for agent, text in [("advisor", TEXT), ("advisor", TEXT * 2000), ("printer", TEXT)]:
        assert market.chat(agent, text, user=USER).charged
    market.chat("advisor", "桃花岛", user="u_kept00001")
    value = Item("value#1", "v", TEXT, customer_key=compute_customer_key(USER))
    market.table.put(value, expected_version=None, entries=[Entry(value.key, "1", TEXT)])
    market.run()
    return orders


def dump_data(table, bucket):
    keys = list(bucket.iter_keys())
    return b"".join(
        [*map(msgspec.json.encode, table.iter_rows()), "".join(keys).encode(), *bucket.get_many(keys)]
    )


def find_markers(data):
    assert "洪七公".encode() in data and "proof 桃花岛".encode() in data
    return [marker for marker in MARKERS if marker.encode() in data]


def erase_customer(services, customer_id):
    return erasure.erase_customer(services, erasure.plan_erasure(services, customer_id))


@pytest.mark.parametrize("customer_id", [USER, ACCOUNT])
def test_erasure_leaves_nothing_keeps_totals_and_runs_no_repeat(market, api, customer_id):
    orders = create_history(market)
    totals, execution_count = api.get("/api/sales").json(), market.app.execution_count
    assert find_markers(dump_data(market.table, market.bucket)) == list(MARKERS)
    counts = api.delete(f"/api/customers/{quote(customer_id, safe='')}").json()
    assert [counts[name] for name in ("order_count", "chat_count", "file_count")] == [4, 2, 2]
    assert find_markers(dump_data(market.table, market.bucket)) == []
    assert api.get("/api/orders", params={"customer_id": customer_id}).json()["orders"] == []
    assert len(api.get("/api/orders").json()["orders"]) == 1
    for order in orders:
        assert "已应要求删除" in order.repeat()["error"]["message"]
        assert api.get(f"/api/orders/{order.id}").status_code == 404
        assert api.post(f"/api/orders/{order.id}/fail", json={"message": "x"}).status_code in (404, 409)
    market.run(days=3)
    assert (
        api.get("/api/sales", params={"month": sales.get_china_month(totals["sales"][0]["ended_at"])}).json(),
        market.app.execution_count,
    ) == (totals, execution_count)
    assert not any(api.delete(f"/api/customers/{USER}").json().values())
    market.run(days=100)
    assert not [key for key in market.table.items if key.startswith(("order#", "chat#"))]


@pytest.mark.parametrize("agent", ["advisor", "printer"])
def test_repeated_chat_request_is_not_run_again(market, agent):
    run = market.chat(agent, TEXT, user=USER)
    assert run.charged
    market.run()
    erase_customer(market.services, USER)
    assert run.platform.send_request(run.request).error_code == "ERASED"
    assert market.app.execution_count == 1


def test_erasure_is_refused_while_orders_are_open_or_undelivered(market, api):
    ended, waiting = place_order(market, user=USER), place_order(market, "design", user=USER)
    market.run()
    market.relay_replies.append(HttpReply(401, b""))
    undelivered = place_order(market, user=USER)
    market.run()
    queued = place_order(market, user=USER)
    response = api.delete(f"/api/customers/{USER}")
    assert (response.status_code, set(response.json()["orders"])) == (
        409,
        {waiting.id, undelivered.id, queued.id},
    )
    assert waiting.id in response.json()["message"]
    assert api.get(f"/api/orders/{ended.id}").status_code == 200


def test_erasure_is_refused_for_a_queued_order_behind_a_page_of_newer_ones(market, api, monkeypatch):
    monkeypatch.setattr(order_search, "_WORKING_PAGE_SIZE", 2)
    queued = place_order(market, user=USER, account=ACCOUNT)
    binding.unbind_account(market.services, ACCOUNT)
    for _ in range(5):
        place_order(market)
    assert api.delete(f"/api/customers/{quote(ACCOUNT, safe='')}").json()["orders"] == [queued.id]


def test_erasure_deletes_notifications_from_a_bots_backlog():
    url, sent_bodies, refusals = "https://bot.test/send", [], []
    market = create_market(create_supplier(notify=[WeCom(key="group")]), group=url)
    market.http.receivers[url] = lambda _, body, __: (
        sent_bodies.append(body) or HttpReply(200, b'{"errcode":0}')
    )
    for _ in range(25):  # exceeds the bot's burst
        place_order(market, "design")
    market.run(seconds=0.1)
    erased, kept = place_order(market, "design", user=USER, text="白驼山"), place_order(market, "design")
    market.run(seconds=0.1)
    erased.cancel()
    assert "白驼山" in next(item.body for key, item in market.table.items.items() if key.startswith("bot#"))
    erase_customer(market.services, USER)
    assert "白驼山".encode() not in dump_data(market.table, market.bucket)
    market.run(minutes=10)
    assert kept.id.encode() in b"".join(sent_bodies) and erased.id.encode() not in b"".join(sent_bodies)

    def erase_during_send(*request):
        with pytest.raises(Unavailable, match="is being sent") as refusal:
            erase_customer(market.services, USER)
        refusals.append(refusal)
        return HttpReply(200, b'{"errcode":0}')

    market.http.receivers[url] = erase_during_send
    place_order(market, "design", user=USER).cancel()
    market.run(minutes=1)
    assert refusals


def test_erasing_an_account_spares_its_users_other_account(market):
    kept = place_order(market, user=USER, account="other", text="另一家", note="attach")
    place_order(market, user=USER, account=ACCOUNT, text=TEXT, note="attach")
    market.run()
    assert erase_customer(market.services, ACCOUNT)["order_count"] == 1
    data = dump_data(market.table, market.bucket)
    assert kept.state == "completed" and "proof 另一家".encode() in data and TEXT.encode() not in data
    assert binding.list_bound_users(market.services, "other") == [USER]


@pytest.mark.parametrize("customer_id", [USER, ACCOUNT])
def test_only_delivered_files_outlive_their_order_and_are_still_erased(market, customer_id):
    place_order(market, user=USER, account=ACCOUNT, text="x", note="attach")
    market.run(days=89)
    assert {b"scan x", b"proof x"} <= set(market.bucket.objects.values())
    market.run(days=300)
    assert list(market.bucket.objects.values()) == [b"proof x"]
    erase_customer(market.services, customer_id)
    assert not market.bucket.objects and USER.encode() not in dump_data(market.table, market.bucket)


def test_files_of_a_cancelled_order_expire(market):
    order = place_order(market, "design")
    store_file(market.services, OrderRepository(market.services).get(order.id), "身份证.txt", b"110101")
    order.cancel()
    market.run(days=400)
    assert not market.bucket.objects and not [key for key in market.table.items if key.startswith("file#")]


@pytest.mark.parametrize("customer_id", [USER, ACCOUNT])
def test_repeating_an_interrupted_erasure_finishes_it(market, customer_id):
    class FailingPort:
        def __init__(self, port):
            self._port = port

        def __getattr__(self, name):
            if name.startswith(("put", "delete")) and next(write_numbers) >= failing_write:
                raise Unavailable("down")
            return getattr(self._port, name)

    create_history(market)
    for failing_write in itertools.count():
        copy, write_numbers = create_market(market.app), itertools.count()
        copy_data(market, copy)
        ports = {"table": FailingPort(copy.table), "bucket": FailingPort(copy.bucket)}
        try:
            erase_customer(msgspec.structs.replace(copy.services, **ports), customer_id)
            break
        except Unavailable:
            erase_customer(copy.services, customer_id)
        assert find_markers(dump_data(copy.table, copy.bucket)) == [], failing_write
    assert failing_write > 15


def test_no_byte_remains_in_the_data_directory(market, tmp_path):
    create_history(market)
    with open_store(tmp_path) as store:  # stays open, as a running server's does
        copy_data(market, store)
        store.table.delete_expired(0)  # also builds the n-gram index

        def read_files():
            return b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())

        assert find_markers(read_files()) == list(MARKERS)
        erase_customer(msgspec.structs.replace(market.services, table=store.table, bucket=store.bucket), USER)
        assert find_markers(read_files()) == []


def test_no_byte_remains_in_the_emulated_stack(market, stack):
    create_history(market)
    services = bootstrap.build_services(stack.variables)
    copy_data(market, services)
    assert find_markers(dump_data(services.table, services.bucket)) == list(MARKERS)
    erase_customer(services, ACCOUNT)
    assert find_markers(dump_data(services.table, services.bucket)) == []


def test_desk_erases_only_after_confirmation(market, sign_in):
    order, browser = place_order(market, "design", user=USER, name=NAME), sign_in()
    path = f"/desk/customers/erase?id={USER}"
    page = browser.get(path).text
    assert "现在不能删除" in page and order.id in page and "永久删除</button>" not in page
    order.cancel()
    fields = get_hidden_fields(browser.get(path))
    for incomplete_form in (fields, {"confirm": "on"}):
        assert browser.post(path, data=incomplete_form).status_code == 422
    assert NAME in browser.get("/desk/customers").text
    page = browser.post(path, data=fields | {"confirm": "on"}).text
    assert "已删除" in page and NAME not in page
