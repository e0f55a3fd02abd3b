"""Time each query over 100,000 and 1,000,000 records. Run: python benchmarks/stats.py [COUNT[=URL] ...]

A time is the minimum of three runs. It is wall time, because PostgreSQL runs in another process. Memory is the peak of
a new process that runs every query.
"""

import multiprocessing
import os
from collections import deque
from concurrent.futures import ProcessPoolExecutor

from harness import measure_wall_ms
from records import format_peak_memory, iter_stores, print_table

from windowfit import insight
from windowfit.insight import Filter
from windowfit.store import Store

RUN_COUNT = 3
QUERIES = {
    "Overview: 30 days, by day and model": lambda store: insight.stats(store, Filter("30d"), ("day", "model")),
    "24 hours, by hour and model": lambda store: insight.stats(store, Filter("24h"), ("hour", "model")),
    "Overview of one task": lambda store: insight.stats(store, Filter(tags=["task=report"]), ("day", "model")),
    "By task": lambda store: insight.stats(store, by="tag:task"),
    "One user of 5,000": lambda store: insight.stats(store, Filter(tags=["user=u5"])),
    "Alerts": insight.alerts,
    "Advice": insight.advice,
    "Forecast": insight.forecast_from,
    "Capacity": insight.capacity_from,
    "A page of cut calls": lambda store: insight.calls(store, cut=True),
    "Export of 6 hours": lambda store: deque(insight.export(store, Filter("6h")), maxlen=0),
}


def measure_queries(store_url):
    results = {}
    with Store(store_url) as store:
        for label, run_query in QUERIES.items():
            duration_ms = min(measure_wall_ms(run_query, store) for _ in range(RUN_COUNT))
            results[label] = f"{duration_ms / 1000:.2f} s"
    return results | {"Peak memory": format_peak_memory(os.getpid())}


def main():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as executor:
        print_table({heading: executor.submit(measure_queries, url).result() for heading, url in iter_stores()})


if __name__ == "__main__":
    main()
