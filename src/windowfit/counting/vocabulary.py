"""Counts the tokens of a text: exactly for OpenAI's vocabularies, and from a table of costs for the others.

The tokens equal tiktoken's. splintr produces them, because it is several times as fast, loads sooner and needs half the
memory. A cost table gives the expected number of tokens in another vocabulary for each `o200k_base` token.
"""

import functools
import os
import re
import sys
import zlib
from array import array
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from windowfit.cache import add_clear_listener

if TYPE_CHECKING:
    import splintr
    import tiktoken

DATA_DIRECTORY = os.path.join(os.path.dirname(__file__), "vocabularies")
# Floats add sixteenths without rounding, so the order of summation cannot change a count.
COST_UNITS_PER_TOKEN = 16

# splintr holds the GIL, so a long text is encoded in chunks. A chunk ends after a word, where `PATTERNS` also split.
_MIN_CHUNK_CHARACTERS = 20_000
_WORD_END = re.compile(r"[^\W_](?=[\s,，。])")
MAX_CHUNK_CHARACTERS = 500_000
"""A chunk without a word end stops here. tiktoken panics on a run of about a million characters of one class."""
_CHARACTERS_PER_WORD_CACHE = 2_000_000
"""splintr limits the entries of its word cache but not their size, so it is cleared after this much text."""

_TOKEN_BYTES = 4
_SPECIAL_TOKEN_PREFIX = "<|"
_LONG_S_CONTRACTION = "'ſ"
"""tiktoken's case folding matches this as the contraction 's. splintr's does not."""

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERNS = {
    "o200k_base": rf"{_PREFIX}{_UPPER}*{_LOWER}+{_SUFFIX}|{_PREFIX}{_UPPER}+{_LOWER}*{_SUFFIX}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "cl100k_base": r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
    r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s",
}
_TOKEN_COUNTS = {"o200k_base": 199_998, "cl100k_base": 100_256}


@functools.cache
def _load_tokenizer(name: str) -> splintr.AnyTokenizer:
    import splintr

    return splintr.Tokenizer.from_pretrained(name)


class Vocabulary:
    """The OpenAI vocabulary `name`. Text that spells a special token is encoded as plain text, as the provider does."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._tokenizer = _load_tokenizer(name)
        self._cached_characters = 0
        add_clear_listener(self._clear_word_cache)

    def count_tokens(self, text: str) -> int:
        return len(self._encode_to_bytes(text)) // _TOKEN_BYTES

    def encode_text(self, text: str) -> array[int]:
        return array("I", self._encode_to_bytes(text))

    @functools.cached_property
    def tiktoken_encoding(self) -> tiktoken.Encoding:
        """tiktoken's implementation of this vocabulary, without special tokens. It needs no download."""
        import tiktoken

        ranks = {token: rank for rank, token in enumerate(load_tokens(self._name))}
        return tiktoken.Encoding(self._name, pat_str=PATTERNS[self._name], mergeable_ranks=ranks, special_tokens={})

    def _encode_to_bytes(self, text: str) -> bytes:
        if len(text) <= _MIN_CHUNK_CHARACTERS:
            return self._encode_chunk(text)
        return b"".join(map(self._encode_chunk, _split_into_chunks(text)))

    def _encode_chunk(self, text: str) -> bytes:
        self._cached_characters += len(text)
        if self._cached_characters > _CHARACTERS_PER_WORD_CACHE:
            self._clear_word_cache()
        try:
            if _LONG_S_CONTRACTION in text:
                return array("I", self.tiktoken_encoding.encode_ordinary(text)).tobytes()
            if _SPECIAL_TOKEN_PREFIX in text:  # `encode_flat` is faster, but it recognises special tokens.
                return array("I", self._tokenizer.encode_ordinary(text)).tobytes()
            return self._tokenizer.encode_flat(text)
        except UnicodeEncodeError:  # Join surrogate pairs and replace lone surrogates, as tiktoken does.
            return self._encode_chunk(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))

    def _clear_word_cache(self) -> None:
        self._tokenizer.clear_cache()
        self._cached_characters = 0


def _split_into_chunks(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        limit = start + MAX_CHUNK_CHARACTERS
        word_end = _WORD_END.search(text, start + _MIN_CHUNK_CHARACTERS, limit)
        end = word_end.end() if word_end else limit
        yield text[start:end]
        start = end


@functools.cache
def get_vocabulary(name: str) -> Vocabulary:
    """Return the vocabulary `name`, a key of `PATTERNS`. It is loaded once."""
    return Vocabulary(name)


def load_tokens(name: str) -> list[bytes]:
    """Return the tokens of the vocabulary `name`, by rank, without the special ones."""
    return list(map(_load_tokenizer(name).decode_token_bytes, range(_TOKEN_COUNTS[name])))


def create_text_counter(name: str) -> Callable[[str], float]:
    """Return a function that counts a text with the vocabulary or the cost table `name`.

    scripts/fit_token_costs.py writes the cost tables.
    """
    if name in PATTERNS:
        return get_vocabulary(name).count_tokens
    with open(os.path.join(DATA_DIRECTORY, f"{name}.costs"), "rb") as file:
        costs = array("H", zlib.decompress(file.read()))
    if sys.byteorder == "big":
        costs.byteswap()
    encode_text = get_vocabulary("o200k_base").encode_text
    get_cost = costs.tolist().__getitem__
    return lambda text: sum(map(get_cost, encode_text(text))) / COST_UNITS_PER_TOKEN
