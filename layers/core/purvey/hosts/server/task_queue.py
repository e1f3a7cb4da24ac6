"""The supervisor's tasks, and a queue that shares its slots fairly between customers."""

import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True, eq=False)
class Task:
    method: str  # of `worker_process.TaskRunner`
    arguments: tuple[Any, ...]
    timeout_seconds: float
    queue: "FairQueue"
    # Receives the method's result, or an exception if it failed or its process died.
    on_finished: Callable[[Any], object]
    order_id: str | None = None
    group_id: str = ""
    key: Hashable = None  # a task replaces a queued task of its group that has the same key
    is_exclusive: bool = False  # as `Invocation.is_exclusive`; cleared by the task's first write to its order
    deadline: float = 0  # in Unix seconds; set when the task starts


class FairQueue:
    """Groups take turns. The last quarter of the slots is reserved for groups with no running task."""

    def __init__(self, slot_count: int) -> None:
        self._slot_count = slot_count
        self._shared_slot_count = slot_count - slot_count // 4
        self._groups: OrderedDict[str, OrderedDict[Hashable, Task]] = OrderedDict()
        self._running_counts: Counter[str] = Counter()
        self._running_count = 0

    def __len__(self) -> int:
        return sum(map(len, self._groups.values()))

    def __bool__(self) -> bool:
        return bool(self._groups)

    def add_task(self, task: Task) -> None:
        self._groups.setdefault(task.group_id, OrderedDict())[task.key or task] = task

    def start_next_task(self) -> Task | None:
        """Remove and return the next task that may start. Call `release_slot` when it ends."""
        if self._running_count >= self._slot_count or not self._groups:
            return None
        # At most `slot_count` groups are running, which bounds this search.
        group_id = next((group for group in self._groups if group not in self._running_counts), None)
        if group_id is None:
            if self._running_count >= self._shared_slot_count:
                return None
            group_id = min(self._groups, key=self._running_counts.__getitem__)
        tasks = self._groups.pop(group_id)
        task = tasks.popitem(last=False)[1]
        if tasks:
            self._groups[group_id] = tasks
        self._running_counts[group_id] += 1
        self._running_count += 1
        return task

    def release_slot(self, task: Task) -> None:
        self._running_count -= 1
        self._running_counts[task.group_id] -= 1
        if not self._running_counts[task.group_id]:
            del self._running_counts[task.group_id]


class StartLimiter:
    """Limits the running tasks that are presumed to compete for the CPU.

    Quick orders run faster in a few workers with warm caches than in many. A task that may be waiting for
    another system stops counting, so slow orders still fill every slot.
    """

    def __init__(self, max_count: int, max_age_seconds: float) -> None:
        self._max_count = max_count
        self._max_age_seconds = max_age_seconds
        self._start_times: dict[Task, float] = {}  # oldest first

    def may_start(self, *, is_server_idle: bool) -> bool:
        if len(self._start_times) < self._max_count:
            return True
        oldest_task, started_at = next(iter(self._start_times.items()))
        if is_waiting := is_server_idle or time.monotonic() - started_at > self._max_age_seconds:
            del self._start_times[oldest_task]
        return is_waiting

    def add_task(self, task: Task) -> None:
        self._start_times[task] = time.monotonic()

    def remove_task(self, task: Task) -> None:
        self._start_times.pop(task, None)
