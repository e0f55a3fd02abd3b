"""Distribution-free 95% confidence intervals."""

import math
from collections.abc import Sequence
from statistics import fmean

from windowfit.insight.curves.measurements import Interval

MIN_P95_SAMPLE_SIZE = 73
"""With fewer values, the upper rank of the P95's interval is beyond the largest value."""
_Z_SCORE = 1.96


def estimate_proportion(grades: Sequence[float]) -> Interval | None:
    """Return the mean of `grades` from 0 to 1 with its Wilson interval, which is conservative for fractional grades."""
    if not grades:
        return None
    mean = fmean(grades)
    correction = _Z_SCORE**2 / len(grades)
    center = (mean + correction / 2) / (1 + correction)
    half_width = math.sqrt(correction * mean * (1 - mean) + correction**2 / 4) / (1 + correction)
    low = min(mean, center - half_width)
    high = max(mean, center + half_width)
    return Interval(value=mean, low=max(0, low), high=min(1, high))


def estimate_p95(values: Sequence[float]) -> Interval | None:
    """Return the nearest-rank P95 of `values`. The ranks of its interval follow from the binomial distribution."""
    if not values:
        return None
    sorted_values = sorted(values)
    count = len(values)

    def get_value(rank: float) -> float:
        return sorted_values[min(count, max(1, math.ceil(rank))) - 1]

    p95_rank = count * 95 / 100
    half_width = _Z_SCORE * math.sqrt(count * 0.95 * 0.05)
    return Interval(
        value=get_value(p95_rank), low=get_value(p95_rank - half_width), high=get_value(p95_rank + half_width + 1)
    )


def estimate_paired_difference(before: Sequence[float], after: Sequence[float]) -> tuple[float, float]:
    """Return the Agresti-Min interval of the mean difference between the paired grades `before` and `after`.

    The method adds half an observation to each of the four combinations of two binary grades, so a small sample with
    no differences still has a wide interval.
    """
    differences = [new - old for old, new in zip(before, after, strict=True)]
    adjusted_count = len(differences) + 2
    adjusted_square_sum = sum(difference**2 for difference in differences) + 1
    mean = sum(differences) / adjusted_count
    half_width = _Z_SCORE * math.sqrt((adjusted_square_sum / adjusted_count - mean**2) / adjusted_count)
    return max(-1, mean - half_width), min(1, mean + half_width)
