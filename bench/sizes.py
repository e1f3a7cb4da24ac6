"""Every route and queue at a small and a large size, and at a tenth of the large one."""

from typing import Any

from bench.cases import Case, Scenarios, build_cases
from bench.function_pool import RecordedInvocation, create_function_pool
from bench.harness import Harness
from bench.results import Report, compute_quartiles, format_cell, format_table, rotate_rounds
from tests.aws import capacity_units

ROUNDS = 3
HEADER = ["", "Small", "CPU, ms", "AWS calls", "Large", "CPU, ms", "AWS calls", "CPU growth", "Write growth"]


def measure_case(case: Case) -> dict[int, Any]:
    case.run(case.sizes[len(case.sizes) // 2])  # loads what only this route needs
    samples: dict[int, list[RecordedInvocation]] = {size: [] for size in case.sizes}
    for size in rotate_rounds(list(case.sizes), ROUNDS):
        samples[size].append(case.run(size))
    return {size: _summarize_invocations(invocations) for size, invocations in samples.items()}


def _summarize_invocations(invocations: list[RecordedInvocation]) -> dict[str, Any]:
    # Use the round with the fewest calls, since one round may also have fetched the secret again.
    cheapest = min(invocations, key=RecordedInvocation.count_aws_calls)
    return {
        "cpu_ms": compute_quartiles(invocation.result.cpu_ms for invocation in invocations),
        "aws_calls": cheapest.count_aws_calls(),
        "write_units": capacity_units.compute_units(cheapest.calls, indexes=[]).writes.total(),
    }


def build_row(case: Case, figures_by_size: dict[int, Any]) -> list[object]:
    def build_cells(size: int) -> list[object]:
        name = f"{format_cell(size)} {case.unit}".strip()
        return [name, figures_by_size[size]["cpu_ms"]["median"], figures_by_size[size]["aws_calls"]]

    if len(case.sizes) == 1:
        return [case.label, *build_cells(*case.sizes), *[""] * 5]
    small, tenth, large = case.sizes
    cpu = figures_by_size[large]["cpu_ms"]["median"] / figures_by_size[tenth]["cpu_ms"]["median"]
    units = figures_by_size[tenth]["write_units"]
    writes = f"{figures_by_size[large]['write_units'] / units:.1f}" if units else ""
    return [case.label, *build_cells(small), *build_cells(large), f"{cpu:.1f}", writes]


def build_report(harness: Harness) -> Report:
    harness = harness.with_new_stacks("sizes")
    figures: dict[str, dict[int, Any]] = {}
    tables = {}
    with create_function_pool(
        harness, lambda name: harness.get_purvey_code(name, harness.proxy, large_payloads=True)
    ) as invoke_function:
        for heading, group in build_cases(Scenarios(invoke_function)).items():
            figures |= {case.label: measure_case(case) for case in group}
            tables[heading] = format_table(HEADER, [build_row(case, figures[case.label]) for case in group])
    return Report({"sizes": figures}, tables)
