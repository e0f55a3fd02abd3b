"""Chooses how a call under quotas is sent: unchanged, with an output limit, or with a smaller budget or model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from windowfit import catalog
from windowfit.calls.context import CallContext
from windowfit.calls.errors import QuotaExceeded, QuotaUnavailable
from windowfit.calls.http import remove_body_headers
from windowfit.calls.overrides import apply_overrides
from windowfit.errors import DoesNotFit
from windowfit.fitting.fallback import get_fallback_budget
from windowfit.flow import Flow
from windowfit.formats import match_route
from windowfit.formats.base import ParsedRequest
from windowfit.formats.json_fields import encode_json
from windowfit.prices import Prices
from windowfit.quotas import Quota

_DEFAULT_OUTPUT_TIER = "chat"


class _Variant(NamedTuple):
    context: CallContext
    request: ParsedRequest
    changed_settings: tuple[str, ...] = ()


def send_within_quotas[T](
    context: CallContext, request: ParsedRequest, send_request: Callable[[CallContext, ParsedRequest], Flow[T]]
) -> Flow[T]:
    """Return the result of `send_request` for the first variant of the call that the quotas accept.

    If they accept none, raise the `QuotaExceeded` of the last, which is the cheapest.
    """
    limiter = context.ledger.quota_limiter
    if limiter is None:
        return (yield from send_request(context, request))
    original = _Variant(context, request)
    if active_quotas := (yield from limiter.find_step_down_quotas()):
        # The original request is only for a call whose protected content exceeds the smaller budget.
        first_variant = yield from context.run_computation(partial(_apply_step_downs, original, active_quotas))
        if first_variant.changed_settings:
            try:
                return (yield from _send_first_accepted(first_variant, send_request))
            except DoesNotFit:
                pass
    try:
        return (yield from _send_first_accepted(original, send_request))
    except QuotaUnavailable:
        raise
    except QuotaExceeded as error:
        quotas = [limiter.refusing_quota] if limiter.refusing_quota else []
        last_variant = yield from context.run_computation(partial(_apply_step_downs, original, quotas))
        if not last_variant.changed_settings:
            raise
        try:
            return (yield from _send_first_accepted(last_variant, send_request))
        except DoesNotFit:
            raise error from None


def _send_first_accepted[T](
    variant: _Variant, send_request: Callable[[CallContext, ParsedRequest], Flow[T]]
) -> Flow[T]:
    """Send `variant`. If it has no output limit and the model's longest reply is refused, send it with a limit."""
    context, request, changed_settings = variant
    try:
        result = yield from send_request(context, request)
    except QuotaExceeded as error:
        fitted = context.recorder.fitted
        if isinstance(error, QuotaUnavailable) or fitted is None or fitted.report.output_limit is not None:
            raise
        context = _override_budget(context, {"output": _DEFAULT_OUTPUT_TIER})
        changed_settings = (*changed_settings, "output")
        result = yield from send_request(context, request)
    if changed_settings:
        context.recorder.mark_step_down(changed_settings)
    return result


def _apply_step_downs(variant: _Variant, quotas: Sequence[Quota]) -> _Variant:
    """Return `variant` with the cheapest model and the lowest `max_input` of the step-downs of `quotas`."""
    context, request, _ = variant
    step_downs = [quota.step_down for quota in quotas if quota.step_down]
    changed_settings = []
    for step_down in step_downs:
        if step_down.model and _is_cheaper_model(context, step_down.model):
            context, request = _replace_model(context, request, step_down.model)
            changed_settings = ["model"]
    max_input = min((step_down.max_input for step_down in step_downs if step_down.max_input), default=None)
    if max_input and (context.budget.max_input is None or max_input < context.budget.max_input):
        # Reading in stages would cost more than the original request.
        overflow = "refuse" if context.budget.overflow == "stages" else context.budget.overflow
        context = _override_budget(context, {"max_input": max_input, "overflow": overflow})
        changed_settings.append("max_input")
    return _Variant(context, request, tuple(changed_settings))


def _override_budget(context: CallContext, overrides: dict[str, object]) -> CallContext:
    budget = apply_overrides(context.options.budget, overrides)
    return replace(context, options=replace(context.options, budget=budget), budget=budget.for_model(context.model))


def _is_cheaper_model(context: CallContext, model: str) -> bool:
    """Return whether `model` is cheaper than the call's. Without comparable prices, the setting is trusted."""
    if model == context.model:
        return False
    current_prices = _find_prices(context, context.model)
    prices = _find_prices(context, model)
    if not (prices and current_prices and prices.currency == current_prices.currency):
        return True
    return prices.input + prices.output < current_prices.input + current_prices.output


def _find_prices(context: CallContext, model: str | None) -> Prices | None:
    catalog_entry = catalog.lookup(model) if model else None
    return context.get_configured_budget(model).prices or (catalog_entry.prices if catalog_entry else None)


def _replace_model(context: CallContext, request: ParsedRequest, model: str) -> tuple[CallContext, ParsedRequest]:
    """Return the context and the request of the same call, as if the client had named `model`."""
    fields = request.raw_fields | {"model": model} if "model" in request.raw_fields else request.raw_fields
    http_request = replace(
        context.http_request,
        target=context.route.replace_model(context.http_request.target, model),
        headers=remove_body_headers(context.http_request.headers),
        body=encode_json(fields),
    )
    budget = get_fallback_budget(context.options.budget, model)
    context = replace(
        context,
        http_request=http_request,
        route=match_route(http_request.method, http_request.target) or context.route,
        options=replace(context.options, budget=budget),
        model=model,
        budget=budget.for_model(model),
    )
    return context, request.format.parse_request(fields, model)
