"""Relay's request envelopes. Unknown fields are ignored at any depth."""

import math
from functools import cache
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from purvey.orders.record import CancelReason
from purvey.supplier.json_text import find_request_violation, replace_lone_surrogates

MAX_BODY_BYTES = 2 * 1024 * 1024  # the largest input with every character escaped, plus a margin

_OrderId = Annotated[str, Meta(pattern=r"^ord_[0-9A-Za-z]{10,40}\Z")]
_Id = Annotated[str, Meta(min_length=1, max_length=128)]
_RelayUid = Annotated[str, Meta(pattern=r"^u_[0-9A-Za-z_]{8,64}\Z")]
# Floats, because 5.0 is an integer in JSON.
_Time = Annotated[float, Meta(ge=1_700_000_000, multiple_of=1)]


class MalformedEnvelopeError(Exception):
    pass


class Envelope(Struct, frozen=True):
    rsp: Annotated[str, Meta(pattern=r"^1\.[0-9]+\Z")]
    issued_at: _Time


class Ping(Envelope, frozen=True):
    challenge: Annotated[str, Meta(min_length=16, max_length=128)]


class User(Struct, frozen=True):
    relay_uid: _RelayUid
    supplier_user_ref: Annotated[str, Meta(max_length=256)] | None = None
    display_name: Annotated[str, Meta(max_length=100)] | None = None


class OrderEnvelope(Envelope, frozen=True):
    order_id: _OrderId


class Invoke(OrderEnvelope, frozen=True):
    action: Annotated[str, Meta(pattern=r"^[a-z][a-z0-9_]{1,63}\Z")]
    manifest_version: Annotated[float, Meta(ge=1, multiple_of=1)]
    input: dict[str, Any]
    user: User
    idempotency_key: str
    deadline_at: _Time | None = None

    def __post_init__(self) -> None:
        if self.idempotency_key != self.order_id:
            raise ValueError("idempotency_key must equal order_id")


class TaskEnvelope(OrderEnvelope, frozen=True):
    task_id: _Id


class Poll(TaskEnvelope, frozen=True):
    pass


class Cancel(TaskEnvelope, frozen=True):
    reason: CancelReason


class Select(TaskEnvelope, frozen=True):
    proposal_id: _Id


class VerifyBinding(Envelope, frozen=True):
    relay_uid: _RelayUid
    code: Annotated[str, Meta(min_length=4, max_length=128)]


class _TypeTag(Struct):
    type: str


_TYPES: dict[str, type[Envelope]] = {
    "ping": Ping,
    "action.invoke": Invoke,
    "task.poll": Poll,
    "task.cancel": Cancel,
    "proposal.select": Select,
    "binding.verify": VerifyBinding,
}


def parse_envelope(body: bytes) -> Envelope | None:
    """Return None for an unknown envelope type."""
    if len(body) > MAX_BODY_BYTES:
        raise MalformedEnvelopeError(
            f"The body is {len(body):,} bytes, over the limit of {MAX_BODY_BYTES:,}. Send less."
        )
    if violation := find_request_violation(body):
        raise MalformedEnvelopeError(f"The body is over a limit. {violation}.")
    try:
        # msgspec does not validate UTF-8 in the fields that it skips.
        (text := replace_lone_surrogates(body)).decode()
        envelope_type = _TYPES.get(msgspec.json.decode(text, type=_TypeTag).type)
        return _get_decoder(envelope_type).decode(text) if envelope_type else None
    except msgspec.ValidationError as error:
        raise MalformedEnvelopeError(f"The envelope is not valid RSP 1.x: {error}") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise MalformedEnvelopeError(f"The body is not UTF-8 JSON: {error}") from None


@cache
def _get_decoder(envelope_type: type[Envelope]) -> msgspec.json.Decoder[Envelope]:
    return msgspec.json.Decoder(envelope_type, float_hook=_parse_number)


def _parse_number(text: str) -> float | int:
    """As in Relay's JavaScript, 5.0 equals 5, both for validation and for duplicate detection."""
    number = float(text)
    if not math.isfinite(number):
        raise ValueError("Number out of range")
    return int(number) if number.is_integer() and abs(number) < 2**53 else number
