"""Removes tagged reasoning from a backend's response."""

import re
from typing import Any

from purvey.backends.errors import BackendError

_ELEMENT_NAMES = ("think", "thinking", "thought", "thoughts", "reasoning", "seed:think", "mm:think")
_CLOSE_TAG_BY_OPEN_TAG = {f"<{name}>": f"</{name}>" for name in _ELEMENT_NAMES} | {
    "◁think▷": "◁/think▷",  # Kimi-VL
    "[think]": "[/think]",  # Magistral
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|start_thinking|>": "<|end_thinking|>",  # Command
    "<|channel>thought": "<channel|>",  # Gemma
    "<|channel|>analysis": "<|channel|>final<|message|>",  # gpt-oss
}
_TAGS = [*_CLOSE_TAG_BY_OPEN_TAG, *_CLOSE_TAG_BY_OPEN_TAG.values()]
_TAG = re.compile("|".join(map(re.escape, _TAGS)), re.IGNORECASE | re.ASCII)
_TAG_PREFIXES = {tag[:length] for tag in _TAGS for length in range(1, len(tag))}
_TAG_START = re.compile(r"[<\[◁]")
_MAX_TAG_LENGTH = max(map(len, _TAGS))


def contains_close_tag(text: str) -> bool:
    return any(tag.lower() not in _CLOSE_TAG_BY_OPEN_TAG for tag in _TAG.findall(text))


class _LiteralTracker:
    """Tracks whether a text ends inside a JSON string or a code block. It scans only at a tag."""

    def __init__(self) -> None:
        self.unscanned_parts: list[str] = []
        self._depth = self._backtick_count = 0
        self._in_code_block = False
        self._in_string = self._escaped = False
        self._previous = ""  # the last non-whitespace character outside a string

    def is_inside_literal(self, *, includes_code_blocks: bool) -> bool:
        for character in "".join(self.unscanned_parts):
            self._backtick_count = self._backtick_count + 1 if character == "`" else 0
            if self._in_string:
                self._in_string = character != "\n" and (self._escaped or character != '"')
                self._escaped = self._in_string and character == "\\" and not self._escaped
            elif not character.isspace():
                self._in_string = character == '"' and self._depth > 0 and self._previous in "{[:,"
                self._depth = max(0, self._depth + (character in "{[") - (character in "}]"))
                self._previous = character
                self._in_code_block ^= self._backtick_count == len("```")
        self.unscanned_parts.clear()
        return self._in_string or (includes_code_blocks and self._in_code_block)


