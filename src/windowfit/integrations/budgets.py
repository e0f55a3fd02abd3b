"""Adapts a budget to a host tool, which chooses the model and runs the model's tool calls itself."""

from dataclasses import replace

from windowfit import catalog
from windowfit.budget import Budget
from windowfit.errors import InvalidSetting


def validate_host_budget(budget: Budget | None) -> Budget:
    """Return `budget`, or the default. Raise `InvalidSetting` if it has quotas, which would not be enforced."""
    if budget and budget.quotas:
        raise InvalidSetting(
            "Budget.quotas cannot be enforced by a callback or middleware, which does not see the billed usage. "
            "Use `wrap` or the proxy, or remove the quotas."
        )
    return budget or Budget()


def resolve_host_budget(budget: Budget, model: str | None, max_input_tokens: object) -> Budget:
    """Return the budget of `model`. The host's `max_input_tokens` applies if no other source has the model's window."""
    budget = replace(budget.for_model(model), models={}, fallback_models=(), expand=False)
    is_window_known = budget.window or budget.input_cap or (model and catalog.lookup(model))
    if not is_window_known and isinstance(max_input_tokens, int) and max_input_tokens > 0:
        return replace(budget, window=max_input_tokens)
    return budget
