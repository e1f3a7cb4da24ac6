"""The metrics that the supervisor receives from all of its children."""

from collections import defaultdict
from collections.abc import Mapping


class MetricStore:
    def __init__(self) -> None:
        self.totals = defaultdict[str, float](float)  # the sum of each metric since the server started
        self.latest: dict[str, float] = {}
        self.unsaved = defaultdict[str, float](float)  # the sums that the alarms have not received yet

    def record_metrics(self, values: Mapping[str, float]) -> None:
        self.latest.update(values)
        for name, value in values.items():
            self.totals[name] += value
        self.add_unsaved_metrics(values)

    def add_unsaved_metrics(self, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self.unsaved[name] += value

    def record_web_process_death(self) -> None:
        totals = self.totals
        open_count = totals["StreamsStarted"] - totals["StreamsFinished"] - totals["StreamsInterrupted"]
        self.record_metrics({"HandlerErrors": 1, "StreamsInterrupted": max(0, open_count)})
