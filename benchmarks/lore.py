"""Time loading a lorebook and activating it, in CPU time. Run: python benchmarks/lore.py [ENTRIES ...]

Each entry has three whole-word keys and mentions two other entries. Each reply scans 20 new messages that mention 20
entries, and recursion then fills 8,192 tokens. In the "patterns" rows, every key is a regular expression. No tokenizer
is timed.
"""

import json
import random
import statistics
import time

from harness import parse_sizes, print_row, time_call

from windowfit import lore

LATER_REPLY_COUNT = 15
KEYS_PER_ENTRY = 3
SCAN_DEPTH = 20


def generate_mention(rng, entry_count):
    return f"The old road runs past w{rng.randrange(entry_count)}x{rng.randrange(KEYS_PER_ENTRY)} and far away. "


def build_book_file(rng, entry_count, has_patterns):
    key_template = r"\bw{}x{}s?\b" if has_patterns else "w{}x{}"
    entries = [
        {
            "keys": [key_template.format(entry_index, key_index) for key_index in range(KEYS_PER_ENTRY)],
            "content": generate_mention(rng, entry_count) + generate_mention(rng, entry_count) + "It rains. " * 10,
            "order": rng.randrange(1000),
            "useRegex": has_patterns,
            "matchWholeWords": True,
            "preventRecursion": False,
        }
        for entry_index in range(entry_count)
    ]
    settings = {"scanDepth": SCAN_DEPTH, "tokenBudget": 8192, "entryLimit": 1000, "recursiveScanning": True}
    return json.dumps({"type": "marinara_lorebook", "data": {"lorebook": settings, "entries": entries}}).encode()


def activate_book(book, messages):
    return lore.Lore([book]).activate(messages, count=lambda text: len(text) // 4)


def measure_book(entry_count, has_patterns):
    """Return the table cells for loading, the first reply, later replies and the number of included entries."""
    rng = random.Random(0)
    book, load_ms = time_call(time.process_time, lore.load, build_book_file(rng, entry_count, has_patterns))
    durations = []
    included_counts = []
    for _ in range(1 + LATER_REPLY_COUNT):
        messages = [
            {"role": "user", "content": generate_mention(rng, entry_count) + "We walk on. " * 30}
            for _ in range(SCAN_DEPTH)
        ]
        activation, duration_ms = time_call(time.process_time, activate_book, book, messages)
        durations.append(duration_ms)
        included_counts.append(len(activation.included))
    first_ms, *later_ms = durations
    return [
        f"{load_ms:,.0f}",
        f"{first_ms:,.0f}",
        f"{statistics.median(later_ms):.1f}",
        f"{statistics.median(included_counts):.0f}",
    ]


def main():
    measure_book(10, has_patterns=True)  # Warm up: a process builds the validators once.
    print("| Entries | Keys | Load, ms | First reply, ms | Later replies, ms | Entries included |")
    print("|--:|---|--:|--:|--:|--:|")
    for entry_count in parse_sizes(100, 10_000, 100_000):
        print_row(f"{entry_count:,}", "words", *measure_book(entry_count, has_patterns=False))
        print_row(f"{entry_count:,}", "patterns", *measure_book(entry_count, has_patterns=True))


if __name__ == "__main__":
    main()
