"""Cost forecasts and capacity requirements from recorded traffic."""

from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import sqlalchemy as sa

from windowfit import catalog
from windowfit.budget import Budget
from windowfit.errors import InvalidSetting
from windowfit.insight.capacity_model import compute_requirements
from windowfit.insight.costs import MeanCallSize, build_forecast, compute_mean_cost, parse_new_size
from windowfit.insight.serialization import parse_amount
from windowfit.insight.statistics import stats
from windowfit.prices import Amount, Prices
from windowfit.store.filters import Filter
from windowfit.store.schema import calls as calls_table
from windowfit.store.store import Store
from windowfit.store.timestamps import MICROSECONDS_PER_DAY, MICROSECONDS_PER_HOUR, MICROSECONDS_PER_SECOND

_CATALOG_COST_TOLERANCE = Decimal("0.1")  # a fraction of the recorded cost


def capacity_from(
    store: Store, where: Filter | None = None, *, per_minute: Amount | None = None, kv_tokens: Amount | None = None
) -> dict[str, Any]:
    """Return `capacity` for the recorded sizes and latencies. `per_minute` defaults to the recorded mean rate."""
    call_stats = stats(store, where, percentiles=("input_size", "output_size", "latency"))
    sent_count = call_stats["requests"] - call_stats["outcomes"]["refused"]
    if per_minute is None and sent_count > 1 and (duration := _read_duration_microseconds(store, where)):
        per_minute = (sent_count - 1) * 60 * MICROSECONDS_PER_SECOND / duration
    requirements = compute_requirements(
        per_minute=per_minute,
        input_tokens=call_stats["input_size"],
        output_tokens=call_stats["output_size"],
        latency_seconds=call_stats["latency"],
        kv_tokens=kv_tokens,
    )
    return {**requirements, "sample": sent_count}


def forecast_from(
    store: Store,
    where: Filter | None = None,
    *,
    calls: Amount | None = None,
    prices: object = None,
    days: Amount = 1,
    new_input: Amount | None = None,
    new_output: Amount | None = None,
) -> dict[str, Any]:
    """Return `forecast` for the recorded mix of models and sizes, at the recorded costs or at `prices`.

    `prices` can be a `Budget` with prices for each model. `calls` defaults to the recorded number per day, which is
    unknown if the records span less than an hour. If the result has `unknown_calls`, its amounts are lower bounds.
    """
    budget = _parse_budget(prices)
    call_stats = stats(store, where, by="model", percentiles=())
    size = MeanCallSize(
        input=Decimal(str(call_stats["input_size"]["mean"] or 0)),
        output=Decimal(str(call_stats["output_size"]["mean"] or 0)),
    )
    new_size = parse_new_size(size, new_input, new_output)
    target_size = new_size or size
    input_scale = target_size.input / size.input if size.input else Decimal(1)
    output_scale = target_size.output / size.output if size.output else Decimal(1)
    model_costs = [
        _compute_model_cost(model_stats, budget, input_scale, output_scale) for model_stats in call_stats["by"]["model"]
    ]
    currencies = sorted({currency for model_cost in model_costs for currency in model_cost.currencies})
    if len(currencies) > 1:
        raise InvalidSetting(
            f"These calls are priced in {' and '.join(currencies)}, which cannot be added. "
            "Give prices in one currency, or choose one model."
        )

    priced_models = [model_cost for model_cost in model_costs if model_cost.call_count]
    priced_count = sum(model_cost.call_count for model_cost in priced_models)
    billed_count = max(priced_count, call_stats["cost"]["known_calls"] + call_stats["cost"]["unknown_calls"])
    duration = _read_duration_microseconds(store, where)
    calls_per_day = None
    if calls is not None:
        calls_per_day = parse_amount("calls", calls)
    elif duration >= MICROSECONDS_PER_HOUR:
        calls_per_day = Decimal(max(0, billed_count - 1) * MICROSECONDS_PER_DAY) / duration
    result = build_forecast(
        calls_per_day=calls_per_day,
        days=days,
        size=size,
        cost_per_call=_compute_cost_per_call([model_cost.total for model_cost in priced_models], billed_count),
        new_size=new_size,
        new_cost_per_call=_compute_cost_per_call([model_cost.new_total for model_cost in priced_models], billed_count),
        currency=currencies[0] if currencies else None,
    )
    return {
        **result,
        "sample": billed_count,
        "sample_days": duration / MICROSECONDS_PER_DAY,
        "unknown_calls": billed_count - priced_count,
    }


