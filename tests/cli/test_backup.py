"""`purvey backup` and `purvey restore`, between SQLite, PostgreSQL and a stack."""

import gzip
import os
import stat
from datetime import timedelta
from pathlib import Path

import pytest

from purvey.admin.order_search import find_orders
from purvey.engine import sales
from purvey.engine.backfill import PROGRESS_KEY
from purvey.engine.operator_service import OperatorService
from purvey.engine.ports import Unavailable
from purvey.engine.repository import OrderRepository
from purvey.persistence.sql.table import SqlTable
from purvey.persistence.store import open_store
from purvey.testing import Market
from purvey_cli.emulator import isolate_aws_environment
from purvey_cli.server_info import SERVER_INFO_KEY
from purvey_cli.storage import StorageLocation
from tests.dev.fixtures import wait_until
from tests.sample_supplier import ASYNC, STEPS, Text, create_job_market
from tests.server.fixtures import SECRETS, create_server_starter
from tests.storage_copy import copy_data

STEP_COUNT = 40  # enough for the order to be stored in pages
OPERATOR_ENV = {"PURVEY_OPERATOR_KEY": SECRETS["PURVEY_OPERATOR_KEY"]}  # The others are stored secrets.


def read_contents(directory):
    with open_store(Path(directory)) as store:
        ignored_keys = ("secrets", PROGRESS_KEY, SERVER_INFO_KEY)
        rows = [row for row in store.table.iter_rows() if getattr(row, "key", "") not in ignored_keys]
        bucket = store.bucket
        return rows, {key: (bucket.get_info(key), bucket.get_many([key])) for key in bucket.iter_keys()}


@pytest.fixture
def source_market(purvey):
    """A market with an ended order and two open ones, saved in the directory "old" and in shop.backup."""
    payments = []

    def pay_later(order, request):
        for index in range(STEP_COUNT):
            order.step(f"step-{index}", lambda: "x" * 400)
        order.sleep("pause", timedelta(minutes=10))
        order.once("pay", lambda: payments.append(order.id))
        return request

    market, _ = create_job_market(pay_later, **STEPS)
    market.app.action(name="look_up", title="查询", input=Text, output=Text, readonly=True, **ASYNC)(
        lambda order, request: request
    )
    market.payments, market.ended_order = payments, market.order("look_up")
    market.irreversible_order = market.order("job")
    market.run(seconds=30)
    market.readonly_order = market.order("look_up")
    assert market.irreversible_order.record.page_ids
    with open_store(Path("old")) as store:
        copy_data(market, store)
    assert purvey("backup", "shop.backup", "--data-directory", "old", "--json").json()["orders"] == 3
    return market


def test_a_backup_moves_through_every_store_and_its_open_order_finishes(
    purvey, tmp_path, database_url, emulator
):
    stack_name = "restore-target"
    stack = emulator.create_stack(stack_name)
    StorageLocation(tmp_path / "first").change_secret_entries(lambda _: SECRETS)
    with create_server_starter(tmp_path) as start_server:
        server = start_server("--data-directory", "first", env=OPERATOR_ENV)
        ended_order = server.place_order("echo_text")
        wait_until(lambda: server.read_order(ended_order)["state"] == "completed")
        order = server.place_order("pay_invoice", "长" * 20_000)
        wait_until(lambda: list((tmp_path / "first/objects/files").glob("*")))
        assert purvey("backup", "live.backup", "--data-directory", "first").code == 0
        assert (
            "server was running" in purvey("restore", "live.backup", "--stack", "a", "--source-stopped").err
        )
        server.stop_server()

        isolate_aws_environment(os.environ, stack.emulator.url)
        source = ("--data-directory", "first")
        for target in (
            ("--database-url", database_url),
            ("--stack", stack_name),
            ("--data-directory", "last"),
        ):
            for result in (
                purvey("backup", "move.backup", *source),
                purvey("restore", "move.backup", *target, "--source-stopped"),
            ):
                assert result.code == 0, result.err
            source = target
        assert read_contents("last") == read_contents("first")
        assert "No server has used this database" in purvey("doctor", "--data-directory", "last").err
        assert stack.get_secrets().items() >= SECRETS.items()
        assert stat.S_IMODE(Path("move.backup").stat().st_mode) == 0o600

        (tmp_path / "approved").touch()
        server = start_server("--data-directory", "last", env=OPERATOR_ENV)
        wait_until(lambda: server.read_order(order)["state"] == "completed")
        [file_key] = [key for key in read_contents("last")[1] if key.startswith("files/")]
        assert server.http.get(f"/{file_key}").content == "发票内容".encode()
        assert len(server.list_effect_pids("pay")) == 1


def test_an_open_order_with_irreversible_code_is_held_until_an_operator_resumes_it(purvey, source_market):
    result = purvey("restore", "shop.backup", "--data-directory", "new", "--json").json()
    assert (result["orders"], result["held_orders"]) == (3, 1)
    market = Market(source_market.app)
    with open_store(Path("new")) as store:
        copy_data(store, market)
    market.run(minutes=20)
    held_order = source_market.irreversible_order
    assert (source_market.payments, [event["order_id"] for event in market.callbacks]) == (
        [],
        [source_market.readonly_order.id],
    )
    operators = OperatorService(market.services, "operator")
    assert "Restored from a backup" in OrderRepository(market.services).get(held_order.id).held
    operators.resume(held_order.id)
    market.run()
    assert (source_market.payments, market.callbacks[-1]["order_id"]) == ([held_order.id], held_order.id)


