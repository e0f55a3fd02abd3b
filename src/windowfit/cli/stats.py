"""`windowfit stats`: show token usage, cost and cuts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import click

from windowfit import insight
from windowfit.cli.formatting import (
    format_cost,
    format_count,
    format_duration,
    format_percent,
    print_insight_json,
    print_table,
)
from windowfit.cli.options import decode_argument, json_option
from windowfit.cli.store_options import add_filter_options, open_existing_store, pop_filter
from windowfit.cli.terminal import print_text


class _DistributionRow(NamedTuple):
    key: str
    label: str
    format_value: Callable[[float | None], str]
    has_total: bool


_DISTRIBUTION_ROWS = (
    _DistributionRow("input_size", "Input tokens", format_count, has_total=True),
    _DistributionRow("cached_tokens", "Cached tokens", format_count, has_total=True),
    _DistributionRow("output_size", "Output tokens", format_count, has_total=True),
    _DistributionRow("window_use", "Window used", format_percent, has_total=False),
    _DistributionRow("first_token", "First token", format_duration, has_total=False),
    _DistributionRow("latency", "Latency", format_duration, has_total=False),
)
_GROUP_HEADINGS = ("Calls", "Input", "Cached", "Output", "P95 in", "P95 out", "P95 time", "Cut", "Length", "Cost")
_PERIOD_FORMATS = {"hour": "%Y-%m-%d %H:00", "day": "%Y-%m-%d", "week": "%Y-%m-%d", "month": "%Y-%m"}


@click.command("stats")
@add_filter_options
@click.option(
    "--by",
    multiple=True,
    type=decode_argument,
    metavar="KEY",
    help="Group by hour, day, week, month, model, tenant or tag:NAME.",
)
@click.option("--prices", metavar="IN,OUT[,CUR]", help="Recalculate the cost at these prices per million tokens.")
@json_option
def command(store_url: str | None, by: tuple[str, ...], prices: str | None, as_json: bool, **filters: Any) -> None:
    """Show token usage, cost and cuts."""
    call_filter = pop_filter(filters)
    dimensions = [dimension for argument in by for dimension in argument.split(",")]
    with open_existing_store(store_url) as store:
        stats = insight.stats(store, call_filter, dimensions, prices)
    if as_json:
        print_insight_json(stats)
    elif stats["requests"]:
        _print_totals(stats)
        _print_distributions(stats)
        _print_sections(stats)
        _print_groups(stats)
    else:
        print_text("No calls match." if call_filter else "No calls have been recorded yet.")


def _print_totals(stats: dict[str, Any]) -> None:
    lines = {
        "Calls": f"{stats['requests']:,} ({_format_counts(stats['outcomes'])})",
        "Stops": _format_counts(stats["stops"]),
        "Also": _format_counts(
            {key: stats[key] for key in ("retries", "overflowed", "silently_cut", "unfitted", "expansions")}
        ),
    }
    if stats["unreported"]:
        lines["Usage"] = f"counted locally for {stats['unreported']:,} calls that reported none"
    if stats["cache_share"] is not None:
        lines["Cached"] = f"{format_percent(stats['cache_share'])} of input"
    lines["Cut"] = f"{format_percent(stats['cut_rate'])} of calls"
    lines["Cost"] = _format_total_cost(stats["cost"])
    if unpriced_call_count := stats["cost"]["unknown_calls"]:
        lines["Cost"] += f" ({unpriced_call_count:,} calls have no price)"
    lines["Saved"] = _format_savings(stats["savings"]["enforced"], "")
    lines["Shadow"] = _format_savings(stats["savings"]["shadow"], "would save ")
    print_text("".join(f"{label:8}{text}\n" for label, text in lines.items() if text))


def _print_distributions(stats: dict[str, Any]) -> None:
    rows = []
    for key, label, format_value, has_total in _DISTRIBUTION_ROWS:
        distribution = stats[key]
        if distribution["count"]:
            total = format_value(distribution["total"]) if has_total else ""
            rows.append([label, total, *(format_value(distribution[name]) for name in ("mean", "p50", "p95", "p99"))])
    print_table(("", "Total", "Mean", "P50", "P95", "P99"), rows)


def _print_sections(stats: dict[str, Any]) -> None:
    rows = [_format_section_row(stats, section) for section in stats["sections"] | stats["cuts"]]
    if rows:
        print_text()
        print_table(("Section", "Sent", "Mean", "Calls cut", "Tokens cut"), rows)


def _print_groups(stats: dict[str, Any]) -> None:
    for dimension, groups in stats["by"].items():
        print_text()
        print_table((dimension, *_GROUP_HEADINGS), (_format_group_row(dimension, group) for group in groups))


def _format_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items() if count)


def _format_total_cost(cost: dict[str, Any]) -> str:
    amounts = [format_cost(total, currency, cost["unknown_calls"]) for currency, total in cost["by_currency"].items()]
    return " + ".join(amounts) or format_cost(cost["total"])


def _format_savings(savings: list[dict[str, Any]], prefix: str) -> str:
    return "; ".join(
        f"{prefix}{format_cost(entry['saved'], entry['currency'])} "
        f"of {format_cost(entry['uncut_cost'], entry['currency'])} uncut "
        f"({format_percent(entry['share'])}), estimated over {entry['calls']:,} calls"
        for entry in savings
    )


def _format_section_row(stats: dict[str, Any], section: str) -> list[str]:
    sent_tokens = stats["sections"].get(section, {})
    cuts = stats["cuts"].get(section, {})
    return [
        section,
        format_count(sent_tokens.get("total")),
        format_count(sent_tokens.get("mean")),
        format_percent(cuts.get("rate")),
        format_count(cuts.get("tokens")),
    ]


def _format_group_row(dimension: str, group: dict[str, Any]) -> list[str]:
    stop_count = sum(group["stops"].values())
    return [
        format(group["key"], _PERIOD_FORMATS.get(dimension, "")) or "(none)",
        format_count(group["requests"]),
        format_count(group["input_size"]["total"]),
        format_percent(group["cache_share"]),
        format_count(group["output_size"]["total"]),
        format_count(group["input_size"]["p95"]),
        format_count(group["output_size"]["p95"]),
        format_duration(group["latency"]["p95"]),
        format_percent(group["cut_rate"]),
        format_percent(group["stops"]["length"] / stop_count if stop_count else None),
        _format_total_cost(group["cost"]),
    ]
