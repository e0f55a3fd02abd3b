"""The library's entry points: `fit`, `afit` and `count`."""

from collections.abc import Mapping
from typing import Any, Unpack

from windowfit import validation
from windowfit.budget import Budget
from windowfit.counting import Size, get_token_counter
from windowfit.errors import InvalidSetting, suggest_name
from windowfit.fitting.report import Fitted
from windowfit.flow import Flow, arun_flow, run_flow
from windowfit.messages import DEFAULT_API
from windowfit.options import FitKeywords, FitOptions

_DEFAULT_BUDGET = Budget()


def fit(request: Mapping[str, Any], budget: Budget | None = None, **options: Unpack[FitKeywords]) -> Fitted:
    """Return `request` within `budget`, with a report of what was cut. Raise `DoesNotFit` if that is impossible."""
    return run_flow(_start_fit(request, budget, dict(options)))


async def afit(request: Mapping[str, Any], budget: Budget | None = None, **options: Unpack[FitKeywords]) -> Fitted:
    """Like `fit`, but the summariser and the lore's model function may be async."""
    return await arun_flow(_start_fit(request, budget, dict(options)))


def count(
    request: Mapping[str, Any] | str, budget: Budget | None = None, *, api: str | None = None, model: str | None = None
) -> Size:
    """Return the input tokens of a request or of a text. Of `budget`, only `tokenizer` is used."""
    budget = _validate_budget(budget)
    if isinstance(request, str):
        return get_token_counter(model, DEFAULT_API, budget.for_model(model).tokenizer).count_text(request)
    from windowfit.formats import parse_request  # A program that counts only texts does not import it.

    parsed = parse_request(request, api, model)
    counter = get_token_counter(parsed.model, parsed.api, budget.for_model(parsed.model).tokenizer)
    return counter.count_prompt(parsed.prompt)


def _start_fit(request: Mapping[str, Any], budget: Budget | None, keywords: dict[str, Any]) -> Flow[Fitted]:
    from windowfit.fitting.pipeline import fit_request  # A program that only counts does not import it.
    from windowfit.formats import parse_request

    known_names = FitKeywords.__optional_keys__
    for name in keywords.keys() - known_names:
        hint = f"Pass Budget({name}=...)." if name in vars(_DEFAULT_BUDGET) else suggest_name(name, sorted(known_names))
        raise InvalidSetting(f"`fit` has no argument {name!r}. {hint}")
    api = keywords.pop("api", None)
    model = keywords.pop("model", None)
    models = () if model is None else validation.validate_names("model", model)
    options = FitOptions(**keywords, models=models if len(models) > 1 else ())
    return fit_request(parse_request(request, api, models[0] if models else None), _validate_budget(budget), options)


def _validate_budget(budget: object) -> Budget:
    if not isinstance(budget, Budget | None):
        raise InvalidSetting(f"The budget must be a Budget, such as Budget(max_input=4000); got {budget!r:.60}.")
    return budget or _DEFAULT_BUDGET
