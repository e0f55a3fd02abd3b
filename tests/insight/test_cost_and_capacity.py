import math
from decimal import Decimal

import numpy
import pytest

from windowfit import catalog, insight
from windowfit.budget import Budget
from windowfit.calls.record import Record
from windowfit.errors import InvalidSetting


def build_records(count=101, interval_seconds=864, **fields):
    """Return `count` evenly spaced records. The default interval gives 100 calls a day."""
    defaults = {"model": "custom", "input_tokens": 3000, "output_tokens": 800, "latency": 4.0}
    return [Record(time=1.7e9 + index * interval_seconds, **defaults | fields) for index in range(count)]


def test_forecast_from_arguments():
    forecast = insight.forecast(100_000, 3000, 800, (10, 30), new_input=2200)
    assert (forecast["total"], forecast["changed"]["saving"]) == (Decimal(5400), Decimal(800))
    assert isinstance(forecast["total"], Decimal)


def test_forecast_with_cached_input_and_days():
    prices = {"input": 10, "output": 30, "cached_input": 1}
    assert insight.forecast(100_000, 3000, 800, prices, cached=2000, days=7)["total"] == 7 * 3600


@pytest.mark.parametrize(
    "invalid_argument", [{"calls": -1}, {"input": "many"}, {"output": "nan"}, {"cached": 4000}, {"days": 0}]
)
def test_invalid_argument_is_named_in_the_error(invalid_argument):
    with pytest.raises(InvalidSetting, match=f"^{next(iter(invalid_argument))}"):
        insight.forecast(**{"calls": 1, "input": 3000, "output": 800, "prices": "10,30"} | invalid_argument)


def test_forecast_from_records(store):
    store.add(build_records())
    forecast = insight.forecast_from(store, calls=100_000, prices="10,30", new_input=2200)
    assert (forecast["total"], forecast["changed"]["saving"]) == (5400, 800)
    forecast = insight.forecast_from(store, prices=Budget(models={"custom": {"prices": (10, 30)}}))
    assert (forecast["calls"], forecast["total"]) == (100, Decimal("5.4"))


def test_catalog_prices_predict_a_change_only_if_they_match_recorded_costs(store):
    prices = catalog.lookup("gpt-4o").prices
    store.add(build_records(model="gpt-4o", tenant="catalog", cost=prices.cost(3000, 800)))
    store.add(build_records(model="gpt-4o", tenant="yen", cost=Decimal(2), currency="JPY"))
    catalog_forecast = insight.forecast_from(store, insight.Filter(tenant="catalog"), new_input=2000)
    yen_forecast = insight.forecast_from(store, insight.Filter(tenant="yen"), new_input=2000)
    assert catalog_forecast["changed"]["saving"] == pytest.approx(100 * prices.cost(1000, 0))
    assert (yen_forecast["total"], yen_forecast["changed"]["saving"]) == (200, None)


def test_unknown_price_is_not_counted_as_zero(store):
    store.add(build_records())
    cost = insight.stats(store)["cost"]
    assert (cost["total"], cost["mean"], cost["known_calls"], cost["unknown_calls"]) == (None, None, 0, 101)
    assert insight.forecast_from(store)["total"] is None
    assert insight.stats(store, prices="10,30")["cost"]["total"] == 101 * Decimal("0.054")
    store.add([*build_records(3, cost=Decimal("0.1")), Record(outcome="refused")])
    cost = insight.stats(store)["cost"]
    assert (cost["total"], cost["unknown_calls"]) == (Decimal("0.3"), 101)


def test_forecast_requires_one_currency(store):
    store.add([*build_records(cost=Decimal(1), currency="EUR"), *build_records(model="free", cost=Decimal(0))])
    assert insight.forecast_from(store)["currency"] == "EUR"
    store.add(build_records(model="other", cost=Decimal(1)))
    with pytest.raises(InvalidSetting, match="priced in EUR and USD"):
        insight.forecast_from(store)
    forecast = insight.forecast_from(store, calls=100_000, prices="10, 30, cny")
    assert (forecast["total"], forecast["currency"]) == (5400, "CNY")


