"""Calls a user-supplied ranking function, such as an embedding model, and normalises its scores."""

import math
from collections.abc import Callable, Sequence

from windowfit.errors import InvalidSetting

type Scorer = Callable[[str, Sequence[str]], Sequence[float]]
"""Takes the question and a list of texts. Returns a number for each text, on any scale: higher is more relevant."""


def apply_scorer(scorer: Scorer, question: str, texts: Sequence[str]) -> list[float]:
    """Return the score that `scorer` gives each of `texts`, rescaled to the range 0 to 1.

    Raise `InvalidSetting` unless `scorer` returns one number, other than NaN, for each text.
    """
    if not texts:
        return []
    result = scorer(question, list(texts))
    try:
        scores = [float(score) for score in result]
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidSetting(
            f"The scorer returned {type(result).__name__}, which is not a flat list of numbers. "
            "It must be a synchronous function that returns one number for each text."
        ) from error
    if len(scores) != len(texts):
        raise InvalidSetting(f"The scorer returned {len(scores)} scores for {len(texts)} texts. Return one for each.")
    for index, score in enumerate(scores):
        if math.isnan(score):
            raise InvalidSetting(f"The scorer returned NaN for texts[{index}]. Return a number for every text.")
    return rescale_scores(scores)


def rescale_scores(scores: Sequence[float]) -> list[float]:
    """Map the lowest score to 0 and the highest to 1. Scores that are all equal carry no information, and become 0."""
    halves = [score / 2 for score in scores if math.isfinite(score)]  # Halved, so that the span cannot overflow.
    minimum = min(halves, default=0.0)
    span = max(halves, default=0.0) - minimum
    # Equal finite scores are the highest ones if all the others are negative infinity.
    tie_score = 1.0 if -math.inf in scores and math.inf not in scores else 0.0
    rescaled = []
    for score in scores:
        if math.isinf(score):
            rescaled.append(1.0 if score > 0 else 0.0)
        else:
            rescaled.append((score / 2 - minimum) / span if span else tie_score)
    return rescaled
