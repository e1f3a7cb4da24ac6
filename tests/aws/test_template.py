"""Rules about template.yaml that the emulator does not enforce."""

import json
import re

import pytest

from purvey.engine.reconciler import reconcile_due_items
from purvey.persistence.aws.sqs import MAX_VISIBILITY_TIMEOUT_SECONDS
from purvey_cli import template
from tests.lambda_emulation.functions import parse_functions
from tests.sample_supplier import create_job_market

TEMPLATE = template.load_template()
RESOURCES = TEMPLATE["Resources"]
FUNCTIONS = parse_functions(TEMPLATE)
EVENT_SOURCE_MAPPINGS = [
    mapping["Properties"]
    for mapping in template.filter_resources(TEMPLATE, "AWS::Lambda::EventSourceMapping").values()
]
ALARMS = template.filter_resources(TEMPLATE, "AWS::CloudWatch::Alarm")
CORE = template.get_project_files_directory() / "layers/core/purvey"


def get_properties(logical_id):
    return RESOURCES[logical_id]["Properties"]


def as_list(value):
    return value if isinstance(value, list) else [value]


def list_grants(name):
    """(action, resource as JSON) pairs of one function."""
    return {
        (action, json.dumps(resource))
        for policy in get_properties(FUNCTIONS[name].logical_id)["Policies"]
        for statement in policy["Statement"]
        for action in as_list(statement["Action"])
        for resource in as_list(statement["Resource"])
    }


def find_functions_with_grant(action, resource=""):
    return {name for name in FUNCTIONS if any(a == action and resource in r for a, r in list_grants(name))}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_role_names_each_action_and_only_this_stacks_resources(name):
    for action, resource in list_grants(name):
        assert "*" not in action.removesuffix("SendMessage*").removesuffix("ChangeMessageVisibility*")
        assert re.search(r"Table|Bucket|Queue|Secret", resource)


def test_polling_has_no_more_grants_than_cancelling():
    assert list_grants("poll") == list_grants("cancel")


def test_sensitive_permissions_are_granted_only_where_needed():
    assert find_functions_with_grant("dynamodb:Scan") == set()
    assert find_functions_with_grant("secretsmanager:PutSecretValue") == set()
    assert find_functions_with_grant("s3:DeleteObject") == find_functions_with_grant(
        "s3:DeleteObject", "orders/*"
    )
    assert find_functions_with_grant("s3:DeleteObject", "files/*") == {"desk", "sweeper"}
    assert find_functions_with_grant("s3:GetObject", "files/*") == {"desk"}
    assert find_functions_with_grant("s3:PutObject", "chats/*") == {"chat", "stream"}
    assert find_functions_with_grant("sqs:SendMessage*", "DeadCallbackQueue") == {"courier", "worker"}
    assert find_functions_with_grant("sqs:ReceiveMessage") == {"worker", "courier", "desk", "sweeper"}
    assert "sweeper" not in find_functions_with_grant("secretsmanager:GetSecretValue")


def test_every_function_that_releases_a_permit_can_delete_its_waiters():
    assert {"intake", "chat", "stream", "worker"} <= find_functions_with_grant(
        "dynamodb:DeleteItem", "EntryTable"
    )


def test_every_order_writer_can_put_objects_register_shards_and_send_to_every_queue():
    writers = find_functions_with_grant("dynamodb:PutItem")
    assert writers == FUNCTIONS.keys()
    assert (
        writers
        == find_functions_with_grant("s3:PutObject", "orders/*")
        == find_functions_with_grant("dynamodb:UpdateItem")
        == find_functions_with_grant("dynamodb:BatchWriteItem")
    )
    for queue in ("WorkQueue", '"CallbackQueue', "NoticeQueue"):
        assert writers == find_functions_with_grant("sqs:SendMessage*", queue)


def test_only_inline_chats_expire_from_the_bucket_by_age():
    rules = get_properties("Bucket")["LifecycleConfiguration"]["Rules"]
    assert [(rule["Prefix"], rule["ExpirationInDays"]) for rule in rules if "ExpirationInDays" in rule] == [
        ("chats/", 2)
    ]


@pytest.mark.parametrize("name", ["Table", "EntryTable", "Bucket"])
def test_orders_outlive_the_stack(name):
    assert RESOURCES[name]["DeletionPolicy"].startswith("Retain")
    assert RESOURCES[name]["UpdateReplacePolicy"] == "Retain"


def test_the_table_expires_items_and_can_be_restored():
    assert get_properties("Table")["TimeToLiveSpecification"] == {
        "AttributeName": "expires_at",
        "Enabled": True,
    }
    assert get_properties("Table")["PointInTimeRecoverySpecification"]["PointInTimeRecoveryEnabled"]


