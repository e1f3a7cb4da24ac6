"""Several commands in one write."""

import pytest

from purvey.engine.repository import OrderRepository
from purvey.orders import commands
from purvey.orders.record import Value
from tests.sample_supplier import (
    STEPS,
    create_job_market,
    record_method_calls,
)


def prepare_batch():
    market, _ = create_job_market(**STEPS)
    order, repository, writes = market.order("job"), OrderRepository(market.services), []
    record_method_calls(market.table, "put", writes)
    lease = repository.create_lease(market.invocation())
    start = commands.Start("work", lease, "steps")
    save = commands.SaveStep("draft", Value.from_json(b"1"), lease_id=lease.id)
    return (
        order,
        lambda *batch: repository.apply_command(order.id, commands.Batch(batch)),
        writes,
        start,
        save,
    )


def test_a_batch_is_one_write_and_a_refusal_applies_none_of_it():
    order, apply_batch, writes, start, save = prepare_batch()
    with pytest.raises(commands.Refused, match="no such proposal"):
        apply_batch(start, save, commands.Withdraw("a"))
    assert writes == []
    apply_batch(start, save, commands.Complete(Value.from_json(b"{}"), lease_id=save.lease_id))
    assert (writes, order.record.state, list(order.record.steps)) == (["put"], "completed", ["draft"])


def test_a_batch_applies_no_command_whose_lease_is_not_held():
    order, apply_batch, _, start, save = prepare_batch()
    with pytest.raises(commands.LeaseLostError):
        apply_batch(save, start)
    order.cancel()
    assert apply_batch(start, save).steps == {}
