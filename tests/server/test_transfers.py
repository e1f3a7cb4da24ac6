from concurrent.futures import ThreadPoolExecutor

from purvey.testing.fake_slashx import FakeSlashX
from tests.dev.fixtures import wait_until
from tests.server.fixtures import OPERATOR_HEADERS, SECRETS, create_server_starter

SERVICE = """
from pydantic import BaseModel
from purvey import Order, Supplier

app = Supplier(name="客服", description="客服", categories=["support"])

class Text(BaseModel):
    text: str

@app.action(title="印名片", risk="medium", needs_account=False)
def print_cards(order: Order, request: Text) -> Text:
    return Text(text=f"已印：{request.text}")

@app.chat()
async def support(chat):
    if chat.text == "转人工":
        return chat.transfer_to_operator()
    return chat.create_order(print_cards, Text(text=chat.text))
"""


def test_a_chat_is_transferred_answered_released_and_orders(tmp_path):
    (tmp_path / "service.py").write_text(SERVICE, encoding="utf-8")
    with create_server_starter(tmp_path) as start_server, ThreadPoolExecutor() as executor:
        server = start_server()
        user = FakeSlashX(server.http, f"{server.url}/slashx/support", SECRETS["SLASHX_BOT_TOKEN"])
        long_run = user.say("转人工").say("在吗", wait=False)
        path = f"/api/conversations/{long_run.order_id}"
        server.http.post(f"{path}/reply", json={"text": "在的"}, headers=OPERATOR_HEADERS)
        assert long_run.poll().text == "在的"

        user.long_runs = False
        inline_run = executor.submit(user.say, "发票开错了")
        wait_until(lambda: server.http.get(path, headers=OPERATOR_HEADERS).json()["is_turn_waiting"])
        server.http.post(f"{path}/reply", json={"text": "已重开"}, headers=OPERATOR_HEADERS)
        assert inline_run.result().text == "已重开"

        server.http.post(f"{path}/release", headers=OPERATOR_HEADERS)
        assert "已印：王芳" in user.say("王芳").text
        assert "ERROR" not in server.log
