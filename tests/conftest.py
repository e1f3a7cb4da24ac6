"""Isolates every test from real AWS, shares one emulator among them, and orders them."""

import gc
import os
import signal
import socket
import uuid
from unittest import mock

import pytest

from purvey import bootstrap
from purvey_cli import emulator as emulators

pytest_plugins = ["tests.dev.fixtures", "tests.installation", "tests.postgres"]

# These run first, in this order, so that no worker starts a long file when the others are about to finish.
SLOW_PATH_PREFIXES = (
    "deployed/test_deployed_stack",
    "deployed/test_stack_upgrade",
    "simulation/",
    "soak/",
    "server/",
    "deployed/",
    "cli/",
    "dev/",
    "supplier/test_generated_programs",
    "admin/test_browser",
    "listing/",
    "limits/",
    "stored/",
    "checker/",
    "admin/",
)

# A shell starts a background job with SIGINT ignored, and the tests of Ctrl-C need it.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Bound but not listening, so a client without an emulator URL gets an immediate connection error.
_closed_port_socket = socket.socket()
_closed_port_socket.bind(("127.0.0.1", 0))
emulators.isolate_aws_environment(os.environ, f"http://127.0.0.1:{_closed_port_socket.getsockname()[1]}")
for _name in list(os.environ):
    if _name.startswith(("RELAY_", "SLASHX_", "POWERTOOLS_", "PURVEY_")) and not _name.startswith(
        "PURVEY_TEST_"
    ):
        del os.environ[_name]


def pytest_collection_modifyitems(items):
    def get_priority(item):
        path = item.nodeid.removeprefix("tests/")
        return next(
            index for index, prefix in enumerate((*SLOW_PATH_PREFIXES, "")) if path.startswith(prefix)
        )

    if "PYTEST_XDIST_WORKER" in os.environ:
        items.sort(key=get_priority)


def pytest_collection_finish():
    # Otherwise each full garbage collection scans every imported module and collected test.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session")
def emulator():
    with emulators.run_emulator() as running:
        yield running


@pytest.fixture
def stack(emulator):
    """A table, queues, bucket and secret for this test only, created from template.yaml."""
    return emulator.create_stack(f"test-{uuid.uuid4().hex[:8]}")


@pytest.fixture
def active_stack(stack):
    """`stack`, with this process's environment set so that `bootstrap.get_services()` uses it."""
    with mock.patch.dict(os.environ):
        stack.configure_environment(os.environ)
        bootstrap.get_services.cache_clear()
        yield stack
    bootstrap.get_services.cache_clear()
