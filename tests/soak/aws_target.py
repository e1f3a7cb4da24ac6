"""The soak's AWS target: the Lambda handlers against the emulator, behind a proxy that injects faults."""

import dataclasses
import os
from collections import Counter
from contextlib import asynccontextmanager

import httpx

from purvey.engine import serialization
from purvey.persistence.aws.dynamodb_rows import decode_item
from purvey_cli import template
from tests.lambda_emulation import gateway
from tests.lambda_emulation.event_sources import SqsEventSource
from tests.lambda_emulation.functions import parse_functions
from tests.soak.async_utils import run_periodically, serve_routes, wait_until
from tests.soak.faults import FaultProxy
from tests.soak.process_pool import ProcessPool

FUNCTION_SECONDS = 28  # the worker's real 900 would leave a killed order waiting that long


class AwsTarget:
    has_dead_letter_queue = True
    problems = ()

    def __init__(self, stack, random, *, process_count=2, fault_rate=0.05, skip_time=False):
        """`skip_time` advances the clock whenever no handler runs, so that leases expire sooner."""
        self.faults = FaultProxy(httpx.URL(stack.emulator.url).port, random, fault_rate)
        self._stack, self._random = stack, random
        self._process_count, self._skip_time = process_count, skip_time
        self._sqs = stack.emulator.get_client("sqs")

    @property
    def kill_counts(self):
        return Counter({"a handler's process": self.pool.kill_count})

    def get_statistics(self):
        return {
            f"Faults in {self.faults.calls:,} AWS calls": {
                ": ".join(key): count for key, count in self.faults.injected.items()
            },
            "Calls interrupted by a kill": self.pool.interrupted_calls,
        }

    @asynccontextmanager
    async def run_deployment(self, tasks, listener, variables, secrets, clock):
        functions = {
            name: dataclasses.replace(function, timeout_seconds=FUNCTION_SECONDS)
            for name, function in parse_functions(template.load_template()).items()
        }
        self._stack.set_secrets(secrets)
        environ = dict(os.environ)
        self._stack.configure_environment(environ)
        async with self.faults.run_server() as aws_url:
            environ |= variables | {"AWS_ENDPOINT_URL": aws_url, "PURVEY_EMULATOR_URL": aws_url}
            self.pool = ProcessPool(self._process_count, environ, self._random)
            async with serve_routes(listener, gateway.build_routes(functions.values(), self.pool)):
                tasks.create_task(self.pool.run())
                self._start_triggers(tasks, functions, clock)
                await wait_until(lambda: self.pool.is_serving)
                yield

    async def kill_process(self):
        return self.pool.kill_busy_process()

    def stop_faults(self):
        self.faults.rate = 0

    def load_order_bodies(self):
        scan = self._stack.emulator.get_client("dynamodb").get_paginator("scan")
        rows = scan.paginate(TableName=self._stack.variables["PURVEY_TABLE"]).search("Items")
        return [decode_item(row).body for row in rows if row["pk"]["S"].startswith(serialization.KEY_PREFIX)]

    def redrive_dead_letters(self):
        """Emulates SQS's redrive, which the emulator lacks. Returns the number of messages."""
        source, destination = (self._stack.resources[name] for name in ("DeadCallbackQueue", "CallbackQueue"))
        messages = self._sqs.receive_message(QueueUrl=source, MaxNumberOfMessages=10).get("Messages", [])
        for message in messages:
            self._sqs.send_message(QueueUrl=destination, MessageBody=message["Body"])
            self._sqs.delete_message(QueueUrl=source, ReceiptHandle=message["ReceiptHandle"])
        return len(messages)

    def _start_triggers(self, tasks, functions, clock):
        for function in functions.values():
            for queue in (self._stack.resources[name] for name in function.queues):
                self._sqs.set_queue_attributes(
                    QueueUrl=queue, Attributes={"VisibilityTimeout": str(FUNCTION_SECONDS + 15)}
                )
                source = SqsEventSource(self._sqs, queue, function, self.pool)
                tasks.create_task(source.poll_queue())

        async def run_reconciler():
            async for _ in self.pool.invoke_function(functions["sweeper"], {}):
                pass

        async def skip_time():
            await wait_until(lambda: self.pool.is_idle)
            clock.advance(30)
            await run_reconciler()

        tasks.create_task(
            run_periodically(0.5, skip_time) if self._skip_time else run_periodically(10, run_reconciler)
        )
