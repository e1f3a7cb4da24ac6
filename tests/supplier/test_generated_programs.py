"""Crashes generated supplier programs at every write. PURVEY_TEST_PROGRAM_COUNT sets the number of seeds."""

import itertools
import logging
import os
from contextlib import suppress

import pytest

from purvey.engine import log, replay
from purvey.orders.commands import Refused
from purvey.testing import Market
from purvey.testing.stack import Crash
from tests.supplier.program_generator import Program

PROGRAM_COUNT = int(os.environ.get("PURVEY_TEST_PROGRAM_COUNT", 10))
CHANGES = (None, "new_field", None, "once_name", "field_name")


class CrashInjector:
    """Kills the worker at its write number `write_index`, before or after the table applies it."""

    def __init__(self, market, write_index, is_applied):
        self.has_crashed = False
        write_indexes, put_item = itertools.count(), market.table.put

        def put_or_crash(item, **options):
            self.has_crashed |= (is_target := next(write_indexes) == write_index)
            if is_applied or not is_target:
                put_item(item, **options)
            if is_target:
                raise Crash

        market.table.put = put_or_crash


def resolve_hold(market, order, program, change):
    """Act as an operator, who looks up what really happened."""
    if "cannot read" in order.held:
        assert change == "field_name" and "'lines.copies' was renamed or removed" in order.held
        market.deploy_app(program.get_app(None))
        order.staff.resume()
        return
    assert "unknown" in order.held or ("skipped" in order.held and change == "once_name"), order.held
    section = order.record.irreversible
    effect_id = section and section.step.partition("@")[0]
    order.staff.resume(*[token for id, token, _ in program.effects if id == effect_id])


def run_program(program, change, write_index, is_applied):
    """Check the invariants, and return whether the run had a write number `write_index`."""
    program.reset_state()
    market = Market(program.get_app(None))
    order = market.order("job", items=[{"copies": 500}], voucher="TEA-42")
    injector = CrashInjector(market, write_index, is_applied)
    market.run(seconds=10)
    market.deploy_app(program.get_app(change))
    for _ in range(100):
        market.run(minutes=4)
        if order.record.has_ended:
            break
        with pytest.MonkeyPatch.context() as patch, suppress(Refused):  # the input may have timed out
            patch.setattr(market.table, "put", type(market.table).put.__get__(market.table))
            if (request := order.record.pending_input) and program.flip_coin():
                order.staff.submit_input(request.name, {"choice": program.flip_coin()})
        if order.held:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(market.table, "put", type(market.table).put.__get__(market.table))
                resolve_hold(market, order, program, change)
    context = f"write {write_index}, applied {is_applied}: {order}"
    effect_ids, tokens, input_texts = zip(*program.effects, strict=True)
    assert len(set(effect_ids)) == len(effect_ids), context
    assert order.state == "completed", context
    assert order.output["tokens"] == sorted(tokens), context
    assert set(input_texts) == {order.output["input_text"]}, context
    assert order.output["total"] == order.output["increment_count"], context
    assert {len(values) for values in program.observations.values()} == {1}, context
    return injector.has_crashed


@pytest.mark.parametrize("seed", range(PROGRAM_COUNT))
def test_no_once_repeats_and_the_result_lists_the_effects_that_ran(seed, monkeypatch, caplog):
    caplog.set_level(logging.CRITICAL, "purvey")
    monkeypatch.setattr(log, "log_failure", lambda *_, **__: None)  # formatting tracebacks is slow
    program, change = Program(seed), CHANGES[seed % len(CHANGES)]
    if change == "once_name":  # no thread will replay the old names
        monkeypatch.setattr(replay, "_CONCURRENT_REPLAY_TIMEOUT_SECONDS", 0)
    for write_index in itertools.count():
        if not sum(run_program(program, change, write_index, is_applied) for is_applied in (False, True)):
            break
    assert write_index >= 8
