"""The summariser of `windowfit fit --summarize`."""

from contextlib import suppress
from typing import Any

from windowfit import catalog
from windowfit.budget import Budget
from windowfit.cli.endpoint import Endpoint
from windowfit.cli.errors import format_error
from windowfit.cli.terminal import print_warning
from windowfit.errors import WindowfitError
from windowfit.fitting.summaries import Summarizer, SummaryResponse, build_summary_schema
from windowfit.formats import get_format_for_model


def create_endpoint_summarizer(model: str, endpoint_url: str, budget: Budget) -> Summarizer:
    """Return a summariser that calls `model` at `endpoint_url`, in the wire format of the model's provider.

    `budget` supplies the window, tokenizer and prices of a model that is not in the catalogue. Raise InvalidSetting if
    the model's limits cannot be resolved.
    """
    endpoint = Endpoint(endpoint_url)
    model_budget = budget.for_model(model)
    empty_request = get_format_for_model(model).build_empty_request(model)

    def fetch_summary(prompt: str, max_tokens: int, schema: Any) -> SummaryResponse:
        request = empty_request.build_auxiliary_request(model, prompt, max_tokens, schema=schema)
        response, _ = endpoint.fetch_response(request.raw_fields, request.api, model)
        return SummaryResponse.from_parser(response)

    def write_summary(prompt: str, max_tokens: int) -> SummaryResponse:
        if schema := build_summary_schema(model, max_tokens):
            with suppress(WindowfitError):  # Not every server supports structured output.
                return fetch_summary(prompt, max_tokens, schema)
        try:
            return fetch_summary(prompt, max_tokens, schema=None)
        except WindowfitError as error:
            print_warning(format_error(error))  # The report omits server messages, but the user needs the cause.
            raise

    fallback_budget = Budget(window=model_budget.window, tokenizer=model_budget.tokenizer, prices=model_budget.prices)
    summarizer = Summarizer(write_summary, model, None if catalog.lookup(model) else fallback_budget)
    summarizer.resolve_model_limits()  # Validate now, not when the first summary is needed.
    return summarizer
