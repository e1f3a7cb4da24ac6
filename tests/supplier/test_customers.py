"""`order.customer`, `chat.customer` and the two `storage` objects."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest.mock import Mock

import msgspec
import pytest
from pydantic import BaseModel

from purvey import Chat, Order
from purvey.admin import erasure
from purvey.engine.ports import Unconfirmed
from purvey.supplier.customer import MAX_KEY_LENGTH, MAX_VALUE_BYTES
from purvey.supplier.errors import PurveyError
from purvey.testing import Market
from tests.sample_supplier import STEPS, create_empty_supplier

USER = "u_on_both_markets"


class Count(BaseModel):
    count: int = 0


class SampleSupplier:
    """Runs any function as a chat agent or as an action with steps."""

    def __init__(self):
        app = create_empty_supplier()

        @app.action(title="计数", risk="high", amount=500, **STEPS)
        def job(order: Order, input: Count) -> Count:
            return Count(count=self._action(order))

        @job.chat(name="seller")
        def extract_count(chat: Chat) -> Count:
            return Count()

        @app.chat()
        def agent(chat: Chat) -> str:
            self._result = self._agent(chat)
            return "好"

        self._action = lambda order: 0
        self.market = Market(app)

    def run_chat(self, function, **options):
        self._agent = function
        run = self.market.chat("agent", "你好", **options)
        assert run.status == "success"
        return self._result

    def run_order(self, function, *, crash_in=None, **options):
        self._action = function
        order = self.market.order("job", **options)
        self.market.run(crash_in=crash_in)
        return order


@pytest.fixture
def sample_supplier():
    return SampleSupplier()


def read_both(chat):
    return chat.customer.storage.get("name"), chat.storage.get("name")


def write_both(chat):
    chat.customer.storage.set("name", "13912345678")
    chat.storage.set("name", ["13912345678"])


def test_values_belong_to_one_customer_conversation_and_market(sample_supplier):
    sample_supplier.run_chat(write_both, user=USER, conversation_id="1")
    assert sample_supplier.run_chat(read_both, user=USER, conversation_id="1") == (
        "13912345678",
        ["13912345678"],
    )
    assert sample_supplier.run_chat(read_both, user=USER, conversation_id="2") == ("13912345678", None)
    assert sample_supplier.run_chat(read_both, user="b", conversation_id="1") == (None, None)
    assert sample_supplier.run_order(
        lambda order: order.customer.storage.get("name", 7), user=USER
    ).output == {"count": 7}
    sample_supplier.run_chat(lambda chat: chat.customer.storage.delete("name"), user=USER)
    assert sample_supplier.run_chat(read_both, user=USER) == (None, None)


def test_a_request_without_a_user_id_has_no_customer_data(sample_supplier):
    def use_customer(chat):
        return chat.customer.user_id, chat.customer.storage.increment("n"), chat.customer.list_orders()

    assert sample_supplier.market.chat("seller", "买", user="", conversation_id="1").status == "success"
    for user in ("", "", "conversation:1"):
        assert sample_supplier.run_chat(use_customer, user=user, conversation_id="1") == (None, 1, [])


def test_list_orders_returns_the_customers_own_orders_newest_first(sample_supplier):
    first_id = sample_supplier.market.chat("seller", "买", user=USER, wait=False).order_id
    sample_supplier.market.run()
    sample_supplier.run_order(lambda order: 0, user=USER)  # the same id on Relay
    sample_supplier.market.chat("seller", "买", user="b")
    sample_supplier.market.chat("seller", "买", user=USER, wait=False)
    newest, oldest = sample_supplier.run_chat(lambda chat: chat.customer.list_orders(2), user=USER)
    assert (oldest.id, oldest.action, oldest.state) == (first_id, "job", "completed")
    assert (oldest.amount_cents, oldest.output, newest.output) == (500, {"count": 0}, None)
    assert newest.created_at > oldest.created_at


def test_concurrent_increments_are_exact(sample_supplier):
    def increment_in_threads(chat):
        with ThreadPoolExecutor(8) as pool:
            return sorted(pool.map(lambda _: chat.storage.increment("n"), range(100)))

    get_item = sample_supplier.market.table.get
    # Yields between the read and the write, so that they conflict.
    sample_supplier.market.table.get = lambda key: (get_item(key), time.sleep(0.0001))[0]
    assert sample_supplier.run_chat(increment_in_threads) == list(range(1, 101))


def test_a_lost_write_response_counts_once(sample_supplier):
    def increment_with_lost_response(chat):
        put_item = sample_supplier.market.table.put

        def put_and_fail(item, **options):
            put_item(item, **options)
            del sample_supplier.market.table.put
            chat.customer.storage.increment("n", 10)  # hides the version of the lost write
            raise Unconfirmed

        sample_supplier.market.table.put = put_and_fail
        return chat.customer.storage.increment("n"), chat.customer.storage.get("n")

    assert sample_supplier.run_chat(increment_with_lost_response) == (1, 11)


@pytest.mark.parametrize("amounts", [[3, 5, 3, 5], [3, 5, 5, 3], [1, 1, 3, 5]])
def test_a_repeated_step_counts_once(sample_supplier, amounts):
    def add_points(order):
        storage = order.customer.storage
        order.step(
            "add", lambda: [storage.set("n", 0), *(storage.increment("n", amounts.pop(0)) for _ in "ab")]
        )
        return storage.get("n")

    assert (sample_supplier.run_order(add_points, crash_in="add").output, amounts) == ({"count": 8}, [])


def test_a_replay_sees_what_the_first_execution_saw_and_writes_nothing(sample_supplier):
    observations = []

    def sleep_between_reads(order):
        storage = order.customer.storage
        observations.append((storage.get("tier"), storage.increment("n"), len(order.customer.list_orders())))
        storage.set("tier", 1)
        order.sleep("pause", timedelta(minutes=30))
        assert order.results == {}
        return storage.get("tier")

    sample_supplier._action = sleep_between_reads
    order = sample_supplier.market.order("job")
    sample_supplier.market.run(minutes=1)
    sample_supplier._action = lambda order: order.customer.storage.set("tier", 2) or 0
    sample_supplier.market.order("job")
    sample_supplier.market.run(minutes=1)
    sample_supplier._action = sleep_between_reads
    sample_supplier.market.run()
    assert (observations, order.output) == ([(None, 1, 1)] * 2, {"count": 2})


def test_values_expire_after_their_last_use(sample_supplier):
    sample_supplier.run_chat(write_both, conversation_id="1")
    for days, expected in (
        (89, [True, True]),
        (89, [True, True]),
        (364, [True, False]),
        (396, [False, False]),
    ):
        sample_supplier.market.run(days=days)
        assert list(map(bool, sample_supplier.run_chat(read_both, conversation_id="1"))) == expected


def test_limits_and_invalid_arguments(sample_supplier):
    def use_limits(chat):
        storage, key = chat.storage, "键" * MAX_KEY_LENGTH
        storage.set(key, text := "x" * (MAX_VALUE_BYTES - 2))
        for call, message in (
            (lambda: storage.set(key, text + "x"), "over the limit of 65,536"),
            (lambda: storage.set(key, float("nan")), "not JSON"),
            (lambda: storage.get(key + "键"), "1 to 200 characters"),
            (lambda: storage.increment(key), "holds a str"),
            (lambda: storage.increment("n", "1"), "amount must be"),
            (lambda: chat.customer.list_orders(101), "from 1 to 100"),
        ):
            with pytest.raises(PurveyError, match=message):
                call()
        return storage.get(key) == text

    assert sample_supplier.run_chat(use_limits)


def test_erasure_covers_storage_values_and_their_receipts(sample_supplier):
    def list_storage_rows():
        return [row for row in sample_supplier.market.table.iter_rows() if "storage#" in repr(row)]

    sample_supplier.run_chat(write_both, user="b", conversation_id="1")
    other_rows = list_storage_rows()
    sample_supplier.run_chat(write_both, user=USER)
    sample_supplier.run_order(lambda order: order.customer.storage.increment("n"), user=USER)
    erasure.erase_customer(
        sample_supplier.market.services, erasure.plan_erasure(sample_supplier.market.services, USER)
    )
    assert list_storage_rows() == other_rows != []


def test_a_chat_that_uses_no_storage_makes_one_table_call_before_its_agent(sample_supplier):
    table = Mock(wraps=sample_supplier.market.table)
    sample_supplier.market.services = msgspec.structs.replace(sample_supplier.market.services, table=table)
    assert sample_supplier.run_chat(lambda chat: len(table.method_calls)) == 1


def test_market_sends_images_files_and_a_user(sample_supplier, tmp_path):
    (path := tmp_path / "报价.pdf").write_bytes(b"%PDF")
    chat = sample_supplier.run_chat(
        lambda chat: chat, images=["https://files.test/a.jpg", b"png"], files=[path, ("语音.mp3", b"mp3")]
    )
    assert (chat.images[0].url, chat.images[0].mime) == ("https://files.test/a.jpg", "image/jpeg")
    assert [media.data() for media in (chat.images[1], *chat.attachments, *chat.audio)] == [
        b"png",
        b"%PDF",
        b"mp3",
    ]
    orders = [
        sample_supplier.run_order(lambda order: order.customer.storage.increment("n"), user=user)
        for user in ("张三", "李四", "张三")
    ]
    assert [order.output["count"] for order in orders] == [1, 1, 2]
    assert orders[0].user_id == orders[2].record.customer.user
