"""`windowfit write`: write a report that exceeds the output limit."""

from dataclasses import replace
from typing import Any

import click

from windowfit.budget import MAX_ROUNDS, Budget
from windowfit.cli.options import decode_argument
from windowfit.cli.staged_call import StagedCallOptions, add_staged_call_options, run_staged_call


@click.command("write")
@click.argument("request", type=decode_argument)
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@click.option(
    "--sections",
    "max_sections",
    type=click.IntRange(1, MAX_ROUNDS),
    default=8,
    show_default=True,
    help="The maximum number of sections.",
)
@add_staged_call_options
def command(request: str, paths: tuple[str, ...], max_sections: int, budget: Budget, **options: Any) -> None:
    """Write the report that REQUEST asks for: an outline first, then one call for each section.

    Each PATH is a source: a text file, a directory, a JSON list of documents, or - for standard input. Sources that
    exceed the window are read in stages first. --output is the limit of one section.
    """
    budget = replace(budget, output=budget.output or "report", on_length="outline", max_rounds=max_sections)
    run_staged_call(request, paths, budget, StagedCallOptions(**options))
