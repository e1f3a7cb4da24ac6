"""`make soak ORDERS=5000 KILLS=50`: real processes under SIGKILL, on SQLite, PostgreSQL and emulated AWS."""

import argparse
import asyncio
import os
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from random import Random

from purvey_cli import emulator
from tests.postgres import run_postgres
from tests.soak.aws_target import AwsTarget
from tests.soak.invariants import explain_lost_confirmation
from tests.soak.runner import SoakConfig, SoakRunner
from tests.soak.server_target import ServerTarget

TARGET_NAMES = ("sqlite", "postgres", "aws")


@contextmanager
def create_target(name, directory, random, skip_time):
    if name == "aws":
        with emulator.run_emulator() as aws:
            yield AwsTarget(aws.create_stack("soak"), random, skip_time=skip_time)
    elif name == "postgres":
        with run_postgres() as postgres:
            yield ServerTarget(directory, random, postgres)
    else:
        yield ServerTarget(directory, random)


@contextmanager
def redirect_stderr_descriptor(path):
    original_descriptor = os.dup(2)
    with path.open("ab") as log:
        os.dup2(log.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(original_descriptor, 2)


def run_soak(name, options):
    """Returns the number of discrepancies."""
    directory, started_at = Path(tempfile.mkdtemp(prefix=f"purvey-soak-{name}-")), time.monotonic()
    print(f"\n{name}: the logs and the journal are in {directory}, and are kept if the soak fails.")
    random = Random(options.seed)
    with (
        redirect_stderr_descriptor(directory / "log"),
        create_target(name, directory, random, options.skip_time) as target,
    ):
        runner = SoakRunner(SoakConfig(options.orders, options.kills), target, directory, random)
        asyncio.run(runner.run(print))

    callbacks = sum((attempt.order.outcome_counts for attempt in runner.attempts if attempt.order), Counter())
    for title, counts in {
        "Kills": target.kill_counts,
        **target.get_statistics(),
        "Operator actions": runner.operator.operation_counts,
        "Callbacks by Relay's result": callbacks,
        "Delivered results that count as unconfirmed": Counter(
            filter(None, map(explain_lost_confirmation, runner.records.values()))
        ),
        "Orders by final state": Counter(record.state for record in runner.records.values()),
    }.items():
        print(f"\n{title}", *(f"{count:12,}  {label}" for label, count in sorted(counts.items())), sep="\n")
    discrepancies = runner.find_discrepancies()
    print("", *discrepancies, sep="\n")
    print(
        f"{name}: {options.orders:,} orders, {target.kill_counts.total()} kills, "
        f"{len(list(directory.glob('died-*')))} orders that killed their own process, "
        f"{sum(map(len, runner.journal.values())):,} side effects, {len(runner.sales):,} sales records, "
        f"slowest order {max(attempt.duration_seconds for attempt in runner.attempts):.0f} s, "
        f"{len(discrepancies)} discrepancies, {time.monotonic() - started_at:.0f} s"
    )
    if not discrepancies:
        shutil.rmtree(directory)
    return len(discrepancies)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("targets", nargs="*", choices=TARGET_NAMES, help="all by default")
    parser.add_argument("--orders", type=int, default=5000)
    parser.add_argument("--kills", type=int, default=50, help="external kills; some orders add more")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--skip-time",
        action="store_true",
        help="on aws, advance the clock instead of waiting for leases",
    )
    options = parser.parse_args()
    if not 0 <= options.kills <= options.orders > 0:
        parser.error("give at least one order, and no more kills than orders")
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped too
    emulator.isolate_aws_environment(os.environ, "http://127.0.0.1:0")
    return 1 if sum(run_soak(name, options) for name in options.targets or TARGET_NAMES) else 0


if __name__ == "__main__":
    sys.exit(main())
