"""Sends an order's outbox events to one destination in sequence, and defines the `Sender` interface."""

import logging
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Protocol, runtime_checkable

from msgspec import Struct

from purvey.engine import bot_backlog, conversations, log
from purvey.engine.ports import HttpReply, Unavailable
from purvey.engine.repository import NotFound, OrderRepository
from purvey.engine.services import Invocation, Services
from purvey.orders import commands, outbox, schedule
from purvey.orders.commands import DeliveryOutcome
from purvey.orders.messages import MessageBody, QueueMessage
from purvey.orders.record import Event, Lease, Record
from purvey.orders.rules.delivery import find_leased_event
from purvey.supplier.bot_limits import BotLimits

SEND_TIMEOUT_SECONDS = 10
_MIN_REMAINING_SECONDS = 2 * SEND_TIMEOUT_SECONDS  # invocation time required to start another send
_MAX_MISCONFIGURED_ATTEMPTS = 10  # about nine minutes of backoff
_MAX_BATCH_FAILURES = 82  # about 72 hours of backoff, as for an order's events


class DeliveryResult(Struct, frozen=True):
    """The result of one send. An "obsolete" event is dropped; a "refused" one is dead-lettered.

    `detail` is written to the timeline and the log.
    """

    outcome: DeliveryOutcome
    detail: str
    retry_after: float = 0


# If a sender raises, the event is retried.
type Sender = Callable[[Services, Record, Event], DeliveryResult]
# By destination: "relay", "slashx", "webhook" and "notice".
type Senders = Mapping[str, Sender]


@runtime_checkable
class TextSender(Protocol):
    """A group bot, as `purvey.backends` implements it."""

    limits: BotLimits

    def post_text(self, services: Services, text: str) -> DeliveryResult: ...


def classify_http_reply(reply: HttpReply, detail: str | None = None) -> DeliveryResult:
    """Classify `reply` by its HTTP status, for responses without a more specific error code."""
    detail = detail or f"HTTP {reply.status}"
    if 200 <= reply.status < 300:
        return DeliveryResult("delivered", detail)
    if reply.status in (408, 429) or reply.status >= 500:
        retry_after = reply.headers.get("retry-after", "")
        return DeliveryResult(
            "retry", detail, int(retry_after[:9]) if retry_after.isascii() and retry_after.isdigit() else 0
        )
    return DeliveryResult("refused", detail)


def retry_or_dead_letter(event: Event, detail: str) -> DeliveryResult:
    """Retry a failure that suggests misconfiguration for long enough to outlast a deployment.

    After `_MAX_MISCONFIGURED_ATTEMPTS` the event is dead-lettered, so that an operator is alerted promptly.
    """
    return DeliveryResult("retry" if event.attempts < _MAX_MISCONFIGURED_ATTEMPTS else "refused", detail)


def dispatch_events(
    services: Services, senders: Senders, message: MessageBody, invocation: Invocation
) -> int | None:
    """Return the delay in seconds before `message` must be redelivered, or None if it can be deleted."""
    if message.order_id.startswith(conversations.KEY_PREFIX):
        conversations.send_notification(services, message.order_id)
        return None
    if message.order_id.startswith(bot_backlog.KEY_PREFIX):
        _flush_backlog(services, message.order_id.removeprefix(bot_backlog.KEY_PREFIX), invocation)
        return None
    with log.bind_order_id(message.order_id), suppress(NotFound):
        repository = OrderRepository(services)
        record = repository.get(message.order_id)
        if message.redrive:
            record = repository.apply_command(
                record.id, commands.Resend(message.redrive), cached_record=record
            )
        return _drain_outbox(repository, senders, record, message.destination or record.market, invocation)
    return None


def has_time_to_send(repository: OrderRepository, invocation: Invocation) -> bool:
    return repository.now() <= invocation.deadline - _MIN_REMAINING_SECONDS


def dispatch_first_attempt(
    repository: OrderRepository, senders: Senders, record: Record, lease: Lease, invocation: Invocation
) -> None:
    """Follow a worker's `ClaimEvent`: send the event if `lease` holds it, and enqueue what remains."""
    if event := find_leased_event(record, lease.id):
        record = _send_and_report(repository, senders, record, event, invocation)
    # The rules enqueue nothing for a claimed destination, because they assume a retained message.
    if tasks := [task for task in schedule.list_tasks(record) if task.destination == record.market]:
        repository.enqueue_messages(schedule.build_queue_messages(record, tasks, repository.now()))


