"""Console output. Results go to stdout; progress and errors go to stderr.

Everything is printed as plain text: markup and terminal escapes in order or chat data are not interpreted.
"""

import io
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING

from purvey_cli.errors import CliError

if TYPE_CHECKING:
    from rich.console import Console

STATUS_STYLES = {"pass": "green", "warn": "yellow", "fail": "bold red", "skip": "dim"}
# C0 and C1 controls except tab and newline, line separators, and the characters that reorder text (bidi).
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")


def set_encodings() -> None:
    """A terminal keeps its encoding, which may be GBK. A pipe or a file gets UTF-8, on Windows too."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="replace")


@cache
def get_console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def escape_control_characters(text: object) -> str:
    """Write each as a JSON escape, so that escaping a JSON document keeps its value."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", str(text).replace("\r\n", "\n"))


def print_result(text: object = "", style: str | None = None, *, end: str = "\n") -> None:
    get_console().print(escape_control_characters(text), style=style, end=end)


def print_status(text: object = "", style: str | None = "dim") -> None:
    get_console(stderr=True).print(escape_control_characters(text), style=style)


def print_json(document: object) -> None:
    """Print `document`, which must be the only stdout output of a command run with --json."""
    text = json.dumps(document, ensure_ascii=False, indent=2, default=str)
    sys.stdout.write(escape_control_characters(text) + "\n")
    sys.stdout.flush()


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(header, overflow="fold") for header in headers), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(escape_control_characters(cell)) for cell in row))
    # In a pipe, a row stays on one line.
    console = get_console()
    options = console.options if console.is_terminal else console.options.update(width=10_000)
    for line in console.render_lines(table, options, pad=False):
        console.print(Text.assemble(*((segment.text, segment.style or "") for segment in line)))


@contextmanager
def show_spinner(label: str) -> Iterator[None]:
    """Show a spinner with `label` while the block runs, if stderr is a terminal."""
    from rich.text import Text

    if not get_console(stderr=True).is_terminal:
        yield
        return
    from rich.live import Live
    from rich.spinner import Spinner

    spinner = Spinner("line", Text(escape_control_characters(label)))
    with Live(spinner, console=get_console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()):
        yield


def format_timestamp(timestamp: float, pattern: str = "%m-%d %H:%M") -> str:
    """In China time, as on the desk."""
    from purvey.orders.limits import CHINA_TIMEZONE

    return datetime.fromtimestamp(timestamp, CHINA_TIMEZONE).strftime(pattern)


def format_status_counts(counts: Mapping[str, int]) -> str:
    return "{pass} passed, {fail} failed, {warn} warned, {skip} skipped".format_map(counts)


def print_addresses(rows: Iterable[tuple[str, str]]) -> None:
    """Print (label, URL) rows without wrapping, so that each URL can be copied."""
    for label, address in rows:
        print_result(f"  {label:<11}{address}")


def print_warning(error: CliError) -> None:
    print_status(f"{error.message} {error.next_step}", "yellow")


def print_error(error: CliError) -> None:
    print_status(f"Error: {error.message}", "bold red")
    if error.next_step:
        print_status(error.next_step, None)
