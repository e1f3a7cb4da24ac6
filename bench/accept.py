"""Accepting an async order: Purvey, the baseline and the lower bound, measured in alternation."""

import json
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from operator import truediv
from typing import Any

from bench.function import Function, FunctionCode
from bench.harness import Harness
from bench.https import serve_over_https
from bench.recording_proxy import RecordingProxy
from bench.results import Report, compute_quartiles, format_quartiles, format_table, rotate_rounds
from tests.deployed import lambda_events

COLD_ROUNDS, HTTPS_ROUNDS = 11, 7
EXTRA_COLD_ROUNDS = 30  # for `cold_start`, whose margin is smaller than the noise of a few rounds
WARM_UP, WARM_ROUNDS, ORDERS_PER_ROUND = 20, 30, 10
# The maximum ratio of Purvey to the baseline.
TARGETS = {"cold_start": 0.5, "cold_start_as_built": 0.25, "warm_cpu": 0.5, "aws_calls": 0.5, "memory": 0.7}
NAMES = {
    "purvey": "Purvey",
    "baseline": "Baseline, with bytecode",
    "baseline_as_built": "Baseline, as built",
    "lower_bound": "Lower bound",
    "empty": "Empty handler",
}


def get_code_factories(harness: Harness) -> dict[str, Callable[[RecordingProxy | None], FunctionCode]]:
    return {
        "purvey": partial(harness.get_purvey_code, "intake"),
        "baseline": partial(harness.get_baseline_code, "intake"),
        "baseline_as_built": partial(harness.get_baseline_code, "intake", bytecode=False),
        "lower_bound": partial(harness.get_bare_code, "lower_bound"),
        "empty": partial(harness.get_bare_code, "empty"),
    }


def measure_cold_starts(
    harness: Harness, codes: dict[str, FunctionCode], rounds: int
) -> dict[str, list[float]]:
    samples: dict[str, list[float]] = {name: [] for name in codes}
    for name in rotate_rounds(list(codes), 1 + rounds):
        with harness.start_function(codes[name]) as function:
            result = function.invoke_handler(lambda_events.build_invoke_event())
            result.read_response("accepted")
            samples[name].append(round(result.wall_ms, 1))
    return {name: values[1:] for name, values in samples.items()}  # the first round only fills the page cache


def measure_warm_invocations(harness: Harness, codes: dict[str, FunctionCode]) -> dict[str, dict[str, Any]]:
    def measure_cpu_ms(function: Function, orders: int) -> float:
        invocations = [function.invoke_handler(lambda_events.build_invoke_event()) for _ in range(orders)]
        for result in invocations:
            result.read_response("accepted")
        # A mean, to include garbage collections.
        return statistics.mean(result.cpu_ms for result in invocations)

    samples: dict[str, list[float]] = {name: [] for name in codes}
    with ExitStack() as stack:
        functions = {name: stack.enter_context(harness.start_function(code)) for name, code in codes.items()}
        for function in functions.values():
            measure_cpu_ms(function, WARM_UP)
        for name in rotate_rounds(list(codes), WARM_ROUNDS):
            samples[name].append(measure_cpu_ms(functions[name], ORDERS_PER_ROUND))
        peaks = {name: round(function.read_peak_mb(), 1) for name, function in functions.items()}
    runtime_overhead_ms = statistics.median(samples["empty"])
    return {
        name: {"warm_cpu_ms": [round(ms - runtime_overhead_ms, 3) for ms in values], "peak_mb": peaks[name]}
        for name, values in samples.items()
    }


def list_aws_calls(harness: Harness, code: FunctionCode) -> list[str]:
    with harness.start_function(code) as function:
        function.invoke_handler(lambda_events.build_invoke_event())
        harness.proxy.drain_calls()
        function.invoke_handler(lambda_events.build_invoke_event()).read_response("accepted")
    return [call.operation for call in harness.proxy.drain_calls()]


