"""The server's main process. It runs no supplier code and has one thread, which serves its children."""

import selectors
import signal
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

import msgspec

from purvey.engine.log import logger
from purvey.engine.ports import Item
from purvey.engine.serialization import make_order_key
from purvey.hosts.server.channel import Channel
from purvey.hosts.server.client import STOP_MESSAGE, decode_messages, decode_put
from purvey.hosts.server.config import AppLoader, ServerConfig
from purvey.hosts.server.group_commit import GroupCommitter, Reply
from purvey.hosts.server.metrics import MetricStore
from purvey.hosts.server.process_pool import Child, ProcessPool
from purvey.hosts.server.scheduler import RECONCILE_INTERVAL_SECONDS, Scheduler
from purvey.orders.messages import QueueMessage
from purvey.supplier.errors import PurveyError

LOAD_TIMEOUT_SECONDS = 90
_POLL_SECONDS = 0.2  # the longest delay before a signal takes effect
_SEND_RETRY_SECONDS = 0.002  # while a child's connection is full
_RECOVERY_TIMEOUT_SECONDS = 5  # after the drain, to end the leases of the killed workers
_MAX_RECONCILE_AGE_SECONDS = 9 * RECONCILE_INTERVAL_SECONDS
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


def set_stop_handler(handler: Callable[[], object]) -> None:
    for number in STOP_SIGNALS:
        if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
            signal.signal(number, lambda *_: handler())


