"""Time `fit` with 20, 200 and 2,000 documents, in CPU time. Run: python benchmarks/documents.py

A quarter of the documents' tokens fit. A first call has text that is not cached; a repeat is the next step of a tool
loop. The text is MuSiQue's if WINDOWFIT_DATA names a directory with rag_musique.jsonl, and is generated otherwise.
The baseline is LangChain's BM25 retriever, followed by packing whole documents by tiktoken's counts. It needs:
pip install langchain-community rank_bm25
"""

import itertools
import json
import math
import os
import random
import statistics
import warnings
from pathlib import Path

from harness import measure_cpu_ms, print_row
from sizes import build_documents_input, generate_paragraphs
from texts import SENTENCE_BUILDERS

from windowfit import Budget, Document, fit
from windowfit.counting.vocabulary import get_vocabulary

RUN_COUNT_BY_DOCUMENT_COUNT = {20: 60, 200: 9, 2000: 3}
QUESTION_RESERVE_TOKENS = 50
WINDOW_TOKENS = 10_000_000
RELEVANT_PASSAGE_INDEX = 7
SYLLABLES = ("ka", "lo", "mer", "din", "ta", "ros", "vi")
NOUNS = (
    "river market letter winter engine bridge paper island music council harbour school railway festival season "
    "company museum valley church treaty novel album village army garden court station league painter border"
)
encode_with_tiktoken = get_vocabulary("o200k_base").tiktoken_encoding.encode_ordinary


def count_tokens(text):
    return len(encode_with_tiktoken(text))


def iter_generated_cases(rng):
    """Yield a question and 20 (title, text) passages, indefinitely."""
    nouns = NOUNS.split()

    def generate_name():
        return " ".join("".join(rng.choices(SYLLABLES, k=3)).title() for _ in range(2))

    def generate_sentence():
        template = "In {year}, {name} moved the {} of the {} to a {} that stood near the old {}."
        return template.format(*rng.sample(nouns, 4), year=rng.randrange(1700, 2020), name=generate_name())

    while True:
        passages = [(generate_name(), " ".join(generate_sentence() for _ in range(5))) for _ in range(20)]
        title, _ = passages[RELEVANT_PASSAGE_INDEX]
        yield f"Which {rng.choice(nouns)} did {title} see near the {rng.choice(nouns)}?", passages


def iter_dataset_cases(path):
    """Yield each question of the dataset with its (title, text) passages, in a cycle."""
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    for row in itertools.cycle(rows):
        yield row["question"], [(document["title"], document["text"]) for document in row["documents"]]


def build_uncached_case(cases, passage_count, serial_numbers):
    """Return a question and `passage_count` passages. A serial number in each sentence prevents cache hits."""
    question, passages = next(cases)
    while len(passages) < passage_count:
        _, extra_passages = next(cases)
        passages = passages + extra_passages
    return question, [
        (title, f"{text} ".replace(". ", f" {next(serial_numbers)}. ")) for title, text in passages[:passage_count]
    ]


def format_passages(passages):
    return [f"{title}\n{text}\n\n" for title, text in passages]


def pack_with_windowfit(question, passages, max_tokens):
    request = {"model": "gpt-4o", "messages": [{"role": "user", "content": question}]}
    documents = [Document(text, id=str(index), title=title) for index, (title, text) in enumerate(passages)]
    return fit(
        request, Budget(window=WINDOW_TOKENS, max_input=max_tokens + QUESTION_RESERVE_TOKENS), documents=documents
    ).request


def load_langchain_packer():
    """Return the baseline's packing function, or None if LangChain is not installed."""
    try:
        with warnings.catch_warnings(action="ignore"):
            import rank_bm25  # noqa: F401
            from langchain_community.retrievers import BM25Retriever
    except ImportError:
        print("LangChain is skipped: pip install langchain-community rank_bm25")
        return None

    def pack_with_langchain(question, passages, max_tokens):
        selected = []
        remaining_tokens = max_tokens
        for document in BM25Retriever.from_texts(format_passages(passages), k=len(passages)).invoke(question):
            token_count = count_tokens(document.page_content)
            if token_count <= remaining_tokens:
                remaining_tokens -= token_count
                selected.append(document.page_content)
        return "".join(selected) + question

    return pack_with_langchain


def compare_with_langchain(cases, pack_with_langchain):
    serial_numbers = itertools.count()
    print("| Documents | First call, ms | Repeat, ms | All fit, ms | LangChain, ms | LangChain / first call |")
    print("|--:|--:|--:|--:|--:|--:|")
    for document_count, run_count in RUN_COUNT_BY_DOCUMENT_COUNT.items():
        runs = []
        for _ in range(run_count):
            question, passages = build_uncached_case(cases, document_count, serial_numbers)
            total_tokens = sum(map(count_tokens, format_passages(passages)))
            arguments = question, passages, total_tokens // 4
            fitting_case = build_uncached_case(cases, document_count, serial_numbers)
            first_ms = measure_cpu_ms(pack_with_windowfit, *arguments)
            repeat_ms = measure_cpu_ms(pack_with_windowfit, *arguments)
            fitting_ms = measure_cpu_ms(pack_with_windowfit, *fitting_case, WINDOW_TOKENS // 2)
            langchain_ms = measure_cpu_ms(pack_with_langchain, *arguments) if pack_with_langchain else math.nan
            runs.append((first_ms, repeat_ms, fitting_ms, langchain_ms, langchain_ms / first_ms))
        print_row(f"{document_count:,}", *(f"{statistics.median(column):.2f}" for column in zip(*runs, strict=True)))


def measure_million_tokens():
    print("\n| A million tokens, cut to 100,000 | `fit`, ms | tiktoken, ms | Ratio |\n|---|--:|--:|--:|")
    for name, build_sentences in SENTENCE_BUILDERS.items():
        [message], texts = build_documents_input(generate_paragraphs(build_sentences(), 1_000_000))
        fit_ms = measure_cpu_ms(pack_with_windowfit, message["content"], [(None, text) for text in texts], 100_000)
        tiktoken_ms = measure_cpu_ms(list, map(count_tokens, texts))
        print_row(name, f"{fit_ms:,.0f}", f"{tiktoken_ms:,.0f}", f"{fit_ms / tiktoken_ms:.1f}")


def main():
    if data_directory := os.environ.get("WINDOWFIT_DATA"):
        cases = iter_dataset_cases(Path(data_directory, "rag_musique.jsonl"))
        print("Text: MuSiQue")
    else:
        cases = iter_generated_cases(random.Random(0))
        print("Text: generated, since WINDOWFIT_DATA is not set")
    compare_with_langchain(cases, load_langchain_packer())
    measure_million_tokens()


if __name__ == "__main__":
    main()
