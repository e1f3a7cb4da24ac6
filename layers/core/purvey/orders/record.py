"""The stored order. Encoded field names and defaults are the stored format: docs/explanation/storage.md."""

import hashlib
from typing import Any, Literal

from msgspec import Struct, field, msgpack
from msgspec.structs import force_setattr, replace

from purvey.orders import limits

FORMAT = 2

Market = Literal["relay", "slashx"]
Mode = Literal["sync", "async", "async_multi"]
State = Literal["working", "proposing", "selected", "completed", "failed", "cancelled"]
# Whether and how the supplier's code may be re-executed after a crash. "outside" (external) orders run none.
ExecutionPolicy = Literal["readonly", "plain", "steps", "outside"]
# "work": the action or its on_select. "stop": cancellation (try_cancel). "tidy": cleanup (on_cancel).
JobName = Literal["work", "stop", "tidy"]
CancelReason = Literal["user_cancelled", "expired", "no_selection"]
EventKind = Literal[
    # to Relay
    "completed", "failed", "proposal.add", "proposal.withdraw", "cancel_failed", "order.dispute",
    # to SlashX
    "answer",
    # to the supplier's webhook and group bots
    "order.created", "order.selected", "order.held", "order.incident", "order.ended", "order.input_requested",
]  # fmt: skip
StatusGroup = Literal["held", "undelivered", "waiting", "working", "done"]
Billing = Literal["none", "on_accept", "on_complete", "unknown"]  # "unknown": accepted in format 1
# "returned": in a response to a request that was still waiting. "acknowledged": a callback was accepted.
ResultStatus = Literal["returned", "acknowledged", "written_off"]
IncidentKind = Literal["written_off", "selection_withdrawn", "cleanup_failed"]
# "closed": the order ended, or its code went on, without the input.
InputStatus = Literal["open", "submitted", "timed_out", "closed"]
# Changed rows by collection and row number; see engine/pages.py.
Patch = dict[str, dict[int, Any]]

TERMINAL_STATES: frozenset[State] = frozenset({"completed", "failed", "cancelled"})
WEBHOOK = "webhook"
NOTIFICATION_PREFIX = "notice:"
ANONYMOUS_OWNER_PREFIX = "conversation:"  # of `Customer.user`, if the request had no user id
ERASED_MESSAGE = "这条记录已应要求删除，不会再次办理。"


def truncate_text(text: str, max_length: int) -> str:
    """Truncate `text` to `max_length` and replace lone surrogates, which UTF-8 cannot encode."""
    return text[:max_length].encode(errors="replace").decode()


class StoredStruct(Struct, omit_defaults=True, gc=False):
    """A record has no reference cycle, so the garbage collector need not track its parts."""


class FrozenStoredStruct(Struct, omit_defaults=True, gc=False, frozen=True):
    """Shared between the copies of a record."""


class Value(FrozenStoredStruct, frozen=True):
    """Opaque JSON text, inline or in the bucket under its hash. Read it with `OrderRepository.read_value`."""

    size: int
    text: str | None = None
    sha: str | None = None
    is_once_result: bool = field(name="once", default=False)  # only in `Record.steps`

    @classmethod
    def from_json(cls, data: bytes) -> "Value":
        return cls(len(data), data.decode())

    def compute_digest(self) -> str:
        return self.sha or hashlib.sha256((self.text or "").encode()).hexdigest()[:32]


class MarketPolicy(Struct, frozen=True, omit_defaults=True):
    """What the rules need to know about the order's market."""

    # The market takes a callback for each proposal and ending of an async order.
    has_task_events: bool = field(name="events", default=False)
    timeout_extensions: int = field(name="extensions", default=0)  # each assumed to equal the timeout
    accepts_disputes: bool = field(name="disputes", default=False)
    fee_basis_points: int | None = field(name="rate", default=None)  # None: the market charges no fee


class ActionSnapshot(StoredStruct):
    """The action's definition at acceptance, so that the rules never load the supplier's code."""

    mode: Mode
    execution_policy: ExecutionPolicy = field(name="code")
    timeout_seconds: int = 0
    eta_seconds: int | None = None
    on_select: bool = False
    on_cancel: bool = False
    try_cancel: bool = False
    # WEBHOOK and NOTIFICATION_PREFIX destinations
    subscribers: tuple[str, ...] = field(name="watchers", default=())
    market_policy: MarketPolicy = field(name="policy", default=MarketPolicy())
    retention_seconds: int = field(name="retention", default=limits.RETENTION_SECONDS)
    amount_cents: int | None = field(name="amount", default=None)  # what the customer pays the supplier
    billing: Billing = "none"
    fixed_fee_cents: int = field(name="fee", default=0)  # the market's fee for an action without an amount


