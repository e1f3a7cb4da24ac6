"""A sample supplier with operator-handled actions, and its admin app under an API Gateway stage path."""

import asyncio
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import date, timedelta
from typing import Literal

import httpx
import uvicorn
from pydantic import BaseModel, Field

from purvey import Chat, File, Order, Personal, Supplier
from purvey.admin.asgi import create_admin_app
from purvey.admin.operators import build_operator_entry
from purvey.backends import Desk
from purvey.engine.services import Invocation
from purvey.markets.relay.binding import issue_code, unbind_account
from purvey.testing import Market

KEYS = {"小王": "pvk_wang", "小李": "pvk_li"}
SECRETS = {
    "SESSION_KEY": "session-key",
    **dict(build_operator_entry(name, key) for name, key in KEYS.items()),
}
STAGE = "/live"
PHONE = "13800138000"


class Need(BaseModel):
    brief: str = Field(title="需求")
    budget_cents: int | None = Field(None, title="预算（分）")
    phone: Personal[str] = Field(PHONE, title="电话")


class Quote(BaseModel):
    plan: str = Field(title="方案说明")
    level: Literal["标准", "加急"] = Field("标准", title="档次")
    deposit_cents: int | None = Field(None, title="定金（分）")


class Design(BaseModel):
    note: str = Field(title="交付说明")
    finished_on: date | None = Field(None, title="完成日期")
    source: File | None = Field(None, title="源文件")


class Text(BaseModel):
    text: str = Field(title="正文")


def create_supplier(by=None, notify=()):
    app = Supplier(name="青禾设计", description="设计与翻译", categories=["content"], notify=notify)
    options = {"risk": "medium", "timeout": timedelta(days=2), "by": by or Desk(), "rehearsal": "same"}
    app.add_action(
        "design", title="品牌设计", mode="async_multi", input=Need, proposal=Quote, output=Design, **options
    )
    translate = app.add_action(
        "translate", title="人工翻译", mode="async", input=Text, output=Text, **options
    )
    app.published = []

    @translate.chat(name="translator")
    def extract_text(chat: Chat) -> Text:
        return Text(text=chat.text)

    @app.action(title="发布文章", mode="async", risk="high", timeout=timedelta(hours=2), steps=True)
    def publish(order: Order, article: Text) -> Text:
        return Text(text=order.once("publish", lambda: app.published.append(article.text) or "文章-1"))

    return app


def create_market(app=None, **secrets):
    return Market(app or create_supplier(), SECRETS | secrets)


def create_gateway_app(services, base_url=f"https://supplier.test{STAGE}"):
    admin_app = create_admin_app(services, issue_code=issue_code, unbind=unbind_account)

    async def handle_request(scope, receive, send):
        assert scope["path"].startswith(STAGE + "/"), f"Path {scope['path']} lacks the stage prefix {STAGE}"
        invocation = Invocation(services.clock.now() + 29, base_url)
        inner = {**scope, "path": scope["path"].removeprefix(STAGE), "purvey.invocation": invocation}
        await admin_app(inner, receive, send)

    return handle_request


@contextmanager
def serve_admin_app(services):
    """Serve the admin app on a loopback port and yield its base URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
        config = uvicorn.Config(
            create_gateway_app(services, origin + STAGE), lifespan="off", log_config=None, ws="none"
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        while not server.started and thread.is_alive():
            time.sleep(0.01)
        try:
            yield origin + STAGE
        finally:
            server.should_exit = True
            thread.join()


def create_client(app, headers):
    async def call_app(request):
        response = await httpx.ASGITransport(app).handle_async_request(request)
        return httpx.Response(response.status_code, headers=response.headers, content=await response.aread())

    def send_request(request):
        with ThreadPoolExecutor(1) as thread:  # Playwright may be running an event loop in this thread
            return thread.submit(asyncio.run, call_app(request)).result()

    base_url = f"https://supplier.test{STAGE}"
    return httpx.Client(
        transport=httpx.MockTransport(send_request), base_url=base_url, headers=headers, follow_redirects=True
    )
