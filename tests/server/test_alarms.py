from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from prometheus_client.parser import text_string_to_metric_families

from purvey.admin.translations import load_catalog
from purvey.engine.ports import Unavailable
from purvey.hosts.server import alarms
from purvey.hosts.server.metrics import MetricStore
from purvey.hosts.server.scheduler import Scheduler
from purvey.orders.messages import MessageBody, QueueMessage
from purvey.testing import Market
from purvey_cli import template
from tests.admin.html_form import sign_in
from tests.backends.stub_server import StubServer
from tests.dev.fixtures import wait_until
from tests.sample_supplier import create_empty_supplier
from tests.server.fixtures import OPERATOR_HEADERS, SAMPLE_SUPPLIER_PATH, SECRETS, create_server_starter

TEMPLATE_ALARMS = template.filter_resources(template.load_template(), "AWS::CloudWatch::Alarm")


@pytest.fixture
def services():
    return Market(create_empty_supplier()).services


@pytest.fixture
def sent_texts(monkeypatch):
    texts = []
    monkeypatch.setattr(alarms, "notify_bots", lambda _, text: texts.append(text["en"].partition(":")[0]))
    return texts


def run_evaluation(services, after_seconds=0, **metrics):
    services.clock.sleep(after_seconds)
    alarms.send_alarm_changes(services, alarms.update_alarms(services, {"SweeperRuns": 1} | metrics, []))
    return list(alarms.read_active_alarms(services.table))


@pytest.mark.parametrize("name", sorted({*TEMPLATE_ALARMS, *alarms.ALARM_NAMES}))
def test_the_server_has_the_same_alarms_as_the_template(name):
    declared = TEMPLATE_ALARMS[name]["Properties"]
    assert name in alarms.ALARM_NAMES and f"alarm.{name}" in load_catalog()
    if not (condition := alarms.METRIC_ALARMS.get(name)):
        assert (declared["Statistic"], declared["Threshold"]) == ("Maximum", 0)
        return
    assert condition.period_seconds == declared["Period"] * declared["EvaluationPeriods"]
    assert condition.is_inverted == (declared["ComparisonOperator"] == "LessThanThreshold")
    if "Purvey/" in str(declared["Namespace"]):
        assert condition.metric == declared["MetricName"]
    if "ExtendedStatistic" in declared:
        assert declared["ExtendedStatistic"] == f"p{100 - 100 * condition.threshold:.0f}"
        assert declared["Threshold"] == alarms.SLOW_RELAY_REQUEST_SECONDS * 1000
    else:
        assert condition.threshold == declared["Threshold"] - condition.is_inverted
        assert bool(condition.denominator) == (declared["Statistic"] == "Average")


@pytest.mark.parametrize("name", sorted(alarms.METRIC_ALARMS.keys() - {"SilentSweeperAlarm"}))
def test_an_alarm_is_sent_once_and_clears_after_its_period(services, sent_texts, name):
    condition = alarms.METRIC_ALARMS[name]
    assert run_evaluation(services, **{condition.metric: 1, condition.denominator or "Other": 1}) == [name]
    assert run_evaluation(services, condition.period_seconds - 1) == [name]
    assert run_evaluation(services, condition.period_seconds / 10) == []
    assert sent_texts == [f"ALARM {name}", f"OK {name}"]


def test_a_rate_covers_the_orders_of_every_server(services, sent_texts):
    assert run_evaluation(services, RelayOrdersEnded=17) == []
    assert run_evaluation(services, 7200, RelayOrdersEnded=3, RelayOrdersFailed=3) == []
    assert run_evaluation(services, RelayOrdersEnded=1, RelayOrdersFailed=1) == ["RelayFailuresAlarm"]


def test_the_reconciler_alarm_needs_15_minutes_without_a_success(services, sent_texts):
    assert run_evaluation(services, SweeperRuns=0) == run_evaluation(services, 890, SweeperRuns=0) == []
    assert run_evaluation(services, 60, SweeperRuns=0) == ["SilentSweeperAlarm"]
    assert run_evaluation(services) == []


def test_a_second_server_sends_a_change_only_if_the_first_did_not(services, sent_texts):
    assert alarms.update_alarms(services, {"ApiErrors": 1}, [])  # this server dies before sending
    run_evaluation(services, 10, ApiErrors=1)
    assert sent_texts == []
    with mock.patch.object(alarms, "notify_bots", side_effect=Unavailable), pytest.raises(Unavailable):
        run_evaluation(services, 120, ApiErrors=1)
    for _ in range(3):
        run_evaluation(services, 120, ApiErrors=1)
    assert sent_texts == ["ALARM ApiErrorsAlarm"]