def _flush_backlog(services: Services, bot_key: str, invocation: Invocation) -> None:
    """Send a bot's oldest waiting texts as one message. The backlog enqueues the next flush itself."""
    bot = next((bot for bot in services.load_app().notify if bot.key == bot_key), None)
    if not isinstance(bot, TextSender):  # removed from notify=
        bot_backlog.BotBacklog(services, bot_key, BotLimits()).discard_texts()
        return
    backlog = bot_backlog.BotBacklog(services, bot_key, bot.limits)
    text_ids, text = backlog.lease_batch(invocation.deadline)
    if not text_ids:
        return
    try:
        result = bot.post_text(services, text)
    except Unavailable as error:
        result = DeliveryResult("retry", str(error))
    if result.outcome == "retry":
        log.logger.warning("Sending to bot %s failed, and will be retried (%s)", bot_key, result.detail)
        if backlog.postpone_batch(result.retry_after) < _MAX_BATCH_FAILURES:
            return
    if result.outcome == "refused":
        log.logger.error("Bot %s refused %d notifications (%s)", bot_key, len(text_ids), result.detail)
        dropped_count = backlog.defer_refused_batch(text_ids)
    else:
        backlog.remove_batch(text_ids)
        dropped_count = 0 if result.outcome == "delivered" else len(text_ids)
    if dropped_count:
        log.logger.error("Dropped %d notifications to bot %s (%s)", dropped_count, bot_key, result.detail)
    if result.outcome != "delivered":
        services.metrics.publish_metrics({"HandlerErrors": 1})


def _drain_outbox(
    repository: OrderRepository, senders: Senders, record: Record, destination: str, invocation: Invocation
) -> int | None:
    has_sent = False
    while event := outbox.get_head_events(record).get(destination):
        if event.lease and event.lease.until > repository.now():
            return None  # the lease holder continues with the remaining events
        if has_sent and (event.due_at > repository.now() or not has_time_to_send(repository, invocation)):
            return max(1, math.ceil(event.due_at - repository.now()))
        if not repository.wait_until_due(event.due_at):
            return None  # event.due_at is in the future, and another queue message is scheduled for it.
        lease = repository.create_lease(invocation)
        record = repository.apply_with_retry(record, commands.ClaimEvent(destination, lease), invocation)
        while event := find_leased_event(record, lease.id):
            has_successor = sum(other.destination == destination for other in record.outbox) > 1
            next_lease = repository.create_lease(invocation) if has_successor else None
            record = _send_and_report(repository, senders, record, event, invocation, next_lease)
            has_sent, lease = True, next_lease or lease
    return None


def _send_and_report(
    repository: OrderRepository,
    senders: Senders,
    record: Record,
    event: Event,
    invocation: Invocation,
    next_lease: Lease | None = None,
) -> Record:
    """With `next_lease`, the report's write also claims the next event, if there is time to send it."""
    assert event.lease is not None
    result = _send_event(repository.services, senders, record, event)
    jitter = repository.services.random.random()
    command: commands.Command = commands.ReportDelivery(
        event.destination, event.lease.id, result.outcome, result.detail, result.retry_after, jitter
    )
    if next_lease and has_time_to_send(repository, invocation):
        command = commands.Batch((command, commands.ClaimEvent(event.destination, next_lease)))
    record = repository.apply_with_retry(record, command, invocation)
    _enqueue_dead_letter(repository.services, record, event.id)
    return record


def _send_event(services: Services, senders: Senders, record: Record, event: Event) -> DeliveryResult:
    try:
        result = senders[event.destination.partition(":")[0]](services, record, event)
    except Unavailable as error:
        result = DeliveryResult("retry", str(error))
    except Exception as error:
        log.log_failure(f"Sending event {event.id} failed", error, local=services.settings.local)
        result = DeliveryResult("retry", type(error).__name__)
    level = logging.INFO if result.outcome in ("delivered", "obsolete") else logging.WARNING
    if result.outcome == "delivered" and not event.failed_attempts:
        level = logging.DEBUG
    log.logger.log(
        level, "Event %s to %s: %s (%s)", event.kind, event.destination, result.outcome, result.detail
    )
    return result


def _enqueue_dead_letter(services: Services, record: Record, event_id: str) -> None:
    for event in record.outbox:
        if event.id == event_id and event.dead_lettered:
            body = MessageBody(record.id, event.destination, redrive=(event.id, event.attempts))
            try:
                services.queues.send_messages([QueueMessage("dead_callbacks", body)])
            except Unavailable:  # the reconciler's UndeliveredOrders metric still triggers the alarm
                log.logger.error("Sending event %s to the dead-letter queue failed", event.id)
