"""Starts and kills the supervisor's children.

Pebble's pool does not fit: it has a fixed size, one first-in-first-out queue, and no calls from a task to
the parent process.
"""

import multiprocessing
import os
import selectors
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pkgutil import resolve_name
from secrets import token_hex

from purvey.hosts.server.channel import BatchSender, Channel, create_channel_pair
from purvey.hosts.server.config import ServerConfig
from purvey.hosts.server.task_queue import Task

WEB_CALL_CONNECTION_COUNT = 16
_DESCRIPTOR_LIMIT = 10_000
_WEB_ENTRY_POINT = "purvey.hosts.server.web_process:run_web_process"
_COMPLETION_ENTRY_POINT = "purvey.hosts.server.completion_process:run_completion_process"
_WORKER_ENTRY_POINT = "purvey.hosts.server.worker_process:run_worker_process"
# Imported once and shared by fork. The supplier's code is not: its connections and threads would be broken.
_PRELOADED_MODULES = (
    "purvey.hosts.server.worker_process",
    "purvey.engine.http_transport",
    "purvey.markets.relay.callbacks",
    "purvey.markets.relay.invoke",
    "aws_lambda_powertools.logging.formatter",
)
# A fixed hash seed keeps the iteration order of a set equal in every replay.
_INTERPRETER_VARIABLES = {
    "PYTHONHASHSEED": "0",
    "PYTHONSAFEPATH": "1",
    "PYTHONUTF8": "1",
    "PYTHONUNBUFFERED": "1",
}

if sys.platform == "win32":
    _context = multiprocessing.get_context("spawn")
else:
    _context = multiprocessing.get_context("forkserver")


def start_fork_server(preloaded_modules: Sequence[str]) -> None:
    """Call this early: the fork server imports its modules while the caller continues."""
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        # Children inherit it. A message's receiver then does not preempt its sender, so batches are larger.
        with suppress(OSError):  # a sandbox may forbid it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ.update(_INTERPRETER_VARIABLES)
    if sys.platform != "win32":
        import resource
        from multiprocessing import forkserver

        # The usual soft limit of 1,024 descriptors is below the number of connections that a server takes.
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 < soft_limit < _DESCRIPTOR_LIMIT:
            new_limit = _DESCRIPTOR_LIMIT if hard_limit < 0 else min(hard_limit, _DESCRIPTOR_LIMIT)
            resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))
        forkserver.set_forkserver_preload([*_PRELOADED_MODULES, *preloaded_modules])
        forkserver.ensure_running()


def kill_process_group(pid: int) -> None:
    """Kill a child and the subprocesses that the supplier's code started in it."""
    with suppress(OSError):
        if sys.platform == "win32":
            os.kill(pid, 9)
        else:
            os.killpg(pid, 9)


@dataclass(eq=False)
class Child:
    id: str  # the prefix of its lease ids, and the name of its lock file
    process: BaseProcess
    connections: list[Channel]  # the control connection, then those for its calls
    task: Task | None = None
    changed_at: float = 0  # when it started its task or became idle, on the monotonic clock
    batch_sender: BatchSender | None = None  # on the second connection, if the child has a `BatchClient`


class ProcessPool:
    """Registers each child's connections with `selector`, with the child as their data."""

    def __init__(self, selector: selectors.BaseSelector) -> None:
        self._selector = selector
        self.children: dict[str, Child] = {}

    def start_web_process(self, config: ServerConfig, listener: socket.socket, sync_slot_count: int) -> Child:
        child = self._start_child(
            _WEB_ENTRY_POINT, config, 2 + WEB_CALL_CONNECTION_COUNT + sync_slot_count, listener
        )
        child.batch_sender = BatchSender(child.connections[1])
        return child

    def start_completion_process(self, config: ServerConfig) -> Child:
        child = self._start_child(_COMPLETION_ENTRY_POINT, config, 3)
        child.batch_sender = BatchSender(child.connections[1])
        return child

    def start_worker_process(self, config: ServerConfig) -> Child:
        return self._start_child(_WORKER_ENTRY_POINT, config, 2)

    def _start_child(
        self, entry_point: str, config: ServerConfig, connection_count: int, *arguments: object
    ) -> Child:
        process_id = token_hex(4)
        parent_ends, child_ends = zip(*(create_channel_pair() for _ in range(connection_count)), strict=True)
        process = _context.Process(
            target=_call_entry_point, args=(entry_point, config, process_id, list(child_ends), *arguments)
        )
        process.start()
        child = self.children[process_id] = Child(process_id, process, list(parent_ends))
        for parent_end, child_end in zip(parent_ends, child_ends, strict=True):
            child_end.close()
            self._selector.register(parent_end, selectors.EVENT_READ, child)
        return child

    def kill_child(self, child: Child) -> None:
        assert child.process.pid
        kill_process_group(child.process.pid)
        child.process.kill()  # it may not have created its process group yet
        del self.children[child.id]
        for connection in list(child.connections):
            self.close_connection(child, connection)

    def close_connection(self, child: Child, connection: Channel) -> None:
        child.connections.remove(connection)
        self._selector.unregister(connection)
        connection.close()


def _call_entry_point(entry_point: str, *arguments: object) -> None:
    """The entry points are imported by name, so that the supervisor does not load their dependencies."""
    resolve_name(entry_point)(*arguments)
