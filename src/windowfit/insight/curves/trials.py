"""Fits one case to each budget, and checks whether its evidence survives."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from windowfit.budget import Budget, Section
from windowfit.cache import MemoizingCache
from windowfit.errors import DoesNotFit, InvalidInput
from windowfit.fitting.pipeline import fit_request
from windowfit.flow import run_flow
from windowfit.formats import parse_request
from windowfit.formats.base import ParsedRequest
from windowfit.insight.curves.cases import Case
from windowfit.insight.curves.grading import normalize_prompt, normalize_words
from windowfit.messages import Api
from windowfit.options import FitOptions
from windowfit.prices import Prices

WHOLE_INPUT = "input"
"""The pseudo-section that varies `max_input`."""
_HASH_LENGTH = 32

# Cases often share their documents.
_normalized_documents: MemoizingCache[str, str] = MemoizingCache(normalize_words)


@dataclass(frozen=True, slots=True, kw_only=True)
class Trial:
    """One case, fitted to one budget."""

    key: str
    """Identifies the trial in a journal. Budgets that produce the same request for a case share a key."""
    case: Case
    request: dict[str, Any]
    api: Api
    model: str | None
    input_tokens: int
    section_tokens: int
    prices: Prices | None
    max_cost: Decimal | None
    """The cost if the reply reaches its output limit."""
    has_evidence: bool

    def compute_cost(self, input_tokens: int, output_tokens: int) -> Decimal | None:
        return self.prices.cost(input_tokens, output_tokens) if self.prices else None


def compute_hash(*values: object) -> str:
    """Return a stable hash of `values`. Journals and result files store it, so the algorithm must not change."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:_HASH_LENGTH]


class FittedCase:
    """One case with a trial for each budget. `trials_by_budget` has None for a budget that the case does not fit."""

    def __init__(
        self,
        case: Case,
        request: ParsedRequest,
        *,
        budget: Budget,
        options: FitOptions,
        section: str,
        section_budgets: Sequence[int],
    ) -> None:
        # A requirement is satisfied by any one of its texts. If the case has no evidence, its answers substitute.
        if case.evidence:
            self._requirements = [[normalize_words(text)] for text in case.evidence]
        else:
            self._requirements = [[normalize_words(text) for text in case.answers]]
        documents = {
            str(document.id): _normalized_documents[f"{document.title or ''}\n{document.text}"]
            for document in case.documents
        }
        examples_and_facts = normalize_words(f"{options.examples} {options.facts}")
        full_input = "\n".join([normalize_prompt(request.prompt), *documents.values(), examples_and_facts])
        self.has_evidence_in_input = options.lore is not None or self._contains_evidence(full_input)
        """Whether the input contains the evidence before fitting."""
        self.can_measure_evidence = bool(case.evidence or (case.answers and self.has_evidence_in_input))
        self.case = replace(case, sources=case.sources or self._find_sources(documents))
        self.model = request.model
        model_budget = budget.for_model(request.model)
        self.trials_by_budget = {
            max_tokens: self._create_trial(request, _limit_section(model_budget, section, max_tokens), options, section)
            for max_tokens in section_budgets
        }

    def _contains_evidence(self, normalized_text: str) -> bool:
        return all(any(text in normalized_text for text in requirement) for requirement in self._requirements)

    def _find_sources(self, normalized_documents: Mapping[str, str]) -> tuple[str, ...]:
        """Return the ids of the documents that contain any of the evidence."""
        return tuple(
            document_id
            for document_id, document_text in normalized_documents.items()
            if any(text in document_text for requirement in self._requirements for text in requirement)
        )

    def _create_trial(self, request: ParsedRequest, budget: Budget, options: FitOptions, section: str) -> Trial | None:
        case = self.case
        try:
            fitted = run_flow(fit_request(request, budget, replace(options, can_expand=False)))
        except DoesNotFit:
            return None
        except InvalidInput as error:
            raise InvalidInput(f"{case.location}: {error}") from None
        report = fitted.report
        tokens_by_section = {**report.sections, WHOLE_INPUT: report.input_tokens, "output": report.output_reserve}
        fitted_prompt = parse_request(fitted.request, request.api, report.model).prompt
        return Trial(
            key=compute_hash(fitted.request, report.model, case.location, case.answers, case.sources),
            case=case,
            request=fitted.request,
            api=request.api,
            model=report.model,
            input_tokens=report.input_tokens,
            section_tokens=tokens_by_section.get(section, 0),
            prices=report.prices,
            max_cost=report.cost,
            has_evidence=self._contains_evidence(normalize_prompt(fitted_prompt)),
        )


def _limit_section(budget: Budget, section: str, max_tokens: int) -> Budget:
    """Return `budget` with `max_tokens` as the maximum of `section`. A larger minimum is lowered to it."""
    if section == WHOLE_INPUT:
        return replace(budget, max_input=max_tokens)
    minimum = budget.sections.get(section, Section()).min
    if isinstance(minimum, int):
        minimum = min(minimum, max_tokens)
    return replace(budget, sections={**budget.sections, section: Section(min=minimum, max=max_tokens)})
