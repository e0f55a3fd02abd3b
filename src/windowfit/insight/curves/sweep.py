"""Fits every case to every budget, evaluates the fitted requests, and builds the curve."""

import os
import random
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from decimal import Decimal
from numbers import Real
from statistics import fmean
from typing import Any, Literal

from windowfit import validation
from windowfit.budget import SECTIONS, Budget
from windowfit.documents import parse_documents
from windowfit.errors import InvalidInput, InvalidSetting
from windowfit.formats import DEFAULT_FORMAT, get_format, parse_request
from windowfit.formats.base import ParsedRequest
from windowfit.insight.curves import intervals
from windowfit.insight.curves.answers import RequestSender, evaluate_trial
from windowfit.insight.curves.cases import Case, parse_cases
from windowfit.insight.curves.failures import Failure, find_failures, get_file_name, group_failures
from windowfit.insight.curves.grading import Grader
from windowfit.insight.curves.journal import Journal, TrialResult
from windowfit.insight.curves.measurements import Point
from windowfit.insight.curves.recommendation import DEFAULT_TOLERANCE, recommend_budget
from windowfit.insight.curves.result import Curve
from windowfit.insight.curves.trials import WHOLE_INPUT, FittedCase, Trial, compute_hash
from windowfit.options import FitOptions

DEFAULT_INSTRUCTIONS = "Answer briefly from the documents. Cite the id of each one that you use, in square brackets."
"""The default instructions for a case that has only a question."""
MAX_BUDGETS = 50
_COST_DECIMAL_PLACES = 10

type ProgressCallback = Callable[[int, int], object]
"""A callback that takes the number of completed items and the total number."""


@dataclass(frozen=True, slots=True)
class SweepEstimate:
    """The number, size and cost of the remaining calls. A cost is None if a price or an output limit is unknown."""

    calls: int
    completed_calls: int
    """The number of calls whose results are already in the journal."""
    input_tokens: int
    input_cost: Decimal | None
    max_cost: Decimal | None
    """The cost if every reply reaches its output limit."""