def test_the_visibility_timeout_exceeds_the_function_timeout():
    consumers = [(function, queue) for function in FUNCTIONS.values() for queue in function.queues]
    assert len(consumers) == 3
    for function, queue in consumers:
        assert get_properties(queue)["VisibilityTimeout"] > function.timeout_seconds


def test_consumers_have_batch_size_one_and_report_item_failures():
    assert [
        (mapping["BatchSize"], mapping["FunctionResponseTypes"]) for mapping in EVENT_SOURCE_MAPPINGS
    ] == [(1, ["ReportBatchItemFailures"])] * 3


@pytest.mark.parametrize("queue", FUNCTIONS["courier"].queues)
def test_a_callback_message_outlasts_three_days_of_retries(queue):
    assert get_properties(queue)["RedrivePolicy"]["maxReceiveCount"] >= 3 * 120
    assert get_properties(queue)["MessageRetentionPeriod"] > 72 * 3600 + MAX_VISIBILITY_TIMEOUT_SECONDS


@pytest.mark.parametrize("name", ["worker", "courier"])
def test_loop_detection_is_switched_off_wherever_lambda_has_it(name):
    assert get_properties(FUNCTIONS[name].logical_id)["RecursiveLoop"] == {
        "Fn::If": ["InChina", {"Ref": "AWS::NoValue"}, "Allow"]
    }


def test_a_route_that_a_parameter_adds_or_removes_reaches_the_stage():
    """SAM redeploys an API only when its definition's text changes, and a condition leaves that as it is."""
    optional = [f for f in FUNCTIONS.values() if f.routes and "Condition" in RESOURCES[f.logical_id]]
    assert not optional or get_properties("Api").get("AlwaysDeploy") is True


@pytest.mark.parametrize("quota", TEMPLATE["Parameters"]["AccountConcurrency"]["AllowedValues"])
def test_queue_consumers_and_the_reconciler_leave_concurrency_for_requests(quota):
    limits = TEMPLATE["Mappings"]["Capacity"][quota]
    assert limits["Work"] + limits["Callbacks"] + limits["Notices"] + 1 <= 0.8 * int(quota)
    assert "ReservedConcurrentExecutions" not in json.dumps(TEMPLATE)


def test_each_function_timeout_is_below_its_route_timeout():
    for function in FUNCTIONS.values():
        for event in get_properties(function.logical_id).get("Events", {}).values():
            if event["Type"] == "Api":
                assert (
                    function.timeout_seconds * 1000
                    < event["Properties"].get("TimeoutInMillis", 29_000)
                    <= 900_000
                )


def test_nothing_assumes_the_global_partition():
    assert not re.search(r"arn:aws:|amazonaws\.com", json.dumps(TEMPLATE))


def test_a_guided_deploy_can_be_answered_with_enter_alone():
    for parameter in TEMPLATE["Parameters"].values():
        assert re.fullmatch(parameter.get("AllowedPattern", ".*"), parameter["Default"])


def test_the_default_template_names_no_relay_that_sam_local_could_reach():
    assert "newbeeai" not in json.dumps(TEMPLATE)


def test_every_alarm_notifies_the_alarm_topic():
    assert [alarm["Properties"]["AlarmActions"] for alarm in ALARMS.values()] == [
        [{"Ref": "AlarmTopic"}]
    ] * len(ALARMS)
    assert get_properties("SilentSweeperAlarm")["TreatMissingData"] == "breaching"


def test_each_reconciler_metric_has_an_alarm():
    market, _ = create_job_market()
    reconcile_due_items(market.services, market.invocation())
    monitored = {alarm["Properties"].get("MetricName") for alarm in ALARMS.values()}
    assert "UndeliveredOrders" in market.metrics.values
    assert market.metrics.values.keys() <= monitored


def test_alarms_and_dashboard_watch_only_metrics_that_the_code_publishes():
    widgets = json.loads(get_properties("Dashboard")["DashboardBody"]["Fn::Sub"])["widgets"]
    monitored = set(re.findall(r'"Purvey/[^"]*"\}, "MetricName": "(\w+)"', json.dumps(ALARMS)))
    namespace = ""
    for row in (row for widget in widgets for row in widget["properties"].get("metrics", [])):
        namespace = namespace if row[0].startswith(".") else row[0]
        if namespace.startswith("Purvey/"):
            monitored.add(row[1])
    source = "".join(path.read_text() for path in CORE.rglob("*.py") if "fake_relay" not in path.parts)
    assert {"HeldOrders", "SweeperRuns", "StreamsFinished"} <= monitored
    assert [metric for metric in monitored if f'"{metric}"' not in source] == []
