"""Forecasts cost from a call rate, token counts and prices."""

from decimal import Decimal
from typing import Any, NamedTuple

from windowfit.errors import InvalidSetting
from windowfit.insight.serialization import parse_amount, to_number
from windowfit.prices import Amount, Prices

_DAYS_PER_MONTH = 30


class MeanCallSize(NamedTuple):
    """The mean token counts of a call, which can be fractional."""

    input: Decimal
    output: Decimal


def forecast(
    calls: Amount,
    input: Amount,
    output: Amount,
    prices: object,
    *,
    cached: Amount = 0,
    days: Amount = 1,
    new_input: Amount | None = None,
    new_output: Amount | None = None,
) -> dict[str, Any]:
    """Return the cost of `calls` calls a day over `days`. `cached` tokens of each `input` are read from a cache.

    With `new_input` or `new_output`, the key `changed` has the cost and the saving at those sizes. If `prices` is None,
    every amount of money is None.
    """
    parsed_prices = None if prices is None else Prices.parse(prices)
    size = MeanCallSize(parse_amount("input", input), parse_amount("output", output))
    cached_tokens = parse_amount("cached", cached)
    if cached_tokens > size.input:
        raise InvalidSetting(f"cached ({cached}) is a part of input ({input}), so it cannot be larger.")
    new_size = parse_new_size(size, new_input, new_output)
    cost = new_cost = None
    if parsed_prices:
        cost = compute_mean_cost(parsed_prices, size, cached_tokens)
        if new_size:
            # The same fraction of the new input is assumed to be cached.
            new_cached_tokens = cached_tokens * new_size.input / size.input if cached_tokens else cached_tokens
            new_cost = compute_mean_cost(parsed_prices, new_size, new_cached_tokens)
    return build_forecast(
        calls_per_day=parse_amount("calls", calls),
        days=days,
        size=size,
        cost_per_call=cost,
        new_size=new_size,
        new_cost_per_call=new_cost,
        currency=parsed_prices.currency if parsed_prices else None,
    )


def parse_new_size(size: MeanCallSize, new_input: Amount | None, new_output: Amount | None) -> MeanCallSize | None:
    """Return `size` with `new_input` and `new_output` applied, or None if both are None."""
    if new_input is None and new_output is None:
        return None
    return MeanCallSize(
        input=size.input if new_input is None else parse_amount("new_input", new_input),
        output=size.output if new_output is None else parse_amount("new_output", new_output),
    )


def compute_mean_cost(
    prices: Prices, size: MeanCallSize, cached_tokens: Decimal, cache_write_tokens: Decimal = Decimal(0)
) -> Decimal:
    """Return the cost of one call of `size`. `Prices.cost` is annotated for integers but also accepts decimals."""
    return prices.cost(size.input, size.output, cached_tokens, cache_write_tokens)  # type: ignore[arg-type]


def build_forecast(
    *,
    calls_per_day: Decimal | None,
    days: Amount,
    size: MeanCallSize,
    cost_per_call: Decimal | None,
    new_size: MeanCallSize | None,
    new_cost_per_call: Decimal | None,
    currency: str | None,
) -> dict[str, Any]:
    """Return the result of `forecast`. An amount that depends on an unknown value is None."""
    day_count = parse_amount("days", days, can_be_zero=False)

    def compute_total(per_call: Decimal | None, total_days: Decimal | int) -> Decimal | None:
        return None if per_call is None or calls_per_day is None else per_call * calls_per_day * total_days

    changed = None
    if new_size:
        saving = None if cost_per_call is None or new_cost_per_call is None else cost_per_call - new_cost_per_call
        changed = {
            "input": to_number(new_size.input),
            "output": to_number(new_size.output),
            "per_call": new_cost_per_call,
            "total": compute_total(new_cost_per_call, day_count),
            "saving": compute_total(saving, day_count),
        }
    return {
        "calls": None if calls_per_day is None else to_number(calls_per_day),
        "days": to_number(day_count),
        "input": to_number(size.input),
        "output": to_number(size.output),
        "currency": currency,
        "per_call": cost_per_call,
        "per_day": compute_total(cost_per_call, 1),
        "per_month": compute_total(cost_per_call, _DAYS_PER_MONTH),
        "total": compute_total(cost_per_call, day_count),
        "changed": changed,
    }
