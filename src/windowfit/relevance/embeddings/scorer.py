"""The scorer of `Budget.embedding_model`, and the weight that it gets beside the lexical match."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from windowfit.cache import MemoizingCache
from windowfit.errors import require_extra
from windowfit.relevance.query import clip_query
from windowfit.relevance.scorer import Scorer, apply_scorer, rescale_scores

if TYPE_CHECKING:
    from windowfit.relevance.embeddings.table import EmbeddingTable

_REPOSITORY_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
# The best text contains under 0.4 of most questions that are in another language, and over 0.5 of most others.
_LOW_COVERAGE = 0.2
_HIGH_COVERAGE = 0.5


class WeightedScores(NamedTuple):
    scores: list[float]
    """The similarity of each text to the query, from 0 to 1."""
    weight: float
    """How far to rely on `scores`: 0 if a text contains most of the query literally, and 1 if none contains much."""


@dataclass(frozen=True, slots=True)
class EmbeddingScorer:
    """A `Scorer` whose result depends only on its arguments, so it can be part of a cache key.

    A custom scorer outranks the lexical match. This one supplements it: rankers call `match_texts` for its weight.
    """

    source: str
    """An absolute path or a Hugging Face repository id."""

    @classmethod
    def from_setting(cls, value: str | os.PathLike[str]) -> EmbeddingScorer:
        """Return the scorer of a `Budget.embedding_model`, without loading it. An existing path wins over an id."""
        if isinstance(value, str) and _REPOSITORY_ID.fullmatch(value) and not os.path.exists(value):
            return cls(value)
        return cls(os.path.abspath(os.path.expanduser(value)))

    def __call__(self, query: str, texts: Sequence[str]) -> list[float]:
        return self.match_texts(query, texts).scores

    def load_model(self) -> EmbeddingTable:
        """Return the model's table. Raise `InvalidSetting` or `MissingExtra` if it cannot be loaded."""
        with require_extra("semantic", "embedding_model"):
            from windowfit.relevance.embeddings.loading import load_table

            return load_table(self.source)

    def match_texts(self, query: str, texts: Sequence[str]) -> WeightedScores:
        """Compare `query` with each of `texts`. The weight is 0 if nothing is similar, as for unknown words."""
        scores, weight = _matches[self, clip_query(query), tuple(texts)]
        return WeightedScores(list(scores), weight)


def _compute_match(key: tuple[EmbeddingScorer, str, tuple[str, ...]]) -> tuple[tuple[float, ...], float]:
    scorer, query, texts = key
    table = scorer.load_model()

    from windowfit.relevance.embeddings.similarity import compute_similarities

    scores, coverage = compute_similarities(table, query, texts)
    weight = (_HIGH_COVERAGE - coverage) / (_HIGH_COVERAGE - _LOW_COVERAGE) if any(scores) else 0.0
    return tuple(scores), min(max(weight, 0.0), 1.0)


# Each step of a tool loop has the same documents, and tool selection replays every earlier question.
_matches = MemoizingCache(_compute_match)


def apply_weighted_scorer(scorer: Scorer, query: str, texts: Sequence[str]) -> WeightedScores:
    """Return the scores of `apply_scorer` with their weight, which is 1 for a custom scorer."""
    if not isinstance(scorer, EmbeddingScorer):
        return WeightedScores(apply_scorer(scorer, query, texts), 1.0)
    scores, weight = scorer.match_texts(query, texts)
    return WeightedScores(rescale_scores(scores), weight)
