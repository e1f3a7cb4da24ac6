"""Runs one function as an action with steps."""

from datetime import timedelta

from tests.sample_supplier import STEPS, create_job_market, raise_error

MINUTE = timedelta(minutes=1)


def fail_first_call(calls, error=None):
    calls.append("call")
    return raise_error(error or ConnectionError()) if len(calls) == 1 else "ok"


def run_job(job, **options):
    market, _ = create_job_market(job, **(options or STEPS))
    order = market.order("job")
    market.run()
    return order
