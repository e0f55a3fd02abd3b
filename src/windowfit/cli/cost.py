"""`windowfit cost`: forecast cost from records or explicit values."""

from typing import TYPE_CHECKING, Any

import click

from windowfit import insight
from windowfit.cli.errors import create_usage_error
from windowfit.cli.formatting import format_cost, format_count, print_insight_json, print_table
from windowfit.cli.options import add_budget_options, create_number_option, json_option
from windowfit.cli.store_options import add_filter_options, open_existing_store, pop_filter, reject_filters
from windowfit.cli.terminal import print_text
from windowfit.errors import InvalidSetting

if TYPE_CHECKING:
    from windowfit.budget import Budget


@click.command("cost")
@create_number_option("--calls", help="Calls per day.  [default: as recorded]")
@create_number_option("--input", "input_tokens", help="Input tokens per call.  [default: as recorded]")
@create_number_option("--output", "output_tokens", help="Output tokens per call.  [default: as recorded]")
@create_number_option("--cached", "cached_tokens", help="The tokens of --input that are read from a cache.")
@create_number_option("--days", default="1", show_default=True, help="The days that the total covers.")
@create_number_option("--new-input", help="Show the saving with these input tokens per call.")
@create_number_option("--new-output", help="Show the saving with these output tokens per call.")
@add_budget_options("prices")
@add_filter_options
@json_option
def command(
    input_tokens: str | None,
    output_tokens: str | None,
    cached_tokens: str | None,
    budget: Budget,
    store_url: str | None,
    as_json: bool,
    calls: str | None,
    days: str,
    new_input: str | None,
    new_output: str | None,
    **filters: Any,
) -> None:
    """Forecast cost, from records or explicit values.

    \b
      windowfit cost --since 7d --new-input 2200
      windowfit cost --calls 100000 --input 3000 --output 800 --prices 10,30
      windowfit cost --calls 100000 --input 3000 --output 800 --model gpt-4o
    """
    scenario: dict[str, Any] = {"calls": calls, "days": days, "new_input": new_input, "new_output": new_output}
    if input_tokens is None and output_tokens is None and cached_tokens is None:
        with open_existing_store(store_url) as store:
            forecast = insight.forecast_from(store, pop_filter(filters), prices=budget, **scenario)
    elif input_tokens is None or output_tokens is None or calls is None:
        raise create_usage_error("Explicit values need all of --calls, --input and --output.")
    else:
        prices = _resolve_prices(budget, filters.pop("model"))
        reject_filters(filters)
        forecast = insight.forecast(
            input=input_tokens, output=output_tokens, prices=prices, cached=cached_tokens or 0, **scenario
        )
    if as_json:
        print_insight_json(forecast)
    elif forecast.get("sample") == 0:
        print_text("No answered calls match. To use explicit values, pass --calls, --input and --output.")
    else:
        _print_scenarios(forecast)
        _print_notes(forecast)


def _resolve_prices(budget: Budget, model: str | None) -> object:
    """Return the configured prices of `model`, or else the catalogue's. Raise InvalidSetting if there are neither."""
    from windowfit import catalog

    if prices := budget.for_model(model).prices:
        return prices
    catalog_model = catalog.lookup(model) if model else None
    if catalog_model and catalog_model.prices:
        return catalog_model.prices
    reason = f"The price of {model!r} is unknown" if model else "A forecast needs prices"
    raise InvalidSetting(f"{reason}. Pass --prices IN,OUT per million tokens, or --model with a listed model.")


def _format_period(days: float) -> str:
    return "A day" if days == 1 else f"{days:,} days"


def _print_scenarios(forecast: dict[str, Any]) -> None:
    currency = forecast["currency"]
    unpriced_call_count = forecast.get("unknown_calls", 0)
    scenarios = {"Now": forecast}
    if forecast["changed"]:
        scenarios["Changed"] = forecast["changed"]
    rows = (
        [
            label,
            format_count(forecast["calls"]),
            format_count(scenario["input"]),
            format_count(scenario["output"]),
            format_cost(scenario["per_call"], currency, unpriced_call_count),
            format_cost(scenario["total"], currency, unpriced_call_count),
        ]
        for label, scenario in scenarios.items()
    )
    print_table(("", "Calls a day", "Input", "Output", "A call", _format_period(forecast["days"])), rows)


def _print_notes(forecast: dict[str, Any]) -> None:
    currency = forecast["currency"]
    unpriced_call_count = forecast.get("unknown_calls", 0)
    changed_scenario = forecast["changed"]
    if forecast["per_month"] is not None and forecast["days"] == 1:
        print_text(f"30 days now cost {format_cost(forecast['per_month'], currency, unpriced_call_count)}.")
    saving = changed_scenario["saving"] if changed_scenario else None
    if saving is not None:
        verb = "saves" if saving >= 0 else "adds"
        period = _format_period(forecast["days"]).lower()
        print_text(f"The change {verb} {format_cost(abs(saving), currency)} in {period}.")
    if "sample" in forecast:
        print_text(f"From {forecast['sample']:,} calls over {forecast['sample_days']:.1f} days.")
    if forecast["calls"] is None:
        print_text("The calls per day cannot be derived from less than an hour of records. Pass --calls.")
    if unpriced_call_count:
        print_text(f"{unpriced_call_count:,} calls have no price. Pass --prices, or set prices in windowfit.toml.")
    elif changed_scenario and changed_scenario["per_call"] is None:
        print_text("To price the change, pass --prices, or set prices in windowfit.toml.")
