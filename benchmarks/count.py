"""Compare `count` with tiktoken on text that neither has seen, in CPU time. Run: python benchmarks/count.py

Each message or passage is one call, after the vocabularies are loaded. The text is real if WINDOWFIT_DATA names the
directory of the data sets, and is Python's documentation and source otherwise.
"""

import json
import os
from itertools import batched
from pathlib import Path
from time import process_time

from harness import print_row, time_call
from texts import SENTENCE_BUILDERS

from windowfit import cache, count
from windowfit.counting.vocabulary import get_vocabulary

DATASET_NAMES = ("chat_beam", "chat_locomo", "agent_swe", "rag_musique", "rag_zh", "rag_hi")
SENTENCES_PER_TEXT = 10
TEXTS_PER_BATCH = 100
WARM_UP_TEXT = "Unseen wörds load the merge table: qzxjv."


def read_texts(path):
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    texts = [message.get("content") for row in rows for message in row.get("messages", ())]
    texts += [document["text"] for row in rows for document in row.get("documents", ())]
    return list(dict.fromkeys(text for text in texts if isinstance(text, str)))


def iter_corpora():
    if data_directory := os.environ.get("WINDOWFIT_DATA"):
        for name in DATASET_NAMES:
            yield name, read_texts(Path(data_directory, f"{name}.jsonl"))
        return
    for name, build_sentences in SENTENCE_BUILDERS.items():
        yield name, list({"\n".join(batch) for batch in batched(build_sentences(), SENTENCES_PER_TEXT, strict=False)})


def count_with_windowfit(texts):
    return [count(text, model="gpt-4o").tokens for text in texts]


def count_with_tiktoken(texts):
    encode = get_vocabulary("o200k_base").tiktoken_encoding.encode_ordinary
    return [len(encode(text)) for text in texts]


def compare_counts(texts):
    """Return the milliseconds of `count` and of tiktoken. They alternate, so that load affects both."""
    cache.clear()
    own_ms = tiktoken_ms = 0
    for batch in batched(texts, TEXTS_PER_BATCH, strict=False):
        counts, duration_ms = time_call(process_time, count_with_windowfit, batch)
        own_ms += duration_ms
        expected, duration_ms = time_call(process_time, count_with_tiktoken, batch)
        tiktoken_ms += duration_ms
        assert counts == expected
    return own_ms, tiktoken_ms


def main():
    count_with_windowfit([WARM_UP_TEXT])
    count_with_tiktoken([WARM_UP_TEXT])
    print("| Text | Bytes a call | Times as fast | The same, 100 texts joined |\n|---|--:|--:|--:|")
    for name, texts in iter_corpora():
        joined_texts = ["\n".join(batch) for batch in batched(texts, TEXTS_PER_BATCH, strict=False)]
        ratios = (tiktoken_ms / own_ms for own_ms, tiktoken_ms in map(compare_counts, (texts, joined_texts)))
        size_bytes = sum(len(text.encode()) for text in texts)
        print_row(name, f"{size_bytes // len(texts):,}", *(f"{ratio:.1f}" for ratio in ratios))


if __name__ == "__main__":
    main()
