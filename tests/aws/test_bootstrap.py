"""The tables in `purvey.bootstrap` must agree with template.yaml and the handlers in functions/."""

from functools import partial
from importlib import import_module
from pkgutil import resolve_name
from typing import get_args

import pytest

from purvey import bootstrap
from purvey.hosts.aws_lambda.environment import QUEUE_URL_VARIABLES
from purvey.orders.messages import QueueName
from purvey_cli import template
from tests.lambda_emulation.functions import parse_functions

TEMPLATE = template.load_template()
FUNCTIONS = parse_functions(TEMPLATE)
ENTRY_POINTS = {name: entry_point for name, (entry_point, _) in (bootstrap.ROUTES | bootstrap.JOBS).items()}


def test_every_function_in_the_template_is_a_route_or_a_job():
    assert ENTRY_POINTS.keys() == FUNCTIONS.keys()


@pytest.mark.parametrize("name", bootstrap.ROUTES)
def test_the_template_has_the_declared_routes(name):
    _, routes = bootstrap.ROUTES[name]
    assert {f"{method} {path}" for method, path in FUNCTIONS[name].routes} == set(routes)


@pytest.mark.parametrize("name", bootstrap.JOBS)
def test_a_job_consumes_the_declared_queues_and_has_no_route(name):
    _, queues = bootstrap.JOBS[name]
    variables = TEMPLATE["Globals"]["Function"]["Environment"]["Variables"]
    assert set(FUNCTIONS[name].queues) == {variables[QUEUE_URL_VARIABLES[queue]]["Ref"] for queue in queues}
    assert FUNCTIONS[name].routes == ()


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_a_handler_imports_its_declared_entry_point(name):
    assert resolve_name(ENTRY_POINTS[name]) in vars(import_module(f"functions.{name}")).values()


def test_every_queue_has_an_environment_variable():
    assert QUEUE_URL_VARIABLES.keys() == set(get_args(QueueName.__value__))


def test_lazily_imported_senders_exist():
    entry_points = [sender.args[0] for sender in bootstrap.senders.values() if isinstance(sender, partial)]
    assert entry_points
    assert all(callable(resolve_name(entry_point)) for entry_point in entry_points)
