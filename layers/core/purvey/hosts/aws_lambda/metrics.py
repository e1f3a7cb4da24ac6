"""CloudWatch metrics through Powertools, which is imported on first use."""

from collections.abc import Mapping

from purvey.engine.log import logger


class EmbeddedMetrics:
    """The Metrics port in CloudWatch's embedded metric format: values are extracted from the log."""

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace

    def publish_metrics(self, values: Mapping[str, float]) -> None:
        from aws_lambda_powertools.metrics import EphemeralMetrics, MetricUnit

        if not values:
            return
        try:
            metrics = EphemeralMetrics(namespace=self._namespace)
            metrics.service = ""  # POWERTOOLS_SERVICE_NAME would add a dimension that the alarms lack.
            for name, value in values.items():
                metrics.add_metric(name, MetricUnit.Count, value)
            metrics.flush_metrics()
        except Exception:
            logger.warning("Metrics could not be published")
