"""`purvey order`: simulate Relay and its customer."""

import json
from functools import partial
from pathlib import Path
from secrets import token_hex
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote, urljoin

import typer

from purvey_cli.commands.options import ApiOptions, AsJson, create_seconds_option, expand_deployment_options
from purvey_cli.errors import (
    CliError,
    CommandFailedError,
    ExitCode,
    UnreachableError,
    create_unknown_name_error,
)
from purvey_cli.output import print_json, print_result, print_status, print_table

if TYPE_CHECKING:
    from purvey.testing.fake_relay.client import FakeRelay
    from purvey.testing.fake_relay.order import RelayOrder
    from purvey_cli.customer.file_fields import FileUploader
    from purvey_cli.dev_registry import CatalogAction
    from purvey_cli.target import Target

DEFAULT_ACCOUNT = "pretend-customer"


@expand_deployment_options
def command(
    deployment: ApiOptions,
    action: Annotated[str | None, typer.Argument(help="Leave it out to list the actions.")] = None,
    fields: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME=VALUE]...", help="The input. NAME=@FILE sends a file, NAME:=JSON any JSON value."
        ),
    ] = None,
    input_file: Annotated[
        Path | None,
        typer.Option("--input", "-i", metavar="FILE", help="The input as JSON; - is standard input."),
    ] = None,
    save: Annotated[
        bool, typer.Option("--save", help="Keep this input in events/inputs.json, for `purvey check`.")
    ] = False,
    test: Annotated[
        bool | None,
        typer.Option(
            "--test/--real",
            help="A test order runs the action's rehearsal. The default is --real on purvey dev only.",
        ),
    ] = None,
    account: Annotated[
        str | None, typer.Option(metavar="ID", help="Bind this account first. Needs the operator key.")
    ] = None,
    binding_code: Annotated[
        str | None, typer.Option(metavar="CODE", help="Bind with a code from your own binding page.")
    ] = None,
    choose: Annotated[
        str | None,
        typer.Option(metavar="ID", help="A proposal's id, cheapest or first. In a terminal, you are asked."),
    ] = None,
    cancel_after: Annotated[
        float | None, create_seconds_option("Cancel this long after acceptance. 0 is at once.")
    ] = None,
    fail_callbacks: Annotated[
        int, typer.Option(min=0, max=100, metavar="N", help="Answer 503 to the first N callbacks.")
    ] = 0,
    poll: Annotated[
        float | None, create_seconds_option("Time between polls. 0 waits for callbacks alone.")
    ] = None,
    wait: Annotated[bool, typer.Option(help="Follow the order to its end.")] = True,
    timeout: Annotated[float, create_seconds_option("Stop following after this long.")] = 600,
    as_json: AsJson = False,
) -> None:
    """Place an order as Relay would, and follow it to its end.

    For example: `purvey order publish_article title=你好 body=正文`. With no input, the action's sample in
    events/inputs.json is used.
    """
    from purvey.testing.fake_relay.client import CallbackSetupError, connect_relay
    from purvey_cli.checker.discovery import find_callback_address
    from purvey_cli.customer.file_fields import refuse_upload
    from purvey_cli.customer.order_session import (
        OrderOptions,
        OrderSession,
        StalledOrderMonitor,
        print_callback,
    )
    from purvey_cli.customer.samples import get_samples_path, save_sample
    from purvey_cli.target import find_target

    target = find_target(deployment)
    catalog = target.load_catalog()
    if action is None:
        _print_actions(catalog.actions if catalog else None, as_json)
        return
    catalog_action = catalog.actions.get(action) if catalog else None
    if target.dev and catalog_action is None:
        raise create_unknown_name_error("action", action, target.dev.catalog.actions)
    samples = get_samples_path(Path(target.dev.app) if target.dev else None)
    if save and not (catalog and samples.parent.is_dir()):
        raise CliError(
            "--save needs a project, with its events directory.", "Leave it out, or go to that directory."
        )
    upload = partial(_upload_file, target) if target.dev and not save else refuse_upload
    input = _resolve_input(action, fields or [], input_file, catalog_action, samples, upload)
    via = target.dev.fake_relay_url if target.dev else None
    listen = find_callback_address(target) if fail_callbacks or poll == 0 else None
    if (fail_callbacks or poll == 0) and not (via or listen):
        raise CliError(
            "This target's callbacks do not come here.", "Leave out --fail-callbacks and --poll 0."
        )
    if cancel_after is not None and (not wait or (catalog_action and catalog_action.mode == "sync")):
        raise CliError("Only an async order that is followed can be cancelled.", "Leave out --cancel-after.")
    if poll is None:  # a poll would fetch the result before a failed callback is sent again
        poll = 0 if fail_callbacks else 10 if via else 1
    is_test = target.dev is None if test is None else test

    try:
        with connect_relay(
            f"{target.url}/relay",
            target.require_secret("RELAY_SECRET"),
            via=via,
            listen=listen,
            on_callback=print_callback,
        ) as relay:
            if account or binding_code or (catalog_action and catalog_action.needs_account):
                account = _bind_account(relay, target, account or DEFAULT_ACCOUNT, binding_code)
            if relay.receiver:
                relay.receiver.fail_next_callbacks(fail_callbacks)
            order = relay.create_order(catalog_action.mode if catalog_action else "async_multi", test=is_test)
            print_status(f"{'Test order' if is_test else 'Order'} {order.id} for {action}", "bold")
            session = OrderSession(relay, order, OrderOptions(choose, cancel_after, poll, timeout))
            session.place_order(action, input, account)
            if save and catalog and order.status != "failed":
                save_sample(samples, action, input, catalog.actions)
                print_status(f"Saved as the sample of {action} in {samples}")
            if wait:
                session.wait_until_final(StalledOrderMonitor(target, order.id))
    except CallbackSetupError as error:
        raise UnreachableError(str(error)) from error

    if as_json:
        print_json(
            _serialize_order(order) | {"action": action, "test": is_test, "cancel": session.cancel_status}
        )
    else:
        _print_order(order, target.command_options)
    expected_status = "completed" if cancel_after is None else "cancelled"
    if order.status != expected_status and (wait or order.is_terminal):
        raise typer.Exit(ExitCode.FAILED)


