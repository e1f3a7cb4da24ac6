"""Renders an order's result and proposals as a chat reply, and parses the selections that users send."""

import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from itertools import islice

from msgspec import Struct

from purvey.markets.slashx.envelopes import MAX_RESPONSE_BYTES, ORDER_ID_PATTERN, Json
from purvey.markets.slashx.field_rows import Layout, iter_rows
from purvey.supplier.chat import Chat, Media
from purvey.supplier.json_text import format_json
from purvey.supplier.markdown import escape_markdown, render_link, render_markdown, render_plain_text
from purvey.supplier.money import format_yuan
from purvey.supplier.reply import Reply
from purvey.supplier.reply_parts import Button, Card

MAX_ROWS = 5_000  # more are unreadable in a chat, and slow to render on every poll
_MAX_CONTENT_BYTES = MAX_RESPONSE_BYTES - 100_000  # leaves room for the envelope or the last frames
_PROPOSAL_OVERHEAD_BYTES = 6_000  # its title twice, its button and its link
_CARD_ROW_OVERHEAD_BYTES = 20

# A button's value matches _SELECTION_PATTERN, so it works whether SlashX reports a click or a text message.
# Users may also type the text, without the order id.
_SELECTION_PATTERN = re.compile(
    rf"(?:我?(?:选择?)?方案(?P<number>[1-9][0-9]{{0,2}})|查看最新方案)(?:\((?P<order>{ORDER_ID_PATTERN})\))?"
)
_MAX_SELECTION_CHARACTERS = 100
_MAX_FIELD_VALUE_CHARACTERS = 80
_URL = re.compile(r"https?://\S+")


class Selection(Struct, frozen=True):
    order_id: str | None  # None if the selection was typed and the history contains no order id
    proposal_index: int | None  # None requests the list of current proposals


def parse_selection(chat: Chat) -> Selection | None:
    text = chat.click.value if chat.click else chat.text
    if len(text) > _MAX_SELECTION_CHARACTERS:
        return None
    normalized = "".join(unicodedata.normalize("NFKC", text).split()).strip('。.!“”"')
    if not (match := _SELECTION_PATTERN.fullmatch(normalized)):
        return None
    assistant_texts = (turn.text for turn in reversed(chat.history) if turn.role == "assistant")
    order_ids = (
        order_match[1]
        for text in assistant_texts
        if (order_match := re.match(rf"订单 `({ORDER_ID_PATTERN})`", text))
    )
    return Selection(
        match["order"] or next(order_ids, None), int(match["number"]) - 1 if match["number"] else None
    )


def render_result(result: Json, layout: Layout, file: Media) -> Reply:
    """`result` is {"data", "parts"?}. Content that exceeds a message is replaced by a link to `file`."""
    data = {name: value for name, value in result["data"].items() if name != "proposal_id"}
    parts = _render_parts(result.get("parts") or [])
    rows = list(islice(iter_rows(layout, layout.output_indexes, data), MAX_ROWS + 1))
    if len(rows) <= MAX_ROWS:
        text = _join_blocks(parts.text, _render_data(data, rows))
        reply = Reply(text if text.strip() else "已完成。", files=parts.files)
        if _fits_response(reply):
            return reply
    download_text = f"结果较长，完整内容请下载：{render_link(file.name, file.url)}"
    reply = Reply(_join_blocks(parts.text, download_text), files=[*parts.files, file])
    return reply if _fits_response(reply) else Reply(download_text, files=[file])


