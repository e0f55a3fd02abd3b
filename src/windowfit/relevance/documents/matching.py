"""Finds the words and phrases of a question in passages.

Passages are searched, not indexed, because one search for a dozen strings costs far less than stemming every word. Each
search string is a needle with its own bit, so the set of needles that a text contains is a bit mask.
"""

import re
from collections.abc import Sequence
from functools import reduce
from itertools import batched, pairwise
from operator import or_
from sys import getsizeof
from typing import NamedTuple

from windowfit.cache import MemoizingCache
from windowfit.relevance.bm25 import compute_idf
from windowfit.relevance.text.needles import NeedleFinder
from windowfit.relevance.text.sentences import get_sentences
from windowfit.relevance.text.terms import STOP_WORDS, UNSPACED_RUN, WORD, WORD_BYTES_TABLE, normalize_text, stem_word

MIN_SUBJECT_BYTES = 4
"""A shorter `Passage.subject`, counted with its padding, would match by accident."""

_MAX_QUESTION_CHARACTERS = 8000
_MAX_NEEDLES_PER_KIND = 96
_MAX_FOLLOW_UP_WORDS = 3
"""A question with at most this many words is a follow-up, and the words of the previous turn are added to it."""
_PREVIOUS_WORD_WEIGHT = 0.3
"""The weight of such a word. A word of the question has weight 1."""
_CONFIDENT_WORD_COUNT = 3

_MIN_PREFIX_WORD_CHARACTERS = 3
"""A shorter word must match exactly."""
_MIN_PREFIX_CHARACTERS = 4
_MIN_HINDI_PREFIX_CHARACTERS = 3
_MAX_HINDI_PREFIX_CHARACTERS = 6
_UNSPACED_PHRASE_CHARACTERS = 4
_FIRST_IDEOGRAPH = "\u3400"

_PASSAGE_OVERHEAD_BYTES = 500
_SENTENCE_OVERHEAD_BYTES = 150
_BYTES_PER_NORMALIZED_BYTE = 5
"""Covers the sentences, their normalised forms and the normalised text."""

_TEXTS_PER_BATCH = 64
_BYTES_TABLE_WITH_NUL = b"\0" + WORD_BYTES_TABLE[1:]

_PUNCTUATION = re.compile("[¡«»¿।\u2010-\u2027\u3001\u3002\u3008-\u3011\ufeff\ud800-\udfff]")
# Chinese question words and particles, and the hiragana between other characters, carry grammar rather than content.
_CHINESE_FUNCTION_WORD = re.compile("为?什么|為?什麼|哪[里些个]?|谁|多少|怎么样?|怎样|如何|[的是了吗呢]")
_HIRAGANA = re.compile("[\u3041-\u3096]+")
_HINDI_SUFFIX = re.compile("[\u0901-\u0903\u093e-\u094c]+$")
_TITLE_QUALIFIER = re.compile(r"\(.*", re.DOTALL)

type TitledText = tuple[str, str | tuple[str, ...]]
"""A title, and a text or its sentences."""


def normalize_words(text: str) -> bytes:
    """Return the words of `text` in lower case, each between single spaces.

    The result is UTF-8, because `bytes.translate` is several times faster than `str.translate`.
    """
    return _normalize_to_bytes(text, WORD_BYTES_TABLE)


def normalize_texts(texts: Sequence[str]) -> list[bytes]:
    """Return `normalize_words` of each of `texts`. It is faster, because it normalises them as one string."""
    normalized_texts: list[bytes] = []
    for batch in batched(texts, _TEXTS_PER_BATCH, strict=False):
        normalized = _normalize_to_bytes(" \0 ".join(batch), _BYTES_TABLE_WITH_NUL).split(b"\0")
        has_other_nul = len(normalized) > len(batch)
        normalized_texts += map(normalize_words, batch) if has_other_nul else normalized
    return normalized_texts


def _normalize_to_bytes(text: str, table: bytes) -> bytes:
    if not text.isascii():
        text = _PUNCTUATION.sub(" ", normalize_text(text))
    return b" ".join([b"", *text.encode().translate(table).split(), b""])


class Needles(NamedTuple):
    words: list[str]
    ideographs: list[str]
    phrases: list[str]


