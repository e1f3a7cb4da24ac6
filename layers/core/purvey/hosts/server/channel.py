"""Pickled messages between two processes of this server, on a socket pair that no other process can open."""

import pickle
import select
import socket
import struct
from typing import Any

_HEADER = struct.Struct("!I")
_READ_BYTES = 64 * 2**10


class Channel:
    """Unlike a `multiprocessing` connection, it reads a message with one system call."""

    def __init__(self, endpoint: socket.socket) -> None:
        self.socket = endpoint
        self._buffer = bytearray()
        self._unread_values: list[Any] = []

    def fileno(self) -> int:
        return self.socket.fileno()

    def close(self) -> None:
        self.socket.close()

    def send_object(self, value: object) -> None:
        self.socket.sendall(encode_message(value))

    def poll(self, timeout_seconds: float | None) -> bool:
        return bool(self._unread_values or select.select((self.socket,), (), (), timeout_seconds)[0])

    def receive_object(self) -> Any:
        """Wait for the next message. Raises `EOFError` if the peer has closed."""
        while not self._unread_values:
            self.poll(None)  # Linux would wake a blocked `recv` whenever the peer reads what this end sent.
            self._unread_values = self.read_objects()
        return self._unread_values.pop(0)

    def read_objects(self) -> list[Any]:
        """Read once from the readable socket, and return the messages that are now complete."""
        if not (data := self.socket.recv(_READ_BYTES)):
            raise EOFError
        return self.decode_messages(data)

    def decode_messages(self, data: bytes) -> list[Any]:
        """Return the messages that the received `data` completes."""
        buffer, values = self._buffer, []
        buffer += data
        while len(buffer) >= _HEADER.size:
            if len(buffer) < (end := _HEADER.size + _HEADER.unpack_from(buffer)[0]):
                break
            values.append(pickle.loads(buffer[_HEADER.size : end]))
            del buffer[:end]
        return values


class BatchSender:
    """Collects messages for a `BatchClient`. It never blocks, because that child may be busy or stopped."""

    def __init__(self, channel: Channel) -> None:
        self._socket = channel.socket
        self._socket.setblocking(False)
        self._messages: list[tuple[int | None, object]] = []
        self.unsent_bytes = bytearray()

    def add_message(self, call_id: int | None, value: object) -> None:
        """With `call_id`, `value` is the reply to that call."""
        self._messages.append((call_id, value))

    def send_messages(self) -> None:
        if self._messages:
            self.unsent_bytes += encode_message(self._messages)
            self._messages = []
        if self.unsent_bytes:
            try:
                del self.unsent_bytes[: self._socket.send(self.unsent_bytes)]
            except BlockingIOError:
                pass
            except OSError:  # the supervisor detects the child's death by end of file
                self.unsent_bytes.clear()


def encode_message(value: object) -> bytes:
    payload = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    return _HEADER.pack(len(payload)) + payload


def create_channel_pair() -> tuple[Channel, Channel]:
    first, second = socket.socketpair()
    return Channel(first), Channel(second)
