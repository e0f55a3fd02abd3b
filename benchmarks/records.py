"""Stores of synthetic calls, and reporting for the benchmarks that query them."""

import re
import sys
import tempfile
from pathlib import Path

from harness import print_row

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from store.traffic import generate_records

from windowfit import insight
from windowfit.store import Store, rollups


def iter_stores():
    """Yield a heading and a store URL for each COUNT[=URL] argument. The default URL is a temporary SQLite file.

    An empty store is filled with 30 days of calls by 4 models, 3 tenants, 4 tasks and 5,000 users. The rollups that a
    running store builds incrementally are built too.
    """
    for argument in sys.argv[1:] or ["100000", "1000000"]:
        count_text, _, url = argument.partition("=")
        record_count = int(count_text)
        with tempfile.TemporaryDirectory() as directory:
            url = url or f"{directory}/calls.db"
            with Store(url) as store:
                if not insight.calls(store, limit=1)["calls"]:
                    store.add(generate_records(record_count))
                rollups.refresh_spans(store.database)
            yield f"{'SQLite' if store.database.is_sqlite else 'PostgreSQL'}, {record_count:,}", url


def format_peak_memory(pid):
    """Return the peak resident size of process `pid` since its last exec. Linux only.

    `getrusage` would include the peak of the parent process.
    """
    match = re.search(r"VmHWM:\s*(?P<kilobytes>\d+)", Path(f"/proc/{pid}/status").read_text())
    return f"{int(match['kilobytes']) / 1024:.0f} MB"


def print_table(columns):
    """Print a Markdown table. `columns` maps each heading to its cells by row label."""
    print("| | " + " | ".join(columns) + " |\n|---" + "|--:" * len(columns) + "|")
    for label in next(iter(columns.values())):
        print_row(label, *(column[label] for column in columns.values()))
