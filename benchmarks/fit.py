"""Time `fit` and `count` in each format, in CPU time. Run: python benchmarks/fit.py [MESSAGES ...]

Every tenth exchange calls a tool, and the budget is a quarter of the request. Each call gets a newly decoded request,
as in a server. A first call has text that is not cached.
"""

import json
import statistics
import sys
from pathlib import Path

from harness import measure_cpu_ms, parse_sizes, print_row

from windowfit import Budget, count, fit

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from conversations import APIS, Assistant, ToolStep, User, build_request_body, generate_prose, generate_table

RUN_COUNT = 3
NEXT_TURN_COUNT = 5
# A cycle is ten exchanges and one tool step. The step is one turn of the script, but two messages.
TURNS_PER_CYCLE = 21
MESSAGES_PER_CYCLE = 22
TOOL_EXCHANGE_OFFSET = 2
REQUEST_BYTES_PER_BUDGET_TOKEN = 20
MIN_BUDGET_TOKENS = 300


def build_request_bodies(api, message_count, seed):
    """Return the JSON request for each of the last user turns of a conversation."""
    turns = []
    while len(turns) < message_count * TURNS_PER_CYCLE // MESSAGES_PER_CYCLE + 2 * NEXT_TURN_COUNT:
        exchange_seed = f"{seed} {api} {len(turns)}"
        has_tool_call = len(turns) % TURNS_PER_CYCLE == TOOL_EXCHANGE_OFFSET
        turns.append(User(generate_prose(25, exchange_seed)))
        if has_tool_call:
            turns.append(ToolStep([generate_table(10, exchange_seed)]))
        turns.append(Assistant(generate_prose(40, exchange_seed)))
    ends = [index + 1 for index, turn in enumerate(turns) if isinstance(turn, User)]
    return [json.dumps(build_request_body(api, turns[:end])) for end in ends[-1 - NEXT_TURN_COUNT :]]


def measure_function(function, api, message_count):
    """Return the milliseconds of the first call and of a later call, each the minimum over all runs."""
    first_durations = []
    next_durations = []
    for run_index in range(RUN_COUNT):
        bodies = build_request_bodies(api, message_count, f"{function.__name__} {message_count} {run_index}")
        max_input = max(len(bodies[0]) // REQUEST_BYTES_PER_BUDGET_TOKEN, MIN_BUDGET_TOKENS)
        budget = Budget(window=10**7, max_input=max_input)
        first_ms, *later_ms = (measure_cpu_ms(function, json.loads(body), budget) for body in bodies)
        first_durations.append(first_ms)
        next_durations.append(statistics.median(later_ms))
    return min(first_durations), min(next_durations)


def measure_format(api, message_count):
    *_, body = build_request_bodies(api, message_count, "json")
    decode_ms = min(measure_cpu_ms(json.loads, body) for _ in range(RUN_COUNT))
    return [*measure_function(count, api, message_count), *measure_function(fit, api, message_count), decode_ms]


def main():
    for api in APIS:  # Warm up, so that imports and vocabulary loading are not timed.
        measure_format(api, 50)
    print("| Milliseconds | Messages | `count`, first | `count`, next | `fit`, first | `fit`, next | `json.loads` |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for api in APIS:
        for message_count in parse_sizes(20, 2000, 20_000):
            durations = measure_format(api, message_count)
            print_row(api, f"{message_count:,}", *(f"{duration_ms:.1f}" for duration_ms in durations))


if __name__ == "__main__":
    main()
