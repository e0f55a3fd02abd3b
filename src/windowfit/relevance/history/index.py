"""An inverted index of the passages of a conversation.

Stemming every word of 500 turns takes longer than the rest of a first call. Words are therefore indexed as they are
spelled. A stem is almost a prefix of its word, so a lookup stems only the words that start like the term.
"""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from functools import partial
from itertools import chain
from sys import getsizeof

from windowfit.cache import BoundedCache, MemoizingCache, get_deep_size
from windowfit.relevance.text.terms import WORD_BYTES_TABLE, extract_terms

type Texts = tuple[str, ...]
type _Postings = dict[bytes, list[int]]

_MAX_UNSPLIT_CHARACTERS = 700
"""A longer text is split into passages."""
# A passage ends after a line or a sentence if possible, and otherwise between words.
_PASSAGE = re.compile(
    r"(?s).{1,350}\Z|.{1,350}(?:\n|[.!?]['\"”)]? |[。！？।] ?)"
    r"|.{351,700}?(?:\n|[.!?] |[。！？।]|\Z)|.{1,350}[\s,;，、]|.{350}"
)
_PUNCTUATION_AND_EMOJI = re.compile("[\u2010-\u2027\U0001f300-\U0001faff]")

_BLOCK_TEXTS = 1024
"""Texts are indexed in blocks of this size, so that a history that has grown reuses all blocks but the last."""
_CACHE_KEY_TEXTS = 8
"""The number of leading texts that identify a block in the cache."""
_MIN_PREFIX_MATCH_CHARACTERS = 4

# Whatever the question, facts are more likely in long passages and where speakers describe themselves.
_PRIOR_LENGTH_EXPONENT = 0.3
_PRONOUN_FACTORS = {
    (b"i", b"my", b"we"): (1.17, 1.33, 1.5),
    (b"you", b"your"): (0.9, 0.8, 0.7),
}
"""The factors of a passage's prior for one, two, and three or more of the pronouns."""

# A matching word says less about a long passage. The length norm rises linearly up to its maximum.
_MIN_LENGTH_NORM = 0.4
_MAX_LENGTH_NORM = 2
_LENGTH_NORM_UNIT_CHARACTERS = 250
_MAX_LENGTH_NORM_CHARACTERS = 400

_BLOCK_OVERHEAD_BYTES = 10_000
_BYTES_PER_CHARACTER = 4
"""Covers a text, the passages that are split from it, and their postings."""
_BYTES_PER_WORD_OR_PASSAGE = 200
_INTEGER_BYTES = 32


class HistoryIndex:
    """A searchable conversation. A short text is one passage, and a long text is several."""

    def __init__(self, texts: Texts, speakers: Texts) -> None:
        self.speakers = speakers
        """The name of the speaker of each text, or ""."""
        self.speaker_terms = {speaker: terms for speaker in set(speakers) if (terms := extract_terms(speaker))}
        self.passages: list[str] = []
        self.text_indexes: list[int] = []
        """For each passage, the index of the text that it is part of."""
        self.priors: list[float] = []
        """For each passage, its relative likelihood of stating a fact."""
        self._blocks_by_offset: dict[int, _IndexBlock] = {}
        for start in range(0, len(texts), _BLOCK_TEXTS):
            block = _get_block(texts[start : start + _BLOCK_TEXTS])
            self._blocks_by_offset[len(self.passages)] = block
            self.passages += block.passages
            self.priors += block.priors
            self.text_indexes += map(start.__add__, block.text_indexes) if start else block.text_indexes
        self.length_norms = [
            _MIN_LENGTH_NORM + length / _LENGTH_NORM_UNIT_CHARACTERS
            if length < _MAX_LENGTH_NORM_CHARACTERS
            else _MAX_LENGTH_NORM
            for length in map(len, self.passages)
        ]
        self._passages_by_term = MemoizingCache(partial(_merge_lookups, self._blocks_by_offset), _get_merged_size)
        self.size_bytes = sum(block.size_bytes for block in self._blocks_by_offset.values())

    def find_passages(self, term: str) -> list[int]:
        """Return the indexes of the passages that contain `term`. The caller must not modify the list."""
        blocks = self._blocks_by_offset
        if len(blocks) == 1:
            return blocks[0].passages_by_term[term]
        return self._passages_by_term[term]


