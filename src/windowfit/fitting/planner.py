"""Runs the section policies: measures their demands, allocates tokens, collects selections and builds the edits."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from importlib import import_module

from windowfit.fitting.allocation import (
    UNLIMITED_TOKENS,
    Allocation,
    Demand,
    allocate_tokens,
    extend_variable_shares,
    resolve_section_bounds,
)
from windowfit.fitting.layout import build_edits
from windowfit.fitting.limits import Limits
from windowfit.fitting.sections.base import FitContext, SectionPolicy
from windowfit.fitting.selection import FitPlan, Selection
from windowfit.flow import Flow
from windowfit.section_specs import SECTION_SPECS, SectionGroup, SectionSpec

_MEASURING_ORDER: tuple[SectionGroup, ...] = ("fixed", "turns", "prefix", "variable")
"""The groups with protected tokens come first, so that the others measure against what is really available."""
_SELECTION_ORDER: tuple[SectionGroup, ...] = ("fixed", "prefix", "turns", "variable")
_COMPLETION_ORDER: tuple[SectionGroup, ...] = ("fixed", "prefix", "variable", "turns")


class Planner:
    """Builds plans for one request and one model."""

    def __init__(self, context: FitContext) -> None:
        self._context = context
        self._policies_by_group: dict[SectionGroup, dict[str, SectionPolicy]] = {
            group: {} for group in _SELECTION_ORDER
        }
        for spec in SECTION_SPECS:
            if spec.region_policy and context.regions:
                self._policies_by_group[spec.group][spec.name] = _import_policy(spec.region_policy)(context)
            elif spec.policy and _has_content(spec, context):
                self._policies_by_group[spec.group][spec.name] = _import_policy(spec.policy)(context)
        self._framing_tokens = _count_framing_tokens(context)

    def load_content(self) -> Flow[None]:
        for _, policy in self._list_policies(_SELECTION_ORDER):
            yield from policy.load_content()

    def count_offered_tokens(self) -> dict[str, int]:
        """Return the size of all content that the options supplied, by section."""
        return {
            name: size
            for _, policy in self._list_policies(_SELECTION_ORDER)
            for name, size in policy.count_offered_tokens().items()
        }

    def build_plan(self, limits: Limits, reduction: int = 0, is_lossless: bool = False) -> Flow[FitPlan]:
        """Plan for `reduction` tokens less than the input budget. The grids of the cuts do not move with it.

        A lossless plan ignores the budget and every section's bounds.
        """
        context = self._context
        allocation = self._allocate_tokens(UNLIMITED_TOKENS if is_lossless else limits.input, reduction, is_lossless)
        required_tokens = sum(demand.required_tokens for demand in allocation.demands.values())
        is_minimal = allocation.available_tokens <= required_tokens

        selections: dict[str, Selection] = {}
        for group in _SELECTION_ORDER:
            if group == "variable" and self._policies_by_group[group]:
                keeps_stable = context.budget.cache and context.conversation.newest_step is not None
                allocation.shares |= extend_variable_shares(allocation, context.budget.cut_order, keeps_stable)
            for name, policy in self._policies_by_group[group].items():
                selections[name] = policy.select_content(allocation)
                spent_tokens = selections[name].token_count - allocation.demands[name].protected_tokens
                allocation.available_tokens -= spent_tokens
                if group == "prefix":
                    allocation.stable_budget -= spent_tokens

        completed = []
        unused_tokens = max(allocation.available_tokens, 0)
        for name, policy in self._list_policies(_COMPLETION_ORDER):
            selection = yield from policy.complete_selection(selections[name], unused_tokens, limits)
            unused_tokens -= selection.token_count - selections[name].token_count
            completed.append(selection)
        edits, added_texts = build_edits(context, completed)
        return FitPlan(edits, added_texts, completed, is_minimal)

    def _allocate_tokens(self, input_budget: int, reduction: int, is_lossless: bool) -> Allocation:
        budget = self._context.budget
        bounds = resolve_section_bounds(replace(budget, sections={}) if is_lossless else budget, input_budget)
        stable_budget = input_budget - self._framing_tokens
        available_tokens = stable_budget - reduction
        demands: dict[str, Demand] = {}
        for _, policy in self._list_policies(_MEASURING_ORDER):
            policy_demands = policy.measure_demands(available_tokens, bounds)
            available_tokens -= sum(demand.protected_tokens for demand in policy_demands.values())
            demands |= policy_demands
        shares = allocate_tokens(demands, bounds, available_tokens, budget)
        return Allocation(input_budget, bounds, demands, shares, available_tokens, stable_budget)

    def _list_policies(self, groups: Sequence[SectionGroup]) -> list[tuple[str, SectionPolicy]]:
        return [pair for group in groups for pair in self._policies_by_group[group].items()]


@cache
def _import_policy(path: str) -> type[SectionPolicy]:
    module_name, _, class_name = path.partition(":")
    policy_class: type[SectionPolicy] = getattr(import_module(f"windowfit.fitting.sections.{module_name}"), class_name)
    return policy_class


def _has_content(spec: SectionSpec, context: FitContext) -> bool:
    """A section that no option supplies is the conversation, or else the prompt's field of the same name."""
    if spec.option:
        return bool(getattr(context.options, spec.option))
    return spec.group == "turns" or bool(getattr(context.request.prompt, spec.name))


def _count_framing_tokens(context: FitContext) -> int:
    """Return the tokens outside the turns and the tool definitions. One tool brings in the tools' preamble."""
    prompt, counter = context.request.prompt, context.counter
    sample_tools = next(((tool,) for tool in prompt.tools if not tool.is_deferred), prompt.tools[:1])
    size = counter.count_prompt(replace(prompt, messages=[], tools=sample_tools))
    return size.upper - sum(map(counter.count_tool, sample_tools))
