"""Quotes, beside the question, the omitted texts that are relevant to it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from windowfit.cache import BoundedCache
from windowfit.counting import TokenCounter, count_lower_bound
from windowfit.fitting.conversation.transcript import Transcript
from windowfit.fitting.conversation.turns import BYTES_PER_TOKEN
from windowfit.fitting.sections.history.digest.conclusions import get_reply_start
from windowfit.fitting.sections.history.labels import format_row
from windowfit.fitting.sections.history.shortening import format_query_line
from windowfit.fitting.sections.history.transcript_index import TranscriptIndex, transcript_indexes
from windowfit.fitting.text.markup import GAP_MARKER, get_wrapper_tags
from windowfit.fitting.text.shortening import shorten_text
from windowfit.relevance.history.search import HistorySearch
from windowfit.relevance.query import GOOD_MATCH_THRESHOLD
from windowfit.relevance.scorer import Scorer

_TYPICAL_PASSAGE_TOKENS = 35
_CHANCE_MATCH_QUALITY = 0.25
"""The match quality that an unrelated remark reaches by chance in a long conversation."""
_MAX_REJECTIONS = 3
_MAX_WHOLE_CHARACTERS = 700
_MAX_USER_MESSAGE_SHARE = 0.5
_USER_SEARCH_SHARE = 0.7
_EXPLAINED_MATCHES = 3
"""This many best matches come with their later correction and their outcome."""
_DATA_EXCERPT_SHARE = 0.8
_REPLY_EXCERPT_TOKENS = 300
_MIN_EXCERPT_TOKENS = 50
_LABEL_TOKENS = 12
_OPENING_TAG, _CLOSING_TAG = get_wrapper_tags("recalled_turns")


class RecallQuery(NamedTuple):
    question: str
    reserved_tokens: int
    extra_tokens: int
    """Spent only on a good match, since recall is billed at full price on every turn."""
    counter: TokenCounter
    quoted_indexes: frozenset[int] = frozenset()
    """The messages that the digest quotes whole."""
    recent_index: int | None = None
    """A shortened message just before the question, which the question refers to even if no word shows it."""
    is_agent_run: bool = False


@dataclass(frozen=True, slots=True)
class Recalled:
    """The `<recalled_turns>` block, or "" if nothing is relevant, and the indexes of the messages that it quotes."""

    text: str = ""
    token_count: int = 0
    indexes: tuple[int, ...] = ()


def recall_texts(transcript: Transcript, query: RecallQuery, scorer: Scorer | None = None) -> Recalled:
    """Return the texts of `transcript` that best match the question."""
    if not transcript.texts or not query.question or query.reserved_tokens + query.extra_tokens <= 0:
        return Recalled()
    if query.is_agent_run and query.recent_index is None and query.question in transcript.texts:
        return Recalled()  # A client's reminder or a "continue" asks nothing about the past.
    index = transcript_indexes[transcript]
    if scorer:  # The caller's function may not be pure, so its results are not cached.
        return _Recaller(index, query, scorer).recall_texts()
    recalled = _results.get_cached((transcript, query))  # Each step of a tool loop asks the same question.
    return recalled or _results.put((transcript, query), _Recaller(index, query, None).recall_texts())


class _Recaller:
    """Packs the lines for one question."""

    def __init__(self, index: TranscriptIndex, query: RecallQuery, scorer: Scorer | None) -> None:
        self._index = index
        self._transcript = index.transcript
        self._query = query
        self._scorer = scorer
        self._quoted_indexes = query.quoted_indexes
        self._lines: dict[int, str] = {}
        """By row, in order of priority."""
        self._gap_tokens = query.counter.count_upper_bound(GAP_MARKER + "\n")
        self._available_tokens = 0

    def recall_texts(self) -> Recalled:
        index, query, transcript = self._index, self._query, self._transcript
        search = HistorySearch(index.all_texts, query.question, self._scorer)
        recent_rows = (
            [row for row, i in enumerate(transcript.indexes) if i == query.recent_index] if query.recent_index else []
        )
        relevance = (search.match_quality - _CHANCE_MATCH_QUALITY) / (GOOD_MATCH_THRESHOLD - _CHANCE_MATCH_QUALITY)
        relevance = 1 if recent_rows else min(max(relevance, 0), 1)
        max_tokens = query.reserved_tokens + int(query.extra_tokens * relevance**2)
        frame_tokens = query.counter.count_upper_bound(f"{_OPENING_TAG}\n{_CLOSING_TAG}")
        self._available_tokens = max_tokens - frame_tokens + self._gap_tokens
        capacity = 1 + max(max_tokens, 0) // _TYPICAL_PASSAGE_TOKENS

        for row in recent_rows:
            self._add_row(row)
        if index.has_long_replies:
            user_search = HistorySearch(index.user_texts, query.question, self._scorer)
            rows = [index.user_rows[index.user_texts.text_indexes[passage]] for passage in user_search.rank_matches()]
            self._add_rows(rows, int((1 - _USER_SEARCH_SHARE) * self._available_tokens))
        rows = [index.all_texts.text_indexes[passage] for passage in search.rank_passages(capacity)]
        if rows and relevance and len(transcript.texts[rows[0]]) <= _MAX_WHOLE_CHARACTERS:
            # The digest may have the best match too, but its neighbours would mislead if quoted without it.
            self._quoted_indexes -= {transcript.indexes[rows[0]]}
        self._add_rows(rows, 0)

        lines = self._lines
        while lines:  # Joined lines can take a few more tokens than their sum.
            text = query.counter.join_lines([_OPENING_TAG, *self._iter_lines(), _CLOSING_TAG])
            token_count = query.counter.count_upper_bound(text)
            if token_count <= max_tokens:
                return Recalled(text, token_count, tuple(sorted({transcript.indexes[row] for row in lines})))
            for _ in range(max(1, len(lines) * (token_count - max_tokens) // token_count)):
                lines.popitem()
        return Recalled()

    def _add_rows(self, ranked_rows: Sequence[int], min_available_tokens: int) -> None:
        rejected_count = 0
        for rank, row in enumerate(dict.fromkeys(ranked_rows)):
            if rejected_count >= _MAX_REJECTIONS or self._available_tokens <= min_available_tokens:
                return
            if rank < _EXPLAINED_MATCHES and self._transcript.authors[row] == "user":
                is_added = self._add_request(row)
            else:
                is_added = self._add_row(row)
            if not is_added:
                rejected_count += 1

    def _add_request(self, row: int) -> bool:
        """Add a user's message with its later correction, which goes in first, and with the reply that closed it."""
        correction_row = self._index.find_correction(row)
        if correction_row is not None and not self._add_row(correction_row):
            return False
        if not self._add_row(row):
            return False
        authors, texts = self._transcript.authors, self._transcript.texts
        closing_row = (
            next((later for later in range(row + 1, len(authors)) if authors[later] == "user"), len(authors)) - 1
        )
        if row in self._lines and authors[closing_row] == "assistant":
            if len(texts[closing_row]) <= _MAX_WHOLE_CHARACTERS:
                self._add_row(closing_row)
            elif closing_row not in self._lines and (start := get_reply_start(texts[closing_row])):
                self._add_line(closing_row, format_row(self._transcript, closing_row, start))
        return True

    def _add_row(self, row: int) -> bool:
        """Return True if the row is now in the request, whole or as an excerpt for the question."""
        transcript, query = self._transcript, self._query
        text, author = transcript.texts[row], transcript.authors[row]
        if row in self._lines or transcript.indexes[row] in self._quoted_indexes or not text.strip():
            return True
        if text == query.question:
            return True
        max_user_characters = _MAX_USER_MESSAGE_SHARE * BYTES_PER_TOKEN * self._available_tokens
        if len(text) <= _MAX_WHOLE_CHARACTERS or (author == "user" and len(text) <= max_user_characters):
            return self._add_line(row, format_row(transcript, row))
        max_tokens = self._available_tokens - _LABEL_TOKENS
        if transcript.indexes[row] != query.recent_index:
            max_tokens = int(_DATA_EXCERPT_SHARE * max_tokens)
        if author in ("assistant", "call"):
            max_tokens = min(max_tokens, _REPLY_EXCERPT_TOKENS)
        if max_tokens < _MIN_EXCERPT_TOKENS:
            return False
        if count_lower_bound(text) <= max_tokens and query.counter.count_upper_bound(text) <= max_tokens:
            return self._add_line(row, format_row(transcript, row))
        excerpt = shorten_text(text, max_tokens, query.counter, format_query_line(query.question))
        return self._add_line(row, format_row(transcript, row, excerpt))

    def _add_line(self, row: int, line: str) -> bool:
        """Each run of consecutive rows also pays for one gap marker."""
        cost = self._gap_tokens * (1 - (row - 1 in self._lines) - (row + 1 in self._lines))
        if cost + count_lower_bound(line) > self._available_tokens:
            return False
        cost += self._query.counter.count_upper_bound(line + "\n")
        if cost > self._available_tokens:
            return False
        self._available_tokens -= cost
        self._lines[row] = line
        return True

    def _iter_lines(self) -> Iterator[str]:
        for position, row in enumerate(sorted(self._lines)):
            if position and row - 1 not in self._lines:
                yield GAP_MARKER
            yield self._lines[row]


_results: BoundedCache[tuple[Transcript, RecallQuery], Recalled] = BoundedCache(
    lambda key, recalled: 4 * len(key[1].question + recalled.text), lambda key, _: key[0]
)
