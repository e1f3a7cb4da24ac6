"""Polls an order for a client without `slashxAsync`, which needs the result on the current connection."""

from contextlib import suppress

from purvey.engine import customer_service, log
from purvey.engine.ports import Unavailable
from purvey.engine.repository import NotFound, OrderRepository
from purvey.markets.slashx import envelopes, order_responses
from purvey.markets.slashx.response_writer import Chunks
from purvey.orders import limits
from purvey.orders.record import CancelReason, Record
from purvey.supplier.reply_parts import ChatFail

JSON_WAIT_SECONDS = 50  # the order must be cancelled before SlashX's default JSON timeout of 60 s
STREAM_WAIT_SECONDS = 300
MIN_POLL_INTERVAL_SECONDS, MAX_POLL_INTERVAL_SECONDS = 0.1, 2
READ_ATTEMPTS = 5


def compute_wait_deadline(now: float, deadline: float, *, may_stream: bool) -> float:
    return min(deadline, now + (STREAM_WAIT_SECONDS if may_stream else JSON_WAIT_SECONDS))


class OrderPoller:
    """A `ChunkSource` for one waiting request. A timeout refunds the user, so it also cancels the order."""

    is_streaming = False

    def __init__(
        self, repository: OrderRepository, record: Record, index: int, deadline: float, *, may_stream: bool
    ) -> None:
        self._repository = repository
        self._record = record
        self._index = index
        self._started_at = repository.now()
        cancel_margin_seconds = limits.TRY_CANCEL_WAIT_SECONDS if record.action_snapshot.try_cancel else 0
        self._deadline = compute_wait_deadline(
            self._started_at, deadline - cancel_margin_seconds, may_stream=may_stream
        )
        self._is_finished = False

    def read_chunks(self, timeout_seconds: float) -> Chunks | None:
        if self._is_finished:
            return None
        repository = self._repository
        read_deadline = repository.now() + timeout_seconds
        while not self._is_answered and not self._record.held and (now := repository.now()) < self._deadline:
            if now >= read_deadline:
                return []
            poll_interval = min(
                max((now - self._started_at) / 10, MIN_POLL_INTERVAL_SECONDS), MAX_POLL_INTERVAL_SECONDS
            )
            repository.services.clock.sleep(min(poll_interval, self._deadline - now + 0.001))
            try:
                with suppress(Unavailable):
                    self._record = repository.get(self._record.id)
            except NotFound:  # another request's sync order had no effect and was deleted
                self._is_finished = True
                raise envelopes.make_busy_error() from None
        timed_out = not self._is_answered
        self._cancel_order("expired")
        if timed_out and self._record.state == "cancelled":  # even if proposals raced with the cancel
            raise order_responses.make_expired_error()
        # The action has finished. Retry the read: a failure would lose the result and prompt a second order.
        for _ in range(READ_ATTEMPTS if self._is_answered else 0):
            with suppress(Unavailable):
                waiting_request = self._record.waiting_requests[self._index]
                return [order_responses.build_final_reply(repository, self._record, waiting_request)]
            if repository.now() >= self._deadline:
                break
            repository.services.clock.sleep(1)
        order_id = self._record.id
        raise ChatFail(
            f"订单已开始处理，但还没有结果，本次不收费。请凭订单号 {order_id} 联系商家，不要重复提交。",
            "UNFINISHED",
        )

    def mark_result_returned(self, body: bytes) -> None:
        order_responses.mark_result_returned(self._repository, self._record, self._index, body)

    def cancel_if_unfinished(self) -> None:
        """Call after the response has ended. If polling is unfinished, the client has disconnected."""
        if not self._is_finished:
            self._cancel_order("user_cancelled")

    @property
    def _is_answered(self) -> bool:
        return self._record.waiting_requests[self._index].answer is not None

    def _cancel_order(self, reason: CancelReason) -> None:
        self._is_finished = True
        if self._is_answered or self._record.action_snapshot.mode == "sync":
            return
        try:
            self._record = customer_service.cancel_order(self._repository, self._record, reason)
        except Exception as error:
            log.log_failure(
                "An abandoned order could not be cancelled",
                error,
                local=self._repository.services.settings.local,
            )
