"""What every host does with an error that no handler expected."""

from purvey.engine.log import log_failure
from purvey.engine.ports import HttpReply
from purvey.engine.services import Services

# Both markets interpret status 500 as an unknown outcome, which is accurate after an unexpected error.
INTERNAL_ERROR_RESPONSE = HttpReply(500, b'{"error":"internal"}')


def report_unexpected_error(services: Services, error: Exception) -> None:
    """Log and count `error`. If it propagated, the runtime would log its message, with any user data."""
    log_failure("The handler failed", error, local=services.settings.local)
    services.metrics.publish_metrics({"HandlerErrors": 1})
