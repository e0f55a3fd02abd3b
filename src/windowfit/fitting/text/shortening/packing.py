"""Adds ranked candidates to an excerpt until the budget is spent."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from windowfit.counting import TokenCounter
from windowfit.fitting.text.shortening.ranking import Candidate
from windowfit.fitting.text.shortening.structure import OMITTED, Part, Structure
from windowfit.relevance.text.dependencies import resolve_dependencies

_GAP_TOKENS = 7
"""The typical size of a gap marker. Counting the rendered excerpt corrects the estimates that use it."""
_MAX_CHARACTERS_PER_TOKEN = 12
"""A candidate with more characters than this for each remaining token is rejected without being tokenised."""
_CHECKPOINT_SHARE = 0.8
"""The excerpt is rendered and counted whenever this share of the remaining tokens seems to be spent."""
_FULL_SHARE = 0.98
_MAX_REJECTIONS = 24
"""Packing ends after this many consecutive candidates were tokenised and did not fit."""
_MAX_CHEAP_DEPENDENCIES = 200
"""Resolving more dependencies costs as much as tokenising, and also counts as a rejection."""
_MAX_ROLLBACKS = 6
_DIVIDED_SHARE = 0.6
"""The share of the remaining tokens that a candidate gets if it does not fit whole."""
_MAX_STATUS_SHARE = 0.25


class _Addition(NamedTuple):
    pieces: set[int]
    estimated_tokens: int


class ExcerptPacker:
    """Selects the pieces of one excerpt of `part`."""

    def __init__(self, structure: Structure, part: Part, max_tokens: int, counter: TokenCounter) -> None:
        self._structure = structure
        self._part = part
        self._max_tokens = max_tokens
        self._counter = counter
        self._selection: set[int] = set()
        self._unverified: list[_Addition] = []
        self._rejection_count = 0
        self._rollback_count = 0
        self._excerpt = ""
        self._used_tokens = 0
        self._checkpoint_tokens = 0.0
        self._verify_excerpt()

    def pack_excerpt(self, candidates: Iterable[Candidate]) -> str:
        """Return the excerpt with the status pieces and as many of `candidates` as fit, or else a bare marker."""
        if self._used_tokens > self._max_tokens:
            return self._excerpt if self._excerpt.startswith(("{", '["', '"')) else OMITTED
        status_limit = self._used_tokens + int(_MAX_STATUS_SHARE * self._max_tokens)
        for piece in self._structure.status:
            self._add_pieces([piece], min(status_limit, self._max_tokens))
        self._rejection_count = 0
        for candidate in candidates:
            if self._is_finished():
                break
            if not self._add_pieces(candidate.pieces, self._max_tokens) and candidate.rank_pieces:
                self._add_divided(candidate.rank_pieces(candidate.pieces))
        if self._unverified:
            self._verify_excerpt()
        return self._excerpt

    def _is_finished(self) -> bool:
        return (
            self._used_tokens >= _FULL_SHARE * self._max_tokens
            or self._rejection_count > _MAX_REJECTIONS
            or self._rollback_count > _MAX_ROLLBACKS
        )

    def _add_divided(self, ranked_pieces: Sequence[int]) -> None:
        """Add a prefix of `ranked_pieces`. The first may use all remaining tokens."""
        limit = self._used_tokens + int(_DIVIDED_SHARE * (self._max_tokens - self._used_tokens))
        for rank, piece in enumerate(ranked_pieces):
            if not self._add_pieces([piece], limit if rank else self._max_tokens):
                break

    def _add_pieces(self, pieces: Sequence[int], limit: int) -> bool:
        """Select `pieces` and their dependencies if the excerpt then has at most about `limit` tokens."""
        texts = self._structure.pieces
        new_pieces = resolve_dependencies(pieces, self._structure.dependencies, self._selection)
        if not new_pieces:
            return True
        available_tokens = limit - self._used_tokens
        if sum([len(texts[piece]) for piece in new_pieces]) > _MAX_CHARACTERS_PER_TOKEN * available_tokens:
            if len(new_pieces) > len(pieces) + _MAX_CHEAP_DEPENDENCIES:
                self._rejection_count += 1
            return False
        tokens = self._counter.count_upper_bound("".join([texts[piece] for piece in sorted(new_pieces)]))
        tokens += _GAP_TOKENS * self._count_new_gaps(new_pieces)
        # A marker may be cheaper than estimated, so a near miss is tried and verified.
        if tokens > available_tokens + _GAP_TOKENS:
            self._rejection_count += 1
            return False
        self._selection |= new_pieces
        self._unverified.append(_Addition(new_pieces, tokens))
        self._used_tokens += tokens
        if self._used_tokens >= self._checkpoint_tokens:
            self._verify_excerpt()
        if not new_pieces <= self._selection:
            return False
        self._rejection_count = 0
        return True

    def _count_new_gaps(self, new_pieces: set[int]) -> int:
        """Return the change in the number of gaps. Each run of pieces adds one, less one for each neighbour."""
        gap_count = 0
        for piece in new_pieces:
            if piece - 1 not in new_pieces and piece - 1 not in self._selection and piece:
                gap_count += 1
            if piece + 1 in self._selection:
                gap_count -= 1
        return gap_count

    def _verify_excerpt(self) -> None:
        """Render and count the excerpt, and undo the latest additions until it fits."""
        while True:
            self._excerpt = self._part.render_excerpt(self._selection)
            self._used_tokens = self._counter.count_upper_bound(self._excerpt)
            excess_tokens = self._used_tokens - self._max_tokens
            if excess_tokens <= 0 or not self._unverified:
                break
            self._rollback_count += 1
            while excess_tokens > 0 and self._unverified:
                addition = self._unverified.pop()
                self._selection -= addition.pieces
                excess_tokens -= max(addition.estimated_tokens, 1)
        self._unverified.clear()
        next_checkpoint = self._used_tokens + _CHECKPOINT_SHARE * (self._max_tokens - self._used_tokens)
        self._checkpoint_tokens = min(next_checkpoint, _FULL_SHARE * self._max_tokens)
