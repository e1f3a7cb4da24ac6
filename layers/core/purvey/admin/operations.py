"""Request models of the order API, and the function that applies an operation with JSON arguments."""

from typing import Annotated, Any, Literal

import msgspec
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from purvey.admin.field_schemas import get_json_schema
from purvey.admin.operation_specs import OPERATIONS, Operation, Parameter
from purvey.admin.order_list import CURSOR_PATTERN
from purvey.admin.order_search import MAX_QUERY_LENGTH
from purvey.admin.views import load_deployed_actions
from purvey.engine.operator_service import OperatorService
from purvey.engine.repository import OrderRepository
from purvey.engine.sales import MONTH_PATTERN
from purvey.engine.services import Services
from purvey.orders.commands import Refused
from purvey.orders.record import Record, State, StatusGroup
from purvey.supplier.errors import Invalid
from purvey.supplier.inputs import convert_validation_error, parse_input, tolerates_extra_fields


class RequestBody(BaseModel):
    # Strict, so that a price of 12.5 or "1200" is not coerced to fen and an unknown field is rejected.
    model_config = ConfigDict(strict=True, extra="forbid")


def build_annotation(parameter: Parameter, value_type: Any = None) -> Any:
    """Return the pydantic annotation of `parameter`. `value_type`, if given, replaces the declared type."""
    annotation: Any = value_type or parameter.value_type
    if annotation is Any:
        return Any
    if parameter.constraints:
        annotation = Annotated[annotation, Field(**parameter.constraints)]
    return annotation | None if parameter.is_nullable else annotation


def _create_request_model(operation: Operation) -> type[RequestBody]:
    fields: dict[str, Any] = {}
    for parameter in operation.parameters:
        description = parameter.description + (" See x-actions." if parameter.model_role else "")
        fields[parameter.name] = (
            build_annotation(parameter),
            Field(parameter.default, description=description),
        )
    return create_model(operation.name.title(), __base__=RequestBody, __doc__=operation.description, **fields)


REQUEST_MODELS = {name: _create_request_model(operation) for name, operation in OPERATIONS.items()}


class OrderFilters(BaseModel):
    # Ignoring a misspelt filter would return every order to a script that expects a subset.
    model_config = ConfigDict(extra="forbid")

    tray: StatusGroup | None = None
    state: State | None = None
    action: str | None = None
    q: str | None = Field(
        None,
        max_length=MAX_QUERY_LENGTH,
        pattern=r"\S",
        description="Part of the order's id, the customer's name, account or id, or the input's text.",
    )
    customer_id: str | None = Field(
        None, min_length=1, description="The market's id for the person, or your own account."
    )
    before: str | None = Field(None, pattern=CURSOR_PATTERN)
    limit: int = Field(20, ge=1, le=100)


class SalesFilters(BaseModel):
    model_config = ConfigDict(extra="forbid")

    month: str | None = Field(None, pattern=MONTH_PATTERN, description="In China time. Default: this month.")
    unconfirmed: bool = Field(False, description="Only completed work that the market did not confirm.")
    before: str | None = Field(None, pattern=CURSOR_PATTERN)
    limit: int = Field(20, ge=1, le=100)


class ExportOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    month: str | None = Field(None, pattern=MONTH_PATTERN, description="In China time. Default: this month.")
    format: Literal["csv", "xlsx"] = "csv"
    lang: Literal["zh", "en"] = "zh"


class BindingRequest(RequestBody):
    account: str = Field(
        min_length=1, max_length=256, pattern=r"\S", description="Your own id for the customer."
    )


def apply_operation(
    services: Services, operator_name: str, order_id: str, operation: str, arguments: dict[str, Any]
) -> Record:
    """Call the `OperatorService` method named `operation`, after validating against the action's models."""
    model_roles = {
        parameter.name: parameter.model_role
        for parameter in OPERATIONS[operation].parameters
        if parameter.model_role and arguments.get(parameter.name) is not None
    }
    if model_roles:
        record = OrderRepository(services).get(order_id)
        if (action := load_deployed_actions(services).get(record.action)) is None:
            message = (
                "The action is not deployed, or its code cannot be loaded. Deploy it, or fail the order."
            )
            raise Refused("action_removed", message, record.state)
        models = {name: model for name, role in model_roles.items() if (model := getattr(action, role))}
        arguments = arguments | {
            name: _validate_document(name, models[name], arguments[name]) for name in models
        }
    updated_record: Record = getattr(OperatorService(services, operator_name), operation)(
        order_id, **arguments
    )
    return updated_record


def _validate_document(subject: str, model: type[BaseModel], document: object) -> BaseModel:
    """Validate strictly: by default pydantic coerces "48.00" to 48 fen and ignores unknown fields."""
    data = msgspec.json.encode(document)
    try:
        value = parse_input(model, data)
        # Under `extra="ignore"`, `parse_input` would drop an operator's misspelt field silently.
        if tolerates_extra_fields(model) and not _allows_extra_fields(model):
            model.model_validate_json(data, extra="forbid")
    except Invalid as error:
        raise Invalid(subject, error.problems) from None
    except ValidationError as error:
        raise convert_validation_error(subject, error) from None
    return value


def _allows_extra_fields(model: type[BaseModel]) -> bool:
    schema = get_json_schema(model)
    return any(part.get("additionalProperties") for part in (schema, *schema.get("$defs", {}).values()))
