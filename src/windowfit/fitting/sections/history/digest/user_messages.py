"""The user's own messages, verbatim. They hold the task, the rules and the corrections, in any language."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, takewhile

from windowfit.fitting.conversation.index import get_byte_size
from windowfit.fitting.conversation.turns import BYTES_PER_TOKEN
from windowfit.fitting.sections.history.digest.draft import DigestDraft
from windowfit.fitting.sections.history.labels import format_row, is_client_text
from windowfit.fitting.text.shortening import shorten_text

_OPENING_SHARE = 0.45
_NEWEST_SHARE = 0.15
_NEWEST_SHARE_IN_AGENT_RUN = 0.85
_MIN_EXCERPT_TOKENS = 40
_MAX_EXCERPT_TOKENS = 300
_MAX_REMARK_CHARACTERS = 700
"""In a chat, a message up to this length is quoted whole or left to recall."""
_LABEL_TOKENS = 8
_ENTRY_OVERHEAD_BYTES = 24
_MAX_AGE_PENALTY = 0.5
"""The oldest message is ranked as if it were this much longer than it is."""
_QUESTION_PENALTY = 1.5
_NEAR_COPY_PENALTY = 6
_SINGLE_WORD = re.compile(rb"[A-Za-z]+[.!?]*")
_MAX_CORRECTIONS = 3
_DIGITS = b"0123456789"


def add_user_messages(draft: DigestDraft, has_opening: bool) -> None:
    """Add all the user's messages if they fit, and otherwise the opening request, the newest and the shortest.

    `has_opening` is True if the transcript includes the start of the conversation.
    """
    transcript = draft.transcript
    texts = transcript.texts
    user_rows = [row for row in draft.index.user_rows if not texts[row].isspace()]
    rows = sorted({texts[row]: row for row in user_rows}.values())  # Of equal messages, the last counts.
    tier_tokens = draft.available_tokens
    may_all_fit = sum([get_byte_size(texts[row]) for row in rows]) < 2 * BYTES_PER_TOKEN * tier_tokens
    if may_all_fit and _add_rows(draft, rows):
        return

    if has_opening:
        with draft.open_tier(_OPENING_SHARE * tier_tokens):
            # A client may send project instructions or a demonstration first, so the last of these is the task.
            first_reply = next((row for row, author in enumerate(transcript.authors) if author != "user"), len(texts))
            for row in reversed(list(takewhile(first_reply.__gt__, user_rows)) or user_rows[:1]):
                if not _add_with_corrections(draft, row):
                    _add_excerpt(draft, row, draft.available_tokens)
    own_rows = [row for row in rows if not is_client_text(texts[row])]
    with draft.open_tier((_NEWEST_SHARE_IN_AGENT_RUN if draft.actions else _NEWEST_SHARE) * draft.available_tokens):
        for row in reversed(rows if draft.actions else own_rows):
            if not _add_rows(draft, [row]):
                if draft.actions or len(texts[row]) > _MAX_REMARK_CHARACTERS:
                    _add_excerpt(draft, row, min(draft.available_tokens, _MAX_EXCERPT_TOKENS))
                break
    for row in _rank_by_size(texts, own_rows):
        if draft.is_tier_full:
            break
        _add_with_corrections(draft, row)


def _rank_by_size(texts: Sequence[str], rows: Sequence[int]) -> list[int]:
    """Return `rows`, short and new ones first.

    Questions come later, and messages that differ from a later one only in their numbers later still. A single word,
    which answers a turn that is not quoted, is left out.
    """
    patterns = set()
    costs = {}
    for age, row in enumerate(reversed(rows)):
        encoded = texts[row].encode("utf-8", "replace")
        if _SINGLE_WORD.fullmatch(encoded):
            continue
        pattern = encoded.translate(None, _DIGITS)
        cost = (len(encoded) + _ENTRY_OVERHEAD_BYTES) * (1 + _MAX_AGE_PENALTY * age / len(rows))
        if texts[row].endswith(("?", "？")):
            cost *= _QUESTION_PENALTY
        costs[row] = cost * _NEAR_COPY_PENALTY if pattern in patterns else cost
        patterns.add(pattern)
    return sorted(costs, key=costs.__getitem__)


def _add_with_corrections(draft: DigestDraft, row: int) -> bool:
    """Add `row` together with the later messages that may correct it, or else none of them."""
    return _add_rows(draft, islice(_iter_correction_chain(draft, row), 1 + _MAX_CORRECTIONS))


def _iter_correction_chain(draft: DigestDraft, row: int | None) -> Iterator[int]:
    while row is not None:
        yield row
        row = draft.index.find_correction(row)


def _add_rows(draft: DigestDraft, rows: Iterable[int]) -> bool:
    """Add all of `rows` whole, or else none of them."""
    added_rows: list[int] = []
    for row in rows:
        if row in draft.entries:
            continue
        if not draft.add_entry(row, format_row(draft.transcript, row), is_whole=True):
            for added_row in added_rows:
                draft.remove_entry(added_row)
            return False
        added_rows.append(row)
    return True


def _add_excerpt(draft: DigestDraft, row: int, max_tokens: int) -> None:
    if max_tokens >= _MIN_EXCERPT_TOKENS and row not in draft.entries:
        excerpt = shorten_text(draft.transcript.texts[row], max_tokens - _LABEL_TOKENS, draft.counter)
        draft.add_entry(row, format_row(draft.transcript, row, excerpt))
