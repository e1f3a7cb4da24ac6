"""The server's configuration. It is pickled for each child process."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct

from purvey.engine.ports import Bucket, Table
from purvey.engine.services import Settings

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from purvey.engine.dispatcher import Senders
    from purvey.supplier.app import Supplier

DEFAULT_WORKER_COUNT = 32
DEFAULT_DRAIN_SECONDS = 30


class Storage(Protocol):
    @property
    def table(self) -> Table: ...

    @property
    def bucket(self) -> Bucket: ...


class AppLoader(Protocol):
    """The first web process returns its loader after `load_app`, and every later child gets a copy."""

    def load_app(self) -> "Supplier": ...


class ServerConfig(Struct, frozen=True, kw_only=True):
    data_directory: Path
    open_storage: Callable[[], Storage]
    read_secrets: Callable[[Table], Mapping[str, str]]
    app_loader: AppLoader
    configure_logging: Callable[[], None]
    settings: Settings
    environment: Mapping[str, str]  # of the child processes
    routes: Mapping[str, tuple[str, Sequence[str]]]  # `bootstrap.ROUTES`
    senders: "Senders"
    timeouts: Mapping[str, float]  # seconds, by the function names of `bootstrap.ROUTES` and `JOBS`
    public_url: str = ""  # if empty, each request's own scheme and host
    trusted_proxies: Sequence[str] = ()
    worker_count: int = DEFAULT_WORKER_COUNT
    drain_seconds: float = DEFAULT_DRAIN_SECONDS
    # Children send their item reads and writes to the supervisor. It requires a table with `put_many`.
    uses_group_commit: bool = True
    is_only_server: bool = False  # no other supervisor starts jobs on this database
    middleware: "Callable[[ASGIApp], Any] | None" = None
