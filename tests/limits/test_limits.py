import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack

import pytest

from purvey_cli import template
from tests.limits import memory_limit
from tests.limits.cases import LIMITS
from tests.limits.pathological_inputs import PATHOLOGICAL_CASES


@pytest.fixture(scope="module")
def run_with_limits():
    with ExitStack() as exit_stack:
        pools = []

        def run_in_process(function, *arguments):
            if not pools:
                spawn = multiprocessing.get_context("spawn")
                pools.append(
                    exit_stack.enter_context(ProcessPoolExecutor(1, spawn, memory_limit.set_memory_limit))
                )
            try:
                return pools[0].submit(function, *arguments).result()
            except BrokenProcessPool:
                pools.clear()
                pytest.fail("The process ran out of memory or CPU time", pytrace=False)

        yield run_in_process


@pytest.mark.parametrize(("row", "route"), [(row, route) for row in LIMITS for route in LIMITS[row].routes])
def test_limit_is_accepted_and_limit_plus_one_is_rejected(run_with_limits, row, route):
    limit = LIMITS[row]
    assert run_with_limits(memory_limit.send_case, row, route, limit.value) is None
    assert limit.routes[route][1] in (
        run_with_limits(memory_limit.send_case, row, route, limit.value + 1) or ""
    )


@pytest.mark.parametrize("name", PATHOLOGICAL_CASES)
def test_pathological_input_stays_within_the_memory_and_cpu_limits(run_with_limits, name):
    run_with_limits(memory_limit.run_pathological_case, name)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux counts mapped memory against RLIMIT_DATA")
def test_memory_limit_is_enforced_and_matches_template(run_with_limits):
    assert template.load_template()["Globals"]["Function"]["MemorySize"] * 2**20 == memory_limit.MEMORY_BYTES
    with pytest.raises(MemoryError):
        run_with_limits(memory_limit.allocate_bytes, memory_limit.MEMORY_BYTES)


def test_the_table_gives_each_limit_with_its_value_and_routes():
    text = (template.get_project_files_directory() / "docs/reference/limits.md").read_text(encoding="utf-8")
    rows = re.findall(r"(?m)^\| (.+?) \| ([0-9,]+) \| (.+?) \|", text)
    documented = {row: (int(value.replace(",", "")), set(routes.split(", "))) for row, value, routes in rows}
    assert documented == {row: (limit.value, set(limit.routes)) for row, limit in LIMITS.items()}
