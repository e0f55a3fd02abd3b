"""Builds the digest from its tiers, in order of priority, and renders it in conversation order.

It depends only on the dropped messages and on `DigestSettings`, so it keeps its bytes until the cut moves.
"""

from bisect import bisect_right
from dataclasses import dataclass, replace
from typing import NamedTuple

from windowfit.cache import MemoizingCache
from windowfit.counting import TokenCounter
from windowfit.fitting.conversation.transcript import Transcript
from windowfit.fitting.references import format_range_reference, format_reference_note
from windowfit.fitting.sections.history.digest import action_log, conclusions, files, user_messages, values
from windowfit.fitting.sections.history.digest.draft import DigestDraft
from windowfit.fitting.sections.history.transcript_index import transcript_indexes
from windowfit.fitting.text.markup import Wrapper, get_wrapper_tags

MARKER = "[Earlier messages were left out.]"
"""The shortest digest."""

_EARLIER_NOTE = (
    "This is a partial record of them, oldest first. They were answered then, and later lines override earlier ones."
)
_STEPS_NOTE = "This is a partial record of your work on the request above, oldest first."
_SHORT_EARLIER_NOTE = "Partial record. They were answered then."
_MIN_TOKENS_FOR_NOTES = 1200
_MIN_TOKENS_FOR_SHORT_NOTE = 200
_MAX_CHARACTERS_PER_TOKEN = 8
_BYTES_PER_DIGEST_TOKEN = 8

# Shares of the stable budget. A tier takes only what it has content for.
_MAX_USER_SHARE = 0.45
_MIN_USER_SHARE = 0.1
_USER_SHARE_INTERCEPT = 0.55
_LAST_REPLY_SHARE = 0.6
_PLAN_SHARE = 0.1
_GUIDANCE_SHARE = 0.2
_CHANGES_SHARE = 0.08
_OUTCOMES_SHARE = 0.02
_FINDINGS_SHARE = 0.015
_CALLS_SHARE = 0.025
_USUAL_SHARE = 0.3
_USUAL_SHARE_WITHOUT_FILES = 0.15
_MAX_USUAL_TOKENS = 24_000
_MIN_FILES_SHARE = 0.1
_VALUES_SHARE = 0.02
_MIN_STATE_TOKENS = 900
"""Calls and values get at least this much, since a small budget holds too few turns to show them."""
_MAX_SCALED_BUDGET = 48_000
"""The tiers of one-line entries stop growing with the budget here."""


class DigestSettings(NamedTuple):
    max_tokens: int
    stable_budget: int
    counter: TokenCounter
    has_opening: bool = False
    """Whether the conversation's first user message is among the dropped ones."""
    request_index: int | None = None
    """The index of the user message whose tool loop the cut falls in, if that message is sent."""
    needs_last_reply: bool = False
    """Whether the question follows the last dropped message."""
    has_references: bool = False
    is_essential_only: bool = False
    """Whether to stop after the user's messages, the plan, the guidance and the changes."""
    following: Transcript | None = None
    """The turns after the cut that existed when it was made. They show what the agent works on now."""
    read_only_tools: frozenset[str] = frozenset()
    writing_tools: frozenset[str] = frozenset()


@dataclass(frozen=True, slots=True)
class Digest:
    """Entries for what precedes `request_index`, and for the steps that follow it."""

    earlier_lines: tuple[str, ...] = ()
    step_lines: tuple[str, ...] = ()
    token_count: int = 0
    whole_indexes: frozenset[int] = frozenset()
    """The messages of which a text is quoted whole."""
    earlier_marker: str = MARKER
    steps_marker: str = MARKER
    bare_marker: str = MARKER

    def render_texts(self, counter: TokenCounter, summary: str = "") -> tuple[str, str]:
        """Return the text that precedes the request and the text that follows it. The summary opens the last part."""
        earlier_lines, step_lines = self.earlier_lines, self.step_lines
        if summary and step_lines:
            step_lines = (summary, *step_lines)
        elif summary:
            earlier_lines = (summary, *earlier_lines)
        if not (earlier_lines or step_lines):
            return self.bare_marker, ""
        return _wrap("earlier_conversation", self.earlier_marker, earlier_lines, counter), _wrap(
            "earlier_steps", self.steps_marker, step_lines, counter
        )


def _wrap(wrapper: Wrapper, marker: str, lines: tuple[str, ...], counter: TokenCounter) -> str:
    opening, closing = get_wrapper_tags(wrapper)
    return counter.join_lines([opening, marker, *lines, closing]) if lines else ""


def get_usual_digest_tokens(stable_budget: int, has_files: bool) -> float:
    """Return the size to which the last tiers fill a digest. The first tiers may exceed it."""
    share = _USUAL_SHARE if has_files else _USUAL_SHARE_WITHOUT_FILES
    return min(max(share * stable_budget, min(_MIN_STATE_TOKENS, _USUAL_SHARE * stable_budget)), _MAX_USUAL_TOKENS)


def estimate_min_digest_tokens(transcript: Transcript, stable_budget: int) -> int:
    """Return what the user's messages alone are likely to take. It spares building a digest that cannot fit."""
    index = transcript_indexes[transcript]
    tier_tokens = _get_user_share(index.user_fraction) * stable_budget
    return int(tier_tokens) if index.user_length > _MAX_CHARACTERS_PER_TOKEN * tier_tokens else 0


def build_digest(transcript: Transcript, settings: DigestSettings) -> Digest:
    """Return a digest of at most `settings.max_tokens`, or else the bare marker."""
    return _digests[transcript, settings]


