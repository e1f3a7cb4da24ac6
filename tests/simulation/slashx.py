"""A model of SlashX, written from its protocol: long runs, and chats that wait on the connection."""

import hmac
import math
import re
from functools import partial

from msgspec import json

from purvey.engine.ports import HttpReply
from purvey.markets.slashx import handler, runs
from purvey.markets.slashx.response_writer import ClientDisconnectedError
from tests.simulation.fake_aws import BASE_URL, CRASHED
from tests.simulation.order_trace import AUTHENTICATED, BILLING, ONE_RESULT, PROTOCOL, STREAM_ENDS, Violation

TOKEN, SIGNING_SECRET = "bot-token", "signing-secret"
# The timeouts of a waiting request in docs/explanation/chats.md, plus 10 s for clock skew.
_JSON_WAIT_SECONDS, _STREAM_WAIT_SECONDS = 60, 310
_RECEIPT = re.compile(r"R\d+xp?\d+")
_BEARER = {"authorization": f"Bearer {TOKEN}"}


class Connection:
    def __init__(self, scheduler, disconnects_at=math.inf):
        self._scheduler = scheduler
        self._disconnects_at = disconnects_at
        self.status, self.streams, self.body = None, False, b""
        self.client_disconnected = self.process_killed = False

    def start_response(self, status, headers):
        self.status, self.streams = status, headers["content-type"].startswith("text/event-stream")

    def write(self, data):
        if self._scheduler.now >= self._disconnects_at:
            self.client_disconnected = True
            raise ClientDisconnectedError
        self.body += data


def post_chat(services, agent, headers, body, connection, invocation):
    handler.handle_request(services, "POST", f"/slashx/{agent}", headers, body, invocation, connection)


def send_signed_request(simulation, trace, agent, body, sent_at, connection):
    """Returns the response envelope as SlashX would store it, or None if there is none."""
    timestamp_bytes = b"%d" % sent_at
    digest = hmac.digest(SIGNING_SECRET.encode(), timestamp_bytes + b"." + body, "sha256").hex()
    headers = {
        **_BEARER,
        "x-slashx-timestamp": timestamp_bytes.decode(),
        "x-slashx-signature": f"sha256={digest}",
    }
    connection.process_killed = (
        simulation.aws.invoke_function("stream", trace, post_chat, agent, headers, body, connection)
        is CRASHED
    )
    if connection.status == 200 and "SLASHX_BOT_TOKEN" not in simulation.secrets_ever_set:
        raise Violation(AUTHENTICATED, "a chat was served with no secret set", trace)
    if connection.streams:
        return _read_stream(simulation, trace, connection)
    return json.decode(connection.body) if connection.status == 200 and connection.body else None


def _read_stream(simulation, trace, connection):
    simulation.coverage["stream"] += 1
    frames = [frame.split("\ndata: ") for frame in connection.body.decode().split("\n\n")[:-1]]
    terminal_events = [name for name, _ in frames if name != "event: delta"]
    ends_once = terminal_events in (["event: done"], ["event: error"]) and frames[-1][0] == terminal_events[0]
    if not (
        ends_once or (not terminal_events and (connection.process_killed or connection.client_disconnected))
    ):
        raise Violation(STREAM_ENDS, f"a stream's terminal events were {terminal_events}", trace)
    simulation.interrupted_stream_count += not terminal_events and not connection.client_disconnected
    if "event: error" in terminal_events:
        return {"runStatus": "error", **json.decode(frames[-1][1])}
    deltas = (json.decode(data) for name, data in frames if name == "event: delta")
    text = "".join(delta["messages"][0]["content"]["text"] for delta in deltas)
    # Any text is billed, whether or not "done" follows.
    return {"runStatus": "success", "messages": [{"content": {"text": text}}]} if text else None


def connect(simulation, process, url, body, headers):
    run = simulation.slashx_runs[url.rpartition("/")[2]]
    run.trace.require(headers["x-slashx-callback-token"] == run.token, PROTOCOL, "a wrong callback token")
    envelope = json.decode(body)
    run.observe_response("callback", envelope, simulation.scheduler.now)
    return partial(run.handle_callback, envelope)


