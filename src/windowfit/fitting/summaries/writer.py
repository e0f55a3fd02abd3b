"""Sends summary requests within the summariser's window and the cost allowance, and records their usage."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

from windowfit import catalog
from windowfit.counting import TokenCounter
from windowfit.errors import InvalidSetting
from windowfit.fitting.limits import Limits
from windowfit.fitting.summaries.prompt import JSON_OVERHEAD_TOKENS, UnusableSummary, build_prompt, parse_summary
from windowfit.fitting.summaries.summarizer import Summarizer, SummaryResponse, call_function, get_reasoning_allowance
from windowfit.fitting.summaries.summary import SummaryContent
from windowfit.fitting.text.chunking import truncate_middle
from windowfit.flow import Flow
from windowfit.formats import DEFAULT_FORMAT
from windowfit.messages import Message, Prompt
from windowfit.prices import BillingTerms

_logger = logging.getLogger("windowfit")

_MAX_SUMMARY_TOKENS = 1000
_SUMMARY_WINDOW_DIVISOR = 8
_DEFAULT_WINDOW_TOKENS = _SUMMARY_WINDOW_DIVISOR * _MAX_SUMMARY_TOKENS
_REASONING_OUTPUT_DIVISOR = 4
"""Under a cost limit, the summary of a reasoning model gets the affordable output divided by this."""
_PRICE_UNIT_TOKENS = 1000
_MIN_PENDING_REQUEST_TOKENS = 20
_CUT_OFF_SHARE = 0.97
"""A plain string has no stop reason. It is assumed to be cut off if it reaches this share of the output limit."""


class SummaryWriter:
    """Requests summaries of at most `max_tokens` from `summarize`, for a total cost of at most `max_cost`.

    `counter` and `limits` are those of the fitted request. They apply unless the summariser has its own.
    """

    def __init__(
        self,
        summarize: Any,
        *,
        max_tokens: int,
        counter: TokenCounter,
        limits: Limits,
        max_cost: Decimal | None,
        pending_request: str,
    ) -> None:
        self._summarizer = summarize if isinstance(summarize, Summarizer) else Summarizer(summarize)
        if self._summarizer.budget or self._summarizer.model not in (None, limits.model):
            limits, counter = self._summarizer.resolve_model_limits()
        elif limits.window or limits.input_cap:
            limits = replace(limits, max_input=None)  # `max_input` limits the conversation, not the model.
        if max_cost is not None and not limits.prices:
            raise InvalidSetting("max_cost needs the summariser's prices. Give it a Budget with `prices`.")
        self.counter = counter
        self._max_cost = max_cost

        known_window = limits.window or limits.input_cap or limits.max_input
        window = known_window or _DEFAULT_WINDOW_TOKENS
        self.summary_tokens = min(max_tokens, _MAX_SUMMARY_TOKENS, window // _SUMMARY_WINDOW_DIVISOR)
        """The size of the summary that is requested."""
        reasoning_tokens = get_reasoning_allowance(limits.model, window)
        if max_cost is not None and limits.prices and limits.prices.output:
            output_cost = max_cost / 2  # The other half pays for the input.
            affordable_tokens = int(output_cost / limits.prices.cost(0, _PRICE_UNIT_TOKENS) * _PRICE_UNIT_TOKENS)
            affordable_tokens -= JSON_OVERHEAD_TOKENS
            divisor = _REASONING_OUTPUT_DIVISOR if reasoning_tokens else 1
            self.summary_tokens = min(self.summary_tokens, affordable_tokens // divisor)
            reasoning_tokens = min(reasoning_tokens, affordable_tokens - self.summary_tokens)
        output_limit = self.summary_tokens + JSON_OVERHEAD_TOKENS + reasoning_tokens
        model_info = catalog.lookup(limits.model) if limits.model else None
        if model_info and model_info.output_cap:
            output_limit = min(output_limit, model_info.output_cap)
        self._limits = replace(
            limits, output=output_limit, choices=1, max_cost=None, window=limits.window if known_window else window
        )
        self._pending_request = truncate_middle(
            pending_request, max(self.summary_tokens, _MIN_PENDING_REQUEST_TOKENS), counter.count_upper_bound
        )
        self.input_tokens = 0
        self.output_tokens = 0
        self.cost: Decimal | None = Decimal(0)
        """The cost so far, or None if the prices are unknown."""

    @property
    def reserved_tokens(self) -> int:
        """The tokens to reserve in a prompt for a previous summary, which can exceed its requested size."""
        return 2 * self.summary_tokens

    def count_available_tokens(self, previous: SummaryContent | None = None) -> int:
        """Return the tokens of conversation that fit in one request, along with `previous`."""
        return self._limits.input - self._count_request(self._build_prompt(previous, ()))

    def count_affordable_tokens(self, previous: SummaryContent | None) -> int:
        """Return `count_available_tokens(previous)`, reduced to what the rest of `max_cost` pays for."""
        available_tokens = self.count_available_tokens(previous)
        if self._max_cost is None:
            return available_tokens
        cost_limits = replace(self._limits, max_cost=self._max_cost - (self.cost or 0), billing_terms=BillingTerms())
        return available_tokens - (self._limits.input - cost_limits.input)

    def can_afford(self, conversation_tokens: int, request_count: int) -> bool:
        """Return whether `max_cost` pays for sending `conversation_tokens` in `request_count` requests."""
        prices = self._limits.prices
        if self._max_cost is None or not prices:
            return True
        overhead_tokens = self._limits.input - self.count_available_tokens() + self.reserved_tokens
        request_cost = prices.cost(conversation_tokens // request_count + overhead_tokens, self._limits.output)
        return request_count * request_cost <= self._max_cost

    def write_summary(self, previous: SummaryContent | None, lines: Sequence[str]) -> Flow[SummaryContent]:
        """Return `previous` extended with `lines`. Raise `UnusableSummary` if the request or the response is no use."""
        prompt = self._build_prompt(previous, lines)
        input_tokens = self._count_request(prompt)
        conversation_tokens = input_tokens - self._count_request(self._build_prompt(previous, ()))
        if conversation_tokens > self.count_affordable_tokens(previous):
            if input_tokens > self._limits.input:
                raise UnusableSummary("its request does not fit")
            raise UnusableSummary("max_cost leaves too little for it")
        response = yield from self._send_request(prompt, input_tokens)
        self._record_usage(
            response.input_tokens or input_tokens,
            response.output_tokens or self.counter.count_upper_bound(response.text),
        )
        if not response.is_complete:
            if response.text.strip():
                raise UnusableSummary("it was cut off or too long")
            raise UnusableSummary("it ended before it said anything")
        return parse_summary(response.text, prompt, self._limits.output)

    def _send_request(self, prompt: str, input_tokens: int) -> Flow[SummaryResponse]:
        output_limit = self._limits.output
        try:
            result = yield from call_function(self._summarizer, prompt, output_limit)
        except Exception as error:
            _logger.debug("The summariser failed.", exc_info=True)
            # The error's message is not reported, because it may contain the prompt or an API key.
            reason = f"the summariser raised {type(error).__name__}"
            if status := get_http_status(error):
                reason += f" ({status})"
            else:  # After a timeout, for example, the provider may still bill the request.
                self._record_usage(input_tokens, output_limit)
            raise UnusableSummary(reason) from None
        if isinstance(result, SummaryResponse):
            return result
        if result is not None and not isinstance(result, str):
            raise InvalidSetting(f"`summarize` must return the reply's text; got {type(result).__name__}.")
        text = result or ""
        return SummaryResponse(text, is_complete=self.counter.count_estimate(text) < _CUT_OFF_SHARE * output_limit)

    def _build_prompt(self, previous: SummaryContent | None, lines: Sequence[str]) -> str:
        return build_prompt(previous, lines, self.summary_tokens, self._pending_request)

    def _count_request(self, prompt: str) -> int:
        return self.counter.count_prompt(Prompt(DEFAULT_FORMAT.name, [Message("user", (prompt,))])).upper

    def _record_usage(self, input_tokens: int, output_tokens: int) -> None:
        self.input_tokens += input_tokens
        self.output_tokens += output_tokens
        prices = self._limits.prices
        self.cost = (self.cost or 0) + prices.cost(input_tokens, output_tokens) if prices else None


def get_http_status(error: Exception) -> int | None:
    """Return the HTTP status of an SDK's `error`, or None if the request got no response."""
    for attribute in ("status_code", "code", "status"):
        status = getattr(error, attribute, None)
        if isinstance(status, int):
            return status
    return None
