"""`sam deploy --guided` with the default parameters, and with every parameter set."""

import os
import shutil

import pytest

from purvey_cli import emulator as emulators
from tests.deployed.tools import run_sam

CERTIFICATE = "arn:aws:acm:us-east-1:000000000000:certificate/1"


@pytest.fixture(scope="module")
def emulator():
    """A dedicated emulator, because these stacks' schedules would keep running in the shared one."""
    with emulators.run_emulator() as running:
        yield running


@pytest.fixture
def deploy_guided(artifacts, emulator, tmp_path):
    """Answers `sam deploy --guided` with these parameters, then Enter; returns the stack's outputs."""
    # Nothing is run here, so the layers' contents need not be uploaded.
    shutil.copytree(artifacts.directory, tmp_path / ".aws-sam/build", ignore=shutil.ignore_patterns("python"))
    environ = {**os.environ, "SAM_CLI_POLL_DELAY": "0.5"}
    emulators.isolate_aws_environment(environ, emulator.url)

    def deploy_with_answers(name, *parameters, should_redeploy=False):
        answers = "\n".join([name, "", *parameters]) + "\n" * 20
        prompts = run_sam("deploy", "--guided", cwd=tmp_path, environ=environ, stdin_text=answers)
        assert "no authentication" not in prompts
        if should_redeploy:  # with the saved answers, some of which are empty
            run_sam("deploy", "--no-fail-on-empty-changeset", cwd=tmp_path, environ=environ)
        (stack,) = emulator.get_client("cloudformation").describe_stacks(StackName=name)["Stacks"]
        return {output["OutputKey"]: output["OutputValue"] for output in stack["Outputs"]}

    return deploy_with_answers


def test_default_answers_deploy_twice_and_output_the_endpoints(deploy_guided):
    outputs = deploy_guided("defaults", should_redeploy=True)
    assert outputs["ApiUrl"].endswith("/live")
    assert outputs["RelayEndpoint"] == outputs["ApiUrl"] + "/relay"
    assert outputs["SlashxEndpoint"] == outputs["ApiUrl"] + "/slashx/AGENT"


def test_a_custom_domain_without_streaming_deploys(deploy_guided, emulator):
    outputs = deploy_guided(
        "own-domain", "boss@example.com", "1000", "never", "", "https://api.example.com", CERTIFICATE
    )
    assert outputs["SlashxEndpoint"] == "https://api.example.com/slashx/AGENT/json"
    assert outputs["DomainTarget"]
    resources = emulator.get_client("cloudformation").describe_stack_resources(StackName="own-domain")[
        "StackResources"
    ]
    physical_ids = {resource["LogicalResourceId"]: resource["PhysicalResourceId"] for resource in resources}
    assert (physical_ids["Domain"], "StreamFunction" in physical_ids) == ("api.example.com", False)
