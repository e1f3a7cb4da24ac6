"""How a server's processes read their secrets."""

from collections.abc import Mapping
from secrets import token_hex

from purvey.engine.ports import Table
from purvey.engine.secrets import SESSION_KEY
from purvey.engine.stored_secrets import read_stored_secrets


def merge_secrets(configured_entries: Mapping[str, str], table: Table) -> dict[str, str]:
    """The environment's entries override those that `purvey secrets` stored."""
    return {**read_stored_secrets(table), **configured_entries}


def add_session_key(entries: dict[str, str]) -> dict[str, str]:
    return {SESSION_KEY: token_hex(32)} | entries
