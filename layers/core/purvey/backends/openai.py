"""Any model behind an OpenAI-compatible chat completions API."""

import math
import re
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, get_args

import msgspec

from purvey.backends import option_validation
from purvey.backends.chunks import Chunk, SideEffect, ToolRequest
from purvey.backends.completions import build_stream_parameters, read_completion
from purvey.backends.errors import BackendError, TransientServerError
from purvey.backends.http_backend import BackendRequest, HttpBackend
from purvey.backends.messages import build_messages, build_user_message, join_paragraphs
from purvey.backends.model_profile import ModelProfile, get_model_profile
from purvey.backends.streams import ResponseBody
from purvey.backends.tasks import Task
from purvey.backends.tool_executor import ToolExecutor
from purvey.backends.tools import Tool
from purvey.supplier.chat import Chat, Media
from purvey.supplier.errors import DefinitionError, Fail
from purvey.supplier.order import Order
from purvey.supplier.reply import Reply

JsonMode = Literal["prompt", "object", "schema"]

ADJUSTABLE_PARAMETER_TYPES = {
    "temperature": float,
    "top_p": float,
    "frequency_penalty": float,
    "presence_penalty": float,
    "max_tokens": int,
    "max_completion_tokens": int,
    "context_rounds": int,
}
RETRY_DELAY_SECONDS = 0.2
# With tools, these return HTTP 400 for an assistant message whose reasoning_content is absent or empty.
_REQUIRES_REASONING_CONTENT = re.compile("deepseek|kimi|moonshot", re.IGNORECASE)
# Inline, or https to a host with a domain name: its last label rules out every spelling of an IP address.
_PUBLIC_IMAGE = re.compile(r"data:image/|https://([a-z0-9_-]+\.)+[a-z][a-z0-9-]*(:[0-9]+)?/", re.IGNORECASE)
_RESERVED_PARAMS = ("model", "messages", "stream", "stream_options", "n", "context_rounds")


