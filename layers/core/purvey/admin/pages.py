"""The operator pages: routing, sign-in, the order list and the order detail page."""

import re
import unicodedata
from collections.abc import Callable
from typing import Any
from urllib.parse import urlencode, urlsplit

from secure import ContentSecurityPolicy, ReferrerPolicy, Secure, XContentTypeOptions
from secure.middleware import SecureASGIMiddleware
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware.sessions import SessionMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from purvey.admin import (
    conversation_pages,
    customer_pages,
    operation_page,
    operators,
    order_list,
    order_search,
    sales_pages,
)
from purvey.admin.forms import MAX_FIELDS, MAX_REQUEST_BYTES
from purvey.admin.operation_forms import list_available_operations
from purvey.admin.operation_specs import OPERATIONS
from purvey.admin.request_context import Banner, RequestContext, get_base_path
from purvey.admin.sessions import SESSION_SECONDS
from purvey.admin.templating import STATIC_FILES
from purvey.engine import log
from purvey.engine.ports import Unavailable, Unconfirmed
from purvey.engine.repository import NotFound, OrderRepository
from purvey.engine.secrets import REFETCH_SECONDS, SESSION_KEY
from purvey.engine.services import Services
from purvey.engine.status_index import count_orders
from purvey.orders.limits import MAX_ORDER_ID_LENGTH
from purvey.orders.record import StatusGroup

_MAX_DISPLAYED_COUNT = 99
_TABS: tuple[StatusGroup, ...] = ("waiting", "held", "undelivered", "working", "done")
# No inline scripts or styles. Only an input request's images may have another origin, such as S3's.
_SECURITY_HEADERS = Secure(
    csp=ContentSecurityPolicy()
    .default_src("'none'")
    .script_src("'self'")
    .style_src("'self'")
    .connect_src("'self'")
    .img_src("'self'", "data:", "https:")
    .form_action("'self'")
    .base_uri("'none'")
    .frame_ancestors("'none'"),
    referrer=ReferrerPolicy().no_referrer(),
    xcto=XContentTypeOptions().nosniff(),
)


def create_pages_app(services: Services) -> ASGIApp:
    def create_route(
        path: str, view: Callable[[RequestContext], Response], *methods: str, is_public: bool = False
    ) -> Route:
        async def handle_request(request: Request) -> Response:
            form_data = None
            if request.method == "POST":
                limit = 2 * MAX_FIELDS
                form_data = await request.form(
                    max_files=limit, max_fields=limit, max_part_size=MAX_REQUEST_BYTES
                )
            try:
                response = await run_in_threadpool(
                    _run_view, RequestContext(services, request, form_data), view, is_public
                )
            finally:
                await request.close()
            response.headers["cache-control"] = "no-store"
            return response

        return Route(path, handle_request, methods=methods)

    routes = Starlette(
        routes=[
            create_route("/desk", _render_inbox, "GET"),
            create_route("/desk/sign-in", _handle_sign_in, "GET", "POST", is_public=True),
            create_route("/desk/sign-out", _handle_sign_out, "POST", is_public=True),
            create_route("/desk/orders/{id}", _render_order, "GET"),
            create_route(
                "/desk/orders/{id}/{operation}", operation_page.handle_operation_page, "GET", "POST"
            ),
            create_route("/desk/conversations", conversation_pages.render_conversations, "GET"),
            create_route("/desk/conversations/{id}", conversation_pages.handle_conversation, "GET", "POST"),
            create_route("/desk/sales", sales_pages.render_sales, "GET"),
            create_route("/desk/sales/export", sales_pages.download_export, "GET"),
            create_route("/desk/customers", customer_pages.render_customers, "GET"),
            create_route("/desk/customers/erase", customer_pages.handle_erasure, "GET", "POST"),
            Route("/desk/static/{name}", _serve_static_file),
            create_route(
                "/desk/{rest:path}",
                lambda context: context.redirect_to(context.base_path),
                "GET",
                is_public=True,
            ),
        ]
    )

    async def handle_asgi(scope: Scope, receive: Receive, send: Send) -> None:
        # Build SessionMiddleware (cheap) per request: the key and cookie path are unknown earlier.
        key, error_key = None, "no_session_key"
        try:
            key = (await run_in_threadpool(services.secrets.get_entries, REFETCH_SECONDS)).get(SESSION_KEY)
        except Unavailable:
            error_key = "unavailable"
        if key:
            base_path, public_url = get_base_path(scope), urlsplit(scope["purvey.invocation"].base_url)
            # The name includes the path because several stacks may share a domain.
            cookie_name = "purvey_desk" + re.sub(r"\W", "_", public_url.path)
            handler: ASGIApp = SessionMiddleware(
                routes,
                key,
                session_cookie=cookie_name,
                max_age=SESSION_SECONDS,
                path=base_path if base_path.startswith("/") else "/",
                https_only=public_url.scheme != "http",
            )
        else:
            handler = _render_error(RequestContext(services, Request(scope), None), 503, error_key)
        await handler({**scope, "purvey.session_key": key}, receive, send)

    return SecureASGIMiddleware(handle_asgi, secure=_SECURITY_HEADERS)  # type: ignore[return-value]