def test_the_supervisor_counts_what_aws_services_count():
    metrics = MetricStore()
    config = mock.Mock(worker_count=1, timeouts={"worker": 900, "intake": 28})
    scheduler = Scheduler(config, mock.Mock(), metrics, mock.Mock())
    scheduler.call_later = lambda _, callback: callback()
    scheduler.enqueue_messages([QueueMessage("work", MessageBody("ord_1"))])
    for _ in range(5):
        assert not metrics.totals
        task = scheduler.queues["work"].start_next_task()
        task.queue.release_slot(task)
        task.on_finished(Unavailable())
    scheduler.accept_sync_order(mock.Mock(), "ord_2", None, mock.Mock(deadline=0))
    scheduler.remove_worker(mock.Mock(task=mock.Mock(method="dispatch_events", order_id="ord_3")), "died")
    metrics.record_metrics({"StreamsStarted": 3, "StreamsFinished": 1})
    for _ in range(2):
        metrics.record_web_process_death()
    names = ("RepeatedJobFailures", "Throttles", "DispatcherDeaths", "StreamsInterrupted")
    assert [metrics.totals[name] for name in names] == [1, 1, 1, 2]


def scrape_metrics(server):
    text = server.http.get("/metrics", headers=OPERATOR_HEADERS).raise_for_status().text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return {next(iter(sample.labels.values()), sample.name): sample.value for sample in samples}


def test_alarms_reach_the_bot_once_across_a_restart_and_two_servers(tmp_path, database_url):
    source = SAMPLE_SUPPLIER_PATH.read_text(encoding="utf-8").replace(
        'categories=["content"])', 'categories=["content"], notify=[WeCom(key="bot")])'
    )
    (tmp_path / "service.py").write_text(f"from purvey.backends import WeCom\n{source}", encoding="utf-8")
    (tmp_path / "approved").touch()
    with StubServer() as bot, create_server_starter(tmp_path) as start, ThreadPoolExecutor() as pool:
        bot.queue_response('{"errcode": 0}')

        def start_server(name):
            options = ["--database-url", database_url, "--data-directory", name]
            return start(*options, env=SECRETS | {"PURVEY_SECRET_bot": bot.url})

        def count_mentions(name):
            return str([request.body for request in bot.requests]).count(name)

        server = start_server("first")
        server.relay.receiver.fail_next_callbacks(1, 403)
        undelivered = server.place_order("pay_invoice")
        wait_until(lambda: server.read_order(undelivered)["tray"] == "undelivered")
        held = server.place_order("block_in_once", "never")
        server.wait_for_effect(held.id).kill()
        wait_until(lambda: server.read_order(held)["tray"] == "held")
        totals = scrape_metrics(server)
        assert (totals["purvey_worker_deaths_total"], totals["purvey_relay_requests_total"]) == (1, 2)
        server.process.terminate()  # before the next evaluation, so the drain has to save the metrics
        server.process.wait(30)

        server, other_server = pool.map(start_server, ["first", "second"])
        expected = ["HeldOrdersAlarm", "UndeliveredOrdersAlarm", "DeadCallbacksAlarm", "WorkerDeathsAlarm"]
        wait_until(lambda: all(map(count_mentions, expected)))
        for values in map(scrape_metrics, (server, other_server)):
            assert [name for name in alarms.ALARM_NAMES if values[name]] == expected
        wait_until(lambda: scrape_metrics(server).get("purvey_held_orders") == 1)

        browser = other_server.http
        for headers in ({}, {"authorization": "Bearer wrong"}):
            assert browser.get("/metrics", headers=headers).status_code == 401
        page = sign_in(browser, SECRETS["PURVEY_OPERATOR_KEY"]).text
        assert "有订单已挂起" in page and all(name in page for name in expected)

        browser.post(
            f"/api/orders/{undelivered.id}/resend", json={}, headers=OPERATOR_HEADERS
        ).raise_for_status()
        wait_until(lambda: server.read_order(undelivered)["tray"] == "done")
        other_server.place_order("echo_text")
        other_server.process.terminate()  # it evaluates at once, because it has unsaved metrics
        wait_until(lambda: count_mentions("DeadCallbacksAlarm 已解除"))
        assert list(map(count_mentions, expected)) == [1, 2, 2, 1]
