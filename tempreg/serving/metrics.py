"""The server's Prometheus metrics."""

import collections
from collections.abc import Mapping
from typing import Any, get_args

from numpy.typing import NDArray
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from tempreg.data.conversion import UnreadableCells
from tempreg.ensemble.predictions import PREDICTION
from tempreg.registry.records.state import UnsafeCause
from tempreg.serving.alias_watcher import AliasWatcher

_BUCKET_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)


class ServerMetrics:
    """One server's metrics. No label value comes from a request or a training row."""

    def __init__(self, watcher: AliasWatcher) -> None:
        self.registry = CollectorRegistry()
        scope: dict[str, Any] = {"namespace": "tempreg", "registry": self.registry}
        self.requests = Counter("requests", "Requests, by HTTP status.", ["status"], **scope)
        self.request_seconds = Histogram(
            "request_duration_seconds", "Request latency.", buckets=_BUCKET_SECONDS, **scope
        )
        self.batches = Counter("batches", "Batches of small requests.", **scope)
        self._rows = Counter("rows", "Rows computed.", **scope)
        self._withheld_rows = Counter("withheld_rows", "Rows with no prediction.", **scope)
        self._certified_rows = Counter(
            "certified_rows", "Rows, by each certified radius.", ["kind", "radius"], **scope
        )
        self._unreadable_cells = Counter(
            "unreadable_cells", "Cells that were read as missing.", ["column"], **scope
        )
        self._unknown_categories = Counter(
            "unknown_categories", "Cells with a category that no head knows.", ["column"], **scope
        )
        Gauge("model_version", "The version that serves.", **scope).set_function(
            lambda: watcher.current.number
        )
        Gauge("degraded", "1 if /health reports a problem.", **scope).set_function(
            lambda: watcher.get_health()["problem"] is not None
        )
        unsafe = Gauge("unsafe_version", "1 if the version holds such rows.", ["cause"], **scope)
        for cause in get_args(UnsafeCause):
            unsafe.labels(cause).set_function(lambda cause=cause: cause in watcher.unsafe_causes)  # type: ignore[misc]

    def count_rows(self, columns: Mapping[str, NDArray[Any]]) -> None:
        """Count the rows of the result `columns`."""
        predictions = columns[PREDICTION].tolist()
        self._rows.inc(len(predictions))
        self._withheld_rows.inc(predictions.count(None))
        for name, radii in columns.items():
            if (threat := name.removeprefix("certified_")) != name:
                for radius, row_count in collections.Counter(radii.tolist()).items():
                    self._certified_rows.labels(threat, radius).inc(row_count)

    def count_cells(self, unreadable: UnreadableCells) -> None:
        """Count a request's unreadable cells and unknown categories, by column."""
        for column, cell_count in unreadable.counts.items():
            self._unreadable_cells.labels(column).inc(cell_count)
        for column, cell_count in unreadable.unknown_counts.items():
            self._unknown_categories.labels(column).inc(cell_count)
