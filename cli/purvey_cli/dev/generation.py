"""One version of the supplier's code: a whole server in a child process, on the dev server's socket."""

import multiprocessing
import os
import socket
import sys
from contextlib import suppress
from importlib import import_module

from purvey.hosts.server.channel import Channel, create_channel_pair
from purvey.hosts.server.client import SupervisorClient
from purvey.hosts.server.config import ServerConfig
from purvey.hosts.server.process_pool import start_fork_server
from purvey.hosts.server.supervisor import Supervisor, set_stop_handler
from purvey_cli.errors import CliError

# Those that unpickling a `ServerConfig` imports.
_CONFIG_MODULES = ("purvey_cli.dev.data_store", "purvey_cli.dev.log_output", "purvey_cli.server.app_snapshot")
_PRELOADED_MODULES = (*_CONFIG_MODULES, "purvey.hosts.server.web_process", "rich.console")


class Generation:
    """Its processes import Purvey at once, and the supplier's code only after `start_server`."""

    def __init__(self, listener: socket.socket) -> None:
        self._status, child_status = create_channel_pair()
        control, child_control = create_channel_pair()
        self.client = SupervisorClient([control], lambda: None)
        self.process = multiprocessing.get_context("spawn").Process(
            target=_run_supervisor, args=(listener, child_status, child_control)
        )
        self.process.start()
        child_status.close()
        child_control.close()

    def start_server(self, config: ServerConfig) -> None:
        with suppress(OSError):  # `poll_load_result` reports that the process has ended
            self._status.send_object(config)

    def poll_load_result(self, timeout_seconds: float) -> object | None:
        """Return the `AppSnapshot` once it serves requests, or None if it is still loading."""
        if not self._status.poll(timeout_seconds):
            return None
        try:
            result: object = self._status.receive_object()
        except (EOFError, OSError):
            raise CliError("The server process ended while loading.", "Any cause is printed above.") from None
        if isinstance(result, CliError):
            raise result
        return result

    def request_stop(self, drain_seconds: float) -> None:
        """Returns once the generation accepts no more connections."""
        self.client.call_method("request_stop", drain_seconds)


class Standby:
    """Holds the next generation, so that a reload does not wait for its imports."""

    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._generation: Generation | None = None

    def spawn_generation(self) -> Generation:
        if self._generation is None or not self._generation.process.is_alive():
            self._generation = Generation(self._listener)
        return self._generation

    def take_generation(self) -> Generation:
        generation, self._generation = self.spawn_generation(), None
        return generation

    def discard_generation(self) -> None:
        if self._generation:
            self._generation.process.kill()
            self._generation.process.join()


def _run_supervisor(listener: socket.socket, status: Channel, control: Channel) -> None:
    if sys.platform != "win32":
        os.setsid()
    set_stop_handler(lambda: None)  # it stops on request, or when `control` closes
    start_fork_server(_PRELOADED_MODULES)
    for module_name in _CONFIG_MODULES:
        import_module(module_name)
    try:
        config: ServerConfig = status.receive_object()
    except (EOFError, OSError):  # `purvey dev` was killed
        return
    config.configure_logging()

    from purvey_cli.storage import translate_storage_errors

    try:
        with translate_storage_errors():
            supervisor = Supervisor(config, listener, lambda snapshot: status.send_object(snapshot))
            supervisor.add_controller(control)
            supervisor.run_until_stopped()
    except CliError as error:
        status.send_object(error)
