"""The data that format 2 stores beside orders is read back with the right values."""

import json

import pytest

from purvey.admin import order_search
from purvey.engine import conversation_service, sales, sales_totals, semaphore
from purvey.engine.repository import OrderRepository
from purvey.orders import limits
from tests.stored import releases
from tests.stored.scenarios import create_conversation
from tests.stored.transfer import FixtureTransfer, list_entries


@pytest.fixture(scope="module")
def transfer(emulator):
    return FixtureTransfer(emulator.create_stack("stored-data"))


@pytest.fixture(scope="module", params=releases.list_fixture_files()[1:], ids=lambda path: path.stem)
def restore_scenario(request, transfer):
    """Returns a scenario's market and client state, from each fixture after format 1's."""
    scenarios = json.loads(request.param.read_bytes())["scenes"]
    return lambda name: (transfer.restore_scenario(scenarios[name]), scenarios[name]["known"])


def list_files(market):
    return sorted(data for key, data in market.bucket.objects.items() if key.startswith("files/"))


def test_a_stored_order_input_is_placed_without_running_the_agent(restore_scenario):
    market, client_state = restore_scenario("order_input_stored_without_its_order")
    run = create_conversation(market, "support").send_request(client_state["message"]).wait()
    assert (run.status, market.chat_count, market.effects) == ("success", 0, ["pay", "post"])
    record = OrderRepository(market.services).get(client_state["order"])
    assert (record.customer.account, "你好" in run.text) == ("会员四", True)


@pytest.mark.parametrize(
    "user_id, conversation_id, expected_values",
    [
        ("user-1", "talk", [{"城市": "杭州"}, None, 3]),
        ("user-1", "other", [{"城市": "杭州"}, None, 1]),
        ("user-2", "talk", [None, None, 1]),
    ],
)
def test_storage_values_are_read_by_their_owner(restore_scenario, user_id, conversation_id, expected_values):
    market, _ = restore_scenario("storage_values")
    run = market.chat("memory", "苏州", user=user_id, conversation_id=conversation_id)
    assert json.loads(run.text) == expected_values


def test_a_waiting_turn_gets_the_operators_reply(restore_scenario):
    market, client_state = restore_scenario("conversation_waiting_for_an_operator")
    (row,) = conversation_service.list_conversations(market.services)["conversations"]
    assert (row["id"], row["status"], row["is_turn_waiting"]) == (
        client_state["conversation"],
        "waiting",
        True,
    )
    run = create_conversation(market, "support").send_request(client_state["message"])
    messages = run.conversation.messages
    assert [(message["role"], message["text"]) for message in messages] == [
        ("customer", "你好"),
        ("agent", "助手"),
        ("customer", "转人工"),
        ("agent", "请稍候。"),
        ("customer", "发票开错了"),
    ]
    assert messages[-1]["attachments"] == [{"name": "发票.pdf", "url": "https://slashx.test/invoice.pdf"}]
    run.conversation.reply("请给我抬头。")
    assert (run.wait().text, market.chat_count) == ("请给我抬头。", 0)
    market.advance(limits.MINUTE)
    assert [row["id"] in str(body) for _, body in market.posts] == [True]


def test_a_pending_reply_is_shown_once_after_the_release(restore_scenario):
    market, client_state = restore_scenario("conversation_released_with_a_pending_reply")
    assert conversation_service.list_conversations(market.services)["conversations"] == []
    (row,) = conversation_service.list_conversations(market.services, include_released=True)["conversations"]
    assert (row["id"], row["status"]) == (client_state["conversation"], "released")
    user = create_conversation(market, "support")
    user.history = list(client_state["history"])
    market.advance(limits.MINUTE)
    assert [user.say("谢谢").text for _ in range(2)] == ["已重开发票。\n\n---\n\n助手", "助手"]


