"""A model of AI Relay, written from its protocol. Each seed picks an interpretation of unspecified cases."""

import hmac
from functools import partial

from greenlet import getcurrent
from msgspec import json

from purvey.engine.ports import HttpReply
from purvey.markets.relay.handler import handle_request
from tests.simulation.fake_aws import CRASHED
from tests.simulation.order_trace import AUTHENTICATED, BILLING, PROTOCOL, Violation

UNREACHABLE = {"status": "unreachable"}  # the request was never sent
UNKNOWN = {"status": "unknown"}  # a 5xx, or no response
UNAUTHORIZED = {"status": "unauthorized"}
_REFETCH_SECONDS = 10


def build_signature_header(secret, body, timestamp):
    signed_at = b"%d" % timestamp
    return (
        f"t={signed_at.decode()},v1={hmac.digest(secret.encode(), signed_at + b'.' + body, 'sha256').hex()}"
    )


def is_temporary(response):
    return response["status"] == "failed" and response["error"]["code"] in ("temporary", "rate_limited")


def _handle_envelope(services, type, body, header, invocation):
    reply, process = handle_request(services, body, header, invocation), getcurrent().process
    starts_work = type in ("action.invoke", "proposal.select") and process.trace.action_spec.mode != "sync"
    if (process.had_effect or (starts_work and process.changed_order)) and reply.status == 200:
        is_accurate = not is_temporary(json.decode(reply.body))
        process.trace.require(
            is_accurate, BILLING, f"{type} took effect, but the response reported a temporary failure"
        )
    return reply


class Relay:
    def __init__(self, simulation):
        self._simulation = simulation
        self._scheduler = simulation.scheduler
        self.orders = {}
        self.secret = "whsec_first"
        self.old_secret, self.rotated_at = None, 0
        self.secret_stored_at = None  # when the supplier saved the current one
        self.down_until = 0
        self.accepts_early_callbacks = simulation.random.random() < 0.5
        self.accepts_unselected_results = simulation.random.random() < 0.5
        self.repeats_cancel_and_select = simulation.random.random() < 0.5
        self.includes_state_in_replies = simulation.random.random() < 0.5
        self.trusts_temporary_after_unknown = simulation.random.random() < 0.3

    def wait_until_up(self):
        while self._scheduler.now < self.down_until:
            self._scheduler.sleep(
                self.down_until - self._scheduler.now + self._simulation.random.random() * 60
            )

    def send(self, trace, envelope, observe_response=None):
        """`observe_response` receives the supplier's response immediately, even if it is then lost."""
        simulation = self._simulation
        self.wait_until_up()
        if simulation.faults.should_inject("request lost"):
            return UNREACHABLE
        sent_at, secret, stored_at = self._scheduler.now, self.secret, self.secret_stored_at
        body = json.encode({"rsp": "1.0", "issued_at": int(sent_at), **envelope})
        simulation.simulate_network_delay()
        reply = simulation.aws.invoke_function(
            "intake",
            trace,
            _handle_envelope,
            envelope["type"],
            body,
            build_signature_header(secret, body, sent_at),
        )
        if reply is CRASHED or reply.status >= 500:
            response = UNKNOWN
        elif reply.status == 401:
            if stored_at and sent_at > stored_at + _REFETCH_SECONDS + 28:
                raise Violation(PROTOCOL, "a valid signature was rejected", trace)
            response = UNAUTHORIZED
        else:
            response = json.decode(reply.body)
            if "RELAY_SECRET" not in simulation.secrets_ever_set and not is_temporary(response):
                raise Violation(AUTHENTICATED, "an envelope was served with no secret set", trace)
        if simulation.history is not None:
            request_summary = " ".join(
                envelope.get(name, "") for name in ("type", "reason", "proposal_id")
            ).strip()
            simulation.log_event(trace, f"Relay's {request_summary} is answered {response}")
        if (
            observe_response
            and response is not UNKNOWN
            and response is not UNAUTHORIZED
            and not is_temporary(response)
        ):
            observe_response(envelope, response, sent_at)
        if simulation.faults.should_inject("response lost"):
            self._scheduler.sleep(simulation.random.choice((0, 60)))
            return UNKNOWN
        simulation.simulate_network_delay()
        return response

    def connect(self, process, url, body, headers):
        """Returns a function that delivers the callback, or None if the connection fails."""
        order, event = self.orders[url.rpartition("/v1/callbacks/")[2]], json.decode(body)
        order.monitor.check_callback(event, body, process.started_at)
        if self._scheduler.now < self.down_until:
            return None
        return partial(self._receive_callback, order, event, body, headers["X-Relay-Signature"])

    def _receive_callback(self, order, event, body, header):
        simulation, now = self._simulation, self._scheduler.now
        if simulation.faults.should_inject("callback answered 5xx or 429"):
            return HttpReply(simulation.random.choice((429, 500, 503)), b"<html>", {"retry-after": "3"})
        signed_at = int(header[2:].partition(",")[0])
        secrets = [self.secret] + [self.old_secret] * (now < self.rotated_at + 86400)
        is_valid = abs(now - signed_at) <= 300 and any(
            header == build_signature_header(secret, body, signed_at) for secret in secrets
        )
        order.trace.require(is_valid, PROTOCOL, "a callback's signature is wrong or stale")
        if simulation.faults.should_inject("callback answered 401"):
            return HttpReply(401, b"{}")
        status, code = order.handle_callback(event)
        if simulation.history is not None:
            simulation.log_event(
                order.trace, f"callback {event['type']} {event['event_id']}: {status} {code}"
            )
        reply = {"error": {"code": code}} if code else {"ok": True}
        return HttpReply(
            status, json.encode(reply | {"status": order.state} if self.includes_state_in_replies else reply)
        )
