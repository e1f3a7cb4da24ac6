"""One chat session with an agent, rendered as SlashX would render it."""

import time
from collections.abc import Callable
from pathlib import Path
from secrets import token_hex

import httpx

from purvey.engine.secrets import SLASHX_BOT_TOKEN, SLASHX_SIGNING_SECRET
from purvey.testing.fake_relay.json_types import Json
from purvey.testing.fake_slashx import FakeSlashX, Run
from purvey.testing.media import MediaSource, is_url
from purvey_cli.customer.order_session import StalledOrderMonitor
from purvey_cli.errors import SEE_LOG_HINT, CliError, UnreachableError, create_unknown_name_error
from purvey_cli.files import read_bytes
from purvey_cli.output import escape_control_characters, get_console, print_status
from purvey_cli.target import Target


def create_fake_slashx(
    target: Target, client: httpx.Client, agent: str, *, user: str = "", stream: bool = True
) -> FakeSlashX:
    has_signing_secret = bool(target.get_secret_values(SLASHX_SIGNING_SECRET))
    return FakeSlashX(
        client,
        target.get_agent_url(agent),
        token=target.require_secret(SLASHX_BOT_TOKEN)
        if target.get_secret_values(SLASHX_BOT_TOKEN) or not has_signing_secret
        else None,
        signing_secret=target.require_secret(SLASHX_SIGNING_SECRET) if has_signing_secret else None,
        user=user,
        stream=stream,
        callback_url=f"{target.dev.fake_slashx_url}/{token_hex(16)}" if target.dev else None,
    )


class ChatSession:
    """With `quiet`, responses go to stderr, so that stdout holds only the --json document."""

    def __init__(
        self,
        target: Target,
        slashx: FakeSlashX,
        *,
        cancel_after: float | None,
        timeout_seconds: float,
        quiet: bool,
    ) -> None:
        self.turns: list[Json] = []
        self._target = target
        self._slashx = slashx
        self._cancel_after = cancel_after
        self._timeout_seconds = timeout_seconds
        self._console = get_console(stderr=quiet)
        self._buttons: list[Json] = []
        self._media: Json = {}

    def attach_media(self, images: list[str], files: list[str]) -> None:
        """Send these paths or URLs with the next message."""
        self._media = {"images": list(map(_load_media, images)), "files": list(map(_load_media, files))}

    def send_message(self, text: str) -> None:
        media, self._media = self._media, {}
        self._run_turn(text, lambda **options: self._slashx.say(text, **media, **options))

    def click_button(self, choice: str) -> None:
        """`choice` is the label or the 1-based number of a button in the last response."""
        labels = [button["label"] for button in self._buttons]
        numbers = [str(number) for number in range(1, len(labels) + 1)]
        if choice not in (*labels, *numbers):
            raise create_unknown_name_error("button", choice, labels)
        button = self._buttons[(labels if choice in labels else numbers).index(choice)]
        print_status(f"Clicked {button['label']}")
        self._run_turn(button["label"], lambda **options: self._slashx.click(button, **options))

    def _run_turn(self, user_text: str, send: Callable[..., Run]) -> None:
        started_at, received_chunks = time.monotonic(), []

        def print_chunk(chunk: str) -> None:
            received_chunks.append({"text": chunk, "ms": round((time.monotonic() - started_at) * 1000)})
            self._console.print(escape_control_characters(chunk), end="")

        run = send(
            on_text=print_chunk,
            on_progress=lambda fraction: print_status(f"Progress: {fraction:.0%}"),
            wait=False,
        )
        if run.status == "running":
            print_status("Accepted as a long run")
            self._wait_for_run(run, started_at)
        if run.pieces:
            self._console.print()
        _raise_if_agent_not_reached(run, self._slashx.endpoint)
        self._buttons = run.buttons
        self._print_rich_content(run)
        _print_outcome(run)
        self.turns.append({"said": user_text, "pieces": received_chunks, **_serialize_run(run)})

    def _wait_for_run(self, run: Run, started_at: float) -> None:
        last_poll_at, cancel_after = started_at, self._cancel_after
        monitor = StalledOrderMonitor(self._target, run.order_id)
        while run.status == "running" and (now := time.monotonic()) - started_at < self._timeout_seconds:
            monitor.check_if_due()
            if cancel_after is not None and now - started_at >= cancel_after:
                cancel_after = None
                if run.cancel().status == "running":
                    print_status("Too late to cancel", "yellow")
            elif now - last_poll_at >= run.poll_seconds:
                last_poll_at = now
                run.poll()
            elif callback_url := self._slashx.callback_url:
                response = self._slashx.client.get(callback_url)
                if response.status_code == 200:
                    self._slashx.receive_callback(response.headers, response.content)
            time.sleep(0.1)

    def _print_rich_content(self, run: Run) -> None:
        lines = [f"Title: {run.title}"] if run.title else []
        for card in run.cards:
            lines.append(
                " ".join(["[card]", *filter(None, map(card.get, ("title", "subtitle", "imageUrl")))])
            )
            lines += [f"  {field['label']}: {field['value']}" for field in card.get("fields") or []]
        lines += [f"[file] {file.get('fileName', '')} {file['url']}" for file in run.files]
        for number, citation in enumerate(run.citations, 1):
            lines.append(f"[{citation.get('index', number)}] {citation['title']} {citation.get('url', '')}")
        lines += [f"({n}) {button['label']}: {button['value']}" for n, button in enumerate(run.buttons, 1)]
        for line in lines:
            self._console.print(escape_control_characters(line.rstrip()), style="cyan")


