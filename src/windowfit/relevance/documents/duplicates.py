"""Finds repeated text: duplicate documents, and the overlap between adjacent chunks.

Only the same words in the same order count. Passages that differ in a number, a date, a name or a negation are
therefore never duplicates, in any language. Near-copies are only ranked lower.
"""

import math
import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, repeat
from sys import getsizeof
from typing import NamedTuple

import ahocorasick  # type: ignore[import-not-found]

from windowfit.cache import MemoizingCache
from windowfit.documents import Document
from windowfit.relevance.text.terms import extract_terms, normalize_text

_MIN_SELF_CONTAINED_CHARACTERS = 200
"""Shorter text, such as "It costs $5.", may depend on its title, and mean something else under another one."""
_PREFIX_CHARACTERS = 16
"""An overlap is found by this many leading characters of a chunk, and is never shorter."""
_MAX_ATTEMPTS = 8
"""Limits the chunks that share a prefix, and the comparisons for each. More is boilerplate, and is quadratic."""
_BUCKET_KEY_WORDS = 3
_BUCKET_KEY_CHARACTERS = 20
# This much text is normalised to get a bucket key. Normalisation removes some of it.
_BUCKET_KEY_SOURCE_WORDS = 8
_BUCKET_KEY_SOURCE_CHARACTERS = 70
_MIN_NEAR_COPY_CHARACTERS = 80
_MAX_NEAR_COPY_DIFFERENCE = 0.25
"""The share of a near-copy's shingles that its original may lack. One changed word changes `_SHINGLE_WORDS`."""
_SHINGLE_WORDS = 4
_SAMPLE_COUNT = 16
_SAMPLE_CHARACTERS = 5
_MIN_SHARED_SAMPLES = 0.6
_WORD_OR_CHARACTER = re.compile(r"[^\s\u3000-\u9fff]+|\S")

type SentenceRef = tuple[int, int]
"""The index of a document, and the index of a sentence in it."""
type _SentenceSpans = dict[tuple[int, int], int]
"""Maps the start and end of a sentence, relative to the start of an overlap, to the index of the sentence."""


def find_duplicates(documents: Sequence[Document], question: str) -> dict[int, int]:
    """Map the index of each duplicate to the index of the copy that is kept, which is the first by `_get_priority`."""
    # Few documents start with the same words, so most of them are never normalised in full.
    bucket_keys = [_get_bucket_key(document.text) for document in documents]
    bucket_sizes = Counter(bucket_keys)
    indexes_by_text: defaultdict[str, list[int]] = defaultdict(list)
    for index, document in enumerate(documents):
        if bucket_sizes[bucket_keys[index]] > 1 and document.text.strip():
            indexes_by_text[_normalize_wording(document.text)].append(index)

    duplicates = {}
    for indexes in indexes_by_text.values():
        kept_indexes: list[int] = []
        for index in sorted(indexes, key=lambda index: _get_priority(documents[index]), reverse=True):
            for kept_index in kept_indexes[:_MAX_ATTEMPTS]:
                if _can_replace(documents[kept_index], documents[index], question):
                    duplicates[index] = kept_index
                    break
            else:
                kept_indexes.append(index)
    return duplicates


def find_near_copies(documents: Sequence[Document], ranked_indexes: Sequence[int], question: str) -> set[int]:
    """Return the indexes of the documents that differ in only a few words from one that is ranked higher."""
    near_copies = set()
    originals_by_edge: defaultdict[str, list[int]] = defaultdict(list)
    for index in ranked_indexes:
        document = documents[index]
        text = document.text.strip()
        # A few changed words rarely change both ends, so other pairs are not compared.
        edges = text[:_PREFIX_CHARACTERS], text[-_PREFIX_CHARACTERS:]
        originals = {original for edge in edges for original in originals_by_edge[edge][:_MAX_ATTEMPTS]}
        if any(_is_near_copy(documents[original], document, question) for original in originals):
            near_copies.add(index)
        else:
            for edge in edges:
                originals_by_edge[edge].append(index)
    return near_copies


