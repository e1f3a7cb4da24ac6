"""An agent of an OpenClaw gateway."""

import re
from collections.abc import Iterator
from datetime import timedelta

from purvey.backends import option_validation
from purvey.backends.chunks import Chunk
from purvey.backends.completions import build_stream_parameters, read_completion
from purvey.backends.http_backend import BackendRequest, HttpBackend
from purvey.backends.messages import build_conversation_key, build_user_message, join_paragraphs
from purvey.backends.model_profile import ModelProfile, get_agent_profile
from purvey.backends.streams import ResponseBody
from purvey.backends.tasks import Task
from purvey.supplier.chat import Chat
from purvey.supplier.errors import DefinitionError

_TARGET = re.compile(r"(?:openclaw[/:]|agent:)?([A-Za-z0-9][A-Za-z0-9_-]{0,63})")


class OpenClaw(HttpBackend):
    """The gateway keeps each session's memory, so it is sent the new message and no history."""

    failure_texts = ("Error: internal error", "No response from OpenClaw.")

    def __init__(
        self,
        base_url: str,
        *,
        key: str,
        agent: str = "default",
        model: str | None = None,
        instructions: str | None = None,
        stream: bool = True,
        thinks_first: bool | None = None,
        timeout: timedelta | None = None,
    ) -> None:
        url = option_validation.normalize_endpoint(
            "OpenClaw(base_url=)", base_url, "/v1/chat/completions", optional_prefix="/v1"
        )
        super().__init__(url, option_validation.require_value("OpenClaw(key=)", key), timeout)
        if not (target := _TARGET.fullmatch(option_validation.require_value("OpenClaw(agent=)", agent))):
            raise DefinitionError('OpenClaw(agent=) takes an agent\'s id, such as "sales" or "default".')
        self._agent = "default" if target[0] == "openclaw" else target[1]
        self._headers = option_validation.normalize_headers(
            "OpenClaw(model=)", {"x-openclaw-model": model} if model else {}
        )
        self._instructions = instructions
        self.thinks_first = thinks_first
        self._stream_parameters = build_stream_parameters() if stream else {}

    def _build_chat_request(self, chat: Chat) -> BackendRequest:
        return self._build_turn_request(
            build_user_message(chat), self._instructions, build_conversation_key(chat)
        )

    def _build_task_request(self, task: Task) -> BackendRequest:
        return self._build_turn_request(
            task.user_message, join_paragraphs(self._instructions, task.format_instruction), task.session
        )

    def _build_turn_request(self, message: str, instructions: str | None, session: str) -> BackendRequest:
        headers = self._headers.copy()
        if session.startswith("slashx:"):
            headers["x-openclaw-message-channel"] = "slashx"
        # Without this prefix some gateways send the call to the default agent, whatever `model` says.
        prefix = "" if self._agent == "default" else f"agent:{self._agent}:"
        headers["x-openclaw-session-key"] = prefix + session
        messages = [{"role": "system", "content": instructions}] if instructions else []
        messages.append({"role": "user", "content": message})
        return BackendRequest(
            {"model": f"openclaw/{self._agent}", "messages": messages, **self._stream_parameters}, headers
        )

    def _get_profile(self, request: BackendRequest) -> ModelProfile | None:
        if not (request.is_conversation and self._stream_parameters):
            return None
        return get_agent_profile(self._url, self._agent, *self._headers.values())

    def _parse_response(self, body: ResponseBody) -> Iterator[Chunk]:
        return read_completion(body)
