"""The worker: consumes the work queue, and runs the supplier's code for one order."""

from purvey import bootstrap
from purvey.engine.services import Invocation
from purvey.engine.worker import run_due_job
from purvey.hosts.aws_lambda.invocation import Context, Event
from purvey.hosts.aws_lambda.sqs import consume_messages
from purvey.orders.messages import MessageBody


def handler(event: Event, context: Context) -> Event:
    services = bootstrap.get_services()

    def run_job(message: MessageBody, invocation: Invocation) -> None:
        run_due_job(services, message, invocation, bootstrap.senders)

    return consume_messages(services, event, context, run_job)