class Sweep:
    """`cases`, fitted to each of `budgets` as the value of `sections[section].max`. Only `run` sends requests.

    `documents` are added to those of each case. `instructions` are used for a case that has only a question.
    `fit_options` are further arguments of `fit`, such as `rank` and `lore`.
    """

    def __init__(
        self,
        cases: Iterable[Any],
        budgets: Iterable[int],
        section: str = "documents",
        budget: Budget | None = None,
        *,
        model: str | None = None,
        api: str | None = None,
        documents: Iterable[Any] = (),
        instructions: str = DEFAULT_INSTRUCTIONS,
        progress: ProgressCallback | None = None,
        **fit_options: Any,
    ) -> None:
        self.section = validation.validate_choice("section", section, (*SECTIONS, WHOLE_INPUT))
        self.budgets = sorted({validation.validate_tokens("Each budget", tokens, minimum=0) for tokens in budgets})
        if not 0 < len(self.budgets) <= MAX_BUDGETS:
            raise InvalidSetting(
                f"Pass from 1 to {MAX_BUDGETS} budgets, such as 1000, 2000 and 4000; got {len(self.budgets)}."
            )
        parsed_cases = parse_cases(cases)
        shared_documents = parse_documents(documents)
        shared_options = FitOptions(**fit_options)
        self.digest = compute_hash(
            sorted(compute_hash(case.question, case.evidence, case.answers) for case in parsed_cases)
        )
        self._fitted_cases: list[FittedCase] = []
        for case in parsed_cases:
            if shared_documents:
                case = replace(case, documents=parse_documents([*case.documents, *shared_documents]))
            request = _build_request(case, model, api, instructions)
            self._fitted_cases.append(self._fit_case(case, request, budget or Budget(), shared_options))
            if progress:
                progress(len(self._fitted_cases), len(parsed_cases))
        self.trials_by_key = {
            trial.key: trial for fitted in self._fitted_cases for trial in fitted.trials_by_budget.values() if trial
        }
        """The distinct trials by key. A request that several budgets share is sent once."""
        currencies = {trial.prices.currency for trial in self.trials_by_key.values() if trial.prices}
        self.currency = currencies.pop() if len(currencies) == 1 else None
        """None if no price is known, or the models are priced in several currencies."""
        self.failures_by_budget: dict[int, list[Failure]] = {}
        """Every failed case of the latest `run`. Unlike the curve, it has the questions."""

    def estimate(self, journal: str | os.PathLike[str] | None = None) -> SweepEstimate:
        """Return the size and cost of the calls whose results are not in the file `journal`."""
        results = Journal(journal if journal and os.path.exists(journal) else None)
        pending_trials = self._get_pending_trials(results)
        return SweepEstimate(
            calls=len(pending_trials),
            completed_calls=len(self.trials_by_key) - len(pending_trials),
            input_tokens=sum(trial.input_tokens for trial in pending_trials),
            input_cost=_sum_costs([trial.compute_cost(trial.input_tokens, 0) for trial in pending_trials]),
            max_cost=_sum_costs([trial.max_cost for trial in pending_trials]),
        )

    def run(
        self,
        ask: RequestSender | None = None,
        *,
        grade: Grader | None = None,
        floor: float | None = None,
        tolerance: float = DEFAULT_TOLERANCE,
        name: str | None = None,
        journal: str | os.PathLike[str] | None = None,
        workers: int = 1,
        progress: ProgressCallback | None = None,
    ) -> Curve:
        """Return the curve. `ask` takes a fitted request and returns the reply; without it, only evidence is measured.

        `floor` is the minimum quality to recommend. Each result is appended to the file `journal` as it arrives, and a
        request whose result is already there is not sent again.
        """
        for setting, value in (("floor", floor or 0), ("tolerance", tolerance)):
            if not isinstance(value, Real) or not 0 <= value <= 1:
                raise InvalidSetting(f"{setting} must be a fraction from 0 to 1, such as 0.9; got {value!r}.")
        self.check_measurable(ask is not None, grade)
        results = Journal(journal if ask else None)
        if ask:
            pending_trials = self._get_pending_trials(results)
            # Shuffling keeps slow periods of the server and prompt cache hits from biasing one budget.
            random.Random(0).shuffle(pending_trials)

            def process_trial(trial: Trial) -> None:
                results.append_result(trial.key, evaluate_trial(trial, ask, grade))

            _run_in_thread_pool(process_trial, pending_trials, workers, progress)

        graded_cases = [fitted for fitted in self._fitted_cases if ask and (grade or fitted.case.answers)]
        evidence_cases = [fitted for fitted in self._fitted_cases if fitted.can_measure_evidence]
        accuracy = {}
        evidence = {}
        for budget in self.budgets:
            accuracy[budget] = _collect_grades(graded_cases, budget, lambda trial: results[trial.key].grade)
            evidence[budget] = _collect_grades(evidence_cases, budget, lambda trial: trial.has_evidence)
            self.failures_by_budget[budget] = find_failures(
                graded_cases or evidence_cases, budget, results if ask else None
            )
        points = [
            self._build_point(budget, evidence[budget], accuracy[budget], results if ask else None)
            for budget in self.budgets
        ]
        measure: Literal["evidence", "accuracy"] = "accuracy" if ask else "evidence"
        recommended, reason = recommend_budget(
            points, accuracy if ask else evidence, measure=measure, min_quality=floor, tolerance=tolerance
        )
        trial_results = [results[key] for key in self.trials_by_key] if ask else []
        return Curve(
            name=name or self.section,
            created=datetime.now(UTC),
            section=self.section,
            model=", ".join(dict.fromkeys(fitted.model for fitted in self._fitted_cases if fitted.model)) or None,
            cases=len(self._fitted_cases),
            digest=self.digest,
            quality=measure,
            floor=floor,
            points=points,
            recommended=recommended,
            reason=reason,
            notes=self._build_notes(points, trial_results, measured_count=len(graded_cases or evidence_cases)),
            currency=self.currency,
            cases_file=get_file_name(self._fitted_cases[0].case),
        )

    def check_measurable(self, has_replies: bool, grader: Grader | None = None) -> None:
        """Raise `InvalidInput` if a run would measure nothing. `has_replies` is whether the run will call a model."""
        if has_replies and not (grader or any(fitted.case.answers for fitted in self._fitted_cases)):
            raise InvalidInput("No case has an `answer` to grade a reply by. Add answers, or pass a grader.")
        if not has_replies and not any(fitted.can_measure_evidence for fitted in self._fitted_cases):
            raise InvalidInput(
                "No case has `evidence`, or an `answer` that its input contains. Add either, or call a model."
            )

    def _fit_case(self, case: Case, request: ParsedRequest, budget: Budget, shared_options: FitOptions) -> FittedCase:
        options = replace(
            shared_options,
            documents=case.documents,
            examples=case.examples or shared_options.examples,
            facts=case.facts or shared_options.facts,
        )
        if request.format.requires_output_limit and not request.prompt.output_limit:
            budget = replace(budget, output=budget.output or "chat")
        return FittedCase(
            case, request, budget=budget, options=options, section=self.section, section_budgets=self.budgets
        )

    def _get_pending_trials(self, results: Journal) -> list[Trial]:
        return [trial for key, trial in self.trials_by_key.items() if key not in results]

    def _build_point(self, budget: int, evidence: list[float], accuracy: list[float], results: Journal | None) -> Point:
        trials = [trial for fitted in self._fitted_cases if (trial := fitted.trials_by_budget[budget])]
        if results is None:
            input_tokens = [trial.input_tokens for trial in trials]
            costs = [trial.compute_cost(trial.input_tokens, 0) for trial in trials]
            latencies = []
            citations = []
        else:
            trial_results = [results[trial.key] for trial in trials]
            input_tokens = [result.input_tokens for result in trial_results]
            costs = [
                trial.compute_cost(result.input_tokens, result.output_tokens)
                for trial, result in zip(trials, trial_results, strict=True)
            ]
            latencies = [result.latency_seconds for result in trial_results]
            cases_with_sources = [fitted for fitted in self._fitted_cases if fitted.case.sources]
            citations = _collect_grades(cases_with_sources, budget, lambda trial: results[trial.key].has_citation)
        total_cost = _sum_costs(costs) if self.currency else None
        return Point(
            budget=budget,
            input_tokens=fmean(input_tokens or [0]),
            section_tokens=fmean([trial.section_tokens for trial in trials] or [0]),
            cost=round(total_cost / len(trials), _COST_DECIMAL_PLACES) if total_cost is not None and trials else None,
            refused=len(self._fitted_cases) - len(trials),
            evidence=intervals.estimate_proportion(evidence),
            accuracy=intervals.estimate_proportion(accuracy),
            citations=intervals.estimate_proportion(citations),
            p95_latency=intervals.estimate_p95(latencies),
            failures=group_failures(self.failures_by_budget[budget], len(self.budgets)),
        )

    def _build_notes(self, points: list[Point], results: list[TrialResult], measured_count: int) -> list[str]:
        case_count = len(self._fitted_cases)
        notes = []
        if measured_count < case_count:
            notes.append(f"Only {measured_count:,} of the {case_count:,} cases have what it takes to judge them.")
        cases_without_evidence = [
            fitted.case
            for fitted in self._fitted_cases
            if fitted.can_measure_evidence and not fitted.has_evidence_in_input
        ]
        if cases_without_evidence:
            notes.append(
                f"No budget can keep the evidence of {len(cases_without_evidence):,} of {case_count:,} cases, "
                f"since their input lacks it. The first is {os.path.basename(cases_without_evidence[0].location)}."
            )
        for point in points:
            if point.refused:
                notes.append(f"At {point.budget:,}, {point.refused:,} of {case_count:,} cases did not fit.")
        if len(points) > 1 and len(self.trials_by_key) == case_count and not any(point.refused for point in points):
            notes.append(
                f"Every budget gives the same requests. Try smaller ones, or a section other than {self.section}."
            )
        if truncated_count := sum(result.is_truncated for result in results):
            notes.append(f"The output limit cut {truncated_count:,} of {len(results):,} replies short.")
        if results and case_count < intervals.MIN_P95_SAMPLE_SIZE:
            notes.append(f"With under {intervals.MIN_P95_SAMPLE_SIZE} cases, P95's interval ends at the slowest call.")
        return notes


