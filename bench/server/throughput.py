"""Orders a second, latency and CPU time for each contestant."""

import statistics
import time
from collections import defaultdict

import uvloop

from bench.results import Report, compute_quartiles, format_quartiles, format_table, rotate_rounds
from bench.server.deployments import CONTESTANTS, install_peers
from bench.server.load import deploy_with_generator

ROUNDS = 3
WARM_UP_ORDERS = 500
MAX_ORDERS = 5000
MAX_SECONDS = 10  # of sending; the period of Purvey's reconciler, whose work belongs to the figures
# Name: whether a client waits for the callback before it sends its next order.
LOADS = {"after_acceptance": False, "after_callback": True}
_HEADINGS = {
    "after_acceptance": "Each client sends its next order after the acceptance",
    "after_callback": "Each client sends its next order after the callback",
}
_COLUMNS = {
    "orders_per_second": "Orders a second",
    "p50_ms": "p50, ms",
    "p99_ms": "p99, ms",
    "cpu_ms": "CPU per order, ms",
    "generator_cpu_ms": "Load generator's CPU, ms",
}
_COMPARISONS = {
    "sqlite_to_faster_peer": ("Purvey on SQLite", ("Restate", "DBOS on PostgreSQL"), 2, 3),
    "postgres_to_dbos": ("Purvey on PostgreSQL", ("DBOS on PostgreSQL",), 2, ""),
    "postgres_to_restate": ("Purvey on PostgreSQL", ("Restate",), "", 2),
}


async def measure_round(name: str) -> dict[str, dict[str, float]]:
    """Start the contestant `name`, and return its figures for each load."""
    figures = {}
    async with deploy_with_generator() as (deployment, generator):
        CONTESTANTS[name](deployment)
        await generator.check_protocol()
        await generator.generate_load(WARM_UP_ORDERS, MAX_SECONDS, awaits_callback=False)
        for load, awaits_callback in LOADS.items():
            cpu_seconds, own_cpu_seconds = deployment.read_cpu_seconds(), time.process_time()
            result = await generator.generate_load(MAX_ORDERS, MAX_SECONDS, awaits_callback=awaits_callback)
            order_count, percentiles = (
                len(result.latencies_ms),
                statistics.quantiles(result.latencies_ms, n=100),
            )
            figures[load] = {
                "orders_per_second": order_count / result.seconds,
                "p50_ms": percentiles[49],
                "p99_ms": percentiles[98],
                "generator_cpu_ms": (time.process_time() - own_cpu_seconds) * 1000 / order_count,
                "cpu_ms": (deployment.read_cpu_seconds() - cpu_seconds) * 1000 / order_count,
            }
    return figures


def build_report() -> Report:
    install_peers()
    rounds_by_name = defaultdict(list)
    for name in rotate_rounds(list(CONTESTANTS), ROUNDS):
        rounds_by_name[name].append(uvloop.run(measure_round(name)))
    figures = {
        load: {
            name: {
                column: compute_quartiles(sample[load][column] for sample in rounds_by_name[name])
                for column in _COLUMNS
            }
            for name in CONTESTANTS
        }
        for load in LOADS
    }
    tables = {
        _HEADINGS[load]: format_table(
            ["", *_COLUMNS.values()],
            [
                (
                    name,
                    format_quartiles(row["orders_per_second"]),
                    *(row[key]["median"] for key in list(_COLUMNS)[1:]),
                )
                for name, row in rows.items()
            ],
        )
        for load, rows in figures.items()
    }

    def compute_ratio(load: str, name: str, peers: tuple[str, ...]) -> float:
        rates = {contestant: row["orders_per_second"]["median"] for contestant, row in figures[load].items()}
        return round(rates[name] / max(rates[peer] for peer in peers), 2)

    ratios = {
        key: {load: compute_ratio(load, name, peers) for load in LOADS}
        for key, (name, peers, _, _) in _COMPARISONS.items()
    }
    tables["Orders a second, as a multiple of the peer's"] = format_table(
        ["", "Peer", "After the acceptance", "After the callback", "Target", "Aim"],
        [
            (name, peers[0] if len(peers) == 1 else "The faster", *ratios[key].values(), target, aim)
            for key, (name, peers, target, aim) in _COMPARISONS.items()
        ],
    )
    return Report({"throughput": figures, "throughput_ratios": ratios}, tables)
