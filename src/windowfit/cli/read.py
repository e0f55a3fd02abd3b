"""`windowfit read`: answer a question from files that exceed the context window."""

from dataclasses import replace
from typing import Any

import click

from windowfit.budget import Budget
from windowfit.cli.files import STDIO_PATH
from windowfit.cli.options import decode_argument
from windowfit.cli.staged_call import StagedCallOptions, add_staged_call_options, run_staged_call


@click.command("read")
@click.argument("question", type=decode_argument)
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@add_staged_call_options
def command(question: str, paths: tuple[str, ...], budget: Budget, **options: Any) -> None:
    """Answer QUESTION from text, PDF, DOCX, HTML or CSV files, directories, JSON lists or standard input.

    Nothing is omitted: input that exceeds the window is read in parts, and the notes on them are merged. The answer
    goes to standard output. Standard error gets the progress, and the character range that each call read.
    """
    on_length = "continue" if budget.length_policy in ("auto", "pass") else budget.on_length
    budget = replace(budget, output=budget.output or "chat", on_length=on_length)
    run_staged_call(question, paths or (STDIO_PATH,), budget, StagedCallOptions(**options))
