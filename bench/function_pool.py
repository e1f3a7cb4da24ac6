"""One supplier's functions, each started when first needed and then kept warm, behind the recording proxy."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache

from bench.function import Function, FunctionCode, InvocationResult
from bench.harness import Harness
from tests.aws.capacity_units import RecordedCall
from tests.deployed import lambda_events
from tests.deployed.lambda_events import Event


@dataclass(frozen=True)
class RecordedInvocation:
    function: str
    event: Event
    result: InvocationResult
    calls: list[RecordedCall]
    log: bytes

    def count_aws_calls(self) -> int:
        return sum(call.operation != "Callback" for call in self.calls)

    def list_callback_types(self) -> list[str]:
        return [call.request_json["type"] for call in self.calls if call.operation == "Callback"]

    def list_queued_events(self) -> list[Event]:
        """Returns an SQS event for each message that this invocation sent."""
        return [
            lambda_events.build_sqs_event(call.request_json["QueueUrl"], entry["MessageBody"])
            for call in self.calls
            if call.operation.startswith("SendMessage")
            for entry in call.request_json.get("Entries", [call.request_json])
        ]


type FunctionPool = Callable[[str, Event], RecordedInvocation]


@contextmanager
def create_function_pool(harness: Harness, get_code: Callable[[str], FunctionCode]) -> Iterator[FunctionPool]:
    with ExitStack() as stack:

        @cache
        def get_function(name: str) -> Function:
            return stack.enter_context(harness.start_function(get_code(name)))

        def invoke_function(name: str, event: Event) -> RecordedInvocation:
            function = get_function(name)
            log_offset = len(function.read_log())
            harness.proxy.drain_calls()
            result = function.invoke_handler(event)
            if b"itemIdentifier" in result.payload:
                log = function.read_log()[log_offset:].decode()
                raise RuntimeError(f"Function {name} reported a batch item failure:\n{log}")
            return RecordedInvocation(
                name, event, result, harness.proxy.drain_calls(), function.read_log()[log_offset:]
            )

        yield invoke_function


def run_invocation_chain(
    invoke_function: FunctionPool, first: RecordedInvocation
) -> list[RecordedInvocation]:
    """Returns `first` and every invocation that its messages trigger, ignoring SQS delays."""
    chain = [first]
    for invocation in chain:
        for event in invocation.list_queued_events():
            is_work = "WorkQueue" in event["Records"][0]["eventSourceARN"]
            chain.append(invoke_function("worker" if is_work else "courier", event))
    return chain
