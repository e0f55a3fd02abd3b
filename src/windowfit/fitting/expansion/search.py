"""Searches the omitted texts: for the exact query first, and then by relevance."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from windowfit.fitting.expansion.lookup import Span
from windowfit.fitting.text.markup import GAP_MARKER, escape_markup, format_label
from windowfit.relevance.history.index import HistoryIndex
from windowfit.relevance.history.search import HistorySearch

_MAX_HITS = 30
_MAX_HITS_PER_TEXT = 3
_CONTEXT_CHARACTERS = 500
_MAX_QUERY_WORDS = 32


@dataclass
class OmittedText:
    reference: str
    origin: str
    text: str

    @cached_property
    def searchable_text(self) -> str:
        return _decode_strings(self.text)

    def format_entry(self, text: str) -> str:
        return f"{format_label(f'{self.origin}, ref {self.reference}')}\n{escape_markup(text)}"

    def format_passage(self, span: Span) -> str:
        """Return the labelled text of `span`, with a marker on each side on which the text goes on."""
        text = self.searchable_text
        lines = [text[span.start : span.stop]]
        if text[: span.start].strip():
            lines.insert(0, GAP_MARKER)
        if text[span.stop :].strip():
            lines.append(GAP_MARKER)
        return self.format_entry("\n".join(lines))


def search_texts(texts: Sequence[OmittedText], query: str) -> dict[str, Span]:
    """Return the passages for `query` with their spans. Exact matches are newest first: later texts supersede."""
    pattern = _compile_exact_pattern(query)
    hits: dict[str, Span] = {}
    for omitted in reversed(texts):
        text = omitted.searchable_text
        for start, stop in islice(_iter_exact_passages(text, pattern), _MAX_HITS_PER_TEXT):
            hits.setdefault(text[start:stop], Span(omitted.reference, start, stop))
        if len(hits) >= _MAX_HITS:
            break
    if hits:
        return hits
    index = HistoryIndex(tuple(omitted.searchable_text for omitted in texts), ("",) * len(texts))
    for position in HistorySearch(index, query).rank_matches()[:_MAX_HITS]:
        omitted = texts[index.text_indexes[position]]
        passage = index.passages[position].strip()
        start = omitted.searchable_text.find(passage)
        hits.setdefault(passage, Span(omitted.reference, start, start + len(passage)))
    return hits


def locate_words(query: str, hits: dict[str, Span]) -> list[Span]:
    """Return the span of `query` in `hits`, or else one for each of its words that starts a word there."""
    if span := _find_in_hits(_compile_exact_pattern(query), hits):
        return [span]
    words = re.findall(r"\w+", query)[:_MAX_QUERY_WORDS]
    return list(filter(None, (_find_in_hits(re.compile(rf"\b{word}", re.IGNORECASE), hits) for word in words)))


def _find_in_hits(pattern: re.Pattern[str], hits: dict[str, Span]) -> Span | None:
    for passage, span in hits.items():
        if match := pattern.search(passage):
            return Span(span.reference, span.start + match.start(), span.start + match.end())
    return None


def _compile_exact_pattern(query: str) -> re.Pattern[str]:
    return re.compile(r"\s+".join(map(re.escape, query.split())), re.IGNORECASE)


def _iter_exact_passages(text: str, pattern: re.Pattern[str]) -> Iterator[tuple[int, int]]:
    """Yield the start and stop of each match with the whole lines around it, or whole words if those are long."""
    stop = 0
    while match := pattern.search(text, stop):
        start = max(match.start() - _CONTEXT_CHARACTERS, 0)
        stop = min(match.end() + _CONTEXT_CHARACTERS, len(text))
        if start:
            start = text.find("\n", start, match.start()) + 1 or text.find(" ", start, match.start()) + 1 or start
        if stop < len(text):
            line_end = text.rfind("\n", match.end(), stop)
            stop = line_end if line_end >= 0 else max(text.rfind(" ", match.end(), stop), match.end())
        yield start, stop


def _decode_strings(text: str) -> str:
    """Return JSON that has escapes as lines of keys and plain values, in which a line of a file can be found."""
    if "\\" not in text or not text.startswith(("{", "[")):
        return text
    try:
        return "\n".join(_iter_lines(json.loads(text), ""))
    except ValueError, RecursionError:
        return text


def _iter_lines(value: Any, key: str) -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _iter_lines(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from _iter_lines(item, key)
    else:
        yield f"{key}: {value}"
