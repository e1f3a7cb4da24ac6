"""The order API."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Annotated, Any, NotRequired, TypedDict

import msgspec
from fastapi import Depends, FastAPI, Path, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import ValidationError
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from purvey.admin import erasure, operations, operators, order_list, sales_export, sales_report, views
from purvey.admin.conversation_requests import ConversationFilters, ReleaseRequest, ReplyRequest
from purvey.admin.operations import apply_operation
from purvey.admin.sales_downloads import build_export_response
from purvey.admin.translations import Translator
from purvey.engine import conversation_service, log
from purvey.engine.conversation_service import ConversationPage, ConversationView
from purvey.engine.conversation_state import ConversationRefused
from purvey.engine.conversations import ConversationNotFound
from purvey.engine.ports import Unavailable, Unconfirmed
from purvey.engine.repository import NotFound, OrderRepository
from purvey.engine.services import Services
from purvey.orders.commands import Refused
from purvey.orders.limits import MAX_ORDER_ID_LENGTH
from purvey.orders.record import State
from purvey.supplier.errors import Invalid, PurveyError
from purvey.supplier.inputs import convert_validation_error
from purvey.supplier.json_text import find_request_violation


class Problem(TypedDict):
    field: str
    message: str


class Error(TypedDict):
    code: str
    message: str
    state: NotRequired[State]
    problems: NotRequired[list[Problem]]
    orders: NotRequired[list[str]]


class BindingCode(TypedDict):
    code: str


_ERROR_DESCRIPTIONS = {
    401: "The operator key is missing, wrong or revoked.",
    404: "There is no such order. An ended order is deleted after the retention period.",
    409: "The order's state does not allow this. Nothing was changed.",
    422: "The request is invalid. `problems` names each field.",
    503: "The outcome is indeterminate. Retry the same request.",
}
_bearer = HTTPBearer(scheme_name="OperatorKey", auto_error=False)


class _SchemalessRoute(APIRoute):
    """Omits the response schemas, which only the OpenAPI document uses and which are slow to build."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.update(response_model=None, responses=None)
        super().__init__(*arguments, **options)


