"""The assembly: routes, jobs, senders and services.

Entry points are "module:function" strings, so that each Lambda function imports only what it uses.
The keys of ROUTES and JOBS are modules in functions/. A test compares both tables with template.yaml.
"""

import os
from collections.abc import Mapping
from functools import cache, partial
from importlib import import_module
from typing import TYPE_CHECKING

from purvey.engine.active_services import activate_services
from purvey.engine.services import Services
from purvey.hosts.json_logging import configure_json_logging
from purvey.supplier.errors import PurveyError
from purvey.supplier.secrets import set_secret_lookup

if TYPE_CHECKING:
    from purvey.engine.dispatcher import DeliveryResult, Sender, Senders
    from purvey.orders.record import Event, Record
    from purvey.supplier.app import Supplier

# Function: (entry point, HTTP routes).
ROUTES = {
    "intake": ("purvey.markets.relay.handler:handle_request", ["POST /relay"]),
    "chat": ("purvey.markets.slashx.asgi:create_chat_app", ["POST /slashx/{agent}/json"]),
    "stream": ("purvey.markets.slashx.asgi:create_chat_app", ["POST /slashx/{agent}"]),
    "poll": ("purvey.markets.slashx.runs:poll_run", ["GET /runs/{id}"]),
    "cancel": ("purvey.markets.slashx.runs:cancel_run", ["DELETE /runs/{id}"]),
    "desk": (
        "purvey.admin.asgi:create_admin_app",
        [
            *("GET /api/{proxy+}", "POST /api/{proxy+}", "DELETE /api/{proxy+}"),
            *("GET /desk", "GET /desk/{proxy+}", "POST /desk/{proxy+}", "GET /files/{id}"),
        ],
    ),
}
# Function: (entry point, queues that it consumes). A job without a queue runs every minute.
JOBS = {
    "worker": ("purvey.engine.worker:run_due_job", ["work"]),
    "courier": ("purvey.engine.dispatcher:dispatch_events", ["callbacks", "notices"]),
    "sweeper": ("purvey.engine.reconciler:reconcile_due_items", []),
}


def _call_sender(entry_point: str, services: Services, record: "Record", event: "Event") -> "DeliveryResult":
    module_name, _, function_name = entry_point.partition(":")
    sender: Sender = getattr(import_module(module_name), function_name)
    return sender(services, record, event)


def _send_to_relay(services: Services, record: "Record", event: "Event") -> "DeliveryResult":
    from purvey.engine.dispatcher import DeliveryResult

    if not services.settings.relay_callback_base:
        return DeliveryResult("retry", "This is a local run, and RELAY_CALLBACK_BASE is not set")
    return _call_sender("purvey.markets.relay.callbacks:send_callback", services, record, event)


# Destination: sender. Each sender's module is imported for the first event to that destination.
senders: "Senders" = {
    "relay": _send_to_relay,
    "slashx": partial(_call_sender, "purvey.markets.slashx.callbacks:send_callback"),
    "webhook": partial(_call_sender, "purvey.admin.webhooks:send_webhook"),
    "notice": partial(_call_sender, "purvey.admin.notifications:send_notification"),
}


@cache
def get_services() -> Services:
    """Return the process-wide services. The first call also configures logging and secret lookup."""
    if "AWS_LAMBDA_FUNCTION_NAME" in os.environ:
        configure_json_logging()
    services = build_services(os.environ)
    set_secret_lookup(lambda name: services.secrets.verify_credentials(lambda entries: entries.get(name)))
    activate_services(services)
    return services


def build_services(environ: Mapping[str, str]) -> Services:
    from purvey.hosts.aws_lambda.environment import build_aws_services  # the server needs no botocore

    return build_aws_services(environ, load_app)


def load_app() -> "Supplier":
    app: Supplier | None = getattr(import_module("service"), "app", None)
    if app is None:
        raise PurveyError("layers/service/service.py defines no `app`. Add `app = Supplier(...)`.")
    return app
