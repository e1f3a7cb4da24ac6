"""An AWS emulator on loopback: a pinned ministack in a separate virtual environment.

The environment is separate because ministack pins botocore, which must not constrain the layer.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs

from purvey.persistence.aws import FAKE_KEY, LOCAL_REGION
from purvey.supplier.errors import PurveyError
from purvey_cli import template as templates

REQUIREMENTS = ("ministack==1.5.33", "aws-sam-translator==1.115.0")
START_TIMEOUT_SECONDS = 60

# The emulator shuts down gracefully when its stdin closes, which also happens if this process is killed.
_LAUNCHER_SCRIPT = """
import atexit, os, shutil, signal, threading
from ministack.app import main

def stop_on_stdin_eof():
    os.read(0, 1)
    atexit.register(shutil.rmtree, os.environ["TMPDIR"], ignore_errors=True)
    signal.raise_signal(signal.SIGTERM)

threading.Thread(target=stop_on_stdin_eof, daemon=True).start()
main()
"""


class EmulatorError(PurveyError):
    pass


def isolate_aws_environment(environ: MutableMapping[str, str], url: str) -> None:
    """Point every AWS client under `environ` at `url`, and remove the user's AWS credentials."""
    for name in [name for name in environ if name.startswith("AWS_")]:
        del environ[name]
    environ.update(
        AWS_ENDPOINT_URL=url,
        AWS_ACCESS_KEY_ID=FAKE_KEY,
        AWS_SECRET_ACCESS_KEY=FAKE_KEY,
        AWS_REGION=LOCAL_REGION,
        AWS_DEFAULT_REGION=LOCAL_REGION,
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        SAM_CLI_TELEMETRY="0",
    )
    no_proxy = ",".join(
        filter(None, [environ.get("no_proxy") or environ.get("NO_PROXY"), "127.0.0.1,localhost"])
    )
    environ.update(NO_PROXY=no_proxy, no_proxy=no_proxy)


def find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _get_python_path(environment: Path) -> Path:
    return environment / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def _get_install_directory() -> Path:
    return platformdirs.user_cache_path("purvey") / "-".join(REQUIREMENTS).replace("==", "-")


def is_installed() -> bool:
    return _get_python_path(_get_install_directory()).exists()


def install_emulator() -> Path:
    """Return the emulator's Python. The first call downloads the emulator into the user's cache."""
    install_directory = _get_install_directory()
    if not is_installed():
        from uv import find_uv_bin

        install_directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=install_directory.parent) as temporary_directory:
            staging_directory = Path(temporary_directory, "environment")
            for arguments in (
                ["venv", "--relocatable", "--python", sys.executable, str(staging_directory)],
                ["pip", "install", "--compile-bytecode", "--python", str(staging_directory), *REQUIREMENTS],
            ):
                result = subprocess.run([find_uv_bin(), *arguments], capture_output=True, encoding="utf-8")
                if result.returncode:
                    raise EmulatorError(
                        "The AWS emulator could not be installed. Check your network, or set "
                        f"UV_DEFAULT_INDEX to a package mirror, and try again.\n{result.stderr}"
                    )
            if not is_installed():  # a concurrent process may have installed it meanwhile
                shutil.rmtree(install_directory, ignore_errors=True)
                staging_directory.rename(install_directory)
    return _get_python_path(install_directory)


@dataclass(frozen=True)
class EmulatedStack:
    """The data resources of template.yaml in a running emulator."""

    emulator: "Emulator"
    resources: dict[str, str]  # logical id to table name, queue URL, bucket name or secret ARN
    variables: dict[str, str]  # the environment variables that `purvey.bootstrap` reads

    def configure_environment(self, environ: MutableMapping[str, str]) -> None:
        """Make the handlers that run under `environ` use this stack."""
        isolate_aws_environment(environ, self.emulator.url)
        environ.update(self.variables, POWERTOOLS_METRICS_DISABLED="true")

    def get_secrets(self) -> dict[str, str]:
        stored = self.emulator.get_client("secretsmanager").get_secret_value(
            SecretId=self.resources["Secret"]
        )
        return dict(json.loads(stored["SecretString"]))

    def set_secrets(self, entries: Mapping[str, str]) -> None:
        """Add or replace these entries, and keep the others."""
        self.emulator.get_client("secretsmanager").put_secret_value(
            SecretId=self.resources["Secret"], SecretString=json.dumps({**self.get_secrets(), **entries})
        )

    def write_sam_env(self, path: Path, settings: Mapping[str, str]) -> None:
        """Write the file for `sam local invoke --env-vars`. `settings` adds further variables."""
        values = json.dumps({"Parameters": {**self.variables, **settings}}, indent=2)
        if sys.platform != "linux":  # Docker Desktop's name for our loopback; Linux shares the host's network
            values = values.replace("//127.0.0.1:", "//host.docker.internal:")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(values + "\n", encoding="utf-8")


