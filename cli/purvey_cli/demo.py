"""`make demo`: runs and verifies five scenarios with the real commands against `purvey dev`."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx

from purvey_cli.dev.child_process import PURVEY_COMMAND, spawn_dev_server
from purvey_cli.errors import CliError, CommandFailedError, ExitCode
from purvey_cli.output import print_error, print_status

DEMO_SERVICE_PATH = Path(__file__).with_name("demo_service.py")
ARTICLE = ("publish_article", "title=秋季新品", "body=桂花乌龙上市了。")
_TIMEOUT = ("--timeout", "90")

type CommandRunner = Callable[..., Any]


def publish_article(run_purvey: CommandRunner) -> str:
    """An article is published"""
    url = run_purvey("order", *ARTICLE)["output"]["data"]["article_url"]
    page = httpx.get(url, follow_redirects=True, trust_env=False, timeout=30)
    _require_condition("桂花乌龙上市了。" in page.text, f"{url} does not show the article.")
    return f"The article is at {url}, and that page shows its text."


def select_proposal(run_purvey: CommandRunner) -> str:
    """A vendor is chosen from quotes"""
    order = run_purvey("order", "find_vendor", "service=翻译", "--choose", "cheapest")
    quotes, contact = order["proposals"], order["output"]["data"]
    cheapest = min(quotes, key=lambda quote: quote["price_cents"])
    _require_condition(len(quotes) > 1, "Expected at least 2 proposals.")
    _require_condition(
        contact["proposal_id"] == cheapest["proposal_id"], "The output is not for the selected proposal."
    )
    return f"Of {len(quotes)} quotes the cheapest was chosen: {contact['vendor']}, {contact['phone']}."


def cancel_order(run_purvey: CommandRunner) -> str:
    """A customer cancels"""
    order = run_purvey("order", "find_vendor", "service=设计", "--cancel-after", "1")
    stored = run_purvey("orders", "show", order["order_id"], quietly=True)
    _require_condition(order["status"] == stored["state"] == "cancelled", "The order was not cancelled.")
    return "Relay and the supplier both have the order as cancelled."


def retry_callback(run_purvey: CommandRunner) -> str:
    """A callback fails and is sent again"""
    callbacks = run_purvey("order", *ARTICLE, "--fail-callbacks", "1")["callbacks"]
    _require_condition(
        [callback["answered"] for callback in callbacks] == [503, 200], "Expected statuses 503, 200."
    )
    _require_condition(
        callbacks[0]["event_id"] == callbacks[1]["event_id"], "The retry has a different event_id."
    )
    return "Relay returned 503 for the first attempt, and accepted the same event on the second."


def stream_chat(run_purvey: CommandRunner) -> str:
    """A chat response is streamed"""
    chunks = run_purvey("chat", "typist", "你好")["turns"][0]["pieces"]
    span_ms = chunks[-1]["ms"] - chunks[0]["ms"]
    _require_condition(len(chunks) > 3 and span_ms > 300, "The response was not streamed.")
    return f"{len(chunks)} chunks arrived over {span_ms / 1000:.1f} s."


SCENARIOS = (publish_article, select_proposal, cancel_order, retry_callback, stream_chat)


def _require_condition(condition: bool, error_message: str) -> None:
    if not condition:
        raise CommandFailedError(error_message)


def run_scenarios(directory: Path, environ: dict[str, str]) -> None:
    """Run every scenario against the `purvey dev` that is running in `directory`."""

    def run_purvey(*arguments: str, quietly: bool = False) -> Any:
        if not quietly:
            print_status(f"$ purvey {' '.join(arguments)}", "bold")
        command = [*PURVEY_COMMAND, *arguments, "--json", *(() if quietly else _TIMEOUT)]
        result = subprocess.run(command, cwd=directory, env=environ, stdout=subprocess.PIPE)
        _require_condition(result.returncode == 0, f"The command failed: {result.stdout.decode()}")
        return json.loads(result.stdout)

    for number, scenario in enumerate(SCENARIOS, 1):
        print_status(f"\n{number}. {scenario.__doc__}", "bold magenta")
        print_status(f"OK. {scenario(run_purvey)}", "green")


def main() -> int:
    # The user's own settings could send the demo's callbacks elsewhere.
    excluded_prefixes = ("RELAY_", "SLASHX_", "PURVEY_", "MODEL_")
    environ = {name: value for name, value in os.environ.items() if not name.startswith(excluded_prefixes)}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print_status("Starting `purvey dev`: the embedded server, and a fake Relay and SlashX.", None)
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
            directory = Path(temporary_directory)
            with spawn_dev_server(
                directory, ["--app", str(DEMO_SERVICE_PATH)], environ, directory / "dev.log"
            ) as dev:
                try:
                    run_scenarios(directory, environ)
                except CommandFailedError:
                    print_status(dev.log)
                    raise
    except CliError as error:
        print_error(error)
        return ExitCode.FAILED
    except KeyboardInterrupt:
        return ExitCode.INTERRUPTED
    print_status("\nAll five scenarios passed. To try your own, run: .venv/bin/purvey dev", "bold green")
    return ExitCode.OK


if __name__ == "__main__":
    sys.exit(main())
