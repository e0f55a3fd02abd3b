"""Reads `models.tsv`: a line with the date, a line of column names, then one row for each model at each provider.

A row is parsed only when it is requested, which keeps the first lookup fast.
"""

import os
import re
from dataclasses import dataclass
from functools import cache

from windowfit.prices import RATE_NAMES, Prices

# Importing pathlib would add 10% to the import time of the package.
SNAPSHOT_PATH = os.path.join(os.path.dirname(__file__), "models.tsv")
_VERSION_DOT = re.compile(r"\.(?=\d)")


@dataclass(frozen=True, slots=True)
class Model:
    """A model as one provider serves it. Limits are in tokens, prices in US dollars; unknown values are None."""

    name: str
    provider: str
    window: int | None
    """The limit on input and output together."""
    input_cap: int | None
    """The limit on input alone, if there is one. It applies regardless of the output limit."""
    output_cap: int | None
    prices: Prices | None
    reasons: bool
    """Whether the model can reason before it answers, which consumes output tokens."""


def snapshot_date() -> str:
    """Return the date on which the limits and prices were collected, as YYYY-MM-DD."""
    date, _ = _read_snapshot()
    return date


def models() -> list[Model]:
    """Return every model, ordered by provider and name."""
    _, rows = _read_snapshot()
    return [_parse_row(row) for row in rows]


def find_model(provider: str | None, name: str) -> Model | None:
    """Return the model `name` of `provider`, or None. Without `provider`, only names that need no prefix match."""
    row = _get_row_index().get((provider, normalize_name(name)))
    return _parse_row(row) if row else None


def normalize_name(name: str) -> str:
    """Return `name` with hyphens for the dots in its version, since routers write `sonnet-4.5` for `sonnet-4-5`."""
    return _VERSION_DOT.sub("-", name) if "." in name else name


@cache
def _read_snapshot() -> tuple[str, list[str]]:
    """Return the date and the unparsed model rows."""
    with open(SNAPSHOT_PATH, encoding="utf-8") as file:
        date, _column_names, *rows = file.read().splitlines()
    return date, rows


@cache
def _get_row_index() -> dict[tuple[str | None, str], str]:
    """Return the rows by provider and normalised name. A name that needs no prefix is also listed under None."""
    _, rows = _read_snapshot()
    index: dict[tuple[str | None, str], str] = {}
    for row in rows:
        provider, name, needs_no_prefix, _ = row.split("\t", 3)
        normalized_name = normalize_name(name)
        index[provider, normalized_name] = row
        if needs_no_prefix:
            index[None, normalized_name] = row
    return index


def _parse_row(row: str) -> Model:
    provider, name, _, reasons, *limits, prices, service_tiers = row.split("\t")
    window, input_cap, output_cap = (int(limit) if limit else None for limit in limits)
    return Model(
        name=name,
        provider=provider,
        window=window,
        input_cap=input_cap,
        output_cap=output_cap,
        prices=_parse_prices(prices, service_tiers),
        reasons=bool(reasons),
    )


def _parse_prices(prices_cell: str, service_tiers_cell: str) -> Prices | None:
    """Parse the rates, which are repeated after ` THRESHOLD:` for each tier, and the `NAME=FACTOR` pairs.

    A `prices_cell` of `?` gives None.
    """
    if prices_cell == "?":
        return None
    base_rates, *tier_cells = prices_cell.split()
    tiers = []
    for tier_cell in tier_cells:
        threshold, rates = tier_cell.split(":")
        tiers.append((int(threshold), _parse_rates(rates)))
    service_tiers = dict(pair.split("=") for pair in service_tiers_cell.split())
    return Prices.parse({**_parse_rates(base_rates), "tiers": tiers, "service_tiers": service_tiers})


def _parse_rates(text: str) -> dict[str, str]:
    """Parse comma-separated prices in the order of `RATE_NAMES`. Unknown ones are empty, or omitted at the end."""
    return {name: price for name, price in zip(RATE_NAMES, text.split(","), strict=False) if price}