@pytest.mark.parametrize("prices", ["10,30,euro", "2,50,10", {"input": 1, "output": 1, "currency": "$"}])
def test_invalid_currency_is_rejected(prices):
    with pytest.raises(InvalidSetting, match=r"^prices"):
        insight.forecast(1, 1, 1, prices)


def test_estimates_substitute_for_unreported_usage(store):
    unreported = {"input_tokens": None, "output_tokens": None, "estimated_input": 3000, "estimated_output": 800}
    store.add([*build_records(**unreported), Record(time=1.7e9, outcome="refused", estimated_input=10**6)])
    stats = insight.stats(store, prices="10,30")
    assert (stats["input_tokens"]["total"], stats["input_size"]["p99"], stats["unreported"]) == (0, 3000, 101)
    assert stats["cost"]["mean"] == Decimal("0.054")
    assert insight.forecast_from(store, calls=100_000, prices="10,30")["total"] == 5400
    assert insight.capacity_from(store, per_minute=600)["levels"] == insight.capacity(600, 3000, 800, 4)["levels"]


def test_daily_rate_is_unknown_for_a_short_burst(store):
    store.add(build_records(interval_seconds=1, cost=Decimal(1)))
    forecast = insight.forecast_from(store)
    assert (forecast["per_call"], forecast["calls"], forecast["total"]) == (1, None, None)


def test_capacity_from_arguments():
    levels = insight.capacity(600, "3000/6000/9200", 800, (4, 9, 15), kv_tokens=100_000)["levels"]
    keys = ("concurrent", "tokens_per_minute", "kv_tokens", "fit_in_cache")
    assert [levels["p50"][key] for key in keys] == [40, 2_280_000, 152_000, 26]
    assert [levels["p99"][key] for key in keys] == [150, 6_000_000, 1_500_000, 10]
    assert insight.kv_tokens_in(1, layers=32, kv_heads=8, head_size=128) == 8192


def test_capacity_from_records_matches_capacity_from_arguments(store):
    store.add(build_records(interval_seconds=0.1))
    capacity = insight.capacity_from(store, kv_tokens=50_000)
    expected = insight.capacity(600, 3000, 800, 4, kv_tokens=50_000)
    assert (capacity["per_minute"], capacity["levels"], capacity["slots"]) == (
        600,
        expected["levels"],
        expected["slots"],
    )


@pytest.mark.parametrize("per_minute", [60, 600, 9000])
def test_slot_count_matches_simulated_traffic(per_minute):
    rng = numpy.random.default_rng(0)
    starts = numpy.cumsum(rng.exponential(60 / per_minute, 1_000_000))
    ends = numpy.sort(starts + rng.lognormal(math.log(4) - 0.5, 1, len(starts)))
    in_flight = numpy.arange(len(starts)) - numpy.searchsorted(ends, starts)
    slots = insight.capacity(per_minute, 1, 1, 4)["slots"]
    assert slots == pytest.approx(numpy.percentile(in_flight, 99) + 1, abs=1, rel=0.01)


def test_all_queries_accept_an_empty_store(store):
    assert insight.stats(store, by="day")["input_tokens"]["p50"] is None
    assert insight.capacity_from(store)["slots"] is None
    assert insight.forecast_from(store, new_input=5)["total"] is None
    assert insight.alerts(store) == insight.advice(store) == insight.calls(store)["calls"] == []
    assert insight.choices(store)["first"] is None


def test_capacity_from_records_uses_the_reported_input_and_output(store):
    store.add(build_records(input_tokens=9000, output_tokens=10) + build_records(input_tokens=10, output_tokens=900))
    for level in insight.capacity_from(store, per_minute=600)["levels"].values():
        assert level["tokens_per_minute"] == 600 * (level["input"] + level["output"])