def assert_equivalent_behaviour(harness: Harness, code: FunctionCode) -> None:
    """Rejects an implementation that skips a check, since its timing would not be comparable."""
    order_id = lambda_events.new_order_id()
    with harness.start_function(code) as function:
        function.invoke_handler(lambda_events.build_invoke_event(secret="whsec_other")).read_body(401)
        first, repeat = (
            function.invoke_handler(lambda_events.build_invoke_event(order_id=order_id)).read_response(
                "accepted"
            )
            for _ in range(2)
        )
        invalid = lambda_events.build_invoke_event(input=lambda_events.ARTICLE | {"title": ""})
        changed = lambda_events.build_invoke_event(
            input=lambda_events.ARTICLE | {"title": "另一篇"}, order_id=order_id
        )
        codes = {
            function.invoke_handler(event).read_response("failed")["error"]["code"]
            for event in (invalid, changed)
        }
    if first != repeat or codes != {"invalid_input"}:
        raise RuntimeError(f"{code.handler} skips a required check: {json.dumps([first, repeat, *codes])}")


def measure_all(harness: Harness) -> dict[str, dict[str, Any]]:
    factories = get_code_factories(harness)
    codes = {name: factory(None) for name, factory in factories.items()}
    for name in ("purvey", "baseline"):
        assert_equivalent_behaviour(harness, codes[name])
    cold_results, warm_results = (
        measure_cold_starts(harness, codes, COLD_ROUNDS),
        measure_warm_invocations(harness, codes),
    )
    extra_codes = {name: codes[name] for name in ("purvey", "baseline", "lower_bound")}
    for name, samples in measure_cold_starts(harness, extra_codes, EXTRA_COLD_ROUNDS).items():
        cold_results[name] += samples
    figures = {
        name: warm_results[name]
        | {"cold_ms": cold_results[name], "calls": list_aws_calls(harness, factories[name](harness.proxy))}
        for name in codes
    }
    with serve_over_https(harness) as (builds, tls_proxy):
        factories = get_code_factories(replace(harness, builds=builds))
        secure_codes = {name: factories[name](tls_proxy) for name in ("purvey", "baseline", "lower_bound")}
        https_results = measure_cold_starts(harness, secure_codes, HTTPS_ROUNDS)
    for name, measurements in https_results.items():
        figures[name]["cold_https_ms"] = measurements
    return figures


def compute_ratios(figures: dict[str, dict[str, Any]], implementation: str) -> dict[str, float]:
    measured, baseline = figures[implementation], figures["baseline"]

    def compute_median_ratio(measure: str, reference: dict[str, Any]) -> float:
        """Pairs the samples by round, so that a temporary slowdown of the machine affects both."""
        return float(statistics.median(map(truediv, measured[measure], reference[measure])))

    ratios_by_name = {
        "cold_start": compute_median_ratio("cold_ms", baseline),
        "cold_start_as_built": compute_median_ratio("cold_ms", figures["baseline_as_built"]),
        "warm_cpu": compute_median_ratio("warm_cpu_ms", baseline),
        "aws_calls": len(measured["calls"]) / len(baseline["calls"]),
        "memory": measured["peak_mb"] / baseline["peak_mb"],
    }
    return {name: round(value, 3) for name, value in ratios_by_name.items()}


def build_report(harness: Harness) -> Report:
    figures = measure_all(harness)
    ratios_by_name, lower_bounds = compute_ratios(figures, "purvey"), compute_ratios(figures, "lower_bound")
    header = ["", "Cold start, ms", "Over HTTPS, ms", "Warm CPU, ms", "AWS calls", "Peak memory, MB"]
    rows = [
        (
            NAMES[name],
            format_quartiles(compute_quartiles(measurements["cold_ms"])),
            format_quartiles(compute_quartiles(measurements["cold_https_ms"]))
            if "cold_https_ms" in measurements
            else "",
            format_quartiles(compute_quartiles(measurements["warm_cpu_ms"])) if measurements["calls"] else "",
            len(measurements["calls"]),
            measurements["peak_mb"],
        )
        for name, measurements in figures.items()
    ]
    ratio_rows = [
        (f"`{name}`", ratios_by_name[name], target, lower_bounds[name]) for name, target in TARGETS.items()
    ]
    tables = {
        "Accepting an async order": format_table(header, rows),
        "As a share of the baseline": format_table(["Ratio", "Purvey", "Target", "Lower bound"], ratio_rows),
    }
    return Report({"ratios": ratios_by_name, "accept": figures}, tables)
