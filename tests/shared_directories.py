"""Expensive files that all pytest-xdist workers of one run share."""

import os
import shutil

from filelock import FileLock


def create_shared_directory(tmp_path_factory, name, populate):
    """The first worker calls `populate(directory)` while the others wait. Tests only read the result."""
    base_directory = tmp_path_factory.getbasetemp()
    directory = (base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory) / name
    with FileLock(directory.with_suffix(".lock")):
        if not (marker := directory.with_suffix(".complete")).exists():
            shutil.rmtree(directory, ignore_errors=True)  # left by a worker whose `populate` failed
            directory.mkdir()
            populate(directory)
            marker.touch()
    return directory