class Conversation:
    """One user's order: the message that places it, and the user's button clicks."""

    def __init__(self, simulation, trace):
        self.simulation, self.trace = simulation, trace
        self.long_runs = simulation.random.random() < 0.65
        self.runs = []
        self.buttons = []
        self.delivered_by = None
        self.inflight_post_count, self._waits_until = 0, 0

    def is_waiting_at(self, timestamp):
        """Whether a response could still reach the user."""
        return self.long_runs or self.inflight_post_count or timestamp <= self._waits_until

    def on_post_ended(self, may_stream):
        self.inflight_post_count -= 1
        wait = _STREAM_WAIT_SECONDS if may_stream else _JSON_WAIT_SECONDS
        self._waits_until = max(self._waits_until, self.simulation.scheduler.now + wait)

    def list_interfering_actions(self):
        return (
            self.runs[-1].poll_run,
            self.runs[-1].cancel_run,
            self.runs[-1].repeat_request,
            self.click_button,
        )

    def run_actor(self):
        self._send_text(f"{self.trace.number} {self.trace.input_padding}")

    def click_button(self, _=None):
        if self.buttons and len(self.runs) < 5:
            self._send_text(self.simulation.random.choice(self.buttons))

    def _send_text(self, text):
        self.runs.append(run := Run(self, text))
        run.run_actor()