class Customer(FrozenStoredStruct, frozen=True):
    user: str  # the market's user id
    name: str | None = None
    account: str | None = None  # the supplier's account id


class TokenCounts(Struct, frozen=True, array_like=True):
    """The tokens that back ends reported for an order. None: no response had that count."""

    prompt: int | None = None
    completion: int | None = None
    total: int | None = None


class Failure(FrozenStoredStruct, frozen=True):
    code: str
    message: str

    def __post_init__(self) -> None:
        force_setattr(self, "message", truncate_text(self.message, limits.MAX_FAILURE_MESSAGE_LENGTH))


class StoredProposal(StoredStruct):
    """A proposal. Proposals are never removed, so an index is a stable reference."""

    id: str
    document: Value  # {"proposal_id", "title", "content": {"data", "parts"?}, "price_cents"?, "eta_days"?}
    deliver: Value | None = None
    polled: bool = False  # listed in a poll response before its proposal.add event was sent
    withdrawn: bool = False
    reason: Value | None = None  # a JSON string
    snapshot: Value | None = None  # as `Record.input_snapshot`, relative to the document's data
    price_cents: int | None = field(name="price", default=None)  # as in `document`, which may be offloaded


class InputRequest(StoredStruct):
    """A call of `order.request_input`. Requests are never removed, so an index is a stable reference."""

    name: str
    model_path: str = field(name="model")  # "module:qualified name"
    document: Value  # {"title", "parts", "schema"}
    timeout_at: float | None = None
    status: InputStatus = "open"
    proposal_index: int | None = field(name="proposal", default=None)  # the selection that it belongs to
    data: Value | None = None
    snapshot: Value | None = None  # as `Record.input_snapshot`, relative to `data`


class WaitingRequest(StoredStruct):
    """A SlashX run waiting on this order: the request that placed it, or a click on one of its proposals."""

    id: str
    # Opaque to the rules. May contain a callback token, so it is never displayed.
    reply_context: str = field(name="address")
    callback: bool = False
    waits_until: float | None = None  # set if the response can only be sent on the open connection
    proposal_index: int | None = field(name="offer", default=None)  # the clicked proposal
    answer: Literal["proposals", "withdrawn", "ending"] | None = None  # never changes once set
    shown_indexes: tuple[int, ...] = field(name="shown", default=())  # the proposals in a "proposals" answer
    has_more_proposals: bool = field(name="more_may_come", default=False)  # as of the time of that answer


class Lease(FrozenStoredStruct, frozen=True):
    id: str
    until: float


class Job(StoredStruct):
    due_at: float
    lease: Lease | None = None
    failures: int = 0  # consecutive crashes
    retries: int = 0  # consecutive `Retry` exceptions
    # Held because the execution policy changed; after a resume it runs under the deployed policy.
    code_changed: bool = False


class IrreversibleSection(FrozenStoredStruct, frozen=True):
    """Code that must not run twice has started, and its outcome is not stored."""

    step: str | None  # None: the whole function
    was_committed: bool = False


class Divergence(FrozenStoredStruct, frozen=True):
    """What resuming an order permits, after it was held because its code skipped a finished `once`."""

    approved_step: str | None = None  # the new `once` that may start
    skipped_steps: tuple[str, ...] = ()  # finished `once` steps that need no replay


class CancelRequest(StoredStruct):
    reason: CancelReason
    waits_until: float = 0  # the requester waits for try_cancel until this time
    refused: bool = False
    refused_before: tuple[CancelReason, ...] = ()  # earlier requests, which had other reasons

    @property
    def refused_reasons(self) -> tuple[CancelReason, ...]:
        return (*self.refused_before, self.reason) if self.refused else self.refused_before


class Event(StoredStruct):
    """An undelivered outbox event. Its body is rendered only from immutable parts of the record."""

    id: str
    destination: str = field(name="to")  # a market's name, WEBHOOK or a notification destination
    kind: EventKind
    at: int
    due_at: float
    retry_deadline: float = field(name="give_up_at")
    proposal_index: int | None = field(name="offer", default=None)
    request_index: int | None = field(name="call", default=None)
    input_index: int | None = field(name="input", default=None)
    attempts: int = 0
    lease: Lease | None = None
    dead_lettered: bool = field(name="parked", default=False)
    # Kept only until the in-flight send ends
    discarded: bool = field(name="void", default=False)

    @property
    def failed_attempts(self) -> int:
        return self.attempts - bool(self.lease)  # `attempts` includes the in-flight attempt


