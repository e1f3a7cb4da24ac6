"""The dependencies of a handler, assembled once per process (or per fake market)."""

from collections.abc import Callable, Sequence
from random import Random
from typing import TYPE_CHECKING, Any

from msgspec import Struct, field

from purvey.engine.object_cache import ObjectCache
from purvey.engine.ports import Bucket, Clock, Entry, Http, Item, Metrics, Queues, Table
from purvey.engine.secrets import Secrets
from purvey.orders.messages import QueueMessage

if TYPE_CHECKING:
    from purvey.supplier.app import Supplier


class Settings(Struct, frozen=True):
    relay_callback_base: str
    slashx_callback_hosts: frozenset[str] = frozenset()
    allows_loopback_http: bool = False  # otherwise every outbound URL must be HTTPS
    local: bool = False  # a development run: exception text, which may quote customer data, is logged


class Invocation(Struct, frozen=True):
    """One invocation of a handler."""

    deadline: float  # when the process is killed, in Unix seconds
    base_url: str = ""  # the API's public URL with its stage, without a trailing slash
    lease_prefix: str = ""  # on the server, identifies the process, so that its leases end when it does
    called_url: str = ""  # as `base_url`, on the origin that the client called; empty if it is `base_url`
    # The host starts no other job of the order until this invocation has written to the order, or has ended.
    is_exclusive: bool = False
    may_hand_off: bool = False  # the host stores the `Completion` that `run_due_job` returns


class Services(Struct, frozen=True):
    table: Table
    queues: Queues
    bucket: Bucket
    http: Http
    clock: Clock
    random: Random  # SystemRandom outside tests: ids made from it must be unguessable
    metrics: Metrics
    secrets: Secrets
    settings: Settings
    # Imports the supplier's code, so only paths that run it may call this.
    load_app: Callable[[], "Supplier"]
    # Maps bound (account, Relay user) pairs to the expiry time of the cache entry.
    binding_cache: dict[tuple[str, str], float] = field(default_factory=dict)
    object_cache: ObjectCache = field(default_factory=ObjectCache)
    # `timer.call_later`. If None, executions defer no write.
    call_later: Callable[[float, Callable[[], None]], Callable[[], None]] | None = None
    # Whether a chat's first text waits for the write of its sale. On AWS that call would delay every stream.
    stores_sale_before_text: bool = False
    is_draining: Callable[[], bool] = lambda: False  # if true, an execution pauses before its next step
    # `Table.put`, and then `Queues.send_messages` if it succeeded, for a host that does both in one call.
    put_and_enqueue: Callable[[Item, str | None, Sequence[Entry], Sequence[QueueMessage]], None] | None = None
    # Set in a process that cannot be killed at a deadline: runs `accept_order` in one that can.
    accept_in_child: Callable[[Any, Invocation], Any] | None = None

    def generate_token(self, byte_count: int = 16) -> str:
        return self.random.randbytes(byte_count).hex()
