"""The inputs and the result of a history cut."""

from dataclasses import dataclass

from windowfit.fitting.conversation.turns import Conversation
from windowfit.fitting.sections.history.digest.build import Digest
from windowfit.fitting.sections.history.shortening import ShortenedTexts


@dataclass(frozen=True, slots=True, kw_only=True)
class HistoryBudget:
    max_tokens: int
    """For all turns, including pinned ones, with the digest and the recall reserve."""
    uncut_tokens: int
    """The size of all turns, or some number above `max_tokens`."""
    stable_budget: int
    """The part of `max_tokens` that is free if the question takes nothing."""
    latest_tokens: int
    """The latest turns stay verbatim up to this size."""
    max_history_tokens: int | None
    max_result_tokens: int | None
    min_result_tokens: int
    cuts_results_first: bool
    uses_cache: bool
    has_summary: bool
    read_only_tools: frozenset[str]
    writing_tools: frozenset[str]
    recall_tokens: int | None = None
    """The recall reserve, if its size is already known."""


@dataclass(frozen=True, slots=True)
class HistorySelection:
    """Unpinned turns before `cut_turn` are dropped. `token_count` covers the rest, the digest and `summary_tokens`."""

    conversation: Conversation
    """With the turns pinned that this cut retains."""
    cut_turn: int
    replacements: ShortenedTexts
    token_count: int
    digest: Digest | None = None
    request_index: int | None = None
    """The user message that the digest surrounds, if the cut falls in its tool loop."""
    summary_tokens: int = 0
    recall_tokens: int = 0
