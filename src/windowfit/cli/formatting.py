"""Formats the results of `insight` queries as tables or JSON."""

from collections.abc import Container, Iterable, Sequence
from decimal import Decimal
from typing import Any

import click

from windowfit import insight
from windowfit.cli.terminal import format_single_line, print_text
from windowfit.insight.serialization import format_money

MISSING_CELL = "-"

_CONSOLE_WIDTH_COLUMNS = 10_000  # Wide enough that rich wraps no cell.


def print_insight_json(value: Any) -> None:
    click.echo(insight.to_json(value, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], left_columns: Container[int] = (0,)) -> None:
    """Print a plain-text table. Columns are right-aligned, except those whose index is in `left_columns`."""
    from rich.console import Console
    from rich.table import Column, Table

    columns = (
        Column(format_single_line(heading), justify="left" if index in left_columns else "right")
        for index, heading in enumerate(headings)
    )
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(format_single_line, row))
    console = Console(width=_CONSOLE_WIDTH_COLUMNS, markup=False, emoji=False, highlight=False, color_system=None)
    with console.capture() as capture:
        console.print(table)
    print_text("\n".join(line.rstrip() for line in capture.get().splitlines()))


def format_count(value: float | None) -> str:
    return MISSING_CELL if value is None else f"{value:,.0f}"


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING_CELL
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{1000 * seconds:.0f} ms"


def format_percent(ratio: float | None) -> str:
    return MISSING_CELL if ratio is None else f"{ratio:.1%}"


def format_cost(amount: Decimal | None, currency: str | None = None, unpriced_call_count: int = 0) -> str:
    """Return `amount` with its currency. With a nonzero `unpriced_call_count`, it is marked as a lower bound."""
    text = format_money(amount, currency)
    return f"at least {text}" if unpriced_call_count and amount is not None else text
