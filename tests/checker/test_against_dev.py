"""`purvey check` with no options, against the example supplier under `purvey dev`."""

from tests.checker.assertions import assert_example_passes_checks


def test_the_example_passes_every_check_that_applies(dev):
    assert_example_passes_checks(dev.json("check"))


def test_an_agent_is_checked_by_its_name(dev):
    report = dev.json("check", "--slashx", "echo")

    assert report["endpoint"] == f"{dev.url}/slashx/echo"
    assert report["summary"]["pass"] >= 6


def test_wrong_secret_still_produces_complete_report(dev):
    process = dev.purvey("check", "--secret", "whsec_wrong")

    assert process.returncode == 1
    assert "fail  invoke.find_vendor" in process.stdout
