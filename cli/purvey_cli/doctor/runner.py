"""Runs every check that applies to the target. An error in one check does not stop the others."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from purvey.engine.ports import Unavailable
from purvey.supplier.app import Supplier
from purvey_cli.doctor import Finding, account, code, endpoints, listing, server
from purvey_cli.errors import CliError
from purvey_cli.listing.state import StateFile
from purvey_cli.project import find_project_root
from purvey_cli.stack import Stack, translate_aws_errors
from purvey_cli.storage import StorageLocation
from purvey_cli.target import Target

type Check = Callable[[], Iterable[Finding]]


def build_checks(target: Target, app: Supplier | None, code_findings: list[Finding]) -> dict[str, Check]:
    command_options = target.command_options

    def bind_app(check: Callable[[Supplier], Iterable[Finding]]) -> Check:
        return lambda: check(app) if app else [Finding("skip", "It needs your code.")]

    def bind_stack(check: Callable[[Stack], Iterable[Finding]], *, requires_aws: bool = False) -> Check:
        if target.dev and (requires_aws or not target.stack):
            return lambda: [Finding("skip", "It needs a deployed stack.", "Add --stack NAME.")]
        return lambda: check(target.stack) if target.stack else [Finding("skip", "It needs --stack NAME.")]

    def check_secrets(store: Stack | StorageLocation) -> Iterable[Finding]:
        overridden = dict.fromkeys(target.server.environment_secret_names if target.server else (), "set")
        return account.check_secrets(store.read_secret_entries() | overridden, app, command_options)

    def check_listing(store: Stack | StorageLocation) -> Iterable[Finding]:
        if target.dev:
            return [Finding("skip", "`purvey dev` is not listed on Relay.")]
        return listing.check_listing(
            StateFile(find_project_root(Path.cwd()) or Path(), store), command_options
        )

    def bind_store(check: Callable[[Stack | StorageLocation], Iterable[Finding]]) -> Check:
        return partial(check, target.storage) if target.storage else bind_stack(check)

    checks: dict[str, Check] = {
        "code": lambda: code_findings,
        "manifest": bind_app(code.check_manifest),
        "rehearsals": bind_app(code.check_dry_run_handlers),
        "deploy": bind_stack(account.check_deployment, requires_aws=True),
        "secrets": bind_store(check_secrets),
        "ping": lambda: endpoints.check_ping(target),
        "streaming": lambda: endpoints.check_streaming(target),
        "concurrency": bind_stack(account.check_concurrency, requires_aws=True),
        "alarms": bind_stack(account.check_alarms, requires_aws=True),
        "dead letters": bind_stack(lambda stack: account.check_dead_letters(stack, command_options)),
        "held orders": bind_store(lambda store: account.check_held_orders(store, command_options)),
        "listing": bind_store(check_listing),
    }
    if target.storage:
        checks["alarms"] = partial(server.check_alarms, target.storage, None if target.dev else app)
    if target.server:
        del checks["concurrency"], checks["dead letters"]  # ThrottlesAlarm and DeadCallbacksAlarm cover them
        checks["deploy"] = partial(server.check_health, target, target.server)
    return checks


def run_check(check: Check) -> Iterator[Finding]:
    try:
        with translate_aws_errors():
            yield from check()
    except CliError as error:
        yield Finding("fail", f"It could not be checked. {error.message}", error.next_step)
    except Unavailable as error:
        yield Finding("fail", f"It could not be checked. {error}.", "Check your permissions.")
