"""The command-line options that name a deployment."""

from dataclasses import dataclass, field
from pathlib import Path

from purvey_cli.errors import CliError


@dataclass(frozen=True)
class DeploymentOptions:
    """Each field is the value of the option of that name. With none set, the target is `purvey dev`."""

    url: str | None = None
    stack: str | None = None
    region: str | None = None
    data_directory: Path | None = None
    database_url: str | None = field(default=None, repr=False)
    object_store_url: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name in ("data_directory", "database_url", "object_store_url"):
            if self.stack and getattr(self, name):
                option = "--" + name.replace("_", "-")
                raise CliError(f"{option} names a server, and --stack another.", "Keep one of them.")

    @property
    def names_server(self) -> bool:
        return bool(self.data_directory or self.database_url)
