"""Opens a deployment's table and bucket directly, for commands that do not use its API."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import SystemRandom
from typing import NoReturn

from purvey.engine.ports import Bucket, Table
from purvey.engine.secrets import Secrets
from purvey.engine.services import Services, Settings
from purvey.hosts.environment import SystemClock
from purvey.hosts.server.data_directory import is_server_running
from purvey.persistence.memory import MemoryBucket, MemoryHttp, MemoryMetrics, MemoryQueues
from purvey_cli.deployment_options import DeploymentOptions
from purvey_cli.dev_registry import find_dev_servers
from purvey_cli.errors import CliError
from purvey_cli.stack import Stack, translate_aws_errors
from purvey_cli.storage import StorageLocation, translate_storage_errors
from purvey_cli.target import find_target

_OPTIONS_HINT = "Give --data-directory DIR (such as purvey-data), --database-url URL or --stack NAME."


@dataclass(frozen=True)
class DeploymentData:
    table: Table
    bucket: Bucket
    is_server_running: Callable[[], bool]


def find_store(options: DeploymentOptions, *, must_exist: bool) -> Stack | StorageLocation:
    if options.stack:
        return Stack.from_options(options.stack, options.region)
    if not options.names_server:
        raise CliError("No deployment is named.", _OPTIONS_HINT)
    return StorageLocation.from_options(options, must_exist=must_exist)


@contextmanager
def open_data(
    store: Stack | StorageLocation, table_name: str | None = None, entry_table_name: str | None = None
) -> Iterator[DeploymentData]:
    """The names replace a stack's own tables."""
    with translate_storage_errors():
        if isinstance(store, Stack):
            from purvey_cli.stack_storage import create_stack_bucket, create_stack_table  # imports botocore

            with translate_aws_errors():
                table = create_stack_table(store, table_name, entry_table_name)
                # Only the operator knows whether a stack is stopped. A recovered table is always stale.
                yield DeploymentData(table, create_stack_bucket(store), lambda: bool(table_name))
        else:
            with store.open_store() as opened:
                is_locked = partial(is_server_running, store.data_directory)
                yield DeploymentData(
                    opened.table, opened.bucket, opened.hints.has_other_clients if opened.hints else is_locked
                )


@contextmanager
def open_services(options: DeploymentOptions) -> Iterator[Services]:
    """If `options` name no deployment, open the data of this directory's `purvey dev`."""
    store: Stack | StorageLocation | None
    if options.stack or options.names_server:
        store = find_store(options, must_exist=True)
    elif find_dev_servers(Path.cwd()):
        dev = find_target(DeploymentOptions())
        store = dev.stack or dev.storage
        assert store
    else:
        raise CliError(
            "No deployment is named, and no `purvey dev` is running in this directory.", _OPTIONS_HINT
        )
    if isinstance(store, Stack):
        store.require_entry_table()
    with open_data(store) as data:
        yield build_storage_services(data.table, data.bucket)


def build_storage_services(table: Table, bucket: Bucket | None = None) -> Services:
    """Only `table` and `bucket` are real: the caller sends nothing, and runs no supplier code."""
    clock = SystemClock()
    return Services(
        table=table,
        bucket=bucket or MemoryBucket(),
        queues=MemoryQueues(clock),
        http=MemoryHttp(),
        clock=clock,
        random=SystemRandom(),
        metrics=MemoryMetrics(),
        secrets=Secrets(dict, clock),
        settings=Settings(""),
        load_app=_refuse_app,
    )


def _refuse_app() -> NoReturn:
    raise RuntimeError("This command does not load the supplier's code")
