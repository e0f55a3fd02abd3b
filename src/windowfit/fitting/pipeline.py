"""Fits one request. In every wire format it guarantees:

1. The upper bound of the finished request fits the budget, or `DoesNotFit` is raised.
2. Protected parts arrive whole.
3. The provider accepts the result, if it accepted the original.
4. Each cut is reported, and marked for the model.
5. The argument is not changed, and a request that fits, with nothing to add, comes back equal.
6. The same arguments give the same bytes.
7. Quoted text stays quoted.
8. What is kept does not mislead.
9. With `expand`, each marker has a reference that gives back the omitted text.

A request that is too large is reduced in this order: an output limit above half the window, the sections, the output
limit, the choice of model.
"""

import sys
from dataclasses import replace

from windowfit.budget import Budget
from windowfit.errors import DoesNotFit, InvalidInput, InvalidSetting
from windowfit.fitting.cuts import Cut
from windowfit.fitting.fallback import get_fallback_budget
from windowfit.fitting.fitter import Fitter
from windowfit.fitting.report import Fitted, Report
from windowfit.flow import Flow
from windowfit.formats.base import ParsedRequest
from windowfit.options import FitOptions


def fit_request(request: ParsedRequest, budget: Budget, options: FitOptions) -> Flow[Fitted]:
    """Return the fitted request. The flow yields only if `options` hold a function that calls a model."""
    if budget.for_model(request.model).overflow == "stages":
        raise InvalidSetting(
            'overflow="stages" makes calls, which `fit` never does. Use `wrap`, the proxy or "refuse".'
        )
    try:
        fitted = yield from Fitter(request, budget, options).run()
    except DoesNotFit as error:
        fitted = yield from _fit_fallback_model(request, budget, options, error)
    except RecursionError:
        raise InvalidInput("The request, or an option passed with it, is nested hundreds of levels deep.") from None
    _log_cuts(fitted.report)
    return fitted


def _fit_fallback_model(request: ParsedRequest, budget: Budget, options: FitOptions, error: DoesNotFit) -> Flow[Fitted]:
    """Return the request fitted for the first fallback model that can take it, or raise `error` again."""
    fallback_models = budget.for_model(request.model).fallback_models
    options = replace(options, models=())
    for model in fallback_models:
        reason = f"too small, so {model} is used"
        model_cut = Cut("model", str(request.model), "replaced", error.needed, error.available, reason)
        fitter = Fitter(request.with_model(model), get_fallback_budget(budget, model), options, model_cut)
        try:
            return (yield from fitter.run())
        except DoesNotFit:
            continue
    advice = f"{error.advice} It fits no fallback model either." if fallback_models else error.advice
    raise DoesNotFit(error.needed, error.available, error.parts, advice, error.setting)


def _log_cuts(report: Report) -> None:
    logging = sys.modules.get("logging")  # A program that has not imported it has no handler, and skips the import.
    if logging is None:
        return
    logger = logging.getLogger("windowfit")
    if logger.isEnabledFor(logging.INFO):
        for cut in report.cuts:
            logger.info(
                "%s: %s %r, %d to %d tokens: %s", cut.section, cut.action, cut.place, cut.before, cut.after, cut.reason
            )
