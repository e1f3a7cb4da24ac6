"""`purvey sales`: a month's totals and records, or an export of them."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from purvey.supplier.money import format_yuan
from purvey_cli.commands.options import AsJson, StoreOptions, expand_deployment_options
from purvey_cli.errors import CliError, normalize_homoglyphs
from purvey_cli.output import format_timestamp, print_json, print_result, print_status, print_table

if TYPE_CHECKING:
    from purvey.admin.sales_report import SalesPage
    from purvey.engine.services import Services


@expand_deployment_options
def command(
    deployment: StoreOptions,
    month: Annotated[
        str | None, typer.Option(metavar="YYYY-MM", help="In China time.", show_default="this month")
    ] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Export the whole month to a .csv or .xlsx file.")
    ] = None,
    language: Annotated[Literal["zh", "en"], typer.Option(help="Of the exported file.")] = "zh",
    unconfirmed: Annotated[
        bool, typer.Option("--unconfirmed", help="List only completed work that the market did not confirm.")
    ] = False,
    limit: Annotated[int, typer.Option(min=1, max=100_000, help="Maximum number of sales to list.")] = 20,
    before: Annotated[str | None, typer.Option(help="The `next` cursor of an earlier list.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show a month's revenue, fees and sales, or export them for Excel."""
    from purvey.admin import sales_report
    from purvey.engine.sales import MONTH_PATTERN
    from purvey_cli.deployment_data import open_services

    if month is not None and not re.fullmatch(MONTH_PATTERN, month := normalize_homoglyphs(month).strip()):
        raise CliError(f"--month {month!r} is not a month.", "Write it as in --month 2027-01.")
    if output and (output.suffix.lower() not in (".csv", ".xlsx") or unconfirmed or before):
        raise CliError(
            "--output takes a .csv or .xlsx file, and exports the whole month.",
            "Write it as in --output sales.xlsx, without --unconfirmed or --before.",
        )
    with open_services(deployment) as services:
        month = month or sales_report.get_current_month(services)
        if output:
            _export_month(services, month, output.expanduser(), language)
        summary = sales_report.load_summary(services, month)
        page = sales_report.list_sales(services, summary, unconfirmed=unconfirmed, before=before, limit=limit)
    if as_json:
        print_json({"output": str(output), "totals": page["totals"]} if output else page)
        return
    _print_totals(month, page)
    if output:
        print_result(f"Wrote {output}.")
    elif page["sales"]:
        _print_sales(page)


def _export_month(services: "Services", month: str, path: Path, language: Literal["zh", "en"]) -> None:
    """`path` is opened only once the export is complete, so a failure leaves an earlier file intact."""
    import shutil
    from tempfile import TemporaryFile

    from purvey.admin.sales_export import write_export
    from purvey.admin.translations import Translator

    try:
        with TemporaryFile() as export:
            file_format: Literal["csv", "xlsx"] = "csv" if path.suffix.lower() == ".csv" else "xlsx"
            write_export(services, export, month, file_format, Translator(language), titles={})
            export.seek(0)
            with path.open("wb") as destination:
                shutil.copyfileobj(export, destination)
    except OSError as error:
        raise CliError(
            f"{path} could not be written: {error.strerror}.",
            "Close it in Excel, or choose another --output.",
        ) from None


def _print_totals(month: str, page: "SalesPage") -> None:
    totals = page["totals"]
    counts = "{completed_count:,} completed, {failed_count:,} failed, {cancelled_count:,} cancelled"
    print_result(f"{month}, China time: {counts.format_map(totals)}", "bold")
    print_result(f"Revenue: {format_yuan(totals['completed_amount_cents'])}")
    print_result(f"Relay's fees (estimate): {format_yuan(totals['fee_cents'])}")
    if totals["chat_count"]:
        print_result(f"Chats: {totals['chat_count']:,}")
    if totals["total_tokens"]:
        print_result(f"Tokens of orders and chats: {totals['total_tokens']:,}")
    if totals["unpriced_count"]:
        print_result(f"Completed without a recorded price: {totals['unpriced_count']:,}")
    if totals["unconfirmed_count"]:
        amount = format_yuan(totals["unconfirmed_amount_cents"])
        print_result(
            f"Not confirmed by the market: {totals['unconfirmed_count']:,}, worth {amount}", "yellow"
        )


def _print_sales(page: "SalesPage") -> None:
    rows = [
        (
            sale["id"],
            format_timestamp(sale["ended_at"], "%m-%d %H:%M:%S"),
            sale["action"],
            sale["state"] + ", unconfirmed" * (sale["state"] == "completed" and not sale["is_confirmed"]),
            *(
                "" if cents is None else format_yuan(cents)
                for cents in (sale["amount_cents"], sale["fee_cents"])
            ),
            sale["total_tokens"] or "",
        )
        for sale in page["sales"]
    ]
    print_result()
    print_table(["Sale", "Ended", "Action", "State", "Amount", "Fee", "Tokens"], rows)
    if page["next"]:
        print_status(f"There are more. Add: --before {page['next']}")
