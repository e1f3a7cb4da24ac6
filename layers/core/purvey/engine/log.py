"""Logging for the engine. The host formats the log records."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from purvey.engine.ports import Unavailable, Unconfirmed
from purvey.supplier.errors import Invalid, PurveyError

logger = logging.getLogger("purvey")
# The formatter adds this to every line, the supplier's own included.
order_id: ContextVar[str | None] = ContextVar("order_id", default=None)
_ORDER_ID_ATTRIBUTE = "_purvey_order_id"


@contextmanager
def bind_order_id(bound_id: str) -> Iterator[None]:
    token = order_id.set(bound_id)
    try:
        yield
    except Exception as error:  # the error may be logged outside this context
        vars(error).setdefault(_ORDER_ID_ATTRIBUTE, bound_id)
        raise
    finally:
        order_id.reset(token)


def log_failure(message: str, error: BaseException, *, local: bool) -> None:
    """Log the type and stack of `error`.

    Third-party error messages can quote inputs and keys, so they are logged only if `local` is true.
    """
    details = {"error": type(error).__name__, "stack": "".join(traceback.format_tb(error.__traceback__))}
    # Validator messages and dict keys may contain personal data.
    if isinstance(error, Invalid) and not local:
        fields = dict.fromkeys(path.partition(".")[0] for path, _ in error.problems)
        details["cause"] = f"Invalid {error.subject}. {', '.join(fields)}".strip()
    elif local or isinstance(error, PurveyError | Unavailable | Unconfirmed):
        details["cause"] = str(error)
    if bound_id := vars(error).get(_ORDER_ID_ATTRIBUTE):
        details["order_id"] = bound_id
    logger.error(message, extra=details)
