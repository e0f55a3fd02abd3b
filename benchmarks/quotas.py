"""Time what a quota adds to a call, on SQLite and PostgreSQL. Run: python benchmarks/quotas.py [SCRATCH_URL ...]

An async wrapped client calls a provider that answers in memory. Batches with and without the quota alternate. Times are
wall times, and the mean includes the settlements, which another thread writes.
"""

import asyncio
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

import httpx
from harness import measure_wall_ms, print_row

from windowfit import Budget, Quota, wrap
from windowfit.store import Store

BATCH_COUNT = 10
BATCH_SIZE = 100
REQUEST = {"model": "gpt-4o", "messages": [{"role": "user", "content": "List the beds."}], "max_tokens": 100}
REPLY = {
    "choices": [{"index": 0, "message": {"role": "assistant", "content": "OK."}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 11, "completion_tokens": 2},
}
TENANT_QUOTA = Quota(scope="tenant", period="day", max_cost=10**6)
QUOTA_SETS = {
    "One quota": [TENANT_QUOTA],
    "Two quotas": [TENANT_QUOTA, Quota(period="month", max_tokens=10**12)],
    "One quota with `step_down`": [Quota(scope="tenant", period="day", max_cost=10**6, step_down={"max_input": 500})],
}


async def measure_batch(client, store):
    """Return the milliseconds of each call. The last one includes writing the remaining settlements."""
    durations_ms = []
    for index in range(BATCH_SIZE):
        start_time = time.perf_counter()
        response = await client.post("/v1/chat/completions", json=REQUEST)
        response.raise_for_status()
        if index == BATCH_SIZE - 1:
            store.quota_counters.flush_changes()
        durations_ms.append(1000 * (time.perf_counter() - start_time))
    store.flush()
    return durations_ms


async def measure_overhead(store, quotas):
    """Return the added milliseconds: between the medians, and between the means of the fastest batches."""
    transport = httpx.MockTransport(lambda _: httpx.Response(200, json=REPLY))
    async with httpx.AsyncClient(base_url="http://127.0.0.1", transport=transport) as client:
        plain_client = wrap(client, Budget(discover=False), store=store, tenant="north")
        quota_client = wrap(client, Budget(discover=False, quotas=quotas), store=store, tenant="north")
        await measure_batch(quota_client, store)  # warm-up
        plain_batches, quota_batches = [], []
        for _ in range(BATCH_COUNT):
            plain_batches.append(await measure_batch(plain_client, store))
            quota_batches.append(await measure_batch(quota_client, store))
    return [summarize(quota_batches) - summarize(plain_batches) for summarize in (get_median, get_fastest_mean)]


def get_median(batches):
    return statistics.median(chain.from_iterable(batches))


def get_fastest_mean(batches):
    return min(map(statistics.mean, batches))


def measure_commit(store):
    """Return the milliseconds of one durable commit, which is the minimum cost of a reservation."""
    with store.database.begin_autocommit() as connection:
        statement = "UPDATE windowfit_quota_counters SET total = total"
        run_statement = connection.exec_driver_sql
        batches = [[measure_wall_ms(run_statement, statement) for _ in range(BATCH_SIZE)] for _ in range(BATCH_COUNT)]
    return [get_median(batches), get_fastest_mean(batches)]


def start_default_stores(stack):
    """Return the URLs of a temporary SQLite file, and of a temporary cluster of the PostgreSQL of `e2e/setup`."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "e2e"))
    from conftest import PostgresCluster

    cluster = PostgresCluster(stack.enter_context(tempfile.TemporaryDirectory()))
    cluster.start()
    stack.callback(cluster.stop)
    return [f"{stack.enter_context(tempfile.TemporaryDirectory())}/calls.db", cluster.create_database()]


def main():
    print("| Store | Quotas | Added, median | Added, mean of the fastest batch |\n|---|---|--:|--:|")
    with ExitStack() as stack:
        for url in sys.argv[1:] or start_default_stores(stack):
            with Store(url) as store:
                for label, quotas in QUOTA_SETS.items():
                    cells = [f"{added_ms:.2f} ms" for added_ms in asyncio.run(measure_overhead(store, quotas))]
                    print_row("SQLite" if store.database.is_sqlite else "PostgreSQL", label, *cells)
                if not store.database.is_sqlite:
                    cells = [f"{duration_ms:.2f} ms" for duration_ms in measure_commit(store)]
                    print_row("PostgreSQL", "For comparison: a commit alone", *cells)


if __name__ == "__main__":
    main()
