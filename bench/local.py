"""Latency on a developer's machine: the command line, `purvey dev` and `Market`."""

import os
import runpy
import shutil
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.builds import BENCH_DIRECTORY, compile_purvey
from bench.results import Report, compute_quartiles, format_quartiles, format_table
from purvey.testing import Market
from purvey.testing.fake_relay.client import connect_relay
from purvey_cli.dev.child_process import PURVEY_COMMAND, spawn_dev_server
from tests.deployed import lambda_events

ROUNDS = 3
TIMEOUT_SECONDS = 60
EDIT_SECONDS = 2.5  # before a save; the processes of the next reload start meanwhile


class Stopwatch:
    def __init__(self) -> None:
        self.samples: dict[str, list[float]] = defaultdict(list)

    @contextmanager
    def __call__(self, label: str) -> Iterator[None]:
        started_at = time.perf_counter()
        yield
        self.samples[label].append((time.perf_counter() - started_at) * 1000)


def wait_until(predicate: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not predicate():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{predicate!r} was still false after {TIMEOUT_SECONDS} s")
        time.sleep(0.002)


def time_dev(stopwatch: Stopwatch) -> None:
    with TemporaryDirectory(prefix="purvey-bench-") as temporary_directory, ExitStack() as stack:
        directory = Path(temporary_directory)
        service = (
            shutil.copytree(BENCH_DIRECTORY.parent / "layers/service", directory / "service") / "service.py"
        )
        environ = os.environ | {"RELAY_SECRET": lambda_events.RELAY_SECRET}
        with stopwatch("`purvey dev`: start"):
            dev = stack.enter_context(
                spawn_dev_server(directory, ["--app", str(service)], environ, directory / "log")
            )
        server_info = dev.get_info()
        assert server_info is not None
        relay = stack.enter_context(
            connect_relay(
                f"{server_info.url}/relay", lambda_events.RELAY_SECRET, via=server_info.fake_relay_url
            )
        )

        def time_order(label: str) -> None:
            order = relay.create_order("async")
            with stopwatch(f"`purvey dev`: {label}, from sending it to its last callback"):
                relay.invoke_action(order, "publish_article", lambda_events.ARTICLE)
                wait_until(lambda: order.is_terminal)

        time_order("the first order")
        for _ in range(3):
            time_order("a later order")
        time.sleep(EDIT_SECONDS)
        with stopwatch("`purvey dev`: from a save to the new code"):
            service.write_bytes(service.read_bytes() + b"\n")
            wait_until(lambda: "Reloaded" in dev.log)


def time_market(stopwatch: Stopwatch) -> None:
    app = runpy.run_path(str(BENCH_DIRECTORY / "large_payloads/service.py"))["app"]

    def time_step_orders(label: str, orders: int, steps: int) -> None:
        with stopwatch(f"`Market`: {label}"):
            market = Market(app)
            placed = [market.order("run_steps", amount=steps) for _ in range(orders)]
            market.run(days=2)
        if {order.state for order in placed} != {"completed"}:
            raise RuntimeError(f"An order did not complete: {placed[0]}")

    for orders in (1, 100, 1_000):
        time_step_orders(f"{orders:,} of a two-step order, and two days", orders, 2)
    for steps in (20, 200):
        time_step_orders(f"an order of {steps} steps", 1, steps)


def build_report() -> Report:
    compile_purvey()
    stopwatch = Stopwatch()
    for _ in range(ROUNDS):
        with stopwatch("`purvey --help`"):
            subprocess.run([*PURVEY_COMMAND, "--help"], check=True, capture_output=True)
        time_dev(stopwatch)
        time_market(stopwatch)
    figures = {label: compute_quartiles(values) for label, values in stopwatch.samples.items()}
    rows = [(label, format_quartiles(quartiles)) for label, quartiles in figures.items()]
    return Report({"local": figures}, {"On a developer's machine": format_table(["", "ms"], rows)})
