"""One conversation under faults: a customer who keeps transferring it, and an operator who releases it."""

import re
import uuid
from contextlib import suppress
from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import patch

from greenlet import getcurrent
from msgspec import json

from purvey.engine import conversation_service, conversations
from purvey.engine.conversation_state import MAX_RESENDS, ConversationRefused
from purvey.markets.slashx import agent_turn, runs
from tests.simulation import slashx
from tests.simulation.fake_aws import CRASHED
from tests.simulation.fault_injection import schedule_incidents
from tests.simulation.order_trace import AT_MOST_ONCE, BILLING, NEVER_LOST, NO_UNEXPECTED_ERROR, Violation
from tests.simulation.simulation import Simulation, patch_product

CONVERSATION_ID = conversations.compute_conversation_id("talk", "user", "conversation")
_REPLY = re.compile(r"R\d+;")
_TRANSFER_MESSAGE = "已转人工"
_TURN_COUNT, _OPERATION_COUNT = 14, 10


class TransferScenario:
    def __init__(self, simulation):
        self._simulation, self._random, self._scheduler = simulation, simulation.random, simulation.scheduler
        self._history = [{"role": "assistant", "content": {"text": "欢迎"}}]
        self._turn_count = 0
        self._agent_run_ids, self._stored_replies, self._shown_replies = set(), set(), set()
        self._release_attempt_count = 0  # odd while a release may be in progress
        self._transferred_at_release_count = None  # set when the customer sees a transfer
        self._is_operator_done = self._has_exhausted_resends = False

    def create_agent(self, function, chat, timeout_seconds):
        """Replaces `AgentExecutor`."""
        if chat.run_id in self._agent_run_ids:
            raise Violation(AT_MOST_ONCE, "one runId ran its agent twice")
        if chat.extensions.get("transferred_at") == self._release_attempt_count:
            raise Violation(AT_MOST_ONCE, "the agent ran while an operator had the conversation")
        self._agent_run_ids.add(chat.run_id)
        process, directive, chunks = getcurrent().process, None, [[f"助手：{chat.text}"]]
        if chat.text.startswith("转人工"):
            directive = chat.transfer_to_operator(
                _TRANSFER_MESSAGE + chat.text, idle_timeout=timedelta(days=7)
            )
            chunks = []

        def read_chunks(_):
            process.sleep(self._random.random() * 2)
            return chunks.pop() if chunks else None

        return SimpleNamespace(
            is_streaming=False,
            has_usage=False,
            directive=directive,
            read_chunks=read_chunks,
            request_stop=lambda: None,
        )

    def run_customer(self):
        for _ in range(_TURN_COUNT):
            self._send_turn("转人工" if self._random.random() < 0.3 else "在吗", is_reliable=False)
            self._scheduler.sleep(self._random.random() ** 3 * 90)
        while not self._is_operator_done or self._scheduler.now < self._simulation.faults.faults_end_at + 700:
            self._scheduler.sleep(100)
        self._send_turn("还在吗", is_reliable=True)
        if (lost := self._stored_replies - self._shown_replies) and not self._has_exhausted_resends:
            raise Violation(NEVER_LOST, f"the replies {sorted(lost)} were never shown")

    def run_operator(self):
        for number in range(_OPERATION_COUNT):
            self._scheduler.sleep(self._random.random() ** 2 * 120)
            if self._random.random() < 0.3:
                self._release_attempt_count += 1
                if self._call_desk(conversation_service.release_conversation, CONVERSATION_ID):
                    self._simulation.coverage["release"] += 1
                self._scheduler.sleep(31)  # an unconfirmed write may be applied this late
                self._release_attempt_count += 1
            else:
                text = f"R{number};"
                if self._call_desk(
                    conversation_service.send_reply, "op", CONVERSATION_ID, text, reply_id=text
                ):
                    self._stored_replies.add(text)
        self._is_operator_done = True

    def _call_desk(self, operation, *arguments, **options):
        """Repeats the operation until it gets a response. Returns whether it succeeded."""

        def handle_request(services, invocation):
            with suppress(conversations.ConversationNotFound, ConversationRefused):
                operation(services, *arguments, **options)
                return True
            return False

        while (result := self._simulation.aws.invoke_function("desk", None, handle_request)) is CRASHED:
            self._scheduler.sleep(5)
        return result

    def _send_turn(self, text, *, is_reliable):
        random, release_count = self._random, self._release_attempt_count
        self._turn_count += 1
        request = {
            "runId": str(uuid.UUID(int=self._turn_count)),
            "userId": "user",
            "conversationId": "conversation",
            "client": {"capabilities": ["stream"] * (random.random() < 0.5)},
            "input": {"text": f"{text}{self._turn_count}。"},
            "history": self._history,
            "extensions": {"transferred_at": self._transferred_at_release_count}
            | ({"slashxAsync": {}} if random.random() < 0.6 else {}),
        }
        run = SimpleNamespace(body=json.encode(request), release_count=release_count)
        if not is_reliable and random.random() < 0.15:
            self._scheduler.schedule(random.random() * 3, self._post_request, run, 0)
        abandon_seconds = 1000 if is_reliable else random.choice((2, 20, 1000, 1000))
        for _ in range(2):
            if envelope := self._post_request(run, abandon_seconds):
                break
        if envelope and envelope["runStatus"] == "running":
            run_id = envelope["nextPoll"]["url"].rpartition("/")[2]
            if not is_reliable and random.random() < 0.3:  # the customer writes again without waiting
                self._scheduler.schedule(0, self._poll_run, run, run_id, is_reliable)
            else:
                self._poll_run(run, run_id, is_reliable)
        else:
            self._end_run(run, envelope, is_reliable)

    def _post_request(self, run, abandon_seconds):
        """The function is not notified of a disconnect, as on Lambda."""
        now, connection = self._scheduler.now, slashx.Connection(self._scheduler)
        envelope = slashx.send_signed_request(self._simulation, None, "talk", run.body, now, connection)
        return envelope if self._scheduler.now <= now + abandon_seconds else None

    def _poll_run(self, run, run_id, is_reliable):
        headers = {"authorization": f"Bearer {slashx.TOKEN}"}
        for remaining_count in reversed(range(self._random.choice((2, 15)))):
            self._scheduler.sleep(5)
            route = runs.poll_run if remaining_count else runs.cancel_run
            reply = self._simulation.aws.invoke_function("poll", None, route, run_id, headers)
            if reply is not CRASHED and reply.status == 200:
                envelope = json.decode(reply.body)
                if envelope["runStatus"] != "running":
                    self._end_run(run, envelope, is_reliable)
                    return

    def _end_run(self, run, envelope, is_reliable):
        coverage = self._simulation.coverage
        if item := self._simulation.aws.table.get(conversations.KEY_PREFIX + CONVERSATION_ID):
            resend_count = json.decode(item.body).get("resend_count", 0)
            coverage["reply resent"] += bool(resend_count)
            self._has_exhausted_resends |= resend_count >= MAX_RESENDS
        if not envelope or envelope["runStatus"] != "success":
            coverage[f"turn ended with {envelope and envelope['error']['code']}"] += 1
            return
        if not is_reliable and self._random.random() < 0.1:
            coverage["response lost"] += 1
            return
        text = envelope["messages"][0]["content"]["text"]
        replies = _REPLY.findall(text)
        if len(set(replies) - self._shown_replies) < len(replies):
            raise Violation(AT_MOST_ONCE, f"a reply in {text!r} was shown twice")
        if not (replies or "助手" in text or _TRANSFER_MESSAGE in text):
            raise Violation(BILLING, f"an unanswered turn was charged for {text!r}")
        self._shown_replies.update(replies)
        coverage["reply shown"] += len(replies)
        coverage["reply opened the agent's answer"] += bool(replies and "助手" in text)
        self._history = [*self._history, {"role": "assistant", "content": {"text": text}}]
        if _TRANSFER_MESSAGE in text and run.release_count % 2 == 0:
            self._transferred_at_release_count = run.release_count


def run_transfer_seed(seed):
    """Returns the coverage counters. Raises `Violation` if an invariant fails."""
    simulation = Simulation(seed)
    scenario = TransferScenario(simulation)
    with patch_product(), patch.object(agent_turn, "AgentExecutor", scenario.create_agent):
        schedule_incidents(simulation)
        simulation.scheduler.schedule(0, scenario.run_customer)
        simulation.scheduler.schedule(0, scenario.run_operator)
        if not simulation.scheduler.run(300_000):
            raise Violation(NO_UNEXPECTED_ERROR, "actors are still scheduled")
    return simulation.coverage
