"""The supervisor's client in a process with fibers, whose calls travel in batches on one connection."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from purvey.hosts.server.channel import Channel, encode_message
from purvey.hosts.server.client import SupervisorClient
from purvey.hosts.server.fibers import Fiber, get_current_fiber


class BatchClient(SupervisorClient, asyncio.Protocol):
    """Other threads use `connections`. `on_message` receives what the supervisor sends unasked."""

    def __init__(
        self,
        batch_connection: Channel,
        connections: Sequence[Channel],
        on_disconnect: Callable[[], object],
        on_message: Callable[[Any], object] = lambda _: None,
    ) -> None:
        super().__init__(connections, on_disconnect)
        self._batch_connection = batch_connection
        self._on_message = on_message
        self._unsent_calls: list[tuple[int, str, tuple[object, ...]]] = []
        self._waiting_fibers: dict[int, Fiber] = {}

    async def connect(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._transport, _ = await self._loop.connect_accepted_socket(
            lambda: self, self._batch_connection.socket
        )

    def call_method(self, method: str, *arguments: object, expects_reply: bool = True) -> Any:
        if (fiber := get_current_fiber()) is None:
            return super().call_method(method, *arguments, expects_reply=expects_reply)
        self.add_call(id(fiber), method, arguments)
        if not expects_reply:
            return None
        self._waiting_fibers[id(fiber)] = fiber
        if isinstance(reply := fiber.suspend(), Exception):
            raise reply
        return reply

    def add_call(self, call_id: int, method: str, arguments: tuple[object, ...]) -> None:
        """Call this on the event loop. The batch is sent when every fiber that can run has run."""
        if not self._unsent_calls:
            self._loop.call_soon(self._send_batch)
        self._unsent_calls.append((call_id, method, arguments))

    def _send_batch(self) -> None:
        calls, self._unsent_calls = self._unsent_calls, []
        self._transport.write(encode_message(("call_batch", (calls,), self.pop_deferred_metrics())))

    def data_received(self, data: bytes) -> None:
        for batch in self._batch_connection.decode_messages(data):
            for call_id, value in batch:
                if call_id is None:
                    self._on_message(value)
                else:
                    self._waiting_fibers.pop(call_id).switch(value)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_disconnect()
