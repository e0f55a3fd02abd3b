"""Applies quotas to the caller's own summariser, whose requests are not rounds of the call."""

from dataclasses import replace
from functools import partial
from typing import Any

from windowfit.calls.context import CallContext
from windowfit.calls.quota_limiter import SUMMARY_RESERVATION, QuotaAmount, QuotaLimiter
from windowfit.fitting.summaries.summarizer import Summarizer, SummaryResponse, call_function
from windowfit.fitting.summaries.writer import get_http_status
from windowfit.flow import Flow, run_with_variable
from windowfit.formats import DEFAULT_FORMAT
from windowfit.messages import Message, Prompt


def create_metered_summarizer(context: CallContext, limiter: QuotaLimiter, summarize: Any) -> Summarizer:
    """Return `summarize` with a reservation around each request. Without a model, it has the prices of the call's."""
    summarizer = summarize if isinstance(summarize, Summarizer) else Summarizer(summarize)
    priced_summarizer = summarizer
    if not summarizer.budget and summarizer.model in (None, context.model):
        priced_summarizer = Summarizer(summarizer.write, context.model, context.get_calibrated_budget(context.model))
    return replace(summarizer, write=partial(_request_summary, limiter, priced_summarizer))


def _request_summary(limiter: QuotaLimiter, summarizer: Summarizer, prompt: str, max_tokens: int) -> Flow[Any]:
    limits, counter = summarizer.resolve_model_limits()

    def build_amount(input_tokens: int, output_tokens: int) -> QuotaAmount:
        cost = limits.prices.cost(input_tokens, output_tokens) if limits.prices else None
        return QuotaAmount(input_tokens + output_tokens, cost)

    input_tokens = counter.count_prompt(Prompt(DEFAULT_FORMAT.name, [Message("user", (prompt,))])).upper
    worst_case = build_amount(input_tokens, max_tokens)
    reservation = limiter.create_reservation(summarizer.model, limits.prices)
    billed_amount = None
    try:
        yield from limiter.reserve_amount(reservation, worst_case)
        billed_amount = worst_case  # This stands after a timeout or a cancellation, which the provider may still bill.
        summary_flow = call_function(summarizer, prompt, max_tokens)
        result = yield from run_with_variable(summary_flow, SUMMARY_RESERVATION, reservation)
        response = result if isinstance(result, SummaryResponse) else SummaryResponse(str(result or ""))
        output_tokens = response.output_tokens or counter.count_upper_bound(response.text)
        billed_amount = build_amount(response.input_tokens or input_tokens, output_tokens)
        return result
    except Exception as error:
        if get_http_status(error):
            billed_amount = None
        raise
    finally:
        reservation.settle_amount(billed_amount)
