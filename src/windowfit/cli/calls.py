"""`windowfit calls`: list recorded calls, or show one."""

from typing import Any

import click

from windowfit import insight
from windowfit.cli.formatting import (
    MISSING_CELL,
    format_cost,
    format_count,
    format_duration,
    print_insight_json,
    print_table,
)
from windowfit.cli.options import json_option
from windowfit.cli.store_options import add_filter_options, add_outcome_options, open_existing_store, pop_filter
from windowfit.cli.terminal import print_text
from windowfit.errors import InvalidInput


@click.command("calls")
@click.argument("call_id", metavar="[ID]", required=False)
@add_filter_options
@add_outcome_options
@click.option("--limit", default=20, metavar="N", show_default=True, help="The page size.")
@click.option("--cursor", metavar="NEXT", help="The cursor that the previous page printed.")
@json_option
def command(call_id: str | None, store_url: str | None, as_json: bool, **options: Any) -> None:
    """List recorded calls, newest first, or show one with its cuts."""
    with open_existing_store(store_url) as store:
        if call_id:
            result = insight.call(store, call_id)
        else:
            call_filter = pop_filter(options)
            result = insight.calls(store, call_filter, **options)
    if result is None:
        raise InvalidInput(f"{store.url} has no call {call_id!r}. `windowfit calls` lists the latest.")
    if as_json:
        print_insight_json(result)
    elif call_id:
        _print_call(result)
    else:
        _print_page(result)


def _print_page(page: dict[str, Any]) -> None:
    if not page["calls"]:
        print_text("No calls match.")
        return
    headings = ("Id", "Time (UTC)", "Model", "End", "In", "Out", "Took", "Cost", "Cut")
    print_table(headings, map(_format_call_row, page["calls"]), left_columns=(0, 1, 2, 3, 8))
    if page["next"]:
        print_text(f"More: --cursor {page['next']}", to_stderr=True)


def _format_call_row(call: dict[str, Any]) -> list[str]:
    return [
        call["id"],
        f"{call['time']:%F %T}",
        call["model"],
        call["stop"] or call["outcome"],
        format_count(call["input_tokens"]),
        format_count(call["output_tokens"]),
        format_duration(call["latency"]),
        MISSING_CELL if call["cost"] is None else format_cost(call["cost"], call["currency"]),
        ", ".join(dict.fromkeys(cut["section"] for cut in call["cuts"])),
    ]


def _print_call(call: dict[str, Any]) -> None:
    first_field, *other_fields = [
        (name, _format_field(value)) for name, value in call.items() if name != "cuts" and value is not None
    ]
    # The table has no headings of its own, so the first field takes their row.
    print_table(first_field, [(name, text) for name, text in other_fields if text], left_columns=(0, 1))
    if call["cuts"]:
        print_text()
        rows = (list(map(str, cut.values())) for cut in call["cuts"])
        print_table(("Section", "Place", "Action", "Before", "After", "Reason"), rows, left_columns=(0, 1, 2, 5))


def _format_field(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}={item}" for key, item in value.items())
    return " ".join(value) if isinstance(value, list) else str(value)