def create_order_api(
    services: Services,
    issue_code: Callable[[str], str],
    unbind: Callable[[str], object],
    *,
    has_schemas: bool = False,
) -> FastAPI:
    """Only the OpenAPI document needs `has_schemas`."""

    def authenticate_operator(
        credentials: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)],
    ) -> str:
        if matched_operator := credentials and operators.find_operator_by_key(
            services.secrets, credentials.credentials
        ):
            return matched_operator.name
        raise HTTPException(
            401, "Send an operator key as 'Authorization: Bearer KEY'. " + _ERROR_DESCRIPTIONS[401]
        )

    errors: dict[int | str, Any] = {
        code: {"model": Error, "description": text} for code, text in _ERROR_DESCRIPTIONS.items()
    }

    async def handle_exception(request: Request, error: Exception) -> Response:
        if isinstance(error, Unavailable | Unconfirmed):
            log.log_failure(
                "Order API request failed: a dependency is unavailable", error, local=services.settings.local
            )
        return _build_error_response(error)

    handled_exceptions = (
        HTTPException,
        RequestValidationError,
        NotFound,
        Refused,
        ConversationNotFound,
        ConversationRefused,
        PurveyError,
        Unavailable,
        Unconfirmed,
        Exception,  # returns 500, then propagates to the Lambda adapter, which logs and counts it
    )
    app = FastAPI(
        title="Purvey order API",
        description="Every operation is idempotent: a repeat succeeds. Prices are in fen.",
        version="1",
        dependencies=[Depends(authenticate_operator)],
        responses=errors,
        openapi_url=None,
        redirect_slashes=False,  # a redirect would lose the stage
        exception_handlers=dict.fromkeys(handled_exceptions, handle_exception),
    )
    app.router.route_class = APIRoute if has_schemas else _SchemalessRoute

    def describe_body(model: type[operations.RequestBody]) -> dict[str, Any] | None:
        return _describe_request_body(model) if has_schemas else None

    @app.get("/api/orders", response_model=order_list.Page, operation_id="list_orders")
    def list_orders(filters: Annotated[operations.OrderFilters, Query()]) -> Response:
        """Newest first. The list is eventually consistent; `GET /api/orders/{id}` is strongly consistent."""
        return _build_json_response(
            order_list.list_orders(services, Translator("en"), **filters.model_dump())
        )

    @app.get("/api/orders/{id}", response_model=views.Order, operation_id="show_order")
    def show_order(id: str) -> Response:
        repository = OrderRepository(services)
        with log.bind_order_id(id[:MAX_ORDER_ID_LENGTH]):
            return _build_json_response(views.build_order_view(repository, repository.get(id)))

    def add_operation_route(operation: str, model: type[operations.RequestBody]) -> None:
        def handle_operation(
            id: str,
            operator_name: Annotated[str, Depends(authenticate_operator)],
            raw_body: Annotated[bytes, Depends(_read_raw_body)],
        ) -> Response:
            body = _parse_body(model, raw_body)
            arguments = {name: getattr(body, name) for name in body.model_fields_set}
            with log.bind_order_id(id[:MAX_ORDER_ID_LENGTH]):
                record = apply_operation(services, operator_name, id, operation, arguments)
                order = views.build_order_view(OrderRepository(services), record)
            if operation == "propose" and (
                warning := views.build_late_proposal_warning(record, arguments["id"])
            ):
                order["warning"] = warning
            return _build_json_response(order)

        app.post(
            f"/api/orders/{{id}}/{operation}",
            response_model=views.Order,
            operation_id=operation,
            summary=operation.title(),
            description=model.__doc__,
            openapi_extra=describe_body(model),
        )(handle_operation)

    for operation, model in operations.REQUEST_MODELS.items():
        add_operation_route(operation, model)

    @app.get("/api/conversations", response_model=ConversationPage, operation_id="list_conversations")
    def list_conversations(filters: Annotated[ConversationFilters, Query()]) -> Response:
        """Chats that were transferred to an operator, most recently transferred first."""
        return _build_json_response(conversation_service.list_conversations(services, **filters.model_dump()))

    @app.get("/api/conversations/{id}", response_model=ConversationView, operation_id="show_conversation")
    def show_conversation(id: str, before: Annotated[int | None, Query(ge=1)] = None) -> Response:
        """With the latest 100 messages, or those before the message number `before`."""
        return _build_json_response(conversation_service.build_view(services, id, before=before))

    @app.post(
        "/api/conversations/{id}/reply",
        response_model=ConversationView,
        operation_id="reply_to_conversation",
        openapi_extra=describe_body(ReplyRequest),
    )
    def reply_to_conversation(
        id: str,
        operator_name: Annotated[str, Depends(authenticate_operator)],
        raw_body: Annotated[bytes, Depends(_read_raw_body)],
    ) -> Response:
        """Answers the customer's waiting turn, or else opens their next one. The agent stops answering."""
        body = _parse_body(ReplyRequest, raw_body)
        conversation_service.send_reply(services, operator_name, id, body.text, reply_id=body.id)
        return show_conversation(id)

    @app.post(
        "/api/conversations/{id}/release",
        response_model=ConversationView,
        operation_id="release_conversation",
        openapi_extra=describe_body(ReleaseRequest),
    )
    def release_conversation(id: str, raw_body: Annotated[bytes, Depends(_read_raw_body)]) -> Response:
        """The agent answers again. Pending replies still reach the customer."""
        last_number = _parse_body(ReleaseRequest, raw_body).last_number
        conversation_service.release_conversation(services, id, last_number=last_number)
        return show_conversation(id)

    @app.get("/api/sales", response_model=sales_report.SalesPage, operation_id="list_sales")
    def list_sales(filters: Annotated[operations.SalesFilters, Query()]) -> Response:
        """One record for each ended real order and each billed chat. Records never expire."""
        summary = sales_report.load_summary(services, filters.month)
        return _build_json_response(
            sales_report.list_sales(services, summary, **filters.model_dump(exclude={"month"}))
        )

    @app.get(
        "/api/sales/export",
        operation_id="export_sales",
        response_class=Response,
        responses={
            200: {"content": {mime.partition(";")[0]: {} for mime in sales_export.MIME_TYPES.values()}},
            302: {"description": "On AWS, a file of over 4 MB is at a short-lived address."},
        },
    )
    def export_sales(options: Annotated[operations.ExportOptions, Query()], request: Request) -> Response:
        """The month's sales as a file for Excel, oldest first, with amounts in yuan."""
        month = options.month or sales_report.get_current_month(services)
        return build_export_response(services, request.scope, month, options.format, Translator(options.lang))

    @app.delete("/api/customers/{id:path}", operation_id="erase_customer")
    def erase_customer(id: Annotated[str, Path(min_length=1)], request: Request) -> erasure.ErasureCounts:
        """Erase a market user's or an account's data. A 409 names the open orders in `orders`."""
        deadline = request.scope["purvey.invocation"].deadline
        return erasure.erase_customer(services, erasure.plan_erasure(services, id, deadline), deadline)

    @app.post(
        "/api/binding-codes",
        operation_id="issue_code",
        openapi_extra=describe_body(operations.BindingRequest),
    )
    def issue_binding_code(raw_body: Annotated[bytes, Depends(_read_raw_body)]) -> BindingCode:
        """A code that the customer gives to Relay, to bind their account."""
        return {"code": issue_code(_parse_body(operations.BindingRequest, raw_body).account)}

    @app.delete("/api/bindings/{account:path}", status_code=204, operation_id="unbind")
    def unbind_account(account: Annotated[str, Path(min_length=1, max_length=256)]) -> None:
        """Reject this account's orders until it is bound again."""
        unbind(account)

    @cache
    def build_openapi_document() -> dict[str, Any]:
        return create_order_api(services, issue_code, unbind, has_schemas=True).openapi()

    @app.get("/api/openapi.json", include_in_schema=False)
    def get_openapi_document(request: Request) -> Response:
        base_url = request.scope["purvey.invocation"].base_url
        return _build_json_response(
            _add_action_schemas(build_openapi_document(), services) | {"servers": [{"url": base_url}]}
        )

    return app


