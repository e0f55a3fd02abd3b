"""Time `fit` on a request with many tools, in CPU time. Run: python benchmarks/tools.py [TOOLS ...]

Each tool has three parameters, described in random words with the frequencies of natural text. The budget is a tenth
of the request, each question names a random tool, and each call gets a newly decoded request.
"""

import json
import random
import statistics
import time

from harness import parse_sizes, print_row, time_call
from texts import ZipfVocabulary

from windowfit import Budget, count, fit

NEXT_TURN_COUNT = 10
MESSAGE_RESERVE_TOKENS = 300


def generate_function(rng, vocabulary):
    properties = {
        name: {"type": "string", "description": vocabulary.generate_sentence(10).capitalize()}
        for name in rng.sample(vocabulary.words, 3)
    }
    return {
        "name": "_".join(rng.sample(vocabulary.words, 3)),
        "description": vocabulary.generate_sentence(16).capitalize(),
        "parameters": {"type": "object", "properties": properties},
    }


def build_request(messages, functions):
    tools = [{"type": "function", "function": function} for function in functions]
    return json.loads(json.dumps({"model": "gpt-4o", "messages": messages, "tools": tools}))


def measure_turns(tool_count):
    """Return the milliseconds of each turn, and the number of tools that the last turn sent."""
    rng = random.Random(tool_count)
    vocabulary = ZipfVocabulary(rng, 5000)
    # The budget is derived from other tools, so that the first timed call finds none of its own in the cache.
    sample_functions = [generate_function(rng, vocabulary) for _ in range(tool_count)]
    sample_tokens = count(build_request([{"role": "user", "content": "Hello."}], sample_functions)).tokens
    budget = Budget(max_input=MESSAGE_RESERVE_TOKENS + sample_tokens // 10)

    functions = [generate_function(rng, vocabulary) for _ in range(tool_count)]
    messages = []
    durations = []
    for _ in range(1 + NEXT_TURN_COUNT):
        messages.append({"role": "user", "content": rng.choice(functions)["name"].replace("_", " ") + "?"})
        fitted, duration_ms = time_call(time.process_time, fit, build_request(messages, functions), budget)
        durations.append(duration_ms)
        messages.append({"role": "assistant", "content": "Done."})
    return durations, len(fitted.request["tools"])


def main():
    measure_turns(10)  # Warm up: load the tokenizer's vocabulary.
    print("| Tools | Sent | First call, ms | Next turn, ms |")
    print("|--:|--:|--:|--:|")
    for tool_count in parse_sizes(20, 200, 2000):
        (first_ms, *later_ms), sent_count = measure_turns(tool_count)
        print_row(f"{tool_count:,}", sent_count, f"{first_ms:.1f}", f"{statistics.median(later_ms):.1f}")


if __name__ == "__main__":
    main()