def _compute_digest(key: tuple[Transcript, DigestSettings]) -> Digest:
    transcript, settings = key
    split_row = len(transcript.texts)
    if settings.request_index is not None:
        split_row = bisect_right(transcript.indexes, settings.request_index)
    frame = _assemble_digest({0: "", len(transcript.texts) - 1: ""}, split_row, transcript, settings)
    draft = DigestDraft(
        transcript,
        settings.following,
        settings.max_tokens - _count_digest(frame, settings.counter),
        settings.counter,
        settings.has_references,
    )
    if draft.available_tokens > 0:
        _fill_tiers(draft, settings)
    entries = draft.entries
    while True:  # Joined lines can take a few more tokens than their sum.
        digest = _assemble_digest(entries, split_row, transcript, settings)
        token_count = _count_digest(digest, settings.counter)
        if token_count <= settings.max_tokens or not entries:
            whole_indexes = frozenset(transcript.indexes[row] for row in draft.whole_rows if row in entries)
            return replace(digest, token_count=token_count, whole_indexes=whole_indexes)
        entries.popitem()


def _fill_tiers(draft: DigestDraft, settings: DigestSettings) -> None:
    usual_tokens = get_usual_digest_tokens(settings.stable_budget, has_files=True)

    def get_tokens(share: float, min_tokens: int = 0) -> float:
        return max(share * min(settings.stable_budget, _MAX_SCALED_BUDGET), min_tokens)

    if settings.needs_last_reply:
        with draft.open_tier(_LAST_REPLY_SHARE * draft.available_tokens):
            conclusions.add_last_reply(draft)
    with draft.open_tier(_get_user_share(draft.index.user_fraction) * settings.stable_budget):
        user_messages.add_user_messages(draft, settings.has_opening)
    with draft.open_tier(get_tokens(_PLAN_SHARE, _MIN_STATE_TOKENS)):
        action_log.add_plan(draft)
    with draft.open_tier(_GUIDANCE_SHARE * settings.stable_budget):
        action_log.add_guidance(draft)
    with draft.open_tier(get_tokens(_CHANGES_SHARE)):
        action_log.add_changes(draft, settings.read_only_tools, settings.writing_tools)
    if settings.is_essential_only:
        return
    with draft.open_tier(get_tokens(_OUTCOMES_SHARE)):
        conclusions.add_outcomes(draft)
    with draft.open_tier(get_tokens(_FINDINGS_SHARE)):
        conclusions.add_findings(draft)
    with draft.open_tier(get_tokens(_CALLS_SHARE)):
        action_log.add_other_calls(draft)
    action_log.add_call_totals(draft)
    free_tokens = draft.available_tokens
    used_tokens = settings.max_tokens - free_tokens
    with draft.open_tier(max(usual_tokens - used_tokens, _MIN_FILES_SHARE * settings.stable_budget)):
        files.add_file_texts(draft)
    file_tokens = free_tokens - draft.available_tokens
    with draft.open_tier(get_tokens(_VALUES_SHARE, _MIN_STATE_TOKENS - file_tokens if draft.actions else 0)):
        values.add_values(draft)


def _get_user_share(user_fraction: float) -> float:
    """Where the user wrote a small part of the history, that part is dense in requirements, and gets a large share."""
    return min(max(_USER_SHARE_INTERCEPT - user_fraction, _MIN_USER_SHARE), _MAX_USER_SHARE)


def _assemble_digest(
    entries: dict[int, str], split_row: int, transcript: Transcript, settings: DigestSettings
) -> Digest:
    """Return the digest whose steps start at `split_row`. The entry after the last row closes the last part."""
    has_steps = split_row < len(transcript.texts)
    rows = sorted(entries)
    earlier_lines = tuple(entries[row] for row in rows if row < split_row or not has_steps)
    step_lines = tuple(entries[row] for row in rows if row >= split_row and has_steps)
    if settings.max_tokens >= _MIN_TOKENS_FOR_NOTES:
        earlier_lines = (_EARLIER_NOTE, *earlier_lines) if earlier_lines else ()
        step_lines = (_STEPS_NOTE, *step_lines) if step_lines else ()
    elif settings.max_tokens >= _MIN_TOKENS_FOR_SHORT_NOTE and earlier_lines:
        earlier_lines = (_SHORT_EARLIER_NOTE, *earlier_lines)
    if not settings.has_references:
        return Digest(earlier_lines, step_lines)
    indexes = transcript.indexes
    return Digest(
        earlier_lines,
        step_lines,
        earlier_marker=_format_marker(indexes[:split_row] if step_lines else indexes),
        steps_marker=_format_marker(indexes[split_row:] if earlier_lines else indexes),
        bare_marker=_format_marker(indexes),
    )


def _format_marker(indexes: tuple[int, ...]) -> str:
    return f"{MARKER} [{format_reference_note(format_range_reference(indexes[0], indexes[-1]))}]" if indexes else MARKER


def _count_digest(digest: Digest, counter: TokenCounter) -> int:
    return sum(counter.count_upper_bound(text) + 2 for text in digest.render_texts(counter) if text)


def _get_entry_size(key: tuple[Transcript, DigestSettings], digest: Digest) -> int:
    _, settings = key
    return _BYTES_PER_DIGEST_TOKEN * digest.token_count + (settings.following.size_bytes if settings.following else 0)


_digests: MemoizingCache[tuple[Transcript, DigestSettings], Digest] = MemoizingCache(
    _compute_digest, _get_entry_size, lambda key, _: key[0]
)
