"""HTTP client for the order API. Converts error responses to CLI errors and exit codes."""

from typing import Annotated, Any
from urllib.parse import quote

import typer

from purvey_cli.deployment_options import DeploymentOptions
from purvey_cli.errors import CliError, CommandFailedError, UnreachableError
from purvey_cli.output import print_error, print_json, print_result

OrderId = Annotated[str, typer.Argument(metavar="ORDER", help="The order's id.")]


class OrderApiClient:
    def __init__(self, as_json: bool, deployment: DeploymentOptions, resource: str = "orders") -> None:
        from purvey_cli.target import find_target

        self._as_json = as_json
        self._resource = resource
        self._target = find_target(deployment)
        self._headers = self._target.get_operator_headers()

    def send_request(self, method: str, path: str, **request: Any) -> Any:
        with self._target.open_http_client() as client:
            response = client.request(
                method, f"/api/{self._resource}{path}", headers=self._headers, **request
            )
        try:
            response_body = response.json()
            if response.status_code == 200:
                return response_body
            code, message = response_body["code"], response_body["message"]
        except (ValueError, LookupError, TypeError):
            raise UnreachableError(
                f"{self._target.url} returned HTTP {response.status_code}, not an order API response.",
                "Check the URL, which on AWS includes the stage. If it is correct, read the log.",
            ) from None
        if code == "unauthorized":
            raise CliError(
                "PURVEY_OPERATOR_KEY is wrong or revoked.",
                f"Create one: purvey secrets add-operator NAME{self._target.command_options}",
            )
        error_class = {409: CommandFailedError, 500: UnreachableError, 503: UnreachableError}.get(
            response.status_code, CliError
        )
        error = error_class(
            message, f"The order is {response_body['state']}. ({code})" if "state" in response_body else ""
        )
        if not self._as_json:
            raise error
        print_error(error)
        print_json({"error": response_body | {"next_step": error.next_step}})
        raise typer.Exit(error.exit_code)

    def build_path(self, id: str) -> str:
        if not id.strip(" ./"):
            raise CliError(
                f"The {self._resource.removesuffix('s')}'s id is empty.",
                f"See the ids with: purvey {self._resource} list",
            )
        return "/" + quote(id.strip(), safe="")

    def post_operation(self, order_id: str, operation: str, body: dict[str, Any]) -> None:
        updated_order = self.send_request("POST", f"{self.build_path(order_id)}/{operation}", json=body)
        if self._as_json:
            print_json(updated_order)
        else:
            print_result(f"Done. {updated_order['id']} is {format_status(updated_order)}.")
            if warning := updated_order.get("warning"):
                print_result(warning["message"], "yellow")


def format_status(order: dict[str, Any]) -> str:
    labels = [order["tray"]] if order["tray"] in ("held", "undelivered", "waiting") else []
    unsent = order.get("unsent", [])  # `get`: a stack of an earlier release omits these from lists
    if "undelivered" not in labels and any(event["parked"] for event in unsent):
        labels.append("undelivered")
    if any(event["attempts"] and not event["parked"] for event in unsent):
        labels.append("retrying")
    if order.get("is_overdue"):
        labels.append("overdue")
    return ", ".join([order["state"], *labels, *["test"] * order["is_test"]])