def _build_request(case: Case, model: str | None, api: str | None, instructions: str) -> ParsedRequest:
    """Return the non-streaming request of `case`. `model` overrides the model that the request names."""
    if case.request is None:
        if not model:
            raise InvalidSetting(f"{case.location} has only a question, so it needs a model, such as gpt-4o.")
        wire_format = get_format(api) if api else DEFAULT_FORMAT
        return wire_format.build_question_request(model, case.question, instructions)
    fields = {key: value for key, value in case.request.items() if not key.startswith("stream")}
    if model and "model" in fields:
        fields["model"] = model
    try:
        return parse_request(fields, api, model)
    except InvalidInput as error:
        raise InvalidInput(f"{case.location}: {error}") from None


def _collect_grades(
    fitted_cases: Sequence[FittedCase], budget: int, get_grade: Callable[[Trial], float | None]
) -> list[float]:
    """Return the grade of each case at `budget`. A case that does not fit gets 0."""
    trials = (fitted.trials_by_budget[budget] for fitted in fitted_cases)
    return [float(get_grade(trial) or 0) if trial else 0.0 for trial in trials]


def _sum_costs(costs: Sequence[Decimal | None]) -> Decimal | None:
    """Return the sum of `costs`, or None if any of them is unknown."""
    return None if None in costs else sum(filter(None, costs), Decimal(0))


def _run_in_thread_pool(
    process_trial: Callable[[Trial], None], trials: list[Trial], worker_count: int, progress: ProgressCallback | None
) -> None:
    """Process `trials`. After an error or interrupt no new call starts, but calls in flight finish: they are billed."""
    stop_event = threading.Event()

    def process_unless_stopped(trial: Trial) -> None:
        try:
            if not stop_event.is_set():
                process_trial(trial)
        except BaseException:
            stop_event.set()
            raise

    with ThreadPoolExecutor(worker_count) as pool:
        try:
            futures = [pool.submit(process_unless_stopped, trial) for trial in trials]
            for completed_count, future in enumerate(as_completed(futures), 1):
                future.result()
                if progress and not stop_event.is_set():
                    progress(completed_count, len(trials))
        finally:
            stop_event.set()
