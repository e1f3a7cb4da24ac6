"""The ground truth about one order, and the invariants that are checked as each event occurs."""

from collections import defaultdict

NEVER_LOST = "promise 1, never lost"
ONE_RESULT = "promise 2, one final result"
AT_MOST_ONCE = "promise 3, never twice"
CANCEL_STOPS_WORK = "promise 4, cancelled means stopped"
TEST_ORDERS_ISOLATED = "promise 5, test orders run nothing real"
STREAM_ENDS = "promise 6, a stream ends once"
AUTHENTICATED = "promise 7, no request without a secret"
SAME_VALUES = "every execution sees the same values"
AGREEMENT = "both sides agree"
BILLING = "charges match side effects"
SALES = "sales records match orders"
PROTOCOL = "the protocol's own rules"
NO_UNEXPECTED_ERROR = "no unexpected error"


class Violation(BaseException):
    """Derives from `BaseException` so that the product's `except Exception` cannot catch it."""

    def __init__(self, rule, text, trace=None):
        super().__init__(f"{rule}: {text}")
        self.rule = rule
        self.trace = trace


class IrreversibleJob:
    """One irreversible operation in a system outside Purvey."""

    start_count = 0  # excludes attempts that raised Retry or Fail, which declare no side effect
    allowed_starts = 1  # an operator who verified that there was no side effect allows one more
    started_at = 0
    blocked_cancel = False  # a cancel was refused because this job had started
    resumed_after_commit = False  # an operator resumed the committed order; Retry cannot revert that
    receipt = None
    finished = False  # until then, try_cancel can stop it


class OrderTrace:
    def __init__(self, simulation, number, action_spec):
        random = simulation.random
        self.simulation = simulation
        self.number = number
        self.action_spec = action_spec
        self.prices_before_acceptance = set()  # of the code that validated its requests
        self.is_test = random.random() < 0.08
        self.path_selector = random.randrange(1, 10_000)  # selects the same code path in every execution
        self.padding = "很长的内容" * 2500 if random.random() < 0.04 else ""  # too large for the item
        self.input_padding = self.padding if random.random() < 0.6 else ""
        self.ignored_by_operators = random.random() < 0.15  # no operator ever reviews it
        self.concurrency = random.choice(("none", "none", "thread pool", "task group"))  # of its steps
        self.misuses_progress = random.random() < 0.03
        self.cleanup_always_fails = random.random() < 0.1
        self.customer = self.input_document = None
        self.item = None  # as last stored, with its pages merged into the body
        # Whether a response held the result, or was lost and may have held it.
        self.may_have_returned_result = False
        self.deleted = False
        self.changed_at = 0
        self.committed_at = None
        self.review_scheduled = False

        self.jobs = defaultdict(IrreversibleJob)  # by proposal (None without one) and name
        self.receipts = {}  # maps every produced result to its proposal id
        self.steps = {}
        self.validated_values = None  # the input's generated values, as its first execution saw them
        self.carriers = {}  # by proposal id: the branch in which its last once began
        self.operator_entry_count = 0  # in the stored timeline
        self.reviews = {}  # by proposal: the submitted token, or None after a timeout
        self.stopped = False  # by try_cancel
        self.cleaned_up = self.cleanup_finished = False
        self.cancelled = False  # Purvey has responded "cancelled"
        self.closed = set()  # proposal ids that operators withdrew; contains None once they failed the order
        self._remaining_interferences = 4

    def require(self, condition, rule, text):
        if not condition:
            raise Violation(rule, text, self)

    def maybe_interfere(self):
        """Schedules a concurrent customer or operator action, to make race conditions likely."""
        simulation = self.simulation
        if self._remaining_interferences and simulation.random.random() < simulation.interference_rate:
            self._remaining_interferences -= 1
            actions = (
                *self.customer.list_interfering_actions(),
                simulation.operators.interfere,
            )
            simulation.scheduler.schedule(
                simulation.random.random() ** 3 * 0.3,
                simulation.random.choice(actions),
                self,
            )

    def record_review(self, proposal, token):
        """Called for each accepted submission, and for each outcome that the code sees."""
        first_token = self.reviews.setdefault(proposal, token)
        self.require(first_token == token, AT_MOST_ONCE, f"the input was {first_token}, and then {token}")

    def create_receipt(self, proposal):
        receipt = f"R{self.number}x{len(self.receipts)}"
        self.receipts[receipt] = proposal
        return receipt

    def begin_job(self, proposal, name):
        job = self.jobs[proposal, name]
        job.start_count, job.started_at = job.start_count + 1, self.simulation.scheduler.now
        self.simulation.log_event(self, f"irreversible {name} begins")
        self.require(
            job.allowed_starts, BILLING, f"{name} restarted after the customer requested cancellation"
        )
        self.require(job.start_count <= job.allowed_starts, AT_MOST_ONCE, f"{name} was started again")
        is_exempt = self.stopped and name == "deliver"  # that job checks the external system first
        self.require(not self.cancelled or is_exempt, CANCEL_STOPS_WORK, f"{name} began after 'cancelled'")
        return job

    def record_side_effect(self, job, proposal):
        self.require(job.receipt is None, AT_MOST_ONCE, "a side effect happened twice")
        job.receipt = self.create_receipt(proposal)
        self.simulation.coverage["side effect"] += 1
        self.simulation.log_event(self, f"side effect {job.receipt}")

    def require_open_for(self, proposal):
        closed = None in self.closed or proposal in self.closed
        self.require(not closed, BILLING, "a side effect followed an operator's withdraw or fail")

    def require_valid_receipt(self, receipt, proposal):
        self.require(receipt in self.receipts, AT_MOST_ONCE, f"the result {receipt} was never produced")
        self.require(self.receipts[receipt] == proposal, BILLING, f"{receipt} is another proposal's result")
        self.require(not self.cancelled, ONE_RESULT, "completed after 'cancelled'")
