"""Divides the input budget among the sections."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from windowfit.budget import Budget
from windowfit.errors import InvalidSetting
from windowfit.section_specs import DEFAULT_CUT_ORDER, SECTION_SPECS

UNLIMITED_TOKENS = 1 << 40
_STEPS_PER_BUDGET = 10
_DEFAULT_MIN_SHARES = {spec.name: spec.default_min_share for spec in SECTION_SPECS}
_VARIABLE_SECTIONS = tuple(spec.name for spec in SECTION_SPECS if spec.group == "variable")


@dataclass(slots=True)
class Demand:
    """What one section asks for, in tokens."""

    requested_tokens: int = 0
    required_tokens: int = 0
    """The part of `requested_tokens` that cannot be cut."""
    protected_tokens: int = 0
    """Deducted before the allocation. They are not part of `requested_tokens`, and count toward no `min` or `max`."""
    max_requested_tokens: int | None = None
    """The most that the section can request for any question, if it has such a limit."""


class SectionBounds(NamedTuple):
    min_tokens: int
    max_tokens: int | None


@dataclass(slots=True)
class Allocation:
    """The result of the allocation, and the tokens that the sections selected so far have left.

    Only the planner changes it.
    """

    input_budget: int
    bounds: Mapping[str, SectionBounds]
    demands: Mapping[str, Demand]
    shares: dict[str, int]
    available_tokens: int
    """What neither the protected content nor an earlier selection uses."""
    stable_budget: int
    """The input budget less the framing and the prefix. It does not depend on the newest turns."""

    @property
    def step_tokens(self) -> int:
        """The unit to which a share is rounded where a small change must not move the cached prefix."""
        return max(self.input_budget // _STEPS_PER_BUDGET, 1)

    @property
    def variable_shares(self) -> dict[str, int]:
        return {name: self.shares[name] for name in _VARIABLE_SECTIONS if name in self.shares}


def resolve_section_bounds(budget: Budget, input_budget: int) -> dict[str, SectionBounds]:
    """Return each section's `min` and `max` in tokens. Raise `InvalidSetting` if the minimums exceed `input_budget`."""
    bounds = {}
    explicit_minimums = {}
    for name in DEFAULT_CUT_ORDER:
        section = budget.sections.get(name)
        min_tokens, max_tokens = section.resolve_bounds(input_budget) if section else (None, None)
        if min_tokens is None:
            min_tokens = int(input_budget * _DEFAULT_MIN_SHARES[name])
        elif min_tokens:
            explicit_minimums[name] = min_tokens
        bounds[name] = SectionBounds(_apply_maximum(min_tokens, max_tokens), max_tokens)
    if input_budget and sum(explicit_minimums.values()) > input_budget:
        settings = ", ".join(f"sections.{name}.min is {tokens:,}" for name, tokens in explicit_minimums.items())
        raise InvalidSetting(
            f"The minimums add up to more than the input budget of {input_budget:,}: {settings}. Lower one."
        )
    return bounds


def allocate_tokens(
    demands: Mapping[str, Demand], bounds: Mapping[str, SectionBounds], available_tokens: int, budget: Budget
) -> dict[str, int]:
    """Return each section's share of `available_tokens`.

    Once the cached prefix has to be cut, the variable sections reserve their minimums even if they request less, so
    that their sizes never move the cut.
    """
    demands = {name: demand for name, demand in demands.items() if name in bounds}
    shares = _cut_in_order(demands, bounds, available_tokens, budget.cut_order)
    variable_sections = demands.keys() & _VARIABLE_SECTIONS
    if not (budget.cache and variable_sections):
        return shares
    uncut_shares = _cut_in_order(demands, bounds, UNLIMITED_TOKENS, budget.cut_order)
    if all(shares[name] == uncut_shares[name] for name in demands.keys() - variable_sections):
        return shares
    for name in variable_sections:
        demand = demands[name]
        reserved_tokens = min(bounds[name].min_tokens, demand.max_requested_tokens or available_tokens)
        demands[name] = replace(demand, requested_tokens=max(demand.requested_tokens, reserved_tokens))
    return _cut_in_order(demands, bounds, available_tokens, budget.cut_order)


def extend_variable_shares(allocation: Allocation, cut_order: Sequence[str], keeps_stable: bool) -> dict[str, int]:
    """Return the variable shares, extended by what the turns left unused. The section that is cut last gains first.

    With `keeps_stable`, a share that is cut anyway moves in whole steps. In a tool loop, each change to it would make
    the provider bill the loop again.
    """
    reserved_shares = allocation.variable_shares
    shares = {name: min(share, allocation.demands[name].requested_tokens) for name, share in reserved_shares.items()}
    for name in sorted(shares, key=cut_order.index, reverse=True):
        min_tokens, max_tokens = allocation.bounds[name]
        requested_tokens = allocation.demands[name].requested_tokens
        unused_tokens = max(allocation.available_tokens - sum(shares.values()), 0)
        share = min(shares[name] + unused_tokens, requested_tokens)
        if keeps_stable and min_tokens < share < requested_tokens:
            reserved_tokens = reserved_shares[name]
            share = max(reserved_tokens - reserved_tokens % allocation.step_tokens, min(min_tokens, reserved_tokens))
        shares[name] = _apply_maximum(share, max_tokens)
    return shares


def _cut_in_order(
    demands: Mapping[str, Demand],
    bounds: Mapping[str, SectionBounds],
    available_tokens: int,
    cut_order: Collection[str],
) -> dict[str, int]:
    """Cut each section in order down to its `min`, and then each in order down to what it requires."""
    shares = {
        name: max(demand.required_tokens, _apply_maximum(demand.requested_tokens, bounds[name].max_tokens))
        for name, demand in demands.items()
    }
    excess = sum(shares.values()) - available_tokens
    for respects_minimum in (True, False):
        for name in cut_order:
            if name in demands and excess > 0:
                lowest_share = max(demands[name].required_tokens, bounds[name].min_tokens if respects_minimum else 0)
                reduction = max(min(excess, shares[name] - lowest_share), 0)
                shares[name] -= reduction
                excess -= reduction
    return shares


def _apply_maximum(tokens: int, max_tokens: int | None) -> int:
    return tokens if max_tokens is None else min(tokens, max_tokens)
