"""Time `fit` when it recalls from a long chat, in CPU time. Run: python benchmarks/recall.py [MESSAGES ...]

Each message has 25 random words with the frequencies of natural text. The budget is 4,000 tokens, and each call gets a
newly decoded request, as in a server.
"""

import json
import random
import statistics

from harness import measure_cpu_ms, parse_sizes, print_row
from texts import ZipfVocabulary, build_chat_messages

from windowfit import Budget, fit

NEXT_TURN_COUNT = 10
BUDGET = Budget(max_input=4000)


def build_conversation(message_count, seed):
    vocabulary = ZipfVocabulary(random.Random(seed), 20_000)
    return build_chat_messages(vocabulary.generate_sentence(25) for _ in range(message_count))


def measure_turns(message_count):
    """Return the milliseconds of the first call and of each later turn."""
    messages = build_conversation(message_count + 2 * NEXT_TURN_COUNT + 1, f"fit {message_count}")
    durations = []
    for turn_index in range(NEXT_TURN_COUNT + 1):
        body = json.dumps({"model": "gpt-4o", "messages": messages[: message_count + 2 * turn_index + 1]})
        durations.append(measure_cpu_ms(fit, json.loads(body), BUDGET))
    return durations


def main():
    measure_turns(300)  # Warm up: load the tokenizer's vocabulary.
    print("| Messages | First call, ms | Next turn, ms |\n|--:|--:|--:|")
    for message_count in parse_sizes(200, 2000, 20_000):
        first_ms, *later_ms = measure_turns(message_count)
        print_row(f"{message_count:,}", f"{first_ms:.1f}", f"{statistics.median(later_ms):.1f}")


if __name__ == "__main__":
    main()
