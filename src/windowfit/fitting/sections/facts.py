"""The facts section: the caller's own texts, which are never cut and stand beside the question."""

from collections.abc import Iterable, Mapping
from typing import Any

from windowfit.errors import InvalidInput
from windowfit.fitting.allocation import Allocation, Demand, SectionBounds
from windowfit.fitting.sections.base import SEPARATOR_TOKENS, FitContext, SectionPolicy
from windowfit.fitting.selection import Selection, TextBlock
from windowfit.fitting.text.markup import escape_markup, wrap_lines


class FactsPolicy(SectionPolicy):
    def __init__(self, context: FitContext) -> None:
        super().__init__(context)
        self._text = _render_facts(context.options.facts)
        self._token_count = context.counter.count_upper_bound(self._text) + SEPARATOR_TOKENS if self._text else 0

    def measure_demands(self, available_tokens: int, bounds: Mapping[str, SectionBounds]) -> dict[str, Demand]:
        return {"facts": Demand(protected_tokens=self._token_count)}

    def select_content(self, allocation: Allocation) -> Selection:
        return Selection(self._token_count, blocks=[TextBlock("facts", "question", self._text)])

    def count_offered_tokens(self) -> dict[str, int]:
        return {"facts": self.context.counter.count_estimate(self._text)}


def _render_facts(facts: Iterable[str] | Mapping[str, Any]) -> str:
    """Return the `<facts>` block, or "" if every fact is blank."""
    if isinstance(facts, Mapping):
        facts = [f"{name}: {value}" for name, value in facts.items()]
    elif isinstance(facts, str) or not isinstance(facts, Iterable):
        facts = [facts]
    lines = []
    for index, fact in enumerate(facts):
        if not isinstance(fact, str):
            raise InvalidInput(
                f"facts[{index}] is of type {type(fact).__name__}. Pass strings, or a mapping of names to values."
            )
        if fact.strip():
            lines.append(escape_markup(fact.strip()))
    return wrap_lines("facts", lines) if lines else ""
