"""The proxy's Prometheus metrics. With several processes, prometheus_client's multiprocess mode sums them."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, multiprocess, values

from windowfit.store import Store
from windowfit.telemetry import Metrics

_DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_PUBLISH_INTERVAL_SECONDS = 1


@contextmanager
def share_metrics(directory: str) -> Iterator[None]:
    """Keep the metrics that this process and its children create during the block in files in `directory`."""
    previous_directory = os.environ.get(_DIRECTORY_VARIABLE)
    previous_class = values.ValueClass
    os.environ[_DIRECTORY_VARIABLE] = directory
    values.ValueClass = values.get_value_class()  # type: ignore[no-untyped-call]  # It was chosen at import time.
    try:
        yield
    finally:
        values.ValueClass = previous_class
        del os.environ[_DIRECTORY_VARIABLE]
        if previous_directory is not None:
            os.environ[_DIRECTORY_VARIABLE] = previous_directory


def remove_process_gauges(pid: int) -> None:
    """Remove the gauges of a process that has exited. Its counters stay in the sums."""
    multiprocess.mark_process_dead(pid)  # type: ignore[no-untyped-call]


class ProxyMetrics:
    """`registry` is what a scrape returns. `has_process_metrics` adds the CPU time and memory of this process."""

    def __init__(self, store: Store, *, has_process_metrics: bool) -> None:
        self._store = store
        self._is_shared = _DIRECTORY_VARIABLE in os.environ
        local_registry = CollectorRegistry()
        self.call_metrics = Metrics(local_registry)
        self.call_metrics.stores.add(store)
        self.calls_in_progress = Gauge(
            "windowfit_calls_in_progress",
            "Requests that are being relayed.",
            registry=local_registry,
            multiprocess_mode="livesum",
        )
        self.registry = local_registry
        if self._is_shared:
            self.registry = CollectorRegistry()
            multiprocess.MultiProcessCollector(self.registry)  # type: ignore[no-untyped-call]
        if has_process_metrics:
            ProcessCollector(registry=self.registry)

    async def publish_queue_metrics(self) -> None:
        """Copy the store's queue counters to the shared files until cancelled. Custom collectors are not shared."""
        if not self._is_shared:
            return
        lost_family, pending_family = self.call_metrics.collect()
        lost_records = Counter(lost_family.name, lost_family.documentation, registry=None)
        pending_records = Gauge(
            pending_family.name, pending_family.documentation, registry=None, multiprocess_mode="livesum"
        )
        published_lost_count = 0
        while True:
            lost_count = self._store.lost
            lost_records.inc(lost_count - published_lost_count)
            published_lost_count = lost_count
            pending_records.set(self._store.pending)
            await asyncio.sleep(_PUBLISH_INTERVAL_SECONDS)
