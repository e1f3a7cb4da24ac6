"""`purvey publish`: list the supplier on Relay."""

import re
import sys
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from purvey_cli.commands.options import AppFile, AsJson, DatabaseOptions, expand_deployment_options
from purvey_cli.errors import CliError, CommandFailedError, get_homoglyph_hint
from purvey_cli.output import print_json, print_result, print_status

if TYPE_CHECKING:
    from purvey.supplier.app import Supplier
    from purvey_cli.listing.deployment import Deployment
    from purvey_cli.listing.publisher import PublishResult
    from purvey_cli.project import Project

_CHECKLIST_STYLES = {"ok": "green", "todo": "yellow", "wait": "cyan", "bad": "bold red"}


def _create_option(metavar: str, help: str, default: str | bool = False) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default=default)


@expand_deployment_options
def command(
    deployment: DatabaseOptions,
    app: AppFile = None,
    public_url: Annotated[
        str | None, _create_option("URL", "The address that Relay calls.", "the deployment's own")
    ] = None,
    relay_url: Annotated[str | None, _create_option("URL", "Another Relay, for a test.")] = None,
    contact_name: Annotated[str | None, _create_option("NAME", "The person whom Relay contacts.")] = None,
    contact_email: Annotated[str | None, _create_option("ADDRESS", "Their email address.")] = None,
    business: Annotated[bool, typer.Option("--business", help="Register a company, not a person.")] = False,
    supplier_id: Annotated[
        str | None, _create_option("ID", "The registered supplier, if its name is not the app's.")
    ] = None,
    resubmit: Annotated[
        bool, typer.Option("--resubmit", help="Submit a rejected manifest again, unchanged.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List your supplier on Relay: register it, store its secret, pass the online check and submit it.

    Deploy first. Without --stack, --data-directory or --database-url, it lists this project's own deployment.
    Run it again after an interruption, or after you change an action.
    """
    from purvey.hosts.environment import RELAY_BASE_URL
    from purvey.testing.fake_relay.addresses import is_loopback
    from purvey_cli.app_loader import build_app_manifest, load_app
    from purvey_cli.checker.discovery import CHECK_ACCOUNT
    from purvey_cli.checker.runner import needs_binding
    from purvey_cli.listing.publisher import ListingRequest, Publisher
    from purvey_cli.listing.state import StateFile
    from purvey_cli.project import require_project
    from purvey_cli.target import parse_base_url

    project = require_project(app)
    relay_url = parse_base_url(RELAY_BASE_URL if relay_url is None else relay_url).removesuffix("/v1/listing")
    supplier = load_app(project.app_file)
    samples = _check_app(supplier, project)
    target = _find_deployment(project, replace(deployment, url=public_url))
    if not is_loopback(relay_url) and (
        is_loopback(target.public_url) or not target.public_url.startswith("https://")
    ):
        raise CliError(
            f"Relay cannot call {target.public_url}.",
            "Set the server's PURVEY_PUBLIC_URL to its public https:// address, and restart it.",
        )
    manifest = build_app_manifest(supplier, target.public_url)
    request = ListingRequest(
        manifest,
        samples,
        min(supplier.test_accounts, default=CHECK_ACCOUNT) if needs_binding(manifest) else None,
        cache(partial(_read_contact, contact_name, contact_email, business)),
        supplier_id,
        resubmit,
    )
    state_file = StateFile(project.directory, target.store)
    with state_file.hold_lock():
        result = Publisher(request, target, state_file, relay_url).publish_listing()
    _print_listing(result, target.command_options, as_json)


def _check_app(supplier: "Supplier", project: "Project") -> dict[str, Any]:
    """Refuse what Relay's check would, before anything is registered. Returns the sample inputs."""
    from purvey_cli.app_loader import build_catalog
    from purvey_cli.customer.inputs import format_order_command
    from purvey_cli.customer.samples import get_samples_path, read_project_samples
    from purvey_cli.doctor import code

    if not supplier.actions:
        raise CliError("The app has no action, so Relay has nothing to list.", "SlashX needs no listing.")
    for finding in (*code.check_manifest(supplier), *code.check_dry_run_handlers(supplier)):
        if finding.status == "fail":
            raise CommandFailedError(finding.detail, finding.fix)
        if finding.status == "warn":
            print_status(f"Warning: {finding.detail} {finding.fix}", "yellow")
    path = get_samples_path(project.app_file)
    samples = read_project_samples(path, supplier.actions)
    if missing_actions := [name for name in supplier.actions if name not in samples]:
        actions = build_catalog(supplier).actions
        commands = [
            f"  {format_order_command(name, actions[name].input_schema)} --save" for name in missing_actions
        ]
        raise CliError(
            f"Relay tests every action, but {path} has no sample input for {', '.join(missing_actions)}.",
            "\n".join(["Start `purvey dev`, and save one for each:", *commands]),
        )
    return {name: sample for name, sample in samples.items() if name in supplier.actions}


def _find_deployment(project: "Project", options: DatabaseOptions) -> "Deployment":
    from purvey_cli.listing.deployment import Deployment
    from purvey_cli.project import DEFAULT_DATA_DIRECTORY, read_saved_parameters
    from purvey_cli.scaffold.project_upgrade import read_deployment_type
    from purvey_cli.target import find_target, parse_base_url

    if not (options.stack or options.names_server):
        own_directory = project.directory / DEFAULT_DATA_DIRECTORY
        if own_directory.is_dir() or read_deployment_type(project.directory) == "server":
            options = replace(options, data_directory=own_directory)
        elif stack := read_saved_parameters().get("stack_name"):
            options = replace(options, stack=stack)
        else:
            raise CliError(
                "No deployment is named.", "Add --stack NAME, --data-directory DIR or --database-url URL."
            )
    target = find_target(options)
    store = target.stack or target.storage
    assert store
    url = parse_base_url(target.url)
    return Deployment(store, target.server, url, url, target.command_options)


def _read_contact(name: str | None, email: str | None, is_business: bool) -> dict[str, str]:
    if sys.stdin.isatty():
        name = name or typer.prompt("Contact name, for Relay", err=True)
        if not email:
            email = typer.prompt("Contact email address", err=True)
            is_business = is_business or typer.confirm("Register as a company?", default=None, err=True)
    name, email = (name or "").strip(), (email or "").strip()
    if not (name and email):
        raise CliError(
            "Relay needs a contact to register a supplier.", "Add --contact-name and --contact-email."
        )
    if (hint := get_homoglyph_hint(email)) or not re.fullmatch(r"[^@\s]+@[^@\s]+\.[^@\s]+", email):
        raise CliError(f"{email!r} is not an email address.", hint or "Write it as name@example.com.")
    return {"contact_name": name, "contact_email": email, "kind": "business" if is_business else "individual"}


def _print_listing(result: "PublishResult", command_options: str, as_json: bool) -> None:
    import msgspec

    version = next((item for item in result.status.versions if item.version == result.version), None)
    status = version.status if version else "pending_review"
    if not as_json:
        print_result("\nRelay's checklist:")
        for item in result.status.checklist:
            print_result(f"  {item.state:<6}", _CHECKLIST_STYLES.get(item.state), end="")
            print_result(": ".join(filter(None, [item.label, item.detail])))
    if version and status == "rejected":
        raise CommandFailedError(
            f"Relay rejected version {result.version}: {version.review_note or 'it gave no reason'}",
            "Change your code, deploy, and run this again. To submit it unchanged, add --resubmit.",
        )
    if status == "draft":
        raise CommandFailedError(
            f"Version {result.version} was not submitted, because another is under review.",
            "Run this again when that review has ended.",
        )
    if as_json:
        summary = {"supplier_id": result.supplier_id, "version": result.version, "status": status}
        print_json(summary | msgspec.to_builtins(result.status))
    elif status == "active":
        visibility = "Customers can find you." if result.status.live else "Finish the checklist to go live."
        print_result(f"\nVersion {result.version} is approved. {visibility}", "green")
    else:
        print_result(
            f"\nVersion {result.version} is submitted. A review usually takes one working day.", "green"
        )
        print_result(f"To see its status: purvey doctor{command_options}")
