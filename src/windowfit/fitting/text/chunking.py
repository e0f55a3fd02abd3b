"""Splits a text into chunks with a maximum token count, at its structural boundaries and without loss."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import chain

from windowfit.fitting.text.markup import GAP_MARKER
from windowfit.relevance.text.sentences import split_sentences

_HEADING = re.compile(
    r"^(?:#{1,6} \S|第.{1,8}[章条节條節]|(?i:article|section|chapter|part|annex|appendix|schedule|exhibit) [\dA-Z]+\b)"
    r"[^\n]{0,120}$",
    re.MULTILINE,
)
_PARAGRAPH_BREAK = re.compile(r"\n[ \t\r]*\n|\f")
_CODE_FENCE = re.compile(r"^[ \t]*(?:```|~~~)", re.MULTILINE)
_LINE_BREAK = re.compile(r"\n")
_WORD_BREAK = re.compile(r"[\s,;，、]")

_TYPICAL_CHARACTERS_PER_TOKEN = 4
_MAX_CHARACTERS_PER_TOKEN = 20
_SEPARATOR_TOKENS_PER_END = 4
_MAX_END_TRIM_DIVISOR = 4
"""To start at a boundary, the end of a text gives up at most its length divided by this."""

# The search for the longest chunk aims at the target share of the limit, and accepts the minimum share.
_TARGET_FILL = 0.98
_MIN_FILL = 0.9
_MAX_GROWTH_FACTOR = 4
_SEARCH_PRECISION_DIVISOR = 20
"""The search also stops when its bounds differ by less than the length divided by this."""

_MAX_BOUNDARIES_PER_KIND = 20
_BOUNDARY_SEARCH_CHARACTERS = 4000


def split_text(
    text: str, max_tokens: int, count_tokens: Callable[[str], int], record_offsets: Sequence[int] = ()
) -> Iterator[range]:
    """Yield consecutive character ranges that cover `text`. Each has at most `max_tokens`, or is one character long.

    A range ends at one of the ascending `record_offsets` if it can.
    """
    start = 0
    expected_length = _TYPICAL_CHARACTERS_PER_TOKEN * max_tokens
    is_in_code_block = False
    while start < len(text):
        chunk = _find_longest_chunk(text, start, expected_length, max_tokens, count_tokens)
        expected_length = max(len(chunk), max_tokens)
        if start + len(chunk) < len(text):
            records = slice(bisect_right(record_offsets, start), bisect_right(record_offsets, start + len(chunk)))
            record_ends = [offset - start for offset in reversed(record_offsets[records])]
            for end in chain(record_ends, _find_boundaries(chunk, is_in_code_block)):
                if count_tokens(chunk[:end]) <= max_tokens:  # A prefix can have more tokens than the whole.
                    chunk = chunk[:end]
                    break
        is_in_code_block = _ends_in_code_block(chunk, len(chunk), is_in_code_block)
        yield range(start, start + len(chunk))
        start += len(chunk)


def get_text_ends(text: str, max_tokens: int, count_tokens: Callable[[str], int]) -> tuple[str, str]:
    """Return a prefix and a suffix of `text`, each of at most `max_tokens`."""
    first_chunk = next(split_text(text, max_tokens, count_tokens), range(0))
    prefix = text[: first_chunk.stop]
    reversed_tail = text[: -_MAX_CHARACTERS_PER_TOKEN * max_tokens - 1 : -1]
    suffix = _find_longest_chunk(
        reversed_tail,
        start=0,
        expected_length=_TYPICAL_CHARACTERS_PER_TOKEN * max_tokens,
        max_tokens=max_tokens,
        count_tokens=lambda reversed_text: count_tokens(reversed_text[::-1]),
    )[::-1]
    if len(suffix) < len(text):
        for pattern in (_PARAGRAPH_BREAK, _LINE_BREAK, _WORD_BREAK):
            boundary = pattern.search(suffix, 0, len(suffix) // _MAX_END_TRIM_DIVISOR)
            if boundary and count_tokens(suffix[boundary.end() :]) <= max_tokens:
                return prefix, suffix[boundary.end() :]
    return prefix, suffix


def truncate_middle(text: str, max_tokens: int, count_tokens: Callable[[str], int]) -> str:
    """Return `text` if it has at most `max_tokens`, and otherwise its two ends around a gap marker."""
    if count_tokens(text) <= max_tokens:
        return text
    prefix, suffix = get_text_ends(text, max_tokens // 2 - _SEPARATOR_TOKENS_PER_END, count_tokens)
    return f"{prefix} {GAP_MARKER} {suffix}"


def _find_longest_chunk(
    text: str, start: int, expected_length: int, max_tokens: int, count_tokens: Callable[[str], int]
) -> str:
    """Return nearly the longest text from `start` that has at most `max_tokens`, by interpolation search."""
    remaining_length = len(text) - start
    fitting_length = 1
    excessive_length = remaining_length + 1
    length = expected_length
    while excessive_length - fitting_length > 1:
        length = min(max(length, fitting_length + 1), excessive_length - 1)
        tokens = count_tokens(text[start : start + length])
        if tokens > max_tokens:
            excessive_length = length
            length = int(length * _TARGET_FILL * max_tokens / tokens)
            if length <= fitting_length:
                length = (fitting_length + excessive_length) // 2
            continue
        fitting_length = length
        length = int(length * min(_TARGET_FILL * max_tokens / max(tokens, 1), _MAX_GROWTH_FACTOR))
        if tokens >= _MIN_FILL * max_tokens:
            if remaining_length > fitting_length / _MIN_FILL:
                break
            length = max(length, remaining_length)  # Little text remains, so try all of it.
        if length >= excessive_length:
            length = (fitting_length + excessive_length) // 2
        is_precise = excessive_length - fitting_length < fitting_length // _SEARCH_PRECISION_DIVISOR
        if is_precise and excessive_length <= remaining_length:
            break
    return text[start : start + fitting_length]


def _ends_in_code_block(chunk: str, end: int, starts_in_code_block: bool) -> bool:
    has_unpaired_fence = len(_CODE_FENCE.findall(chunk, 0, end)) % 2 == 1
    return starts_in_code_block != has_unpaired_fence


def _find_boundaries(chunk: str, starts_in_code_block: bool) -> Iterator[int]:
    """Yield offsets to end `chunk` at, best first: before a heading, then after a paragraph, sentence, line or word."""
    midpoint = len(chunk) // 2
    heading_starts = [match.start() for match in _HEADING.finditer(chunk, midpoint)]
    paragraph_ends = [match.end() for match in _PARAGRAPH_BREAK.finditer(chunk, midpoint)]
    for offsets in (heading_starts, paragraph_ends):
        for offset in reversed(offsets[-_MAX_BOUNDARIES_PER_KIND:]):
            if not _ends_in_code_block(chunk, offset, starts_in_code_block):
                yield offset

    tail_start = max(midpoint, len(chunk) - _BOUNDARY_SEARCH_CHARACTERS)
    sentences = split_sentences(chunk[tail_start:])
    if len(sentences) > 1:
        yield len(chunk) - len(sentences[-1])
    for pattern in (_LINE_BREAK, _WORD_BREAK):
        if matches := list(pattern.finditer(chunk, tail_start)):
            yield matches[-1].end()