class Supervisor:
    """`listener` is bound but need not be listening. The caller holds the data directory's lock."""

    def __init__(
        self, config: ServerConfig, listener: socket.socket, on_ready: Callable[[Any], object]
    ) -> None:
        """`on_ready` receives the app loader once requests are being served."""
        self.metrics = MetricStore()
        self._listener = listener
        self._on_ready = on_ready
        self._selector = selectors.DefaultSelector()
        self._pool = ProcessPool(self._selector)
        self._committer = GroupCommitter(config.open_storage().table)
        self._scheduler = Scheduler(config, self._pool, self.metrics, self._committer)
        self._web_process: Child | None = None
        self._is_ready = False
        self._has_unsent_bytes = False
        self._has_flushed_metrics = False
        self._close_waiters: list[Callable[[object], None]] = []  # for the web process to stop accepting
        self._drain_deadline: float | None = None

    def add_controller(self, connection: Channel) -> None:
        """Serve the calls of another process on `connection`. The server stops when that closes."""
        self._selector.register(connection, selectors.EVENT_READ, None)

    def request_stop(self, drain_seconds: float | None = None) -> None:
        """Safe in a signal handler. Without `drain_seconds`, a second request ends the drain."""
        if drain_seconds is None:
            drain_seconds = 0 if self._drain_deadline else self._scheduler.config.drain_seconds
        self._drain_deadline = time.monotonic() + (drain_seconds if self._is_ready else 0)

    def run_until_stopped(self) -> None:
        """Raises the app loader's exception if the app cannot be loaded."""
        scheduler = self._scheduler
        try:
            self._start_web_process()
            scheduler.call_later(LOAD_TIMEOUT_SECONDS, self._require_ready)
            while self._drain_deadline is None or self._continue_drain(self._drain_deadline):
                poll_seconds = _SEND_RETRY_SECONDS if self._has_unsent_bytes else _POLL_SECONDS
                events = self._selector.select(min(poll_seconds, scheduler.get_next_delay()))
                for key, _ in events:
                    self._read_messages(cast(Channel, key.fileobj), key.data)
                scheduler.run_due_timers()
                self._dispatch_work(is_idle=not events)  # first, so that the children run during the fsync
                if self._committer.flush_writes():
                    self._dispatch_work()
        finally:
            for child in list(self._pool.children.values()):
                self._pool.kill_child(child)
                child.process.join(1)
            self._selector.close()

    def _dispatch_work(self, *, is_idle: bool = False) -> None:
        if self._is_ready:
            self._scheduler.start_tasks(is_server_idle=is_idle)
        self._committer.flush_reads()
        self._has_unsent_bytes = False
        for child in self._web_process, self._scheduler.handoffs.process:
            if child and child.batch_sender:
                child.batch_sender.send_messages()
                self._has_unsent_bytes |= bool(child.batch_sender.unsent_bytes)

    def _require_ready(self) -> None:
        if not self._is_ready:
            raise PurveyError(
                f"Importing the app took over {LOAD_TIMEOUT_SECONDS} s. Move slow work into your functions."
            )

    def _start_web_process(self) -> None:
        scheduler = self._scheduler
        if not scheduler.is_draining:
            self._web_process = self._pool.start_web_process(
                scheduler.config, self._listener, scheduler.sync_slot_count
            )

    def _continue_drain(self, deadline: float) -> bool:
        """Return whether anything is left to wait for."""
        scheduler, overdue_seconds = self._scheduler, time.monotonic() - deadline
        if not self._is_ready:
            return False
        if not scheduler.is_draining:
            scheduler.is_draining = True
            self._listener.close()
            for child in self._pool.children.values():
                self._send_reply(child.connections[0], STOP_MESSAGE)
            if scheduler.list_order_workers() and 0 < -overdue_seconds <= scheduler.config.drain_seconds:
                logger.info(
                    "Giving running calls %.0f s to finish. Ctrl-C again stops them now.", -overdue_seconds
                )
        if overdue_seconds >= 0:
            if self._web_process:
                self._handle_child_exit(self._web_process)
            for worker in scheduler.list_order_workers():
                scheduler.remove_worker(worker, "was still running when the server stopped")
            if scheduler.handoffs.pending:
                scheduler.remove_completion_process("was still running when the server stopped")
            scheduler.is_stopped = True
        is_busy = (
            self._web_process
            or scheduler.handoffs.pending
            or scheduler.list_busy_workers()
            or len(scheduler.queues["maintenance"])
        )
        if not is_busy and not self._has_flushed_metrics:
            self._has_flushed_metrics = True
            is_busy = scheduler.flush_metrics()
        return bool(is_busy) and overdue_seconds < _RECOVERY_TIMEOUT_SECONDS

    def _read_messages(self, connection: Channel, child: Child | None) -> None:
        if connection.fileno() < 0:  # its child was removed after the select call
            return
        try:
            messages = connection.read_objects()
        except (EOFError, OSError):
            if child is None:
                self._selector.unregister(connection)
                self.request_stop(0)
            elif connection is child.connections[0]:
                self._handle_child_exit(child)
            else:  # the control connection may still hold a result, and its end of file follows
                self._pool.close_connection(child, connection)
            return
        for message in messages:
            self._handle_call(partial(self._send_reply, connection), child, *message)

    def _handle_call(
        self,
        reply: Reply,
        child: Child | None,
        method: str,
        arguments: tuple[Any, ...],
        metrics: Sequence[Mapping[str, float]] = (),
    ) -> None:
        for values in metrics:
            self.metrics.record_metrics(values)
        match method:
            case "put_item":
                try:
                    item, expected_version, entries, messages = decode_put(*arguments)
                except msgspec.ValidationError as error:
                    reply(TypeError(f"table.put received a value of the wrong type: {error}"))
                    return
                on_written = partial(self._finish_write, reply, child, item, messages)
                self._committer.add_write(on_written, item, expected_version, entries)
            case "call_batch":
                assert child
                assert child.batch_sender
                for call_id, *call in arguments[0]:
                    self._handle_call(partial(child.batch_sender.add_message, call_id), child, *call)
            case "finish_completion":
                self._scheduler.handoffs.finish_handoff(*arguments)
            case "report_completion_ready":
                self._scheduler.handoffs.is_process_ready = True
            case "get_item":
                self._committer.add_read(reply, *arguments)
            case "send_messages":
                is_from_request = child is not None and child is self._web_process
                self._scheduler.enqueue_messages(decode_messages(*arguments), is_from_request=is_from_request)
            case "finish_task":
                assert child
                self._scheduler.finish_task(child, *arguments)
            case "accept_sync_order":
                self._scheduler.accept_sync_order(reply, *arguments)
            case "publish_metrics":
                pass  # every call carries its sender's metrics
            case "get_metrics":
                reply(self.metrics)
            case "get_health":
                reply(self._get_health())
            case "request_stop":
                self.request_stop(*arguments)
                self._close_waiters.append(reply)
                if self._web_process is None or self._scheduler.is_draining:
                    self._reply_to_close_waiters()
            case "restore_messages":
                self._scheduler.restore_messages()
            case "report_closed":
                self._reply_to_close_waiters()
            case "report_ready":
                self._handle_ready(*arguments)
            case "report_load_error":
                if not self._is_ready:
                    raise arguments[0]
                logger.error("The web process could not load the app again")

    def _finish_write(
        self,
        reply: Reply,
        child: Child | None,
        item: Item,
        messages: Sequence[QueueMessage],
        write_error: object,
    ) -> None:
        reply(write_error)
        if write_error or child is None:
            return
        if (task := child.task) and task.is_exclusive and item.key == make_order_key(task.order_id or ""):
            task.is_exclusive = False  # the stored lease now excludes other tasks
        if messages:
            self._scheduler.enqueue_messages(messages, is_from_request=child is self._web_process)
            self._committer.keep_item(item)

    def _reply_to_close_waiters(self) -> None:
        while self._close_waiters:
            self._close_waiters.pop()(None)

    def _get_health(self) -> dict[str, bool]:
        reconcile_age_seconds = time.monotonic() - self._scheduler.reconciled_at
        return {
            "database": self._committer.is_writable,
            "reconciler": reconcile_age_seconds < _MAX_RECONCILE_AGE_SECONDS,
        }

    def _handle_ready(self, app_loader: AppLoader) -> None:
        if not self._is_ready:
            self._is_ready = True
            self._scheduler.config = msgspec.structs.replace(self._scheduler.config, app_loader=app_loader)
            self._scheduler.start_maintenance()
            self._on_ready(app_loader)

    def _handle_child_exit(self, child: Child) -> None:
        if child is self._scheduler.handoffs.process:
            self._scheduler.remove_completion_process("died or exceeded its timeout")
            return
        if child is not self._web_process:
            self._scheduler.remove_worker(child, "died or exceeded its timeout")
            return
        self._pool.kill_child(child)
        self._web_process = None
        self._reply_to_close_waiters()
        if not self._is_ready:
            raise PurveyError("Python ended while loading the app. Any cause is printed above.")
        if self._drain_deadline is None:
            logger.error("The web process died. Starting another.")
            self.metrics.record_web_process_death()
            self._scheduler.call_later(_POLL_SECONDS, self._start_web_process)

    def _send_reply(self, connection: Channel, value: object) -> None:
        with suppress(OSError):  # the caller has died
            connection.send_object(value)
