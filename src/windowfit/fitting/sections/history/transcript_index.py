"""The search indexes of a transcript, which the digest and recall share."""

import re
from collections import defaultdict
from functools import cached_property
from math import log

from windowfit.cache import MemoizingCache
from windowfit.fitting.conversation.transcript import Transcript
from windowfit.relevance.history.index import HistoryIndex
from windowfit.relevance.text.terms import extract_terms

_MIN_REPLY_RATIO = 3
"""Where the rest is this many times as long as the user's messages, it would crowd them out of one search."""
_INDEX_BYTES_PER_CHARACTER = 3
_INDEX_BYTES_PER_ROW = 150

_MAX_READ_CHARACTERS = 400
_MAX_TERM_FREQUENCY = 4
"""A term in more messages than this is a topic of the conversation, and links nothing."""
_MIN_SHARED_WEIGHT = 0.18
_AMOUNT_SYMBOL = re.compile(r"([^\w\s.,:;!?()\[\]{}'\"/-]) ?\d")


class TranscriptIndex:
    """Each index is built on first use."""

    def __init__(self, transcript: Transcript) -> None:
        self.transcript = transcript
        self.user_rows = [row for row, author in enumerate(transcript.authors) if author == "user"]
        self.user_length = sum([len(transcript.texts[row]) for row in self.user_rows])
        total_length = sum(map(len, transcript.texts))
        self.user_fraction = self.user_length / max(total_length, 1)
        """The share of the text that the user wrote."""
        self.has_long_replies = total_length > (1 + _MIN_REPLY_RATIO) * self.user_length > 0
        self._corrections: dict[int, int | None] = {}
        self._rows_by_term: dict[str, list[int]] = {}

    @cached_property
    def all_texts(self) -> HistoryIndex:
        transcript = self.transcript
        speakers = [
            name if name and author not in ("call", "tool") else ""
            for author, name in zip(transcript.authors, transcript.names, strict=True)
        ]
        return HistoryIndex(transcript.texts, tuple(speakers))

    @cached_property
    def user_texts(self) -> HistoryIndex:
        return HistoryIndex(tuple(self.transcript.texts[row] for row in self.user_rows), ("",) * len(self.user_rows))

    def find_correction(self, row: int) -> int | None:
        """Return the later user message that repeats the most of what is rare in `row`, if any repeats enough."""
        if row not in self._corrections:
            self._corrections[row] = self._search_correction(row)
        return self._corrections[row]

    def _search_correction(self, row: int) -> int | None:
        text = self.transcript.texts[row][:_MAX_READ_CHARACTERS]
        postings = [self._find_term_rows(term) for term in sorted(set(extract_terms(text)))]
        # A new amount shares no term with the old one except its unit.
        postings += [self._rows_by_symbol[symbol] for symbol in sorted(set(_AMOUNT_SYMBOL.findall(text)))]
        shared_weights = defaultdict[int, float](float)
        total_weight = 0.0
        for rows in filter(None, postings):
            weight = log(1 + len(self.user_rows) / len(rows))
            total_weight += weight
            if len(rows) <= _MAX_TERM_FREQUENCY:
                for other_row in rows:
                    if other_row > row:
                        shared_weights[other_row] += weight
        best_row = max(shared_weights, key=lambda other_row: (shared_weights[other_row], other_row), default=None)
        if best_row is None or shared_weights[best_row] < _MIN_SHARED_WEIGHT * total_weight:
            return None
        return best_row

    def _find_term_rows(self, term: str) -> list[int]:
        """Return the user's rows that hold `term`, from whichever index recall needs anyway."""
        if term not in self._rows_by_term:
            index = self.user_texts if self.has_long_replies else self.all_texts
            positions = dict.fromkeys(map(index.text_indexes.__getitem__, index.find_passages(term)))
            if self.has_long_replies:
                self._rows_by_term[term] = [self.user_rows[position] for position in positions]
            else:
                self._rows_by_term[term] = [row for row in positions if self.transcript.authors[row] == "user"]
        return self._rows_by_term[term]

    @cached_property
    def _rows_by_symbol(self) -> defaultdict[str, list[int]]:
        rows_by_symbol = defaultdict[str, list[int]](list)
        for row in self.user_rows:
            for symbol in set(_AMOUNT_SYMBOL.findall(self.transcript.texts[row], 0, _MAX_READ_CHARACTERS)):
                rows_by_symbol[symbol].append(row)
        return rows_by_symbol


def _get_index_size(transcript: Transcript, _: TranscriptIndex) -> int:
    return _INDEX_BYTES_PER_CHARACTER * sum(map(len, transcript.texts)) + _INDEX_BYTES_PER_ROW * len(transcript.texts)


transcript_indexes: MemoizingCache[Transcript, TranscriptIndex] = MemoizingCache(
    TranscriptIndex, _get_index_size, lambda transcript, _: transcript
)
