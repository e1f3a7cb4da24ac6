"""The built streaming function, started through its exec wrapper as Lambda would start it."""

import json
import os
import subprocess
import uuid

import pytest

from tests.slashx.runtime_api import build_proxy_event, run_runtime_api

SERVICE = """
import sys
import threading

from purvey import Button, Reply, Supplier

app = Supplier(name="青禾内容", description="写作", categories=["content"])


@app.chat()
def dictation(chat):
    while line := sys.stdin.readline().strip():
        yield line


@app.chat()
def stuck(chat):
    yield "开头"
    threading.Event().wait()


@app.chat()
def menu(chat):
    return Reply("请选择", buttons=[Button("查物流")])
"""


@pytest.fixture(scope="module")
def runtime_api(artifacts, emulator, tmp_path_factory):
    stack = emulator.create_stack(f"stream-{uuid.uuid4().hex[:8]}")
    stack.set_secrets({"SLASHX_BOT_TOKEN": "token"})
    service_directory = tmp_path_factory.mktemp("service")
    (service_directory / "service.py").write_text(SERVICE, encoding="utf-8")
    environ = dict(os.environ)
    stack.configure_environment(environ)
    environ |= artifacts.get_environment("stream")
    environ["PYTHONPATH"] = f"{service_directory}{os.pathsep}{environ['PYTHONPATH']}"
    with run_runtime_api() as api:
        environ["AWS_LAMBDA_RUNTIME_API"] = api.address
        command = artifacts.get_command("stream")
        with subprocess.Popen(
            command, cwd=artifacts.get_task_root("stream"), env=environ, stdin=subprocess.PIPE, bufsize=0
        ) as process:
            api.send_stdin_line = lambda text: process.stdin.write(f"{text}\n".encode())
            yield api
            process.kill()


def send_chat(runtime_api, agent, token="token", timeout_seconds=60):
    request = {"runId": str(uuid.uuid4()), "client": {"capabilities": ["stream"]}, "input": {"text": "你好"}}
    event = build_proxy_event(agent, json.dumps(request).encode(), {"authorization": f"Bearer {token}"})
    runtime_api.enqueue_event(event, timeout_seconds)
    return runtime_api.wait_for_post()


def encode_delta_event(text):
    return b'event: delta\ndata: {"messages":[{"content":{"text":%s}}]}\n\n' % json.dumps(text).encode()


def test_each_chunk_reaches_lambda_before_the_next_is_produced(runtime_api):
    posted = send_chat(runtime_api, "dictation")

    assert posted.path == "invocation/request-1/response"
    assert posted.headers["Lambda-Runtime-Function-Response-Mode"] == "streaming"
    assert posted.headers["Content-Type"] == "application/vnd.awslambda.http-integration-response"
    assert posted.headers["Lambda-Runtime-Invocation-Id"] == "invocation-1"
    assert posted.read_prelude() == {
        "statusCode": 200,
        "headers": {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"},
    }
    for chunk in ("春眠", "不觉晓", "处处闻啼鸟"):
        runtime_api.send_stdin_line(chunk)
        assert posted.read_chunk() == encode_delta_event(chunk)
    runtime_api.send_stdin_line("")
    assert posted.read_remaining() == b'event: done\ndata: {"finishReason":"stop"}\n\n'
    assert posted.trailers == {}


@pytest.mark.parametrize(
    ("token", "status", "run_status"), [("token", 200, "success"), ("wrong", 401, "error")]
)
def test_json_and_error_responses_use_the_stream_framing_too(runtime_api, token, status, run_status):
    posted = send_chat(runtime_api, "menu", token)

    assert posted.headers["Lambda-Runtime-Function-Response-Mode"] == "streaming"
    prelude = posted.read_prelude()
    assert prelude["statusCode"] == status
    assert prelude["headers"]["content-type"].startswith("application/json")
    assert json.loads(posted.read_remaining())["runStatus"] == run_status


def test_a_stuck_agent_ends_in_an_error_and_the_next_chat_is_served(runtime_api):
    posted = send_chat(runtime_api, "stuck", timeout_seconds=2)
    posted.read_prelude()

    last_frame = posted.read_remaining().split(b"\n\n")[-2]

    assert last_frame.startswith(b'event: error\ndata: {"error":{"code":"TIMEOUT"')
    assert b"success" in send_chat(runtime_api, "menu").read_remaining()
