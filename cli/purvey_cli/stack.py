"""Reads a deployed stack with the user's AWS credentials."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from purvey_cli.errors import CliError, CommandFailedError, UnreachableError
from purvey_cli.project import read_saved_region

if TYPE_CHECKING:
    from purvey.engine.ports import Table
    from purvey.engine.stored_secrets import SecretsChange

_MAX_WRITE_ATTEMPTS = 5


@dataclass(frozen=True)
class Stack:
    """A CloudFormation stack on AWS, or in the emulator at `endpoint`."""

    name: str
    region: str | None = None
    endpoint: str | None = None

    @classmethod
    def from_options(cls, name: str, region: str | None) -> "Stack":
        """Takes the values of --stack and --region."""
        return cls(name, region or read_saved_region(name))

    def create_client(self, service: str) -> Any:
        import boto3

        if self.endpoint is None:
            return boto3.Session(region_name=self.region).client(service)  # type: ignore[call-overload]
        emulated = boto3.Session("test", "test", region_name="us-east-1")
        return emulated.client(service, endpoint_url=self.endpoint)  # type: ignore[call-overload]

    @cached_property
    def description(self) -> dict[str, Any]:
        with translate_aws_errors():
            return dict(
                self.create_client("cloudformation").describe_stacks(StackName=self.name)["Stacks"][0]
            )

    @property
    def outputs(self) -> dict[str, str]:
        return {item["OutputKey"]: item["OutputValue"] for item in self.description.get("Outputs", [])}

    @property
    def parameters(self) -> dict[str, str]:
        return {
            item["ParameterKey"]: item["ParameterValue"] for item in self.description.get("Parameters", [])
        }

    @cached_property
    def resources(self) -> list[dict[str, Any]]:
        """Each has LogicalResourceId, PhysicalResourceId and ResourceType."""
        with translate_aws_errors():
            response = self.create_client("cloudformation").describe_stack_resources(StackName=self.name)
        return list(response["StackResources"])

    @property
    def api_url(self) -> str:
        if "ApiUrl" not in self.outputs:
            raise self._create_invalid_stack_error()
        return self.outputs["ApiUrl"].rstrip("/")

    @property
    def secret_id(self) -> str:
        return self.get_physical_id("Secret")

    def get_physical_id(self, logical_id: str) -> str:
        for resource in self.resources:
            if resource["LogicalResourceId"] == logical_id:
                return str(resource["PhysicalResourceId"])
        raise self._create_invalid_stack_error()

    @property
    def has_entry_table(self) -> bool:
        """False for a stack of format 1."""
        return any(resource["LogicalResourceId"] == "EntryTable" for resource in self.resources)

    def require_entry_table(self) -> None:
        if not self.has_entry_table:
            raise CliError(f"The stack {self.name} runs an older release.", "Upgrade and deploy it first.")

    @contextmanager
    def open_table(self) -> Iterator["Table"]:
        """Raises `Unavailable` if a request fails."""
        from purvey_cli.stack_storage import create_stack_table

        with translate_aws_errors():
            yield create_stack_table(self)

    def read_secret_entries(self) -> dict[str, str]:
        with translate_aws_errors():
            stored = self.create_client("secretsmanager").get_secret_value(SecretId=self.secret_id)
        return dict(json.loads(stored["SecretString"]))

    def change_secret_entries(self, change: "SecretsChange") -> None:
        """Apply `change` by compare-and-swap: an unconditional write could restore a revoked key."""
        with translate_aws_errors():
            client, secret_id = self.create_client("secretsmanager"), self.secret_id
            for _ in range(_MAX_WRITE_ATTEMPTS):
                current_version = client.get_secret_value(SecretId=secret_id)
                text = json.dumps(change(json.loads(current_version["SecretString"])), ensure_ascii=False)
                new_version = client.put_secret_value(
                    SecretId=secret_id, SecretString=text, VersionStages=["PURVEY_NEXT"]
                )
                try:
                    # Fails unless AWSCURRENT is still attached to `current_version`.
                    client.update_secret_version_stage(
                        SecretId=secret_id,
                        VersionStage="AWSCURRENT",
                        MoveToVersionId=new_version["VersionId"],
                        RemoveFromVersionId=current_version["VersionId"],
                    )
                except client.exceptions.InvalidParameterException:
                    continue
                return
        raise CommandFailedError(
            f"The secret was not updated: {_MAX_WRITE_ATTEMPTS} attempts conflicted with concurrent writes.",
            "Try again.",
        )

    def _create_invalid_stack_error(self) -> CliError:
        return CliError(
            f"The stack {self.name} is not a Purvey stack, or has not finished deploying.",
            "Use the stack name that you gave to `sam deploy`.",
        )


@contextmanager
def translate_aws_errors() -> Iterator[None]:
    """Convert boto3 exceptions to a `CliError` with a next step."""
    from botocore import exceptions as aws

    try:
        yield
    except (aws.NoRegionError, aws.InvalidRegionError) as error:
        raise CliError("No usable AWS region is set.", "Give its code, as in --region ap-east-1.") from error
    except (aws.ConnectionError, aws.HTTPClientError) as error:
        raise UnreachableError(
            f"No response from AWS: {error}", "Check your network and the region."
        ) from error
    except aws.BotoCoreError as error:
        raise CliError(
            f"Cannot use AWS: {error}", "Sign in with `aws configure`, or set AWS_PROFILE."
        ) from error
    except aws.ClientError as error:
        reason = error.response.get("Error", {}).get("Message", str(error))
        raise CliError(
            f"AWS refused {error.operation_name}: {reason}",
            "Check the stack's name, --region, and that AWS_PROFILE is the account you deployed to.",
        ) from error
