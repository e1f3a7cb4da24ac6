"""AWS usage of one example order, from acceptance to its last callback, and of one reconciler run."""

import math
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bench.builds import BENCH_DIRECTORY
from bench.function_pool import RecordedInvocation, create_function_pool, run_invocation_chain
from bench.harness import Harness
from purvey.engine import attachments
from purvey_cli import template as templates
from tests.aws import capacity_units
from tests.deployed import lambda_events

ROUNDS = 9
ONE_CPU_MB = 1769  # a function with less memory gets a proportional share of one vCPU
# Assumed, as nothing here reaches AWS. Lambda bills the waiting.
WAIT_MS = {"SendMessage": 10, "SendMessageBatch": 10, "S3 PUT": 30, "Callback": 100}
DYNAMODB_WAIT_MS = 5
# Calculated: the check reads the file's item and its order, and writes the item and the due index.
ATTACHMENT_CHECK_UNITS = 2
PLATFORM_LOG_BYTES = 300  # START, END and REPORT


@dataclass(frozen=True)
class Usage:
    template: templates.Template
    calls: Counter[str]
    invocations: Counter[str]  # by function, as are the next two
    billed_ms: Counter[str]
    megabytes: dict[str, int]
    cpu_ms: float
    messages: int
    units: capacity_units.CapacityUnits
    fair_messages: int  # those with a message group
    attachments: int  # table items of files, each of which the reconciler updates a day later
    file_bytes: int
    log_bytes: int
    metrics: set[bytes]

    @property
    def aws_calls(self) -> int:
        return self.calls.total() - self.calls["Callback"]

    @property
    def write_units(self) -> int:
        return self.units.writes.total() + self.attachments * ATTACHMENT_CHECK_UNITS

    @property
    def read_units(self) -> float:
        return self.units.reads + self.attachments * ATTACHMENT_CHECK_UNITS

    @property
    def gb_seconds(self) -> float:
        return sum(ms * self.megabytes[name] for name, ms in self.billed_ms.items()) / 1024 / 1000


def compute_usage(rounds: Sequence[list[RecordedInvocation]], template: templates.Template) -> Usage:
    """Times and calls are the medians of the rounds. A round with a stalled worker has an extra write."""
    rounds = sorted(rounds, key=lambda chain: sum(len(invocation.calls) for invocation in chain))
    chain, megabytes = rounds[len(rounds) // 2], {}
    billed_ms: Counter[str] = Counter()
    cpu = [
        statistics.median(invocation.result.cpu_ms for invocation in invocations)
        for invocations in zip(*rounds, strict=True)
    ]
    for invocation, cpu_ms in zip(chain, cpu, strict=True):
        settings = template["Resources"][f"{invocation.function.title()}Function"]["Properties"]
        megabytes[invocation.function] = memory = (template["Globals"]["Function"] | settings)["MemorySize"]
        waits = sum(WAIT_MS.get(call.operation, DYNAMODB_WAIT_MS) for call in invocation.calls)
        billed_ms[invocation.function] += math.ceil(cpu_ms * max(1, ONE_CPU_MB / memory) + waits)
    calls = [call for invocation in chain for call in invocation.calls]
    units = capacity_units.compute_units(calls, _list_indexes(template))
    return Usage(
        template=template,
        calls=Counter(call.operation for call in calls),
        invocations=Counter(invocation.function for invocation in chain),
        billed_ms=billed_ms,
        megabytes=megabytes,
        cpu_ms=sum(cpu),
        messages=sum(len(invocation.list_queued_events()) for invocation in chain),
        units=units,
        fair_messages=sum(call.request.count(b'"MessageGroupId"') for call in calls),
        attachments=sum(key.startswith(attachments.KEY_PREFIX) for _, key in units.rows),
        file_bytes=sum(len(call.request) for call in calls if call.operation == "S3 PUT"),
        log_bytes=sum(len(invocation.log) + PLATFORM_LOG_BYTES for invocation in chain),
        metrics={name for invocation in chain for name in re.findall(rb'"Name": ?"(\w+)"', invocation.log)},
    )


def _list_indexes(template: templates.Template) -> list[dict[str, Any]]:
    tables = templates.filter_resources(template, "AWS::DynamoDB::Table").values()
    return [index for table in tables for index in table["Properties"].get("GlobalSecondaryIndexes", [])]


def measure_usage(harness: Harness) -> tuple[Usage, Usage, Usage]:
    """Returns the usage of Purvey's order, the baseline's order, and an idle reconciler run."""
    harness = harness.with_new_stacks("usage")
    with (
        create_function_pool(harness, lambda name: harness.get_purvey_code(name, harness.proxy)) as purvey,
        create_function_pool(
            harness, lambda name: harness.get_baseline_code(name, harness.proxy)
        ) as baseline,
    ):
        reconciler_rounds = [[purvey("sweeper", {})] for _ in range(1 + ROUNDS)][1:]
        rounds = [
            [
                run_invocation_chain(
                    invoke_function, invoke_function("intake", lambda_events.build_invoke_event())
                )
                for invoke_function in (purvey, baseline)
            ]
            for _ in range(1 + ROUNDS)
        ]
    purvey_rounds, baseline_rounds = zip(*rounds[1:], strict=True)  # the first round is cold
    for chain in (*purvey_rounds, *baseline_rounds):
        callback_types = [kind for invocation in chain for kind in invocation.list_callback_types()]
        if callback_types[-1:] != ["completed"]:
            raise RuntimeError(f"An order ended with the callbacks {callback_types}")
    template = templates.load_template()
    return (
        compute_usage(purvey_rounds, template),
        compute_usage(baseline_rounds, templates.load_template(BENCH_DIRECTORY / "baseline/template.yaml")),
        compute_usage(reconciler_rounds, template),
    )
