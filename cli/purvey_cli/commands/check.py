"""`purvey check`: its options, and how the report is printed."""

import math
import os
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from purvey_cli.commands.options import ApiOptions, AppFile, AsJson, expand_deployment_options
from purvey_cli.deployment_options import DeploymentOptions
from purvey_cli.errors import CliError, ExitCode
from purvey_cli.output import STATUS_STYLES, format_status_counts, print_json, print_result, print_status

if TYPE_CHECKING:
    from purvey_cli.checker.report import Check, Report
    from purvey_cli.dev_registry import DevServerInfo
    from purvey_cli.target import Target

_MAX_PRINTED_ISSUES = 20
_MAX_WAIT_SECONDS = 7 * 86_400  # an order's longest timeout
_SUPPLIER, _ORDERS, _CALLBACKS, _SLASHX = "Any supplier", "Orders", "Callbacks", "SlashX"


def _create_option(panel: str, metavar: str | None, help: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, rich_help_panel=panel, **settings)


def _validate_seconds(value: float) -> float:
    if not (math.isfinite(value) and 0 < value <= _MAX_WAIT_SECONDS):
        raise typer.BadParameter(f"give a number of seconds above 0, up to {_MAX_WAIT_SECONDS}.")
    return value


@expand_deployment_options
def command(
    deployment: ApiOptions,
    manifest: Annotated[
        Path | None, _create_option(_SUPPLIER, "FILE", "Use this manifest, not the app's.")
    ] = None,
    endpoint: Annotated[
        str | None, _create_option(_SUPPLIER, "URL", "Send here, not to the manifest's URL.")
    ] = None,
    secret: Annotated[
        str | None, _create_option(_SUPPLIER, "TEXT", "Relay's secret; or set RELAY_SECRET.")
    ] = None,
    old_secret: Annotated[
        str | None,
        _create_option(_SUPPLIER, "TEXT", "The secret before a rotation; or set RELAY_OLD_SECRET."),
    ] = None,
    timeout: Annotated[
        int, _create_option(_SUPPLIER, "MS", "For each request.", min=1, max=3_600_000)
    ] = 60_000,
    require_https: Annotated[
        bool, _create_option(_SUPPLIER, None, "Fail on plain HTTP.", "--require-https")
    ] = False,
    allow_zero_fee: Annotated[
        bool, _create_option(_SUPPLIER, None, "Silence P-FEE-0.", "--allow-zero-fee")
    ] = False,
    inputs: Annotated[
        Path | None,
        _create_option(_ORDERS, "FILE", "A sample input per action.", show_default="events/inputs.json"),
    ] = None,
    binding_code: Annotated[
        str | None, _create_option(_ORDERS, "CODE", "A fresh, real binding code.")
    ] = None,
    supplier_user_ref: Annotated[
        str | None, _create_option(_ORDERS, "ACCOUNT", "The account to order with when no code is bound.")
    ] = None,
    async_timeout: Annotated[
        float,
        _create_option(_ORDERS, "SECONDS", "How long each async order may take.", callback=_validate_seconds),
    ] = 120,
    poll_interval: Annotated[
        float, _create_option(_ORDERS, "SECONDS", "Between polls.", callback=_validate_seconds)
    ] = 3,
    no_cancel: Annotated[
        bool, _create_option(_ORDERS, None, "Leave out the cancel test.", "--no-cancel")
    ] = False,
    time_zone: Annotated[
        str | None, _create_option(_ORDERS, "ZONE", "For {{$today}} and {{$tomorrow}}.")
    ] = None,
    callback_port: Annotated[
        int | None, _create_option(_CALLBACKS, "PORT", "Receive callbacks on this port.", min=1, max=65_535)
    ] = None,
    callback_host: Annotated[
        str, _create_option(_CALLBACKS, "HOST", "The address to listen on.")
    ] = "127.0.0.1",
    callback_url: Annotated[
        str | None, _create_option(_CALLBACKS, "URL", "The address to print, if a tunnel leads to that port.")
    ] = None,
    slashx: Annotated[
        str | None,
        _create_option(_SLASHX, "AGENT", "Check this agent, by name or URL, instead. It really runs."),
    ] = None,
    text: Annotated[str, _create_option(_SLASHX, "TEXT", "A message that the agent can answer.")] = "你好",
    app: AppFile = None,
    as_json: AsJson = False,
) -> None:
    """Run acceptance checks against `purvey dev`, a deployment or any supplier's endpoint.

    Places test orders, tracks them until they end, and validates every response and callback.
    """
    from purvey.testing.fake_relay.client import CallbackSetupError, connect_relay
    from purvey_cli.checker import discovery
    from purvey_cli.checker.report import Report
    from purvey_cli.checker.runner import get_declared_endpoint, get_usable_scheme, needs_binding, run_checks
    from purvey_cli.checker.session import CheckOptions
    from purvey_cli.customer.inputs import format_order_command
    from purvey_cli.customer.samples import get_samples_path, read_project_samples
    from purvey_cli.files import read_json
    from purvey_cli.target import find_target

    on_check = (lambda _: None) if as_json else _print_check
    if slashx is not None:
        if manifest or endpoint or inputs or secret:
            raise CliError(
                "--manifest, --endpoint, --inputs and --secret are for Relay, not for --slashx.",
                "Give --slashx the agent's name or its whole URL, and set SLASHX_BOT_TOKEN.",
            )
        report = Report("", time.time(), on_check)
        _check_agent(report, slashx, text, None if "://" in slashx else find_target(deployment))
        return _finish_report(report, as_json)

    if endpoint and deployment.url:
        raise CliError("--endpoint and --url both set the destination.", "Keep one of them.")
    if manifest and app:
        raise CliError("--manifest and --app both give the manifest.", "Keep one of them.")
    zone = discovery.find_time_zone(time_zone)
    document = read_json(manifest) if manifest else None
    samples = discovery.read_samples(inputs) if inputs else None
    if deployment != DeploymentOptions() or (manifest is None and endpoint is None):
        target: Target | None = find_target(deployment)
        address = f"{target.url}/relay" if target and endpoint is None else str(endpoint).strip()
    else:
        address = get_declared_endpoint(document) if endpoint is None else endpoint.strip()
        target = discovery.find_dev_for_endpoint(address)
    secrets = discovery.find_secrets(secret, old_secret, target)
    dev = target.dev if target else None
    app = app or (Path(dev.app) if dev else None)
    if manifest is None:
        document = _generate_manifest(app, dev)
    schemas = _get_input_schemas(document)
    if samples is None:
        samples = read_project_samples(get_samples_path(app), schemas) if target or not manifest else {}

    will_send = get_usable_scheme(address) in (["https"] if require_https else ["https", "http"])
    if needs_binding(document) and target and will_send and not (binding_code or supplier_user_ref):
        if target.has_operator_key:
            binding_code = discovery.issue_binding_code(target, discovery.CHECK_ACCOUNT)
        else:
            print_status(
                "Set PURVEY_OPERATOR_KEY, or add --binding-code: orders without an account may be rejected."
            )
    listen = (callback_host, callback_port) if callback_port else discovery.find_callback_address(target)
    if listen:
        base = callback_url or f"http://{listen[0]}:{listen[1]}"
        print_status(f"Receiving callbacks at {base.rstrip('/')}/v1/callbacks/{{order_id}}")

    options = CheckOptions(
        document,
        samples,
        old_secret=secrets[1] if secrets[1:] else None,
        binding_code=binding_code,
        account=supplier_user_ref,
        async_timeout_seconds=async_timeout,
        poll_interval_seconds=poll_interval,
        cancel=not no_cancel,
        require_https=require_https,
        compare_endpoint=manifest is not None,
        allow_zero_fee=allow_zero_fee,
        time_zone=zone,
    )
    report = Report(address, time.time(), on_check)
    open_relay = partial(connect_relay, address, *secrets, listen=listen, timeout_seconds=timeout / 1000)
    if target and dev:
        open_relay = partial(
            open_relay, via=dev.fake_relay_url, via_secret=target.require_secret("RELAY_SECRET")
        )
    print_status(f"Checking {address}")
    try:
        run_checks(options, report, open_relay)
    except CallbackSetupError as error:
        raise CliError(error.message, error.next_step) from error
    if not (manifest or inputs) and (skipped_actions := [name for name in schemas if name not in samples]):
        print_status(
            f"\nNo order was placed for {', '.join(skipped_actions)}. Save a sample input, and check again:",
            "yellow",
        )
        for name in skipped_actions:
            print_status(f"  {format_order_command(name, schemas[name])} --save", None)
    return _finish_report(report, as_json)