async def _read_raw_body(request: Request) -> bytes:
    """Bypasses FastAPI's body parsing, which precedes authentication and depends on Content-Type."""
    return await request.body()


def _parse_body[T: operations.RequestBody](model: type[T], raw_body: bytes) -> T:
    if violation := find_request_violation(raw_body):
        raise Invalid("request", [("", violation)])
    try:
        return model.model_validate(msgspec.json.decode(raw_body.strip() or b"{}"))
    except ValidationError as error:
        raise convert_validation_error("request", error) from None
    except ValueError as error:
        raise Invalid("request", [("", f"The body must be a JSON object in UTF-8. {error}")]) from None


def _build_error_response(error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = Invalid("request", [(str(detail["loc"][-1]), detail["msg"]) for detail in error.errors()])
    match error:
        case erasure.OpenOrdersError():
            return _build_json_response(
                Error(code=error.code, message=error.message, orders=error.order_ids), 409
            )
        case Refused():
            return _build_json_response(Error(code=error.code, message=error.message, state=error.state), 409)
        case ConversationRefused():
            return _build_json_response(Error(code=error.code, message=error.message), 409)
        case ConversationNotFound():
            message = "There is no such conversation. GET /api/conversations lists them."
            return _build_json_response(Error(code="not_found", message=message), 404)
        case Invalid():
            problems = [Problem(field=field, message=message) for field, message in error.problems]
            return _build_json_response(Error(code="invalid", message=str(error), problems=problems), 422)
        case PurveyError():
            return _build_json_response(Error(code="invalid", message=str(error)), 422)
        case NotFound():
            return _build_json_response(Error(code="not_found", message=_ERROR_DESCRIPTIONS[404]), 404)
        case HTTPException(status_code=401):
            return _build_json_response(
                Error(code="unauthorized", message=error.detail), 401, {"www-authenticate": "Bearer"}
            )
        case HTTPException():
            message = "The API has no such route. GET /api/openapi.json lists them."
            return _build_json_response(
                Error(code="no_route", message=message), error.status_code, error.headers
            )
        case Unavailable() | Unconfirmed():
            return _build_json_response(
                Error(code="unavailable", message=_ERROR_DESCRIPTIONS[503]), 503, {"retry-after": "2"}
            )
    return _build_json_response(
        Error(code="internal", message="An unexpected error. The stack's log has its cause."), 500
    )


def _build_json_response(
    document: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    headers = {"cache-control": "no-store", **(headers or {})}
    return Response(msgspec.json.encode(document), status, headers, "application/json")


def _describe_request_body(model: type[operations.RequestBody]) -> dict[str, Any]:
    schema = model.model_json_schema()
    return {
        "requestBody": {"required": "required" in schema, "content": {"application/json": {"schema": schema}}}
    }


def _add_action_schemas(document: dict[str, Any], services: Services) -> dict[str, Any]:
    """Add the supplier's models to `document`, prefixed with "app." to avoid name collisions."""
    models = {
        name: {role: model for role in ("input", "output", "proposal") if (model := getattr(action, role))}
        for name, action in views.load_deployed_actions(services).items()
    }
    references, definitions = models_json_schema(
        [(model, "validation") for roles in models.values() for model in roles.values()],
        ref_template="#/components/schemas/app.{model}",
    )
    schemas = document["components"]["schemas"] | {
        f"app.{name}": schema for name, schema in definitions.get("$defs", {}).items()
    }
    return document | {
        "components": document["components"] | {"schemas": schemas},
        "x-actions": {
            name: {role: references[model, "validation"] for role, model in roles.items()}
            for name, roles in models.items()
        },
    }
