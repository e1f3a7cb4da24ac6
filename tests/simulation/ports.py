"""A simulated process, and wrappers that add latency, faults and crashes to the in-memory ports."""

from functools import partial

from purvey.engine.ports import Conflict, Unavailable, Unconfirmed, get_then_create
from purvey.engine.secrets import Secrets
from purvey.engine.services import Services, Settings

SETTINGS = Settings("https://relay.test", frozenset({"slashx.test"}))


class ProcessKilled(BaseException):
    """The process was killed. The product never catches this."""


class Process:
    """A warm Lambda environment, with its own secret cache and its own clock."""

    def __init__(self, simulation, function):
        self.simulation = simulation
        self.function = function
        self.name = f"{function}-{next(simulation.aws.process_numbers)}"
        self.release = simulation.aws.release
        self.skew = simulation.random.uniform(-1, 1) * simulation.aws.skew_seconds
        self.started_at = self.killed_at = 0
        self.trace = None
        self.changed_order = self.had_effect = False  # in this invocation
        self._scheduler = simulation.scheduler
        self._next_random = simulation.random.random
        self.should_inject = simulation.faults.should_inject
        self.services = Services(
            table=Table(self),
            queues=Queues(self),
            bucket=Bucket(self),
            http=Http(self),
            clock=self,
            random=simulation.random,
            metrics=simulation.aws.metrics,
            secrets=Secrets(self._fetch_secret, self),
            settings=SETTINGS,
            load_app=self._load_app,
            call_later=self._call_later,
        )
        self._timers = []

    def _call_later(self, delay_seconds, callback):
        self._timers.append((self._scheduler.now + delay_seconds, callback))
        return lambda: None  # a cancelled callback may have begun, so each must be harmless

    def run_supplier_code(self, seconds):
        """Lets `seconds` pass in the supplier's code, during which the timer thread runs."""
        end_time = self._scheduler.now + seconds
        while self._timers and self._timers[0][0] < end_time:
            due_at, callback = self._timers.pop(0)
            self.sleep(due_at - self._scheduler.now)
            callback()
        self.sleep(end_time - self._scheduler.now)

    def _load_app(self):
        price_cents = self.simulation.price_cents
        if self.trace and (self.trace.item is None or self.trace.deleted):
            self.trace.prices_before_acceptance.add(price_cents)
        return self.release.load_app(price_cents)

    def now(self):
        return self._scheduler.now + self.skew

    def sleep(self, seconds):
        remaining_seconds = self.killed_at - self._scheduler.now
        if seconds >= remaining_seconds:
            self._scheduler.sleep(max(0, remaining_seconds))
            self.simulation.faults.record_fault("killed at the deadline")
            self.kill()
        self._scheduler.sleep(max(0, seconds))

    def kill(self):
        self.killed_at = 0
        raise ProcessKilled

    def begin_call(self):
        """Simulates the request's latency, during which any other actor may run."""
        if self.should_inject("crash before a call"):
            self.kill()
        self._simulate_latency()

    def complete_call(self):
        self._simulate_latency()
        if self.should_inject("crash after a call"):
            self.kill()

    def begin_aws_call(self):
        self.begin_call()
        if self._scheduler.now < self.simulation.aws.down_until or self.should_inject("throttled call"):
            self.complete_call()
            raise Unavailable("Throttled")

    def call_aws(self, operation, *arguments, **options):
        self.begin_aws_call()
        result = operation(*arguments, **options)
        self.complete_call()
        return result

    def _simulate_latency(self):
        seconds = self._next_random()
        if self.should_inject("slow call"):
            self.sleep(seconds * 2)
        elif self.should_inject("frozen process"):
            self.sleep(seconds * 70)
        else:
            self.sleep(seconds * 0.02)

    def _fetch_secret(self):
        return self.call_aws(self.simulation.aws.secret.copy)


