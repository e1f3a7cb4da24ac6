"""A child's calls to the supervisor, and the ports that are built on them."""

import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

from msgspec import msgpack

from purvey.engine import waiting
from purvey.engine.completion import Completion
from purvey.engine.ports import Entry, Item, ReceivedMessage, get_then_create
from purvey.hosts.server.channel import Channel
from purvey.orders.messages import MessageBody, QueueMessage, QueueName

STOP_MESSAGE = "stop"  # on a child's control connection, when the server starts to drain

# The calls of every order carry their structs as MessagePack, which is several times faster than pickle.
decode_item: Callable[[bytes], Item | None] = msgpack.Decoder(Item | None).decode
decode_put = msgpack.Decoder(tuple[Item, str | None, Sequence[Entry], Sequence[QueueMessage]]).decode
decode_completion = msgpack.Decoder(Completion).decode
decode_messages = msgpack.Decoder(list[QueueMessage]).decode


class SupervisorClient:
    """Thread-safe: each call has one of `connections` to itself until its reply arrives."""

    def __init__(self, connections: Sequence[Channel], on_disconnect: Callable[[], object]) -> None:
        self._on_disconnect = on_disconnect
        self._deferred_metrics: list[Mapping[str, float]] = []
        self._metrics_lock = threading.Lock()
        self._idle_connections: queue.SimpleQueue[Channel] = queue.SimpleQueue()
        for connection in connections:
            self._idle_connections.put(connection)

    def call_method(self, method: str, *arguments: object, expects_reply: bool = True) -> Any:
        """Return the supervisor's reply, or raise it if it is an exception."""
        connection, reply = self._idle_connections.get(), None
        try:
            connection.send_object((method, arguments, self.pop_deferred_metrics()))
            if expects_reply:
                reply = _receive_reply(connection)
        except (EOFError, ConnectionError):
            self._on_disconnect()
        finally:
            self._idle_connections.put(connection)
        if isinstance(reply, Exception):
            raise reply
        return reply

    def send_messages(self, messages: Sequence[QueueMessage]) -> None:
        self.call_method("send_messages", msgpack.encode(messages), expects_reply=False)

    def delay_redelivery(self, message: ReceivedMessage, seconds: int) -> None:
        self.send_messages([QueueMessage(cast(QueueName, message.source), message.body, seconds)])

    def delete_dead_letters(
        self, is_resolved: Callable[[MessageBody], bool], *, timeout_seconds: float
    ) -> None:
        """The server has no dead-letter queue: a dead-lettered event is only in its order."""

    def get_is_draining(self) -> bool:
        return False

    def publish_metrics(self, values: Mapping[str, float]) -> None:
        self.defer_metrics(values)
        self.call_method("publish_metrics", expects_reply=False)

    def defer_metrics(self, values: Mapping[str, float]) -> None:
        """Send `values` with the next call, which saves the supervisor a wake-up."""
        with self._metrics_lock:
            self._deferred_metrics.append(dict(values))

    def pop_deferred_metrics(self) -> list[Mapping[str, float]]:
        with self._metrics_lock:
            metrics, self._deferred_metrics = self._deferred_metrics, []
        return metrics


class WorkerClient(SupervisorClient):
    def __init__(
        self, control: Channel, connections: Sequence[Channel], on_disconnect: Callable[[], object]
    ) -> None:
        super().__init__(connections, on_disconnect)
        self._control = control

    def get_is_draining(self) -> bool:
        """During a task, the only message on the control connection is `STOP_MESSAGE`."""
        return self._control.poll(0)

    def publish_metrics(self, values: Mapping[str, float]) -> None:
        """Deferred, because each task ends with a message to the supervisor."""
        self.defer_metrics(values)


def _receive_reply(connection: Channel) -> Any:
    try:
        return connection.receive_object()
    except BaseException as error:
        # After an exception from a signal handler, the next call would read this call's reply.
        raise ConnectionError from error


class LazyPort:
    """Opens the port on first use. The usual order needs only `GroupCommitTable`, and no connection."""

    def __init__(self, get_port: Callable[[], object]) -> None:
        self._get_port = get_port

    def __getattr__(self, name: str) -> Any:
        if waiting.current_waiter.get() is None:
            return getattr(self._get_port(), name)
        return partial(self._call_on_thread, name)

    def _call_on_thread(self, name: str, *arguments: object, **options: object) -> Any:
        return waiting.call_blocking(lambda: getattr(self._get_port(), name)(*arguments, **options))


class GroupCommitTable(LazyPort):
    """Sends `get` and `put` to the supervisor, which commits the writes of all children with one fsync."""

    def __init__(self, client: SupervisorClient, get_table: Callable[[], object]) -> None:
        super().__init__(get_table)
        self._client = client
        self.prefetched_item: Item | None = None  # read as the task started; answers only its first `get`

    def get(self, key: str) -> Item | None:
        item, self.prefetched_item = self.prefetched_item, None
        return item if item and item.key == key else decode_item(self._client.call_method("get_item", key))

    def put(self, item: Item, *, expected_version: str | None, entries: Sequence[Entry] = ()) -> None:
        self.put_and_enqueue(item, expected_version, entries, ())

    def put_and_enqueue(
        self,
        item: Item,
        expected_version: str | None,
        entries: Sequence[Entry],
        messages: Sequence[QueueMessage],
    ) -> None:
        self._client.call_method("put_item", msgpack.encode((item, expected_version, entries, messages)))

    def create_unless_exists(self, item: Item, other_key: str) -> Item | None:
        return get_then_create(self, item, other_key)
