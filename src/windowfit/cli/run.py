"""`windowfit run`: run a program behind a private proxy."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from windowfit import validation
from windowfit.budget import Budget
from windowfit.cli.formatting import format_cost
from windowfit.cli.options import add_budget_options, resolve_config_path
from windowfit.cli.overrides import parse_assignment
from windowfit.cli.terminal import print_warning

if TYPE_CHECKING:
    from windowfit.launcher import SessionSummary

_ENABLED_SETTINGS = ("expand", "report_uncut_usage")
"""The settings that are on under `run`, unless the user sets them."""
_MAX_WARNING_COUNT = 10


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.argument("program_arguments", metavar="-- COMMAND...", nargs=-1, required=True)
@click.option("--upstream", metavar="URL", help="The server to forward to.  [default: the program's own setting]")
@click.option(
    "--client",
    "client_name",
    metavar="NAME",
    help="codex, claude, opencode, gemini, aider or other.  [default: from COMMAND]",
)
@click.option(
    "--store", "store_url", metavar="URL", help="Keep the records here.  [default: $WINDOWFIT_STORE, or none]"
)
@click.option("--quiet", "-q", "is_quiet", is_flag=True, help="Print no summary.")
@add_budget_options()
def command(
    program_arguments: tuple[str, ...],
    upstream: str | None,
    client_name: str | None,
    store_url: str | None,
    is_quiet: bool,
    budget: Budget,
) -> None:
    """Run COMMAND with each of its requests fitted, as in: windowfit run --max-input 64000 -- codex

    It configures Codex, Claude Code, opencode, Gemini CLI and Aider for this run only. Any other program gets the
    base-URL variables of the OpenAI, Anthropic and Gemini SDKs. The exit code is that of COMMAND.
    """
    from windowfit.launcher import ProgramNotStarted, SessionSummary, create_client, run_session
    from windowfit.proxy import ProxySettings

    config_path = resolve_config_path(click.get_current_context().params["config"])
    budget = _enable_default_settings(budget, config_path)
    load_settings = partial(ProxySettings.load, config_path, budget, store=store_url)
    summary = SessionSummary()
    try:
        with _defer_warnings():
            exit_code = run_session(create_client(program_arguments, client_name), load_settings, upstream, summary)
    except ProgramNotStarted as error:
        print_warning(str(error))
        raise click.exceptions.Exit(error.exit_code) from None
    if not is_quiet:
        for line in _format_summary(summary, budget):
            print_warning(line)
    raise click.exceptions.Exit(exit_code)


def _enable_default_settings(budget: Budget, config_path: str | None) -> Budget:
    """Return `budget` with each of `_ENABLED_SETTINGS` on, unless an option or the settings file has set it."""
    parameters = click.get_current_context().params
    explicit_names = [
        *(validation.read_toml(config_path) if config_path else ()),
        *(parse_assignment(text).path[0] for text in parameters["assignment_texts"]),
        *(name for name, value in parameters.items() if value is not None),
    ]
    normalized_names = {name.lower().replace("-", "_") for name in explicit_names}
    overrides: dict[str, Any] = {name: True for name in _ENABLED_SETTINGS if name not in normalized_names}
    return replace(budget, **overrides)


class _WarningCollector(logging.Handler):
    """Keeps the first distinct warnings, and counts the others."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []
        self.omitted_count = 0

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if len(self.messages) < _MAX_WARNING_COUNT and message not in self.messages:
            self.messages.append(message)
        else:
            self.omitted_count += 1


@contextmanager
def _defer_warnings() -> Iterator[None]:
    """Print the warnings that are logged during the block at its end, because the program owns the terminal."""
    collector = _WarningCollector()
    logging.root.addHandler(collector)
    try:
        yield
    finally:
        logging.root.removeHandler(collector)
        for message in collector.messages:
            print_warning(message)
        if collector.omitted_count:
            print_warning(f"Further warnings: {collector.omitted_count:,}.")


def _format_summary(summary: SessionSummary, budget: Budget) -> list[str]:
    if not summary.call_count:
        return [
            "No call reached the proxy. If the program made any, it ignored the base URL, and they were not fitted."
        ]
    counts = {
        "cut": summary.cut_count,
        "expanded": summary.expanded_count,
        "not fitted": summary.unfitted_count,
        **summary.failure_counts,
    }
    calls = "1 call" if summary.call_count == 1 else f"{summary.call_count:,} calls"
    details = [f"{count:,} {label}" for label, count in counts.items() if count]
    cached_share = f" ({summary.cached_tokens / summary.input_tokens:.0%} cached)" if summary.cached_tokens else ""
    lines = [
        f"{', '.join([calls, *details])}. "
        f"Sent {summary.input_tokens:,} input tokens{cached_share}, and cut {summary.cut_tokens:,}."
    ]
    for currency, totals in summary.costs_by_currency.items():
        line = f"Cost {format_cost(totals.cost, currency, summary.unpriced_count)}."
        if totals.saved_cost:
            verb = "saved" if totals.saved_cost > 0 else "added"
            line += f" Fitting {verb} about {format_cost(abs(totals.saved_cost), currency)}, net of caching."
        lines.append(line)
    if summary.is_shadow:
        lines.append("In shadow mode nothing is cut: the cuts and the saving are what fitting would have done.")
    if not (summary.cut_count or budget.max_input or budget.window or budget.max_cost):
        lines.append("The budget was the model's whole window. To set a smaller one, pass --max-input.")
    return lines
