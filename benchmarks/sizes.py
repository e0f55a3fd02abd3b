"""Time each feature on 200 tokens and on a million, by library and command line. Run: python benchmarks/sizes.py

Times are CPU time, and the text is never cached. A million tokens are cut to 100,000. `benchmarks/proxy.py overhead`
takes the same measurements for `wrap` and the proxy.
"""

import itertools
import json
import random
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import measure_cpu_ms, print_row, time_call
from texts import SENTENCE_BUILDERS, build_chat_messages

from windowfit import Budget, count, fit

MODEL = "gpt-4o"
MAX_INPUT_TOKENS = 100_000
PROGRAM_PATH = Path(sys.executable).with_name("windowfit")
SAMPLE_SENTENCE_COUNT = 500
SENTENCES_PER_PARAGRAPH = 3
PARAGRAPH_OVERHEAD_TOKENS = 7  # The serial number and the message framing.
PARAGRAPHS_PER_DOCUMENT = 5

rng = random.Random(0)
serial_numbers = itertools.count()


def generate_paragraphs(sentences, token_count):
    """Return unique paragraphs of about `token_count` tokens in total."""
    sentence_tokens = count(" ".join(sentences[:SAMPLE_SENTENCE_COUNT]), model=MODEL).tokens / SAMPLE_SENTENCE_COUNT
    paragraph_count = int(token_count / (SENTENCES_PER_PARAGRAPH * sentence_tokens + PARAGRAPH_OVERHEAD_TOKENS))
    if paragraph_count % 2 == 0:  # A chat must end with a user message.
        paragraph_count += 1
    return [
        f"{next(serial_numbers)}. {' '.join(rng.choices(sentences, k=SENTENCES_PER_PARAGRAPH))}"
        for _ in range(paragraph_count)
    ]


def build_chat_input(paragraphs):
    return build_chat_messages(paragraphs), []


def build_tool_result_input(paragraphs):
    question, *content = paragraphs
    call = {"id": "call_1", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "call_1", "content": "\n".join(content)}
    return [{"role": "user", "content": question}, {"role": "assistant", "tool_calls": [call]}, result], []


def build_documents_input(paragraphs):
    question, *content = paragraphs
    documents = ["\n".join(batch) for batch in itertools.batched(content, PARAGRAPHS_PER_DOCUMENT, strict=False)]
    return [{"role": "user", "content": question}], documents


# The command, the label of its input, and a function from paragraphs to messages and documents.
FEATURES = (
    ("count", "chat", build_chat_input),
    ("fit", "chat", build_chat_input),
    ("fit", "tool result", build_tool_result_input),
    ("fit", "documents", build_documents_input),
)


def get_children_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_process(*arguments):
    _, duration_ms = time_call(get_children_cpu_seconds, subprocess.run, arguments, check=True, capture_output=True)
    return duration_ms


def measure_library(command, messages, documents):
    request = {"model": MODEL, "messages": messages}
    if command == "count":
        return measure_cpu_ms(count, request)
    return measure_cpu_ms(fit, request, Budget(max_input=MAX_INPUT_TOKENS), documents=documents)


def measure_command_line(command, messages, documents):
    with tempfile.TemporaryDirectory() as directory:
        request_path = Path(directory, "request.json")
        request_path.write_text(json.dumps({"model": MODEL, "messages": messages}))
        options = []
        if command == "fit":
            options.append(f"--max-input={MAX_INPUT_TOKENS}")
        if documents:
            documents_path = Path(directory, "documents.json")
            documents_path.write_text(json.dumps(documents))
            options.append(f"--documents={documents_path}")
        return measure_process(PROGRAM_PATH, command, request_path, *options)


# The measuring function, the token count and the number of runs.
COLUMNS = (
    (measure_library, 200, 51),
    (measure_library, 10**6, 3),
    (measure_command_line, 200, 3),
    (measure_command_line, 10**6, 3),
)


def main():
    print("| Milliseconds | Text | Library, 200 | Library, a million | Command, 200 | Command, a million |")
    print("|---|---|--:|--:|--:|--:|")
    for (command, input_label, build_input), language in itertools.product(FEATURES, SENTENCE_BUILDERS):
        sentences = SENTENCE_BUILDERS[language]()
        cells = []
        for measure_ms, token_count, run_count in COLUMNS:
            median_ms = statistics.median(
                measure_ms(command, *build_input(generate_paragraphs(sentences, token_count))) for _ in range(run_count)
            )
            cells.append(f"{median_ms:.2f}" if median_ms < 10 else f"{median_ms:,.0f}")
        print_row(f"`{command}`, {input_label}", language, *cells)
    help_ms = min(measure_process(PROGRAM_PATH, "--help") for _ in range(10))
    import_ms = min(measure_process(sys.executable, "-c", "import click") for _ in range(10))
    print(f"\n`windowfit --help` takes {help_ms:.0f} ms, and `import click` {import_ms:.0f} ms.")


if __name__ == "__main__":
    main()
