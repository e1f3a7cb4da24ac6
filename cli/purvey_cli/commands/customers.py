"""`purvey customers search`, `show` and `erase`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from purvey.supplier.money import format_yuan
from purvey_cli.commands.options import AsJson, StoreOptions, expand_deployment_options
from purvey_cli.errors import CliError, CommandFailedError
from purvey_cli.output import format_timestamp, print_json, print_result, print_status, print_table

if TYPE_CHECKING:
    from purvey.engine.services import Services

command = typer.Typer(help="Find a customer's orders, or erase a customer.", no_args_is_help=True)


def _require_text(value: str) -> str:
    if not value.strip():
        raise typer.BadParameter("It is empty.")
    return value


CustomerId = Annotated[
    str,
    typer.Argument(
        metavar="ID", callback=_require_text, help="The market's id for the person, or your own account."
    ),
]
Limit = Annotated[int, typer.Option(min=1, help="Maximum number of orders.")]
Before = Annotated[str | None, typer.Option(help="The `next` cursor of an earlier list.")]
_MAX_PAGE_SIZE = 100


@command.command("search")
@expand_deployment_options
def search_customers(
    deployment: StoreOptions,
    text: Annotated[str, typer.Argument(callback=_require_text, help="Any part, in any case.")],
    limit: Limit = 20,
    before: Before = None,
    as_json: AsJson = False,
) -> None:
    """Search order ids, customers' names, accounts and ids, and 1,000 characters of each order's input."""
    from purvey_cli.deployment_data import open_services

    with open_services(deployment) as services:
        _print_orders(services, text, None, before, limit, as_json)


@command.command("show")
@expand_deployment_options
def show_customer(
    deployment: StoreOptions,
    customer_id: CustomerId,
    limit: Limit = 20,
    before: Before = None,
    as_json: AsJson = False,
) -> None:
    """List a customer's orders, newest first."""
    from purvey_cli.deployment_data import open_services

    with open_services(deployment) as services:
        _print_orders(services, None, customer_id, before, limit, as_json)


@command.command("erase")
@expand_deployment_options
def erase_customer(
    deployment: StoreOptions,
    customer_id: CustomerId,
    is_confirmed: Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")] = False,
    as_json: AsJson = False,
) -> None:
    """Permanently erase a customer's orders, files, chats and stored values. Sales records stay."""
    from purvey.admin import erasure
    from purvey_cli.deployment_data import open_services

    with open_services(deployment) as services:
        plan = erasure.plan_erasure(services, customer_id)
        counts = (
            "orders: {order_count}, chats: {chat_count}, files: {file_count}, other records: {other_count}"
        )
        counts = counts.format_map(plan.counts)
        if any(plan.counts.values()) and not (is_confirmed or plan.open_records):
            if as_json or not sys.stdin.isatty():
                raise CliError(f"This would permanently erase {counts}.", "To do so, add --yes.")
            typer.confirm(f"Permanently erase {counts}?", abort=True, err=True)
        try:
            erasure.erase_customer(services, plan)
        except erasure.OpenOrdersError as error:
            raise CommandFailedError(error.message) from None
    if as_json:
        print_json(plan.counts)
    elif any(plan.counts.values()):
        print_result(f"Erased {counts}. Existing backups keep their copy.")
    else:
        print_result(f"Nothing is stored for {customer_id!r}. Find the id with: purvey customers search TEXT")


def _print_orders(
    services: "Services",
    text: str | None,
    customer_id: str | None,
    before: str | None,
    limit: int,
    as_json: bool,
) -> None:
    from purvey.admin import order_list, order_search
    from purvey.admin.translations import Translator
    from purvey.engine.repository import OrderRepository

    repository = OrderRepository(services)
    lines: list[order_list.OrderLine] = []
    while len(lines) < limit:
        records, before = order_search.find_orders(
            repository,
            text=text,
            customer_id=customer_id,
            before=before,
            limit=min(limit - len(lines), _MAX_PAGE_SIZE),
        )
        lines += [
            order_list.build_order_line(repository, record, None, Translator("en")) for record in records
        ]
        if not before:
            break
    if as_json:
        print_json({"orders": lines, "next": before})
        return
    if not lines:
        print_result("No order within the retention period matches.")
        return
    rows = [
        (
            line["customer_name"],
            line["customer_id"],
            line["id"],
            format_timestamp(line["created_at"], "%Y-%m-%d %H:%M"),
            line["action"],
            line["state"],
            "" if line["amount_cents"] is None else format_yuan(line["amount_cents"]),
        )
        for line in lines
    ]
    print_table(["Customer", "Customer id", "Order", "Placed (UTC+8)", "Action", "State", "Amount"], rows)
    if before:
        print_status(f"There may be more. Add: --before {before}")