class TimelineEntry(FrozenStoredStruct, frozen=True):
    at: int
    actor: str = field(name="who")  # "relay", "slashx", "code", "purvey" or an operator's name
    event_type: str = field(name="what")
    detail: str = field(name="note", default="")


class Incident(StoredStruct):
    """A possible loss of money that an operator must settle. See orders/incidents.py."""

    kind: IncidentKind
    at: int
    detail: str
    proposal_index: int | None = field(name="proposal", default=None)
    steps: dict[str, Value] = {}
    resolved: bool = False


class Record(StoredStruct, kw_only=True):
    format: int
    id: str
    market: Market
    task_id: str  # unguessable
    action: str
    action_snapshot: ActionSnapshot = field(name="terms")
    customer: Customer
    is_test: bool = False
    base_url: str = ""  # the URL that received the order; the base of file and admin links
    input: Value
    # The validated fields that differ from `input`. None: a format 1 order, or one that is never replayed.
    input_snapshot: Value | None = field(name="validated", default=None)
    fingerprint: str
    created_at: float
    deadline_at: float = 0  # for a sync order, when the market stops waiting for the response

    state: State = "working"
    committed: bool = False  # can no longer be cancelled, except through try_cancel
    held: str | None = None  # the hold reason, if the order needs an operator
    resumed: bool = False
    supplied_step: str | None = None  # the latest step whose result an operator supplied
    delegated: bool = field(name="handed_over", default=False)
    rejected: bool = field(name="turned_down", default=False)  # failed without being accepted
    progress: float | None = None
    token_counts: TokenCounts | None = field(name="tokens", default=None)
    result: Value | None = None  # {"data", "parts"?}
    failure: Failure | None = None
    ended_at: float | None = None
    reported_at: float | None = None  # when the market accepted the "completed" callback
    result_status: ResultStatus | None = None  # None: no result, or it has not reached the market yet
    cancel: CancelRequest | None = None
    dispute: Value | None = None  # a JSON string

    proposals: list[StoredProposal] = field(name="offers", default_factory=list)
    selected_index: int | None = field(name="chosen", default=None)
    selected_at: float | None = None
    waiting_requests: list[WaitingRequest] = field(name="calls", default_factory=list)

    jobs: dict[JobName, Job] = {}
    # Leases of workers that may still be running; on_cancel waits for them.
    revoked_leases: list[Lease] = field(name="lingering", default_factory=list)
    execution_count: int = field(name="runs", default=0)
    irreversible: IrreversibleSection | None = None
    steps: dict[str, Value] = {}
    sleeps: dict[str, float] = {}
    # The steps from before the first selection. Kept for on_cancel, which may have to undo them.
    proposing_steps: dict[str, Value] = {}
    step_errors: dict[str, Value] = {}  # errors that the supplier's function caught, by step name
    divergence: Divergence | None = None
    input_requests: list[InputRequest] = field(name="inputs", default_factory=list)

    outbox: list[Event] = []
    event_count: int = field(name="events_made", default=0)
    timeline: list[TimelineEntry] = []
    incidents: list[Incident] = []

    page_ids: tuple[str, ...] = field(name="pages", default=())  # oldest first
    patch: Patch = {}  # set only inside the item; the rules always see whole collections
    reconciled_at: float | None = field(name="swept_at", default=None)
    has_objects: bool = False
    # A tombstone without customer data, which keeps a repeated request from running again.
    is_erased: bool = field(name="erased", default=False)
    revision: int = 0
    # Ids of the latest writes, used to detect that a write with a lost response was applied.
    write_ids: list[str] = field(name="writes", default_factory=list)

    @property
    def has_ended(self) -> bool:
        return self.state in TERMINAL_STATES

    @property
    def is_collecting_proposals(self) -> bool:
        return self.action_snapshot.mode == "async_multi" and self.selected_index is None

    @property
    def selected_proposal(self) -> StoredProposal | None:
        return None if self.selected_index is None else self.proposals[self.selected_index]

    @property
    def valid_proposals(self) -> list[StoredProposal]:
        return [proposal for proposal in self.proposals if not proposal.withdrawn]

    @property
    def amount_cents(self) -> int | None:
        """The selected proposal's price, or else the price at acceptance."""
        price_cents = self.selected_proposal.price_cents if self.selected_proposal else None
        return self.action_snapshot.amount_cents if price_cents is None else price_cents

    @property
    def fee_cents(self) -> int | None:
        """The market's fee at its published rate, or None if the billing mode was not stored."""
        snapshot, rate = self.action_snapshot, self.action_snapshot.market_policy.fee_basis_points
        if self.state != "completed" or self.is_test or self.result_status == "written_off":
            return 0
        if snapshot.billing == "unknown" and snapshot.market_policy.accepts_disputes:
            return None
        if rate is None or snapshot.billing == "none":
            return 0
        if snapshot.amount_cents is None:
            return snapshot.fixed_fee_cents
        amount_cents = snapshot.amount_cents if snapshot.billing == "on_accept" else self.amount_cents
        return ((amount_cents or 0) * rate + 5000) // 10_000  # rounded half up

    @property
    def is_confirmed(self) -> bool:
        """Whether the result is known to have reached the market."""
        return self.result_status in ("returned", "acknowledged")

    @property
    def has_side_effects(self) -> bool:
        return self.action_snapshot.execution_policy != "readonly" and not self.is_test

    @property
    def open_incidents(self) -> list[Incident]:
        return [incident for incident in self.incidents if not incident.resolved]

    @property
    def correctable_step(self) -> str | None:
        """The step whose supplied result a resume replaces. A lost step takes precedence."""
        return self.supplied_step if self.held and not self.irreversible else None

    @property
    def pending_input(self) -> InputRequest | None:
        """The request that the order waits for. Only the latest can be open."""
        requests = self.input_requests
        return requests[-1] if requests and requests[-1].status == "open" else None

    @property
    def current_input_requests(self) -> list[InputRequest]:
        """The requests that a replay of the current selection sees."""
        return [
            request
            for request in self.input_requests
            if request.proposal_index == self.selected_index and request.status != "closed"
        ]

    @property
    def status_group(self) -> StatusGroup:
        if self.held:
            return "held"
        if self.open_incidents or (self.outbox and any(event.dead_lettered for event in self.outbox)):
            return "undelivered"
        if self.has_ended:
            return "done"
        if self.pending_input:
            return "waiting"
        awaits_selection = self.is_collecting_proposals and self.valid_proposals and not self.delegated
        return "working" if "work" in self.jobs or awaits_selection else "waiting"

    @property
    def status_groups(self) -> tuple[StatusGroup, ...]:
        """The groups that list the order, primary first. A dead letter does not hide a waiting order."""
        group = self.status_group
        if group == "undelivered" and replace(self, outbox=[], incidents=[]).status_group == "waiting":
            return "waiting", group
        return (group,)

    def copy(self) -> "Record":
        """Return a copy that shares only frozen parts. Each rule makes one, so it avoids `deep_copy`."""
        other = replace(self)
        other.action_snapshot, other.cancel = (
            replace(self.action_snapshot),
            self.cancel and replace(self.cancel),
        )
        other.jobs = {name: replace(job) for name, job in self.jobs.items()}
        other.outbox = [*map(replace, self.outbox)]
        other.proposals = [*map(replace, self.proposals)]
        other.waiting_requests = [*map(replace, self.waiting_requests)]
        other.input_requests = [*map(replace, self.input_requests)]
        other.incidents = [replace(item, steps={**item.steps}) for item in self.incidents]
        other.steps, other.proposing_steps = {**self.steps}, {**self.proposing_steps}
        other.step_errors, other.sleeps, other.patch = {**self.step_errors}, {**self.sleeps}, {**self.patch}
        other.timeline, other.write_ids = [*self.timeline], [*self.write_ids]
        other.revoked_leases = [*self.revoked_leases]
        return other

    def deep_copy(self) -> "Record":
        return msgpack.decode(msgpack.encode(self), type=Record)

    def carries_result(self, event: Event) -> bool:
        if event.request_index is None:
            return event.kind == "completed"
        return self.result is not None and self.waiting_requests[event.request_index].answer == "ending"

    def find_proposal_index(self, proposal_id: str) -> int | None:
        return next(
            (index for index, proposal in enumerate(self.proposals) if proposal.id == proposal_id), None
        )

    def find_input_request(self, name: str) -> InputRequest | None:
        return next((request for request in self.current_input_requests if request.name == name), None)

    def list_values(self) -> list[Value]:
        return self.list_item_values() + self.list_collection_values()

    def list_item_values(self) -> list[Value]:
        values = (self.input, self.input_snapshot, self.result, self.dispute)
        return [value for value in values if value is not None]

    def list_collection_values(self) -> list[Value]:
        values: list[Value | None] = [*self.steps.values(), *self.step_errors.values()]
        values += self.proposing_steps.values()
        for incident in self.incidents:
            values += incident.steps.values()
        for request in self.input_requests:
            values += (request.document, request.data, request.snapshot)
        for proposal in self.proposals:
            values += (proposal.document, proposal.deliver, proposal.reason, proposal.snapshot)
        return [value for value in values if value is not None]
