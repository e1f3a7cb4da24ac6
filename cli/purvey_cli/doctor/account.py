"""Read-only checks of a deployment's secrets, its held orders and its AWS resources."""

from collections.abc import Iterator, Mapping

from purvey.admin.operators import list_operator_names
from purvey.engine.secrets import RELAY_SECRET, SLASHX_BOT_TOKEN, SLASHX_SIGNING_SECRET, split_rotated_values
from purvey.supplier.app import Supplier
from purvey.supplier.backend import UsesSecrets
from purvey_cli.doctor import Finding
from purvey_cli.stack import Stack
from purvey_cli.storage import StorageLocation

MIN_RECOMMENDED_CONCURRENCY = 100
_HELD_ORDER_COUNT_LIMIT = 100


def check_secrets(
    entries: Mapping[str, str], app: Supplier | None, command_options: str
) -> Iterator[Finding]:
    """`command_options` is appended to suggested commands. If `app` is None, both markets are checked."""
    findings = []
    if not split_rotated_values(entries, RELAY_SECRET) and (app is None or app.actions):
        fix = f"purvey secrets set {RELAY_SECRET}{command_options}"
        findings.append(
            Finding(
                "fail",
                f"{RELAY_SECRET} is not set, so Relay is refused. Run `purvey publish`, or:",
                fix,
            )
        )
    slashx = split_rotated_values(entries, SLASHX_BOT_TOKEN) or split_rotated_values(
        entries, SLASHX_SIGNING_SECRET
    )
    if not slashx and (app is None or app.agents):
        fix = f"purvey secrets set {SLASHX_BOT_TOKEN} --generate{command_options}"
        findings.append(Finding("fail", f"{SLASHX_BOT_TOKEN} is not set, so SlashX is refused.", fix))
    for name in sorted(_collect_secret_names(app) - {name for name, value in entries.items() if value}):
        fix = f"purvey secrets set {name}{command_options}"
        findings.append(Finding("fail", f"Your code uses key={name!r}, which is not set.", fix))
    if not list_operator_names(entries):
        fix = f"purvey secrets add-operator YOUR-NAME{command_options}"
        findings.append(Finding("warn", "There is no operator, so nobody can open the desk.", fix))
    yield from findings or [Finding("pass", "All required secrets are set.")]


def _collect_secret_names(app: Supplier | None) -> set[str]:
    """Return the secret names of backends and bots. Arguments of `app.secret` are unknown until run time."""
    if app is None:
        return set()
    components = [
        *app.notify,
        app.webhook,
        *(action.by for action in app.actions.values()),
        *(getattr(agent.function, "__self__", None) for agent in app.agents.values()),
    ]
    return {
        name
        for component in components
        if isinstance(component, UsesSecrets)
        for name in component.secret_names
    }


def check_deployment(stack: Stack) -> Iterator[Finding]:
    findings = []
    if (status := stack.description["StackStatus"]) not in ("CREATE_COMPLETE", "UPDATE_COMPLETE"):
        fix = "If no deploy is under way, the last one failed: `sam deploy` again, and read its first error."
        findings.append(Finding("warn", f"Its status is {status}.", fix))
    if base := stack.parameters.get("RelayCallbackBase"):
        fix = "Unless this is a test stack, deploy with RelayCallbackBase empty."
        findings.append(Finding("warn", f"Callbacks go to {base}, not to Relay.", fix))
    yield from findings or [Finding("pass", "The last deploy finished.")]


