"""`sam deploy` into a dedicated emulator, with IAM enforced."""

import json
import os
import shutil
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from purvey.admin.operators import build_operator_entry, generate_operator_key
from purvey.hosts.aws_lambda.layer_optimizer import OPERATIONS
from purvey_cli import emulator as emulators
from purvey_cli import template
from tests.deployed.tools import run_sam

STACK = "purvey"
RELAY_SECRETS = ("whsec_deployed_new", "whsec_deployed_old")
BOT_TOKEN = "deployed-bot-token"
CMS_KEY = "内容系统的密钥"


@dataclass(frozen=True)
class Deployment:
    stack: emulators.EmulatedStack
    url: str
    callback_port: int
    operator_key: str

    def get_client(self, service):
        return self.stack.emulator.get_client(service)

    def invoke_function(self, logical_id, event):
        response = self.get_client("lambda").invoke(
            FunctionName=self.stack.resources[logical_id], Payload=json.dumps(event)
        )
        result = json.load(response["Payload"])
        assert "FunctionError" not in response, result
        return result

    def read_log_lines(self):
        pages = (
            self.get_client("logs")
            .get_paginator("filter_log_events")
            .paginate(logGroupName=self.stack.resources["Logs"])
        )
        return [line for page in pages for event in page["events"] for line in event["message"].splitlines()]


@contextmanager
def deploy_stack(artifacts, temporary_directory, **parameters):
    callback_port = emulators.find_free_port()
    parameters = {"RelayCallbackBase": f"http://127.0.0.1:{callback_port}", **parameters}
    with emulators.run_emulator(enforce_iam=True, log=temporary_directory / "emulator.log") as emulator:
        stack, url = _run_sam_deploy(artifacts, emulator, temporary_directory, parameters)
        key = generate_operator_key()
        stack.set_secrets(
            dict(
                [build_operator_entry("小王", key)],
                RELAY_SECRET=",".join(RELAY_SECRETS),
                SLASHX_BOT_TOKEN=BOT_TOKEN,
                cms=CMS_KEY,
            )
        )
        yield Deployment(stack, url, callback_port, key)


def update_stack(deployment, artifacts, temporary_directory):
    """Deploy `artifacts` over `deployment`. SAM keeps the values of the stack's parameters."""
    stack, url = _run_sam_deploy(artifacts, deployment.stack.emulator, temporary_directory, {})
    return replace(deployment, stack=stack, url=url)


def _list_unused_service_models(directory, names):
    """The emulator extracts the layer for each Lambda instance, and these are 40 % of its files."""
    is_model_directory = Path(directory).match("botocore/data")
    return [name for name in names if is_model_directory and "." not in name and name not in OPERATIONS]


def _run_sam_deploy(artifacts, emulator, temporary_directory, parameters):
    """Return the stack and its API's URL."""
    upload_directory = Path(tempfile.mkdtemp(dir=temporary_directory), "build")
    shutil.copytree(
        artifacts.directory, upload_directory, ignore=_list_unused_service_models, copy_function=os.link
    )
    # The emulator does not unescape the binary media type as AWS does.
    template_path = upload_directory / "emulated.yaml"
    template_path.write_text((upload_directory / "template.yaml").read_text().replace("*~1*", "*/*"))
    environ = dict(os.environ)
    emulators.isolate_aws_environment(environ, emulator.url)
    options = f"--stack-name {STACK} --resolve-s3 --capabilities CAPABILITY_IAM --no-confirm-changeset"
    overrides = ["--parameter-overrides", *map("=".join, parameters.items())] if parameters else []
    run_sam(
        *("deploy", "-t", template_path, *options.split(), *overrides),
        cwd=temporary_directory,
        environ=environ | {"SAM_CLI_POLL_DELAY": "0.5"},
    )
    stack = emulator.find_stack(STACK, template.load_template())
    url = f"{emulator.url}/restapis/{stack.resources['Api']}/live/_user_request_"
    _set_public_url(stack, url)
    return stack, url


def _set_public_url(stack, url):
    """The API's URL in the emulator is unknown before deployment, and proxy events do not contain it."""
    functions = stack.emulator.get_client("lambda")
    for function in functions.list_functions()["Functions"]:
        variables = function["Environment"]["Variables"] | {"PURVEY_PUBLIC_URL": url}
        functions.update_function_configuration(
            FunctionName=function["FunctionName"], Environment={"Variables": variables}
        )