@pytest.mark.parametrize("name", ["storage_values", "conversation_waiting_for_an_operator"])
def test_erasure_finds_a_customers_stored_data(restore_scenario, name):
    market, _ = restore_scenario(name)
    market.erase_customer("user-1")
    assert [key for key in market.table.items if key.startswith(("storage#", "conversation#"))] == []
    assert {entry.collection.partition("#")[0] for entry in list_entries(market.table)} == {"sales"}


def test_sales_and_month_totals(restore_scenario):
    market, client_state = restore_scenario("month_of_sales")
    assert len(sales_totals.summarize_month(market.services, client_state["month"]).segments) == 2
    page = market.list_sales(client_state["month"])
    fields = ("action", "state", "amount_cents", "total_tokens")
    assert [tuple(sale[name] for name in fields) for sale in reversed(page["sales"])] == [
        ("priced", "completed", 9900, None),
        ("priced", "completed", 9900, None),
        ("plain", "failed", None, None),
        ("support", "completed", None, 10),
        ("echo", "completed", None, None),
    ]
    expected_totals = {
        "completed_count": 4,
        "failed_count": 1,
        "cancelled_count": 0,
        "completed_amount_cents": 19800,
        "fee_cents": 594,  # 3 % of each amount
        "unconfirmed_count": 0,
        "unconfirmed_amount_cents": 0,
        "unpriced_count": 2,
        "chat_count": 2,
        "total_tokens": 10,
    }
    assert {name: page["totals"][name] for name in expected_totals} == expected_totals


@pytest.mark.parametrize(
    "query", [{"text": "杭州"}, {"text": "13800138000"}, {"customer_id": "会员五"}], ids=str
)
def test_an_order_is_found_in_the_stored_rows(restore_scenario, transfer, query):
    _, client_state = restore_scenario("month_of_sales")
    records = order_search.find_orders(OrderRepository(transfer.aws_services), **query).records
    assert [record.id for record in records] == [client_state["order"]]


def test_an_interrupted_chats_sale_is_recorded(restore_scenario):
    market, _ = restore_scenario("chat_interrupted")
    first_text_at = market.now()
    market.advance(limits.HOUR)
    (sale,) = sales.iter_sales(market.table, sales.get_china_month(first_text_at))
    assert (sale.kind, sale.action, sale.ended_at, sale.is_confirmed) == (
        "chat",
        "echo",
        first_text_at,
        False,
    )


def test_a_stored_permit_counts_until_its_release_starts_the_stored_waiter(restore_scenario):
    market, client_state = restore_scenario("permit_held_by_a_dead_worker")
    repository, new_order = OrderRepository(market.services), market.order("limited")
    market.advance(1)
    assert market.effects == []
    semaphore.release_dead_permits(repository, ("",))
    assert client_state["waiter"] in [message.body.order_id for *_, message in market.queues.pending]
    market.advance(1)
    assert [repository.get(client_state["waiter"]).state, new_order.state] == ["completed"] * 2


def test_only_a_delivered_file_outlives_its_order_and_erasure_finds_it(restore_scenario):
    market, _ = restore_scenario("delivered_and_undelivered_files")
    assert list_files(market) == [b"delivered", b"discarded"]
    market.advance(limits.RETENTION_SECONDS + limits.DAY)
    assert list_files(market) == [b"delivered"]
    counts = market.erase_customer("会员三")
    assert (counts["order_count"], counts["file_count"], list_files(market)) == (0, 1, [])


def test_an_interrupted_erasure_is_finished_from_its_tombstone(restore_scenario):
    market, client_state = restore_scenario("erasure_interrupted")
    assert market.bucket.objects
    assert (market.erase_customer(client_state["user"])["order_count"], market.bucket.objects) == (1, {})


def test_a_bots_stored_texts_are_sent_after_its_pause(restore_scenario):
    market, _ = restore_scenario("bot_backlog_after_failures")
    market.advance(100)
    assert market.posts == []
    market.advance(limits.HOUR)
    assert [body["text"]["content"] for _, body in market.posts] == ["第二条", "第一条"]
