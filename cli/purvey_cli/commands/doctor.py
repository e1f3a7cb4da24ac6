"""`purvey doctor`: diagnose a stack or a server."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from textwrap import indent

import typer

from purvey_cli.commands.options import ApiOrDatabaseOptions, AppFile, AsJson, expand_deployment_options
from purvey_cli.errors import ExitCode
from purvey_cli.output import (
    STATUS_STYLES,
    format_status_counts,
    print_addresses,
    print_json,
    print_result,
    print_status,
    show_spinner,
)

_DETAIL_INDENT = " " * 20


@expand_deployment_options
def command(deployment: ApiOrDatabaseOptions, app: AppFile = None, as_json: AsJson = False) -> None:
    """Check a stack or a server, and say how to fix what is wrong.

    It places no order and runs none of your actions or agents. The manifest and rehearsals are judged from
    the code in this directory, so deploy first.
    """
    from purvey_cli.doctor import code
    from purvey_cli.doctor.runner import build_checks, run_check
    from purvey_cli.target import find_target

    with show_spinner("Finding the deployment"):
        target = find_target(deployment)
    print_status(f"Checking {target.url}")
    all_findings = []
    supplier, code_findings = code.load_and_check_app(app or (Path(target.dev.app) if target.dev else None))
    for name, check in build_checks(target, supplier, code_findings).items():
        with show_spinner(f"Checking {name}"):
            findings = list(run_check(check))
        all_findings += [{"check": name, **asdict(finding)} for finding in findings]
        for finding in [] if as_json else findings:
            print_result(finding.status, STATUS_STYLES[finding.status], end="  ")
            print_result(f"{name:<14}{indent(finding.detail, _DETAIL_INDENT).lstrip()}")
            if finding.fix:
                print_result(indent(finding.fix, _DETAIL_INDENT), "cyan")
    counts = Counter(finding["status"] for finding in all_findings)
    endpoint_addresses = target.list_addresses(supplier.agents if supplier else ["AGENT"])
    if as_json:
        address_entries = [{"for": label, "url": address} for label, address in endpoint_addresses]
        print_json(
            {
                "url": target.url,
                "ok": not counts["fail"],
                "findings": all_findings,
                "addresses": address_entries,
            }
        )
    else:
        if not target.dev:  # `sam deploy` breaks them across lines
            print_result("\nAddresses to paste:")
            print_addresses(endpoint_addresses)
        print_result(f"\n{format_status_counts(counts)}")
    if counts["fail"]:
        raise typer.Exit(ExitCode.FAILED)