def _generate_manifest(app_file: Path | None, dev: "DevServerInfo | None") -> object:
    from purvey_cli.app_loader import build_app_manifest, load_app
    from purvey_cli.files import read_env
    from purvey_cli.project import find_project, get_missing_project_hint

    project = find_project(app_file)
    if project.is_example:
        raise CliError(
            "This directory is not a Purvey project.",
            f"{get_missing_project_hint()}\nFor another supplier, add --manifest FILE.",
        )
    if dev and (env_file := project.directory / ".env").is_file():  # settings can decide which actions exist
        os.environ.update(read_env(env_file) | os.environ)
    app = load_app(project.app_file)
    if dev and (missing_actions := sorted(dev.catalog.actions.keys() - app.actions.keys())):
        raise CliError(
            f"`purvey dev` serves {', '.join(missing_actions)}, but loaded here the app does not define it.",
            "Set the same environment variables as for `purvey dev`, or put them in .env.",
        )
    if not app.actions:
        raise CliError("The app has no action for Relay.", "To check a chat, add --slashx AGENT.")
    return build_app_manifest(app)


def _get_input_schemas(manifest: object) -> dict[str, Any]:
    """Return the input schemas by action name. `manifest` is not yet validated."""
    try:
        return {action["name"]: action["input"] for action in cast(Any, manifest)["actions"]}
    except (LookupError, TypeError):
        return {}


