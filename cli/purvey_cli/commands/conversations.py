"""`purvey conversations`: answers transferred chats through the API."""

from typing import Annotated, Any

import typer

from purvey_cli.commands.options import ApiOptions, AsJson, expand_deployment_options
from purvey_cli.commands.orders.client import OrderApiClient
from purvey_cli.output import format_timestamp, print_json, print_result, print_status, print_table

command = typer.Typer(
    help="Answer chats that were transferred to an operator. A stack or server needs PURVEY_OPERATOR_KEY.",
    no_args_is_help=True,
)
ConversationId = Annotated[str, typer.Argument(metavar="CONVERSATION", help="The conversation's id.")]


@command.command("list")
@expand_deployment_options
def list_conversations(
    deployment: ApiOptions,
    include_released: Annotated[bool, typer.Option("--all", help="Include released conversations.")] = False,
    limit: Annotated[int, typer.Option(min=1, max=100, help="Maximum number of conversations.")] = 20,
    before: Annotated[str | None, typer.Option(help="The `next` cursor of an earlier list.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the open conversations, most recently transferred first."""
    parameters = {
        "include_released": include_released,
        "limit": limit,
        **({"before": before} if before else {}),
    }
    page = OrderApiClient(as_json, deployment, "conversations").send_request("GET", "", params=parameters)
    if as_json:
        print_json(page)
        return
    rows = [
        (
            line["id"],
            line["status"],
            format_timestamp(line["active_at"]),
            line["customer_id"],
            line["preview"],
        )
        for line in page["conversations"]
    ]
    if rows:
        print_table(["Conversation", "Status", "Active (UTC+8)", "Customer id", "Last message"], rows)
    else:
        print_result("There is no conversation." if include_released else "No conversation is open.")
    if page["next"]:
        print_status(f"There are more. Add: --before {page['next']}")


@command.command("show")
@expand_deployment_options
def show_conversation(
    deployment: ApiOptions,
    conversation_id: ConversationId,
    before: Annotated[int | None, typer.Option(min=1, help="Show the messages before this number.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show a conversation's latest 100 messages."""
    client = OrderApiClient(as_json, deployment, "conversations")
    view = client.send_request(
        "GET", client.build_path(conversation_id), params={"before": before} if before else {}
    )
    if as_json:
        print_json(view)
        return
    print_result(f"{view['id']}: {view['customer_id']} with {view['agent']}, {view['status']}")
    for message in view["messages"]:
        sender = (message["operator"] or message["role"]) + " (pending)" * message["is_pending"]
        files = "".join(f" [{file['url'] or file['name'] or 'file'}]" for file in message["attachments"])
        print_result(f"{message['number']:>4}  {sender}: {message['text']}{files}")
    if view["next"]:
        print_status(f"There are earlier messages. Add: --before {view['next']}")


@command.command("reply")
@expand_deployment_options
def send_reply(
    deployment: ApiOptions,
    conversation_id: ConversationId,
    text: Annotated[str, typer.Argument(help="The reply, in Markdown.")],
    reply_id: Annotated[
        str | None, typer.Option("--id", help="Send the same text again under a new id, such as 2.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Answer the customer's waiting turn, or else open their next one. A repeat is not sent twice."""
    client = OrderApiClient(as_json, deployment, "conversations")
    view = client.send_request(
        "POST", f"{client.build_path(conversation_id)}/reply", json={"text": text, "id": reply_id}
    )
    is_next_turn = not view["is_turn_waiting"] and any(message["is_pending"] for message in view["messages"])
    _print_outcome(view, as_json, "Stored. It opens the customer's next turn." if is_next_turn else "Sent.")


@command.command("release")
@expand_deployment_options
def release_conversation(
    deployment: ApiOptions,
    conversation_id: ConversationId,
    last_number: Annotated[
        int | None, typer.Option(min=0, help="Refuse if the customer has written after this message.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Return the conversation to the agent."""
    client = OrderApiClient(as_json, deployment, "conversations")
    view = client.send_request(
        "POST", f"{client.build_path(conversation_id)}/release", json={"last_number": last_number}
    )
    _print_outcome(view, as_json, "Released. The agent answers the next message.")


def _print_outcome(view: dict[str, Any], as_json: bool, text: str) -> None:
    if as_json:
        print_json(view)
    else:
        print_result(text)
