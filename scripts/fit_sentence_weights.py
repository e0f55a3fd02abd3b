"""Fits the weights in windowfit/relevance/documents/weights.py, and prints how much evidence they keep.

    pip install scikit-learn
    WINDOWFIT_DATA=directory python scripts/fit_sentence_weights.py [--write]

The directory holds rag_NAME.jsonl for each name in BUDGET_SHARES. A line has `question`, `documents` (each with `id`,
`title` and `text`) and `evidence`, the sentences that the answer needs. Without --write, the weights are not changed.
"""

import json
import os
import sys
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import mean
from unittest.mock import patch

from sklearn.linear_model import LogisticRegression

from windowfit.counting import get_token_counter
from windowfit.documents import parse_documents
from windowfit.fitting.sections.documents import collection
from windowfit.fitting.sections.documents.selector import DocumentSelector
from windowfit.relevance.documents import weights as weights_module
from windowfit.relevance.documents.features import FEATURE_NAMES, ModelWeights
from windowfit.relevance.documents.matching import QuestionMatches
from windowfit.relevance.documents.model import Evidence
from windowfit.relevance.documents.ranking import MODEL_WEIGHTS
from windowfit.relevance.documents.semantic import CombinedEvidence

BUDGET_SHARES = {"hotpot": 0.25, "2wiki": 0.25, "musique": 0.25, "zh": 0.1, "ja": 0.1, "hi": 0.1}
"""The budget for each data set, as a share of the tokens of its documents."""
MARKUP_TOKENS = 39
"""Added to the budget for the wrapper, the labels and the gap markers."""
FOLD_COUNT = 5


@dataclass
class TrainingCase:
    dataset: str
    fold_index: int
    row: dict
    matches: QuestionMatches
    labels: list[list[bool]]
    """For each sentence of each document, whether it is evidence."""


def remove_whitespace(text):
    return "".join(text.replace("\ufeff", "").split())


def label_sentences(sentences, evidence_texts):
    """Return for each of `sentences` whether it overlaps one of `evidence_texts`."""
    sentences = list(map(remove_whitespace, sentences))
    text = "".join(sentences)
    evidence_spans = []
    for evidence_text in map(remove_whitespace, evidence_texts):
        if (start := text.find(evidence_text)) >= 0:
            evidence_spans.append((start, start + len(evidence_text)))
    return [
        any(start < evidence_end and evidence_start < end for evidence_start, evidence_end in evidence_spans)
        for start, end in pairwise(accumulate(map(len, sentences), initial=0))
    ]


def load_cases(data_directory):
    for dataset in BUDGET_SHARES:
        rows = [json.loads(line) for line in (data_directory / f"rag_{dataset}.jsonl").read_bytes().splitlines()]
        for row_index, row in enumerate(rows):
            documents = [(document["title"], document["text"]) for document in row["documents"]]
            matches = QuestionMatches(row["question"], "", documents)
            labels = [label_sentences(passage.sentences, row["evidence"]) for passage in matches.passages]
            # Adjacent questions often share passages, so a fold is a contiguous range of rows.
            fold_index = row_index * FOLD_COUNT // len(rows)
            yield TrainingCase(dataset=dataset, fold_index=fold_index, row=row, matches=matches, labels=labels)


def fit_regression(examples):
    """Return the weights and the intercept for `examples`, which are (features, label) pairs."""
    features, labels = zip(*examples, strict=True)
    regression = LogisticRegression(solver="newton-cholesky").fit(features, labels)
    return [round(float(weight), 2) for weight in (*regression.coef_.ravel(), *regression.intercept_)]


def iter_passages(cases, weights, is_linked=None):
    """Yield (evidence, passage index, sentence labels). `is_linked` selects the cases with or without links."""
    for case in cases:
        evidence = Evidence(case.matches, weights)
        if is_linked is None or is_linked == bool(evidence.linked_indexes):
            for index, labels in enumerate(case.labels):
                yield evidence, index, labels