def _print_actions(actions: "dict[str, CatalogAction] | None", as_json: bool) -> None:
    if actions is None:
        raise CliError("No action was named.", "Run: purvey order ACTION NAME=VALUE ...")
    fields = {name: list(action.input_schema.get("properties", {})) for name, action in actions.items()}
    if as_json:
        print_json(
            {
                "actions": [
                    {"name": name, "mode": action.mode, "fields": fields[name]}
                    for name, action in actions.items()
                ]
            }
        )
    else:
        print_table(
            ["Action", "Mode", "Input"],
            [(name, action.mode, ", ".join(fields[name])) for name, action in actions.items()],
        )


def _resolve_input(
    action: str,
    fields: list[str],
    file: Path | None,
    catalog_action: "CatalogAction | None",
    samples: Path,
    upload: "FileUploader",
) -> dict[str, Any]:
    from purvey_cli.customer.inputs import build_input, format_order_command
    from purvey_cli.customer.samples import read_sample_input

    schema = catalog_action.input_schema if catalog_action else None
    if fields or file:
        return build_input(fields, file, schema, upload)
    if (sample := read_sample_input(samples, action)) is not None:
        print_status(f"Sample input: {json.dumps(sample, ensure_ascii=False)}")
        return sample
    if schema and schema.get("required"):
        raise CliError(f"{action} needs input.", f"Run: {format_order_command(action, schema)}")
    return {}


def _upload_file(target: "Target", file_name: str, data: bytes) -> str:
    """The fake markets' server keeps the file, so the link outlives this command."""
    assert target.dev is not None
    url = urljoin(
        target.dev.fake_slashx_url, f"files/{token_hex(16)}/{quote(file_name, safe='', errors='replace')}"
    )
    with target.open_http_client() as client:
        client.put(url, content=data).raise_for_status()
    return url


def _bind_account(relay: "FakeRelay", target: "Target", account: str, code: str | None) -> str:
    from purvey_cli.checker.discovery import issue_binding_code
    from purvey_cli.customer.order_session import require_valid_response

    response = require_valid_response(relay.verify_binding(code or issue_binding_code(target, account)))
    if response.status != "bound":
        raise CommandFailedError(
            f"Binding {response}.", "A code works once, for ten minutes. Get a fresh one."
        )
    print_status(f"Bound to the account {response.body['supplier_user_ref']}", None)
    return str(response.body["supplier_user_ref"])


def _serialize_order(order: "RelayOrder") -> dict[str, Any]:
    callbacks = [
        {
            "type": callback.event.get("type"),
            "event_id": callback.event.get("event_id"),
            "answered": callback.result.http_status,
        }
        for callback in order.callbacks
    ]
    return {
        "order_id": order.id,
        **(order.result or {}),
        "status": order.status,
        "result_from": order.result_source,
        "proposals": order.valid_proposals,
        "chosen": order.selected_id,
        "callbacks": callbacks,
    }


def _print_order(order: "RelayOrder", command_options: str) -> None:
    result = order.result or {}
    if output := result.get("output"):
        print_status(f"Completed. The result came in {order.result_source}.", "bold green")
        print_result(json.dumps(output["data"], ensure_ascii=False, indent=2))
        for part in output.get("parts", []):
            values = [part[key] for key in ("title", "name", "text", "url", "value") if key in part]
            print_result(" ".join([f"[{part['type']}]", *map(str, values)]))
    elif error := result.get("error"):
        print_result(f"Failed ({error['code']}): {error.get('message', '')}", "bold red")
        if error["code"] == "unauthorized":
            print_status("It needs an account. Add --account ID or --binding-code CODE.", None)
    elif order.is_terminal:
        print_result(order.status.capitalize(), "bold")
    else:
        print_result(f"{order.id} is still open. See it with: purvey orders show {order.id}{command_options}")
