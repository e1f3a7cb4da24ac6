"""The work queue: publishes the article, then calls Relay back. On failure, SQS redelivers the message."""

import json
import os
import time
from html import escape
from typing import Any

import urllib3
from aws_lambda_powertools.metrics import MetricUnit
from aws_lambda_powertools.utilities.batch import BatchProcessor, EventType, process_partial_response
from aws_lambda_powertools.utilities.data_classes.sqs_event import SQSRecord
from aws_lambda_powertools.utilities.idempotency import IdempotencyConfig, idempotent_function
from aws_lambda_powertools.utilities.typing import LambdaContext
from shared import (
    compute_digest,
    config,
    get_relay_secrets,
    logger,
    metrics,
    orders,
    persistence,
    session,
    tracer,
)

s3 = session.client("s3", config=config)
http = urllib3.PoolManager()
# As long as the queue keeps a message.
idempotency_config = IdempotencyConfig(expires_after_seconds=4 * 86400)
processor = BatchProcessor(EventType.SQS)


@idempotent_function(
    data_keyword_argument="order_id", persistence_store=persistence, config=idempotency_config
)
def publish_article(order_id: str) -> dict[str, object]:
    order = orders.get_item(Key={"id": order_id}, ConsistentRead=True)["Item"]
    page = f"<h1>{escape(order['input']['title'])}</h1><p>{escape(order['input']['body'])}</p>"
    bucket, key = os.environ["BUCKET"], f"files/{order['task_id']}"
    s3.put_object(Bucket=bucket, Key=key, Body=page.encode(), ContentType="text/html")
    output = {"data": {"article_url": f"https://supplier.test/{key}"}}
    orders.update_item(
        Key={"id": order_id},
        UpdateExpression="SET #state = :state, #output = :output",
        ExpressionAttributeNames={"#state": "state", "#output": "output"},
        ExpressionAttributeValues={":state": "completed", ":output": output},
    )
    logger.info("Order completed", order_id=order_id)
    metrics.add_metric("OrdersCompleted", MetricUnit.Count, 1)
    return output


@tracer.capture_method(capture_response=False)
def process_record(record: SQSRecord) -> None:
    order_id, now = record.body, int(time.time())
    event = {
        "type": "completed",
        "rsp": "1.0",
        "order_id": order_id,
        "event_id": order_id,
        "occurred_at": now,
    }
    body = json.dumps(event | {"output": publish_article(order_id=order_id)}).encode()
    signature = f"t={now},v1={compute_digest(get_relay_secrets()[0], str(now), body)}"
    headers = {"Content-Type": "application/json", "X-Relay-Signature": signature}
    url = f"{os.environ['RELAY_CALLBACK_BASE']}/v1/callbacks/{order_id}"
    if (status := http.request("POST", url, body=body, headers=headers, timeout=10).status) != 200:
        raise RuntimeError(f"Relay answered {status}")


@logger.inject_lambda_context
@tracer.capture_lambda_handler(capture_response=False)
@metrics.log_metrics
def handler(event: dict[str, Any], context: LambdaContext) -> object:
    idempotency_config.register_lambda_context(context)
    return process_partial_response(event, process_record, processor, context)
