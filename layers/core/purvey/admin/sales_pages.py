"""The desk's sales page and its exports."""

import calendar
from datetime import date, timedelta

from starlette.responses import Response

from purvey.admin import order_list, sales_report, views
from purvey.admin.request_context import Banner, RequestContext
from purvey.admin.sales_downloads import build_export_response
from purvey.admin.sales_export import ExportTimeoutError
from purvey.engine import sales
from purvey.engine.sales_totals import Totals


def render_sales(context: RequestContext, message: Banner | None = None) -> Response:
    services, month = context.services, _get_month(context)
    summary = sales_report.load_summary(services, month)
    today, first_day = sales.get_china_date(services.clock.now()), date.fromisoformat(f"{month}-01")
    day_count = calendar.monthrange(first_day.year, first_day.month)[1]
    days = {first_day.replace(day=day): summary.days.get(day, Totals()) for day in range(1, day_count + 1)}
    before = context.get_query_value("before", order_list.CURSOR_PATTERN)
    unconfirmed = context.request.query_params.get("unconfirmed") == "true"
    next_first_day = first_day + timedelta(days=day_count)
    return context.render_page(
        "sales.html",
        message=message,
        month=month,
        first_day=first_day,
        previous_month=f"{first_day - timedelta(days=1):%Y-%m}",
        next_month=f"{next_first_day:%Y-%m}" if next_first_day <= today else None,
        today=today,
        days=days,
        before=before,
        unconfirmed=unconfirmed,
        page=sales_report.list_sales(services, summary, unconfirmed=unconfirmed, before=before),
        titles=views.load_action_titles(services),
    )


def download_export(context: RequestContext) -> Response:
    month, is_csv = _get_month(context), context.request.query_params.get("format") == "csv"
    try:
        return build_export_response(
            context.services, context.request.scope, month, "csv" if is_csv else "xlsx", context.translator
        )
    except ExportTimeoutError:
        return render_sales(context, Banner("bad", [context.translator("sales.too_many", month=month)]))


def _get_month(context: RequestContext) -> str:
    return context.get_query_value("month", sales.MONTH_PATTERN) or sales_report.get_current_month(
        context.services
    )
