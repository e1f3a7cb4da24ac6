"""Types and helpers shared by all Lambda event adapters."""

from typing import Any, Protocol

from purvey.engine.services import Invocation, Services

type Event = dict[str, Any]


class Context(Protocol):
    def get_remaining_time_in_millis(self) -> int: ...


def create_invocation(
    services: Services, context: Context, base_url: str = "", called_url: str = ""
) -> Invocation:
    deadline = services.clock.now() + context.get_remaining_time_in_millis() / 1000
    return Invocation(deadline, base_url, called_url=called_url)
