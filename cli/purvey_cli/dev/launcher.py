"""Acquires and releases the dev server's resources: ports, state directory, emulator and signal handlers."""

import socket
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from purvey.hosts.server.data_directory import is_server_running, lock_data_directory
from purvey.hosts.server.supervisor import set_stop_handler
from purvey_cli import output
from purvey_cli.dev.data_store import DevData, EmbeddedData, run_emulated_stack
from purvey_cli.dev.generation import Standby
from purvey_cli.dev_registry import RUNTIME_DIRECTORY, DevServerInfo, find_dev_servers
from purvey_cli.errors import CliError
from purvey_cli.project import Project, format_path
from purvey_cli.server.listener import DEFAULT_PORT, bind_listener
from purvey_cli.storage import StorageLocation, translate_storage_errors

_HOST = "127.0.0.1"
_STATE_DIRECTORY_NAME = "purvey-state"  # private and ignored by git, unlike its parent

# Receives the running server and its generated secrets, which may be printed.
type OnReady = Callable[[DevServerInfo, dict[str, str]], None]


def run_dev_server(
    project: Project,
    port: int | None,
    state: Path | None,
    env_file: Path,
    on_ready: OnReady,
    *,
    uses_aws_emulator: bool,
) -> None:
    """Returns after Ctrl-C or SIGTERM, when every child has ended."""
    set_stop_handler(_raise_keyboard_interrupt)
    with suppress(KeyboardInterrupt), translate_storage_errors(), ExitStack() as resources:
        if port is None and (running_servers := find_dev_servers(project.directory)):
            raise CliError(
                f"`purvey dev` is already running in this directory, on {running_servers[0].url}.",
                "Use that one, or stop it with Ctrl-C in its terminal. For a second, add --port 0.",
            )
        listener = resources.enter_context(_reserve_port(port))
        directory = (
            state.resolve() if state else project.directory / RUNTIME_DIRECTORY
        ) / _STATE_DIRECTORY_NAME
        if not state and is_server_running(directory):
            output.print_status(
                "Another `purvey dev` has this project's data, so this one keeps none.", "yellow"
            )
            directory = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="purvey-")))
        resources.enter_context(lock_data_directory(directory))

        standby = Standby(listener)
        resources.callback(standby.discard_generation)
        if not uses_aws_emulator:  # the emulator first changes the environment that a child inherits
            standby.spawn_generation()
        # These take as long as the generation's own imports, and so run in parallel with them.
        from starlette.applications import Starlette

        from purvey.testing.fake_relay.receiver import serve_in_thread
        from purvey_cli.dev import fake_platforms
        from purvey_cli.dev.server import DevServer
        from purvey_cli.dev.settings import Settings, load_or_generate_secrets

        relay_secrets: list[str] = []
        # On their own port, so that they outlive each generation and receive callbacks during a drain.
        fake_platforms_app = Starlette(routes=fake_platforms.build_routes(relay_secrets))
        fake_platforms_port = resources.enter_context(serve_in_thread(fake_platforms_app))
        generated_secrets = load_or_generate_secrets(directory)
        urls = (f"http://{_HOST}:{number}" for number in (listener.getsockname()[1], fake_platforms_port))
        read_settings = partial(
            Settings.from_environment, next(urls), next(urls), env_file, generated_secrets
        )
        # Validate both before the emulator's slow start.
        read_settings()
        project.read_template()

        data: DevData = EmbeddedData(StorageLocation(directory))
        if uses_aws_emulator:
            # The emulator saves only when it stops, so after a kill its data would repeat finished work.
            data = resources.enter_context(
                run_emulated_stack(project, directory / "emulator" if state else None)
            )
        if state:
            _import_release_state(directory, data)

        server = DevServer(project, directory, data, listener, read_settings, relay_secrets, standby)
        set_stop_handler(server.request_stop)
        server.run_until_stopped(
            env_file, lambda dev: on_ready(dev, dict(sorted(dev.secrets.items() & generated_secrets.items())))
        )


def _import_release_state(directory: Path, data: DevData) -> None:
    from purvey_cli.dev.release_state import import_release_state  # it imports botocore

    if import_release_state(directory, data):
        output.print_status(
            f"Imported the earlier release's orders, files and secrets in {format_path(directory)}."
        )


def _raise_keyboard_interrupt() -> None:
    set_stop_handler(lambda: None)
    raise KeyboardInterrupt


def _reserve_port(port: int | None) -> socket.socket:
    try:
        return bind_listener(_HOST, DEFAULT_PORT if port is None else port)
    except CliError as error:
        if port is not None:
            raise
        output.print_status(f"{error.message} Taking a free one.")
        return bind_listener(_HOST, 0)