def _run_view(
    context: RequestContext, view: Callable[[RequestContext], Response], is_public: bool
) -> Response:
    with log.bind_order_id(context.request.path_params.get("id", "")[:MAX_ORDER_ID_LENGTH]):
        try:
            context.authenticate_session()
            if is_public or context.operator_name:
                return view(context)
            path = context.request.scope["path"]
            if context.form_data is None:
                return context.redirect_to(f"{context.base_path}/sign-in?{urlencode({'next': path})}")
            return _render_sign_in(context, path, "signed_out")
        except NotFound:
            return _render_error(context, 404, "not_found")
        except (Unavailable, Unconfirmed) as error:
            log.log_failure(
                "Admin page request failed: a dependency is unavailable",
                error,
                local=context.services.settings.local,
            )
            return _render_error(context, 503, "unavailable")
        except Exception as error:  # the supplier's validators may raise anything
            log.log_failure(
                "Admin page request raised an unexpected exception",
                error,
                local=context.services.settings.local,
            )
            return _render_error(context, 500, "unexpected")


def _render_error(context: RequestContext, status: int, error_key: str) -> Response:
    draft_fields = context.draft_fields if status >= 500 else []
    return context.render_page(
        "error.html", status, Banner("bad", [context.translator(error_key)]), draft_fields=draft_fields
    )


def _render_sign_in(context: RequestContext, next_path: str, error_key: str | None = None) -> Response:
    message = Banner("bad", [context.translator(error_key)]) if error_key else None
    return context.render_page(
        "sign_in.html", 401 if error_key else 200, message, next=next_path, draft_fields=context.draft_fields
    )


def _handle_sign_in(context: RequestContext) -> Response:
    if context.form_data is None:
        return (
            context.redirect_to(context.base_path)
            if context.operator_name
            else _render_sign_in(context, context.request.query_params.get("next", ""))
        )
    next_path = context.get_form_value("next")
    operator = operators.find_operator_by_key(context.services.secrets, context.get_form_value("key"))
    if not operator:
        return _render_sign_in(context, next_path, "wrong_key")
    if operator.name != context.operator_name:  # equal after a duplicate submission or another tab's sign-in
        if not context.has_valid_csrf_token:
            return _render_sign_in(context, next_path, "sign_in_again")
        context.set_session_operator(operator)
    path_match = re.fullmatch(r"/desk((?:/\w[\w-]*)+)", next_path, re.ASCII)
    if not path_match:
        return context.redirect_to(context.base_path)
    # 307 reposts the draft fields. Their CSRF token is now stale, so the form is re-rendered, not applied.
    return context.redirect_to(context.base_path + path_match[1], 307 if context.draft_fields else 303)


def _handle_sign_out(context: RequestContext) -> Response:
    # No CSRF token is required, because a tab opened before the latest sign-in has a stale one.
    # Another site's request carries no SameSite cookie, and the header identifies a sibling subdomain's.
    if context.operator_name and context.request.headers.get("sec-fetch-site") != "same-site":
        context.set_session_operator(None)
    return context.redirect_to(context.base_path)


def _render_inbox(context: RequestContext) -> Response:
    services, query_params = context.services, context.request.query_params
    before = context.get_query_value("before", order_list.CURSOR_PATTERN)
    if query := query_params.get("q", "").strip()[: order_search.MAX_QUERY_LENGTH]:
        if order_id := _find_order_id(OrderRepository(services), query):
            return context.redirect_to(context.build_order_url(order_id))
        page = order_list.list_orders(services, context.translator, q=query, before=before)
        return context.render_page("search_results.html", query=query, before=before, page=page)
    status_group: Any = query_params["tray"] if query_params.get("tray") in _TABS else "waiting"
    return context.render_page(
        "inbox.html",
        status_group=status_group,
        before=before,
        counts={name: _format_group_count(services, name) for name in _TABS},
        page=order_list.list_orders(services, context.translator, tray=status_group, before=before),
    )


def _find_order_id(repository: OrderRepository, query: str) -> str | None:
    """Find an existing order id in `query`, which may be a URL or contain surrounding text."""
    words = re.findall(r"[A-Za-z0-9_-]{8,}", unicodedata.normalize("NFKC", query))
    for word in sorted(words, key=lambda word: "_" not in word)[:3]:
        for candidate in dict.fromkeys([word, "ord_" + re.sub("(?i)^ord_", "", word)]):
            if (record := repository.find_order(candidate)) and not record.is_erased:
                return candidate
    return None


def _format_group_count(services: Services, status_group: StatusGroup) -> str:
    if status_group in ("working", "done"):  # these groups need no operator action
        return ""
    count = count_orders(services.table, status_group, limit=_MAX_DISPLAYED_COUNT + 1)
    return f"{_MAX_DISPLAYED_COUNT}+" if count > _MAX_DISPLAYED_COUNT else str(count or "")


def _render_order(context: RequestContext) -> Response:
    repository = OrderRepository(context.services)
    record = repository.get(context.request.path_params["id"])
    outcome = context.request.query_params.get("done", "")
    outcome_text = context.translator.get(f"done.{outcome}")
    return context.render_page(
        "order.html",
        message=Banner("good" if outcome in OPERATIONS else "warn", [outcome_text]) if outcome_text else None,
        operations=list_available_operations(record, context.services.clock.now()),
        **operation_page.build_order_variables(context, repository, record),
    )


def _serve_static_file(request: Request) -> Response:
    name = request.path_params["name"]
    if name not in STATIC_FILES:
        return Response(status_code=404)
    media_type = "text/css" if name.endswith(".css") else "text/javascript"
    # The long max-age is safe because the URLs include a content hash.
    return Response(
        STATIC_FILES[name], media_type=media_type, headers={"cache-control": "public, max-age=31536000"}
    )
