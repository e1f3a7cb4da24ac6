"""`order.request_input` and storage on `purvey serve`, where the desk and the code are other processes."""

from concurrent.futures import ThreadPoolExecutor

from purvey.testing.fake_slashx import FakeSlashX
from tests.dev.fixtures import wait_until
from tests.server.fixtures import OPERATOR_HEADERS, SECRETS

SERVICE = """
from datetime import timedelta
from pydantic import BaseModel
from purvey import Supplier

app = Supplier(name="印刷店", description="测试", categories=["content"])

class Text(BaseModel):
    text: str

@app.action(title="服务", mode="async", risk="medium", timeout=timedelta(days=1), steps=True)
def print_cards(order, cards: Text) -> Text:
    count = order.customer.storage.increment("orders")
    review = order.request_input("review", Text)
    return Text(text=f"{review.text} {count} {len(order.customer.list_orders())}")

@app.chat()
async def counter(chat):
    return str(chat.customer.storage.increment("visits"))
"""


def test_input_survives_a_restart_and_concurrent_chats_count_exactly(start_server, tmp_path):
    (tmp_path / "service.py").write_text(SERVICE, encoding="utf-8")
    server = start_server()
    order = server.place_order("print_cards")
    wait_until(lambda: server.read_order(order)["input_request"])
    server.stop_server()
    server = start_server()
    server.http.post(
        f"/api/orders/{order.id}/submit_input",
        json={"name": "review", "data": {"text": "可以"}},
        headers=OPERATOR_HEADERS,
    ).raise_for_status()
    assert wait_until(lambda: server.read_order(order)["output"]) == {"text": "可以 1 1"}

    def count_visit(_):
        slashx = FakeSlashX(server.http, f"{server.url}/slashx/counter", SECRETS["SLASHX_BOT_TOKEN"])
        return int(slashx.say("你好").text)

    with ThreadPoolExecutor(20) as pool:
        assert sorted(pool.map(count_visit, range(40))) == list(range(1, 41))
