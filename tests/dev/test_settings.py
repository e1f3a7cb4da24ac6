"""The settings and the environment of `purvey dev`."""

import pytest

from purvey_cli.dev.data_store import EmbeddedData, EmulatedData
from purvey_cli.dev.settings import Settings, load_or_generate_secrets
from purvey_cli.errors import CliError
from purvey_cli.storage import StorageLocation


def read_settings(tmp_path, saved=""):
    (tmp_path / ".env").write_text(saved, encoding="utf-8")
    return Settings.from_environment(
        "http://127.0.0.1:8787",
        "http://127.0.0.1:8788",
        tmp_path / ".env",
        load_or_generate_secrets(tmp_path),
    )


def test_environment_overrides_env_file_and_blank_value_is_unset(tmp_path, monkeypatch):
    monkeypatch.setenv("RELAY_SECRET", "whsec_new,whsec_old")
    monkeypatch.setenv("SLASHX_BOT_TOKEN", " ")
    settings = read_settings(tmp_path, "RELAY_SECRET=whsec_file\nRELAY_CALLBACK_BASE=http://127.0.0.1:9/\n")
    assert settings.entries["RELAY_SECRET"] == "whsec_new,whsec_old"
    assert len(settings.entries["SLASHX_BOT_TOKEN"]) == 32
    assert "SLASHX_SIGNING_SECRET" not in settings.entries
    assert (settings.fake_relay_url, settings.callback_base) == (None, "http://127.0.0.1:9")


@pytest.mark.parametrize(
    "line",
    [
        "RELAY_CALLBACK_BASE=localhost:9",
        "RELAY_CALLBACK_BASE=http://127.0.0.2:9",
        "RELAY_SECRET=,",
        "SLASHX_BOT_TOKEN=令牌",
    ],
)
def test_invalid_setting_is_rejected_by_name(tmp_path, line):
    with pytest.raises(CliError, match=line.partition("=")[0]):
        read_settings(tmp_path, line)


def test_real_aws_credentials_never_reach_the_supplier_code(tmp_path, stack):
    for data in (EmbeddedData(StorageLocation(tmp_path)), EmulatedData(stack)):
        environ = {"AWS_PROFILE": "live", "AWS_SESSION_TOKEN": "real"}
        data.configure_environment(environ)
        assert not {"AWS_PROFILE", "AWS_SESSION_TOKEN"} & environ.keys()
        assert environ["AWS_ENDPOINT_URL"].startswith("http://127.0.0.1:")
