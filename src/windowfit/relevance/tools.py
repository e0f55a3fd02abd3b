"""Ranks tools for a question, with BM25 over the stems and the character 4-grams of their definitions.

The n-grams match what stems miss: concatenated names, abbreviations and misspellings.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from windowfit.cache import MemoizingCache
from windowfit.messages import Tool
from windowfit.relevance.bm25 import Bm25Index, compute_idf
from windowfit.relevance.embeddings.scorer import EmbeddingScorer
from windowfit.relevance.glossary import find_translations
from windowfit.relevance.query import GOOD_MATCH_THRESHOLD, clip_query, compute_score_lead
from windowfit.relevance.scorer import Scorer, apply_scorer
from windowfit.relevance.text.sentences import split_sentences
from windowfit.relevance.text.terms import extract_terms

_NGRAM_CHARACTERS = 4
_NGRAM_WEIGHT = 0.2
_SCORER_WEIGHT = 2
_EMBEDDING_WEIGHT = 2
_MIN_SIMILARITY = 0.07
"""An embedding model's best match below this is chance, and must not change the selection."""
_CONFIDENT_SIMILARITY = 0.12
_MAX_SENTENCES = 12
_CONFIDENT_SCORE_FACTOR = 0.6
"""A match is confident if its score reaches this many unique terms, times the square root of the query's length."""
_MIN_SENTENCE_CONFIDENCE = 1.3
_NON_ASCII_TERM_LENGTH = 0.4
"""Such terms are often overlapping bigrams, or particles that no stop word covers, so each adds less to the length."""

_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_CONFIRMATION = re.compile(r"\b(?:yes|yeah|ok|okay|sure|please|thanks?|go ahead|proceed|sounds good)\b", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class ToolRanking:
    """The indexes of the tools that match a query, best first."""

    matches: tuple[int, ...]
    confident_matches: tuple[int, ...]
    """The subset of `matches` that the query clearly asks for."""


def split_camel_case(name: str) -> str:
    """Return `name` with spaces between its words: `getUserID` becomes `get User ID`."""
    return _CAMEL_CASE_BOUNDARY.sub(" ", name)


def _iter_schema_texts(schema: object) -> Iterator[str]:
    """Yield the property names, descriptions and allowed values in `schema`, without its keywords."""
    queue = [schema]
    for node in queue:
        if isinstance(node, str):
            yield node
        elif isinstance(node, list | tuple):
            queue += node
        elif isinstance(node, Mapping):
            for key, value in node.items():
                if key == "properties" and isinstance(value, Mapping):
                    yield from map(str, value)
                    queue += value.values()
                elif key not in ("type", "required", "$ref", "$schema"):
                    queue.append(value)


def _build_term_ngrams(term: str) -> str:
    if len(term) <= 2 or term.isdigit():
        return ""
    # The zeros mark the ends of the word. The final "1" stops the stemmer from changing an n-gram.
    word = f"0{term}0"
    starts = range(len(word) - _NGRAM_CHARACTERS + 1)
    return " ".join([word[start : start + _NGRAM_CHARACTERS] + "1" for start in starts])


_term_ngrams = MemoizingCache(_build_term_ngrams)


def _build_ngrams(text: str) -> str:
    return " ".join(map(_term_ngrams.__getitem__, extract_terms(text)))


def _measure_query_length(query: str) -> float:
    return sum(1 if term.isascii() else _NON_ASCII_TERM_LENGTH for term in dict.fromkeys(extract_terms(query)))


class ToolIndex:
    """A search index of one or more tools."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._scorer_texts = [f"{tool.name}: {tool.description}" for tool in tools]
        headings = [split_camel_case(f"{tool.name} {tool.name} {tool.description}") for tool in tools]
        parameters = (split_camel_case(" ".join(_iter_schema_texts(tool.parameters))) for tool in tools)
        self._headings = headings
        self._stem_index = Bm25Index(map(" ".join, zip(headings, parameters, strict=True)))
        self._ngram_index = Bm25Index(map(_build_ngrams, headings))

    def rank_tools(self, text: str, scorer: Scorer | None = None) -> ToolRanking:
        """Rank the tools for `text`. One message can ask for several things, so each sentence can add a clear match."""
        query = split_camel_case(_CONFIRMATION.sub("", clip_query(text)))
        scores, confidence = self._score_query(query)
        confident_indexes = {scores.index(max(scores))} if confidence >= 1 else set()

        sentences = split_sentences(query)[-_MAX_SENTENCES:]
        if len(sentences) > 1:
            for sentence_scores, confidence in map(self._score_query, sentences):
                if confidence >= _MIN_SENTENCE_CONFIDENCE:
                    confident_indexes.add(sentence_scores.index(max(sentence_scores)))

        if isinstance(scorer, EmbeddingScorer):
            scores, is_confident = self._add_similarities(scores, query, scorer)
            if is_confident:
                confident_indexes.add(scores.index(max(scores)))
        elif scorer and text:
            custom_scores = apply_scorer(scorer, text, self._scorer_texts)
            top_score = max(scores) or 1.0
            scores = [
                _SCORER_WEIGHT * custom_score + lexical_score / top_score
                for custom_score, lexical_score in zip(custom_scores, scores, strict=True)
            ]
            if compute_score_lead(custom_scores) >= GOOD_MATCH_THRESHOLD:
                confident_indexes.add(custom_scores.index(max(custom_scores)))

        matches = sorted(filter(scores.__getitem__, range(len(scores))), key=scores.__getitem__, reverse=True)
        return ToolRanking(tuple(matches), tuple(filter(confident_indexes.__contains__, matches)))

    def _add_similarities(self, scores: list[float], query: str, scorer: EmbeddingScorer) -> tuple[list[float], bool]:
        """Return `scores` with the model's share, and whether the model finds a clear match.

        Values in the query, such as names, occur in no tool. So a confident match of its own words also counts as
        explaining it. A match through the glossary does not.
        """
        _, confidence = self._score_terms(query, _measure_query_length(query))
        if confidence >= 1:
            return scores, False
        similarities, weight = scorer.match_texts(query, self._headings)
        top_similarity = max(similarities)
        if weight * top_similarity < _MIN_SIMILARITY:
            return scores, False
        scale = _EMBEDDING_WEIGHT * weight * (1 - confidence) * (max(scores) or 1.0) / top_similarity
        combined = [score + scale * similarity for score, similarity in zip(scores, similarities, strict=True)]
        return combined, weight * top_similarity >= _CONFIDENT_SIMILARITY

    def _score_query(self, query: str) -> tuple[list[float], float]:
        """Return the score of each tool, and the confidence in the best one. A confidence of 1 is a clear match."""
        length = _measure_query_length(query)
        if not query.isascii():
            translations = find_translations(query)
            query = " ".join([query, *translations])
            # Only translated words can match English tools, so the other words do not lower the confidence.
            length = len(translations) or length
        return self._score_terms(query, length)

    def _score_terms(self, query: str, length: float) -> tuple[list[float], float]:
        stem_scores = self._stem_index.score_query(query)
        ngram_scores = self._ngram_index.score_query(_build_ngrams(query))
        confident_score = _CONFIDENT_SCORE_FACTOR * compute_idf(1, len(stem_scores)) * math.sqrt(max(2, length))
        scores = [
            stem_score + _NGRAM_WEIGHT * ngram_score
            for stem_score, ngram_score in zip(stem_scores, ngram_scores, strict=True)
        ]
        return scores, max(stem_scores) / confident_score
