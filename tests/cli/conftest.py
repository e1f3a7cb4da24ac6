import io
import json
import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from purvey_cli.commands.root import run_command_line


@pytest.fixture
def purvey(capsys, monkeypatch, tmp_path):
    """Run a command line in this process, from an empty directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    service = sys.modules.get("service")

    def run_purvey(*arguments, input=b"", is_terminal=False):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(input), encoding="utf-8"))
        sys.stdin.isatty = lambda: is_terminal
        capsys.readouterr()
        code = run_command_line([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err, json=lambda: json.loads(out))

    with mock.patch.dict(os.environ):  # loading an app adds the template's settings
        yield run_purvey
    sys.modules.pop("service", None)
    if service:
        sys.modules["service"] = service


@pytest.fixture
def purvey_with_dev(purvey, dev, monkeypatch):
    """Like `purvey`, from the directory in which the shared `purvey dev` runs."""
    monkeypatch.chdir(dev.directory)
    return purvey