def _parse_budget(prices: object) -> Budget:
    if isinstance(prices, Budget):
        return prices
    return Budget(prices=None if prices is None else Prices.parse(prices))


@dataclass(frozen=True, slots=True, kw_only=True)
class _ModelCost:
    """The cost of those calls to one model whose cost is known."""

    call_count: int
    total: Decimal
    new_total: Decimal | None
    """The total at the new sizes, or None if it is unknown."""
    currencies: list[str]


def _compute_model_cost(
    model_stats: dict[str, Any], budget: Budget, input_scale: Decimal, output_scale: Decimal
) -> _ModelCost:
    """Return the model's cost at the prices of `budget` if it has any, or else as recorded."""
    recorded = _ModelCost(
        call_count=model_stats["cost"]["known_calls"],
        total=model_stats["cost"]["total"] or Decimal(0),
        new_total=None,
        currencies=[currency for currency, total in model_stats["cost"]["by_currency"].items() if total],
    )
    budget_prices = budget.for_model(model_stats["key"]).prices
    prices = budget_prices or getattr(catalog.lookup(model_stats["key"]), "prices", None)
    sized_count = model_stats["total_size"]["count"]
    if not (prices and sized_count):
        return recorded

    size = MeanCallSize(
        input=Decimal(model_stats["input_size"]["total"]) / sized_count,
        output=Decimal(model_stats["output_size"]["total"]) / sized_count,
    )
    cached_tokens = Decimal(model_stats["cached_tokens"]["total"]) / sized_count
    cache_write_tokens = Decimal(model_stats["cache_write_tokens"]) / sized_count
    cost = compute_mean_cost(prices, size, cached_tokens, cache_write_tokens)
    new_size = MeanCallSize(size.input * input_scale, size.output * output_scale)
    new_cost = compute_mean_cost(prices, new_size, cached_tokens * input_scale, cache_write_tokens * input_scale)
    if budget_prices:
        return _ModelCost(
            call_count=sized_count,
            total=cost * sized_count,
            new_total=new_cost * sized_count,
            currencies=[budget_prices.currency] if cost else [],
        )
    # Catalog prices can predict a change only if they reproduce the recorded cost.
    is_consistent = abs(cost * recorded.call_count - recorded.total) <= recorded.total * _CATALOG_COST_TOLERANCE
    if cost and is_consistent and recorded.currencies == [prices.currency]:
        return replace(recorded, new_total=recorded.total * new_cost / cost)
    return recorded


def _compute_cost_per_call(totals: list[Decimal | None], call_count: int) -> Decimal | None:
    """Return the sum of `totals` divided by `call_count`, or None if `totals` is empty or has an unknown value."""
    known_totals = [total for total in totals if total is not None]
    if not totals or len(known_totals) < len(totals):
        return None
    return sum(known_totals) / Decimal(call_count)


def _read_duration_microseconds(store: Store, where: Filter | None) -> int:
    """Return the time from the first call that matches `where` to the last."""
    query = sa.select(calls_table.c.time).where((where or Filter()).build_condition(store.database)).limit(1)
    with store.database.begin_read() as connection:
        first_timestamp = connection.scalar(query.order_by(calls_table.c.time)) or 0
        last_timestamp = connection.scalar(query.order_by(calls_table.c.time.desc())) or 0
    return int(last_timestamp - first_timestamp)
