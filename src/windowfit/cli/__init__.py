"""The `windowfit` program. Each subcommand is the `command` of the module with its name, which is imported on use."""

import atexit
import gc
import os
import sys
from importlib import import_module
from typing import Any, NoReturn

import click

from windowfit.cli.errors import EXIT_INTERRUPTED, format_error, get_exit_code
from windowfit.errors import suggest_name

# The summaries are listed here so that `--help` imports no command module.
COMMANDS = {
    "run": "Run a coding agent, or any program, with its requests fitted.",
    "fit": "Fit a request into its budget, and report what was cut.",
    "replay": "Show what several budgets would do to a saved session.",
    "count": "Count the tokens of a request or a text.",
    "models": "Show models' context windows, token limits and prices.",
    "lore": "Show the lore that a conversation activates, or check lorebooks.",
    "read": "Answer a question from files of any length, in stages.",
    "write": "Write a long report from an outline, section by section.",
    "serve": "Run a proxy that fits each request before forwarding it.",
    "ui": "Serve the dashboard.",
    "stats": "Show token usage, cost and cuts.",
    "calls": "List recorded calls, or show one.",
    "cost": "Forecast cost, from records or explicit values.",
    "capacity": "Calculate the concurrency and rate limits that traffic needs.",
    "alerts": "Check the alert rules; exit with 1 if any fires.",
    "quotas": "Show what each quota has used and has left.",
    "advice": "Propose each task's output limit.",
    "curve": "Run cases at several budgets, and recommend one.",
    "export": "Write the records as CSV or JSON Lines.",
    "score": "Attach a quality score to a call.",
    "prune": "Delete old records and conversation state.",
}


class _LazyGroup(click.Group):
    """Imports commands on demand, and reports each error as one line and an exit code."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"{__name__}.{cmd_name}").command
        return command

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        name = args[0]
        if not ctx.resilient_parsing and not name.startswith("-") and name not in COMMANDS:
            ctx.fail(f"There is no command {name!r}. {suggest_name(name, COMMANDS)}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def main(self, *args: Any, **kwargs: Any) -> NoReturn:
        atexit.register(gc.freeze)  # Deallocating a vocabulary at exit would take a third of a short run.
        kwargs["standalone_mode"] = False
        try:
            exit_code: int | None = super().main(*args, **kwargs)
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
            exit_code = error.exit_code
        except click.Abort:
            exit_code = EXIT_INTERRUPTED
        except Exception as error:
            if os.environ.get("WINDOWFIT_DEBUG"):
                raise
            click.echo(f"windowfit: {format_error(error)}", err=True)
            exit_code = get_exit_code(error)
        sys.exit(exit_code or 0)


@click.group("windowfit", cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="windowfit", message="windowfit %(version)s")
def main() -> None:
    """Fit any LLM request into a token budget, keep what the answer needs, and see what was cut."""