class _IndexBlock:
    """The index of consecutive `texts`. It extends a copy of `previous` if that indexes a prefix of them."""

    _postings: _Postings
    _sorted_words: list[bytes]

    def __init__(self, texts: Texts, previous: _IndexBlock | None = None) -> None:
        self.texts = texts
        self.passages: list[str] = []
        self.text_indexes: list[int] = []
        postings: defaultdict[bytes, list[int]] = defaultdict(list)
        reused_text_count = 0
        if previous and previous.texts == texts[: len(previous.texts)]:
            reused_text_count = len(previous.texts)
            self.passages = previous.passages.copy()
            self.text_indexes = previous.text_indexes.copy()
            postings.update({word: previous._postings[word].copy() for word in previous._sorted_words})
        reused_passage_count = len(self.passages)

        for text_index, text in enumerate(texts[reused_text_count:], reused_text_count):
            if len(text) > _MAX_UNSPLIT_CHARACTERS:
                passages = _PASSAGE.findall(text)
                self.passages += passages
                self.text_indexes += [text_index] * len(passages)
            else:
                self.passages.append(text)
                self.text_indexes.append(text_index)
        for passage_index, passage in enumerate(self.passages[reused_passage_count:], reused_passage_count):
            words = passage if passage.isascii() else _separate_words(passage)
            for word in words.encode().translate(WORD_BYTES_TABLE).split():
                postings[word].append(passage_index)

        self._postings = postings
        self._sorted_words = sorted(postings)
        self.priors = _compute_priors(self.passages, postings)
        self.passages_by_term = MemoizingCache(partial(_look_up_term, postings, self._sorted_words), _get_lookup_size)
        self.size_bytes = (
            _BLOCK_OVERHEAD_BYTES
            + _BYTES_PER_CHARACTER * sum(map(len, texts))
            + _BYTES_PER_WORD_OR_PASSAGE * (len(postings) + len(self.passages))
        )


def _separate_words(text: str) -> str:
    """Return the non-ASCII `text` with spaces between its words. Often only its quotes and emoji are not ASCII."""
    text = _PUNCTUATION_AND_EMOJI.sub(" ", text)
    return text if text.isascii() else " ".join(extract_terms(text))


def _compute_priors(passages: list[str], postings: _Postings) -> list[float]:
    priors: list[float] = [len(passage) ** _PRIOR_LENGTH_EXPONENT for passage in passages]
    for pronouns, factors in _PRONOUN_FACTORS.items():
        counts = Counter(chain.from_iterable([postings.get(pronoun, ()) for pronoun in pronouns]))
        for passage_index, count in counts.items():
            priors[passage_index] *= factors[min(count, len(factors)) - 1]
    return priors


def _look_up_term(postings: _Postings, sorted_words: list[bytes], term: str) -> list[int]:
    """Return the indexes of the passages that contain a form of the stem `term`."""
    stem = term.encode()
    # The stemmer may have changed the last letter: "study" becomes "studi", and "hoping" becomes "hope".
    prefix = stem[:-1] if len(stem) > 2 and term[-1] in "ie" else stem
    ends_in_letter = term[-1] > "9"
    is_single_ideograph = len(term) == 1 and len(stem) > 2
    # A long stem also matches derived words (paint, painter), and a single ideograph the bigrams that start with it.
    can_match_prefix = ends_in_letter and (len(term) >= _MIN_PREFIX_MATCH_CHARACTERS or is_single_ideograph)
    matching_postings = [
        postings[word]
        for word in sorted_words[bisect_left(sorted_words, prefix) : bisect_left(sorted_words, prefix + b"\xff")]
        if word == stem
        or (can_match_prefix and word.startswith(stem))
        or (ends_in_letter and extract_terms(word.decode()) == [term])
    ]
    return list(dict.fromkeys(chain.from_iterable(matching_postings)))


def _merge_lookups(blocks_by_offset: dict[int, _IndexBlock], term: str) -> list[int]:
    return [offset + index for offset, block in blocks_by_offset.items() for index in block.passages_by_term[term]]


def _get_merged_size(term: str, passage_indexes: list[int]) -> int:
    return _get_lookup_size(term, passage_indexes) + _INTEGER_BYTES * len(passage_indexes)


def _get_lookup_size(term: str, passage_indexes: list[int]) -> int:
    return getsizeof(term) + getsizeof(passage_indexes)  # The integers belong to the postings.


def _get_block_size(leading_texts: Texts, block: _IndexBlock) -> int:
    return get_deep_size(leading_texts) + block.size_bytes


_latest_blocks = BoundedCache(_get_block_size)


def _get_block(texts: Texts) -> _IndexBlock:
    """Return the index of `texts`, reusing the latest one that starts with the same texts."""
    leading_texts = texts[:_CACHE_KEY_TEXTS]
    previous = _latest_blocks.get_cached(leading_texts)
    if previous and previous.texts == texts:
        return previous
    return _latest_blocks.put(leading_texts, _IndexBlock(texts, previous))
