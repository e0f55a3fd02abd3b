"""Finds the cases that failed at a budget, and why."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from windowfit.insight.curves.cases import Case
from windowfit.insight.curves.journal import Journal
from windowfit.insight.curves.measurements import FAILURE_DESCRIPTIONS, FailureGroup, FailureReason
from windowfit.insight.curves.trials import FittedCase

# Together, these keep a result file below its size limit.
_MAX_LOCATIONS_PER_RUN = 5000
_MAX_LOCATION_LENGTH = 30
_LOCATION_SEPARATOR = ", "
"""Separates the path from the line in `Case.location`."""


class Failure(NamedTuple):
    case: Case
    reason: FailureReason


def find_failures(fitted_cases: Sequence[FittedCase], budget: int, results: Journal | None) -> list[Failure]:
    """Return the cases whose grade in `results` is below 1, or without `results`, whose evidence was not sent."""
    failures = []
    for fitted in fitted_cases:
        trial = fitted.trials_by_budget[budget]
        if trial is None:
            failures.append(Failure(fitted.case, "refused"))
            continue
        has_passed = trial.has_evidence if results is None else results[trial.key].grade == 1
        if has_passed:
            continue
        if trial.has_evidence or not fitted.can_measure_evidence:
            failures.append(Failure(fitted.case, "wrong_answer"))
        else:
            failures.append(Failure(fitted.case, "evidence_cut" if fitted.has_evidence_in_input else "evidence_absent"))
    return failures


def group_failures(failures: Iterable[Failure], budget_count: int) -> list[FailureGroup]:
    """Return `failures` by reason, without any text of their cases. A run has `budget_count` such lists."""
    locations_by_reason: defaultdict[FailureReason, list[str]] = defaultdict(list)
    for case, reason in failures:
        locations_by_reason[reason].append(get_short_location(case))
    max_count = _MAX_LOCATIONS_PER_RUN // (budget_count * max(1, len(locations_by_reason)))
    return [
        FailureGroup(reason=reason, count=len(locations), cases=locations[:max_count])
        for reason in FAILURE_DESCRIPTIONS
        if (locations := locations_by_reason.get(reason))
    ]


def get_short_location(case: Case) -> str:
    """Return the location of `case` without the path of its file."""
    _, _, location = case.location.rpartition(_LOCATION_SEPARATOR)
    return location[-_MAX_LOCATION_LENGTH:]


def get_file_name(case: Case) -> str | None:
    """Return the name of the file that `case` was read from, if any."""
    path, _, _ = case.location.rpartition(_LOCATION_SEPARATOR)
    return os.path.basename(path).encode(errors="replace").decode() or None
