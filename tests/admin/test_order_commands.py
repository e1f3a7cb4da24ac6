"""`purvey orders` against the API on a loopback port."""

import pytest

from purvey.engine.ports import HttpReply
from tests.admin.review_supplier import create_review_supplier
from tests.admin.sample_supplier import KEYS, serve_admin_app


@pytest.fixture
def run_orders_command(market, purvey, monkeypatch):
    monkeypatch.setenv("PURVEY_OPERATOR_KEY", KEYS["小王"])
    with serve_admin_app(market.services) as base_url:
        yield lambda *arguments, **options: purvey("orders", *arguments, "--url", base_url, **options)


def test_every_operation_has_a_working_command(market, run_orders_command, tmp_path):
    order = market.order("design", brief="标志")
    assert order.id in run_orders_command("list", "--tray", "waiting")
    for name in "甲乙":
        run_orders_command(
            "propose",
            order.id,
            "--id",
            name,
            "--title",
            "标准版",
            "--data",
            '{"plan":"三稿"}',
            "--price",
            "￥1,200.50",
        )
    run_orders_command("withdraw", order.id, "--id", "乙")
    order.select("甲")
    run_orders_command("commit", order.id)
    (tmp_path / "终稿.json").write_text('{"note": "终稿"}\r\n', encoding="utf-8-sig")
    market.relay_replies += [HttpReply(403, b"")] * 9
    run_orders_command("complete", order.id, "--proposal-id", "甲", "--output", f"@{tmp_path}/终稿.json")
    run_orders_command("dispute", order.id, "--reason", "重复扣费")
    market.run()
    output = run_orders_command("show", order.id)
    assert "¥1,200.50" in output and "parked" in output and "小王" in output and "终稿" in output
    assert not any(event["parked"] for event in run_orders_command("resend", order.id, "--json")["unsent"])
    market.run()
    assert run_orders_command("dismiss", order.id, "--json")["tray"] == "done"


def test_a_null_result_is_a_result(market, run_orders_command):
    order = market.order("publish", text="新品")
    market.run(crash_in="publish")
    run_orders_command("resume", order.id, "--result", "null")
    assert order.record.steps["publish"].text == "null"


def test_resume_with_runs_cannot_resume_a_later_hold(market, run_orders_command):
    order = market.order("publish", text="新品")
    market.run(crash_in="publish")
    assert "runs: 1" in run_orders_command("show", order.id)
    run_orders_command("resume", order.id, "--runs", "1")
    market.run(crash_in="publish")
    assert "held_again" in run_orders_command("resume", order.id, "--runs", "1", expected_exit_code=1)


def test_rejection_exits_1_and_usage_error_exits_2(market, run_orders_command, monkeypatch):
    order = market.order("translate", text="你好")
    assert "text: Field required" in run_orders_command(
        "complete", order.id, "--output", "{}", expected_exit_code=2
    )
    run_orders_command("fail", order.id, "--message", "排不开")
    error = run_orders_command("commit", order.id, "--json", expected_exit_code=1)["error"]
    assert (error["code"], error["state"]) == ("ended", "failed")
    monkeypatch.setenv("PURVEY_OPERATOR_KEY", "pvk_wrong")
    assert "wrong or revoked" in run_orders_command("list", expected_exit_code=2)


def test_list_follows_pagination(market, run_orders_command):
    for _ in range(103):
        market.order("translate", text="你好")
    first = run_orders_command("list", "--limit", "101", "--json")
    rest = run_orders_command("list", "--before", first["next"], "--json")
    assert len({order["id"] for order in first["orders"] + rest["orders"]}) == 103


def test_submit_input_answers_the_request_that_show_prints(market, run_orders_command):
    market.deploy_app(create_review_supplier())
    order = market.order("print_cards", text="张三")
    market.run()
    assert '"name": "review"' in run_orders_command("show", order.id)
    run_orders_command("submit_input", order.id, "--name", "review", "--data", '{"approved": true}')
    market.run()
    assert order.state == "completed"