def _build_word_needle(word: str) -> str:
    """Return a space and the prefix that `word` shares with its inflected forms."""
    if "\u0900" <= word[0] <= "\u097f":  # Devanagari
        prefix = _HINDI_SUFFIX.sub("", word)[:_MAX_HINDI_PREFIX_CHARACTERS]
        return f" {prefix if len(prefix) >= _MIN_HINDI_PREFIX_CHARACTERS else word}"
    if word.isdigit() or len(word) < _MIN_PREFIX_WORD_CHARACTERS:
        return f" {word} "
    prefix = stem_word(word)
    while not word.startswith(prefix):
        prefix = prefix[:-1]
    if len(prefix) < _MIN_PREFIX_CHARACTERS and word != prefix + "s":
        prefix = word[:_MIN_PREFIX_CHARACTERS]
    return f" {prefix}"


def extract_needles(text: str) -> Needles:
    """Return the strings by which the words of `text` are found in the result of `normalize_words`."""
    text = normalize_text(text)
    all_words = WORD.findall(text)
    words = [_build_word_needle(word) for word in dict.fromkeys(all_words) if word not in STOP_WORDS]
    phrases = [
        f" {first} {second}" for first, second in pairwise(all_words) if not STOP_WORDS.issuperset((first, second))
    ]
    runs = [] if text.isascii() else UNSPACED_RUN.findall(text)
    if not runs:
        return Needles(words, [], phrases)

    words = [word.strip() for word in words]  # In these scripts, no space separates a Latin word or a number.
    phrases += [
        run[start : start + _UNSPACED_PHRASE_CHARACTERS]
        for run in runs
        for start in range(len(run) - _UNSPACED_PHRASE_CHARACTERS + 1)
    ]
    text = _CHINESE_FUNCTION_WORD.sub(" ", text)
    content_runs = UNSPACED_RUN.findall(_HIRAGANA.sub(" ", text)) or UNSPACED_RUN.findall(text)
    words += [run[start : start + 2] for run in content_runs for start in range(max(1, len(run) - 1))]
    ideographs = [character for character in "".join(content_runs) if character >= _FIRST_IDEOGRAPH]
    return Needles(list(dict.fromkeys(words)), ideographs, phrases)