def restore_market(purvey, source, *restore_options):
    """Back up `source`, and return a market with the restored data."""
    with open_store(Path("old")) as store:
        copy_data(source, store)
    assert purvey("backup", "live.backup", "--data-directory", "old").code == 0
    result = purvey("restore", "live.backup", "--data-directory", "new", *restore_options)
    assert result.code == 0, result.err
    target = Market(source.app)
    with open_store(Path("new")) as store:
        copy_data(store, target)
    return target


def test_an_order_that_the_restore_holds_is_found_by_its_text(purvey):
    source, _ = create_job_market(**STEPS)
    order = source.order("job", {"text": "青禾" + "稿" * 20_000})
    repository = OrderRepository(restore_market(purvey, source).services)
    [record] = find_orders(repository, text="青禾").records
    assert (record.id, record.status_group) == (order.id, "held")


def test_an_order_whose_input_is_deleted_during_the_backup_is_omitted(purvey):
    source, _ = create_job_market(**STEPS)
    deleted_order, kept_order = (source.order("job", {"text": "稿" * 20_000}) for _ in range(2))
    source.bucket.delete_by_prefix(f"orders/{deleted_order.id}/")
    repository = OrderRepository(restore_market(purvey, source).services)
    assert repository.find_order(deleted_order.id) is None
    assert repository.get(kept_order.id).held


def test_an_order_that_ends_while_its_stack_is_scanned_has_one_sale(purvey):
    source, _ = create_job_market(**ASYNC)
    key = f"order#{source.order('job').id}"
    open_item = source.table.get(key)
    source.run()
    source.table.items[key] = open_item
    target = restore_market(purvey, source, "--source-stopped")
    target.run(minutes=5)
    rows = target.table.iter_rows()
    assert sum(getattr(row, "collection", "").startswith(sales.COLLECTION_PREFIX) for row in rows) == 1


def flip_bit(data):
    return data[:300] + bytes([data[300] ^ 1]) + data[301:]


def rewrite_content(change):
    return lambda data: gzip.compress(change(gzip.decompress(data)))


@pytest.mark.parametrize(
    ("damage", "expected_message"),
    [
        (lambda data: b"", "damaged"),
        (lambda data: data[:-4], "damaged"),
        (lambda data: data[: len(data) // 2], "damaged"),
        (flip_bit, "damaged"),
        (rewrite_content(lambda content: content.rpartition(b'{"is_last"')[0]), "damaged"),
        (rewrite_content(lambda content: content.replace(b"backup 1", b"backup 2", 1)), "newer release"),
        (rewrite_content(lambda content: content.replace(b'format\\":2', b'format\\":9')), "newer release"),
    ],
)
def test_an_unusable_backup_changes_nothing(purvey, damage, expected_message):
    market, _ = create_job_market(**ASYNC)
    market.order("job")
    with open_store(Path("old")) as store:
        copy_data(market, store)
    purvey("backup", "shop.backup", "--data-directory", "old")
    Path("shop.backup").write_bytes(damage(Path("shop.backup").read_bytes()))
    result = purvey("restore", "shop.backup", "--data-directory", "new")
    assert (result.code, expected_message in result.err, Path("new").exists()) == (2, True, False)


def test_an_interrupted_restore_can_be_repeated_and_a_finished_one_cannot(purvey, source_market, monkeypatch):
    arguments = ("restore", "shop.backup", "--data-directory", "new", "--source-stopped")

    def raise_unavailable(*_, **__):
        raise Unavailable("The disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(SqlTable, "put_entries", raise_unavailable)
        assert "disk is full" in purvey(*arguments).err
    assert purvey(*arguments).code == 0
    assert read_contents("new") == read_contents("old")
    assert "already has orders" in purvey(*arguments).err

    previous_backup = Path("shop.backup").read_bytes()
    monkeypatch.setattr(SqlTable, "iter_rows", raise_unavailable)
    assert purvey("backup", "shop.backup", "--data-directory", "old").code != 0
    assert (Path("shop.backup").read_bytes(), list(Path().glob(".purvey-backup*"))) == (previous_backup, [])


def test_stack_option_overrides_the_storage_variables_but_not_the_storage_options(purvey, emulator):
    emulator.create_stack("backup-source")
    isolate_aws_environment(os.environ, emulator.url)
    os.environ.update(PURVEY_DATABASE_URL="mysql://shop", PURVEY_OBJECT_STORE_URL="file:///missing")
    for command in (("backup", "stack.backup"), ("sales",)):
        result = purvey(*command, "--stack", "backup-source")
        assert result.code == 0, result.err
        result = purvey(*command, "--stack", "backup-source", "--database-url", "mysql://shop")
        assert (result.code, "--database-url names a server" in result.err) == (2, True)
    assert "must start with postgresql://" in purvey("backup", "server.backup").err


def test_a_backup_needs_an_existing_source_and_overwrites_no_other_file(purvey):
    Path("service.py").write_text("app = 1")
    assert "No deployment is named" in purvey("backup", "a.backup").err
    assert "no Purvey database" in purvey("backup", "a.backup", "--data-directory", "typo").err
    assert "not a Purvey backup" in purvey("backup", "service.py", "--data-directory", "typo").err
    assert [path.name for path in Path().iterdir()] == ["service.py"]
