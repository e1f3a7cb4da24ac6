"""Parses an n8n workflow's response: a single value, or a stream of JSON lines."""

import io
import json
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from msgspec import Struct

from purvey.backends.chunks import Chunk, StructuredData
from purvey.backends.errors import BackendError
from purvey.backends.streams import ResponseBody, convert_to_type, parse_json_object, parse_json_or_none
from purvey.engine.log import logger
from purvey.supplier.errors import Fail, UsageError
from purvey.supplier.json_text import replace_lone_surrogates
from purvey.supplier.reply import Reply

LINE_TYPES = ("begin", "item", "end", "error", "keepalive")
WORKFLOW_STARTED_RESPONSE = {"message": "Workflow was started"}


class _Source(Struct, frozen=True, rename="camel"):
    node_id: str | None = None
    run_index: int | None = None
    item_index: int | None = None


class _Line(Struct):
    type: str
    content: Any = None
    metadata: _Source | None = None


def read_workflow_response(body: ResponseBody) -> Iterator[Chunk]:
    if _is_stream_line(parse_json_or_none(body.first_line)):
        return _StreamParser().parse_lines(body.lines)
    text = body.read_text()
    value = parse_json_or_none(text)
    if isinstance(value, dict | list) or (isinstance(value, str) and "json" in body.content_type):
        return _parse_value(value)
    is_text = body.content_type.startswith("text/") and not text.lstrip().startswith("{")
    if text and (not is_text or text.lstrip().lower().startswith(("<!doctype", "<html"))):
        raise BackendError("The response is a file, a web page or broken JSON. Return JSON or plain text.")
    return _parse_value(text)


def _is_stream_line(value: Any) -> bool:
    """A non-streamed response may also have `type`, but then it has additional fields."""
    match value:
        case {"type": str(), "metadata": {"nodeId": _}}:
            return True
        case {"type": str(kind)}:
            return kind in LINE_TYPES and value.keys() <= {"type", "content", "metadata"}
    return False


def _parse_value(value: Any) -> Iterator[Chunk]:
    match value:
        case str():
            yield value
        case [item]:
            yield StructuredData(value)
            yield from _parse_value(item)
        case list():
            yield StructuredData(value)
            yield "\n\n".join(filter(None, map(_extract_text, value)))
        case {"schemaVersion": "slashx.response.v1"}:
            yield _parse_rich_reply(value)
        case _ if value == WORKFLOW_STARTED_RESPONSE:
            raise BackendError(
                'n8n returned "Workflow was started". In the Webhook node, change Respond from "Immediately".'
            )
        case dict():
            if isinstance(value.get("output"), dict | list):  # from an agent with an output parser
                yield StructuredData(value["output"])
            yield StructuredData(value)
            yield _extract_text(value)


def _extract_text(item: Any) -> str:
    """The fields that n8n's own chat window reads. `message` holds n8n's status messages."""
    texts = (item.get("output"), item.get("text")) if isinstance(item, dict) else (item,)
    return next((text for text in texts if text and isinstance(text, str)), "")


def _parse_rich_reply(response: dict[str, Any]) -> Reply:
    try:
        # The parts are forwarded to SlashX unchanged, so they must be strictly valid JSON.
        strict_response = msgspec.json.decode(replace_lone_surrogates(json.dumps(response).encode()))
    except msgspec.DecodeError:
        raise BackendError("The slashx.response.v1 contains NaN or Infinity. Send null instead.") from None
    try:
        reply = Reply.from_response(strict_response)
        reply.resolve_media()  # a file without a URL must fail here, as a BackendError
        return reply
    except UsageError as error:
        raise BackendError(str(error)) from None
    except Fail:
        logger.warning("An n8n workflow returned an error response")
        raise


class _StreamParser:
    """Each model call, and each Respond to Webhook node, sends a block: `begin`, its items, `end`."""

    def __init__(self) -> None:
        self._open_blocks: dict[_Source | None, list[str]] = {}
        # a block's first item, while it may be a complete JSON response
        self._buffered_items: dict[_Source | None, str] = {}
        self._emitted_text = io.StringIO()
        self._min_stripped_length = 0  # lower bound on the length of the emitted text after strip()
        self._last_block = ""

    def parse_lines(self, lines: Iterable[str]) -> Iterator[Chunk]:
        has_failed = False
        for text in filter(str.strip, lines):
            line = convert_to_type(parse_json_object(text), _Line)
            for chunk in self._parse_line(line):
                if isinstance(chunk, str | Reply):
                    self._emitted_text.write(emitted := chunk if isinstance(chunk, str) else chunk.text)
                    self._min_stripped_length += len(emitted.strip())
                    has_failed = has_failed and not emitted.strip()
                yield chunk
            # A node that is set to continue on failure reports it too, so only later text clears it.
            has_failed = has_failed or line.type == "error"
        if has_failed:
            raise BackendError("A node failed and no answer followed. See the workflow's executions in n8n.")
        if self._open_blocks:
            raise BackendError("The stream was truncated in the middle of a block.")
        for source in list(self._buffered_items):
            yield from self._parse_buffered_item(self._buffered_items.pop(source))

    def _parse_line(self, line: _Line) -> Iterator[Chunk]:
        source = (
            line.metadata if line.metadata in self._open_blocks else next(reversed(self._open_blocks), None)
        )
        if line.type == "begin":
            self._open_blocks[line.metadata] = []
        elif line.type == "error":
            self._open_blocks.clear()
            self._buffered_items.clear()
        elif line.type == "end":
            items = self._open_blocks.pop(source, [])
            if source in self._buffered_items:
                yield from self._parse_buffered_item(self._buffered_items.pop(source))
            else:
                self._last_block = "".join(items) or self._last_block
        elif line.type == "item" and line.content and isinstance(line.content, str):
            items = self._open_blocks.get(source, [])
            if source in self._buffered_items:
                yield self._buffered_items.pop(source)
            if not items and isinstance(parse_json_or_none(line.content), dict | list):
                self._buffered_items[source] = line.content
            else:
                yield line.content
            items.append(line.content)

    def _parse_buffered_item(self, item: str) -> Iterator[Chunk]:
        for chunk in _parse_value(parse_json_or_none(item)):
            if isinstance(chunk, Reply):
                yield msgspec.structs.replace(chunk, text=self._remove_emitted_prefix(chunk.text))
            else:
                yield self._remove_emitted_prefix(chunk) if isinstance(chunk, str) else chunk

    def _remove_emitted_prefix(self, output: str) -> str:
        """An agent's `output` repeats either all that it streamed or its last model call."""
        if not (self._min_stripped_length and output):
            return output
        # Copying the emitted text for every output of a workflow loop would take quadratic time.
        all_emitted = self._emitted_text.getvalue() if self._min_stripped_length <= len(output) else ""
        for emitted in (all_emitted, self._last_block):
            if emitted and emitted.strip() == output.strip():
                return ""
            if emitted.strip() and output.lstrip().startswith(emitted.lstrip()):
                return output.lstrip().removeprefix(emitted.lstrip())
        return "\n\n" + output
