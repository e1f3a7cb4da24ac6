"""Runs a range of seeds, or formats the history of one."""

import time
import traceback
from collections import Counter
from dataclasses import dataclass, field

from tests.simulation.order_trace import Violation
from tests.simulation.simulation import Simulation, patch_product

QUICK_RANGE = range(1, 601)


@dataclass
class Totals:
    seeds: int = 0
    cpu_seconds: float = field(default=0, compare=False)
    faults: Counter = field(default_factory=Counter)
    coverage: Counter = field(default_factory=Counter)
    final_states: Counter = field(default_factory=Counter)
    races: Counter = field(default_factory=Counter)
    violations: list = field(default_factory=list)  # of (seed, text)

    def merge_totals(self, other):
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)


def run_seeds(seeds, *, keep_going=False):
    totals, started_at = Totals(), time.process_time()
    with patch_product():
        for seed in seeds:
            simulation = Simulation(seed)
            try:
                simulation.run()
            except Violation as violation:
                totals.violations.append((seed, str(violation)[:300]))
            totals.seeds += 1
            totals.faults.update(simulation.faults.counts)
            for name in ("coverage", "final_states", "races"):
                getattr(totals, name).update(getattr(simulation, name))
            if totals.violations and not keep_going:
                break
    totals.cpu_seconds = time.process_time() - started_at
    return totals


def format_history(seed):
    """Returns all events or, after a violation, those that concern the failing order."""
    simulation = Simulation(seed, record_history=True)
    try:
        with patch_product():
            simulation.run()
    except Violation as violation:
        failing_trace = violation.trace
        lines = [
            line for trace, line in simulation.history if not failing_trace or trace in (failing_trace, None)
        ]
        if failing_trace:
            action_spec = failing_trace.action_spec
            kind = f"{action_spec.mode}, {action_spec.code}" + ", a test order" * failing_trace.is_test
            lines.insert(0, f"Order {failing_trace.number}: {action_spec.name} ({kind}). * marks a lease.")
        cause = traceback.format_exception(violation.__cause__) if violation.__cause__ else []
        return "\n".join([*lines, *cause, f"VIOLATED {violation}"])
    return "\n".join(f"{trace.number if trace else ' '} {line}" for trace, line in simulation.history)
