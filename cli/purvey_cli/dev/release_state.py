"""Imports a --state directory of the first release, which holds the AWS emulator's files."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import filelock

from purvey.engine.ports import Bucket, Conflict
from purvey.hosts.server.data_directory import get_process_lock
from purvey.persistence.aws.dynamodb_rows import decode_item
from purvey_cli.dev.data_store import DevData
from purvey_cli.errors import CliError
from purvey_cli.project import format_path

_TABLE_FILENAME = "dynamodb.json"
_LEASE_ID = re.compile(r'\{"id":"([0-9a-f]{12})","until":')


def import_release_state(state_directory: Path, data: DevData) -> bool:
    """Return whether there was anything to import. An interrupted import continues at the next start."""
    table_file = state_directory / _TABLE_FILENAME
    if not table_file.exists():
        return False
    try:
        with filelock.FileLock(state_directory / "dev.lock", blocking=False):
            _copy_data(state_directory, data)
    except filelock.Timeout:
        raise CliError(
            f"Another `purvey dev` is using {format_path(state_directory)}.", "Stop it first."
        ) from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise CliError(
            f"The earlier release's data in {format_path(state_directory)} cannot be read: "
            f"{type(error).__name__}: {error}.",
            "Give --state another directory. The files have not been changed.",
        ) from error
    # A second import would restore orders that have since been deleted, and run them again.
    table_file.replace(table_file.with_suffix(".json.imported"))
    return True


def _copy_data(state_directory: Path, data: DevData) -> None:
    storage = data.open_storage()
    _copy_objects(state_directory / "s3", storage.bucket)
    for table in _read_resources(state_directory / _TABLE_FILENAME, "tables", "purvey-Table-"):
        for partition in table["items"].values():
            row = partition["__no_sort__"]
            if "body" in row and (item := decode_item(row)):  # daily counters have no body
                with suppress(Conflict):
                    storage.table.put(item, expected_version=None)
                for lease_id in _LEASE_ID.findall(item.body):
                    # An unlocked file marks the holder as dead.
                    with get_process_lock(state_directory, lease_id):
                        pass
    for secret in _read_resources(state_directory / "secretsmanager.json", "secrets", "purvey-Secret-"):
        for version in secret["Versions"].values():
            if "AWSCURRENT" in version["Stages"]:
                data.change_secrets(json.loads(version["SecretString"]).__or__)


def _read_resources(path: Path, kind: str, name_prefix: str) -> Iterator[Any]:
    resources = json.loads(path.read_bytes())["payload"][kind]["data"]
    return (resource for key, resource in resources.items() if f"'{name_prefix}" in key)


def _copy_objects(directory: Path, bucket: Bucket) -> None:
    for metadata_file in directory.glob("*/purvey-bucket-*/**/*.meta.json"):
        metadata = json.loads(metadata_file.read_bytes())
        content = metadata_file.with_name(metadata_file.name.removesuffix(".meta.json")).read_bytes()
        if disposition := metadata["preserved_headers"].get("content-disposition"):
            name = unquote(disposition.partition("''")[2])
            bucket.put_file(metadata["key"], io.BytesIO(content), name=name, mime=metadata["content_type"])
        else:
            bucket.put(metadata["key"], content)
