"""Computes what a call would have cost without its cuts, and what it was expected to cost with them."""

from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from typing import NamedTuple

from windowfit.calls.charges import compute_cost
from windowfit.fitting.expected_cost import InputUsage
from windowfit.fitting.report import Report
from windowfit.formats.response import Usage
from windowfit.prices import Prices


class BilledRound(NamedTuple):
    """A round of the client's reply. `prices` are those of the service tier that served it."""

    usage: Usage
    prices: Prices
    has_prompt_cache: bool
    """Whether the server has reported a cache read or write, for this round or an earlier call to its model."""


def compute_uncut_cost(report: Report, rounds: Sequence[BilledRound]) -> Decimal:
    """Return the cost of `rounds`, had each also carried the omitted tokens.

    If the server has a prompt cache, the uncut prefix counts as cached even if the sent one was not, since a cut can be
    the cause of that miss.
    """
    uncut = report.uncut_usage
    omitted_tokens = uncut.tokens - report.expected_usage.tokens
    first_round, *later_rounds = rounds
    tokens = max(first_round.usage.input_tokens + omitted_tokens, 0)
    new_tokens = min(uncut.tokens - uncut.cached_tokens, tokens)
    cached_tokens = tokens - new_tokens if uncut.cached_tokens else min(first_round.usage.cached_tokens, tokens)
    cache_write_tokens = tokens - cached_tokens if uncut.cache_write_tokens else 0
    cost = _compute_round_cost(report, first_round, InputUsage(tokens, cached_tokens, cache_write_tokens))
    for later_round in later_rounds:
        usage = later_round.usage
        cached_tokens = max(usage.cached_tokens + omitted_tokens, 0) if usage.cached_tokens else 0
        tokens = max(usage.input_tokens + omitted_tokens, 0)
        cost += _compute_round_cost(report, later_round, InputUsage(tokens, cached_tokens, usage.cache_write_tokens))
    return cost


def compute_expected_cost(report: Report, rounds: Sequence[BilledRound], is_shadow: bool) -> Decimal:
    """Return the cost of `rounds`, had each been billed for `report.expected_usage`.

    With `is_shadow`, the uncut request was sent. If that missed the cache, the fitted one would have missed it too.
    """
    cost = Decimal(0)
    for billed_round in rounds:
        expected = report.expected_usage
        if is_shadow and not billed_round.usage.cached_tokens:
            expected = _remove_cache_hits(expected)
        cost += _compute_round_cost(report, billed_round, expected)
    return cost


def _remove_cache_hits(usage: InputUsage) -> InputUsage:
    return replace(usage, cached_tokens=0, cache_write_tokens=usage.tokens if usage.cache_write_tokens else 0)


def _compute_round_cost(report: Report, billed_round: BilledRound, input_usage: InputUsage) -> Decimal:
    """Return the cost of `billed_round` with `input_usage` as its input. Cache writes keep their billed TTL."""
    billed = billed_round.usage
    if not billed_round.has_prompt_cache:
        input_usage = InputUsage(input_usage.tokens)
    write_tokens = input_usage.cache_write_tokens
    if billed.cache_write_tokens:
        long_write_tokens = write_tokens * billed.long_cache_write_tokens // billed.cache_write_tokens
    else:
        long_write_tokens = write_tokens if report.billing_terms.has_long_cache_ttl else 0
    usage = replace(
        billed,
        input_tokens=input_usage.tokens,
        cached_tokens=input_usage.cached_tokens,
        cache_write_tokens=write_tokens,
        long_cache_write_tokens=long_write_tokens,
    )
    return compute_cost(billed_round.prices, usage)
