"""A supplier that records its side effects in a file, and waits for files that the tests create."""

import asyncio
import os
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import httpx
from pydantic import BaseModel

from purvey import Supplier

app = Supplier(name="印刷店", description="测试", categories=["content"])
STEPS = {"title": "服务", "mode": "async", "risk": "medium", "timeout": timedelta(days=1), "steps": True}
shared_client = httpx.AsyncClient(trust_env=False)


class Text(BaseModel):
    text: str = ""


def record_effect(name):
    with Path("effects.txt").open("a") as effects:
        effects.write(f"{name} {os.getpid()}\n")


def block_until_file_exists(effect, name):
    record_effect(effect)
    while not Path(name).exists():
        time.sleep(0.02)


@app.action(**STEPS)
def pay_invoice(order, request: Text) -> Text:
    url = order.step("attach", lambda: order.attach("发票.txt", "发票内容".encode()).url)
    order.wait("approval", lambda: Path("approved").exists() or None, every=timedelta(seconds=1))
    order.once("pay", lambda: record_effect("pay"))
    return Text(text=f"{len(request.text)} {url}")


@app.action(**STEPS)
def block_in_step(order, gate: Text) -> Text:
    order.step("block", lambda: block_until_file_exists(order.id, gate.text))
    order.once("pay", lambda: record_effect(f"pay-{order.id}"))
    return gate


@app.action(**STEPS)
def block_in_once(order, gate: Text) -> Text:
    order.once("block", lambda: block_until_file_exists(order.id, gate.text))
    return gate


@app.action(max_concurrent_orders=1, **STEPS)
def block_after_once(order, gate: Text) -> Text:
    order.once("pay", lambda: record_effect(f"pay-{order.id}"))
    block_until_file_exists(order.id, gate.text)
    return gate


@app.action(**STEPS)
def run_subprocess(order, _: Text) -> Text:
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    Path("subprocess.pid").write_text(str(child.pid))
    block_until_file_exists(order.id, "never")


@app.action(**STEPS)
def echo_text(order, request: Text) -> Text:
    order.step("prepare", lambda: 1)
    return Text(text=order.once("echo", lambda: request.text))


@app.action(**STEPS)
def exit_in_step(order, request: Text) -> Text:
    order.step("exit", lambda: (record_effect(order.id), os._exit(1)))


@app.action(**STEPS)
def raise_error(order, request: Text) -> Text:
    raise ValueError(request.text)


@app.action(title="调用", mode="async", risk="medium", timeout=timedelta(hours=1))
async def call_api(order, url: Text) -> Text:
    return Text(text=str((await shared_client.get(url.text)).status_code))


@app.action(title="进程", readonly=True)
def describe_process(order, request: Text) -> Text:
    if request.text == "exit":
        os._exit(1)
    if request.text == "hold the GIL":
        record_effect(order.id)
        sum(range(10**12))
    return Text(text=f"{os.getpid()} {hash('seed')} {order.attach('a.txt', b'a').url}")


@app.chat()
async def call_api_in_chat(chat):
    return str((await shared_client.get(chat.text)).status_code)


@app.chat()
async def stream_until_gate(chat):
    try:
        yield "前半"
        while not Path(chat.text).exists():
            await asyncio.sleep(0.1)
        yield "后半"
    finally:
        record_effect(f"closed-{chat.text}")
