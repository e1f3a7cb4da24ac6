"""Emulates the SQS event source mappings."""

import asyncio
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from purvey_cli.dev import log_output
from tests.lambda_emulation.functions import Function
from tests.lambda_emulation.messages import InvocationEnded
from tests.lambda_emulation.runtime import Runtime

MAX_CONCURRENT_MESSAGES = 16  # for each queue
_WAIT_SECONDS = 1  # a receive cannot be interrupted, so this is also how long a cancellation may take


class SqsEventSource:
    """Delivers one queue's messages to one function with batch size 1, as template.yaml does."""

    def __init__(self, sqs: Any, queue_url: str, function: Function, runtime: Runtime) -> None:
        self._sqs = sqs
        self._queue_url = queue_url
        self._function = function
        self._runtime = runtime
        self._slots = asyncio.Semaphore(MAX_CONCURRENT_MESSAGES)

    async def poll_queue(self) -> None:
        """Runs until it is cancelled."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                await self._slots.acquire()
                if message := await self._receive_message():
                    tasks.create_task(self._handle_message(message))
                else:
                    self._slots.release()

    async def _receive_message(self) -> dict[str, Any] | None:
        if not self._runtime.is_serving:
            await asyncio.sleep(0.1)
            return None
        received = await self._call_sqs(
            "receive_message", WaitTimeSeconds=_WAIT_SECONDS, MessageSystemAttributeNames=["All"]
        )
        return next(iter(received.get("Messages", [])), None)

    async def _handle_message(self, message: dict[str, Any]) -> None:
        record = {
            "messageId": message["MessageId"],
            "receiptHandle": message["ReceiptHandle"],
            "body": message["Body"],
            "attributes": message.get("Attributes", {}),
            "messageAttributes": {},
            "eventSource": "aws:sqs",
            "eventSourceARN": "arn:aws:sqs:us-east-1:" + ":".join(self._queue_url.split("/")[-2:]),
        }
        try:
            async for reply in self._runtime.invoke_function(self._function, {"Records": [record]}):
                # A failed message is redelivered after its visibility timeout.
                if isinstance(reply, InvocationEnded) and not (
                    reply.error or (reply.result or {}).get("batchItemFailures")
                ):
                    await self._call_sqs("delete_message", ReceiptHandle=message["ReceiptHandle"])
        finally:
            self._slots.release()

    async def _call_sqs(self, operation: str, **arguments: Any) -> Any:
        try:
            return await asyncio.to_thread(
                getattr(self._sqs, operation), QueueUrl=self._queue_url, **arguments
            )
        except (BotoCoreError, ClientError) as error:
            log_output.write_line(f"The emulator failed on {operation}: {error}", "red")
            await asyncio.sleep(_WAIT_SECONDS)
            return {}
