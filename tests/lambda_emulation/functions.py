"""The handlers, routes and queues of the functions in template.yaml."""

from dataclasses import dataclass

from purvey_cli.template import filter_resources


@dataclass(frozen=True)
class Function:
    logical_id: str
    handler: str  # "functions.intake.handler"
    timeout_seconds: int
    routes: tuple[tuple[str, str], ...]  # ("POST", "/slashx/{agent}")
    queues: tuple[str, ...]  # logical ids of its event source queues


def parse_functions(template):
    """Return the functions keyed by short name: "intake", "stream", "worker" and so on."""
    event_sources = [
        event_source["Properties"]
        for event_source in filter_resources(template, "AWS::Lambda::EventSourceMapping").values()
    ]
    functions = {}
    for logical_id, resource in filter_resources(template, "AWS::Serverless::Function").items():
        settings = template["Globals"]["Function"] | resource["Properties"]
        routes = [
            event["Properties"] for event in settings.get("Events", {}).values() if event["Type"] == "Api"
        ]
        functions[logical_id.removesuffix("Function").lower()] = Function(
            logical_id,
            settings["Handler"],
            settings["Timeout"],
            tuple((route["Method"].upper(), route["Path"]) for route in routes),
            tuple(
                event_source["EventSourceArn"]["Fn::GetAtt"][0]
                for event_source in event_sources
                if event_source["FunctionName"] == {"Ref": logical_id}
            ),
        )
    return functions
