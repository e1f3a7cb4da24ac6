"""`slashx.response.v1`: every envelope that Purvey sends."""

import json
import re
from typing import Any

import msgspec
from msgspec import Struct

from purvey.engine.ports import HttpReply
from purvey.orders.record import ERASED_MESSAGE
from purvey.supplier.chat import Media
from purvey.supplier.reply import Reply
from purvey.supplier.reply_parts import MEDIA_FIELDS, Aside, Button, Card, ChatFail, Usage

type Json = dict[str, Any]

# SlashX's "4 MB" limit, taken as decimal megabytes (the lower value). It includes SSE framing.
MAX_RESPONSE_BYTES = 4_000_000
MAX_ERROR_CHARACTERS = 2_000
ORDER_ID_PATTERN = "sx_[0-9a-f]{32}"  # an order's externalRunId
_JSON_HEADERS = {"content-type": "application/json; charset=utf-8", "cache-control": "no-store"}

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


class CorrelationIds(Struct, frozen=True):
    run: str = ""
    trace: str = ""


class RequestRejectedError(Exception):
    """The request is rejected before the agent runs. `message` is for the connection's administrator."""

    def __init__(self, status: int, code: str, message: str) -> None:
        self.reply = build_json_reply(
            encode_failure(CorrelationIds(), ChatFail(message, code, retryable=status >= 500)), status
        )


def make_unavailable_error() -> RequestRejectedError:
    return RequestRejectedError(503, "UNAVAILABLE", "服务暂时不可用，请稍后再试。")


def make_empty_response_error() -> ChatFail:
    return ChatFail("没有生成任何内容，请重试。", "EMPTY_ANSWER")


def make_too_large_error() -> ChatFail:
    return ChatFail("回答太长，无法发送。请缩小问题的范围后重试。", "ANSWER_TOO_LARGE")


def make_busy_error() -> ChatFail:
    return ChatFail("服务繁忙，请稍后再试。", "TEMPORARY", retryable=True)


def make_timeout_error() -> ChatFail:
    return ChatFail("回答超时了，请稍后重试。", "TIMEOUT")


def make_erased_error() -> ChatFail:
    return ChatFail(ERASED_MESSAGE, "ERASED")


def encode_envelope(envelope: Json) -> bytes:
    text = json.dumps(
        envelope, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=msgspec.to_builtins
    )
    return text.encode(errors="replace")


def build_json_reply(body: bytes, status: int = 200) -> HttpReply:
    return HttpReply(status, body, _JSON_HEADERS)


def build_envelope(ids: CorrelationIds, status: str, **fields: Any) -> Json:
    # SlashX validates both ids as UUIDs, and a manually written request may contain other values.
    echoed = {name: id for name, id in (("runId", ids.run), ("traceId", ids.trace)) if _UUID.fullmatch(id)}
    required_fields = {"schemaVersion": "slashx.response.v1", **echoed, "runStatus": status, "messages": []}
    return required_fields | _omit_empty(**fields)


def encode_failure(ids: CorrelationIds, chat_failure: ChatFail, status: str = "error") -> bytes:
    return encode_envelope(build_envelope(ids, status, error=build_error_object(chat_failure)))


def build_error_object(chat_failure: ChatFail) -> Json:
    return {
        "code": chat_failure.chat_code[:100] or "FAILED",
        "message": chat_failure.message[:MAX_ERROR_CHARACTERS] or "请求未能完成。",
        "userVisible": True,
        "retryable": chat_failure.retryable,
    }


def build_success_envelope(ids: CorrelationIds, reply: Reply) -> Json:
    """Raises `ChatFail` for an empty reply: only an explicit error guarantees a refund."""
    if not reply.text.strip() and not reply.has_parts:
        raise make_empty_response_error()
    media = reply.resolve_media()
    content = _omit_empty(
        # SlashX may treat a response without text as empty.
        text=reply.text if reply.text.strip() else "请查看以下内容。",
        **{
            name: [_serialize_media(item) for item in media if item.kind == kind]
            for kind, name in MEDIA_FIELDS.items()
        },
        citations=[
            {**msgspec.to_builtins(source), "index": source.index or number}
            for number, source in enumerate(reply.citations, 1)
        ],
        cards=[_serialize_card(card) for card in reply.cards],
        actions=[_serialize_button(button) for button in reply.buttons],
    )
    message_id = ids.run or "answer"
    meta = _omit_empty(finishReason=reply.finish_reason, modelUsed=reply.usage and reply.usage.model)
    messages = [
        _serialize_aside(f"{message_id}-{number}", aside) for number, aside in enumerate(reply.asides, 1)
    ]
    messages.append(_omit_empty(id=message_id, role="assistant", content=content, meta=meta))
    return build_envelope(ids, "success", messages=messages, **build_run_summary(reply))


def encode_success(ids: CorrelationIds, reply: Reply) -> bytes:
    """The success envelope as JSON. Raises `ChatFail` if `reply` is empty or exceeds MAX_RESPONSE_BYTES."""
    body = encode_envelope(build_success_envelope(ids, reply))
    if len(body) > MAX_RESPONSE_BYTES:
        raise make_too_large_error()
    return body


def measure_reply(reply: Reply) -> int:
    """The approximate number of characters that a chunk adds to a response, and at least 1."""
    parts = [
        *map(_serialize_card, reply.cards),
        *map(_serialize_button, reply.buttons),
        *(media.url for media in reply.resolve_media()),
        *(aside.text for aside in reply.asides),
        *reply.citations,
    ]
    return (len(reply.text) + (len(encode_envelope({"": parts}).decode()) if parts else 0)) or 1


def build_run_summary(reply: Reply) -> Json:
    """The run-level fields of `reply`: usage, conversation update and extensions."""
    return _omit_empty(
        usage=reply.usage and _serialize_usage(reply.usage),
        conversationUpdate=_omit_empty(title=reply.title, modeTag=reply.mode_tag),
        extensions=dict(reply.extensions),
    )


def _omit_empty(**fields: Any) -> Json:
    """SlashX's optional fields may be absent, but not null."""
    return {name: value for name, value in fields.items() if value not in (None, "", [], {})}


def _serialize_usage(usage: Usage) -> Json:
    return _omit_empty(**{**msgspec.to_builtins(usage), "totalTokens": usage.effective_total})


def _serialize_media(media: Media) -> Json:
    attachment_type = (media.attachment_type or "document") if media.kind == "attachment" else None
    return _omit_empty(
        url=media.url,
        mimeType=media.mime,
        fileName=media.name,
        attachmentType=attachment_type,
        meta=media.meta,
    )


def _serialize_button(button: Button) -> Json:
    label = str(button.label)
    return {"label": label, "kind": button.kind, "value": str(button.value) or label} | _omit_empty(
        meta=button.meta
    )


def _serialize_card(card: Card) -> Json:
    return _omit_empty(
        type=card.type or "info",
        title=card.title,
        subtitle=card.subtitle,
        imageUrl=card.image_url,
        fields=[{"label": label, "value": value} for label, value in card.field_rows],
        actions=[_serialize_button(button) for button in card.buttons],
        meta=card.meta,
    )


def _serialize_aside(message_id: str, aside: Aside) -> Json:
    meta = _omit_empty(toolName=aside.tool, thinkingDurationMs=aside.duration_ms)
    return _omit_empty(id=message_id, role=aside.role, content={"text": aside.text}, meta=meta)