def _load_media(source: str) -> MediaSource:
    return source if is_url(source) else (Path(source).name, read_bytes(Path(source)))


def _raise_if_agent_not_reached(run: Run, endpoint: str) -> None:
    """Network, authentication and routing errors are CLI errors, not results of the agent."""
    if run.error_code == "NETWORK_ERROR":
        raise UnreachableError(
            f"No response from {endpoint}.", "Check the address, and that Purvey is running."
        )
    if run.error_code in ("HTTP_401", "HTTP_403", "HTTP_404"):
        raise CliError(
            f"{endpoint} returned HTTP {run.http_status}: {run.error_message}",
            f"Check the address, the agent's name and {SLASHX_BOT_TOKEN}.",
        )


def _print_outcome(run: Run) -> None:
    for violation in run.protocol_violations:
        print_status(f"Protocol violation: {violation}", "yellow")
    if run.status == "running":
        print_status("Still running. Nothing is billed until it ends.", "yellow")
    elif not run.charged:
        reason = ": ".join(filter(None, [run.error_code, run.error_message]))
        print_status(f"{run.status.capitalize()}{f' ({reason})' if reason else ''}. Billed: nothing.", "red")
        if run.error_code == "INTERNAL_ERROR":
            print_status(SEE_LOG_HINT, None)
    else:
        delivery_mode = f"Streamed in {len(run.pieces)} chunks" if run.streamed else "Sent whole"
        tokens = ", or {} input and {} output tokens".format(*run.charged_tokens)
        callback_suffix = ", in a callback" if run.called_back else ""
        print_status(
            f"{delivery_mode}{callback_suffix}. Billed: one run{tokens if any(run.charged_tokens) else ''}."
        )


def _serialize_run(run: Run) -> Json:
    names = ("status", "text", "streamed", "called_back", "title", "cards", "buttons", "citations", "files")
    error = {"code": run.error_code, "message": run.error_message} if run.error_code else None
    input_tokens, output_tokens = run.charged_tokens
    billed = {"run": run.charged, "input_tokens": input_tokens, "output_tokens": output_tokens}
    return {name: getattr(run, name) for name in names} | {
        "error": error,
        "billed": billed,
        "faults": run.protocol_violations,
    }
