"""Prices one round, from the usage and the terms that its response reports."""

from dataclasses import replace
from decimal import Decimal

from windowfit import catalog
from windowfit.calls.cost_ledger import Charge
from windowfit.formats.response import ResponseParser, Usage
from windowfit.prices import BillingTerms, Prices


def get_billed_prices(prices: Prices | None, terms: BillingTerms, reply: ResponseParser) -> Prices | None:
    """Return the prices of the service tiers that `reply` reports, or else of those that were requested."""
    for name in terms.service_tiers if reply.service_tiers is None else reply.service_tiers:
        prices = prices and prices.for_service_tier(name)
    return prices


def compute_charge(list_prices: Prices | None, terms: BillingTerms, reply: ResponseParser, usage: Usage) -> Charge:
    """Return the charge for `usage`, and for the inferences that `reply` reports besides."""
    if terms.has_long_cache_ttl and not reply.has_cache_ttl_details:
        usage = replace(usage, long_cache_write_tokens=usage.cache_write_tokens)
    total_usage = sum((extra.usage for extra in reply.extra_usages), usage)
    prices = get_billed_prices(list_prices, terms, reply)
    if prices is None:
        return Charge(total_usage, None)
    cost = compute_cost(prices, usage)
    for model, extra_usage in reply.extra_usages:
        cost += compute_cost(_find_prices(model, prices.currency) or prices, extra_usage)
    return Charge(total_usage, cost)


def _find_prices(model: str | None, currency: str) -> Prices | None:
    catalog_entry = catalog.lookup(model) if model else None
    prices = catalog_entry.prices if catalog_entry else None
    return prices if prices and prices.currency == currency else None


def compute_cost(prices: Prices, usage: Usage) -> Decimal:
    return prices.cost(
        usage.input_tokens,
        usage.output_tokens,
        usage.cached_tokens,
        usage.cache_write_tokens,
        long_cache_write_tokens=usage.long_cache_write_tokens,
        audio_input_tokens=usage.audio_input_tokens,
        audio_output_tokens=usage.audio_output_tokens,
    )
