"""Renders a curve as text or as an image."""

import os
from collections.abc import Sequence
from typing import Any

from windowfit.insight.curves.measurements import FAILURE_DESCRIPTIONS, QUALITY_MEASURES, CurveData, Interval, Point
from windowfit.insight.figures import create_figure, save_figure
from windowfit.insight.serialization import format_money

_BAR_WIDTH = 40
_MAX_PRINTED_FAILURES = 8


def format_curve(curve: CurveData) -> str:
    """Return the table of `curve`, a bar chart of its quality, the recommendation and the notes."""
    rows = [_format_cells(point, curve) for point in curve.points]
    widths = {column: max(len(column), *(len(row.get(column, "")) for row in rows)) for column in rows[0]}
    header = {column: column for column in widths}
    lines = [_format_title(curve), ""]
    for row in (header, *rows):
        lines.append("  ".join(row.get(column, "").rjust(width) for column, width in widths.items()))

    lines += ["", f"{curve.quality.title()} by budget, with its 95% interval shaded"]
    for budget, quality in _get_series(curve.points, curve.quality):
        marker = " ◀" if budget == curve.recommended else ""
        lines.append(f"{budget:>{widths['Budget']},}  {_format_bar(quality)} {quality.value:>6.1%}{marker}")

    lines += [*_format_failures(curve), ""]
    if curve.recommended is not None:
        setting = "max_input" if curve.section == "input" else f"sections.{curve.section}.max"
        lines.append(f"Recommended: {setting} = {curve.recommended}")
    return "\n".join([*lines, curve.reason, *curve.notes])


def _format_failures(curve: CurveData) -> list[str]:
    """Return a heading, and a line for each budget and reason. Return no lines if no case failed."""
    lines = []
    for point in curve.points:
        for group in point.failures or ():
            locations = group.cases[:_MAX_PRINTED_FAILURES]
            suffix = f" and {group.count - len(locations):,} more" if group.count > len(locations) else ""
            lines.append(f"At {point.budget:,}, {FAILURE_DESCRIPTIONS[group.reason]}: {', '.join(locations)}{suffix}")
    heading = f"Failed cases of {curve.cases_file}" if curve.cases_file else "Failed cases"
    return ["", heading, *lines] if lines else []


def _format_title(curve: CurveData) -> str:
    title = f"{curve.name}: {curve.cases:,} cases"
    return f"{title}, {curve.model}" if curve.model else title


def _format_cells(point: Point, curve: CurveData) -> dict[str, str]:
    cells = {
        "Budget": f"{point.budget:,}",
        "Used": f"{point.section_tokens:,.0f}",
        "Input": f"{point.input_tokens:,.0f}",
    }
    for measure in QUALITY_MEASURES:
        if interval := getattr(point, measure):
            cells[measure.title()] = f"{interval.value:.1%} ({100 * interval.low:.0f}-{100 * interval.high:.0f})"
    if curve.quality == "accuracy":
        latency = point.p95_latency
        cells["P95, s"] = f"{latency.value:.2f} ({latency.low:.1f}-{latency.high:.1f})" if latency else "-"
        cells["Cost a call"] = format_money(point.cost, curve.currency)
    else:
        cells["Input cost"] = format_money(point.cost, curve.currency)
    return cells


def _format_bar(interval: Interval) -> str:
    low, value, high = (round(_BAR_WIDTH * fraction) for fraction in (interval.low, interval.value, interval.high))
    return ("█" * low + "▓" * (value - low) + "░" * (high - value)).ljust(_BAR_WIDTH, "·")


def _get_series(points: Sequence[Point], measure: str) -> list[tuple[int, Interval]]:
    """Return the budget and the interval of each point that has `measure`."""
    return [(point.budget, interval) for point in points if (interval := getattr(point, measure))]


def save_plot(curve: CurveData, path: str | os.PathLike[str]) -> None:
    """Write an image to `path` with panels for quality, cost and, if it was measured, latency."""
    figure = create_figure(path)
    has_latency = any(point.p95_latency for point in curve.points)
    width_ratios = [3, 2, 2] if has_latency else [3, 2]
    figure.set_size_inches(12 if has_latency else 9, 3.8)
    figure.suptitle(_format_title(curve), parse_math=False)
    panels = figure.subplots(1, len(width_ratios), width_ratios=width_ratios)
    quality_panel, cost_panel, *latency_panels = panels

    for measure in QUALITY_MEASURES:
        _draw_series(quality_panel, curve.points, measure, scale=100)
    if curve.floor:
        quality_panel.axhline(100 * curve.floor, color="0.4", linestyle=":", label="Floor")
    quality_panel.set(title="Quality, % (95% intervals)", ylim=(0, 100))
    _draw_cost(cost_panel, curve, cost_label="Cost" if has_latency else "Input cost")
    for panel in latency_panels:
        _draw_series(panel, curve.points, "p95_latency", scale=1)
        panel.set_title("P95 latency, seconds")
    for panel in panels:
        if curve.recommended is not None:
            panel.axvline(curve.recommended, color="0.4", linestyle="--", linewidth=1, label="Recommended")
        panel.set_xlabel(f"Budget for {curve.section.replace('_', ' ')}, tokens")
        panel.set_ylim(bottom=0)
        panel.spines[["top", "right"]].set_visible(False)
    quality_panel.legend(frameon=False)
    save_figure(figure, path)


def _draw_series(panel: Any, points: Sequence[Point], measure: str, scale: float) -> None:
    """Draw `measure` times `scale` as a line, with its confidence interval as a band."""
    series = _get_series(points, measure)
    if not series:
        return
    budgets = [budget for budget, _ in series]
    values = [scale * interval.value for _, interval in series]
    lows = [scale * interval.low for _, interval in series]
    highs = [scale * interval.high for _, interval in series]
    (line,) = panel.plot(budgets, values, marker="o", label=measure.title(), clip_on=False)
    panel.fill_between(budgets, lows, highs, color=line.get_color(), alpha=0.13, linewidth=0)


def _draw_cost(panel: Any, curve: CurveData, cost_label: str) -> None:
    """Draw the cost of 1,000 calls, or the input tokens of a call if any cost is unknown."""
    points = curve.points
    if all(point.cost is not None for point in points):
        values = [1000 * float(point.cost or 0) for point in points]
        panel.set_title(f"{cost_label} of 1,000 calls")
        panel.set_ylabel(curve.currency or "", parse_math=False)
    else:
        values = [point.input_tokens for point in points]
        panel.set_title("Input tokens a call")
    panel.plot([point.budget for point in points], values, marker="o", color="0.3")
