"""What `purvey check` must report for the example supplier, on every host."""


def assert_example_passes_checks(report):
    """`report` is the command's JSON output. Loopback has no HTTPS, and latency depends on the machine."""
    not_passed = {row["id"]: row["status"] for row in report["checks"] if row["status"] != "pass"}
    assert not_passed.pop("transport.latency", "warn") == "warn"
    assert not_passed == {"transport.https": "warn"}, [
        row for row in report["checks"] if row["id"] in not_passed
    ]
    assert len(report["checks"]) >= 40
