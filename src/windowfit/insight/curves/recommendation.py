"""Recommends a budget from a curve, and detects regressions against a saved run."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from windowfit.errors import InvalidInput
from windowfit.insight.curves.intervals import estimate_paired_difference
from windowfit.insight.curves.measurements import QUALITY_MEASURES, CurveData, Point

DEFAULT_TOLERANCE = 0.01
"""The default for the largest difference in quality that counts as no difference."""
_FLOAT_TOLERANCE = 1e-9

type GradesByBudget = Mapping[int, Sequence[float]]


def recommend_budget(
    points: Sequence[Point], grades: GradesByBudget, *, measure: str, min_quality: float | None, tolerance: float
) -> tuple[int | None, str]:
    """Return the smallest budget that reaches `min_quality` and is within `tolerance` of the best, and the reason.

    `points` are in ascending order of budget. The budget is None if no point qualifies.
    """
    quality_by_budget = {budget: fmean(budget_grades) for budget, budget_grades in grades.items()}

    def get_quality(point: Point) -> float:
        return quality_by_budget[point.budget]

    best = max(points, key=get_quality)
    if not get_quality(best):
        case_field = "evidence" if measure == "evidence" else "answers"
        return None, f"No case passes at any budget. Check the cases' {case_field}."
    if min_quality and get_quality(best) < min_quality - _FLOAT_TOLERANCE:
        return None, (
            f"No budget reaches the floor of {min_quality:.1%} {measure}. "
            f"The best is {get_quality(best):.1%} at {best.budget:,}."
        )

    threshold = max(min_quality or 0, get_quality(best) - tolerance) - _FLOAT_TOLERANCE
    index = next(index for index, point in enumerate(points) if get_quality(point) >= threshold and get_quality(point))
    recommended = points[index]
    if larger_points := points[index + 1 :]:
        return recommended.budget, _describe_increase(recommended, max(larger_points, key=get_quality), grades, measure)
    if index == 0:
        return recommended.budget, "It is the only budget that was tried."
    previous = points[index - 1]
    reason = _describe_increase(previous, recommended, grades, measure)
    if get_quality(recommended) - get_quality(previous) <= tolerance + _FLOAT_TOLERANCE:
        reason = f"It is the first to reach the floor. {reason}"
    elif get_quality(recommended) < 1:
        reason += " The curve is still rising: try a larger one."
    return recommended.budget, reason


def _describe_increase(smaller: Point, larger: Point, grades: GradesByBudget, measure: str) -> str:
    """Return a sentence on how quality, latency and cost change from the `smaller` budget to the `larger` one."""
    low, high = estimate_paired_difference(grades[smaller.budget], grades[larger.budget])
    percentage_points = 100 * (fmean(grades[larger.budget]) - fmean(grades[smaller.budget]))
    changes = [f"{percentage_points:.1f} points of {measure} (95% interval: {100 * low:.1f} to {100 * high:.1f})"]
    if smaller.p95_latency and larger.p95_latency and smaller.p95_latency.value:
        changes.append(f"{larger.p95_latency.value / smaller.p95_latency.value - 1:.0%} latency")
    if smaller.cost and larger.cost:
        changes.append(f"{larger.cost / smaller.cost - 1:.0%} cost")
    elif smaller.input_tokens:
        changes.append(f"{larger.input_tokens / smaller.input_tokens - 1:.0%} input")
    *leading_changes, last_change = changes
    summary = f"{', '.join(leading_changes)} and {last_change}" if leading_changes else last_change
    return f"Over {smaller.budget:,}, {larger.budget:,} adds {summary}."


def check_comparable(baseline: CurveData, digest: str, section: str, budgets: Sequence[int], has_replies: bool) -> None:
    """Raise `InvalidInput` if a comparison of a run with `baseline` would be meaningless or could never fail."""
    if baseline.digest != digest:
        problem = "has other questions, evidence or answers"
    elif baseline.section != section:
        problem = f"varies {baseline.section}, not {section}"
    elif not any(point.budget in budgets for point in baseline.points):
        problem = f"has none of these budgets (it has {', '.join(str(point.budget) for point in baseline.points)})"
    elif not any(point.evidence or (has_replies and point.accuracy) for point in baseline.points):
        problem = "measured only answers, and this run requests none"
    else:
        return
    raise InvalidInput(f"The saved run {baseline.name!r} {problem}. Use the same settings, or save a new baseline.")


def find_regressions(curve: CurveData, baseline: CurveData, tolerance: float = DEFAULT_TOLERANCE) -> list[str]:
    """Return a message for each measure that is more than `tolerance` below `baseline` at a budget of both runs."""
    points = {point.budget: point for point in curve.points}
    check_comparable(baseline, curve.digest, curve.section, list(points), has_replies=curve.quality == "accuracy")
    messages = []
    for baseline_point in baseline.points:
        point = points.get(baseline_point.budget)
        if point is None:
            continue
        for measure in QUALITY_MEASURES:
            before = getattr(baseline_point, measure)
            after = getattr(point, measure)
            if before and after and before.value - after.value > tolerance + _FLOAT_TOLERANCE:
                messages.append(f"At {point.budget:,}, {measure} fell from {before.value:.1%} to {after.value:.1%}.")
    return messages
