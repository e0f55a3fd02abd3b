"""Estimates what the input of a request costs with prompt caching, as it is sent and as it would be without cuts.

Both estimates assume that the previous turn of the conversation is in the provider's cache.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from decimal import Decimal

from windowfit.counting import TokenCounter
from windowfit.fitting.cache_plan import MIN_CACHED_TOKENS
from windowfit.formats.base import ParsedRequest
from windowfit.messages import Prompt
from windowfit.model_names import is_claude
from windowfit.prices import Prices

_QUESTION_SECTIONS = ("documents", "lore", "facts")
"""The sections that the options supply, and that are inserted at the question."""
_FIXED_SECTIONS = ("tools", "instructions", "response_format")


@dataclass(frozen=True, slots=True)
class InputUsage:
    """The input tokens of one request. `tokens` includes the other two."""

    tokens: int
    cached_tokens: int = 0
    cache_write_tokens: int = 0

    def compute_cost(self, prices: Prices, output_tokens: int = 0) -> Decimal:
        return prices.cost(self.tokens, output_tokens, self.cached_tokens, self.cache_write_tokens)


def estimate_uncut_usage(request: ParsedRequest, counter: TokenCounter, sections: Mapping[str, int]) -> InputUsage:
    """Return the usage of the whole `request`. `sections` has its sizes, with all content that the options supplied."""
    if not request.uses_prompt_cache():
        return InputUsage(sum(sections.values()))
    messages = request.prompt.messages
    new_tokens = _count_new_tokens(request.prompt, counter)
    if messages and messages[-1].role != "tool":
        new_tokens += sum(sections.get(name, 0) for name in _QUESTION_SECTIONS)
    return _split_tokens(request, sum(sections.values()), new_tokens)


def estimate_sent_usage(
    request: ParsedRequest,
    sent: Prompt,
    sections: Mapping[str, int],
    counter: TokenCounter,
    is_history_stable: bool,
    has_added_breakpoints: bool,
) -> InputUsage:
    """Return the usage of `sent`, which is the fitted `request` and has the sizes in `sections`."""
    tokens = sum(sections.values())
    if not (has_added_breakpoints or request.uses_prompt_cache()):
        return InputUsage(tokens)
    if is_history_stable:
        return _split_tokens(request, tokens, _count_new_tokens(sent, counter))
    return _split_tokens(request, tokens, tokens - sum(sections.get(name, 0) for name in _FIXED_SECTIONS))


def _count_new_tokens(prompt: Prompt, counter: TokenCounter) -> int:
    """Return the tokens that the previous request did not have: the latest reply and everything after it."""
    messages = prompt.messages
    start = len(messages)
    while start and messages[start - 1].role != "assistant":
        start -= 1
    while start and messages[start - 1].role == "assistant":
        start -= 1
    return counter.count_prompt(
        replace(prompt, messages=messages[start:], instructions=(), tools=(), schema=None, extra_parts=())
    ).tokens


def _split_tokens(request: ParsedRequest, tokens: int, new_tokens: int) -> InputUsage:
    if tokens < MIN_CACHED_TOKENS:
        return InputUsage(tokens)
    cached_tokens = tokens - new_tokens
    is_first_turn = all(message.role != "assistant" for message in request.prompt.messages)
    if is_first_turn or cached_tokens < MIN_CACHED_TOKENS:
        cached_tokens = 0
    bills_writes = request.format.bills_cache_writes or request.has_implicit_breakpoint or is_claude(request.model)
    return InputUsage(tokens, cached_tokens, tokens - cached_tokens if bills_writes else 0)
