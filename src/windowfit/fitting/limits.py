"""Resolves a budget and a model into numbers: the input budget and the output reserve."""

from dataclasses import dataclass, replace
from decimal import Decimal
from typing import NamedTuple

from windowfit import catalog
from windowfit.budget import Budget
from windowfit.errors import InvalidSetting
from windowfit.formats.base import ParsedRequest
from windowfit.messages import has_audio
from windowfit.prices import BillingTerms, Prices

_THINKING_TOKENS = 4000
"""Added to a tier for a model that reasons, since its reasoning counts toward the same limit."""
_DEFAULT_MIN_OUTPUT_TOKENS = 256
_SUMMARY_COST_SHARE = Decimal("0.25")


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """The limits of one call to one model. A limit that does not apply, or is unknown, is None."""

    model: str | None
    window: int | None
    margin: int
    input_cap: int | None
    max_input: int | None
    max_cost: Decimal | None
    prices: Prices | None
    output: int
    """The tokens reserved for the reply."""
    min_output: int
    max_output: int | None
    writes_output: bool
    """Whether the request must state `output` as its limit."""
    choices: int
    billing_terms: BillingTerms
    summary_allowance: Decimal | None = None
    """The part of the budget's `max_cost` that is reserved for a summariser. It is not part of `max_cost` here."""

    @property
    def input(self) -> int:
        """The input budget."""
        return max(min(self.get_input_bounds().values()), 0)

    def get_input_bounds(self) -> dict[str, int]:
        """Return each limit on the input tokens, by the name of its setting."""
        bounds = {}
        if self.window is not None:
            bounds["window"] = self.window - self.output - self.margin
        if self.input_cap is not None:
            bounds["input_cap"] = self.input_cap - self.margin
        if self.max_input is not None:
            bounds["max_input"] = self.max_input
        if self.max_cost is not None and self.prices:
            prices = self.prices.get_worst_case(self.billing_terms)
            bounds["max_cost"] = prices.input_within(self.max_cost, self.output * self.choices)
        return bounds

    def limit_output_to_half_window(self) -> Limits:
        """Return these limits with at most half the window for output. Some clients request all of it."""
        if self.window is None or self.output <= self.window // 2:
            return self
        return replace(self, output=max(self.window // 2, self.min_output))

    def lower_output_for(self, input_tokens: int) -> Limits:
        """Return these limits with the highest output, at least `min_output`, that leaves `input_tokens` of input."""
        low, high = self.min_output, self.output
        while low < high:
            middle = (low + high + 1) // 2
            if replace(self, output=middle).input >= input_tokens:
                low = middle
            else:
                high = middle - 1
        return replace(self, output=low)

    def get_worst_cost(self, input_tokens: int) -> Decimal | None:
        """Return the most that a call with `input_tokens` can cost, or None if that is unknown."""
        output_tokens = self.get_longest_reply(input_tokens)
        if not self.prices or output_tokens is None:
            return None
        return self.prices.get_worst_case(self.billing_terms).cost(input_tokens, output_tokens * self.choices)

    def get_longest_reply(self, input_tokens: int) -> int | None:
        """With no limit in the request, a reply can run to the model's cap or to the end of the window."""
        if self.writes_output:
            return self.output
        limits = [self.max_output, self.window - input_tokens if self.window else None]
        return min((limit for limit in limits if limit is not None), default=None)


class _OutputLimits(NamedTuple):
    reserve: int
    minimum: int
    maximum: int | None
    is_written: bool


def resolve_limits(request: ParsedRequest, budget: Budget, has_summarizer: bool = False) -> Limits:
    """Return the limits of the request's model. A setting of `budget` overrides the catalogue."""
    name = request.model
    budget = budget.for_model(name)
    model = catalog.lookup(name) if name else None
    window = budget.window or (model.window if model else None)
    window = min(filter(None, (window, request.requested_window)), default=None)
    input_cap = budget.input_cap or (model.input_cap if model else None)
    prices = budget.prices or (model.prices if model else None)
    if budget.max_cost is not None and not prices:
        raise InvalidSetting(f"max_cost needs the prices of {name or 'the model'}. Set `prices`, such as (2.5, 10).")
    if not (window or input_cap or budget.max_input or budget.max_cost):
        if name:
            raise InvalidSetting(f"The window of {name!r} is unknown. Set `window` or `max_input`.")
        raise InvalidSetting("The request names no model. Set `window` or `max_input`, or give `model`.")
    if window and budget.margin >= window:
        raise InvalidSetting(f"margin ({budget.margin:,}) leaves nothing of a window of {window:,}. Lower it.")

    output = _resolve_output(request, budget, model, window)
    max_cost = None if budget.max_cost is None else Decimal(budget.max_cost)
    summary_allowance = None
    if max_cost and has_summarizer:
        # The share is reserved on every turn, so that the cut does not move on the turns that write a summary.
        summary_allowance = max_cost * _SUMMARY_COST_SHARE
        max_cost -= summary_allowance
    return Limits(
        model=name,
        window=window,
        margin=budget.margin,
        input_cap=input_cap,
        max_input=budget.max_input,
        max_cost=max_cost,
        prices=prices,
        output=output.reserve,
        min_output=output.minimum,
        max_output=output.maximum,
        writes_output=output.is_written,
        choices=request.prompt.choice_count,
        billing_terms=_resolve_billing_terms(request, prices),
        summary_allowance=summary_allowance,
    )


def _resolve_billing_terms(request: ParsedRequest, prices: Prices | None) -> BillingTerms:
    if prices is None:
        return BillingTerms()
    terms = request.get_billing_terms()
    return replace(terms, has_audio_input=True) if prices.audio_input and has_audio(request.prompt) else terms


def _resolve_output(
    request: ParsedRequest, budget: Budget, model: catalog.Model | None, window: int | None
) -> _OutputLimits:
    prompt = request.prompt
    section = budget.sections.get("output")
    section_min, section_max = section.resolve_bounds(window or 0) if section else (None, None)
    model_cap = budget.output_cap or (model.output_cap if model else None)
    maximum = min(filter(None, (section_max, model_cap)), default=None)
    if prompt.output_limit is None:
        output = budget.output or "chat"
        if isinstance(output, str):
            is_reasoning = prompt.is_thinking_enabled or (model is not None and model.reasons)
            output = budget.get_tier_limit(output) + (
                prompt.thinking_budget or (_THINKING_TOKENS if is_reasoning else 0)
            )
        reserve = max(output, section_min or 0)
        reserve = min(reserve, maximum or reserve)
    else:  # The catalogue's cap may lag behind the provider's, so it does not lower the request's own limit.
        reserve = min([prompt.output_limit, *filter(None, (section_max, budget.output_cap))])
    preferred_minimum = _DEFAULT_MIN_OUTPUT_TOKENS if section_min is None else section_min
    minimum = min(reserve, max(preferred_minimum, request.min_output_tokens))
    if window and not section_min:
        minimum = min(minimum, max(window // 2, request.min_output_tokens))
    is_written = any(value is not None for value in (prompt.output_limit, budget.output, budget.max_cost, section_max))
    return _OutputLimits(reserve, minimum, maximum, is_written)
