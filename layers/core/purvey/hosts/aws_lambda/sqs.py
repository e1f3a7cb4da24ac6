"""Adapts SQS events to a message consumer, and returns partial batch responses."""

from collections.abc import Callable

import msgspec

from purvey.engine.log import bind_order_id
from purvey.engine.ports import ReceivedMessage
from purvey.engine.services import Invocation, Services
from purvey.hosts.aws_lambda.invocation import Context, Event, create_invocation
from purvey.hosts.errors import report_unexpected_error
from purvey.orders.messages import MessageBody

# Returns the redelivery delay in seconds, or None if the message can be deleted.
type Consumer = Callable[[MessageBody, Invocation], int | None]


def consume_messages(services: Services, event: Event, context: Context, consumer: Consumer) -> Event:
    """Messages to be retried are reported as failures, because Lambda deletes all others from the queue."""
    invocation = create_invocation(services, context)

    def process_record(record: Event) -> bool:
        """Return whether the message can be deleted."""
        try:
            message = msgspec.json.decode(record["body"], type=MessageBody)
        except msgspec.DecodeError as error:
            report_unexpected_error(services, error)
            return False
        with bind_order_id(message.order_id):
            try:
                retry_delay_seconds = consumer(message, invocation)
                if retry_delay_seconds is None:
                    return True
                received = ReceivedMessage(record["eventSourceARN"], message, record["receiptHandle"])
                services.queues.delay_redelivery(received, retry_delay_seconds)
            except Exception as error:
                report_unexpected_error(services, error)
        return False

    failed_message_ids = [record["messageId"] for record in event["Records"] if not process_record(record)]
    return {"batchItemFailures": [{"itemIdentifier": message_id} for message_id in failed_message_ids]}
