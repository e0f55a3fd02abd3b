"""Totals, percentiles, cuts and cost, for all calls and by group."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from itertools import accumulate, islice
from typing import Any, get_args

from windowfit import validation
from windowfit.calls.record import Outcome
from windowfit.errors import InvalidSetting, suggest_name
from windowfit.messages import StopReason
from windowfit.prices import Prices
from windowfit.store.aggregates import MEASURES, WINDOW_USE_SCALE, Aggregate
from windowfit.store.filters import TAG_PREFIX, Filter
from windowfit.store.largest_groups import has_high_cardinality, read_largest_groups
from windowfit.store.rollups import read_aggregates
from windowfit.store.rows import decode_cost, sanitize_text
from windowfit.store.store import Store
from windowfit.store.timestamps import MICROSECONDS_PER_DAY, MICROSECONDS_PER_HOUR, MICROSECONDS_PER_SECOND, to_datetime

# The period that the database groups by, for each time grouping. Weeks and months are merged from days.
_PERIOD_MICROSECONDS = {
    "hour": MICROSECONDS_PER_HOUR,
    "day": MICROSECONDS_PER_DAY,
    "week": MICROSECONDS_PER_DAY,
    "month": MICROSECONDS_PER_DAY,
}
# The divisor that converts a stored integer to the reported unit.
_MEASURE_SCALES = {
    "first_token": MICROSECONDS_PER_SECOND,
    "latency": MICROSECONDS_PER_SECOND,
    "window_use": WINDOW_USE_SCALE,
}
_MAX_GROUPS_LIMIT = 1000
_EVENT_COUNTS = (
    "retries",
    "overflowed",
    "silently_cut",
    "unfitted",
    "unreported",
    "cut_calls",
    "shadow_calls",
    "shadow_cut_calls",
    "expansions",
    "expanded_calls",
)


def stats(
    store: Store,
    where: Filter | None = None,
    by: str | Sequence[str] = (),
    prices: object = None,
    *,
    percentiles: Collection[str] = tuple(MEASURES),
    max_groups: int | None = None,
) -> dict[str, Any]:
    """Return the statistics of the calls that match `where`, and under the key `by`, those of each group.

    `by` lists groupings: `hour`, `day`, `week` or `month` (in UTC), `model`, `tenant`, or `tag:NAME`. With `prices`,
    costs are recomputed at those prices. Only the measures in `percentiles` get percentiles, so a shorter list is
    faster; those of the other measures are None. `max_groups` keeps only that many models, tenants and values of each
    tag, those with the most calls, and adds their full numbers as `group_counts`.
    """
    names = [by] if isinstance(by, str) else by
    groupings = list(dict.fromkeys(map(_parse_grouping, names)))
    measures = [validation.validate_choice("percentiles", name, tuple(MEASURES)) for name in percentiles]
    parsed_prices = None if prices is None else Prices.parse(prices)
    if parsed_prices and parsed_prices.tiers:
        raise InvalidSetting("Prices with tiers cannot be applied to totals. Give plain prices, or set them in Budget.")
    if max_groups is not None and (type(max_groups) is not int or not 1 <= max_groups <= _MAX_GROUPS_LIMIT):
        raise InvalidSetting(f"max_groups must be an integer from 1 to {_MAX_GROUPS_LIMIT:,}; got {max_groups!r}.")

    where = where or Filter()
    if max_groups:
        aggregates, group_counts = _aggregate_largest_groups(store, where, groupings, measures, max_groups)
    else:
        aggregates = _aggregate_groups(store, where, groupings, measures)
    overall = Aggregate()
    for aggregate in aggregates["model"].values():
        overall.merge_from(aggregate)
    groups_by_grouping = {}
    for grouping in groupings:
        items = sorted(aggregates[grouping].items())
        if grouping not in _PERIOD_MICROSECONDS:
            items = sorted(items, key=_get_request_count, reverse=True)[:max_groups]
        groups_by_grouping[grouping] = [
            {"key": key, **_summarize_aggregate(aggregate, parsed_prices, measures)} for key, aggregate in items
        ]
    result = {**_summarize_aggregate(overall, parsed_prices, measures), "by": groups_by_grouping}
    return result | {"group_counts": group_counts} if max_groups else result


def _get_request_count(item: tuple[Any, Aggregate]) -> int:
    _, aggregate = item
    return aggregate.sums["requests"]


def _parse_grouping(name: str) -> str:
    kind, _, tag = name.strip().partition(":")
    kind = kind.lower()
    if kind == "tag" and tag:
        return TAG_PREFIX + sanitize_text(tag)
    known_kinds = (*_PERIOD_MICROSECONDS, "model", "tenant")
    if not tag and kind in known_kinds:
        return kind
    raise InvalidSetting(f"Calls cannot be grouped by {name!r}. {suggest_name(name, (*known_kinds, 'tag:NAME'))}")


def _aggregate_largest_groups(
    store: Store, where: Filter, groupings: Sequence[str], measures: Collection[str], max_groups: int
) -> tuple[dict[str, defaultdict[Any, Aggregate]], dict[str, int]]:
    """Return the result of `_aggregate_groups`, and the number of groups of each grouping.

    A dimension with many values gets only its `max_groups` largest groups, so that the others are never aggregated.
    """
    dimensions = filter(_is_dimension, groupings)
    large_dimensions = [name for name in dimensions if has_high_cardinality(store.database, where, name)]
    groups = _aggregate_groups(store, where, [name for name in groupings if name not in large_dimensions], measures)
    group_counts = {name: len(groups[name]) for name in groupings if name in groups}
    for name in large_dimensions:
        aggregates, group_counts[name] = read_largest_groups(
            store.database, where, dimension=name, max_groups=max_groups, measures=measures
        )
        groups[name] = defaultdict(Aggregate)
        for key, aggregate in aggregates.items():
            groups[name][key.dimension_value].merge_from(aggregate)
    return groups, group_counts


def _is_dimension(grouping: str) -> bool:
    return grouping not in _PERIOD_MICROSECONDS and grouping != "model"


def _aggregate_groups(
    store: Store, where: Filter, groupings: Sequence[str], measures: Collection[str]
) -> dict[str, defaultdict[Any, Aggregate]]:
    """Return the aggregate of each group, for `model` and for each of `groupings`.

    One read serves the model, all time groupings and the first dimension. Each other dimension needs its own read.
    """
    time_groupings = [name for name in groupings if name in _PERIOD_MICROSECONDS]
    dimensions = [name for name in groupings if _is_dimension(name)]
    period = min((_PERIOD_MICROSECONDS[name] for name in time_groupings), default=0)
    first_dimension, *other_dimensions = dimensions or [""]
    groups: dict[str, defaultdict[Any, Aggregate]] = {name: defaultdict(Aggregate) for name in ("model", *groupings)}
    database = store.database
    for key, aggregate in read_aggregates(database, where, period=period, dimension=first_dimension, measures=measures):
        groups["model"][key.model].merge_from(aggregate)
        for grouping in time_groupings:
            groups[grouping][_get_group_start(grouping, key.period_start)].merge_from(aggregate)
        if first_dimension:
            groups[first_dimension][key.dimension_value].merge_from(aggregate)
    for dimension in other_dimensions:
        for key, aggregate in read_aggregates(database, where, period=0, dimension=dimension, measures=measures):
            groups[dimension][key.dimension_value].merge_from(aggregate)
    return groups


def _get_group_start(grouping: str, period_start: int) -> datetime:
    """Return the start of the hour, day, week or month that contains `period_start`, which is a whole hour."""
    start = to_datetime(period_start)
    if grouping == "hour":
        return start
    elapsed_days = {"day": 0, "week": start.weekday(), "month": start.day - 1}[grouping]
    return start.replace(hour=0) - timedelta(days=elapsed_days)


def _summarize_aggregate(aggregate: Aggregate, prices: Prices | None, measures: Collection[str]) -> dict[str, Any]:
    sums = aggregate.sums
    request_count = sums["requests"]
    histograms = aggregate.build_histograms(measures)
    return {
        "requests": request_count,
        "outcomes": dict.fromkeys(get_args(Outcome.__value__), 0) | aggregate.get_sums_by_prefix("outcome"),
        "stops": dict.fromkeys(get_args(StopReason.__value__), 0) | aggregate.get_sums_by_prefix("stop"),
        **{measure: _summarize_measure(measure, sums, histogram) for measure, histogram in histograms.items()},
        "cache_write_tokens": sums["cache_write_tokens"],
        "reasoning_tokens": sums["reasoning_tokens"],
        "cache_share": _compute_ratio(sums["total:cached_tokens"], sums["total:input_tokens"]),
        **{name: sums[name] for name in _EVENT_COUNTS},
        "sections": {
            section: {"total": token_count, "mean": _compute_ratio(token_count, sums["sectioned"])}
            for section, token_count in _sort_by_total(aggregate.get_sums_by_prefix("section_tokens"))
        },
        "cut_rate": _compute_ratio(sums["cut_calls"], request_count),
        "cuts": {
            section: {"calls": call_count, "rate": call_count / request_count, "tokens": sums[f"cut_tokens:{section}"]}
            for section, call_count in _sort_by_total(aggregate.get_sums_by_prefix("cut_calls"))
        },
        "cost": _summarize_cost(aggregate, prices),
        "savings": {mode: _summarize_savings(aggregate, mode) for mode in ("enforced", "shadow")},
    }


def _summarize_savings(aggregate: Aggregate, mode: str) -> list[dict[str, Any]]:
    """Return the savings of the calls in `mode`, one entry for each currency. They are always at recorded prices."""
    savings = []
    for currency, call_count in sorted(aggregate.get_sums_by_prefix(f"{mode}_compared").items()):
        uncut_cost = _get_cost_sum(aggregate, f"{mode}_uncut_cost", currency)
        expected_cost = _get_cost_sum(aggregate, f"{mode}_expected_cost", currency)
        billed_cost = _get_cost_sum(aggregate, f"{mode}_cost", currency)
        # The billed cost includes summaries and cache misses. In shadow mode it is that of the uncut request.
        saved_cost = uncut_cost - (expected_cost if mode == "shadow" else billed_cost)
        savings.append(
            {
                "currency": currency,
                "calls": call_count,
                "uncut_cost": uncut_cost,
                "expected_cost": expected_cost,
                "cost": billed_cost,
                "saved": saved_cost,
                "share": float(saved_cost / uncut_cost) if uncut_cost else None,
            }
        )
    return savings


def _get_cost_sum(aggregate: Aggregate, name: str, currency: str) -> Decimal:
    return decode_cost(aggregate.sums[f"{name}_micros:{currency}"], aggregate.sums[f"{name}_rest:{currency}"])


def _summarize_cost(aggregate: Aggregate, prices: Prices | None) -> dict[str, Any]:
    sums = aggregate.sums
    if prices:
        known_count = sums["count:total_size"]
        unknown_count = sums["unsized"]
        cost = prices.cost(
            input_tokens=sums["total:input_size"],
            output_tokens=sums["total:output_size"],
            cached_tokens=sums["total:cached_tokens"],
            cache_write_tokens=sums["cache_write_tokens"],
        )
        costs = {prices.currency: cost} if known_count or cost else {}
    else:
        counts_by_currency = aggregate.get_sums_by_prefix("priced")
        known_count = sum(counts_by_currency.values())
        unknown_count = sums["unpriced"]
        costs = {currency: _get_cost_sum(aggregate, "cost", currency) for currency in sorted(counts_by_currency)}
    # A zero cost is zero in any currency, so it does not prevent a total. If all costs are zero, keep the first.
    costs = {currency: cost for currency, cost in costs.items() if cost} or dict(islice(costs.items(), 1))
    has_total = len(costs) == 1 or not (costs or unknown_count)
    total = sum(costs.values(), Decimal(0))
    return {
        "total": total if has_total else None,
        "mean": total / known_count if has_total and known_count else None,
        "currency": next(iter(costs)) if len(costs) == 1 else None,
        "by_currency": costs,
        "known_calls": known_count,
        "unknown_calls": unknown_count,
    }


def _summarize_measure(measure: str, sums: Mapping[str, int], histogram: Mapping[int, int]) -> dict[str, Any]:
    total = sums[f"total:{measure}"]
    count = sums[f"count:{measure}"]
    scale = _MEASURE_SCALES.get(measure, 1)
    values = sorted(histogram)
    cumulative_counts = list(accumulate(histogram[value] for value in values))

    def get_value(rank: int) -> int:
        return values[bisect_right(cumulative_counts, min(rank, count - 1))]

    def compute_percentile(percent: int) -> float:
        """Interpolate linearly between the two nearest ranks, which is NumPy's default method."""
        rank, remainder = divmod(percent * (count - 1), 100)
        lower_value = get_value(rank)
        return (100 * lower_value + remainder * (get_value(rank + 1) - lower_value)) / (100 * scale)

    return {
        "count": count,
        "total": total if scale == 1 else total / scale,
        "mean": _compute_ratio(total, count * scale),
        **{f"p{percent}": compute_percentile(percent) if histogram else None for percent in (50, 95, 99)},
    }


def _sort_by_total(totals: Mapping[str, int]) -> list[tuple[str, int]]:
    """Return the items of `totals` with the largest total first, and ties in order of name."""
    return [(name, totals[name]) for name in sorted(totals, key=lambda name: (-totals[name], name))]


def _compute_ratio(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None
