"""Validation, input and output of secret names and values."""

import base64
import re
import sys
import unicodedata
from pathlib import Path
from secrets import token_bytes, token_hex

import typer

from purvey.engine.secrets import MARKET_SECRETS, RELAY_SECRET, SESSION_KEY
from purvey_cli.errors import CliError
from purvey_cli.files import STDIN, read_text
from purvey_cli.output import print_json, print_result, print_status

BUILT_IN_SECRETS = (*MARKET_SECRETS, SESSION_KEY)


def read_or_generate_value(name: str, generate: bool, file: Path | None) -> str:
    """The value is never a command-line argument, which shell history and the process list would expose."""
    if generate and file:
        raise CliError("--generate and --file both give the value.", "Keep one of them.")
    if generate and name == RELAY_SECRET:
        raise CliError("Relay makes RELAY_SECRET.", "Copy it from Relay's console, and leave --generate out.")
    if generate:
        return (
            token_hex(32)
            if name in BUILT_IN_SECRETS
            else "whsec_" + base64.b64encode(token_bytes(32)).decode()
        )
    if file or not sys.stdin.isatty():
        value = read_text(file or STDIN).strip()
    else:
        value = typer.prompt(
            f"Paste the value of {name} (it is not shown)", hide_input=True, err=True
        ).strip()
    if not value:
        raise CliError("The value is empty.", f"To unset it, run: purvey secrets remove {name}")
    if value.startswith(f"{name}=") or value[0] in "\"'“‘":
        raise CliError("The value starts with its name or a quote.", "Give the value alone, with no quotes.")
    if any(unicodedata.category(character) == "Cf" for character in value):
        raise CliError("The value holds an invisible character.", "Copy it again from where it was issued.")
    if supports_rotation(name, value) and not re.fullmatch(r"[!-+\--~]+", value):
        raise CliError(
            f"The value holds a comma, a space, a line break or another character that {name} never has.",
            "Copy it again. To keep two values at once, use: purvey secrets rotate",
        )
    return str(value)


def check_name(name: str) -> None:
    if not re.fullmatch(r"[\w.-]{1,64}", name):
        raise CliError(
            "A secret's name is up to 64 letters, digits or . _ - and is given without its value.",
            "For operators, use add-operator and revoke-operator.",
        )
    if (
        name not in BUILT_IN_SECRETS
        and (canonical_name := name.upper().replace("-", "_")) in BUILT_IN_SECRETS
    ):
        raise CliError(f"Purvey would not read {name}.", f"Write it as {canonical_name}.")


def supports_rotation(name: str, value: str) -> bool:
    return name in MARKET_SECRETS or value.startswith("whsec_")


def get_secret_state(name: str, value: str) -> str:
    if not value.strip(", "):
        return "not set"
    return "being rotated" if supports_rotation(name, value) and "," in value else "set"


def print_secret_result(as_json: bool, name: str, message: str, value: str | None = None) -> None:
    if as_json:
        print_json({"name": name, "message": message} | ({"value": value} if value else {}))
    elif value:
        print_status(message, None)  # standard output holds the value alone, for $(...)
        print_result(value)
    else:
        print_result(message)
