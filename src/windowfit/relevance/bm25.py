"""Okapi BM25 over an inverted index."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable

from windowfit.relevance.text.terms import extract_terms

_SATURATION = 1.2
"""BM25's k1."""
_LENGTH_WEIGHT = 0.75
"""BM25's b."""


def compute_idf(match_count: int, text_count: int) -> float:
    """Return the inverse document frequency of a term in `match_count` of `text_count` texts. It is always positive."""
    return math.log(1 + (text_count - match_count + 0.5) / (match_count + 0.5))


class Bm25Index:
    """An index of `texts`. The cost of a query depends on the number of texts that share its terms."""

    def __init__(self, texts: Iterable[str]) -> None:
        # A text's index is listed once for each occurrence of the term, which is cheaper to build than counts.
        self._postings: defaultdict[str, list[int]] = defaultdict(list)
        lengths = []
        for text_index, text in enumerate(texts):
            terms = extract_terms(text)
            lengths.append(len(terms))
            for term in terms:
                self._postings[term].append(text_index)
        mean_length = sum(lengths) / len(lengths) if any(lengths) else 1
        self._length_norms = [
            _SATURATION * (1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * length / mean_length) for length in lengths
        ]

    def score_query(self, query: str) -> list[float]:
        """Return the score of each text, in order. A text that shares no term with `query` scores 0."""
        scores = [0.0] * len(self._length_norms)
        for term in dict.fromkeys(extract_terms(query)):
            frequencies = Counter(self._postings.get(term, ()))
            weight = compute_idf(len(frequencies), len(scores)) * (_SATURATION + 1)
            for text_index, frequency in frequencies.items():
                scores[text_index] += weight * frequency / (frequency + self._length_norms[text_index])
        return scores
