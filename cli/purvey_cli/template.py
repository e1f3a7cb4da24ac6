"""Reads template.yaml, so that a local run has the same resources, settings and timeouts as a deployment."""

from pathlib import Path
from typing import Any

import yaml

type Template = dict[str, Any]

DATA_TYPES = {"AWS::DynamoDB::Table", "AWS::S3::Bucket", "AWS::SQS::Queue", "AWS::SecretsManager::Secret"}


class _Loader(yaml.CSafeLoader):
    """libyaml's parser: the one in Python would take a quarter of the server's start time."""


def _construct_intrinsic(loader: _Loader, tag: str, node: yaml.Node) -> dict[str, Any]:
    value: Any
    if isinstance(node, yaml.SequenceNode):
        value = loader.construct_sequence(node, deep=True)
    elif isinstance(node, yaml.MappingNode):
        value = loader.construct_mapping(node, deep=True)
    else:
        value = node.value.split(".", 1) if tag == "GetAtt" else node.value
    return {tag if tag in ("Ref", "Condition") else f"Fn::{tag}": value}


_Loader.add_multi_constructor("!", _construct_intrinsic)


def get_project_files_directory() -> Path:
    """The directory with Purvey's own template.yaml and functions/: the checkout, or the wheel's copy."""
    packaged = Path(__file__).parent / "project_files"
    return packaged if packaged.is_dir() else Path(__file__).parents[2]


def load_template(path: Path | None = None) -> Template:
    template: Template = yaml.load(
        (path or get_project_files_directory() / "template.yaml").read_bytes(), _Loader
    )
    return template


def filter_resources(template: Template, *types: str) -> dict[str, Any]:
    return {name: resource for name, resource in template["Resources"].items() if resource["Type"] in types}


def extract_data_stack(template: Template) -> Template:
    """Return a template with only the table, queues, bucket and secret."""
    sections = {section: template[section] for section in ("Parameters", "Mappings", "Conditions")}
    return sections | {"Resources": filter_resources(template, *DATA_TYPES)}


def resolve_resource_variables(template: Template, physical_ids: dict[str, str]) -> dict[str, str]:
    """The functions' environment variables that name a resource, resolved with `physical_ids`."""
    declared = template["Globals"]["Function"]["Environment"]["Variables"]
    return {
        name: physical_ids[value["Ref"]]
        for name, value in declared.items()
        if isinstance(value, dict) and value.get("Ref") in physical_ids
    }


def read_function_timeouts(template: Template) -> dict[str, int]:
    """Return the timeouts in seconds, keyed by short name: "intake", "stream", "worker" and so on."""
    defaults = template["Globals"]["Function"]
    return {
        logical_id.removesuffix("Function").lower(): (defaults | resource["Properties"])["Timeout"]
        for logical_id, resource in filter_resources(template, "AWS::Serverless::Function").items()
    }
