"""Timers, argument parsing and Markdown output that the benchmarks share."""

import sys
import time


def time_call(clock, function, *args, **kwargs):
    """Return the result of `function(*args, **kwargs)` and its duration in milliseconds on `clock`."""
    start = clock()
    result = function(*args, **kwargs)
    return result, 1000 * (clock() - start)


def measure_cpu_ms(function, *args, **kwargs):
    _, duration_ms = time_call(time.process_time, function, *args, **kwargs)
    return duration_ms


def measure_wall_ms(function, *args, **kwargs):
    _, duration_ms = time_call(time.perf_counter, function, *args, **kwargs)
    return duration_ms


def parse_sizes(*default_sizes):
    """Return the integers on the command line, or `default_sizes` if there are none."""
    return [int(argument) for argument in sys.argv[1:]] or list(default_sizes)


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
