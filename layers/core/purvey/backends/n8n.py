"""An n8n workflow that starts with a Webhook or a Chat Trigger node."""

from base64 import b64encode
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, Literal

from purvey.backends import option_validation
from purvey.backends.chunks import Chunk
from purvey.backends.errors import BackendError
from purvey.backends.http_backend import BackendRequest, HttpBackend
from purvey.backends.messages import build_conversation_key, build_user_message, join_paragraphs
from purvey.backends.model_profile import ModelProfile, get_agent_profile
from purvey.backends.n8n_responses import read_workflow_response
from purvey.backends.streams import ResponseBody
from purvey.backends.tasks import Task
from purvey.supplier.chat import Chat
from purvey.supplier.errors import DefinitionError


class N8n(HttpBackend):
    """The workflow decides whether to stream; both response formats are parsed."""

    may_return_complete_reply = True
    # From AI Agent nodes before version 3, which n8n counts as a success.
    failure_texts = (
        "Agent stopped due to max iterations.",
        "Agent stopped due to iteration limit or time limit.",
    )

    def __init__(
        self,
        url: str,
        *,
        mode: Literal["webhook", "chat"] = "webhook",
        key: str | None = None,
        auth: Literal["header", "bearer", "basic"] | None = None,
        header: str = "X-N8N-Auth",
        thinks_first: bool | None = None,
        timeout: timedelta | None = None,
    ) -> None:
        super().__init__(option_validation.normalize_endpoint("N8n(url=)", url), key, timeout)
        if mode not in ("webhook", "chat"):
            raise DefinitionError('N8n(mode=) is "webhook" for a Webhook node, or "chat" for a Chat Trigger.')
        if auth not in (None, "header", "bearer", "basic"):
            raise DefinitionError('N8n(auth=) must be "header", "bearer" or "basic".')
        if auth and not key:
            raise DefinitionError("N8n(auth=) needs key=, the name of the secret to send.")
        self._mode = mode
        self.thinks_first = thinks_first
        self._auth = auth or ("basic" if mode == "chat" else "header")  # a Chat Trigger offers only Basic
        [self._header] = option_validation.normalize_headers("N8n(header=)", {header: "-"})

    def _format_credentials(self, secret: str) -> dict[str, str]:
        if self._auth == "bearer":
            return super()._format_credentials(secret)
        if self._auth == "basic":
            if ":" not in secret:
                raise BackendError(
                    f"For Basic auth, set the secret {self._key!r} as user:password.", "refused"
                )
            return {"authorization": "Basic " + b64encode(secret.encode()).decode()}
        name, _, value = secret.partition(":")  # SlashX's own form takes it as "Name: value"
        return {self._header: value.strip() if name.lower() == self._header else secret}

    def _build_chat_request(self, chat: Chat) -> BackendRequest:
        request = chat.to_request()
        request["extensions"].pop("slashxAsync", None)  # it holds the token that ends the run
        if self._mode == "webhook":
            # Workflows key their memory on conversationId, so chats without one get a random key.
            return BackendRequest(
                request | {"conversationId": chat.conversation_id or build_conversation_key(chat)}
            )
        metadata = {
            "slashxRunId": chat.run_id,
            "slashxTraceId": chat.trace_id,
            "slashxAgentId": chat.agent.id,
            "extensions": request["extensions"],
        }
        return _build_chat_trigger_request(build_user_message(chat), build_conversation_key(chat), metadata)

    def _build_task_request(self, task: Task) -> BackendRequest:
        details = task.metadata | {"input": task.input_data, "outputSchema": task.output_schema}
        if self._mode == "webhook":
            return BackendRequest(details | {"conversationId": task.session})
        return _build_chat_trigger_request(
            join_paragraphs(task.user_message, task.format_instruction), task.session, details
        )

    def _get_profile(self, request: BackendRequest) -> ModelProfile | None:
        return get_agent_profile(self._url) if request.is_conversation else None

    def _parse_response(self, body: ResponseBody) -> Iterator[Chunk]:
        return read_workflow_response(body)

    def _create_empty_response_error(self) -> BackendError:
        return BackendError(
            "The response is empty. Return the text as `output` or `text`; "
            "to stream, enable streaming in both the trigger and the AI Agent node."
        )


def _build_chat_trigger_request(text: str, session: str, metadata: dict[str, Any]) -> BackendRequest:
    return BackendRequest(
        {"action": "sendMessage", "chatInput": text, "sessionId": session, "metadata": metadata}
    )
