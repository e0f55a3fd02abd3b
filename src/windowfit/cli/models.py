"""`windowfit models`: look up token limits and prices."""

from decimal import Decimal
from fnmatch import fnmatchcase
from typing import Any

import click

from windowfit import catalog
from windowfit.catalog import Model
from windowfit.cli.options import json_option
from windowfit.cli.terminal import print_json, print_text
from windowfit.errors import InvalidSetting, suggest_name
from windowfit.prices import RATE_NAMES, Prices

_LIMIT_FIELDS = ("window", "input_cap", "output_cap")
_TABLE_PRICE_FIELDS = ("input", "output", "cached_input")
_MIN_SUGGESTION_SIMILARITY = 0.75
# Users copy names from the table, so rich must not truncate one. A narrow terminal wraps the row instead.
_CONSOLE_WIDTH_COLUMNS = 1000


@click.command("models")
@click.argument("name", required=False, metavar="[NAME_OR_PATTERN]")
@click.option("--provider", metavar="NAME", help="Only this provider's models, such as openai or bedrock.")
@json_option
def command(name: str | None, provider: str | None, as_json: bool) -> None:
    """Show models' context windows, token limits and prices.

    A name shows the model that a request with that name is fitted to. A pattern, such as 'claude-*-5*', or a substring
    of a name lists all matches.
    """
    if provider is not None:
        provider = _validate_provider(provider)
    exact_match = None
    if name:
        exact_match = catalog.lookup(f"{provider}/{name}" if provider else name)
    if exact_match and provider in (None, exact_match.provider):
        models = [exact_match]
    else:
        models = _search_models(name or "*", provider)
    if name and not exact_match and not _is_pattern(name):
        print_text(f"A request for {name!r} needs its window set. These names contain it:", to_stderr=True)
    if as_json:
        print_json({"date": catalog.snapshot_date(), "models": list(map(_serialize_model, models))})
    else:
        _print_models(models)


def _validate_provider(provider: str) -> str:
    """Return `provider` in lower case. Raise InvalidSetting if it is not in the catalogue."""
    providers = sorted({model.provider for model in catalog.models()})
    if provider.lower() not in providers:
        raise InvalidSetting(f"The provider {provider!r} is unknown. {suggest_name(provider, providers)}")
    return provider.lower()


def _is_pattern(name: str) -> bool:
    return any(wildcard in name for wildcard in "*?[")


def _search_models(query: str, provider: str | None) -> list[Model]:
    """Return the models that match `query`, a glob or a substring. Raise InvalidSetting if there are none."""
    pattern = query.lower() if _is_pattern(query) else f"*{query.lower()}*"
    candidates = [model for model in catalog.models() if provider in (None, model.provider)]
    matches = [
        model
        for model in candidates
        if fnmatchcase(model.name, pattern) or fnmatchcase(f"{model.provider}/{model.name}", pattern)
    ]
    if matches:
        return matches
    import difflib

    names = sorted({model.name for model in candidates})
    similar_names = difflib.get_close_matches(query.lower(), names, n=1, cutoff=_MIN_SUGGESTION_SIMILARITY)
    suggestion = f"Did you mean {similar_names[0]!r}? " if similar_names else ""
    raise InvalidSetting(
        f"No model in the catalogue of {catalog.snapshot_date()} matches {query!r}. {suggestion}"
        "For a model that is not listed, set its window with --window."
    )


def _serialize_model(model: Model) -> dict[str, Any]:
    fields = {field: getattr(model, field) for field in ("name", "provider", *_LIMIT_FIELDS, "reasons")}
    if model.prices is None:
        return {**fields, "prices": None}
    tiers = [{"above": threshold, **_serialize_prices(prices)} for threshold, prices in model.prices.tiers]
    service_tiers = {name: float(factor) for name, factor in model.prices.service_tiers}
    return {**fields, "prices": {**_serialize_prices(model.prices), "tiers": tiers, "service_tiers": service_tiers}}


def _serialize_prices(prices: Prices) -> dict[str, float | None]:
    amounts = {field: getattr(prices, field) for field in RATE_NAMES}
    return {field: None if amount is None else float(amount) for field, amount in amounts.items()}


def _print_models(models: list[Model]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    headings = ("Window", "Max in", "Max out", "In", "Out", "Cached")
    numeric_columns = (Column(heading, justify="right") for heading in headings)
    table = Table("Provider", "Model", *numeric_columns, box=None, pad_edge=False)
    for model in models:
        limit_cells = (_format_number(getattr(model, field)) for field in _LIMIT_FIELDS)
        table.add_row(model.provider, model.name, *limit_cells, *_format_price_cells(model.prices))
        if model.prices:
            for threshold, prices in model.prices.tiers:
                table.add_row("", f"  above {threshold:,}", "", "", "", *_format_price_cells(prices))
    console = Console(width=_CONSOLE_WIDTH_COLUMNS, markup=False, emoji=False, highlight=False)
    console.print(table)
    console.print(f"US dollars per million tokens, as of {catalog.snapshot_date()}.", style="dim")


def _format_price_cells(prices: Prices | None) -> list[str]:
    return [_format_number(getattr(prices, field, None)) for field in _TABLE_PRICE_FIELDS]


def _format_number(value: int | Decimal | None) -> str:
    return "-" if value is None else f"{value:,}"
