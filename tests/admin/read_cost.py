"""Items read by the inbox and the reconciler as finished orders accumulate. The benchmark also runs this.

The real DynamoDB code runs against the emulator, and the items it reads are counted from the replies.
"""

import asyncio
import itertools
import re
from datetime import timedelta
from typing import Any

import httpx
import msgspec
from pydantic import BaseModel

from purvey import Supplier
from purvey.admin.asgi import create_admin_app
from purvey.admin.operators import build_operator_entry
from purvey.backends import Desk
from purvey.engine import backfill, serialization
from purvey.engine.reconciler import reconcile_due_items
from purvey.engine.services import Invocation, Services
from purvey.markets.relay.binding import issue_code, unbind_account
from purvey.orders.record import Record
from purvey.persistence.aws.clients import Clients
from purvey.persistence.aws.dynamodb import DynamoTable
from purvey.testing import Market
from purvey_cli import emulator

FINISHED = (1_000, 10_000)
WAITING = 30
OVERDUE = 5
BASE_URL = "https://bench.test"


class Text(BaseModel):
    text: str


class ReadCounter:
    def __init__(self, dynamodb: Any) -> None:
        self.items = 0
        dynamodb.meta.events.register("after-call.dynamodb", self._count_items)

    def _count_items(self, parsed: dict[str, Any], **_: object) -> None:
        batches = parsed.get("Responses", {}).values()
        self.items += parsed.get("ScannedCount", 0) + ("Item" in parsed) + sum(map(len, batches))

    def pop_count(self) -> int:
        count, self.items = self.items, 0
        return count


def create_sample_orders() -> tuple[Market, Record, Record, Record]:
    """A finished order, a waiting one, and one whose callback's queue message was lost ten minutes ago."""
    app = Supplier(name="青禾翻译", description="翻译", categories=["content"])
    options: dict[str, Any] = {"mode": "async", "risk": "medium", "timeout": timedelta(days=1)}
    app.add_action("translate", title="人工翻译", input=Text, output=Text, by=Desk(), **options)
    market = Market(app, dict([("SESSION_KEY", "bench"), build_operator_entry("bench", "key")]))
    finished, waiting, overdue = (market.order("translate", text="请译成英文") for _ in range(3))
    finished.staff.complete({"text": "Done"})
    market.run()
    overdue.staff.complete({"text": "Done"})
    market.clock.time += 600
    return market, finished.record, waiting.record, overdue.record


def store_copies(services: Services, sample: Record, prefix: str, numbers: range) -> None:
    for number in numbers:
        copy = msgspec.structs.replace(sample, id=f"ord_{prefix}{number:010}")
        services.table.put(serialization.to_item(copy), expected_version=None)


async def measure_pages(services: Services, counter: ReadCounter) -> dict[str, int]:
    desk = create_admin_app(services, issue_code=issue_code, unbind=unbind_account)

    async def call_with_invocation(scope: Any, receive: Any, send: Any) -> None:
        await desk(
            {**scope, "purvey.invocation": Invocation(services.clock.now() + 29, BASE_URL)}, receive, send
        )

    transport, bearer = httpx.ASGITransport(call_with_invocation), {"authorization": "Bearer key"}
    async with httpx.AsyncClient(transport=transport, base_url=BASE_URL, headers=bearer) as client:
        token = re.findall(
            r'name="csrf_token"[^>]* value="([^"]+)"', (await client.get("/desk/sign-in")).text
        )
        await client.post("/desk/sign-in", data={"csrf_token": token[0], "key": "key"})
        item_counts = {}
        for name, path in {
            "inbox": "/desk",
            "done_tray": "/desk?tray=done",
            "api_list": "/api/orders",
        }.items():
            counter.pop_count()
            (await client.get(path)).raise_for_status()
            item_counts[name] = counter.pop_count()
    return item_counts


def measure_reads() -> dict[str, int]:
    market, finished, waiting, overdue = create_sample_orders()
    item_counts: dict[str, int] = {}
    with emulator.run_emulator() as running:
        clients = Clients(running.url, fake_credentials=True)
        resources = running.create_stack("bench").resources
        dynamo = DynamoTable(clients, resources["Table"], resources["EntryTable"])
        services = msgspec.structs.replace(market.services, table=dynamo)
        backfill.backfill_before_read(services)  # as a new stack's first reconciler run does
        counter = ReadCounter(clients.get("dynamodb"))
        store_copies(services, waiting, "w", range(WAITING))
        for stored, target_count in itertools.pairwise((0, *FINISHED)):
            store_copies(services, finished, "f", range(stored, target_count))
            counts = asyncio.run(measure_pages(services, counter))
            store_copies(services, overdue, f"o{target_count}", range(OVERDUE))
            counter.pop_count()
            reconcile_due_items(services, market.invocation(60))
            counts["sweeper"] = counter.pop_count()
            for number in range(OVERDUE):  # or they would be overdue again in the next round
                item = dynamo.get(serialization.make_order_key(f"ord_o{target_count}{number:010}"))
                assert item is not None
                dynamo.delete(item.key, version=item.version)
            item_counts |= {f"{name}_items_read_at_{target_count}": count for name, count in counts.items()}
    return dict(sorted(item_counts.items()))
