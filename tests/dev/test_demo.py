import subprocess
import sys

import pytest

from purvey_cli import demo
from purvey_cli.errors import CommandFailedError

QUOTES = [{"proposal_id": "v1", "price_cents": 1}, {"proposal_id": "v2", "price_cents": 2}]


def test_demo_runs_all_five_scenarios_from_any_directory(tmp_path):
    result = subprocess.run(
        [sys.executable, "-m", "purvey_cli.demo"], cwd=tmp_path, capture_output=True, encoding="utf-8"
    )
    assert (result.returncode, result.stderr.count("\nOK. ")) == (0, 5), result.stderr


@pytest.mark.parametrize(
    ("scenario", "command_output"),
    [
        (demo.select_proposal, {"proposals": QUOTES, "output": {"data": {"proposal_id": "v2"}}}),
        (demo.cancel_order, {"order_id": "ord_1", "status": "cancelled", "state": "working"}),
        (demo.retry_callback, {"callbacks": [{"answered": 200, "event_id": "1"}]}),
        (demo.stream_chat, {"turns": [{"pieces": [{"ms": 900}] * 20}]}),
    ],
)
def test_scenario_fails_on_unexpected_command_output(scenario, command_output):
    with pytest.raises(CommandFailedError):
        scenario(lambda *_, **__: command_output)


def test_publish_scenario_fails_if_article_is_not_served(dev):
    with pytest.raises(CommandFailedError):
        demo.publish_article(lambda *_: {"output": {"data": {"article_url": f"{dev.url}/files/{'0' * 32}"}}})
