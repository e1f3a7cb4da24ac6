"""Which tasks the scheduler starts as exclusive, and what an exclusive task excludes."""

import itertools
from unittest import mock

import pytest

from purvey.hosts.server.metrics import MetricStore
from purvey.hosts.server.process_pool import Child
from purvey.hosts.server.scheduler import Scheduler
from purvey.orders.messages import MessageBody, QueueMessage


@pytest.fixture
def scheduler():
    pool, process_ids = mock.Mock(children={}), itertools.count()

    def start_worker_process(_):
        child = Child(str(next(process_ids)), mock.Mock(), [mock.Mock()])
        return pool.children.setdefault(child.id, child)

    pool.start_worker_process = start_worker_process
    config = mock.Mock(worker_count=8, timeouts={"worker": 900}, is_only_server=True)
    scheduler = Scheduler(config, pool, MetricStore(), mock.Mock())
    scheduler.timers = []
    scheduler.call_later = lambda _, callback: scheduler.timers.append(callback)
    return scheduler


def deliver_job(scheduler, order_id, **options):
    scheduler.enqueue_messages([QueueMessage("work", MessageBody(order_id))], **options)
    scheduler.start_tasks()


def list_running_tasks(scheduler):
    return [(worker.task.order_id, worker.task.is_exclusive) for worker in scheduler.list_busy_workers()]


def test_a_duplicate_waits_until_the_exclusive_task_has_stored_its_lease(scheduler):
    deliver_job(scheduler, "ord_1", is_from_request=True)
    deliver_job(scheduler, "ord_1")
    deliver_job(scheduler, "ord_2")
    assert list_running_tasks(scheduler) == [("ord_1", True), ("ord_2", False)]

    scheduler.list_busy_workers()[0].task.is_exclusive = False
    scheduler.timers.pop()()
    scheduler.start_tasks()
    assert list_running_tasks(scheduler) == [("ord_1", False), ("ord_2", False), ("ord_1", False)]


def test_a_task_is_not_exclusive_beside_a_running_task_of_its_order(scheduler):
    deliver_job(scheduler, "ord_1")
    deliver_job(scheduler, "ord_1", is_from_request=True)
    assert list_running_tasks(scheduler) == [("ord_1", False)] * 2


def test_no_task_is_exclusive_on_a_shared_database(scheduler):
    scheduler.config.is_only_server = False
    deliver_job(scheduler, "ord_1", is_from_request=True)
    assert list_running_tasks(scheduler) == [("ord_1", False)]
