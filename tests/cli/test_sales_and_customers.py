import openpyxl
import pytest

from purvey import bootstrap
from purvey.engine.sales import get_china_month
from purvey.persistence.store import open_store
from purvey.testing import Market
from purvey_cli.stack import Stack
from tests.admin.sales_supplier import create_supplier, place_order
from tests.storage_copy import copy_data


@pytest.fixture
def market():
    market = Market(create_supplier())
    place_order(market, name="张三", account="acme", text="电话 13800138000", note="attach")
    market.run()
    market.open_order = place_order(market, "design", user="u_customer2", name="李四")
    return market


@pytest.fixture
def run_on_data(purvey, market, tmp_path):
    with open_store(tmp_path / "data") as store:
        copy_data(market, store)
    return lambda *arguments: purvey(*arguments, "--data-directory", "data")


def test_sales_are_shown_and_exported(run_on_data, market, tmp_path):
    command = ("sales", "--month", get_china_month(market.clock.now()))
    assert "Revenue: ¥99.00\nRelay's fees (estimate): ¥2.97" in run_on_data(*command).out
    assert run_on_data(*command, "--json").json()["sales"][0]["amount_cents"] == 9900
    for name in ("销售.XLSX", "sales.csv"):
        assert run_on_data(*command, "--output", name).code == 0
    assert openpyxl.load_workbook(tmp_path / "销售.XLSX").active["H2"].value == 99
    assert ",99.00,2.97," in (tmp_path / "sales.csv").read_text("utf-8-sig")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["sales", "--month", "2027-1"], "2027-01"),
        (["sales", "--output", "sales.pdf"], ".xlsx"),
        (["sales", "--output", "missing/sales.csv"], "could not be written"),
        (["customers", "search", " "], "empty"),
        (["customers", "erase", "acme"], "--yes"),
    ],
)
def test_bad_input_names_the_next_step(run_on_data, arguments, expected_message):
    run = run_on_data(*arguments)
    assert run.code == 2 and expected_message in run.err


def test_customer_is_found_and_erased(run_on_data, market):
    assert "张三" in run_on_data("customers", "search", "138 0013").out
    assert (
        run_on_data("customers", "show", "acme", "--json").json()["orders"][0]["customer_id"] == "u_customer1"
    )
    refusal = run_on_data("customers", "erase", "u_customer2", "--yes")
    assert refusal.code == 1 and market.open_order.id in refusal.err
    assert "Erased orders: 1, chats: 0, files: 2" in run_on_data("customers", "erase", "acme", "--yes").out
    assert "No order" in run_on_data("customers", "search", "张").out
    assert "Nothing is stored" in run_on_data("customers", "erase", "acme").out


def test_without_options_the_commands_use_the_running_dev_server(purvey_with_dev):
    assert "completed_count" in purvey_with_dev("sales", "--json").json()["totals"]
    assert "No order" in purvey_with_dev("customers", "search", "欧阳锋").out


def test_commands_reach_a_stack(purvey, market, emulator, monkeypatch):
    stack = emulator.create_stack("month-end")
    services = bootstrap.build_services(stack.variables)
    copy_data(market, services)
    monkeypatch.setattr(Stack, "from_options", lambda name, region: Stack(name, endpoint=emulator.url))
    month = get_china_month(market.clock.now())
    assert "¥99.00" in purvey("sales", "--month", month, "--stack", "month-end").out
    assert "张三" in purvey("customers", "search", "8000", "--stack", "month-end").out
    assert (
        purvey("customers", "erase", "acme", "--yes", "--json", "--stack", "month-end").json()["file_count"]
        == 2
    )
