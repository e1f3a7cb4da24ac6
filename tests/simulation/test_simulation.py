"""The quick seed range violates no invariant, and the simulation detects every mutation."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulation import mutations, recorded_seeds, seeds
from tests.simulation.fault_injection import FAULTS
from tests.simulation.releases import CHANGES

INCIDENTS = {
    "AWS outage",
    "Relay outage of minutes",
    "Relay outage of hours or days",
    "killed at the deadline",
    "process with a skewed clock",
    "secret rotated",
    "stack without its secret",
    *(f"redeploy: {change}" for change in CHANGES),
}
COVERAGE_POINTS = {
    "account bound",
    "chat answered",
    "dead-letter message redriven",
    "held order resolved",
    "input received",
    "input refused: already_submitted",
    "input refused: ended",
    "input refused: input_timed_out",
    "input timed out",
    "on_cancel run",
    "page stored",
    "withdrawn work reported",
    "write-off reported",
    "order resent by Relay's administrator",
    "sale at an earlier price",
    "selection",
    "side effect",
    "unauthenticated request rejected",
    "step error caught",
    "stream",
    "task group",
    "thread pool",
    "try_cancel stopped the work",
    "value spilled to the bucket",
    "webhook or notification",
    "version conflict",
}


def run_simulation_command(*arguments, hash_seed="0"):
    return subprocess.run(
        [sys.executable, "-m", "tests.simulation", *arguments],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "PYTHONHASHSEED": hash_seed},
        capture_output=True,
        text=True,
    )


def strip_timing(run):
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout.rpartition(" violations, ")[0]


def test_the_quick_range_injects_every_fault_and_violates_no_invariant():
    totals = seeds.run_seeds(seeds.QUICK_RANGE)
    assert not totals.violations, seeds.format_history(totals.violations[0][0])
    assert set(totals.faults) == {*FAULTS, *INCIDENTS}
    assert set(totals.coverage) == COVERAGE_POINTS
    assert set(totals.final_states) == {"completed", "failed", "cancelled", "held", "never stored"}


@pytest.mark.parametrize("bug", mutations.MUTATIONS)
def test_the_quick_range_detects_each_mutation(bug):
    detection = recorded_seeds.find_violation(bug)
    assert detection, "no seed of the quick range detects the mutation"
    seed, violation = detection
    assert not seeds.run_seeds([seed]).violations, f"seed {seed} fails without the bug too: {violation}"


def test_the_market_models_and_invariants_import_only_product_entry_points():
    imported_names = set()
    for name in ("relay", "relay_order", "slashx", "response_monitor", "order_trace", "invariants"):
        for node in ast.walk(ast.parse(Path(__file__).with_name(f"{name}.py").read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported_names |= {
                    f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names
                }
    assert {name for name in imported_names if name.startswith("purvey")} == {
        "purvey.markets.relay.handler.handle_request",
        "purvey.markets.slashx.handler",
        "purvey.markets.slashx.runs",
        "purvey.markets.slashx.response_writer.ClientDisconnectedError",
        "purvey.engine.ports.HttpReply",
    }


def test_a_seed_has_the_same_history_regardless_of_earlier_seeds():
    histories = {seed: seeds.format_history(seed) for seed in range(1, 21)}
    assert len(set(histories.values())) == 20
    assert {seed: seeds.format_history(seed) for seed in reversed(histories)} == histories


def test_recording_the_history_does_not_change_the_faults():
    for seed in range(1, 21):
        faults = seeds.run_seeds([seed]).faults
        del faults["process with a skewed clock"]  # too frequent to be logged
        assert sorted(re.findall(r"FAULT (.*)", seeds.format_history(seed))) == sorted(faults.elements())


def test_a_seed_replays_exactly_in_another_process_under_another_hash_seed():
    assert strip_timing(run_simulation_command("7", hash_seed="1")).startswith(seeds.format_history(7) + "\n")
    first, second = (
        run_simulation_command("1-60", hash_seed="2"),
        run_simulation_command("1-60", "--jobs", "2", hash_seed="3"),
    )
    assert strip_timing(first) == strip_timing(second)
    assert first.stdout.splitlines()[-1].startswith("60 seeds, 600 orders, ")


def test_a_violation_prints_its_history_and_how_to_replay_it_and_fails_the_command():
    bug = "irreversible code is rerun after a crash"
    run = run_simulation_command("1-600", "--bug", bug)
    history = run.stdout.partition("\nFaults injected")[0]
    assert run.returncode == 1
    assert re.match(r"Order \d: \w+ \(", history)
    assert len(re.findall(r"irreversible \w+ begins", history)) >= 2 and "stored by " in history
    assert "\nVIOLATED promise 3, never twice" in history
    assert " 1 violations, " in run.stdout.splitlines()[-1]

    seed = re.search(rf'^make simulate SEEDS=(\d+) BUG="{bug}"', run.stdout, re.MULTILINE)[1]
    again = run_simulation_command(seed, "--bug", bug, hash_seed="1")
    assert again.returncode == 1 and again.stdout.startswith(history)


def test_a_descending_range_is_rejected_instead_of_passing_with_no_seeds():
    run = run_simulation_command("9-1")
    assert run.returncode == 2 and "such as 7 or 1-1000" in run.stderr
