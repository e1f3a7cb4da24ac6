"""The setup common to all child processes: each holds a liveness lock and exits with its supervisor."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Sequence
from functools import cache, partial
from random import SystemRandom
from typing import Any, NoReturn, cast

from purvey.engine import waiting
from purvey.engine.active_services import activate_services
from purvey.engine.http import HttpClient
from purvey.engine.ports import Bucket, Clock, Unavailable
from purvey.engine.secrets import Secrets
from purvey.engine.services import Services
from purvey.engine.timer import call_later
from purvey.hosts.server.channel import Channel
from purvey.hosts.server.client import GroupCommitTable, LazyPort, SupervisorClient
from purvey.hosts.server.config import ServerConfig, Storage
from purvey.hosts.server.data_directory import get_process_lock
from purvey.hosts.server.process_pool import kill_process_group
from purvey.supplier.errors import PurveyError
from purvey.supplier.secrets import set_secret_lookup

_held_locks: list[object] = []  # a lock is released when it is garbage-collected


def exit_process() -> NoReturn:
    kill_process_group(os.getpid())
    os._exit(1)


def stop_watchdog() -> None:
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_REAL, 0)


def start_watchdog(timeout_seconds: float) -> None:
    """The kernel ends this process at the deadline, even if the supervisor is stopped or the GIL is held."""
    if sys.platform != "win32":
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, timeout_seconds)


def initialize_child(config: ServerConfig, process_id: str, connections: Sequence[Channel]) -> None:
    if sys.platform != "win32":
        # Not a session of its own: Linux schedules sessions equally, whatever their processes' priority.
        os.setpgid(0, 0)
        for terminal_signal in (signal.SIGTTIN, signal.SIGTTOU):  # they would suspend a background group
            signal.signal(terminal_signal, signal.SIG_IGN)
        # The supervisor detects this process's death by end of file, which a forked copy would delay.
        os.register_at_fork(after_in_child=partial(_close_connections, connections))
        for connection in connections:
            connection.socket.set_inheritable(False)
    # A service manager signals every process, but the supervisor decides when each one stops.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    threading.Thread(target=_exit_with_supervisor, daemon=True).start()
    _held_locks.append(get_process_lock(config.data_directory, process_id).acquire())
    multiprocessing.set_start_method(None, force=True)  # the default, for the supplier's own pools
    os.environ.clear()
    os.environ.update(config.environment)
    config.configure_logging()


def _close_connections(connections: Sequence[Channel]) -> None:
    for connection in connections:
        connection.close()


def _exit_with_supervisor() -> None:
    supervisor = multiprocessing.parent_process()
    assert supervisor
    supervisor.join()
    exit_process()


def build_services(
    config: ServerConfig, client: SupervisorClient, clock: Clock, accept_in_child: Any = None
) -> Services:
    @cache
    def get_storage() -> Storage:
        try:
            return config.open_storage()
        except PurveyError as error:
            raise Unavailable(str(error)) from None

    table: Any = (
        GroupCommitTable(client, lambda: get_storage().table)
        if config.uses_group_commit
        else LazyPort(lambda: get_storage().table)
    )
    secrets = Secrets(partial(waiting.call_blocking, partial(config.read_secrets, table)), clock)
    set_secret_lookup(lambda name: secrets.verify_credentials(lambda entries: entries.get(name)))
    services = Services(
        table=table,
        queues=client,
        put_and_enqueue=table.put_and_enqueue if config.uses_group_commit else None,
        bucket=cast(Bucket, LazyPort(lambda: get_storage().bucket)),
        http=HttpClient(config.settings.allows_loopback_http),
        clock=clock,
        random=SystemRandom(),
        call_later=call_later,
        stores_sale_before_text=True,
        metrics=client,
        secrets=secrets,
        settings=config.settings,
        load_app=cache(config.app_loader.load_app),
        is_draining=client.get_is_draining,
        accept_in_child=accept_in_child,
    )
    activate_services(services)
    return services