def train_model(cases):
    """Fit the regressions in order from zero weights, because each one's features depend on the earlier ones."""
    weights = ModelWeights(**{regression: [0.0] * (len(names) + 1) for regression, names in FEATURE_NAMES.items()})
    match_examples = [
        (evidence.match_features[index], any(labels)) for evidence, index, labels in iter_passages(cases, weights)
    ]
    weights = weights._replace(match=fit_regression(match_examples))
    for suffix, is_linked in (("linked", True), ("unlinked", False)):
        sentence_examples = [
            example
            for evidence, index, labels in iter_passages(cases, weights, is_linked)
            if any(labels)
            for example in zip(evidence.compute_sentence_features(index), labels, strict=True)
        ]
        weights = weights._replace(**{f"sentence_{suffix}": fit_regression(sentence_examples)})
        context_examples = [
            (evidence.context_features[index], any(labels))
            for evidence, index, labels in iter_passages(cases, weights, is_linked)
        ]
        weights = weights._replace(**{f"context_{suffix}": fit_regression(context_examples)})
    return weights


def keeps_all_evidence(case, weights):
    def get_evidence(question, previous_turn, documents, scorer=None):
        titles_and_texts = [(document.title, document.text) for document in documents]
        lexical = Evidence(QuestionMatches(question, previous_turn, titles_and_texts), weights)
        return CombinedEvidence(lexical, question, (), scorer)

    counter = get_token_counter("gpt-4o", "openai-chat")
    documents = parse_documents(case.row["documents"])
    total_tokens = sum(counter.count_upper_bound(f"{document.title}\n{document.text}\n\n") for document in documents)
    available_tokens = int(BUDGET_SHARES[case.dataset] * total_tokens) + MARKUP_TOKENS
    with patch.object(collection, "get_evidence", get_evidence):
        packed = DocumentSelector(documents, case.row["question"], counter).pack_documents(available_tokens)
    packed_text = remove_whitespace(packed.text)
    return all(remove_whitespace(evidence_text) in packed_text for evidence_text in case.row["evidence"])


def print_row(title, cases, get_weights):
    shares = [
        mean(keeps_all_evidence(case, get_weights(case)) for case in cases if case.dataset == dataset)
        for dataset in BUDGET_SHARES
    ]
    print(f"| {title} |", " | ".join(f"{100 * share:.1f}" for share in shares), "|", flush=True)


def write_weights(weights):
    lines = ['"""Generated by scripts/fit_sentence_weights.py. features.py defines each feature."""', "", "WEIGHTS = {"]
    for regression, names in FEATURE_NAMES.items():
        lines.append(f'    "{regression}": {{')
        for name, value in zip((*names, "intercept"), getattr(weights, regression), strict=True):
            lines.append(f'        "{name}": {value:z},')
        lines.append("    },")
    lines.append("}")
    Path(weights_module.__file__).write_text("\n".join(lines) + "\n", encoding="utf-8")


def main():
    if "WINDOWFIT_DATA" not in os.environ:
        sys.exit("Skipped: set WINDOWFIT_DATA to the directory that holds the rag_*.jsonl files.")
    cases = list(load_cases(Path(os.environ["WINDOWFIT_DATA"])))
    shipped_weights = MODEL_WEIGHTS
    if "--write" in sys.argv:
        shipped_weights = train_model(cases)
        write_weights(shipped_weights)
    headings = [f"{dataset} at {share:.0%}" for dataset, share in BUDGET_SHARES.items()]
    print("| All evidence kept, % |", " | ".join(headings), "|")
    print("|---" * (len(headings) + 1) + "|")
    print_row("Shipped weights", cases, lambda case: shipped_weights)
    by_fold = [train_model([case for case in cases if case.fold_index != index]) for index in range(FOLD_COUNT)]
    print_row("Cross-validated", cases, lambda case: by_fold[case.fold_index])
    by_dataset = {name: train_model([case for case in cases if case.dataset != name]) for name in BUDGET_SHARES}
    print_row("Data set left out", cases, lambda case: by_dataset[case.dataset])


if __name__ == "__main__":
    main()
