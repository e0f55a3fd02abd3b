"""Multi-hop questions, with all of their documents and with a quarter of their tokens."""

import random
import re

from peers.messages import count_tokens, iter_rows

from answers.cases import Case, extract_words
from windowfit import Budget, count, fit

DATASETS = ("hotpot", "2wiki", "musique")
QUESTIONS_PER_DATASET = 150


def format_passages(row):
    return [f"{document['title']}\n{document['text']}\n\n" for document in row["documents"]]


def pack_all(row, max_tokens):
    return "".join(format_passages(row))


def pack_with_bm25(row, max_tokens):
    """Return whole passages in descending order of score, skipping each one that does not fit."""
    from rank_bm25 import BM25Okapi

    passages = format_passages(row)
    index = BM25Okapi(list(map(extract_words, passages)))
    selected = []
    remaining_tokens = max_tokens
    for passage in index.get_top_n(extract_words(row["question"]), passages, len(passages)):
        token_count = count_tokens(passage)
        if token_count <= remaining_tokens:
            remaining_tokens -= token_count
            selected.append(passage)
    return "".join(selected)


def pack_with_windowfit(row, max_tokens):
    """Return the fitted documents. Their wrapper, labels and gap markers count towards `max_tokens`."""
    request = {"model": "gpt-4o", "messages": [{"role": "user", "content": row["question"]}]}
    fitted = fit(request, Budget(max_input=count(request).tokens + max_tokens), documents=row["documents"])
    return fitted.request["messages"][0]["content"].removesuffix(row["question"])


def pack_without_markup(row, max_tokens):
    """Return the fitted documents without their markup, to isolate its effect on the model."""
    return re.sub(r"</?documents>|…|(?<=\n)\[[^]\n]+\] ", "", pack_with_windowfit(row, max_tokens)).strip()


PACKERS = {
    "All documents": pack_all,
    "BM25 packing": pack_with_bm25,
    "windowfit": pack_with_windowfit,
    "windowfit, frame removed": pack_without_markup,
}


def sample_questions(dataset, sample_size, seed):
    """Return a sample without yes/no questions, which an extractive reader cannot answer."""
    rows = [row for row in iter_rows(f"rag_{dataset}") if row["answer"].lower() not in ("yes", "no")]
    return random.Random(seed).sample(rows, min(sample_size, len(rows)))


def iter_document_cases(seed):
    for dataset in DATASETS:
        for row in sample_questions(dataset, QUESTIONS_PER_DATASET, seed):
            max_tokens = sum(map(count_tokens, format_passages(row))) // 4
            contexts = {name: pack_documents(row, max_tokens) for name, pack_documents in PACKERS.items()}
            yield Case(dataset, row["question"], row["answer"], contexts)