def render_proposals(
    order_id: str,
    documents: Mapping[int, Json],
    layout: Layout,
    files: Mapping[int, Media],
    *,
    has_more_proposals: bool,
) -> Reply:
    """`documents` and `files` are keyed by their index in the order's proposals.

    The text alone allows a selection, because SlashX guarantees to render cards only in replayed history.
    """
    example = f"选择方案 {min(documents) + 1}"
    texts = [f"订单 `{order_id}` 有 {len(documents)} 个方案。请点按钮，或回复“{example}”。"]
    cards: list[Card] = []
    remaining_bytes, remaining_rows = _MAX_CONTENT_BYTES - _PROPOSAL_OVERHEAD_BYTES * len(documents), MAX_ROWS
    for index, document in documents.items():
        name, content = f"方案 {index + 1}", document.get("content") or {}
        summary_rows = []
        if (cents := document.get("price_cents")) is not None:
            summary_rows.append(("价格", format_yuan(cents)))
        if (days := document.get("eta_days")) is not None:
            summary_rows.append(("预计用时", f"{days} 天"))
        row_iterator = iter_rows(layout, layout.proposal_indexes, content.get("data") or {})
        rows = list(islice(row_iterator, remaining_rows + 1))
        parts_text = _render_parts(content.get("parts") or []).as_text().text  # stays under its proposal
        byte_count = len(json.dumps([parts_text, rows])) + _CARD_ROW_OVERHEAD_BYTES * len(rows)
        if byte_count > remaining_bytes or len(rows) > remaining_rows:
            rows, parts_text = [], f"内容较长，请下载：{render_link(files[index].name, files[index].url)}"
        else:
            remaining_bytes, remaining_rows = remaining_bytes - byte_count, remaining_rows - len(rows)
        select_button = Button(f"选择{name}", f"选择{name}（{order_id}）")
        meta = {"proposalId": document["proposal_id"]}
        title = document["title"]
        cards.append(
            Card(title, name, fields=summary_rows + rows, buttons=[select_button], type="proposal", meta=meta)
        )
        texts.append(
            " · ".join([f"**{name}**：{escape_markdown(title)}", *(value for _, value in summary_rows)])
        )
        texts.append(parts_text)
    refresh_buttons = [Button("查看最新方案", f"查看最新方案（{order_id}）")] if has_more_proposals else []
    return Reply(_join_blocks(*texts), cards=cards, buttons=refresh_buttons)


def _render_data(data: Json, rows: Sequence[tuple[str, str]]) -> str:
    if len(data) == 1 and isinstance(next(iter(data.values())), str):
        ((label, value),) = rows
        if label in data or "\n" in value or len(value) > _MAX_FIELD_VALUE_CHARACTERS:
            return _escape_text(value)  # the value is the entire result, so it gets no label
    return "\n".join(_render_row(label, value) for label, value in rows)


def _render_row(label: str, value: str) -> str:
    text = _escape_text(value)
    # Outside the list item, a code block needs no indentation that would alter its tabs.
    text = f"\n\n{text}\n" if text.startswith("```") else text.replace("\n", "\n  ")
    return f"- **{escape_markdown(label)}**：{text}"


def _fits_response(reply: Reply) -> bool:
    """Measured as a stream frame, the larger encoding: ASCII JSON, with the files as Markdown."""
    return len(json.dumps(render_markdown(reply))) <= _MAX_CONTENT_BYTES


def _join_blocks(*blocks: str) -> str:
    return "\n\n".join(filter(None, blocks))


def _escape_text(text: str) -> str:
    """`text` may contain customer input, so it is escaped. Only a `Markdown` part is rendered as markup."""
    return render_link(text, text) if _URL.fullmatch(text) else render_plain_text(text)


def _render_parts(parts: Sequence[Json]) -> Reply:
    """`parts` are stored in Relay's wire format."""
    texts: list[str] = []
    files: list[Media] = []
    for part in parts:
        match part:
            case {"type": "markdown", "text": str(text)}:
                texts.append(text)
            case {"type": "text", "text": str(text)}:
                texts.append(_escape_text(text))
            case {"type": "link", "url": str(url)}:
                texts.append(render_link(part.get("title") or url, url))
            case {"type": "image", "url": str(url)}:
                files.append(Media(url, part.get("alt") or "", kind="image"))
            case {"type": "image", "base64": str(data), "mime": str(mime)}:
                files.append(Media(f"data:{mime};base64,{data}", part.get("alt") or "", mime))
            case {"type": "file", "url": str(url)}:
                files.append(Media(url, part.get("name") or "", part.get("mime")))
            case _:
                json_text = format_json(part.get("value", part))
                texts.append("```json\n" + json_text.replace("`", "\\u0060") + "\n```")
    return Reply("\n\n".join(texts), files=files)