def _check_agent(report: "Report", agent: str, text: str, target: "Target | None") -> None:
    import httpx

    from purvey.testing.fake_relay.addresses import is_loopback
    from purvey_cli.checker.report import Check
    from purvey_cli.checker.slashx import check_slashx
    from purvey_cli.target import Target, parse_base_url

    if target:
        report.endpoint = target.get_agent_url(agent)
    else:
        report.endpoint, target = agent.strip(), Target(parse_base_url(agent), dict(os.environ))
    names = ("SLASHX_BOT_TOKEN", "SLASHX_SIGNING_SECRET")
    token, signing_secret = (
        target.require_secret(name) if target.get_secret_values(name) else None for name in names
    )
    if not (token or signing_secret):
        target.require_secret(names[0])  # Raises CliError with instructions.
    print_status(f"Checking {report.endpoint}")
    client = httpx.Client(trust_env=not is_loopback(report.endpoint))
    findings = check_slashx(report.endpoint, token, signing_secret, text, client=client)
    for number, finding in enumerate(findings, 1):
        report.append_check(Check(f"slashx.{number}", "slashx", finding.name, finding.status, finding.detail))


def _print_check(check: "Check") -> None:
    print_result(check.status, STATUS_STYLES[check.status], end="  ")
    print_result(
        f"{check.id:<32} {check.title}" + ("" if check.duration_ms is None else f" ({check.duration_ms} ms)")
    )
    lines = [check.detail] if check.detail and check.status != "pass" else []
    lines += [f"{issue} [{issue.rule}]" for issue in check.issues[:_MAX_PRINTED_ISSUES]]
    if len(check.issues) > _MAX_PRINTED_ISSUES:
        lines.append(f"and {len(check.issues) - _MAX_PRINTED_ISSUES} more, which --json lists")
    for line in lines:
        print_result(f"        {line}", STATUS_STYLES[check.status])


def _finish_report(report: "Report", as_json: bool) -> None:
    if as_json:
        print_json(report.to_json(time.time()))
    else:
        counts = format_status_counts(report.status_counts)
        print_result(
            f"\n{counts} in {time.time() - report.started_at:.1f} s",
            STATUS_STYLES["pass" if report.is_successful else "fail"],
        )
    if not report.is_successful:
        raise typer.Exit(ExitCode.FAILED)