class Table:
    def __init__(self, process):
        self._process = process
        self._aws = process.simulation.aws

    def get(self, key):
        return self._process.call_aws(self._aws.table.get, key)

    def put(self, item, *, expected_version, entries=()):
        self._apply_write(partial(self._aws.put, entries=entries), item, expected_version)

    def __getattr__(self, name):
        """Reads and idempotent writes, which need only latency, throttling and crashes."""
        return partial(self._process.call_aws, getattr(self._aws.table, name))

    def create_unless_exists(self, item, other_key):
        return get_then_create(self, item, other_key)

    def delete_expired(self, now):
        """Makes no call on DynamoDB, where TTL deletes expired rows."""

    def delete(self, key, *, version):
        self._apply_write(self._aws.delete, key, version)

    def list_due_keys(self, until, limit):
        stale = self._process.should_inject("stale index")
        return self._process.call_aws(
            self._aws.list_stale_due_keys if stale else self._aws.table.list_due_keys, until, limit
        )

    def list_by_status_group(self, status_group, *, before, limit):
        return self._process.call_aws(
            self._aws.table.list_by_status_group, status_group, before=before, limit=limit
        )

    def _apply_write(self, write, subject, version):
        process = self._process
        simulation, trace = process.simulation, process.trace
        if trace:
            trace.maybe_interfere()
        process.begin_aws_call()
        if process.should_inject("write applied late"):
            delay = simulation.random.choice((0.1, 2, 30)) * simulation.random.random()
            simulation.scheduler.schedule(delay, write, process.name, trace, subject, version)
        elif not process.should_inject("write lost, no reply"):
            conflict = write(process.name, trace, subject, version)
            process.changed_order |= not conflict and bool(getattr(subject, "index_entry", None))
            if not process.should_inject("write applied, reply lost"):
                process.complete_call()
                if conflict:
                    raise Conflict(conflict.current)
                return
        process.sleep(simulation.random.choice((0.01, 1.5)))
        raise Unconfirmed("No reply")


class Queues:
    def __init__(self, process):
        self._process = process

    def delete_dead_letters(self, is_resolved, *, timeout_seconds):
        dead_letters = self._process.simulation.aws.dead_letters
        for message in list(dead_letters):
            if is_resolved(message) and message in dead_letters:
                dead_letters.remove(message)

    def send_messages(self, messages):
        self._process.call_aws(self._process.simulation.aws.enqueue_messages, messages)
        if self._process.should_inject("message sent, reply lost"):
            raise Unavailable("No reply")


class Bucket:
    def __init__(self, process):
        self._process = process
        self._bucket = process.simulation.aws.bucket

    def put(self, key, data):
        self._process.simulation.coverage["value spilled to the bucket"] += 1
        self._process.call_aws(self._bucket.put, key, data)
        if self._process.should_inject("crash after an upload"):
            self._process.kill()

    def __getattr__(self, name):
        return partial(self._process.call_aws, getattr(self._bucket, name))

    def delete_expired(self, now):
        """Makes no call on S3, where a lifecycle rule deletes expired objects."""

    def delete_by_prefix(self, prefix):
        self._process.call_aws(self._delete_by_prefix, prefix)

    def _delete_by_prefix(self, prefix):
        self._process.simulation.on_objects_deleted(prefix)
        self._bucket.delete_by_prefix(prefix)


class Http:
    def __init__(self, process):
        self._process = process

    def post(self, url, body, headers, *, timeout_seconds):
        process = self._process
        simulation = process.simulation
        if process.trace:
            process.trace.maybe_interfere()
        process.begin_call()
        receive = simulation.hosts[url.split("/")[2]](process, url, body, headers)
        if receive is None or process.should_inject("request lost"):
            raise Unavailable("No connection")
        if process.should_inject("callback late"):
            simulation.scheduler.schedule(timeout_seconds * simulation.random.uniform(1, 3), receive)
        else:
            reply = receive()
            if not process.should_inject("response lost"):
                process.complete_call()
                return reply
        process.sleep(timeout_seconds)
        raise Unavailable("No reply in time")
