"""Compares a query with texts token by token: each query token is matched to its most similar token in the text.

Dot products of int8 vectors are exact in float32, so every machine gets the same ones. `einsum` computes them, because
BLAS would start a thread pool for these small matrices.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from windowfit.relevance.embeddings.table import EmbeddingTable, TokenIds

_MAX_QUERY_TOKENS = 64
_BATCH_TOKENS = 8192
"""Bounds the size of the temporary arrays."""
_MIN_QUERY_TOKENS = 3
"""A query with less weight than this many average tokens, such as "thanks", has its scores reduced in proportion."""
_MAX_INEXACT_SIMILARITY = 0.999
"""Distinct tokens can share a vector. Only the token itself has similarity 1."""
_MIN_MEAN_SIMILARITY = 0.01
_SCORE_DECIMALS = 6


class Similarities(NamedTuple):
    scores: list[float]
    """For each text, the weighted mean of the squared cosine similarity of each query token, from 0 to 1."""
    exact_coverage: float
    """The largest share of the query's weight that occurs literally in one text."""


def compute_similarities(table: EmbeddingTable, query: str, texts: Sequence[str]) -> Similarities:
    """Compare `query` with each of `texts`. Time is linear in their length."""
    query_ids = np.unique(table.encode_text(query))
    query_ids = query_ids[np.argsort(-table.norms[query_ids], kind="stable")[:_MAX_QUERY_TOKENS]]
    weights = table.norms[query_ids].astype(np.float64)
    if not texts or not weights.any():
        return Similarities([0.0] * len(texts), 0.0)

    best_matches = _find_best_matches(table, query_ids, list(map(table.encode_text, texts)))
    exact_coverage = np.average(best_matches == 1, axis=1, weights=weights).max()
    squares = best_matches**2
    # As with inverse document frequency, a token that is similar to something in every text says little.
    rarities = np.log1p(1 / squares.mean(axis=0).clip(min=_MIN_MEAN_SIMILARITY))
    specificity = min(1, weights.sum() / (_MIN_QUERY_TOKENS * table.mean_norm))
    scores = specificity * np.average(squares, axis=1, weights=weights * rarities)
    return Similarities(scores.round(_SCORE_DECIMALS).tolist(), round(float(exact_coverage), _SCORE_DECIMALS))


def _find_best_matches(table: EmbeddingTable, query_ids: TokenIds, encodings: list[TokenIds]) -> NDArray[np.float32]:
    """Return a row for each text, with the highest cosine similarity of each query token, or 0 if that is negative."""
    query_vectors, query_lengths = _read_vectors(table, query_ids)
    token_ids = np.concatenate(encodings)
    text_indexes = np.repeat(np.arange(len(encodings)), list(map(len, encodings)))
    best_matches = np.zeros((len(encodings), len(query_ids)), np.float32)
    for start in range(0, len(token_ids), _BATCH_TOKENS):
        batch = slice(start, start + _BATCH_TOKENS)
        unique_ids, positions = np.unique(token_ids[batch], return_inverse=True)
        vectors, lengths = _read_vectors(table, unique_ids)
        cosines = np.einsum("ij,kj->ik", vectors, query_vectors) / np.outer(lengths, query_lengths)
        cosines = np.where(np.equal.outer(unique_ids, query_ids), 1, cosines.clip(max=_MAX_INEXACT_SIMILARITY))
        rows, offsets = np.unique(text_indexes[batch], return_index=True)
        best_matches[rows] = np.maximum(best_matches[rows], np.maximum.reduceat(cosines[positions], offsets))
    return best_matches


def _read_vectors(table: EmbeddingTable, token_ids: TokenIds) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return the quantised vectors of `token_ids` and their lengths. A zero vector gets length 1."""
    vectors = table.vectors[token_ids].astype(np.float32)
    return vectors, np.sqrt(np.einsum("ij,ij->i", vectors, vectors)).clip(min=1)
