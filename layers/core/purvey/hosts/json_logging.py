"""JSON logs through Powertools, which is imported on first use."""

import logging
import os
import sys
from functools import cached_property

from purvey.engine.log import order_id

# At INFO or WARNING these log complete URLs, and the URL of a group bot or a file is a credential.
QUIET_LIBRARIES = ("httpx", "httpcore", "urllib3", "botocore", "mangum")


class JsonFormatter(logging.Formatter):
    """Adds the current order id and delegates to Powertools, which is imported for the first record."""

    @cached_property
    def _powertools_formatter(self) -> logging.Formatter:
        from aws_lambda_powertools.logging.formatter import LambdaPowertoolsFormatter

        return LambdaPowertoolsFormatter(
            utc=True,
            use_rfc3339=True,
            json_deserializer=str,  # A message that contains JSON stays a string.
            serialize_stacktrace=False,  # The `exception` field already contains the traceback.
            xray_trace_id=None,
            function_name=os.environ.get("AWS_LAMBDA_FUNCTION_NAME"),
        )

    def format(self, record: logging.LogRecord) -> str:
        if (current_order_id := order_id.get()) is not None:
            vars(record).setdefault("order_id", current_order_id)
        return self._powertools_formatter.format(record)


def configure_json_logging() -> None:
    """Write the records of all loggers, including the supplier's, to stdout as JSON lines."""
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    for name in QUIET_LIBRARIES:
        logging.getLogger(name).setLevel(logging.ERROR)
