"""Transfer against release: no reply is lost or shown twice, and an unanswered turn is not charged."""

from collections import Counter

import pytest

from tests.simulation import mutations
from tests.simulation.order_trace import Violation
from tests.simulation.transfers import run_transfer_seed

SEEDS = range(100)
_STATE = "engine.conversation_state:Conversation"
MUTATIONS = {
    "a bound reply stays pending": (
        f"{_STATE}.resolve_turn",
        "= self.pending_numbers, []",
        "= self.pending_numbers, self.pending_numbers",
    ),
    "a release drops pending replies": (
        "engine.conversation_service:release_conversation",
        "conversation.is_released = True",
        "conversation.is_released, conversation.pending_numbers = True, []",
    ),
    "a lost response is not resent": (f"{_STATE}.verify_deliveries", "later_texts is None or", "True or"),
    "a shown reply is resent": (f"{_STATE}.verify_deliveries", "is None or any(", "is None and any("),
    "a repeated reply is stored again": (
        "engine.conversation_service:send_reply",
        "repeat_key in conversation.reply_ids",
        "False",
    ),
    "the agent runs during a transfer": (
        "markets.slashx.agent_turn:AgentTurn.serve_request",
        "if self._record.is_operator_turn",
        "if False",
    ),
}


def test_the_invariants_hold_and_each_race_occurs():
    coverage = sum(map(run_transfer_seed, SEEDS), Counter())
    endings = [f"turn ended with {code}" for code in ("NO_REPLY", "RELEASED", "SUPERSEDED", "CANCELLED")]
    expected = [
        "reply shown",
        "reply resent",
        "reply opened the agent's answer",
        "version conflict",
        *endings,
    ]
    assert [name for name in expected if not coverage[name]] == []


@pytest.mark.parametrize("name", MUTATIONS)
def test_each_mutation_is_detected(name, monkeypatch):
    monkeypatch.setitem(mutations.MUTATIONS, name, MUTATIONS[name])
    with mutations.apply_mutation(name), pytest.raises(Violation):
        sum(map(run_transfer_seed, SEEDS), Counter())
