"""Reduces cold start time. Has no effect outside the built layer."""

import gc
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import LazyLoader
from pathlib import Path

from purvey.persistence.aws import OPTIMIZED_DATA_DIRECTORY

# Slightly above the number of objects that a cold start allocates. Nearly all of them stay reachable,
# so an earlier collection would free nothing.
INITIAL_GC_THRESHOLD = 100_000
# Dependencies import these modules, and most requests never use them. Each is executed on first use.
LAZY_MODULES = frozenset(
    {"configparser", "ctypes", "mimetypes", "msgspec.inspect", "shutil", "signal", "tokenize", "zipfile"}
    | {"botocore.monitoring", "botocore.retryhandler", "botocore.translate", "botocore.waiter"}
    | {
        "botocore.retries.adaptive",
        "dateutil.relativedelta",
        "email.header",
        "email.base64mime",
        "email.quoprimime",
    }
)


def optimize_cold_start() -> None:
    if OPTIMIZED_DATA_DIRECTORY.is_dir():
        _defer_first_garbage_collection()
        if not _has_pydantic_plugin():  # pydantic's own search takes several times as long
            os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
        path_finder_index = sys.meta_path.index(PathFinder)
        sys.meta_path.insert(path_finder_index, _ModuleFinder())
        import_module("purvey.hosts.aws_lambda.environment")  # in the init phase, not the first invocation


def _defer_first_garbage_collection() -> None:
    original_threshold = gc.get_threshold()

    def restore_threshold(phase: str, details: object) -> None:
        gc.callbacks.remove(restore_threshold)
        gc.freeze()  # Neither this collection nor a later one traverses the imported modules' objects.
        if gc.get_threshold()[0] == INITIAL_GC_THRESHOLD:  # Keep a threshold that the supplier has set.
            gc.set_threshold(*original_threshold)

    gc.set_threshold(INITIAL_GC_THRESHOLD)
    gc.callbacks.append(restore_threshold)


def _has_pydantic_plugin() -> bool:
    # `os.path`, because `pathlib` takes as long here as the search that this avoids.
    paths = (
        f"{directory}/{name}/entry_points.txt"
        for directory in filter(os.path.isdir, sys.path)
        for name in os.listdir(directory)  # noqa: PTH208
        if name.endswith("-info")
    )
    return any(b"[pydantic]" in Path(path).read_bytes() for path in filter(os.path.isfile, paths))


class _ModuleFinder:
    """Defers `LAZY_MODULES`, and looks up standard modules only in the standard library.

    Lambda puts the standard library last on `sys.path`. Skipping the other entries hides no module, because
    the build rejects a service module that has a standard module's name.
    """

    def __init__(self) -> None:
        stdlib_directory = os.__file__.rpartition(os.sep)[0]
        directories = (stdlib_directory, f"{stdlib_directory}/lib-dynload")
        self._search_path = [entry for entry in sys.path if entry in directories]

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name in sys.stdlib_module_names:
            path = self._search_path
        elif name not in LAZY_MODULES:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.loader and name in LAZY_MODULES:
            spec.loader = LazyLoader(spec.loader)
        return spec
