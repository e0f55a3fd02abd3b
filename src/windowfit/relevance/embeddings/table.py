"""The prepared form of an embedding model: a vocabulary trie and quantised vectors, both memory-mapped.

The model's own tokenizer takes seconds and hundreds of megabytes to load. Words are split by longest match instead.
"""

import unicodedata
from pathlib import Path
from sys import getsizeof

import marisa_trie
import numpy as np
import regex
from numpy.typing import NDArray

from windowfit.cache import MemoizingCache

VOCABULARY_FILE_NAME = "vocabulary.marisa"
VECTORS_FILE_NAME = "vectors.npy"
NORMS_FILE_NAME = "norms.npy"
WORD_START = " "
"""The prefix of a token that starts a word."""
WORD = regex.compile(r"[\p{L}\p{M}\p{N}]+")

_MAX_TOKEN_CHARACTERS = 32
_TUPLE_BYTES = 48
_BYTES_PER_ID = 40

type TokenIds = NDArray[np.int32]


def normalize_text(text: str) -> str:
    """Return the form of `text` that the vocabulary is keyed by."""
    return unicodedata.normalize("NFKC", text).lower()


def _get_word_size(word: str, token_ids: tuple[int, ...]) -> int:
    return word.__sizeof__() + _TUPLE_BYTES + _BYTES_PER_ID * len(token_ids)


def _get_encoding_size(text: str, token_ids: TokenIds) -> int:
    return getsizeof(text) + getsizeof(token_ids)


class EmbeddingTable:
    """The files that `write_table` wrote to `directory`. A token's id in the trie is its row in both arrays."""

    def __init__(self, directory: Path) -> None:
        self._vocabulary = marisa_trie.Trie()
        self._vocabulary.mmap(str(directory / VOCABULARY_FILE_NAME))
        self.vectors: NDArray[np.int8] = np.asarray(np.load(directory / VECTORS_FILE_NAME, mmap_mode="r"))
        """The direction of each token."""
        self.norms: NDArray[np.float32] = np.asarray(np.load(directory / NORMS_FILE_NAME, mmap_mode="r"))
        """The length of each token's original vector. Model2Vec gives rare tokens longer vectors."""
        self.mean_norm = float(self.norms.mean(dtype=np.float64))
        self._word_ids = MemoizingCache(self._encode_word, _get_word_size)
        self._text_ids = MemoizingCache(self._encode_uncached, _get_encoding_size)

    def encode_text(self, text: str) -> TokenIds:
        """Return the token ids of the words in `text`. Characters that are not in the vocabulary are skipped."""
        return self._text_ids[text]

    def _encode_uncached(self, text: str) -> TokenIds:
        token_ids: list[int] = []
        for chunk in normalize_text(text).split():
            # Most words are one token, and a lookup in the trie costs less than a new cache entry.
            token_id = self._vocabulary.get(WORD_START + chunk) if chunk.isalpha() else None
            if token_id is None:
                token_ids += self._word_ids[chunk]
            else:
                token_ids.append(token_id)
        return np.array(token_ids, np.int32)

    def _encode_word(self, chunk: str) -> tuple[int, ...]:
        """Return the token ids of `chunk`, which contains no whitespace but may contain punctuation."""
        token_ids = []
        for word in WORD.findall(chunk):
            word = WORD_START + word
            start = 0
            while start < len(word):
                prefixes = self._vocabulary.prefixes(word[start : start + _MAX_TOKEN_CHARACTERS])
                if prefixes:
                    token_ids.append(self._vocabulary[prefixes[-1]])
                    start += len(prefixes[-1])
                else:
                    start += 1
        return tuple(token_ids)
