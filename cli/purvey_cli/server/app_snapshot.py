"""Loads the same version of the supplier's code in every process, even after its files have changed."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from threading import Lock
from types import CodeType, ModuleType
from typing import Any

from purvey.supplier.app import Supplier
from purvey_cli import app_loader
from purvey_cli.dev_registry import Catalog
from purvey_cli.errors import CliError

_import_lock = Lock()
_loaded_apps: dict[Path, Supplier] = {}


class AppLoadError(CliError):
    data_files: Sequence[str] = ()


class _SnapshotLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, sources: dict[str, bytes]) -> None:
        super().__init__(name, path)
        self._sources = sources

    def get_code(self, fullname: str) -> CodeType:
        if self.path not in self._sources:
            self._sources[self.path] = self.get_data(self.path)
        return self.source_to_code(self._sources[self.path], self.path)


class AppSnapshot:
    """An `AppLoader`. The first load records the source files, and copies of it import those."""

    def __init__(self, app_file: Path, *, records_data_files: bool) -> None:
        """Recording installs an audit hook, which slows the process for the rest of its life."""
        self._records_data_files = records_data_files
        self.catalog: Catalog | None = None
        self.data_files: list[str] = []  # files in the app's directory that it read at import
        self._app_file = app_file
        self._sources: dict[str, bytes] = {}

    def load_app(self) -> Supplier:
        with _import_lock:
            if self._app_file not in _loaded_apps:
                if self not in sys.meta_path:
                    sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
                _loaded_apps[self._app_file] = self._import_app() if self.catalog else self._record_app()
            return _loaded_apps[self._app_file]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if (
            spec
            and isinstance(spec.loader, SourceFileLoader)
            and app_loader.is_supplier_file(Path(spec.loader.path), self._app_file.parent)
        ):
            spec.loader = _SnapshotLoader(name, spec.loader.path, self._sources)
        return spec

    def _import_app(self) -> Supplier:
        loader = _SnapshotLoader(app_loader.SERVICE_MODULE_NAME, str(self._app_file), self._sources)
        return app_loader.import_app(self._app_file, loader)

    def _record_app(self) -> Supplier:
        try:
            recorder = _record_files_read(self._app_file.parent, self.data_files)
            with recorder if self._records_data_files else nullcontext():
                app = self._import_app()
                self.catalog = app_loader.build_catalog(app)
        except CliError as error:
            load_error = AppLoadError(error.message, error.next_step)
            load_error.data_files = self.data_files
            raise load_error from None
        return app


@contextmanager
def _record_files_read(directory: Path, file_paths: list[str]) -> Iterator[None]:
    is_recording = True

    def record_open_event(event: str, arguments: tuple[Any, ...]) -> None:
        if is_recording and event == "open" and arguments[1] == "r" and isinstance(arguments[0], str | Path):
            path = Path(arguments[0]).resolve()
            if path.is_relative_to(directory) and path.suffix not in (".py", ".pyc"):
                file_paths.append(str(path))

    sys.addaudithook(record_open_event)
    try:
        yield
    finally:
        is_recording = False
