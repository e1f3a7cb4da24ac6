"""The supervisor's side of the completion process: which orders it has, and what its death leaves undone."""

import itertools
import time
from collections.abc import Callable
from typing import NamedTuple

from purvey.engine.log import logger
from purvey.engine.ports import Unconfirmed
from purvey.hosts.server.config import ServerConfig
from purvey.hosts.server.process_pool import Child, ProcessPool
from purvey.hosts.server.task_queue import Task

# With this many, the market is slow. Workers then send their own callbacks, which limits the open requests.
MAX_PENDING_HANDOFFS = 64
_RESTART_DELAY_SECONDS = 1


class Handoff(NamedTuple):
    task: Task  # the worker's, whose `on_finished` has not been called
    encoded_completion: bytes


class HandoffTracker:
    """Keeps each completion until it is stored. `recover` receives dead process ids and their handoffs."""

    def __init__(self, pool: ProcessPool, recover: Callable[[list[str], list[Handoff]], object]) -> None:
        self.process: Child | None = None
        self.is_process_ready = False
        self.pending: dict[int, Handoff] = {}
        self._pool = pool
        self._recover = recover
        self._task_ids = itertools.count()
        self._start_allowed_at = 0.0

    def prepare_handoff(self, config: ServerConfig) -> bool:
        """Return whether a job that starts now may hand off. The first job starts the process."""
        if self.process is None and time.monotonic() >= self._start_allowed_at:
            self._start_allowed_at = time.monotonic() + _RESTART_DELAY_SECONDS
            try:
                self.process = self._pool.start_completion_process(config)
            except (OSError, EOFError) as error:
                logger.error("Starting the completion process failed: %s", error)
        return self.is_process_ready and len(self.pending) < MAX_PENDING_HANDOFFS

    def add_handoff(self, handoff: Handoff) -> None:
        if not (self.process and self.process.batch_sender and self.is_process_ready):
            self._abandon_handoffs([], [handoff])
            return
        self.pending[task_id := next(self._task_ids)] = handoff
        message = (task_id, handoff.task.deadline, handoff.encoded_completion)
        self.process.batch_sender.add_message(None, message)

    def finish_handoff(self, task_id: int, result: Exception | None) -> None:
        self.pending.pop(task_id).task.on_finished(result)

    def is_overdue(self) -> bool:
        return any(handoff.task.deadline < time.time() for handoff in self.pending.values())

    def remove_process(self) -> None:
        assert self.process
        self._pool.kill_child(self.process)
        process_id, handoffs = self.process.id, list(self.pending.values())
        self.process, self.is_process_ready, self.pending = None, False, {}
        self._abandon_handoffs([process_id], handoffs)

    def _abandon_handoffs(self, process_ids: list[str], handoffs: list[Handoff]) -> None:
        self._recover(process_ids, handoffs)
        for handoff in handoffs:
            handoff.task.on_finished(Unconfirmed("The completion process died or was stopped"))