class Run:
    def __init__(self, conversation, text):
        self._conversation, self.trace = conversation, conversation.trace
        self._simulation = simulation = conversation.simulation
        self._scheduler, self._random = simulation.scheduler, simulation.random
        self.id = f"00000000-0000-4000-8000-{self.trace.number:08}{len(conversation.runs):04}"
        self.token = f"token-{self.id}"
        self._is_listing = text.startswith("查看")  # recomputed for each request, as no order stores it
        simulation.slashx_runs[self.id] = self
        self._may_stream = self._random.random() < 0.6
        request = {
            "schemaVersion": "slashx.request.v1",
            "runId": self.id,
            "userId": "tester" if self.trace.is_test else "user-1",
            "client": {"capabilities": ["stream"] if self._may_stream else []},
            "input": {"text": text},
        }
        if conversation.long_runs:
            callback = {
                "callbackUrl": f"https://slashx.test/callbacks/{self.id}",
                "callbackToken": self.token,
                "callbackExpiresAt": int(self._scheduler.now + 7200) * 1000,
            }
            request["extensions"] = {"slashxAsync": callback if self._random.random() < 0.7 else {}}
        self._body = json.encode(request)
        self.address = self._final_envelope = self.receipt = None
        self._finalized_at = math.inf
        self.status = None  # as SlashX records it: only "success" is charged
        self.abandon_reason = None  # why SlashX stopped waiting for the response

    def run_actor(self):
        for wait in (0, 1, 4)[: self._random.choice((1, 3))]:
            self._scheduler.sleep(wait)
            if envelope := self._post_request():
                break
        self._handle_envelope(envelope)
        if self.address and self._random.random() < 0.15:
            self._scheduler.schedule(self._random.random() ** 4 * 200, self.cancel_run)
        abandons_at, interval = self._scheduler.now + 2 * self.trace.action_spec.timeout + 1800, 3
        while self.address and not self.status and self._scheduler.now < abandons_at:
            self._scheduler.sleep(interval)
            interval *= 4
            if not self.status:
                self.poll_run()
        if not self.status:
            self.status = "error"
            self.abandon_reason = (
                "stopped polling committed work" if self.address else "lost the connection or its response"
            )

    def poll_run(self, _=None):
        self._send_request("poll", runs.poll_run)

    def cancel_run(self, _=None):
        if not self.status:
            self._send_request("cancel", runs.cancel_run)

    def repeat_request(self, _=None):
        if self.address:
            self._post_request()

    def handle_callback(self, envelope):
        if self._simulation.faults.should_inject("callback answered 5xx or 429"):
            return HttpReply(503, b"")
        if self.status:
            return HttpReply(409, b"")
        self._handle_envelope(envelope)
        return HttpReply(200, b"")

    def _post_request(self):
        simulation, sent_at = self._simulation, self._scheduler.now
        if simulation.faults.should_inject("request lost"):
            return None
        disconnects_early = not self._conversation.long_runs and self._random.random() < 0.2
        connection = Connection(
            self._scheduler, sent_at + self._random.random() * 70 if disconnects_early else math.inf
        )
        simulation.simulate_network_delay()
        self._conversation.inflight_post_count += 1
        envelope = send_signed_request(
            simulation, self.trace, self.trace.action_spec.name, self._body, sent_at, connection
        )
        self._conversation.on_post_ended(self._may_stream)
        if connection.process_killed or (
            envelope and _find_receipt(envelope) and not connection.client_disconnected
        ):
            self.trace.may_have_returned_result = True
        simulation.log_event(self.trace, f"SlashX's run {self.id[-1]} is sent: HTTP {connection.status}")
        return self._return_response("request", envelope, sent_at)

    def _send_request(self, request_kind, handler):
        if self.address and not self._simulation.faults.should_inject("request lost"):
            sent_at = self._scheduler.now
            self._simulation.simulate_network_delay()
            reply = self._simulation.aws.invoke_function("poll", self.trace, handler, self.address, _BEARER)
            if reply is CRASHED or (reply.status == 200 and _find_receipt(json.decode(reply.body))):
                self.trace.may_have_returned_result = True
            if reply is not CRASHED and reply.status < 500:
                self.trace.require(reply.status == 200, PROTOCOL, f"a {request_kind} got HTTP {reply.status}")
                self._handle_envelope(self._return_response(request_kind, json.decode(reply.body), sent_at))

    def _return_response(self, request_kind, envelope, sent_at):
        if envelope:
            self.observe_response(request_kind, envelope, sent_at)
        if self._simulation.faults.should_inject("response lost"):
            return None
        self._simulation.simulate_network_delay()
        return envelope

    def observe_response(self, request_kind, envelope, sent_at):
        trace, status = self.trace, envelope["runStatus"]
        if self._simulation.history is not None:
            self._simulation.log_event(
                trace, f"SlashX's run {self.id[-1]}, {request_kind}: {status} {envelope.get('error', '')}"
            )
        if status == "running":
            trace.require(
                sent_at < self._finalized_at, ONE_RESULT, "a run was running after its final response"
            )
            return
        if status == "cancelled":
            trace.cancelled = True
        if receipt := _find_receipt(envelope):
            trace.require_valid_receipt(receipt, trace.receipts.get(receipt))
            conversation = self._conversation
            conversation.delivered_by = conversation.delivered_by or self
            trace.require(conversation.delivered_by is self, BILLING, "two runs were billed for one delivery")
        # Only a run that was accepted has a stored response.
        if (self.address or request_kind == "callback") and not self._is_listing:
            self._final_envelope, self._finalized_at = (
                self._final_envelope or envelope,
                min(self._finalized_at, self._scheduler.now),
            )
            trace.require(
                envelope == self._final_envelope,
                ONE_RESULT,
                f"two final responses: {self._final_envelope} and {envelope}",
            )

    def _handle_envelope(self, envelope):
        if not envelope or self.status:
            return
        if envelope["runStatus"] == "running":
            url = envelope["nextPoll"]["url"]
            self.trace.require(url.startswith(BASE_URL + "/"), PROTOCOL, "a poll address on another origin")
            self.address = url.rpartition("/")[2]
            return
        self.status = envelope["runStatus"]
        if envelope.get("error", {}).get("code") == "UNFINISHED":
            self.abandon_reason = "could wait no longer on the connection"
        self.receipt = _find_receipt(envelope)
        conversation = self._conversation
        if self.status == "success":
            content = envelope["messages"][-1]["content"]
            buttons = [
                *content.get("actions", ()),
                *(card["actions"][0] for card in content.get("cards", ())),
            ]
            conversation.buttons = [button["value"] for button in buttons] or conversation.buttons
        if not self.receipt and self._random.random() < 0.85:
            self._scheduler.schedule(self._random.random() ** 3 * 60, conversation.click_button)


def _find_receipt(envelope):
    match = envelope["runStatus"] == "success" and _RECEIPT.search(
        envelope["messages"][-1]["content"]["text"]
    )
    return match[0] if match else None