def check_alarms(stack: Stack) -> Iterator[Finding]:
    """SNS emails an alarm once, on entering ALARM, and only to subscriptions confirmed by then."""
    findings = []
    subscriptions = stack.create_client("sns").list_subscriptions_by_topic(
        TopicArn=stack.get_physical_id("AlarmTopic")
    )
    if not any(item["SubscriptionArn"].startswith("arn:") for item in subscriptions["Subscriptions"]):
        if address := stack.parameters.get("AlarmEmail"):
            fix = (
                "Click the link in the mail from AWS. If that is lost or has expired, "
                "subscribe the address to the stack's AlarmTopic in the SNS console."
            )
            findings.append(Finding("warn", f"{address} is not confirmed, so it gets no alarms.", fix))
        else:
            fix = "Give AlarmEmail in `sam deploy --guided`, and click the link that AWS mails."
            findings.append(Finding("warn", "No email address gets the alarms.", fix))
    names = {
        item["PhysicalResourceId"]: item["LogicalResourceId"]
        for item in stack.resources
        if item["ResourceType"] == "AWS::CloudWatch::Alarm"
    }
    active_alarms = stack.create_client("cloudwatch").describe_alarms(
        AlarmNames=list(names), StateValue="ALARM"
    )
    for alarm in active_alarms["MetricAlarms"]:
        findings.append(create_alarm_finding(names[alarm["AlarmName"]], alarm.get("AlarmDescription", "")))
    yield from findings or [Finding("pass", "No alarm is active, and a subscription is confirmed.")]


def create_alarm_finding(name: str, description: str) -> Finding:
    fix = f"See {name} in Purvey's runbook, docs/runbook.md."
    return Finding("warn", f"{name} is in ALARM. {description}".strip(), fix)


def check_concurrency(stack: Stack) -> Iterator[Finding]:
    quota = stack.create_client("lambda").get_account_settings()["AccountLimit"]["ConcurrentExecutions"]
    yield evaluate_quota(quota, int(stack.parameters.get("AccountConcurrency", 10)))


def evaluate_quota(quota: int, declared: int) -> Finding:
    supported_tier = max(tier for tier in (10, 100, 1000) if tier <= max(quota, 10))
    redeploy = f"Give AccountConcurrency={supported_tier} in `sam deploy --guided`."
    if declared > max(quota, 10):  # the tier 10000 is accepted, but never recommended
        detail = (
            f"The stack is sized for {declared} but the quota is {quota}, so its queues can starve Relay."
        )
        return Finding("fail", detail, redeploy)
    if quota < MIN_RECOMMENDED_CONCURRENCY:
        return Finding(
            "warn",
            f"The quota is only {quota} concurrent executions, so a few open chats can throttle Relay.",
            "In the Service Quotas console, ask for 1000 for AWS Lambda's Concurrent executions. It is free.",
        )
    if declared < supported_tier:
        return Finding("warn", f"The quota is {quota}, but the queues are capped for {declared}.", redeploy)
    return Finding("pass", f"The quota is {quota} concurrent executions.")


def check_dead_letters(stack: Stack, command_options: str) -> Iterator[Finding]:
    list_undelivered = f"purvey orders list --tray undelivered{command_options}"
    fixes = {
        "DeadCallbackQueue": f"Resend or dismiss each of `{list_undelivered}`. That clears its message.",
        "DeadWorkQueue": "Fix the worker's error shown in the log; SweeperFunction enqueues the order again. "
        "Then purge the queue in the SQS console.",
    }
    findings = []
    for queue, fix in fixes.items():
        names = ["ApproximateNumberOfMessages", "ApproximateNumberOfMessagesNotVisible"]
        counts = stack.create_client("sqs").get_queue_attributes(
            QueueUrl=stack.get_physical_id(queue), AttributeNames=names
        )
        if depth := sum(int(counts["Attributes"][name]) for name in names):
            findings.append(Finding("fail", f"Messages in {queue}: {depth}.", fix))
    yield from findings or [Finding("pass", "Both dead-letter queues are empty.")]


def check_held_orders(store: Stack | StorageLocation, command_options: str) -> Iterator[Finding]:
    with store.open_table() as table:
        held = table.list_by_status_group("held", before=None, limit=_HELD_ORDER_COUNT_LIMIT)
    if held:
        count = f"{len(held)}{' or more' if len(held) == _HELD_ORDER_COUNT_LIMIT else ''}"
        fix = (
            "Resume, complete or fail each on the desk. "
            f"To list them: purvey orders list --tray held{command_options}"
        )
        yield Finding("fail", f"Held orders: {count}.", fix)
    else:
        yield Finding("pass", "No order is held.")