def _drop_middle[Items: (str, list[str])](items: Items, max_length: int) -> Items:
    """Return at most `max_length` of `items`, from both ends. That is where a long message states its request."""
    if len(items) <= max_length:
        return items
    return items[: max_length // 2] + items[-max_length // 2 :]


class _ParsedPassage(NamedTuple):
    """The attributes of a `Passage` that do not depend on the question."""

    title: bytes
    subject: bytes
    sentences: list[str]
    normalized_sentences: list[bytes]
    normalized_text: bytes


def _parse_passage(document: TitledText) -> _ParsedPassage:
    raw_title, text = document
    sentences = get_sentences(text) if isinstance(text, str) else list(text)
    title, *normalized_sentences = normalize_texts([raw_title, *sentences])
    subject = normalize_words(_TITLE_QUALIFIER.sub("", raw_title)) if "(" in raw_title else title
    if not raw_title.isascii() and UNSPACED_RUN.search(raw_title):
        subject = subject.strip()
    return _ParsedPassage(title, subject, sentences, normalized_sentences, title + b"".join(normalized_sentences))


def get_passage_size(passage: _ParsedPassage | Passage) -> int:
    """Return an estimate of the bytes that the texts of `passage` take."""
    return (
        _PASSAGE_OVERHEAD_BYTES
        + _SENTENCE_OVERHEAD_BYTES * len(passage.sentences)
        + _BYTES_PER_NORMALIZED_BYTE * len(passage.normalized_text)
    )


def _get_parsed_entry_size(document: TitledText, passage: _ParsedPassage) -> int:
    title, text = document
    return getsizeof(title) + getsizeof(text) + get_passage_size(passage)


# A retriever returns the same passages for many questions.
_parsed_passages = MemoizingCache(_parse_passage, _get_parsed_entry_size)


class Passage:
    """The sentences of a document, and masks of the needles that its title, its sentences and all of it contain.

    `title`, `subject` and the `normalized_` attributes come from `normalize_words`. `normalized_text` includes the
    title. `subject` is the title as other texts write it: `Mercury` for `Mercury (planet)`.
    """

    __slots__ = (
        "mask",
        "normalized_sentences",
        "normalized_text",
        "sentence_masks",
        "sentences",
        "subject",
        "title",
        "title_mask",
    )

    def __init__(self, title: str, text: str | tuple[str, ...], finder: NeedleFinder[int]) -> None:
        parsed = _parsed_passages[title, text]
        self.title, self.subject, self.sentences, self.normalized_sentences, self.normalized_text = parsed
        self.title_mask = sum(finder.find_values(self.title))
        self.sentence_masks = [sum(finder.find_values(sentence)) for sentence in self.normalized_sentences]
        self.mask = reduce(or_, self.sentence_masks, self.title_mask)


class MaskCoverage(dict[int, float]):
    """Maps a mask to its coverage: the share of the question's total weight that its needles have."""

    def __init__(self, bit_weights: dict[int, float]) -> None:
        total_weight = sum(bit_weights.values())
        self.bit_weights = {bit: weight / total_weight for bit, weight in bit_weights.items()}
        self._bits_by_mask: dict[int, list[int]] = {}

    def __missing__(self, mask: int) -> float:
        coverage = sum(map(self.bit_weights.__getitem__, self.get_bits(mask)))
        self[mask] = coverage
        return coverage

    def get_bits(self, mask: int) -> list[int]:
        """Return the bits of `mask` that have a weight."""
        if mask not in self._bits_by_mask:
            self._bits_by_mask[mask] = [bit for bit in self.bit_weights if bit & mask]
        return self._bits_by_mask[mask]


class QuestionMatches:
    """The occurrences of a question's needles in `documents`, given as (title, text). Rare needles weigh more."""

    def __init__(self, question: str, previous_turn: str, documents: Sequence[TitledText]) -> None:
        question = _drop_middle(question, _MAX_QUESTION_CHARACTERS)
        self.question = normalize_words(question)
        words, ideographs, phrases = (
            _drop_middle(needles, _MAX_NEEDLES_PER_KIND) for needles in extract_needles(question)
        )
        previous_words: list[str] = []
        if previous_turn and len(words) <= _MAX_FOLLOW_UP_WORDS:
            previous_needles = extract_needles(_drop_middle(previous_turn, _MAX_QUESTION_CHARACTERS))
            previous_words = _drop_middle(previous_needles.words, _MAX_NEEDLES_PER_KIND)
        word_weights = (
            dict.fromkeys(ideographs, 1.0)
            | dict.fromkeys(previous_words, _PREVIOUS_WORD_WEIGHT)
            | dict.fromkeys(words, 1.0)
        )
        bits = {needle: 1 << index for index, needle in enumerate(dict.fromkeys([*word_weights, *phrases]))}
        finder = NeedleFinder({needle.encode(): bit for needle, bit in bits.items()})
        self.passages = [Passage(title, text, finder) for title, text in documents]

        masks = [passage.mask for passage in self.passages]
        self.passage_counts = {
            bit: count for bit in bits.values() if (count := len([mask for mask in masks if mask & bit]))
        }
        """For the bit of each needle that occurs, the number of passages that contain it."""
        idfs = {
            needle: compute_idf(self.passage_counts[bit], len(masks))
            for needle, bit in bits.items()
            if bit in self.passage_counts
        }
        self.word_coverage = MaskCoverage(
            {bits[word]: weight * idfs[word] for word, weight in word_weights.items() if word in idfs}
        )
        self.phrase_coverage = MaskCoverage({bits[phrase]: idfs[phrase] for phrase in phrases if phrase in idfs})
        self.named_subjects = {
            passage.subject
            for passage in self.passages
            if len(passage.subject) >= MIN_SUBJECT_BYTES and self.question.find(passage.subject) >= 0
        }
        """The subjects that occur in the question."""

        words_mask = sum({bits[word] for word in words + previous_words})
        matched_word_count = max(((mask & words_mask).bit_count() for mask in masks), default=0)
        self.confidence = self._compute_confidence(matched_word_count, len(words or previous_words))
        """0 if no passage contains a word of the question. 1 if one contains three or half, or has a named subject."""

    def _compute_confidence(self, matched_word_count: int, word_count: int) -> float:
        if self.named_subjects and matched_word_count:
            return 1.0
        sufficient_count = min(_CONFIDENT_WORD_COUNT, max(1, word_count / 2))
        return min(1.0, matched_word_count / sufficient_count) ** 2
