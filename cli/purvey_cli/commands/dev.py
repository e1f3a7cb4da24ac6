"""`purvey dev`: the embedded server with reloading, generated secrets and the fake markets."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from purvey_cli.commands.options import AppFile, AsJson, check_env_file
from purvey_cli.output import print_addresses, print_json, print_result, print_status, print_warning

if TYPE_CHECKING:
    from purvey_cli.dev_registry import DevServerInfo


def command(
    app: AppFile = None,
    port: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=65535,
            metavar="N",
            help="On 127.0.0.1. 0 chooses a free one.",
            show_default="8787 if it is free",
        ),
    ] = None,
    state: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Keep orders and secrets here between runs.", show_default=".purvey"
        ),
    ] = None,
    aws_emulator: Annotated[
        bool,
        typer.Option(
            "--aws-emulator",
            help="Keep data in an AWS emulator, for `sam local` or your own template.yaml resources.",
        ),
    ] = False,
    env_file: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", callback=check_env_file, help="Your secrets and settings.", show_default=".env"
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run your supplier on this machine, and reload when you save.

    It needs no Docker and no AWS account. Secrets are generated and printed, unless RELAY_SECRET,
    SLASHX_BOT_TOKEN or PURVEY_OPERATOR_KEY is set. For `app.secret("name")`, put `name=value` in .env,
    or set the variable `PURVEY_SECRET_name`.
    """
    from purvey_cli.dev.launcher import run_dev_server
    from purvey_cli.project import find_project, get_missing_project_hint
    from purvey_cli.scaffold.project_upgrade import detect_drift

    project = find_project(app)
    if project.is_example:
        print_status(
            f"This directory is not a Purvey project, so the example is served. {get_missing_project_hint()}",
            "yellow",
        )
    if warning := detect_drift(project.directory):
        print_warning(warning)
    env_file = (env_file or project.directory / ".env").resolve()
    on_ready = _print_ready_json if as_json else _print_ready_text
    run_dev_server(project, port, state, env_file, on_ready, uses_aws_emulator=aws_emulator)


def _print_ready_json(dev: "DevServerInfo", generated_secrets: dict[str, str]) -> None:
    catalog = {"actions": list(dev.catalog.actions), "agents": dev.catalog.agents}
    print_json({"url": dev.url, **catalog, "callback_base": dev.callback_base, "secrets": generated_secrets})


def _print_ready_text(dev: "DevServerInfo", generated_secrets: dict[str, str]) -> None:
    from purvey_cli.project import format_path
    from purvey_cli.target import Target

    print_result(f"Ready on {dev.url}, serving {format_path(Path(dev.app))}\n", "bold green")
    callbacks = "to the fake Relay" if dev.fake_relay_url else dev.callback_base
    print_addresses(
        [*Target.from_dev_server(dev).list_addresses(dev.catalog.agents), ("Callbacks", callbacks)]
    )
    print_result(f"\n  Actions: {', '.join(dev.catalog.actions) or 'none'}\n")
    for name in dev.secrets:
        print_result(
            f"  {name}={generated_secrets[name]}"
            if name in generated_secrets
            else f"  {name} is as you set it"
        )
    example_commands = [f"purvey order {name}" for name in dev.catalog.actions][:1]
    example_commands += [f"purvey chat {name} 你好" for name in dev.catalog.agents][-1:]
    print_result(
        "\nIn another terminal, in this directory, try:\n  "
        + "\n  ".join([*example_commands, "purvey check"])
    )
    print_result("\nSaving reloads. Ctrl-C stops.\n", "dim")
