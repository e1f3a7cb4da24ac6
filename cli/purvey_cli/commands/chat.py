"""`purvey chat`: simulate SlashX and its user."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from purvey_cli.commands.options import ApiOptions, AsJson, create_seconds_option, expand_deployment_options
from purvey_cli.errors import CliError, ExitCode, create_unknown_name_error, normalize_homoglyphs
from purvey_cli.files import STDIN, read_text
from purvey_cli.output import print_error, print_json, print_result, print_status

if TYPE_CHECKING:
    from purvey_cli.customer.chat_session import ChatSession


@expand_deployment_options
def command(
    deployment: ApiOptions,
    agent: Annotated[str | None, typer.Argument(help="Leave it out to list the agents.")] = None,
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MESSAGE]...", help="Leave it out to hold a conversation, a line a message."),
    ] = None,
    click: Annotated[
        list[str] | None,
        typer.Option(metavar="BUTTON", help="Then press this button, by label or number. May be repeated."),
    ] = None,
    images: Annotated[
        list[str] | None,
        typer.Option("--image", metavar="FILE|URL", help="Send it with the first message. May be repeated."),
    ] = None,
    files: Annotated[
        list[str] | None,
        typer.Option("--file", metavar="FILE|URL", help="As --image, for a document, audio or video."),
    ] = None,
    stream: Annotated[bool, typer.Option(help="Whether this client accepts a streamed response.")] = True,
    user: Annotated[str, typer.Option(metavar="ID", help="The user's id at SlashX.")] = "pretend-user",
    cancel_after: Annotated[
        float | None, create_seconds_option("Cancel a long run after this long. 0 is at once.")
    ] = None,
    timeout: Annotated[float, create_seconds_option("Stop following a long run after this long.")] = 600,
    as_json: AsJson = False,
) -> None:
    """Talk to an agent as SlashX would, and see what is billed.

    For example: `purvey chat echo 你好`. SlashX has no test orders, so the agent really runs.
    """
    from purvey_cli.customer.chat_session import ChatSession, create_fake_slashx
    from purvey_cli.target import find_target

    target = find_target(deployment)
    if agent is None:
        if (catalog := target.load_catalog()) is None:
            raise CliError("No agent was named.", "Run: purvey chat AGENT MESSAGE")
        if as_json:
            print_json({"agents": catalog.agents})
        else:
            print_result("\n".join(catalog.agents))
        return
    if target.dev and agent not in target.dev.catalog.agents:
        raise create_unknown_name_error("agent", agent, target.dev.catalog.agents)

    with target.open_http_client() as client:
        slashx = create_fake_slashx(target, client, agent, user=user, stream=stream)
        session = ChatSession(
            target, slashx, cancel_after=cancel_after, timeout_seconds=timeout, quiet=as_json
        )
        session.attach_media(images or [], files or [])
        if words:
            session.send_message(" ".join(words))
        elif sys.stdin.isatty():
            _run_interactive_chat(session)
        else:
            lines = [line.strip() for line in read_text(STDIN).split("\n") if line.strip()]
            if not (lines or images or files):
                raise CliError("There is no message to send.", f"Run: purvey chat {agent} 你好")
            for line in lines or [""]:
                _handle_line(session, line)
        for choice in click or []:
            session.click_button(choice)
    if as_json:
        print_json({"agent": agent, "turns": session.turns})
    expected_status = "success" if cancel_after is None else "cancelled"
    if any(turn["status"] != expected_status for turn in session.turns):
        raise typer.Exit(ExitCode.FAILED)


def _handle_line(session: "ChatSession", line: str) -> None:
    if line.startswith(("/", "／", "、")) and line[1:].isdecimal():  # a Chinese input method types 、 for /
        session.click_button(normalize_homoglyphs(line[1:]))
    else:
        session.send_message(line)


def _run_interactive_chat(session: "ChatSession") -> None:
    print_status("Type a message, or /1 to press the first button. Ctrl-C leaves.")
    while True:
        try:
            _handle_line(session, typer.prompt("You", err=True).strip())
        except typer.Abort:
            print_status()
            return
        except CliError as error:
            print_error(error)
