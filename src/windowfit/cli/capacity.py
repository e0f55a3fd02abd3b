"""`windowfit capacity`: calculate the server capacity and rate limits that traffic needs."""

import re
from collections.abc import Callable
from typing import Any

import click

from windowfit import insight
from windowfit.cli.errors import create_usage_error
from windowfit.cli.formatting import format_count, format_duration, print_insight_json, print_table
from windowfit.cli.options import create_number_option, json_option
from windowfit.cli.store_options import add_filter_options, open_existing_store, pop_filter, reject_filters
from windowfit.cli.terminal import print_text

# The label, the key in each level of the result, and the formatter.
_ROWS: tuple[tuple[str, str, Callable[[float], str]], ...] = (
    ("Input tokens", "input", format_count),
    ("Output tokens", "output", format_count),
    ("Latency", "latency", format_duration),
    ("Concurrent requests", "concurrent", "{:,.1f}".format),
    ("Tokens a minute", "tokens_per_minute", format_count),
    ("KV cache needed, tokens", "kv_tokens", format_count),
    ("Requests that fit the cache", "fit_in_cache", format_count),
)
_MIN_RATE_WITHOUT_DECIMALS = 100


@click.command("capacity")
@create_number_option("--per-minute", help="Requests per minute.  [default: the recorded mean]")
@create_number_option("--input", "input_tokens", help="Input tokens, or their P50/P95/P99.  [default: as recorded]")
@create_number_option("--output", "output_tokens", help="Output tokens, or their P50/P95/P99.")
@create_number_option("--latency", metavar="SECONDS", help="The latency of a request, or its P50/P95/P99.")
@create_number_option("--kv-tokens", help="The size of the server's KV cache in tokens.")
@create_number_option("--kv-gib", metavar="GIB", help="Its size in memory, at 16 bits per value. Needs --kv-shape.")
@click.option("--kv-shape", metavar="LAYERS,HEADS,SIZE", help="The model's layers, KV heads and head size.")
@add_filter_options
@json_option
def command(
    per_minute: str | None,
    input_tokens: str | None,
    output_tokens: str | None,
    latency: str | None,
    kv_tokens: str | None,
    kv_gib: str | None,
    kv_shape: str | None,
    store_url: str | None,
    as_json: bool,
    **filters: Any,
) -> None:
    """Calculate the concurrency and rate limits that traffic needs.

    \b
      windowfit capacity --since 7d --per-minute 600 --kv-gib 40 --kv-shape 32,8,128
      windowfit capacity --per-minute 600 --input 3000/6000/9000 --output 800 --latency 4/9/15
    """
    cache_tokens = _resolve_kv_tokens(kv_tokens, kv_gib, kv_shape)
    if input_tokens is None and output_tokens is None and latency is None:
        with open_existing_store(store_url) as store:
            capacity = insight.capacity_from(store, pop_filter(filters), per_minute=per_minute, kv_tokens=cache_tokens)
    elif input_tokens is None or output_tokens is None or per_minute is None:
        raise create_usage_error("Explicit values need all of --per-minute, --input and --output.")
    else:
        reject_filters(filters)
        capacity = insight.capacity(per_minute, input_tokens, output_tokens, latency, kv_tokens=cache_tokens)
    if as_json:
        print_insight_json(capacity)
    else:
        _print_capacity(capacity)


def _resolve_kv_tokens(kv_tokens: str | None, kv_gib: str | None, kv_shape: str | None) -> str | int | None:
    """Return the size of the KV cache in tokens, from either way of specifying it."""
    if kv_gib is None and kv_shape is None:
        return kv_tokens
    shape_match = re.fullmatch(r"(\d{1,9}), ?(\d{1,9}), ?(\d{1,9})", kv_shape or "")
    if kv_tokens or not kv_gib or not shape_match:
        raise create_usage_error(
            "Pass either --kv-tokens, or --kv-gib with --kv-shape LAYERS,HEADS,SIZE, such as 32,8,128."
        )
    layer_count, head_count, head_size = map(int, shape_match.groups())
    return insight.kv_tokens_in(kv_gib, layer_count, head_count, head_size)


def _print_capacity(capacity: dict[str, Any]) -> None:
    if capacity.get("sample") == 0:
        print_text("No calls match. To use explicit values, pass --per-minute, --input, --output and --latency.")
        return
    levels = capacity["levels"].values()
    rows = (
        [label, *(format_value(level[key]) for level in levels)]
        for label, key, format_value in _ROWS
        if all(level[key] is not None for level in levels)
    )
    print_table((_format_rate(capacity["per_minute"]), "Mean", "P50", "P95", "P99"), rows)
    if capacity["slots"]:
        print_text(f"Slots needed for 99% of requests to start at once: {capacity['slots']:,}.")
    if capacity["per_minute"] is None:
        print_text("The request rate cannot be derived from these records. Pass --per-minute.")


def _format_rate(per_minute: float | None) -> str:
    if per_minute is None:
        return ""
    decimals = 0 if per_minute >= _MIN_RATE_WITHOUT_DECIMALS else 2
    return f"At {per_minute:,.{decimals}f} a minute"
