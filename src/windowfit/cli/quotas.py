"""`windowfit quotas`: show what each quota has used and has left, and its forecast."""

from decimal import Decimal
from typing import Any

import click

from windowfit import insight
from windowfit.cli.formatting import (
    MISSING_CELL,
    format_cost,
    format_count,
    format_percent,
    print_insight_json,
    print_table,
)
from windowfit.cli.options import json_option, resolve_config_path
from windowfit.cli.store_options import load_quotas, open_existing_store, resolve_store_url, store_option
from windowfit.errors import InvalidSetting
from windowfit.quotas import TOKEN_UNIT

_HEADINGS = (
    "Scope",
    "Value",
    "Period",
    "Limit",
    "Used",
    "Share",
    "Reserved",
    "Left",
    "Forecast",
    "Resets (UTC)",
    "Status",
)


@click.command("quotas")
@store_option
@click.option("--config", metavar="FILE", envvar="WINDOWFIT_CONFIG", help="A settings file with [[quotas]].")
@json_option
def command(store_url: str | None, config: str | None, as_json: bool) -> None:
    """Show what each quota has used and has left in this period, and the forecast for its end."""
    quotas = load_quotas(config)
    if not quotas:
        config_path = resolve_config_path(config) or "windowfit.toml"
        raise InvalidSetting(
            f"There are no quotas. Add [[quotas]] to {config_path}, or name another file with --config."
        )
    with open_existing_store(resolve_store_url(store_url, config)) as store:
        entries = insight.get_quota_usage(store, quotas)
    if as_json:
        print_insight_json({"quotas": entries})
    else:
        print_table(_HEADINGS, map(_format_row, entries), left_columns=(0, 1, 2, 9, 10))


def _format_row(entry: dict[str, Any]) -> list[str]:
    def format_amount(name: str) -> str:
        amount: Any = entry[name]
        is_cost = isinstance(amount, Decimal)
        return format_cost(amount, entry["unit"]) if is_cost else format_count(amount)

    return [
        entry["scope"],
        MISSING_CELL if entry["value"] is None else entry["value"] or "(none)",
        entry["period"],
        f"{format_amount('limit')} {TOKEN_UNIT}" if entry["unit"] == TOKEN_UNIT else format_amount("limit"),
        format_amount("used"),
        format_percent(entry["share"]),
        format_amount("reserved"),
        format_amount("left"),
        format_amount("forecast"),
        f"{entry['reset_time']:%Y-%m-%d %H:%M}",
        _format_status(entry),
    ]


def _format_status(entry: dict[str, Any]) -> str:
    parts = []
    if entry["refusals"]:
        parts.append(f"{entry['refusals']:,} refused")
    elif entry["exhaustion_time"]:
        parts.append(f"spent by {entry['exhaustion_time']:%Y-%m-%d %H:%M}")
    if entry["is_stepped_down"]:
        parts.append("stepped down")
    return ", ".join(parts)
