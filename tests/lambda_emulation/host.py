"""The child process that emulates Lambda: imports the handlers and app once, and runs each call in a thread.

Calls come on standard input and replies go to standard output. It ends when its input closes, so it never
outlives the test.
"""

import logging
import os
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from typing import BinaryIO

import msgspec

from purvey import bootstrap
from purvey.hosts.aws_lambda.streaming.asgi import StreamingResponse
from purvey.hosts.json_logging import QUIET_LIBRARIES
from purvey_cli.app_loader import load_app
from purvey_cli.dev.log_output import ConsoleLogHandler
from purvey_cli.errors import CliError
from purvey_cli.project import Project, find_project
from tests.lambda_emulation.functions import parse_functions
from tests.lambda_emulation.messages import (
    InvocationEnded,
    InvocationRequest,
    LoadFailed,
    LoadSucceeded,
    ResponseChunk,
    ResponseHead,
    encode_line,
)

type Send = Callable[[msgspec.Struct], None]


@dataclass(frozen=True)
class LambdaContext:
    deadline: float
    function_name: str
    aws_request_id: str = field(default_factory=lambda: str(uuid.uuid4()))
    memory_limit_in_mb: int = 512
    invoked_function_arn: str = ""

    def get_remaining_time_in_millis(self) -> int:
        return max(0, int((self.deadline - time.time()) * 1000))


def main(app_file: Path) -> None:
    calls, replies = _take_standard_streams()
    write_lock = threading.Lock()

    def send_message(message: msgspec.Struct) -> None:
        with write_lock:
            replies.write(encode_line(message))
            replies.flush()

    logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[ConsoleLogHandler()])
    for name in QUIET_LIBRARIES:
        logging.getLogger(name).setLevel(logging.ERROR)
    # Listening from the start, so that an import which never returns does not keep this process alive.
    listener = threading.Thread(target=_read_invocations, args=(calls, send_message))
    listener.start()
    try:
        send_message(_load_project(app_file))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    listener.join()


def _take_standard_streams() -> tuple[BinaryIO, BinaryIO]:
    """Whatever the supplier's code prints or reads must not touch our messages."""
    calls, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return calls, replies


def _load_project(app_file: Path) -> LoadSucceeded | LoadFailed:
    try:
        project = find_project(app_file)
        _import_handlers(project)
        load_app(project.app_file)
    except CliError as error:
        return LoadFailed(error.message, error.next_step)
    bootstrap.get_services()  # eagerly, or the first invocations would race to initialize it
    return LoadSucceeded()


def _import_handlers(project: Project) -> None:
    # Only for this import: on Lambda, nothing else in the project's root can be imported either.
    sys.path.insert(0, str(project.template.parent))
    import_module("functions")
    del sys.path[0]
    for function in parse_functions(project.read_template()).values():
        resolve_name(function.handler)


def _read_invocations(calls: BinaryIO, send: Send) -> None:
    for text in calls:
        threading.Thread(
            target=_invoke_handler,
            args=(msgspec.json.decode(text, type=InvocationRequest), send),
            daemon=True,
        ).start()
    os._exit(0)


def _invoke_handler(call: InvocationRequest, send: Send) -> None:
    try:
        result = resolve_name(call.handler)(call.event, LambdaContext(call.deadline, call.handler))
        if isinstance(result, StreamingResponse):
            result.run_app(
                lambda status, headers: send(ResponseHead(call.id, status, dict(headers))),
                lambda data: send(ResponseChunk(call.id, data)),
            )
            result = None
        send(InvocationEnded(call.id, result))
    except BaseException:  # sys.exit() too: on Lambda that fails the call
        send(InvocationEnded(call.id, error=traceback.format_exc().rstrip()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
