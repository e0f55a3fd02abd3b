"""Tests the store against a PostgreSQL server."""

import subprocess
import sys
import threading
import time

import pytest
from store.contract import StoreContract

from windowfit import insight
from windowfit.calls.record import Record
from windowfit.store import Store, StoreError


@pytest.fixture
def url(postgres_url):
    return postgres_url


class TestPostgres(StoreContract):
    pass


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_restart_under_load_neither_loses_nor_duplicates_records(postgres, url, mode):
    stores = [Store(url), Store(url)]
    stop_event = threading.Event()
    sent_records = []

    def generate_load():
        while not stop_event.wait(0.002):
            sent_records.append(Record(input_tokens=len(sent_records)))
            stores[len(sent_records) % 2].record(sent_records[-1])

    stores[0].save("tenant", "key", "before")
    thread = threading.Thread(target=generate_load)
    thread.start()
    try:
        time.sleep(0.6)
        postgres.stop(mode)
        try:
            with pytest.raises(StoreError):
                stores[0].load("tenant", ["key"])
            time.sleep(0.6)
            assert stores[0].pending
        finally:
            postgres.start()
        time.sleep(0.3)
    finally:
        stop_event.set()
        thread.join()
    for store in stores:
        store.close()
    with Store(url) as store:
        stats = insight.stats(store)
        assert (stats["requests"], stats["input_tokens"]["total"]) == (len(sent_records), sum(range(len(sent_records))))
        assert store.load("tenant", ["key"]) == {"key": "before"}
    assert [store.lost for store in stores] == [0, 0]


def test_killed_writer_leaves_only_complete_records(url):
    script = (
        "import sys; from windowfit.store import Store; from windowfit.calls.record import Record\n"
        "store = Store(sys.argv[1])\n"
        "while True:\n"
        "    for _ in range(700): store.record(Record(input_tokens=3, sections={'history': 3}))\n"
        "    store.flush(); print(flush=True)"
    )
    with subprocess.Popen([sys.executable, "-c", script, url], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        time.sleep(0.1)
        process.kill()
    with Store(url) as store:
        stats = insight.stats(store)
    assert stats["input_tokens"]["total"] == stats["sections"]["history"]["total"] == 3 * stats["requests"] >= 2100