class OpenAI(HttpBackend):
    """A model. It is stateless, so a failed call may be retried until a tool has changed something."""

    has_side_effects = False

    def __init__(
        self,
        base_url: str,
        model: str,
        *,
        key: str | None = None,
        system: str | None = None,
        params: Mapping[str, Any] | None = None,
        adjustable: Mapping[str, tuple[float, float]] | None = None,
        context_rounds: int | None = None,
        images: bool = False,
        json_mode: JsonMode = "prompt",
        stream: bool = True,
        include_usage: bool = True,
        thinks_first: bool | None = None,
        tools: Sequence[Callable[..., Any]] = (),
        readonly_tools: Sequence[Callable[..., Any]] = (),
        max_tool_rounds: int = 8,
        headers: Mapping[str, str] | None = None,
        timeout: timedelta | None = None,
    ) -> None:
        super().__init__(
            option_validation.normalize_endpoint("OpenAI(base_url=)", base_url, "/chat/completions"),
            key,
            timeout,
        )
        self._model = option_validation.require_value("OpenAI(model=)", model)
        self._system = system
        self._params = dict(params or {})
        self._adjustable = dict(adjustable or {})
        self._context_rounds = option_validation.validate_rounds("OpenAI(context_rounds=)", context_rounds)
        self._images = images
        self._json_mode = json_mode
        self._stream_parameters = build_stream_parameters(include_usage=include_usage) if stream else {}
        self._headers = option_validation.normalize_headers("An entry of OpenAI(headers=)", headers)
        self.thinks_first = thinks_first
        if callable(tools) or callable(readonly_tools):
            raise DefinitionError("OpenAI(tools=) takes a list of functions, as in tools=[get_stock].")
        self._tools = [Tool(function, is_readonly=False) for function in tools]
        self._tools += [Tool(function, is_readonly=True) for function in readonly_tools]
        self._max_tool_rounds = max_tool_rounds

        names = [tool.name for tool in self._tools]
        if duplicates := [name for name in names if names.count(name) > 1]:
            raise DefinitionError(f"OpenAI has two tools named {duplicates[0]!r}. Remove or rename one.")
        if type(max_tool_rounds) is not int or max_tool_rounds < 1:
            raise DefinitionError(f"OpenAI(max_tool_rounds=) must be 1 or more, got {max_tool_rounds!r}.")
        if reserved := [name for name in _RESERVED_PARAMS if name in self._params]:
            raise DefinitionError(f"OpenAI(params=) cannot hold {reserved[0]!r}: Purvey sets it. Remove it.")
        if json_mode not in get_args(JsonMode):
            raise DefinitionError(f"OpenAI(json_mode=) must be one of {', '.join(get_args(JsonMode))}.")
        for name, bounds in self._adjustable.items():
            match bounds:
                case (int() | float() as low, int() | float() as high) if (
                    name in ADJUSTABLE_PARAMETER_TYPES and low <= high
                ):
                    continue
            raise DefinitionError(
                'OpenAI(adjustable=) takes a lowest and a highest value, as in {"temperature": (0, 1)}, '
                f"for any of {', '.join(ADJUSTABLE_PARAMETER_TYPES)}."
            )

    def _build_chat_request(self, chat: Chat) -> BackendRequest:
        parameters = self._resolve_adjustable_parameters(chat)
        rounds = parameters.pop("context_rounds", self._context_rounds)
        messages = build_messages(chat, rounds, self._build_user_content(chat))
        return self._build_completion_request(
            self._system or chat.agent.config.system_prompt, messages, parameters
        )

    def _build_task_request(self, task: Task) -> BackendRequest:
        params: dict[str, Any] = {}
        if self._json_mode != "prompt" and (schema := task.output_schema):
            schema_format = {"type": "json_schema", "json_schema": {"name": "output", "schema": schema}}
            params["response_format"] = (
                schema_format if self._json_mode == "schema" else {"type": "json_object"}
            )
        messages = [{"role": "user", "content": task.user_message}]
        return self._build_completion_request(
            join_paragraphs(self._system, task.format_instruction), messages, params
        )

    def _parse_response(self, body: ResponseBody) -> Iterator[Chunk]:
        return read_completion(body, accepts_tool_calls=bool(self._tools))

    def _call_backend(self, request: BackendRequest, job: Order | Chat) -> Generator[Chunk]:
        deadline, executor = self._compute_deadline(job), ToolExecutor(self._tools, job)
        if not executor.tools:
            yield from self._send_with_retry(request, deadline)
            return
        try:
            yield from self._run_tool_rounds(request, deadline, executor)
        except BackendError as error:
            error.has_side_effects = executor.side_effect_count > 0
            raise
        if executor.side_effect_count:
            yield SideEffect()

    def _run_tool_rounds(
        self, request: BackendRequest, deadline: float, executor: ToolExecutor
    ) -> Iterator[Chunk]:
        """Yield the text of each round (of the last, for `ask`), then one `Reply` with the summed usage."""
        definitions = [*request.body.get("tools", []), *(tool.definition for tool in executor.tools.values())]
        body, messages = request.body | {"tools": definitions}, request.body["messages"]
        replies: list[Reply] = []
        separator = ""
        for round_index in range(self._max_tool_rounds + 1):
            body["messages"] = [self._fill_reasoning_content(message) for message in messages]
            tool_request, has_text = None, False
            for chunk in self._send_with_retry(msgspec.structs.replace(request, body=body), deadline):
                if isinstance(chunk, ToolRequest):
                    tool_request = chunk
                    continue
                if isinstance(chunk, Reply):
                    replies.append(chunk.replace_content(""))
                    text = chunk.text
                else:
                    # For `ask`, the answer is in the `Reply`; other text precedes a tool call.
                    text = chunk if isinstance(chunk, str) and request.is_conversation else ""
                if text := text if has_text else text.lstrip():
                    yield text if has_text else separator + text
                    has_text = True
            if tool_request is None:
                if not has_text:
                    raise self._create_empty_response_error()
                yield Reply.join(replies)
                return
            if round_index == self._max_tool_rounds:
                break
            if time.time() >= deadline:
                raise BackendError("No time was left before the deadline to run the tools.")
            messages = [*messages, tool_request.message, *executor.execute_calls(tool_request.calls)]
            separator = "\n\n" if has_text else separator
            body.pop("tool_choice", None)  # a forced call in every round would prevent an answer
        raise BackendError(
            f"The model still called tools after max_tool_rounds={self._max_tool_rounds} rounds."
        )

    def _fill_reasoning_content(self, message: dict[str, Any]) -> dict[str, Any]:
        """SlashX's history has no reasoning, so a placeholder is sent where the provider requires some."""
        if message["role"] == "assistant" and _REQUIRES_REASONING_CONTENT.search(self._url + self._model):
            return message | {"reasoning_content": message.get("reasoning_content") or " "}
        return message

    def _send_with_retry(self, request: BackendRequest, deadline: float) -> Iterator[Chunk]:
        """Resend once after a `TransientServerError`, unless text was already yielded. No tool runs again."""
        has_yielded = False
        try:
            for chunk in self._send_filtered_request(request, deadline):
                has_yielded = True
                yield chunk
        except TransientServerError:
            if has_yielded or time.time() + RETRY_DELAY_SECONDS >= deadline:
                raise
            time.sleep(RETRY_DELAY_SECONDS)
            yield from self._send_filtered_request(request, deadline)

    def _get_profile(self, request: BackendRequest) -> ModelProfile:
        return get_model_profile(self._url, self._model, self._params)

    def _build_completion_request(
        self, system: str | None, messages: list[dict[str, Any]], params: dict[str, Any]
    ) -> BackendRequest:
        messages = [{"role": "system", "content": system}, *messages] if system else messages
        body = {
            "model": self._model,
            "messages": messages,
            **self._stream_parameters,
            **self._params,
            **params,
        }
        return BackendRequest(body, self._headers)

    def _resolve_adjustable_parameters(self, chat: Chat) -> dict[str, Any]:
        """Return the adjustable parameters, clamped. User values override the agent's configuration."""
        requested = {"temperature": chat.agent.config.temperature, **chat.extensions}
        return {
            name: ADJUSTABLE_PARAMETER_TYPES[name](min(max(value, low), high))
            for name, (low, high) in self._adjustable.items()
            if isinstance(value := requested.get(name), int | float) and -math.inf < value < math.inf
        }

    def _build_user_content(self, chat: Chat) -> str | list[dict[str, Any]]:
        if not (self._images and chat.images):
            return build_user_message(chat)
        parts: list[dict[str, Any]] = (
            [{"type": "text", "text": build_user_message(chat)}] if chat.text.strip() else []
        )
        return parts + [
            {"type": "image_url", "image_url": {"url": _get_image_url(image)}} for image in chat.images
        ]


def _get_image_url(image: Media) -> str:
    """The model's server fetches the URL, so it must not address that server's files or network (SSRF)."""
    if image.base64:
        return f"data:{image.mime or 'image/png'};base64,{image.base64.rpartition(',')[2]}"
    if image.url and _PUBLIC_IMAGE.match(image.url):
        return image.url
    raise Fail("无法读取这张图片，请重新上传。", "invalid_input")
