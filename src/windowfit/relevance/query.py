"""Query handling that history search and tool ranking share."""

from collections.abc import Sequence

GOOD_MATCH_THRESHOLD = 0.45
"""The `HistorySearch.match_quality` or score lead from which the best text is clearly the subject of the question."""

_END_CHARACTERS = 1000


def clip_query(message: str) -> str:
    """Return `message` without its middle if it is long. A request stands before or after any pasted material."""
    if len(message) <= 2 * _END_CHARACTERS:
        return message
    return f"{message[:_END_CHARACTERS]}\n{message[-_END_CHARACTERS:]}"


def compute_score_lead(scores: Sequence[float]) -> float:
    """Return the difference between the best of the rescaled `scores` and their top decile. Noise gives about 0.3."""
    if len(scores) < 2:
        return max(scores, default=0.0)
    decile_index = max(1, len(scores) // 10)
    return max(scores) - sorted(scores, reverse=True)[decile_index]
