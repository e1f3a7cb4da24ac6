"""What a chat sends to AWS before its first chunk."""

import json
import os
import time

import msgspec
import pytest

from purvey import Supplier, bootstrap
from purvey.engine.services import Invocation
from purvey.markets.slashx import handler
from purvey.persistence.aws import dynamodb
from purvey.testing.chat import RecordingResponseWriter


@pytest.fixture
def send_message(active_stack, monkeypatch):
    """Returns the response's body, and the table operations that preceded its first byte."""
    app, operations = Supplier(name="客服", description="客服", categories=["support"]), []

    @app.chat()
    def support(chat):
        yield chat.transfer_to_operator() if chat.text == "转人工" else "hello"

    services = bootstrap.build_services(os.environ)
    services = msgspec.structs.replace(services, load_app=lambda: app, queues=None, bucket=None)
    call_operation = dynamodb.call_operation

    def record_operation(clients, service, operation, **request):
        operations.append(operation)
        return call_operation(clients, service, operation, **request)

    monkeypatch.setattr(dynamodb, "call_operation", record_operation)
    monkeypatch.setattr(handler, "authenticate_request", lambda *_: None)  # the secret is cached
    monkeypatch.setattr("purvey.engine.conversations.enqueue_notification", lambda *_: None)

    class Writer(RecordingResponseWriter):
        def write(self, data):
            if not self.chunks:
                self.operations = list(operations)
            super().write(data)

    def send_to_agent(text, conversation_id):
        request = {
            "userId": "u1",
            "conversationId": conversation_id,
            "client": {"capabilities": ["stream"]},
            "input": {"text": text},
            "extensions": {"slashxAsync": {}},
        }
        writer, body = Writer(), json.dumps(request).encode()
        operations.clear()
        handler.handle_request(
            services, "POST", "/slashx/support", {}, body, Invocation(time.time() + 60), writer
        )
        return b"".join(writer.chunks), writer.operations

    return send_to_agent


def test_one_call_acquires_the_run_and_finds_a_transfer(send_message):
    send_message("转人工", "transferred")
    body, operations = send_message("你好", "plain")
    assert b"hello" in body and operations == ["transact_write_items"]
    assert json.loads(send_message("你好", "transferred")[0])["runStatus"] == "running"
