import io
import json
import sys
from types import SimpleNamespace

import pytest
from playwright.sync_api import sync_playwright

from purvey_cli.commands.root import run_command_line
from tests.admin import html_form
from tests.admin.sample_supplier import (
    KEYS,
    create_client,
    create_gateway_app,
    create_market,
)
from tests.programs import require_program

CHROMIUM_ARGUMENTS = [
    "--disable-gpu",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture
def market():
    return create_market()


@pytest.fixture
def create_browser(market):
    """Return a factory of unauthenticated HTTP clients."""
    app = create_gateway_app(market.services)
    return lambda **headers: create_client(app, headers)


@pytest.fixture
def api(create_browser):
    return create_browser(authorization=f"Bearer {KEYS['小王']}")


@pytest.fixture
def sign_in(create_browser):
    def create_signed_in_client(name="小王"):
        browser = create_browser()
        assert html_form.sign_in(browser, KEYS[name]).url.path == "/live/desk"
        return browser

    return create_signed_in_client


@pytest.fixture(scope="module")
def browser():
    # The headless shell is preferred, because it needs less CPU time.
    package = "chromium-headless-shell"
    chromium = require_program(package, package, "chromium", "chromium-browser")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_ARGUMENTS)


@pytest.fixture
def purvey(capsys, monkeypatch):
    def run_command(*arguments, expected_exit_code=0, stdin_text=""):
        terminal = SimpleNamespace(isatty=lambda: True)
        monkeypatch.setattr(
            sys,
            "stdin",
            terminal if stdin_text is None else io.TextIOWrapper(io.BytesIO(stdin_text.encode())),
        )
        code = run_command_line(arguments)
        captured = capsys.readouterr()
        assert code == expected_exit_code, captured.err
        return json.loads(captured.out) if "--json" in arguments else captured.out + captured.err

    return run_command
