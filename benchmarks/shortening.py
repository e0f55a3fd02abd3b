"""Time `fit` on each kind of tool result and on inline documents. Run: python benchmarks/shortening.py [KILOBYTES ...]

Each text is new, and is cut to a tenth. The baseline is tiktoken's time to encode the same text, which truncating it to
a number of tokens takes. Times are CPU time.
"""

import itertools
import json
import random
import statistics

from harness import measure_cpu_ms, parse_sizes, print_row
from texts import build_code_snippets, build_english_sentences

from windowfit import Budget, cache, fit
from windowfit.counting.vocabulary import get_vocabulary

QUESTION = "Which callback failed while the exception handler was closing the transport?"
FRAMING_TOKENS = 100
MAX_RUN_COUNT = 7
KILOBYTES_PER_MEASUREMENT = 700
STATUSES = ("open", "closed", "pending", "failed")

rng = random.Random(0)
sentences = build_english_sentences()
snippets = build_code_snippets()


def generate_record(number):
    status = rng.choice(STATUSES)
    return {"id": number, "status": status, "total": rng.randrange(10**5) / 100, "note": rng.choice(sentences)[:40]}


def generate_paragraph():
    return " ".join(rng.choices(sentences, k=4))


def generate_hunk(number):
    lines = snippets[number % len(snippets)].splitlines()
    return f"@@ -{number * 9},3 +{number * 9},3 @@\n" + "".join(f"{rng.choice(' +-')}{line}\n" for line in lines)


def generate_log_line(number):
    level = rng.choices(("INFO", "WARN", "ERROR"), (90, 9, 1))[0]
    return f"2026-03-01 10:{number // 60 % 60:02}:{number % 60:02} {level} job {number}: {rng.choice(sentences[:50])}\n"


def format_record(template):
    return lambda number: template.format(**generate_record(number))


# The start of the text, a function from a number to an item, and the end.
KINDS = {
    "json": ("[", lambda number: json.dumps(generate_record(number)) + ", ", "{}]"),
    "csv": ("id,status,total,note\n", format_record("{id},{status},{total},{note}\n"), ""),
    "yaml": ("", format_record("- id: {id}\n  status: {status}\n  total: {total}\n  note: {note}\n"), ""),
    "xml": ("<orders>\n", format_record('<order id="{id}"><s>{status}</s><n>{note}</n></order>\n'), "</orders>"),
    "log": ("", generate_log_line, ""),
    "source": ("", lambda number: snippets[number % len(snippets)] + "\n", ""),
    "grep": ("", lambda number: f"src/m{number // 9}.py:{number}:{rng.choice(snippets).partition('\n')[0]}\n", ""),
    "diff": ("--- a/m.py\n+++ b/m.py\n", generate_hunk, ""),
    "html": ("<html><body>", lambda number: f"<h2>Part {number}</h2><p>{generate_paragraph()}</p>\n", "</body></html>"),
    "prose": ("", lambda number: generate_paragraph() + "\n\n", ""),
    "inline documents": ("<context>\n", lambda number: generate_paragraph() + "\n\n", "</context>"),
}


def generate_text(kind, kilobytes):
    text, generate_item, end = KINDS[kind]
    numbers = itertools.count()
    while len(text) < 1000 * kilobytes:
        text += generate_item(next(numbers))
    return text + end


def fit_text(kind, text, max_tokens):
    messages = [{"role": "user", "content": QUESTION}]
    if kind == "inline documents":
        messages.insert(0, {"role": "system", "content": text})
    else:
        call = {"id": "call_1", "type": "function", "function": {"name": "run", "arguments": "{}"}}
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": "call_1", "content": text})
    budget = Budget(window=10**7, max_input=max_tokens + FRAMING_TOKENS, inline_documents=["context"])
    return fit({"model": "gpt-4o", "messages": messages}, budget).request


def measure_kind(kind, kilobytes):
    """Return the median milliseconds of `fit` and of the baseline."""
    encode = get_vocabulary("o200k_base").tiktoken_encoding.encode_ordinary
    runs = []
    for _ in range(max(1, min(MAX_RUN_COUNT, KILOBYTES_PER_MEASUREMENT // kilobytes))):
        text = generate_text(kind, kilobytes)
        max_tokens = len(encode(text)) // 10
        cache.clear()
        runs.append((measure_cpu_ms(fit_text, kind, text, max_tokens), measure_cpu_ms(encode, text)))
    return map(statistics.median, zip(*runs, strict=True))


def main():
    sizes = parse_sizes(10, 100, 2000)
    print_row("Kind", *(f"{kilobytes:,} KB, ms (times tiktoken)" for kilobytes in sizes))
    print_row("---", *("--:" for _ in sizes))
    for kind in KINDS:
        measure_kind(kind, 10)  # Imports are not timed.
        durations = [measure_kind(kind, kilobytes) for kilobytes in sizes]
        print_row(kind, *(f"{fit_ms:,.1f} ({fit_ms / baseline_ms:.1f})" for fit_ms, baseline_ms in durations))


if __name__ == "__main__":
    main()