class ReasoningFilter:
    """Filters one response. A tag in a JSON string, in a code block or after a backtick is ordinary text.

    `starts_in_reasoning`: whether the model's template has opened the tag. If it is None (unknown), text is
    buffered until a closing tag, a reasoning field or the end of the response decides it.
    `is_tag_quoted`: the request contains a closing tag, which the response may repeat as text.
    `has_multiple_calls`: the response may join several model calls, each starting with its own reasoning.
    """

    def __init__(
        self,
        *,
        starts_in_reasoning: bool | None = False,
        is_tag_quoted: bool = False,
        buffers_all: bool = False,
        has_multiple_calls: bool = False,
    ) -> None:
        self.chunk_count = 0  # of chunks with text
        self._has_multiple_calls = has_multiple_calls
        self.found_unopened_tag = False
        self.found_opening_tag = False
        self.found_reasoning_field = False
        self._requires_close_tag = starts_in_reasoning is True
        self._may_be_reasoning = starts_in_reasoning is not False  # applies to `_buffered_parts`
        self._keeps_unopened_tags = is_tag_quoted and not self._may_be_reasoning
        # Reasoning that quotes a closing tag ends at the last one, not the first.
        self._buffers_all = buffers_all or (is_tag_quoted and self._may_be_reasoning)
        self._buffered_parts: list[str] = []
        self._expected_close_tag: str | None = None
        self._partial_tag = ""  # a suffix that may be the start of a tag
        self._last_character = ""  # of the text outside tags
        self.has_text = self._has_emitted = self._strips_whitespace = False
        self._literals = _LiteralTracker()

    def record_reasoning_field(self) -> None:
        """The server sends reasoning in a separate field, so the text does not start with it."""
        self.found_reasoning_field = True
        self._may_be_reasoning = self._requires_close_tag = False

    def filter_chunk(self, chunk: str) -> str:
        """Return the text, from `chunk` or buffered earlier, that is now known not to be reasoning."""
        self.chunk_count += bool(chunk)
        text, position = self._partial_tag + chunk, 0
        for tag in _TAG.finditer(text):
            self._append_text(text[position : tag.start()])
            self._handle_tag(tag[0])
            position = tag.end()
        starts = _TAG_START.finditer(text, max(position, len(text) - _MAX_TAG_LENGTH))
        split_index = next(
            (match.start() for match in starts if text[match.start() :].lower() in _TAG_PREFIXES), len(text)
        )
        self._append_text(text[position:split_index])
        self._partial_tag = text[split_index:]
        return "" if self._may_be_reasoning or self._buffers_all else self._release_buffer()

    def flush_buffer(self, *, is_truncated: bool = False) -> str:
        if self._expected_close_tag or self._requires_close_tag or (self._may_be_reasoning and is_truncated):
            raise BackendError("The model stopped while reasoning, before its answer. Raise its token limit.")
        self._append_text(self._partial_tag)
        self._partial_tag = ""
        return self._release_buffer()

    def flush_before_tool_calls(self) -> str:
        """A model may call a tool without closing its reasoning, so undecided text is discarded."""
        return "" if self._may_be_reasoning or self._expected_close_tag else self.flush_buffer()

    def _handle_tag(self, tag: str) -> None:
        close_tag = _CLOSE_TAG_BY_OPEN_TAG.get(tag.lower())
        if self._expected_close_tag:
            if tag.lower() == self._expected_close_tag:
                self._expected_close_tag = None
                self._end_reasoning(discards_buffer=self._may_be_reasoning)
        elif self._last_character == "`" or self._literals.is_inside_literal(
            includes_code_blocks=not self._may_be_reasoning  # reasoning may leave a code block open
        ):
            self._append_text(tag)
        elif close_tag:
            self._expected_close_tag, self.found_opening_tag = close_tag, True
        elif self._keeps_unopened_tags:
            self._append_text(tag)
        else:
            self.found_unopened_tag = True
            if self._has_emitted:
                raise BackendError(
                    f"The response has {tag} without an opening tag. "
                    "Later responses are buffered, unless thinks_first=False."
                )
            self._buffers_all |= self._has_multiple_calls
            self._end_reasoning(discards_buffer=True)

    def _end_reasoning(self, *, discards_buffer: bool) -> None:
        if discards_buffer or not self.has_text:
            self._buffered_parts.clear()
            self._literals, self._last_character, self.has_text = _LiteralTracker(), "", False
        self._may_be_reasoning = self._requires_close_tag = False
        self._strips_whitespace = not self.has_text

    def _append_text(self, text: str) -> None:
        if not self._expected_close_tag and (text := text.lstrip() if self._strips_whitespace else text):
            self._buffered_parts.append(text)
            self._literals.unscanned_parts.append(text)
            self._last_character, self._strips_whitespace = text[-1], False
            self.has_text = self.has_text or not text.isspace()

    def _release_buffer(self) -> str:
        text = "".join(self._buffered_parts)
        self._buffered_parts.clear()
        self._has_emitted = self.has_text
        return text


def remove_reasoning(value: Any, question: str) -> Any:
    """Return parsed JSON `value` without the reasoning that a workflow copied from its model into a string.

    If `question` contains a tag, only a leading block that `question` does not contain is reasoning.
    """
    is_tag_quoted = _TAG.search(question) is not None

    def filter_value(item: Any) -> Any:
        match item:
            case str() if is_tag_quoted:
                return _remove_leading_block(item, question)
            case str():
                reasoning = ReasoningFilter()
                return reasoning.filter_chunk(item) + reasoning.flush_buffer()
            case list():
                return [filter_value(element) for element in item]
            case dict():
                return {name: filter_value(element) for name, element in item.items()}
        return item

    return filter_value(value)


def _remove_leading_block(text: str, question: str) -> str:
    tag = _TAG.match(stripped := text.lstrip())
    if tag and (close_tag := _CLOSE_TAG_BY_OPEN_TAG.get(tag[0].lower())):
        block, separator, answer = stripped.partition(close_tag)
        if separator and not all(line in question for line in block.splitlines()):
            return answer.lstrip()
    return text
