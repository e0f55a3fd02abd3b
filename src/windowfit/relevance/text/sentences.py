"""Splits text into the smallest units that can be quoted alone: sentences, code blocks and table rows."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, pairwise
from sys import getsizeof

import sentencex  # type: ignore[import-untyped]

from windowfit.cache import MemoizingCache
from windowfit.relevance.text.terms import STOP_WORDS

MAX_SENTENCE_CHARACTERS = 6000
"""Longer text is not treated as one sentence, even if it ends as one."""

# A fenced code block, up to its closing fence or the end of the text; a heading; or a row of a Markdown or HTML table.
_BLOCK = re.compile(
    r"^[ \t]*+(?:(?P<fence>`{3,}+(?![^\n`]*`)|~{3,}+)(?s:.*?)(?:^[ \t]*+(?P=fence)[`~]*+[ \t\r]*+$|\Z)"
    r"|#{1,6} .*|\|.*|[^\n|]*+\|.*+(?:\n[^\n|]*+\|.*+)++|<tr\b(?s:.*?)(?:</tr>|\Z))",
    re.MULTILINE,
)
_LINE_END = re.compile(r"$", re.MULTILINE)
_SURROGATE = re.compile("[\ud800-\udfff]")
# sentencex does not split at this full stop before a digit or a lower-case letter, or inside quotation marks.
_IDEOGRAPHIC_STOP = re.compile(r"。(?=\s*\w)")
# In a script that has its own sentence terminator, a dot after a letter marks an initial.
_INITIAL = re.compile(r"[.．](?<=[\u0900-\u0963\u3041-\u9fff].)\s*")
_TRAILER = re.compile(r"(?:(?<=[.!?:])[*_]+(?=\s|\Z))?\s*")
"""What follows a sentence and belongs to it: the end of Markdown emphasis, and whitespace."""
# sentencex takes quadratic time on Chinese (18 s for 300,000 characters), so it segments one window at a time.
_WINDOW_CHARACTERS = 2000
# Longer text that is not a sentence is a log, a list or a transcript. It is split into lines, and a line of more than
# twice this length is split at spaces or commas.
_MAX_UNCHECKED_CHARACTERS = 500
_LINE_OR_WORDS = re.compile(
    rf".{{0,{2 * _MAX_UNCHECKED_CHARACTERS}}}+(?:\n|\Z)|.{{0,{_MAX_UNCHECKED_CHARACTERS}}}[ ，、]|[^\n ，、]++"
)
_TERMINATED = re.compile(r"[.!?:;。！？।؟][\"'”’)\]*_]*\s*\Z")
_TERMINATOR_CHARACTERS = 80
# sentencex does not split after a line that ends a sentence if it follows a list item.
_STOP_AT_LINE_END = re.compile(r"[.!?](?<=[a-z]{4}.)[ \r]*\n\s*(?=[A-Z])")
_STARTS_IN_LOWER_CASE = re.compile(r"\s*[a-z]+[ ,]")
_STARTS_WITH_LETTER = re.compile(r"\s*[A-Za-z]")
_CLAUSE_NUMBER = re.compile(r"\s*+(?:\d{1,3}\.)+ *")
_MIN_WRAPPED_LINE_CHARACTERS = 30
_MAX_SAME_OPENINGS = 3
_MIN_FILLED_SHARE = 0.8
_SENTENCE_OVERHEAD_BYTES = 70


def split_sentences(text: str) -> list[str]:
    """Return the sentences, headings, code blocks and table rows of `text`, with trailing whitespace.

    They join to `text`. A sentence stays whole however it is wrapped, even across a page break.
    """
    boundaries = [0]
    for end in _find_unit_ends(text):
        if end > boundaries[-1]:
            boundaries.append(_TRAILER.match(text, end).end())  # type: ignore[union-attr]
    if len(boundaries) > 2 and text[: boundaries[1]].isspace():  # Leading whitespace belongs to the first sentence.
        del boundaries[1]
    return [text[start:end] for start, end in pairwise(boundaries)]


def _get_sentences_size(text: str, sentences: list[str]) -> int:
    return 2 * getsizeof(text) + _SENTENCE_OVERHEAD_BYTES * len(sentences)


_sentences = MemoizingCache(split_sentences, _get_sentences_size)


def get_sentences(text: str) -> list[str]:
    """Return the cached result of `split_sentences`, which must not be modified."""
    return _sentences[text]


def _find_unit_ends(text: str) -> Iterator[int]:
    start = 0
    if "|" in text or "```" in text or "~~~" in text or "<tr" in text or "# " in text:
        for block in _BLOCK.finditer(text):
            yield from _find_prose_ends(text, start, block.start())
            start = block.end()
            if not block.group("fence") and "|" in block.group():
                yield from (row_end.start() for row_end in _LINE_END.finditer(text, block.start(), start))
            yield start
    yield from _find_prose_ends(text, start, len(text))


def _find_prose_ends(text: str, start: int, stop: int) -> Iterator[int]:
    for end in _find_sentence_ends(text, start, stop):
        if end < stop and _CLAUSE_NUMBER.fullmatch(text, start, end):
            continue
        if end < stop and end - start < MAX_SENTENCE_CHARACTERS and _is_page_break(text, start, end):
            continue
        if end - start > _MAX_UNCHECKED_CHARACTERS and not _is_sentence(text[start:end]):
            yield from (match.end() for match in _LINE_OR_WORDS.finditer(text, start, end))
        yield end
        start = end


def _is_page_break(text: str, start: int, end: int) -> bool:
    """Return whether the sentence at `start` continues after the line breaks at `end`."""
    if "\n" not in text[end - 1 : end + 2]:
        return False
    last_line = text[start:end].rstrip().rpartition("\n")[2]
    if len(last_line) < _MIN_WRAPPED_LINE_CHARACTERS or not (last_line[-1].isalnum() or last_line[-1] in ",;-"):
        return False
    if _STARTS_IN_LOWER_CASE.match(text, end):
        return True
    is_unfinished = last_line.endswith(",") or last_line.rpartition(" ")[2] in STOP_WORDS
    return is_unfinished and bool(_STARTS_WITH_LETTER.match(text, end))


def _is_sentence(text: str) -> bool:
    """Return whether the long `text` is one sentence: it ends as one, and its lines continue each other."""
    text = text.strip()
    if len(text) > MAX_SENTENCE_CHARACTERS or not _TERMINATED.search(text[-_TERMINATOR_CHARACTERS:]):
        return False
    lines = [line.strip("#>*/ \t\r") for line in text.split("\n") if line.strip()]
    # Most lines of a log or a list start with the same characters, or with a number.
    openings = Counter("0" if line[:1].isdigit() else line[:2] for line in lines)
    return max(openings.values(), default=0) <= max(_MAX_SAME_OPENINGS, len(lines) // 2) or _is_filled(lines)


def _is_filled(lines: Sequence[str]) -> bool:
    """Return whether each line breaks before a word that would not have fitted on it, as in wrapped text."""
    width = _MIN_FILLED_SHARE * max(map(len, lines))
    return all(
        following[:1].isalpha() and len(line) + 1 + len(following.partition(" ")[0]) >= width
        for line, following in pairwise(lines)
    )


def _find_sentence_ends(text: str, start: int, stop: int) -> Iterator[int]:
    while start < stop:
        window = text[start : min(start + _WINDOW_CHARACTERS, stop)]
        try:
            segments = sentencex.segment("en", window)
        except UnicodeEncodeError:
            segments = sentencex.segment("en", _SURROGATE.sub("?", window))
        ends = list(accumulate(map(len, segments[:-1])))  # The last segment may continue past the window.
        if "\n" in window:
            ends = sorted(ends + [match.end() for match in _STOP_AT_LINE_END.finditer(window)])
        if "。" in window:
            ends = sorted(ends + [match.end() for match in _IDEOGRAPHIC_STOP.finditer(window)])
        if "。" in window or "।" in window:
            initial_ends = {match.end() for match in _INITIAL.finditer(window)}
            ends = [end for end in ends if end not in initial_ends]
        yield from (start + end for end in ends)
        start += ends[-1] if ends and start + _WINDOW_CHARACTERS < stop else _WINDOW_CHARACTERS
    yield stop


def build_excerpt(sentences: Sequence[str], kept_indexes: Collection[int], gap_marker: str) -> str:
    """Return the sentences at `kept_indexes`, in order, with `gap_marker` wherever sentences are omitted."""
    if len(kept_indexes) == len(sentences):
        return "".join(sentences)
    pieces: list[str] = []
    next_index = 0
    for index in sorted(kept_indexes):
        if index > next_index:
            # The whitespace before this sentence keeps a table row or a code fence at the start of its line.
            previous = sentences[index - 1]
            pieces += gap_marker, previous[len(previous.rstrip()) :]
        pieces.append(sentences[index])
        next_index = index + 1
    if next_index < len(sentences):
        pieces.append(gap_marker)
    return "".join(pieces)
