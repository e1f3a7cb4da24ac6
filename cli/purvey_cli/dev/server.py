"""One run of the dev server. A reload starts a new generation, and the previous one finishes its calls."""

import json
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import cast

import psutil

from purvey.admin.operators import OPERATOR_KEY
from purvey.engine.secrets import MARKET_SECRETS, RELAY_SECRET, split_rotated_values
from purvey.orders.messages import QueueMessage
from purvey_cli.dependencies import check_undeployed_imports
from purvey_cli.dev import log_output
from purvey_cli.dev.data_store import STACK_NAME, DevData, EmulatedData
from purvey_cli.dev.fake_platforms import SLASHX_PATH
from purvey_cli.dev.file_watcher import start_file_watcher
from purvey_cli.dev.generation import Generation, Standby
from purvey_cli.dev.settings import Settings
from purvey_cli.dev_registry import (
    RUNTIME_DIRECTORY,
    Catalog,
    CodeStatus,
    DevServerInfo,
    get_registration_path,
    write_private_json,
)
from purvey_cli.errors import CliError, CommandFailedError
from purvey_cli.project import Project
from purvey_cli.server.app_snapshot import AppLoadError, AppSnapshot
from purvey_cli.server.config import build_server_config
from purvey_cli.server.secret_sources import add_session_key

GRACE_SECONDS = 5  # for running calls, after Ctrl-C
_RELOAD_DRAIN_SECONDS = 24 * 3600  # each call's own timeout applies first
_POLL_SECONDS = 0.05


