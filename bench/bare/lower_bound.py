"""The lower bound: only Purvey's AWS calls for one order, through botocore, with an item of equal size."""

import os
from functools import cache
from typing import Any

import botocore.session
from botocore.config import Config

session: Any = botocore.session.Session()
config = Config(parameter_validation=False, retries={"mode": "standard", "total_max_attempts": 1})
secrets, dynamodb, sqs = (
    session.create_client(name, config=config) for name in ("secretsmanager", "dynamodb", "sqs")
)


@cache
def get_secret() -> object:
    return secrets.get_secret_value(SecretId=os.environ["PURVEY_SECRET_ID"])["SecretString"]


def handler(event: dict[str, Any], context: object) -> object:
    get_secret()
    key = os.urandom(16).hex()
    texts = {"pk": key, "version": key, "body": event["body"], "tray": "lower_bound", "placed": key}
    item = {
        name: {"S": text} for name, text in (texts | {"action": "lower_bound", "state": "working"}).items()
    }
    dynamodb.put_item(
        TableName=os.environ["PURVEY_TABLE"],
        Item=item | {"due_at": {"N": "4000000000"}, "due_shard": {"N": "0"}},
        ConditionExpression="attribute_not_exists(pk)",
        ReturnValuesOnConditionCheckFailure="ALL_OLD",
    )
    message = {"Id": "0", "MessageBody": f'{{"order_id":"{key}"}}', "DelaySeconds": 0}
    sqs.send_message_batch(QueueUrl=os.environ["PURVEY_QUEUE_WORK"], Entries=[message])
    return {"statusCode": 200, "body": '{"status":"accepted"}', "isBase64Encoded": False}
