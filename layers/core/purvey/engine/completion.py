"""The last write of an execution, which a worker may hand off so that it is free for the next order."""

from contextlib import suppress

from msgspec import Struct

from purvey.engine import dispatcher, log
from purvey.engine.repository import NotFound, OrderRepository
from purvey.engine.services import Invocation, Services
from purvey.orders import commands
from purvey.orders.record import Record


class Completion(Struct, frozen=True, array_like=True):
    """The supplier's code has returned. `commands` still carry its lease, so a cancel refuses them."""

    record: Record  # as stored
    stored_due_at: int | None
    commands: tuple[commands.DeferrableCommand | commands.Complete, ...]


def store_completion(
    services: Services, completion: Completion, invocation: Invocation, senders: dispatcher.Senders | None
) -> None:
    """Idempotent. With `senders`, it also makes the first attempt at the market's callback."""
    repository, record = OrderRepository(services), completion.record
    repository.set_stored_due_at(record.write_ids[-1], completion.stored_due_at)
    lease = repository.create_lease(invocation)
    if not dispatcher.has_time_to_send(repository, invocation):
        senders = None
    claims = [commands.ClaimEvent(record.market, lease)] if senders else []
    with log.bind_order_id(record.id), suppress(NotFound):
        try:
            record = repository.apply_with_retry(
                record, commands.Batch((*completion.commands, *claims)), invocation
            )
        except commands.LeaseLostError as error:  # through a cancel, or through this same write
            record = error.record
        if senders:
            dispatcher.dispatch_first_attempt(repository, senders, record, lease, invocation)
