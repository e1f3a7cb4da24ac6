"""Normalizes command-line arguments and adds hints to usage errors."""

import re
from collections.abc import Sequence
from itertools import takewhile

import typer

from purvey_cli.errors import CliError, get_homoglyph_hint, normalize_homoglyphs

_DEPLOY_HINT = "On AWS, run `sam build`, then `sam deploy --guided`. On a server, run `sh deploy/install.sh`."
_DEV_HINT = "To run your supplier on this machine: purvey dev"
# Hints for command names that users know from other tools.
_HINT_BY_UNKNOWN_COMMAND = {
    "build": _DEPLOY_HINT,
    "deploy": _DEPLOY_HINT,
    "init": "To create a project: purvey new DIR",
    "logs": "On AWS, run `sam logs --tail`. On a server, run `journalctl -u purvey`.",
    "run": _DEV_HINT,
    "start": _DEV_HINT,
    "test": "Run `pytest` for your own tests, or `purvey check` for acceptance checks.",
}


def normalize_arguments(arguments: Sequence[str]) -> list[str]:
    if re.search("[\ud800-\udfff]", "".join(arguments)):  # surrogateescape of undecodable bytes
        raise CliError("An argument is not readable text.", "Set your terminal and its locale to UTF-8.")
    for argument in takewhile(lambda item: item != "--", arguments):
        # An option with non-ASCII dashes would be parsed as a value, which `purvey chat` would send.
        if not argument[:1].isascii() and (
            option := re.fullmatch(r"-+([a-z][a-z-]+)(=.*)?", normalize_homoglyphs(argument))
        ):
            raise CliError(f"{argument!r} is not an option.", f"Type --{option[1]} with two plain hyphens.")
    match arguments:
        case []:
            return ["--help"]
        case ["help", *command]:
            return [*command, "--help"]
        case ["version"]:
            return ["--version"]
    return list(arguments)


def translate_usage_error(error: typer.TyperException, arguments: Sequence[str]) -> CliError:
    """Typer does not export the classes of its usage errors, so their attributes are read with getattr."""
    message, context = error.format_message(), getattr(error, "ctx", None)
    command = context.command_path if context else "purvey"
    option = getattr(error, "option_name", "")
    hint = get_homoglyph_hint("".join(item for item in arguments if normalize_homoglyphs(item).isascii()))
    if command == "purvey" and arguments[0] in _HINT_BY_UNKNOWN_COMMAND:
        hint = _HINT_BY_UNKNOWN_COMMAND[arguments[0]]
    elif command == "purvey order" and message.startswith("No such option"):
        hint = f"If it is the action's input, write {option.lstrip('-')}=VALUE."
    elif context and "extra argument" in message and "stack" in context.params:
        hint = hint or "To name a deployed stack, write --stack NAME."
    return CliError(message, f"{hint} See `{command} --help`.".lstrip())