class Emulator:
    def __init__(self, url: str, pid: int) -> None:
        from purvey.persistence.aws.clients import Clients  # `purvey dev` needs botocore only here

        self.url = url
        self.pid = pid
        self._clients = Clients(url, fake_credentials=True)

    def __reduce__(self) -> tuple[type["Emulator"], tuple[str, int]]:
        return Emulator, (self.url, self.pid)  # clients cannot be pickled

    def get_client(self, service: str) -> Any:
        return self._clients.get(service)

    def create_stack(self, name: str = "purvey", template: Path | None = None) -> EmulatedStack:
        """Create the table, queues, bucket and secret, or find those that an earlier run saved."""
        full_template = templates.load_template(template)
        cloudformation = self.get_client("cloudformation")
        with suppress(cloudformation.exceptions.AlreadyExistsException):
            cloudformation.create_stack(
                StackName=name, TemplateBody=json.dumps(templates.extract_data_stack(full_template))
            )
        while (stack := cloudformation.describe_stacks(StackName=name)["Stacks"][0])["StackStatus"].endswith(
            "PROGRESS"
        ):
            time.sleep(0.02)
        if stack["StackStatus"] != "CREATE_COMPLETE":
            raise EmulatorError(f"The emulator rejected template.yaml: {stack.get('StackStatusReason')}")
        return self.find_stack(name, full_template)

    def find_stack(self, name: str, template: templates.Template) -> EmulatedStack:
        resources = {}
        for resource in self.get_client("cloudformation").describe_stack_resources(StackName=name)[
            "StackResources"
        ]:
            physical_id = resource["PhysicalResourceId"]
            if resource["ResourceType"] == "AWS::SQS::Queue":  # a saved URL holds the port of an earlier run
                physical_id = "/".join([self.url, *physical_id.split("/")[-2:]])
            resources[resource["LogicalResourceId"]] = physical_id
        return EmulatedStack(
            self,
            resources,
            templates.resolve_resource_variables(template, resources) | {"PURVEY_EMULATOR_URL": self.url},
        )


@contextmanager
def run_emulator(
    *, state: Path | None = None, enforce_iam: bool = False, log: Path | None = None
) -> Iterator[Emulator]:
    """Run an emulator on a free port. With `state`, its data is kept there between runs."""
    python, port = install_emulator(), find_free_port()
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory(prefix="purvey-", ignore_cleanup_errors=True) as temporary_directory:
        # ministack reads many unprefixed variables, such as USE_SSL, so only these are inherited.
        environ = {name: os.environ[name] for name in ("PATH", "HOME", "SYSTEMROOT") if name in os.environ}
        isolate_aws_environment(environ, url)
        environ.update(
            BIND_HOST="127.0.0.1",
            MINISTACK_HOST="127.0.0.1",
            GATEWAY_PORT=str(port),
            IOT_MTLS_ENABLED="0",
            SFTP_ENABLED="0",
            # A nonexistent socket, or ministack would remove the user's containers.
            DOCKER_HOST=f"unix://{temporary_directory}/none.sock",
            TMPDIR=temporary_directory,
            PYTHONUTF8="1",
            AUTH=str(enforce_iam).lower(),
        )
        if state:
            state_directory = state.resolve()
            environ.update(
                PERSIST_STATE="1",
                STATE_DIR=str(state_directory),
                S3_PERSIST="1",
                S3_DATA_DIR=str(state_directory / "s3"),
            )
        log = log or Path(temporary_directory, "emulator.log")
        with log.open("wb") as output:
            # A new session does not receive Ctrl-C, so the emulator's clients can stop first.
            process = subprocess.Popen(
                [python, "-c", _LAUNCHER_SCRIPT],
                env=environ,
                cwd=temporary_directory,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            _wait_until_ready(process, url, log)
            yield Emulator(url, process.pid)
        finally:
            try:
                process.communicate(timeout=60 if state else 5)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _wait_until_ready(process: subprocess.Popen[bytes], url: str, log: Path) -> None:
    import httpx

    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    with httpx.Client(trust_env=False) as client:
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if client.get(f"{url}/_ministack/health").is_success:
                    return
            time.sleep(0.03)
    log_tail = log.read_text(encoding="utf-8", errors="replace")[-2000:]
    raise EmulatorError(
        f"The AWS emulator did not start. Delete {_get_install_directory()} to reinstall it.\n{log_tail}"
    )


if __name__ == "__main__":
    install_emulator()
