"""The limits and durations of the order rules, each with its reason."""

from datetime import timedelta, timezone

MINUTE, HOUR, DAY = 60, 3600, 86400
CHINA_TIMEZONE = timezone(timedelta(hours=8))  # for sales totals and displayed times

# Text lengths in characters, as Relay limits them.
MAX_PROPOSAL_ID_LENGTH = 128
MAX_PROPOSAL_TITLE_LENGTH = 200
MAX_WITHDRAW_REASON_LENGTH = 1000
MAX_FAILURE_MESSAGE_LENGTH = 2000
MAX_DISPUTE_REASON_LENGTH = 2000

MAX_ORDER_ID_LENGTH = 200  # a longer id is not looked up in the table
MAX_AMOUNT_CENTS = 100_000_000_000  # Relay's limit on a price or a fee
MAX_ETA_DAYS = 36_500
MAX_VALID_PROPOSALS = 50  # the maximum that a Relay poll response may list
MAX_PROPOSALS = 200  # withdrawn ones included
# A poll response lists them all; JSON escaping may double the size, within Lambda's 6 MB limit.
MAX_PROPOSALS_BYTES = 2_500_000
MAX_STEPS = 500
MAX_STEP_NAME_LENGTH = 100
MAX_STEP_BYTES = 4_000_000
MAX_STEPS_BYTES = 40_000_000  # a replay holds them all in memory
MAX_INPUT_BYTES = 260 * 1024  # Relay's 256 KB, plus a margin for differences in JSON encoding.
MAX_OUTPUT_BYTES = 1024 * 1024 - 400  # Relay's callback limit, less the event's other fields
MAX_UNSENT_EVENTS = 500
MAX_REPEATING_TIMELINE_ENTRIES = 60  # failed attempts; no other entry is ever removed
MAX_TIMELINE_DETAIL_LENGTH = 200

INLINE_BYTES = 32 * 1024  # every write is billed on the whole item
MAX_UNPAGED_BYTES = 2048  # of steps, proposals, events and timeline; an order with more gets pages
MAX_PATCH_BYTES = 2400  # compressed, it costs a long order no more than a short one
MAX_PAGED_VALUE_BYTES = 512  # every reader loads all pages, so a larger value gets its own object
# Larger items refuse `grows_record` commands, which leaves room within 400 KB to end the order.
MAX_GROWABLE_ITEM_BYTES = 300 * 1024

MAX_FAILURES = 6  # consecutive; about twenty minutes of retries with backoff
MAX_IMMEDIATE_RETRIES = 10  # later ones wait at least a second, so that the deadline bounds a `Retry` loop
# A test order's waits are cut to a second. Other orders are bounded by their deadline only.
MAX_TEST_EXECUTIONS = MAX_STEPS + 100

# Relay records a selection response shortly after it is sent, and rejects callbacks that arrive earlier.
COMPLETED_AFTER_SELECT_SECONDS = 2
WITHDRAW_AFTER_SELECT_SECONDS = 3
# The conformance run cancels immediately after ordering, and waits only 90 s for a result.
TEST_START_SECONDS = 2
TEST_SLEEP_SECONDS = 1

TRY_CANCEL_WAIT_SECONDS = 2  # within Relay's 3 s response timeout
LEASE_MARGIN_SECONDS = 10  # added to the invocation's deadline to allow for clock skew
# Relay's longest poll interval, so that Relay's own cancel arrives first.
DEADLINE_GRACE_SECONDS = 15 * MINUTE
RESUME_GRACE_SECONDS = DAY
# Minimum interval between re-enqueues, so that a backlogged queue does not fill with duplicates.
RECONCILE_INTERVAL_SECONDS = 2 * MINUTE
DELIVERY_TIMEOUT_SECONDS = 72 * HOUR  # covers an outage that lasts a weekend
DISPUTE_WINDOW_SECONDS = 72 * HOUR
SYNC_RESPONSE_SECONDS = 60  # both markets stop waiting for a response after this
RESULT_PICKUP_SECONDS = 5 * MINUTE  # several polls; a result that is not collected by then is written off
RETENTION_SECONDS = 90 * DAY  # the stored default of `ActionSnapshot.retention_seconds`
MIN_RETENTION_SECONDS = 8 * DAY  # Relay may ask for a result again for this long
MAX_RETENTION_SECONDS = 3660 * DAY
