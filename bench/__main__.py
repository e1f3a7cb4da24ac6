"""Runs the parts named, or all, prints their tables and writes .bench/results.json."""

import argparse
import json
import os
import platform
import re
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

from bench import accept, admin_reads, backends, chat, cold_starts, cost, features, local, month_end, sizes
from bench.builds import BENCH_DIRECTORY, build_all
from bench.harness import Harness, create_harness
from bench.results import Report
from bench.server import footprint, throughput
from purvey_cli.emulator import isolate_aws_environment

RESULTS = BENCH_DIRECTORY.parent / ".bench/results.json"
UNREACHABLE_URL = "http://127.0.0.1:9"

# Each part receives a lazy getter for the harness, because only some need the builds.
PARTS: dict[str, Callable[[Callable[[], Harness]], Report]] = {
    "accept": lambda get_harness: accept.build_report(get_harness()),
    "starts": lambda get_harness: cold_starts.build_report(get_harness()),
    "sizes": lambda get_harness: sizes.build_report(get_harness()),
    "features": lambda get_harness: features.build_report(get_harness()),
    "chat": lambda _: chat.build_report(),
    "backends": lambda _: backends.build_report(),
    "desk": lambda _: admin_reads.build_report(),
    "month": lambda _: month_end.build_report(),
    "local": lambda _: local.build_report(),
    "server": lambda _: footprint.build_report(),
    "throughput": lambda _: throughput.build_report(),
    "cost": lambda get_harness: cost.build_report(get_harness()),
}


def describe_machine() -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    return f"{os.process_cpu_count()} cores of {models[0]}, Linux, Python {platform.python_version()}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("parts", nargs="*", choices=list(PARTS))
    selected_parts = parser.parse_args().parts or list(PARTS)
    if sys.platform != "linux":
        parser.error("The benchmark reads CPU time and memory as Linux reports them. Run it on Linux.")
    isolate_aws_environment(os.environ, UNREACHABLE_URL)
    results: dict[str, Any] = {"machine": describe_machine()}
    print(f"Measured on {describe_machine()}.")
    with ExitStack() as stack:
        get_harness = cache(lambda: stack.enter_context(create_harness(stack.enter_context(build_all()))))
        for name in selected_parts:
            started_at = time.monotonic()
            report = PARTS[name](get_harness)
            for heading, table in report.tables.items():
                print(f"\n### {heading}\n\n{table}", flush=True)
            print(f"[{name}: {time.monotonic() - started_at:.0f} s]", file=sys.stderr)
            ratios = results.get("ratios", {}) | report.figures.get("ratios", {})  # several parts add to them
            results |= report.figures | {"ratios": ratios}
            RESULTS.parent.mkdir(exist_ok=True)
            RESULTS.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
