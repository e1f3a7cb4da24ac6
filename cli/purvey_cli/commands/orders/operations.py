"""One `purvey orders` command for each declared operation."""

import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, get_origin

import typer

from purvey.admin.money import NumberParseError, parse_yuan
from purvey.admin.operation_specs import OPERATIONS, REQUIRED, Operation, Parameter
from purvey_cli.commands.options import ApiOptions, AsJson, expand_deployment_options, set_signature
from purvey_cli.commands.orders.client import OrderApiClient, OrderId
from purvey_cli.errors import CliError
from purvey_cli.files import parse_json, read_json

command = typer.Typer()

_PriceInYuan = Annotated[str | None, typer.Option(metavar="YUAN", help="Such as 1,200.50.")]


def _create_command(operation: Operation) -> Callable[..., None]:
    def run_operation(
        deployment: ApiOptions, order: OrderId, *, as_json: AsJson = False, **options: Any
    ) -> None:
        body = _build_request_body(operation, options)
        OrderApiClient(as_json, deployment).post_operation(order, operation.name, body)

    # Replace `**options` with the declared parameters.
    deployment, order, as_json, _ = inspect.signature(run_operation).parameters.values()
    set_signature(run_operation, [deployment, order, *_iter_options(operation), as_json])
    return expand_deployment_options(run_operation)


def _iter_options(operation: Operation) -> Iterator[inspect.Parameter]:
    keyword_only = inspect.Parameter.KEYWORD_ONLY
    for parameter in operation.parameters:
        value_type, default, metavar = parameter.value_type, parameter.default, None
        if _is_json_option(parameter):
            value_type, metavar = str, "JSON, or @FILE"
            default = REQUIRED if default is REQUIRED else None
        elif parameter.name == "price_cents":
            metavar = "FEN"
            yield inspect.Parameter("price", keyword_only, default=None, annotation=_PriceInYuan)
        option = typer.Option(metavar=metavar, help=parameter.description)
        yield inspect.Parameter(
            parameter.name,
            keyword_only,
            default=inspect.Parameter.empty if default is REQUIRED else default,
            annotation=Annotated[value_type | None if default is None else value_type, option],
        )


def _is_json_option(parameter: Parameter) -> bool:
    return parameter.value_type is Any or get_origin(parameter.value_type) in (dict, list)


def _build_request_body(operation: Operation, options: dict[str, Any]) -> dict[str, Any]:
    """Options that were not passed are omitted. So is JSON null, unless the parameter accepts any value."""
    if (price := options.get("price")) is not None:
        if options["price_cents"] is not None:
            raise CliError("--price and --price-cents are mutually exclusive.", "Pass only one of them.")
        options = options | {"price_cents": _parse_price(price)}
    body = {}
    for parameter in operation.parameters:
        if (value := options[parameter.name]) is None:
            continue
        if _is_json_option(parameter):
            value = (
                read_json(Path(value[1:]))
                if value.startswith("@")
                else parse_json(value, f"--{parameter.name}")
            )
        if value is not None or parameter.value_type is Any:
            body[parameter.name] = value
    return body


def _parse_price(price: str) -> int:
    from purvey.admin.translations import Translator

    try:
        return parse_yuan(price)
    except NumberParseError as error:
        raise CliError(f"--price {price} is not a valid amount.", Translator("en")(error.code)) from None


for _operation in OPERATIONS.values():
    command.command(_operation.name, help=_operation.description)(_create_command(_operation))
