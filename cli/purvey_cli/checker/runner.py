"""Runs the checks in sequence, skips those whose precondition failed, and ends with whole-run checks."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import httpx

from purvey.testing.fake_relay.addresses import is_loopback
from purvey.testing.fake_relay.client import FakeRelay
from purvey.testing.fake_relay.json_types import Issue
from purvey.testing.fake_relay.order import CallbackOutcome
from purvey_cli.checker import endpoint_checks
from purvey_cli.checker.actions import check_actions
from purvey_cli.checker.manifest import filter_errors, find_policy_issues, find_schema_issues
from purvey_cli.checker.report import CHECKS, Report
from purvey_cli.checker.session import CheckOptions, CheckSession

LATE_CALLBACK_WAIT_SECONDS = 2
LATENCY_WARNING_MS = 3000
FAILING_OUTCOMES_BY_CHECK: dict[str, tuple[CallbackOutcome, ...]] = {
    "callback.signature": ("bad signature",),
    "callback.schema": ("invalid", "path mismatch"),
    "callback.dedupe": ("changed duplicate",),
    "callback.terminal": ("after final",),
    "callback.state": ("wrong state",),
}
_CHECKS_AFTER_PING = [
    *(id for id in CHECKS if id.startswith("auth.")),
    "envelope.unknown_type",
    "envelope.forward_compat",
]


def run_checks(
    options: CheckOptions, report: Report, connect: Callable[[], AbstractContextManager[FakeRelay]]
) -> None:
    """Append results to `report`. `connect` is called only after `report.endpoint` passes validation."""
    manifest_usable = _check_manifest(options, report)
    if not _check_address(options, report):
        _skip_checks(report, ["ping", *_CHECKS_AFTER_PING, "actions"], "nothing is sent to this address")
        return
    with connect() as relay:
        session = CheckSession(options, relay, report, options.account)
        if not endpoint_checks.check_ping(session):
            _skip_checks(report, [*_CHECKS_AFTER_PING, "actions"], "the endpoint does not reply")
            return
        endpoint_checks.check_signatures(session)
        endpoint_checks.check_envelopes(session)
        if manifest_usable:
            if needs_binding(options.manifest):
                endpoint_checks.check_binding(session)
            check_actions(session)
        else:
            _skip_checks(report, ["actions"], "the manifest has errors")
        check_callbacks(session)
        check_latency(session)
        check_extra_fields(session)


def get_declared_endpoint(manifest: object) -> str:
    match manifest:
        case {"endpoint": {"url": str(url)}}:
            return url
    return ""


def needs_binding(manifest: object) -> bool:
    match manifest:
        case {"supplier": {"user_binding": "token"}}:
            return True
    return False


def _check_manifest(options: CheckOptions, report: Report) -> bool:
    issues = find_schema_issues(options.manifest)
    _report_issues(report, "manifest.schema", issues)
    if filter_errors(issues):
        _skip_checks(report, ["manifest.policy"], "the manifest has errors")
        return False
    issues = [
        issue
        for issue in find_policy_issues(options.manifest)
        if not (options.allow_zero_fee and issue.rule == "P-FEE-0")
    ]
    _report_issues(report, "manifest.policy", issues)
    return True


def _report_issues(report: Report, id: str, issues: list[Issue]) -> None:
    report.add_result(id, "fail" if filter_errors(issues) else "warn" if issues else "pass", issues=issues)


def _check_address(options: CheckOptions, report: Report) -> bool:
    """Returns whether requests may be sent."""
    url = report.endpoint
    if not (scheme := get_usable_scheme(url)):
        report.add_result(
            "transport.endpoint", "fail", f"{url!r} is not an http(s) URL; set one with --endpoint"
        )
        return False
    if scheme == "https":
        report.add_result("transport.https", "pass")
    elif options.require_https:
        report.add_result("transport.https", "fail", "the address is plain HTTP")
        return False
    else:
        detail = "allowed on loopback, but Relay needs HTTPS" if is_loopback(url) else "Relay needs HTTPS"
        report.add_result("transport.https", "warn", detail)
    declared = get_declared_endpoint(options.manifest)
    if options.compare_endpoint and declared and declared != url:
        report.add_result("transport.endpoint_match", "warn", f"the manifest declares {declared}")
    return True


def get_usable_scheme(url: str) -> str | None:
    try:
        parsed = httpx.URL(url)
        parsed.host.encode("idna")  # Rejects empty and overlong labels, as the DNS resolver would.
    except (httpx.InvalidURL, UnicodeError):
        return None
    usable = parsed.scheme in ("http", "https") and parsed.host and 0 <= (parsed.port or 0) < 2**16
    return parsed.scheme if usable else None


def _skip_checks(report: Report, ids: list[str], reason: str) -> None:
    for id in ids:
        report.add_result(id, "skip", reason)


def check_callbacks(session: CheckSession) -> None:
    report, orders = session.report, session.accepted_orders
    if not orders:
        return
    if session.relay.receiver is None:
        report.add_result("callback.receiver", "skip", "no receiver was started (--callback-port)")
        return
    session.relay.endpoint.clock.sleep(min(LATE_CALLBACK_WAIT_SECONDS, session.options.poll_interval_seconds))
    if not (total := sum(order.outcome_counts.total() for order in orders)):
        report.add_result(
            "callback.received",
            "warn",
            "none was received; point the supplier's callback base at the receiver",
        )
        return
    report.add_result("callback.received", "pass", f"{total} received")
    for id, outcomes in FAILING_OUTCOMES_BY_CHECK.items():
        count = sum(order.outcome_counts[outcome] for order in orders for outcome in outcomes)
        examples = [
            str(callback)
            for order in orders
            for callback in order.callbacks
            if callback.result.outcome in outcomes
        ]
        if count:
            report.add_result(
                id, "fail", "; ".join([f"{count} of {total} callbacks failed this check", *examples[:3]])
            )
        else:
            report.add_result(id, "pass")


def check_latency(session: CheckSession) -> None:
    timings = session.relay.endpoint.timings
    slowest, duration_ms = max(timings, key=lambda timing: timing[1])
    detail = f"the slowest of {len(timings)} requests was {slowest}"
    session.report.add_result(
        "transport.latency", "warn" if duration_ms > LATENCY_WARNING_MS else "pass", detail, duration_ms
    )


def check_extra_fields(session: CheckSession) -> None:
    session.report.add_result(
        "envelope.extra_fields",
        "warn" if session.extra_field_issues else "pass",
        issues=session.extra_field_issues,
    )
