"""Search, the sales page, exports, backups and erasure on SQLite, as one month's orders accumulate."""

import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from datetime import datetime
from itertools import batched
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import msgspec

from bench.results import Report, format_table, rotate_rounds
from purvey.engine import backfill, sales_totals, serialization
from purvey.engine.repository import OrderRepository
from purvey.engine.services import Services
from purvey.orders.limits import CHINA_TIMEZONE, DAY
from purvey.orders.record import Customer, Record, Value
from purvey.persistence.sql.search import index_pending_entries
from purvey.persistence.store import Store, open_store
from tests.admin.html_form import get_hidden_fields
from tests.admin.sales_supplier import create_supplier, place_order
from tests.admin.sample_supplier import KEYS, create_client, create_gateway_app, create_market

ORDER_COUNTS = (10_000, 100_000)
MONTH = "2090-03"
_MONTH_START = datetime(2090, 3, 1, tzinfo=CHINA_TIMEZONE).timestamp()
_ROUNDS = 21
_PATHS = {
    "Search: a phone number of the oldest order": "/api/orders?q=13900000000",
    "Search: a surname": "/api/orders?q=王",
    "Search: no match": "/api/orders?q=欧阳锋",
    "A customer's orders": "/api/orders?customer_id=u_customer00007",
    "Sales page": f"/desk/sales?month={MONTH}",
}
_SOURCE = "--data-directory {directory}"
_COMMANDS = {
    **{
        f"Export to {suffix}": f"sales --month {MONTH} --output {{directory}}/sales.{suffix} {_SOURCE}"
        for suffix in ("csv", "xlsx")
    },
    "Backup": f"backup {{directory}}/shop.backup {_SOURCE}",
    "Restore": "restore {directory}/shop.backup --data-directory {directory}/restored",
    "Erase a customer": f"customers erase u_customer00007 --yes {_SOURCE}",
}
# Prints the peak resident size, which `ru_maxrss` would inherit from the parent.
_COMMAND_SCRIPT = """
import re, sys
from purvey_cli.commands.root import run_command_line
assert run_command_line(sys.argv[1:]) == 0
print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""


def store_orders(store: Store, services: Services, template: Record, order_count: int, clock: Any) -> None:
    """Stores copies of a completed order with the entries that the repository derives, over 28 days."""
    random, repository = Random(1), OrderRepository(services)
    for numbers in batched(range(order_count), 1000, strict=False):
        writes = []
        for number in numbers:
            clock.time = round(_MONTH_START + 28 * DAY * number / order_count, 3)
            name = random.choice("王李张刘陈杨黄赵") + "".join(
                random.choices("伟芳娜敏静丽强磊军洋勇艳杰娟涛明", k=2)
            )
            text = f"名片 {number % 9 + 1} 盒，电话 {13_900_000_000 + number * 7919 % 10**8}"
            record = msgspec.structs.replace(
                template,
                id=f"ord_01{random.randbytes(10).hex()}",
                customer=Customer(f"u_customer{number // 5:05}", name),
                input=Value.from_json(msgspec.json.encode({"text": text})),
                **dict.fromkeys(("created_at", "ended_at", "reported_at"), clock.time),
            )
            writes.append(
                (serialization.to_item(record), None, repository.build_changed_entries(None, record, "w"))
            )
        assert not any(store.table.put_many(writes))
        sales_totals.update_summaries(services)  # as the reconciler does while orders arrive
    index_pending_entries(store.database, timeout_seconds=600)


def create_month(order_count: int, store: Store) -> httpx.Client:
    """Returns a client that is signed in to the desk and the order API."""
    market = create_market(create_supplier())
    order = place_order(market)
    market.run()
    services = msgspec.structs.replace(market.services, table=store.table, bucket=store.bucket)
    backfill.backfill_before_read(services)
    store_orders(store, services, OrderRepository(market.services).get(order.id), order_count, market.clock)
    client: httpx.Client = create_client(
        create_gateway_app(services), {"authorization": f"Bearer {KEYS['小王']}"}
    )
    client.post("/desk/sign-in", data=get_hidden_fields(client.get("/desk")) | {"key": KEYS["小王"]})
    assert f"{order_count:,}" in client.get(_PATHS["Sales page"]).text
    return client


def measure_cpu_ms(clients: dict[int, httpx.Client], path: str) -> dict[int, float]:
    """The stores alternate, so that a change in the machine's load affects both."""
    samples: dict[int, list[float]] = {order_count: [] for order_count in clients}
    for order_count in rotate_rounds(list(clients), _ROUNDS):
        started_at = time.process_time()
        clients[order_count].get(path).raise_for_status()
        samples[order_count].append((time.process_time() - started_at) * 1000)
    return {order_count: statistics.median(values) for order_count, values in samples.items()}


def measure_command(command: str, directory: Path) -> tuple[float, float]:
    """Returns the wall time in seconds and the peak memory in MB."""
    arguments = [argument.format(directory=directory) for argument in command.split()]
    started_at = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", _COMMAND_SCRIPT, *arguments], text=True)
    return time.perf_counter() - started_at, int(output.split()[-1]) / 1024


def build_report() -> Report:
    with ExitStack() as stack:
        directories = {count: Path(stack.enter_context(TemporaryDirectory())) for count in ORDER_COUNTS}
        clients = {
            count: create_month(count, stack.enter_context(open_store(directory)))
            for count, directory in directories.items()
        }
        figures = {f"{name}, ms of CPU": measure_cpu_ms(clients, path) for name, path in _PATHS.items()}
        for name, command in _COMMANDS.items():
            measured = {
                count: measure_command(command, directory) for count, directory in directories.items()
            }
            figures[f"{name}, s"] = {count: seconds for count, (seconds, _) in measured.items()}
            if name.startswith("Export"):
                figures[f"{name}: peak memory, MB"] = {count: mb for count, (_, mb) in measured.items()}
    header = ["On SQLite", *(f"{count:,} orders" for count in ORDER_COUNTS)]
    table = format_table(header, [(name, *values.values()) for name, values in figures.items()])
    return Report({"month_end": figures}, {"Search and sales as orders accumulate": table})
