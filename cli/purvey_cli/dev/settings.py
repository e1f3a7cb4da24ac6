"""The secrets and variables of a local run: from the environment, else the env file, else generated."""

from dataclasses import dataclass
from pathlib import Path
from secrets import token_hex

from purvey.admin.operators import OPERATOR_KEY, generate_operator_key
from purvey.engine.secrets import RELAY_SECRET, SLASHX_BOT_TOKEN
from purvey_cli.dev.fake_platforms import RELAY_PATH
from purvey_cli.dev_registry import write_private_json
from purvey_cli.files import read_json
from purvey_cli.server.settings import read_server_settings

OPERATOR_NAME = "dev"


def load_or_generate_secrets(state_directory: Path) -> dict[str, str]:
    """The secrets are saved in `state_directory`, so that they remain valid after a restart."""
    secrets_file = state_directory / "dev-secrets.json"
    if secrets_file.exists():
        return dict(read_json(secrets_file))
    generated_secrets = {
        RELAY_SECRET: f"whsec_{token_hex(16)}",
        SLASHX_BOT_TOKEN: token_hex(16),
        OPERATOR_KEY: generate_operator_key(),
    }
    write_private_json(secrets_file, generated_secrets)
    return generated_secrets


@dataclass(frozen=True)
class Settings:
    url: str
    fake_platforms_url: str
    variables: dict[str, str]
    entries: dict[str, str]  # of the stored secrets

    @classmethod
    def from_environment(
        cls, url: str, fake_platforms_url: str, env_file: Path, generated_secrets: dict[str, str]
    ) -> "Settings":
        settings = read_server_settings(env_file, OPERATOR_NAME, generated_secrets)
        return cls(url, fake_platforms_url, settings.variables, settings.secret_entries)

    @property
    def operator_key(self) -> str:
        return self.variables[OPERATOR_KEY].strip()

    @property
    def fake_relay_url(self) -> str | None:
        return None if "RELAY_CALLBACK_BASE" in self.variables else self.fake_platforms_url + RELAY_PATH

    @property
    def callback_base(self) -> str:
        return self.fake_relay_url or self.variables["RELAY_CALLBACK_BASE"]

    @property
    def address_variables(self) -> dict[str, str]:
        return {
            "PURVEY_PUBLIC_URL": self.variables.get("PURVEY_PUBLIC_URL", self.url),
            "RELAY_CALLBACK_BASE": self.callback_base,
            "SLASHX_CALLBACK_HOSTS": self.variables.get(
                "SLASHX_CALLBACK_HOSTS", self.fake_platforms_url.removeprefix("http://")
            ),
        }
