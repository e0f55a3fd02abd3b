"""Converts a Model2Vec directory to the files that `EmbeddingTable` maps into memory."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import marisa_trie
import numpy as np
from rich.console import Console
from rich.progress import track
from safetensors import safe_open

from windowfit.relevance.embeddings.table import (
    NORMS_FILE_NAME,
    VECTORS_FILE_NAME,
    VOCABULARY_FILE_NAME,
    WORD,
    WORD_START,
    normalize_text,
)

_MAX_DIMENSIONS = 128
"""Model2Vec orders its dimensions by variance, so the first ones carry the most information."""
_BATCH_ROWS = 10_000
_SENTENCEPIECE_WORD_START = "\N{LOWER ONE EIGHTH BLOCK}"


def write_table(tokenizer_path: Path, weights_path: Path, output_directory: Path) -> None:
    """Write the table of a model to `output_directory`. A progress bar is shown if standard error is a terminal."""
    model_ids = _read_vocabulary(tokenizer_path)
    vocabulary = marisa_trie.Trie(model_ids)
    vocabulary.save(str(output_directory / VOCABULARY_FILE_NAME))
    source_ids = np.empty(len(vocabulary), np.int64)
    for token, token_id in vocabulary.iteritems():
        source_ids[token_id] = model_ids[token]

    with safe_open(weights_path, framework="numpy") as tensors:
        tensor_names = tensors.keys()
        if "embeddings" not in tensor_names:
            raise ValueError(f"{weights_path.name} has no tensor `embeddings`")
        vectors, norms = _quantize_vectors(tensors.get_slice("embeddings"))
        # A model with a quantised vocabulary shares each vector among several tokens, and stores their weights apart.
        rows = tensors.get_tensor("mapping")[source_ids] if "mapping" in tensor_names else source_ids
        weights = tensors.get_tensor("weights")[source_ids] if "weights" in tensor_names else 1
    np.save(output_directory / VECTORS_FILE_NAME, vectors[rows])
    np.save(output_directory / NORMS_FILE_NAME, (norms[rows] * weights).astype(np.float32))


def _read_vocabulary(tokenizer_path: Path) -> dict[str, int]:
    """Map each normalised word or subword to its id in the model. Among case variants, the lower-case one wins."""
    model_ids: dict[str, int] = {}
    for token, token_id in _iter_tokens(json.loads(tokenizer_path.read_bytes())["model"]):
        key = normalize_text(token)
        if WORD.fullmatch(key.removeprefix(WORD_START)) and (key == token or key not in model_ids):
            model_ids[key] = token_id
    if not model_ids:
        raise ValueError(f"{tokenizer_path.name} has no words")
    return model_ids


def _iter_tokens(tokenizer_model: dict[str, Any]) -> Iterator[tuple[str, int]]:
    """Yield each token with its id. A token that starts a word begins with `WORD_START`."""
    if tokenizer_model["type"] == "Unigram":
        for token_id, (token, _) in enumerate(tokenizer_model["vocab"]):
            yield token.replace(_SENTENCEPIECE_WORD_START, WORD_START), token_id
    elif tokenizer_model["type"] == "WordPiece":
        prefix = tokenizer_model["continuing_subword_prefix"]
        for token, token_id in tokenizer_model["vocab"].items():
            yield (token.removeprefix(prefix) if token.startswith(prefix) else WORD_START + token), token_id
    else:
        raise ValueError(f"its tokenizer is {tokenizer_model['type']}, and only Unigram and WordPiece are supported")


def _quantize_vectors(embeddings: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the direction of each row of the tensor slice `embeddings` as int8, and the length of each."""
    row_count, dimensions = embeddings.get_shape()
    console = Console(stderr=True)
    starts = range(0, row_count, _BATCH_ROWS)
    vectors = []
    norms = []
    for start in track(starts, "Preparing the embedding model", console=console, disable=not console.is_terminal):
        stop = min(start + _BATCH_ROWS, row_count)
        batch = embeddings[start:stop, : min(dimensions, _MAX_DIMENSIONS)].astype(np.float32)
        if not np.isfinite(batch).all():
            raise ValueError("its embeddings contain NaN or infinity")
        peaks = np.abs(batch).max(axis=1, keepdims=True)
        vectors.append(np.rint(batch / np.where(peaks, peaks, 1) * np.iinfo(np.int8).max).astype(np.int8))
        norms.append(np.linalg.norm(batch, axis=1))
    return np.concatenate(vectors), np.concatenate(norms)
