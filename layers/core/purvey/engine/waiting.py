"""How blocking code waits. A host that runs it on an event loop sets `current_waiter` to suspend it."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Protocol


class Waiter(Protocol):
    def call_blocking[T](self, function: Callable[[], T]) -> T:
        """Run `function` on a thread, and suspend the caller until it returns."""

    def wait_for_socket(self, descriptor: int, is_write: bool, timeout_seconds: float) -> None:
        """Suspend the caller until the socket is ready, or for `timeout_seconds`."""


current_waiter: ContextVar[Waiter | None] = ContextVar("waiter", default=None)


def call_blocking[T](function: Callable[[], T]) -> T:
    waiter = current_waiter.get()
    return waiter.call_blocking(function) if waiter else function()
