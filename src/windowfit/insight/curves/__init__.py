"""Budget curves: evaluate cases at several budgets of one section, and recommend the smallest sufficient budget."""

from windowfit.insight.curves.answers import Answer
from windowfit.insight.curves.cases import Case
from windowfit.insight.curves.measurements import Interval, Point
from windowfit.insight.curves.recommendation import find_regressions
from windowfit.insight.curves.result import DEFAULT_RUNS_DIRECTORY, Curve, load_saved_runs
from windowfit.insight.curves.sweep import Sweep

__all__ = [
    "DEFAULT_RUNS_DIRECTORY",
    "Answer",
    "Case",
    "Curve",
    "Interval",
    "Point",
    "Sweep",
    "find_regressions",
    "load_saved_runs",
]
