"""What the assistant concluded: how each turn ended, and what it found between its calls."""

import re
from collections.abc import Iterator

from windowfit.fitting.conversation.index import get_byte_size
from windowfit.fitting.sections.history.digest.draft import DigestDraft
from windowfit.fitting.sections.history.labels import format_row
from windowfit.fitting.text.markup import GAP_MARKER
from windowfit.fitting.text.shortening import shorten_text
from windowfit.relevance.text.sentences import split_sentences

_MIN_CONCLUSION_BYTES = 40
_MAX_CONCLUSION_BYTES = 240
_BLOCK_START = re.compile(r"\n\s*(?:#|```|\||[-*] |\d+\. )")
_MAX_READ_CHARACTERS = 600
_LABEL_TOKENS = 8
_MIN_EXCERPT_TOKENS = 30


def add_last_reply(draft: DigestDraft) -> None:
    """Add the reply that ends the transcript, whole or as an excerpt. The next message may well refer to it."""
    transcript = draft.transcript
    row = len(transcript.texts) - 1
    if row < 0 or transcript.authors[row] != "assistant":
        return
    if not draft.add_entry(row, format_row(transcript, row), True) and draft.available_tokens >= _MIN_EXCERPT_TOKENS:
        excerpt = shorten_text(transcript.texts[row], draft.available_tokens - _LABEL_TOKENS, draft.counter)
        draft.add_entry(row, format_row(transcript, row, excerpt))


def add_outcomes(draft: DigestDraft) -> None:
    """Add the start of the reply that closed each quoted request, so that a finished request reads as finished."""
    authors = draft.transcript.authors
    closing_rows = []
    is_quoted = False
    for row, author in enumerate(authors):
        if author == "user":
            is_quoted = row in draft.entries or (is_quoted and authors[row - 1] == "user")
        elif author == "assistant" and is_quoted and authors[row + 1 : row + 2] in ((), ("user",)):
            closing_rows.append(row)
    # The opening request is the one that is most easily taken for the current task.
    for row in dict.fromkeys([*closing_rows[:1], *reversed(closing_rows)]):
        if draft.is_tier_full:
            return
        add_reply_start(draft, row)


def add_findings(draft: DigestDraft) -> None:
    """Add what the assistant wrote between its calls: first where a call had just failed, then the newest."""
    for row in dict.fromkeys(_iter_finding_rows(draft)):
        if draft.is_tier_full:
            return
        add_reply_start(draft, row)


def _iter_finding_rows(draft: DigestDraft) -> Iterator[int]:
    authors = draft.transcript.authors
    rows = [
        action.row - 1 for action in reversed(draft.actions) if action.row and authors[action.row - 1] == "assistant"
    ]
    failed_rows = {action.result_row for action in draft.actions if action.has_failed}
    yield from (row for row in rows if row - 1 in failed_rows)
    yield from rows


def add_reply_start(draft: DigestDraft, row: int) -> None:
    if row not in draft.entries and (start := get_reply_start(draft.transcript.texts[row])):
        is_whole = start == draft.transcript.texts[row].strip()
        draft.add_entry(row, format_row(draft.transcript, row, start), is_whole)


def get_reply_start(text: str) -> str:
    """Return the first whole sentences of `text`, or "" if they are only an exclamation, a heading or a lead-in."""
    text = text.strip()
    if text.startswith("#") and "\n" not in text:
        return ""
    prose = _BLOCK_START.split(text[:_MAX_READ_CHARACTERS], maxsplit=1)[0]
    sentences = split_sentences(prose)
    if len(prose) == _MAX_READ_CHARACTERS:
        sentences.pop()
    kept: list[str] = []
    length = 0
    for sentence in sentences:
        max_length = _MAX_CONCLUSION_BYTES if length >= _MIN_CONCLUSION_BYTES else 2 * _MAX_CONCLUSION_BYTES
        if length + get_byte_size(sentence) > max_length or sentence.rstrip().endswith((":", "：")):
            break
        kept.append(sentence)
        length += get_byte_size(sentence)
    start = "".join(kept).strip()
    if start == text:
        return text
    return f"{' '.join(start.split())} {GAP_MARKER}" if length >= _MIN_CONCLUSION_BYTES else ""
