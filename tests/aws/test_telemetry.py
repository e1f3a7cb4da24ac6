"""Logs and metrics on Lambda."""

import json
import logging
from datetime import date

from purvey.engine.log import bind_order_id
from purvey.hosts.aws_lambda.metrics import EmbeddedMetrics
from purvey.hosts.json_logging import JsonFormatter


def test_the_suppliers_own_log_lines_carry_the_order_id():
    def format_line():
        record = logging.makeLogRecord({"msg": "已上传\n第二行", "levelname": "INFO", "name": "service"})
        return json.loads(JsonFormatter().format(record))

    with bind_order_id("ord_1"):
        inside = format_line()
    assert (inside["order_id"], inside["message"]) == ("ord_1", "已上传\n第二行")
    assert "order_id" not in format_line()


def test_a_log_line_keeps_extra_fields_and_the_suppliers_own_exception():
    extra = {"action": "发布", "day": date(2027, 1, 4), "exc_info": (KeyError, KeyError("套餐"), None)}
    record = logging.makeLogRecord({"msg": "%d 篇", "args": (2,), "created": 0, **extra})
    line = json.loads(JsonFormatter().format(record))
    assert (line["message"], line["action"], line["day"]) == ("2 篇", "发布", "2027-01-04")
    assert (line["exception"], line["timestamp"]) == ("KeyError: '套餐'", "1970-01-01T00:00:00.000+00:00")


def test_metrics_have_no_dimension_that_the_alarms_would_miss(capsys, monkeypatch):
    monkeypatch.setenv("POWERTOOLS_SERVICE_NAME", "青禾")
    EmbeddedMetrics("Purvey/shop").publish_metrics({"HeldOrders": 0})
    line = json.loads(capsys.readouterr().out)
    (directive,) = line["_aws"]["CloudWatchMetrics"]
    assert (directive["Namespace"], directive["Dimensions"], line["HeldOrders"]) == ("Purvey/shop", [[]], [0])
