"""Print a table for each part of the comparison. Each library is measured in its own process.

    WINDOWFIT_DATA=DIRECTORY make peers [PARTS="speed proxy"]

The directory holds the datasets that the parts name, as JSON Lines.
"""

import argparse
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import NamedTuple

from harness import print_row

from peers.calls import measure_calls, measure_speed
from peers.memory import measure_memory
from peers.messages import write_tiktoken_cache
from peers.outputs import measure_outputs
from peers.registry import FITTERS, measure_library
from peers.runs import measure_runs

_TRIMMERS = ("Sliding window", "pydantic-ai", "agent-framework")
# For retention, these are left out. They keep the newest messages as a sliding window does, or have a stub summary.
_OTHER_TRIMMERS = ("LangChain, exact", "LangChain, rough", "LangChain, summaries", "LiteLLM")
CHAT_LIBRARIES = ("windowfit", "headroom", "Masking", *_TRIMMERS)
RUN_LIBRARIES = ("windowfit", "headroom's proxy", "Masking", "Masking, then window", *_TRIMMERS)
OUTPUT_LIBRARIES = ("windowfit", "headroom", "headroom, then window", "Masking", *_TRIMMERS)
ALL_LIBRARIES = (*CHAT_LIBRARIES, *_OTHER_TRIMMERS)


class Part(NamedTuple):
    measure: Callable
    """A function from an adapter to its cells by column label."""
    library_names: Sequence[str]


PARTS = {
    "calls": Part(measure_calls, ALL_LIBRARIES),
    "runs-16k": Part(partial(measure_runs, max_tokens=16_000), RUN_LIBRARIES),
    "runs-48k": Part(partial(measure_runs, max_tokens=48_000), RUN_LIBRARIES),
    "memory": Part(measure_memory, CHAT_LIBRARIES),
    "outputs": Part(measure_outputs, OUTPUT_LIBRARIES),
    "speed": Part(measure_speed, ALL_LIBRARIES),
}
PART_NAMES = (*PARTS, "proxy")


def print_table(part, library_names):
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as executor:
        for index, name in enumerate(library_names):
            cells = executor.submit(measure_library, part.measure, name).result()
            if index == 0:
                print_row("", *cells)
                print("|---" + "|--:" * len(cells) + "|")
            print_row(name, *cells.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=PART_NAMES, help="default: all")
    parser.add_argument("--library", action="append", choices=FITTERS, help="measure only this library; repeatable")
    arguments = parser.parse_args()
    if not os.environ.get("WINDOWFIT_DATA"):
        print("Skipped: set WINDOWFIT_DATA")
        return
    write_tiktoken_cache()
    for name in arguments.parts or PART_NAMES:
        print(f"\n== {name}\n", flush=True)
        if name == "proxy":
            # Imported here, so that aiohttp does not count towards the libraries' import time and memory.
            from peers.proxies import print_proxy_comparison

            print_proxy_comparison()
        else:
            print_table(PARTS[name], arguments.library or PARTS[name].library_names)


if __name__ == "__main__":
    main()
