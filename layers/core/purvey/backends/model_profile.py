"""Learns and stores whether a model's chat template opens the reasoning tag, which it then never sends."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any

from purvey.backends.reasoning import ReasoningFilter
from purvey.engine.active_services import get_active_services
from purvey.engine.ports import Conflict, Item, Unavailable, Unconfirmed
from purvey.engine.services import Services

# Families with open weights whose template can open the tag. It depends on the server and its options.
_MAY_OPEN_TAG = re.compile(
    r"(?<![a-z0-9])(r1|z1|qwq|think(ing)?|reason(er|ing))(?![a-z0-9])|qwen-?(3\.[5-9]|[4-9](?![0-9]*b))"
    r"|deepseek.(v3\.|v[4-9]|flash|pro)|glm-?(4\.[5-9]|[5-9])|kimi-k(2\.|[3-9])|minimax-m|nemotron|exaone|step-?3",
    re.IGNORECASE,
)
# Families that never do, unless `_MAY_OPEN_TAG` matches too. Any other name may be an alias of any model.
_NEVER_OPENS_TAG = re.compile(
    r"gpt-[3-9]|^o[1-9]|claude|gemini|grok|moonshot-v1|qwen-?(2|plus|max|turbo|long)", re.IGNORECASE
)
_REASONING_PARAMETER = re.compile("think|reason|template")  # parameters that can change the behaviour
# One untagged response does not prove that a model known to reason first has been reconfigured.
_UNTAGGED_RESPONSES_TO_RESET = 5


class ModelProfile:
    """The table is read at a process's first call, and written only when the behaviour changes."""

    def __init__(self, key: str, may_open_tag: bool, services: Services | None, *, is_agent: bool) -> None:
        self.services = services
        self._is_agent = is_agent
        self._key = key
        self._may_open_tag = may_open_tag
        self._opens_tag: bool | None = None
        self._is_loaded = False
        self._untagged_count = 0

    def should_buffer(self) -> bool:
        if self.services and not self._is_loaded:
            with suppress(Unavailable):
                if item := self.services.table.get(self._key):
                    self._opens_tag = json.loads(item.body)["opens_tag"]
                self._is_loaded = True
        return self._may_open_tag if self._opens_tag is None else self._opens_tag

    def record_response(self, reasoning: ReasoningFilter, *, is_complete_answer: bool) -> None:
        if reasoning.found_unopened_tag:
            self._untagged_count = 0
            self._store_behaviour(opens_tag=True)
        # An agent's response may come from another model than the last one did, or from none.
        elif self._is_agent and (self._opens_tag or reasoning.chunk_count < 2):
            return
        elif reasoning.found_reasoning_field:
            self._store_behaviour(opens_tag=False)
        # An opening tag proves nothing: some models repeat the one in their template.
        elif is_complete_answer and not reasoning.found_opening_tag:
            self._untagged_count += 1
            if not self._opens_tag or self._untagged_count >= _UNTAGGED_RESPONSES_TO_RESET:
                self._store_behaviour(opens_tag=False)

    def _store_behaviour(self, *, opens_tag: bool) -> None:
        previous, self._opens_tag = self._opens_tag, opens_tag
        is_default = previous is None and not (opens_tag or self._may_open_tag)
        if opens_tag == previous or is_default or not self.services:
            return
        item = Item(self._key, self.services.generate_token(), json.dumps({"opens_tag": opens_tag}))
        # A failed write only makes another process learn the behaviour again.
        with suppress(Conflict, Unavailable, Unconfirmed):
            stored = self.services.table.get(self._key)
            self.services.table.put(item, expected_version=stored.version if stored else None)


# Not on the `OpenAI` instance, which supplier code may construct for each call.
_profiles: dict[str, ModelProfile] = {}


def get_model_profile(url: str, model: str, params: Mapping[str, Any]) -> ModelProfile:
    reasoning_params = {name: value for name, value in params.items() if _REASONING_PARAMETER.search(name)}
    return _get_profile([url, model, reasoning_params], model, is_agent=False)


def get_agent_profile(*identity: str) -> ModelProfile:
    """The profile of the unknown models behind an agent or workflow."""
    return _get_profile(identity, "", is_agent=True)


def _get_profile(identity: Sequence[object], model: str, *, is_agent: bool) -> ModelProfile:
    key = "model#" + sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    services = get_active_services()
    if key not in _profiles or _profiles[key].services is not services:
        # Without a table, every process would buffer its first response from each unrecognized model.
        may_open_tag = _MAY_OPEN_TAG.search(model) or (services and not _NEVER_OPENS_TAG.search(model))
        _profiles[key] = ModelProfile(key, bool(may_open_tag), services, is_agent=is_agent)
    return _profiles[key]