class DevServer:
    def __init__(
        self,
        project: Project,
        state_directory: Path,
        data: DevData,
        listener: socket.socket,
        read_settings: Callable[[], Settings],
        relay_secrets: list[str],
        standby: Standby,
    ) -> None:
        """`relay_secrets` is shared with the fake Relay, and updated in place."""
        self._standby = standby
        self._project = project
        self._state_directory = state_directory
        self._data = data
        self._listener = listener
        self._port: int = listener.getsockname()[1]
        self._read_settings = read_settings
        self._settings = read_settings()
        self._relay_secrets = relay_secrets
        self._catalog = Catalog({}, [])
        self._data_files: set[str] = set()
        self._configured_secrets: dict[str, str] = {}  # the entries that came from the settings
        self._stored_secrets: dict[str, str] = {}  # all entries, as last seen
        self._current: Generation | None = None
        self._generations: list[Generation] = []
        self._reload_requested = False
        self._stop_request_count = 0

    def request_stop(self) -> None:
        """Safe in a signal handler. The second time, running calls are not waited for."""
        self._stop_request_count += 1

    def request_reload(self) -> None:
        self._reload_requested = True

    def run_until_stopped(self, env_file: Path, on_ready: Callable[[DevServerInfo], None]) -> None:
        stopping = threading.Event()
        threads = start_file_watcher(self._project, env_file, self._data_files, self.request_reload, stopping)
        try:
            while not self._stop_request_count and not self._load_app():
                pass
            if not self._stop_request_count:
                on_ready(self._write_registration("current"))
                if isinstance(self._data, EmulatedData):
                    self._start_forwarder(self._data, stopping)
                self._monitor_changes()
        finally:
            stopping.set()
            get_registration_path(self._project.directory, self._port).unlink(missing_ok=True)
            self._listener.close()
            self._standby.discard_generation()
            self._stop_generations()
            for thread in threads:
                thread.join()

    def _start_forwarder(self, data: EmulatedData, stopping: threading.Event) -> None:
        from purvey_cli.dev.queue_forwarder import forward_messages

        def enqueue_message(message: QueueMessage) -> None:
            if self._current:
                self._current.client.send_messages([message])

        threading.Thread(
            target=forward_messages, args=(data.stack, enqueue_message, stopping), daemon=True
        ).start()

    def _monitor_changes(self) -> None:
        checked_at = time.monotonic()
        while not self._stop_request_count:
            time.sleep(_POLL_SECONDS)
            if time.monotonic() - checked_at > 1:
                self._check_processes_and_secrets()
                self._standby.spawn_generation()
                checked_at = time.monotonic()
            if self._reload_requested:
                self._reload_app()

    def _check_processes_and_secrets(self) -> None:
        self._generations = [generation for generation in self._generations if generation.process.is_alive()]
        if self._current and self._current not in self._generations:
            log_output.write_line("The server process has ended. Starting another.", "red")
            self._current = None
            self.request_reload()
        if isinstance(self._data, EmulatedData):
            emulator = psutil.Process(self._data.stack.emulator.pid)
            if emulator.status() == psutil.STATUS_ZOMBIE:
                raise CommandFailedError("The AWS emulator has stopped.", "Start `purvey dev` again.")
        with suppress(Exception):  # the server reports storage errors
            if self._data.read_secrets() != self._stored_secrets:  # changed by `purvey secrets`
                self.request_reload()

    def _reload_app(self) -> None:
        self._write_registration("loading")
        try:
            if self._load_app():
                self._write_registration("current")
                log_output.write_line("Reloaded.", "green")
        except CliError as error:
            self._write_registration("stale")
            fallback = "\nUntil then, the last good version is served." if self._current else ""
            log_output.write_line(f"{error.message}\n{error.next_step}{fallback}", "red")

    def _load_app(self) -> bool:
        """Return False if a stop or another reload was requested meanwhile."""
        self._reload_requested = False
        self._stored_secrets = dict(self._data.read_secrets())
        self._settings = self._read_settings()
        self._store_secrets()
        generation = self._start_generation()
        try:
            while (result := generation.poll_load_result(_POLL_SECONDS)) is None:
                if self._stop_request_count or self._reload_requested:
                    generation.request_stop(_RELOAD_DRAIN_SECONDS)
                    return False
        except AppLoadError as error:
            self._data_files.update(error.data_files)
            raise
        snapshot = cast(AppSnapshot, result)
        self._catalog = snapshot.catalog or self._catalog
        self._data_files.update(snapshot.data_files)
        previous, self._current = self._current, generation
        if previous:
            previous.request_stop(_RELOAD_DRAIN_SECONDS)
        if warning := check_undeployed_imports(self._project.app_file):
            log_output.write_line(f"{warning.message} {warning.next_step}", "yellow")
        return True

    def _start_generation(self) -> Generation:
        variables = self._settings.variables | self._settings.address_variables
        self._data.configure_environment(variables)
        config = build_server_config(
            self._project,
            variables,
            is_development=True,
            data_directory=self._state_directory,
            open_storage=self._data.open_storage,
            read_secrets=self._data.read_secrets,
            configure_logging=log_output.configure_console_logging,
            middleware=log_output.AccessLogMiddleware,
            drain_seconds=GRACE_SECONDS,
            uses_group_commit=not isinstance(self._data, EmulatedData),
        )
        self._generations.append(self._standby.take_generation())
        self._generations[-1].start_server(config)
        return self._generations[-1]

    def _stop_generations(self) -> None:
        for drain_seconds, request_count in ((GRACE_SECONDS, 2), (0, None)):
            for generation in self._generations:
                generation.request_stop(drain_seconds)
            while any(generation.process.is_alive() for generation in self._generations):
                if request_count and self._stop_request_count >= request_count:
                    break
                time.sleep(_POLL_SECONDS)

    def _store_secrets(self) -> None:
        """Only what changed in the settings is written, to preserve changes by `purvey secrets`."""
        # The names of the previous load, which may have been in an earlier run.
        names_file = self._state_directory / "configured-secret-names.json"
        previous_names = json.loads(names_file.read_bytes()) if names_file.exists() else []
        entries = self._settings.entries
        changes = dict(entries.items() - self._configured_secrets.items())
        dropped_names = set(previous_names) - entries.keys()

        def apply_settings(stored: dict[str, str]) -> dict[str, str]:
            kept = {name: value for name, value in stored.items() if name not in dropped_names}
            self._stored_secrets = add_session_key(kept | changes)
            return self._stored_secrets

        self._data.change_secrets(apply_settings)
        write_private_json(names_file, list(entries))
        self._configured_secrets = entries
        self._relay_secrets[:] = split_rotated_values(self._stored_secrets, RELAY_SECRET)

    def _write_registration(self, code_status: CodeStatus) -> DevServerInfo:
        secrets = {
            name: self._stored_secrets[name] for name in MARKET_SECRETS if name in self._stored_secrets
        }
        stack = self._data.stack if isinstance(self._data, EmulatedData) else None
        dev = DevServerInfo(
            url=self._settings.url,
            port=self._port,
            app=str(self._project.app_file),
            code_status=code_status,
            catalog=self._catalog,
            secrets=secrets | {OPERATOR_KEY: self._settings.operator_key},
            data_directory=str(self._state_directory),
            aws_endpoint=stack.emulator.url if stack else None,
            stack_name=STACK_NAME,
            fake_relay_url=self._settings.fake_relay_url,
            fake_slashx_url=self._settings.fake_platforms_url + SLASHX_PATH,
            callback_base=self._settings.callback_base,
            pid=os.getpid(),
            started_at=psutil.Process().create_time(),
        )
        try:
            write_private_json(get_registration_path(self._project.directory, self._port), dev)
            if stack:
                sam_env_file = self._project.directory / RUNTIME_DIRECTORY / "env.json"
                stack.write_sam_env(sam_env_file, self._settings.address_variables)
        except OSError as error:
            log_output.write_line(
                f"Cannot write {RUNTIME_DIRECTORY}/ ({error.strerror}), so other commands need --url.",
                "yellow",
            )
        return dev
