"""Parses OpenAI chat completions, as JSON or as a stream. OpenClaw uses the same format."""

import json
from collections import defaultdict
from collections.abc import Iterator
from secrets import token_hex
from typing import Any

from msgspec import Struct

from purvey.backends.chunks import Chunk, ReasoningField, ToolCall, ToolRequest
from purvey.backends.errors import BackendError, create_body_error, normalize_finish_reason
from purvey.backends.messages import parse_usage
from purvey.backends.streams import ResponseBody, convert_to_type, parse_json_object, parse_json_or_none
from purvey.supplier.reply import Reply


class _Part(Struct):
    type: str = "text"
    text: str = ""


class _Function(Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _ToolCallDelta(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: Any = None  # Gemini's thought signature


class _Message(Struct):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning_content: Any = None
    reasoning: Any = None
    reasoning_details: Any = None
    tool_calls: list[_ToolCallDelta] | None = None

    @property
    def content_text(self) -> str:
        if isinstance(self.content, list):
            return "".join(part.text for part in self.content if part.type == "text")
        return self.content or ""


class _Choice(Struct):
    delta: _Message | None = None
    message: _Message | None = None
    finish_reason: str | None = None
    error: Any = None
    usage: dict[str, Any] | None = None  # Kimi


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: dict[str, Any] | None = None
    model: str | None = None


class _PartialToolCall(Struct):
    id: str
    name: str = ""
    argument_parts: list[str] = []
    extra_content: Any = None


class _MessageBuilder:
    """Joins a response's deltas into the assistant message that precedes the tool results."""

    def __init__(self) -> None:
        self.calls: list[_PartialToolCall] = []
        self._call_by_index: dict[int | None, _PartialToolCall] = {}
        self._parts_by_field: defaultdict[str, list[str]] = defaultdict(list)
        self._reasoning_details: list[Any] = []

    def append_delta(self, message: _Message) -> None:
        self._parts_by_field["content"].append(message.content_text)
        for name in ("reasoning_content", "reasoning"):
            if isinstance(text := getattr(message, name), str):
                self._parts_by_field[name].append(text)
        if isinstance(message.reasoning_details, list):
            self._reasoning_details += message.reasoning_details
        for position, delta in enumerate(message.tool_calls or []):
            index = position if delta.index is None else delta.index
            function, call = delta.function or _Function(), self._call_by_index.get(index)
            # Some servers give every call the same index; Qwen's later deltas have an empty id.
            if call is None or (function.name and call.name and delta.id and delta.id != call.id):
                call = self._call_by_index[index] = _PartialToolCall(delta.id or f"call_{token_hex(8)}")
                self.calls.append(call)
            call.name = call.name or function.name or ""
            call.extra_content = delta.extra_content or call.extra_content
            arguments = function.arguments
            call.argument_parts.append(
                json.dumps(arguments) if isinstance(arguments, dict) else arguments or ""
            )

    def build_tool_request(self) -> ToolRequest:
        message: dict[str, Any] = {name: "".join(parts) for name, parts in self._parts_by_field.items()}
        message |= {"role": "assistant", "tool_calls": []}
        if self._reasoning_details:
            message["reasoning_details"] = self._reasoning_details
        calls = []
        for call in self.calls:
            arguments = "".join(call.argument_parts).strip() or "{}"
            calls.append(ToolCall(call.id, call.name, arguments))
            # Servers parse the arguments of earlier calls, and reject a request with malformed ones.
            echoed_arguments = arguments if isinstance(parse_json_or_none(arguments), dict) else "{}"
            message["tool_calls"].append(
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": echoed_arguments},
                }
                | ({"extra_content": call.extra_content} if call.extra_content else {})
            )
        return ToolRequest(message, calls)


def read_completion(body: ResponseBody, *, accepts_tool_calls: bool = False) -> Iterator[Chunk]:
    """Yield the text, then any `ToolRequest`, then a `Reply` with the usage and finish reason."""
    builder = _MessageBuilder()
    is_json = body.is_json  # also from servers that ignore `stream`
    has_ended = is_json or not body.first_line
    finish_reason = model = usage = None
    for name, data in [("", body.read_text())] if is_json else body.iter_events():
        if data.strip() == "[DONE]":
            has_ended = True
            break
        if name != "error" and (name not in ("", "message") or not data.strip()):
            continue
        document = parse_json_object(data)
        if name == "error" or document.get("error") or document.get("object") == "error":
            raise create_body_error(document)
        chunk = convert_to_type(document, _Chunk)
        choice = chunk.choices[0] if chunk.choices else _Choice()
        model = chunk.model or model
        if counts := chunk.usage or choice.usage:
            # Some servers repeat running totals, so only the last value is used.
            prompt, completion = counts.get("prompt_tokens"), counts.get("completion_tokens")
            usage = parse_usage(prompt, completion, counts.get("total_tokens"), model) or usage
        message = (choice.message if is_json else choice.delta) or _Message()
        if choice.error:
            raise create_body_error({"error": choice.error})
        if message.refusal:
            raise BackendError("The model refused to answer.")
        if accepts_tool_calls:
            builder.append_delta(message)
        if choice.finish_reason and finish_reason != "length":
            is_tool_request = builder.calls and choice.finish_reason == "tool_calls"
            finish_reason = "stop" if is_tool_request else normalize_finish_reason(choice.finish_reason)
        if message.reasoning_content or message.reasoning:
            yield ReasoningField()
        yield message.content_text
    if not (has_ended or finish_reason):
        raise BackendError("The stream is truncated or is not a chat completion: it has no finish_reason.")
    if builder.calls:
        if finish_reason == "length":
            raise BackendError("A tool call was truncated at the token limit. Raise that limit.")
        yield builder.build_tool_request()
    yield Reply(usage=usage, finish_reason=finish_reason)


def build_stream_parameters(*, include_usage: bool = True) -> dict[str, Any]:
    return {"stream": True} | ({"stream_options": {"include_usage": True}} if include_usage else {})
