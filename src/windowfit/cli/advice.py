"""`windowfit advice`: propose an output limit for each task."""

from typing import Any

import click

from windowfit import insight
from windowfit.cli.formatting import format_count, print_insight_json, print_table
from windowfit.cli.options import decode_argument, json_option
from windowfit.cli.store_options import add_filter_options, open_existing_store, pop_filter
from windowfit.cli.terminal import print_text


@click.command("advice")
@add_filter_options
@click.option(
    "--task-tag",
    default="task",
    type=decode_argument,
    metavar="NAME",
    show_default=True,
    help="The tag that identifies a task.",
)
@click.option(
    "--min-calls",
    default=50,
    type=click.IntRange(1),
    metavar="N",
    show_default=True,
    help="The minimum calls per task.",
)
@json_option
def command(store_url: str | None, task_tag: str, min_calls: int, as_json: bool, **filters: Any) -> None:
    """Propose each task's output limit, from 7 days of replies."""
    call_filter = pop_filter(filters)
    with open_existing_store(store_url) as store:
        tasks = insight.advice(store, call_filter, task_tag, min_calls)
    if as_json:
        print_insight_json({"tasks": tasks})
    elif tasks:
        headings = (task_tag, "Replies", "Cut", "Limit", "Proposed", "Why")
        print_table(headings, map(_format_task_row, tasks), left_columns=(0, 5))
    else:
        print_text("No replies match. Use --since for a period longer than 7 days.")


def _format_task_row(task: dict[str, Any]) -> list[str]:
    counts = (format_count(task[key]) for key in ("calls", "cut_replies", "limit", "proposed"))
    return [task["task"] or "(none)", *counts, task["message"]]