def _is_near_copy(original: Document, copy: Document, question: str) -> bool:
    if len(copy.text) < _MIN_NEAR_COPY_CHARACTERS or not _shares_most_samples(original.text, copy.text):
        return False
    shingles = _get_shingles(copy.text)
    if len(shingles - _get_shingles(original.text)) > _MAX_NEAR_COPY_DIFFERENCE * len(shingles):
        return False
    return _has_same_meaning(original, copy, len(copy.text), question)


def _shares_most_samples(original: str, copy: str) -> bool:
    """Return whether `original` has most of a few short samples of `copy`. This costs far less than shingles."""
    starts = range(0, len(copy) - _SAMPLE_CHARACTERS, len(copy) // _SAMPLE_COUNT)
    found_count = sum([copy[start : start + _SAMPLE_CHARACTERS] in original for start in starts])
    return found_count >= _MIN_SHARED_SAMPLES * len(starts)


def _get_shingles(text: str) -> set[tuple[str, ...]]:
    words = _WORD_OR_CHARACTER.findall(text)
    return set(zip(*[words[offset:] for offset in range(_SHINGLE_WORDS)], strict=False))


def _get_bucket_key(text: str) -> str:
    leading_words = text.split(None, _BUCKET_KEY_SOURCE_WORDS)[:_BUCKET_KEY_SOURCE_WORDS]
    opening = _normalize_wording(" ".join(leading_words)[:_BUCKET_KEY_SOURCE_CHARACTERS])
    return " ".join(opening.split()[:_BUCKET_KEY_WORDS])[:_BUCKET_KEY_CHARACTERS]


def _get_priority(document: Document) -> tuple[float, ...]:
    score = -math.inf if document.score is None else document.score
    return document.required, document.whole, document.authority, score


def _normalize_wording(text: str) -> str:
    """Remove what cannot change the meaning of `text`. Signs, units and the separators inside a number are kept."""
    text = normalize_text(text).replace("’", "'").replace("“", '"').replace("”", '"')
    return " ".join(["", *map(str.rstrip, text.split(), repeat(".,;:!。"))]).replace(" the ", " ")


def _can_replace(original: Document, copy: Document, question: str) -> bool:
    """Return whether `copy` can be dropped, because `original` is sent whenever `copy` could be, and means the same."""
    if copy.required or not (original.required or original.group == copy.group):
        return False
    return _has_same_meaning(original, copy, len(copy.text), question)


def _has_same_meaning(original: Document, copy: Document, shared_length: int, question: str) -> bool:
    """Return whether `shared_length` characters of `copy` mean the same under the title of `original`."""
    if not copy.title or normalize_text(copy.title) == normalize_text(original.title or ""):
        return True
    if shared_length < _MIN_SELF_CONTAINED_CHARACTERS and original.title:
        return False
    return _term_sets[copy.title] & _term_sets[question] <= _term_sets[original.title or ""]


def _get_term_set_size(text: str, terms: frozenset[str]) -> int:
    return getsizeof(text) + getsizeof(terms) + sum(map(getsizeof, terms))


_term_sets = MemoizingCache(lambda text: frozenset(extract_terms(text)), _get_term_set_size)


class _Overlap(NamedTuple):
    """The text at `second_index` starts with the `length` characters that the one at `first_index` has at `offset`."""

    first_index: int
    second_index: int
    offset: int
    length: int


def find_repeated_sentences(
    documents: Sequence[Document], sentences: Sequence[list[str]], question: str
) -> dict[SentenceRef, list[SentenceRef]]:
    """Map each sentence in an overlap to the sentences of other documents that contain its text.

    `sentences` holds the sentences of each of `documents`.
    """
    repeats: defaultdict[SentenceRef, list[SentenceRef]] = defaultdict(list)
    texts = [document.text.rstrip() for document in documents]
    sentence_starts: dict[int, list[int]] = {}

    def get_spans(index: int, offset: int, length: int) -> _SentenceSpans:
        if index not in sentence_starts:
            sentence_starts[index] = list(accumulate(map(len, sentences[index][:-1]), initial=0))
        return _get_sentence_spans(sentences[index], sentence_starts[index], offset, length)

    for first_index, second_index, offset, length in _find_overlaps(texts):
        directions = [
            (index, other_index)
            for index, other_index in ((first_index, second_index), (second_index, first_index))
            if _has_same_meaning(documents[other_index], documents[index], length, question)
        ]
        if not directions:
            continue
        spans = {first_index: get_spans(first_index, offset, length), second_index: get_spans(second_index, 0, length)}
        common_spans = [span for span in spans[first_index] if span in spans[second_index]]
        are_adjacent = offset > 0 and length < len(texts[second_index])
        for index, other_index in directions:
            pairs = [(spans[index][span], spans[other_index][span]) for span in common_spans]
            if are_adjacent:  # The text splitter may have cut a sentence.
                pairs += _find_fragments(
                    sentences[index], spans[index], spans[other_index], length, has_common_sentence=bool(common_spans)
                )
            for sentence_index, other_sentence_index in pairs:
                repeats[index, sentence_index].append((other_index, other_sentence_index))
    return dict(repeats)


def _find_overlaps(texts: Sequence[str]) -> Iterator[_Overlap]:
    automaton = ahocorasick.Automaton()
    for index, text in enumerate(texts):
        prefix = _to_byte_string(text[:_PREFIX_CHARACTERS])
        indexes_with_prefix = automaton.get(prefix, [])
        if len(text) >= _PREFIX_CHARACTERS and len(indexes_with_prefix) < _MAX_ATTEMPTS:
            automaton.add_word(prefix, [*indexes_with_prefix, index])
    if len(texts) < 2 or not len(automaton):
        return
    automaton.make_automaton()
    for first_index, text in enumerate(texts):
        attempts: defaultdict[int, int] = defaultdict(int)
        for end, indexes_with_prefix in _iter_matches(automaton, text):
            offset = end - _PREFIX_CHARACTERS
            for second_index in indexes_with_prefix:
                if second_index != first_index and attempts[second_index] < _MAX_ATTEMPTS:
                    attempts[second_index] += 1
                    length = min(len(text) - offset, len(texts[second_index]))
                    if text.startswith(texts[second_index][:length], offset):
                        attempts[second_index] = _MAX_ATTEMPTS
                        yield _Overlap(first_index, second_index, offset, length)


def _to_byte_string(text: str) -> str:
    """Return one character for each UTF-8 byte. Otherwise Chinese gives the automaton thousands of edges to scan."""
    return text.encode("utf-8", "surrogatepass").decode("latin-1")


def _iter_matches(automaton: ahocorasick.Automaton, text: str) -> Iterator[tuple[int, list[int]]]:
    """Yield the end of each match in `text`, in characters, with its value."""
    byte_string = _to_byte_string(text)
    byte_end = end = 0
    for last_byte, value in automaton.iter(byte_string):
        end += len(byte_string[byte_end : last_byte + 1].encode("latin-1").decode("utf-8", "surrogatepass"))
        byte_end = last_byte + 1
        yield end, value


def _get_sentence_spans(sentences: list[str], starts: list[int], offset: int, length: int) -> _SentenceSpans:
    """Return the spans of the sentences that intersect the `length` characters at `offset`."""
    spans = {}
    for index in range(bisect_right(starts, offset) - 1, bisect_left(starts, offset + length)):
        start = starts[index] - offset
        spans[start, start + len(sentences[index].rstrip())] = index
    return spans


def _find_fragments(
    sentences: list[str],
    spans: _SentenceSpans,
    other_spans: _SentenceSpans,
    overlap_length: int,
    *,
    has_common_sentence: bool,
) -> Iterator[tuple[int, int]]:
    """Yield the index of each partial sentence at an edge of a chunk, with that of the other chunk's full sentence."""
    for (start, end), index in spans.items():
        is_inside_overlap = start >= 0 and end <= overlap_length
        if not is_inside_overlap or index not in (0, len(sentences) - 1) or (start, end) in other_spans:
            continue
        fragment = sentences[index].strip()
        if has_common_sentence or fragment[0].islower() or fragment[-1].isalnum():
            for (other_start, other_end), other_index in other_spans.items():
                if other_start <= start and end <= other_end:
                    yield index, other_index
