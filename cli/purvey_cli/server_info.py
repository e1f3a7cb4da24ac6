"""The addresses of the server that started last, for commands that are given only its database."""

from contextlib import suppress
from secrets import token_hex

import msgspec

from purvey.engine.ports import Conflict, Item, Table

SERVER_INFO_KEY = "server"


class ServerInfo(msgspec.Struct, frozen=True):
    local_url: str
    public_url: str  # empty if PURVEY_PUBLIC_URL is not set
    environment_secret_names: list[str]  # these override what `purvey secrets` stores


def read_server_info(table: Table) -> ServerInfo | None:
    item = table.get(SERVER_INFO_KEY)
    return msgspec.json.decode(item.body, type=ServerInfo) if item else None


def write_server_info(table: Table, info: ServerInfo) -> None:
    previous, item = (
        table.get(SERVER_INFO_KEY),
        Item(SERVER_INFO_KEY, token_hex(6), msgspec.json.encode(info).decode()),
    )
    if previous and previous.body == item.body:  # a restart then also works on a full disk
        return
    with suppress(Conflict):  # another server started at the same time
        table.put(item, expected_version=previous.version if previous else None)
