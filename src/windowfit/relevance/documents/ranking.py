"""Combines the evidence model, the retriever's ranking and a scorer into one score for each document."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from math import log, log1p
from sys import getsizeof

from windowfit.cache import MemoizingCache
from windowfit.documents import Document
from windowfit.relevance.documents.features import FEATURE_NAMES, ModelWeights
from windowfit.relevance.documents.matching import QuestionMatches, get_passage_size
from windowfit.relevance.documents.model import Evidence, divide_by_max
from windowfit.relevance.documents.semantic import CombinedEvidence
from windowfit.relevance.documents.weights import WEIGHTS
from windowfit.relevance.embeddings.scorer import EmbeddingScorer
from windowfit.relevance.scorer import Scorer, apply_scorer
from windowfit.relevance.text.terms import extract_terms

# These are relative to an evidence probability, which is 0 to 1. They are not fitted: the data has no retriever scores.
_RETRIEVER_WEIGHT = 0.5
"""The bonus of the retriever's best document. The second gets half of it, and the third a third."""
_SCORER_WEIGHT = 10.0
_POSITION_DECAY_EXPONENT = 0.06
"""Retrievers list the best document first, so a score decays by this power of the position."""
_TIE_BREAK_WEIGHT = 1e-6
"""Without any lexical match, the retriever only breaks the ties of a custom scorer."""

_PASSAGE_FEATURE_BYTES = 1200
_SENTENCE_FEATURE_BYTES = 300

MODEL_WEIGHTS = ModelWeights(
    **{
        regression: [WEIGHTS[regression][name] for name in (*names, "intercept")]
        for regression, names in FEATURE_NAMES.items()
    }
)

type _EvidenceKey = tuple[str, str, tuple[tuple[str, str], ...]]
"""The question, the previous turn, and the (title, text) of each document."""


def _compute_evidence(key: _EvidenceKey) -> Evidence:
    return Evidence(QuestionMatches(*key), MODEL_WEIGHTS)


def _get_evidence_size(key: _EvidenceKey, evidence: Evidence) -> int:
    question, previous_turn, documents = key
    size = getsizeof(question) + getsizeof(previous_turn) + getsizeof(evidence.matches.question)
    for (title, text), passage in zip(documents, evidence.passages, strict=True):
        size += title.__sizeof__() + text.__sizeof__() + get_passage_size(passage)
        size += _PASSAGE_FEATURE_BYTES + _SENTENCE_FEATURE_BYTES * len(passage.sentences)
    return size


# Each step of a tool loop has the same question and documents.
_evidence_cache = MemoizingCache(_compute_evidence, _get_evidence_size)


def get_evidence(
    question: str, previous_turn: str, documents: Sequence[Document], scorer: Scorer | None = None
) -> CombinedEvidence:
    """Return the model's predictions for `documents`. `previous_turn` supplies the words of a short follow-up.

    `scorer` contributes only if it is an embedding model. A custom scorer is applied by `score_documents`.
    """
    titles_and_texts = tuple((document.title or "", document.text) for document in documents)
    lexical = _evidence_cache[question, previous_turn, titles_and_texts]
    if isinstance(scorer, EmbeddingScorer):
        return CombinedEvidence(lexical, question, _join_titles(documents), scorer)
    return CombinedEvidence(lexical, question, (), None)


def get_custom_scorer(scorer: Scorer | None) -> Scorer | None:
    """Return `scorer` unless it is an embedding model, which is already part of the evidence."""
    return None if isinstance(scorer, EmbeddingScorer) else scorer


def _join_titles(documents: Sequence[Document]) -> list[str]:
    return [f"{document.title}\n{document.text}" if document.title else document.text for document in documents]


def score_documents(
    documents: Sequence[Document], evidence: CombinedEvidence, question: str, scorer: Scorer | None
) -> list[float]:
    """Return the score of each document.

    The lower the confidence in the evidence, the more the retriever decides: by its scores, or else by its order.
    """
    confidence = evidence.confidence
    retriever_scores = sorted(document.score for document in documents if document.score is not None)
    has_distinct_scores = len({document.score for document in documents}) > 1
    custom_scores = apply_scorer(scorer, question, _join_titles(documents)) if scorer else []

    scores = []
    for index, document in enumerate(documents):
        score = evidence.passage_scores[index]
        if has_distinct_scores:  # Only the order of the retriever's scores is used, so that their scale has no effect.
            better_count = len(retriever_scores)
            if document.score is not None:
                better_count -= bisect_right(retriever_scores, document.score)
            score += _RETRIEVER_WEIGHT / (1 + better_count)
        else:
            rank = 1 + index
            score = score * rank**-_POSITION_DECAY_EXPONENT + (1 - confidence) ** 2 * _RETRIEVER_WEIGHT / rank
        if scorer:
            score = _SCORER_WEIGHT * custom_scores[index] + score * (confidence or _TIE_BREAK_WEIGHT)
        scores.append(score * document.authority)
    return scores


def score_centrality(sentences: Sequence[str]) -> list[float]:
    """Return how well each sentence covers the terms that recur in `sentences`, from 0 to 1."""
    sentence_terms = [dict.fromkeys(extract_terms(sentence)) for sentence in sentences]
    counts = Counter(term for terms in sentence_terms for term in terms)
    weights = {term: log(count) * log1p(len(sentences) / count) for term, count in counts.items()}
    return divide_by_max([sum(map(weights.__getitem__, terms)) for terms in sentence_terms])
