"""`Proposal`, and its conversion to and from the stored form."""

import json
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, Protocol

import msgspec
from msgspec import Meta, Struct
from pydantic import BaseModel

from purvey.orders import limits
from purvey.orders.record import StoredProposal
from purvey.supplier.errors import Invalid
from purvey.supplier.snapshot import create_snapshot, restore_snapshot


class ProposalModels(Protocol):
    """An action's models for proposal data and for output."""

    proposal: type[BaseModel] | None
    output: type[BaseModel]


@dataclass(frozen=True)
class Proposal[T = Any]:
    id: str
    title: str
    data: T
    price_cents: int | None = None
    eta_days: int | None = None


class _ProposalHeader(Struct, omit_defaults=True):
    id: Annotated[str, Meta(min_length=1, max_length=limits.MAX_PROPOSAL_ID_LENGTH)]
    title: Annotated[str, Meta(min_length=1, max_length=limits.MAX_PROPOSAL_TITLE_LENGTH)]
    price_cents: Annotated[int, Meta(ge=0, le=limits.MAX_AMOUNT_CENTS)] | None = None
    eta_days: Annotated[int, Meta(ge=0, le=limits.MAX_ETA_DAYS)] | None = None


def encode_proposal(action: ProposalModels, proposal: Proposal, deliver: object) -> StoredProposal:
    from purvey.supplier import outputs  # accepting an order imports `Proposal`, but encodes none

    assert action.proposal is not None
    try:
        header = msgspec.to_builtins(msgspec.convert(vars(proposal), _ProposalHeader))
    except ValueError as error:
        message, _, path = str(error).partition(" - at `$.")
        raise Invalid("proposal", [(path.rstrip("`"), message)]) from None
    validated = outputs.validate_content("proposal", action.proposal, proposal.data)
    content = outputs.serialize_content("proposal", action.proposal, validated)
    document = {
        "proposal_id": header.pop("id"),
        **header,
        "content": content,
    }
    return StoredProposal(
        proposal.id,
        outputs.encode_value("proposal", document, limits.MAX_OUTPUT_BYTES),
        None if deliver is None else outputs.encode_result(action.output, deliver, proposal.id),
        price_cents=proposal.price_cents,
        # on_select does not run for a proposal with `deliver`.
        snapshot=create_snapshot(action.proposal, validated.data, content["data"])
        if deliver is None
        else None,
    )


def decode_proposal(action: ProposalModels, stored: bytes, snapshot: bytes | None) -> Proposal:
    assert action.proposal is not None
    document = json.loads(stored)
    data = document["content"]["data"]
    # Without a snapshot (format 1) the serialized data is parsed. Its computed fields are not unknown fields.
    extra: Literal["ignore"] | None = (
        None if action.proposal.model_config.get("extra") == "allow" else "ignore"
    )
    parse_data = partial(action.proposal.model_validate_json, json.dumps(data), by_name=True, extra=extra)
    return Proposal(
        document["proposal_id"],
        document["title"],
        parse_data() if snapshot is None else restore_snapshot(action.proposal, snapshot, data, parse_data),
        document.get("price_cents"),
        document.get("eta_days"),
    )
