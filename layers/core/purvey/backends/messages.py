"""Builds backend messages and session keys from a chat, and parses token usage."""

import re
from hashlib import sha256
from itertools import groupby
from secrets import token_hex
from typing import Any

from purvey.supplier.chat import Chat
from purvey.supplier.errors import Fail
from purvey.supplier.reply_parts import Usage

_HEADER_SAFE_ID = re.compile(r"[A-Za-z0-9_-]{1,100}")


def build_session_key(kind: str, id: str) -> str:
    """Return a header-safe key for any `id`. An empty `id` gets a random key, so no session is shared."""
    if not _HEADER_SAFE_ID.fullmatch(id):
        id = sha256(id.encode(errors="surrogatepass")).hexdigest() if id else token_hex(16)
    return f"{kind}:{id}"


def build_conversation_key(chat: Chat) -> str:
    return build_session_key("slashx", chat.conversation_id)


def build_user_message(chat: Chat) -> str:
    """Return the user's text, preceded by any quoted messages."""
    quoted = ["> " + (quote.excerpt or quote.text).replace("\n", "\n> ") for quote in chat.quotes]
    if not (message := join_paragraphs(*quoted, chat.text)).strip():
        raise Fail("请输入文字。这个服务只能处理文字消息。", "invalid_input")
    return message


def build_messages(
    chat: Chat, rounds: int | None, content: str | list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Return `rounds` of history and the new `content`. Many templates require user, assistant, user, ..."""
    turns = [turn for turn in chat.history if turn.role in ("user", "assistant") and turn.text.strip()]
    messages: list[dict[str, Any]] = [
        {"role": role, "content": join_paragraphs(*(turn.text for turn in group))}
        for role, group in groupby(turns if rounds != 0 else [], lambda turn: turn.role)
    ]
    if messages and messages[0]["role"] == "assistant":
        del messages[0]
    if messages and messages[-1]["role"] == "user":
        unanswered_text = messages.pop()["content"]
        content = (
            join_paragraphs(unanswered_text, content)
            if isinstance(content, str)
            else [{"type": "text", "text": unanswered_text}, *content]
        )
    return [*(messages[-2 * rounds :] if rounds else messages), {"role": "user", "content": content}]


def join_paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def parse_usage(prompt: Any, completion: Any, total: Any, model: str | None = None) -> Usage | None:
    """Return None for all-zero counts: servers that do not count tokens send zeros."""
    prompt, completion, total = (
        count if type(count) is int and count >= 0 else None for count in (prompt, completion, total)
    )
    if not (prompt or completion):
        return Usage(total_tokens=total, model=model) if total else None
    return Usage(prompt, completion, total or None, model)
