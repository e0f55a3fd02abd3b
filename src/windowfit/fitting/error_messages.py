"""Builds `DoesNotFit` errors that name the cause and the setting to change."""

from windowfit.budget import Budget
from windowfit.errors import DoesNotFit
from windowfit.fitting.limits import Limits

_ALLOW_CUTS_HINT = 'Set overflow="cut"'
_DEFAULT_SECTION_HINT = "Pin fewer messages with `keep`"
_SECTION_HINTS = {
    "question": "Pass long material as `documents`, which can be cut, or shorten the question",
    "instructions": 'Shorten the instructions, or set late_instructions="history" if system messages narrate',
    "documents": "Mark fewer documents as `required`",
    "tools": "Name fewer tools in `tool_choice`, or shorten their definitions",
    "response_format": "Shorten the response schema",
    "facts": "Pass fewer `facts`",
}
_SETTING_HINTS = {
    "window": "use a model with a larger window, or name one in `fallback_models`",
    "input_cap": "use a model that takes more input, or name one in `fallback_models`",
    "max_input": "raise `max_input`",
    "max_cost": "raise `max_cost`",
}


def build_budget_error(
    section_sizes: dict[str, int], needed_tokens: int, limits: Limits, budget: Budget, marker_hint: str
) -> DoesNotFit:
    """Return the error for a request that needs `needed_tokens`, which exceeds the input budget of `limits`."""
    parts = {name: size for name, size in section_sizes.items() if size}
    if budget.overflow == "refuse":
        section_hint = _ALLOW_CUTS_HINT
    else:
        section_hint = _get_section_hint(max(parts, key=parts.__getitem__, default=""), budget)
    if marker_hint and budget.overflow == "cut":
        section_hint = marker_hint
    bounds = limits.get_input_bounds()
    setting = min(bounds, key=bounds.__getitem__)
    return DoesNotFit(needed_tokens, limits.input, parts, f"{section_hint}; or {_SETTING_HINTS[setting]}.", setting)


def _get_section_hint(section: str, budget: Budget) -> str:
    """Return how to reduce the protected content of `section`."""
    if section == "tools" and budget.keep_tools:
        return f"Name fewer tools in `keep_tools` ({', '.join(budget.keep_tools)}), or shorten their definitions"
    if section in ("tool_results", "history") and budget.keep_results:
        return f"Name fewer tools in `keep_results` ({', '.join(budget.keep_results)}), which pins all their results"
    return _SECTION_HINTS.get(section, _DEFAULT_SECTION_HINT)


def build_request_limit_error(setting: str, amount: int, limit: int, budget: Budget) -> DoesNotFit:
    """Return the error for a request whose image count or byte size, `amount`, exceeds the `limit` of `setting`."""
    if budget.overflow == "refuse":
        hint = _ALLOW_CUTS_HINT
    else:
        hint = "Attach fewer or smaller files to the question, the newest result and the pinned messages"
    advice = f"{hint}; or raise `{setting}`, if the provider accepts more."
    return DoesNotFit(amount, limit, {"request": amount}, advice, setting)


def build_section_error(section: str, size: int, max_tokens: int) -> DoesNotFit:
    """Return the error for a section that exceeds its `max` and may not be cut."""
    return DoesNotFit(size, max_tokens, {section: size}, f"{_ALLOW_CUTS_HINT}, or raise sections.{section}.max.")
