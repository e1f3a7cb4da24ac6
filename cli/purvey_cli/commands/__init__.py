"""The `purvey` command. One module per command; each defers its slow imports to its function."""

import sys
from importlib.util import find_spec

from purvey_cli.errors import CliError, ExitCode

_SERVE_PRELOADED_MODULES = ("purvey.bootstrap", "purvey_cli.server.app_snapshot", "purvey_cli.storage")


def _start_fork_server() -> None:
    """Called before Typer is imported, so that the fork server's imports run in parallel with it."""
    from purvey.hosts.server.process_pool import start_fork_server

    try:
        start_fork_server(_SERVE_PRELOADED_MODULES)
    except OSError as error:  # it creates a socket in the temporary directory
        from purvey_cli.output import print_error

        print_error(
            CliError(
                f"Cannot start the server's processes: {error.strerror}.", "Check the disk's free space."
            )
        )
        sys.exit(ExitCode.USAGE_ERROR)


def main() -> None:
    if not all(find_spec(name) for name in ("typer", "psutil", "watchfiles")):
        sys.exit(
            "Purvey was installed without its command line.\n"
            'Install it again from the same place with the cli extra: "purvey[cli] @ <git URL or wheel>".'
        )
    try:
        if sys.argv[1:2] == ["serve"] or sys.argv[1:3] == ["--", "serve"]:
            _start_fork_server()
        from purvey_cli.commands.root import run_command_line

        sys.exit(run_command_line(sys.argv[1:]))
    except KeyboardInterrupt:  # during the imports
        sys.exit(ExitCode.INTERRUPTED)
