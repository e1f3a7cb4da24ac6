"""The desk's customer search, customer page and erasure form.

A customer's id is passed in the query string, because an account may contain a slash.
"""

from starlette.responses import Response

from purvey.admin import erasure, order_list, order_search, views
from purvey.admin.request_context import Banner, RequestContext
from purvey.engine.ports import Unavailable, Unconfirmed
from purvey.engine.repository import OrderRepository


def render_customers(context: RequestContext) -> Response:
    services, query_params = context.services, context.request.query_params
    before = context.get_query_value("before", order_list.CURSOR_PATTERN)
    if customer_id := query_params.get("id"):
        return _render_customer(context, customer_id, before)
    query = query_params.get("q", "")[: order_search.MAX_QUERY_LENGTH].strip()
    page = order_list.list_orders(services, context.translator, q=query or None, before=before)
    return context.render_page(
        "customers.html",
        message=Banner("good", [context.translator("customers.erased")])
        if "erased" in query_params
        else None,
        query=query,
        before=before,
        next=page["next"],
        latest_orders=[
            next(order for order in page["orders"] if order["customer_id"] == user_id)
            for user_id in dict.fromkeys(order["customer_id"] for order in page["orders"])
        ],
    )


def _render_customer(context: RequestContext, customer_id: str, before: str | None) -> Response:
    repository, actions = OrderRepository(context.services), views.load_deployed_actions(context.services)
    records, next_before = order_search.find_orders(repository, customer_id=customer_id, before=before)
    return context.render_page(
        "customer.html",
        customer_id=customer_id,
        name=next((record.customer.name for record in records if record.customer.name), None),
        accounts=list(dict.fromkeys(filter(None, (record.customer.account for record in records)))),
        before=before,
        next=next_before,
        orders=order_list.build_order_lines(repository, records, actions, context.translator),
    )


def handle_erasure(context: RequestContext) -> Response:
    services, translator = context.services, context.translator
    if not (customer_id := context.request.query_params.get("id")):
        return context.redirect_to(f"{context.base_path}/customers")
    deadline = context.request.scope["purvey.invocation"].deadline
    plan, message, status = erasure.plan_erasure(services, customer_id, deadline), None, 200
    if context.form_data is not None:
        message, status = Banner("warn", [translator("customers.confirm_first")]), 422
        if plan.open_records:
            message, status = None, 409
        elif context.has_valid_csrf_token and context.get_form_value("confirm"):
            try:
                erasure.erase_customer(services, plan, deadline)
                return context.redirect_to(f"{context.base_path}/customers?erased=1")
            except (erasure.OpenOrdersError, Unavailable, Unconfirmed):
                message, status = Banner("bad", [translator("customers.unfinished")]), 503
    repository, actions = OrderRepository(services), views.load_deployed_actions(services)
    return context.render_page(
        "erasure.html",
        status,
        message,
        customer_id=customer_id,
        names=list(dict.fromkeys(filter(None, (record.customer.name for record in plan.records)))),
        counts=plan.counts,
        open_orders=order_list.build_order_lines(repository, plan.open_records, actions, translator),
    )
