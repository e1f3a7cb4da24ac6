"""A supplier that accepts any input. Each route method returns the rejection message, or None."""

import html
import json
import re
from datetime import timedelta
from typing import Any

from pydantic import BaseModel

from purvey import Supplier
from purvey.backends import Desk
from purvey.markets.relay import handler, signature
from purvey.markets.slashx import handler as slashx
from purvey.testing.chat import RecordingResponseWriter
from tests.admin.html_form import get_hidden_fields
from tests.admin.sample_supplier import KEYS, create_client, create_gateway_app, create_market


class Payload(BaseModel):
    text: str = ""
    free: Any = None
    words: list[str] = []
    groups: dict[str, list[str]] = {}


def encode_compact(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def build_nested_list(levels, value=0):
    for _ in range(levels):
        value = [value]
    return value


class SampleSupplier:
    """`handler` implements the actions "job" and "gather"."""

    def __init__(self, handler=lambda order, payload: payload):
        self.received_chats = []
        self.app = app = Supplier("小店", "什么都接", ["content"])
        action_options = {"title": "办事", "risk": "medium", "input": Payload, "output": Payload}
        async_options = {**action_options, "timeout": timedelta(days=1)}
        job = app.action(name="job", mode="async", steps=True, **async_options)(handler)
        job.chat(name="job")(lambda chat: {"text": chat.text, **chat.extensions})
        app.action(name="gather", mode="async_multi", proposal=Payload, **async_options)(handler)
        app.add_action("by_hand", mode="async", by=Desk(), **async_options)
        app.add_action("quoted", mode="async_multi", proposal=Payload, by=Desk(), **async_options)
        app.chat("listen")(lambda chat: self.received_chats.append(chat) or "好")
        self.market = create_market(app)
        desk = create_gateway_app(self.market.services)
        self.api_client = create_client(desk, {"authorization": f"Bearer {KEYS['小王']}"})
        self.browser = create_client(desk, {"accept-language": "en"})

    def build_envelope(self, input, action="job"):
        order_id = f"ord_01{self.market.services.generate_token(10)}"
        head = {"type": "action.invoke", "rsp": "1.0", "issued_at": int(self.market.clock.now())}
        ids = {"order_id": order_id, "idempotency_key": order_id, "user": {"relay_uid": "u_customer1"}}
        return head | ids | {"action": action, "manifest_version": 1, "input": input}

    def send_relay(self, body):
        market = self.market
        header = signature.sign_body(market.secrets["RELAY_SECRET"], body, int(market.clock.now()))
        reply = handler.handle_request(market.services, body, header, market.invocation())
        response = json.loads(reply.body)
        assert reply.status == 200
        if response["status"] == "failed":
            assert response["error"]["code"] == "invalid_input"
            return response["error"]["message"]
        market.run()
        assert market.callbacks[-1]["type"] == "completed"
        return None

    def send_slashx(self, body, agent="listen"):
        market, recorder = self.market, RecordingResponseWriter()
        headers = {"authorization": f"Bearer {market.secrets['SLASHX_BOT_TOKEN']}"}
        slashx.handle_request(
            market.services, "POST", f"/slashx/{agent}", headers, body, market.invocation(), recorder
        )
        response = json.loads(b"".join(recorder.chunks))
        assert recorder.status in (200, 400, 413)
        return None if response["runStatus"] == "success" else response["error"]["message"]

    def run_action(self, action="job"):
        """Return the rejection that the order's timeline records, or None."""
        order = self.market.order(action)
        self.market.run()
        crashes = [entry.detail for entry in order.record.timeline if entry.event_type == "crashed"]
        assert crashes or order.state in ("completed", "proposing")
        return crashes[-1] if crashes else None

    def post_api(self, order, operation, body):
        before = order.record.revision
        content = body if isinstance(body, bytes) else encode_compact(body)
        reply = self.api_client.post(f"/api/orders/{order.id}/{operation}", content=content)
        assert reply.status_code in (200, 409, 422)
        assert reply.is_success == (order.record.revision > before)
        return None if reply.is_success else reply.json()["message"]

    def get_page(self, path):
        if not self.browser.cookies:
            sign_in = get_hidden_fields(self.browser.get("/desk")) | {"key": KEYS["小王"]}
            self.browser.post("/desk/sign-in", data=sign_in)
        return self.browser.get(path).raise_for_status()

    def submit_form(self, order, operation, form_fields, files=None):
        before, path = order.record.revision, f"/desk/orders/{order.id}/{operation}"
        data = get_hidden_fields(self.get_page(path)) | form_fields
        files = files or {"unused": ("", b"")}  # as a browser sends it: multipart
        page = self.browser.post(path.partition("?")[0], data=data, files=files)
        assert page.status_code in (200, 409, 422)
        assert page.is_success == (order.record.revision > before)
        visible_text = re.sub(r"(?s)<textarea.*?</textarea>|<p [^>]*hidden>.*?</p>|<[^>]*>", " ", page.text)
        return None if page.is_success else " ".join(html.unescape(visible_text).split())
