"""`windowfit replay`: fit saved transcripts call by call, and compare budgets."""

from typing import Any

import click

from windowfit.budget import Budget
from windowfit.cli.budget_lists import parse_budgets
from windowfit.cli.files import get_display_name, read_text
from windowfit.cli.formatting import MISSING_CELL, format_cost, format_count, format_percent, print_table
from windowfit.cli.options import add_budget_options, api_option, json_option, model_option
from windowfit.cli.overrides import parse_integer_or_text
from windowfit.cli.progress import show_progress
from windowfit.cli.terminal import format_single_line, print_json, print_text, print_warning
from windowfit.errors import InvalidInput, InvalidSetting
from windowfit.insight.figures import create_figure
from windowfit.insight.replay import (
    DEFAULT_BUDGETS,
    Replay,
    Series,
    Transcript,
    fit_step,
    parse_log_text,
    parse_transcript,
    replay_transcripts,
)
from windowfit.insight.replay.plot import save_plot

_HEADINGS = ("Budget", "Calls cut", "Input tokens", "Cached", "Cost", "Of uncut", "User messages", "Reused lines")
_MAX_LISTED_FILES = 10
_CHART_WIDTH = 60
_CHART_LEVELS = "▁▂▃▄▅▆▇█"


@click.command("replay")
@click.argument("paths", metavar="FILE...", nargs=-1, required=True)
@click.option(
    "--budgets",
    type=parse_budgets,
    metavar="N,N,...",
    help="The input budgets to compare.  [default: max_input, or 32k,64k,128k]",
)
@click.option("--step", type=int, metavar="N", help="Print the fitted request of call N, from 1, at one budget.")
@model_option
@api_option
@click.option(
    "--split-turns/--no-split-turns",
    default=None,
    help="Replay each reply inside a request as a call.  [default: if the file has one request]",
)
@click.option(
    "--unlogged-tokens",
    type=parse_integer_or_text,
    metavar="N",
    help="The size of the instructions and tools that a log omits.  [default: from its usage]",
)
@click.option("--plot", "plot_path", metavar="FILE", help="Also plot the replay, as PNG, SVG or PDF.")
@json_option
@add_budget_options("window", "max_input", "prices", "output", "margin", "cache", "tokenizer")
def command(
    paths: tuple[str, ...],
    budgets: list[int] | None,
    step: int | None,
    plot_path: str | None,
    as_json: bool,
    budget: Budget,
    **parse_options: Any,
) -> None:
    """Show what several budgets would do to saved work. It sends nothing, and needs no key.

    FILE is a session log of Claude Code, Codex or pi, a request with its history, or JSON Lines of requests.
    """
    budgets = budgets or ([budget.max_input] if budget.max_input else list(DEFAULT_BUDGETS))
    if step is not None and (len(budgets) != 1 or plot_path):
        raise InvalidSetting("--step prints one request. Pass one budget, as in --max-input 32000, and no --plot.")
    if plot_path:
        create_figure(plot_path)  # Raises if the file type is unsupported or the extra is missing.
    transcripts = _read_transcripts(paths, parse_options)
    if step is not None:
        fitted = fit_step(transcripts, step, budgets[0], budget)
        print_json(fitted.request)
        if as_json:
            print_json(fitted.report.to_dict(), to_stderr=True)
        else:
            print_text(fitted.report, to_stderr=True)
        return

    with show_progress("Replaying", is_logged=False) as progress:
        replay = replay_transcripts(transcripts, budgets, budget, progress)
    if as_json:
        print_json(replay.to_dict())
    else:
        _print_replay(replay)
    if plot_path:
        save_plot(replay, plot_path)


def _read_transcripts(paths: tuple[str, ...], parse_options: dict[str, Any]) -> list[Transcript]:
    """Return the transcript of each of `paths`. An invalid file is skipped with a warning, unless all are invalid."""
    transcripts = []
    for path in paths:
        try:
            transcripts.append(parse_transcript(_read_entries(path), get_display_name(path), **parse_options))
        except InvalidInput as error:
            if len(paths) == 1:
                raise
            print_warning(format_single_line(f"{error} The file is skipped."))
    if not transcripts:
        raise InvalidInput(f"None of the {len(paths):,} files can be replayed.")
    return transcripts


def _read_entries(path: str) -> list[Any]:
    entries = parse_log_text(read_text(path), get_display_name(path))
    if entries.warning:
        print_warning(format_single_line(entries.warning))
    return entries.values


def _print_replay(replay: Replay) -> None:
    if len(replay.transcripts) > _MAX_LISTED_FILES:
        print_text(f"{len(replay.transcripts):,} files, {len(replay.uncut.calls):,} calls")
    else:
        for transcript in replay.transcripts:
            details = [transcript.source, f"{transcript.call_count:,} calls", *transcript.models]
            print_text(format_single_line(f"{transcript.name}: {', '.join(details)}"))
    all_series = (replay.uncut, *replay.budgets)
    print_text()
    print_table(_HEADINGS, [_format_row(series, replay) for series in all_series])
    print_text(f"\nInput tokens of each call, up to {replay.uncut.totals.max_input_tokens:,}")
    chart_rows = [(_format_budget(series), _format_chart(series, replay)) for series in all_series]
    label_width = max(len(label) for label, _ in chart_rows)
    for label, chart in chart_rows:
        print_text(f"{label:<{label_width}}  {chart}")
    print_text("\n" + "\n".join(_list_notes(replay)))


def _format_budget(series: Series) -> str:
    return format_count(series.max_input) if series.max_input else "Uncut"


def _format_row(series: Series, replay: Replay) -> list[str]:
    totals = series.totals
    uncut_cost = replay.uncut.totals.cost
    return [
        _format_budget(series),
        format_count(totals.cut_count) if series.max_input else MISSING_CELL,
        format_count(totals.input_tokens),
        format_percent(totals.cached_tokens / totals.input_tokens if totals.input_tokens else None),
        format_cost(totals.cost, replay.currency),
        format_percent(float(totals.cost / uncut_cost) if totals.cost is not None and uncut_cost else None),
        format_percent(totals.user_messages.ratio),
        format_percent(totals.reused_lines.ratio),
    ]


def _format_chart(series: Series, replay: Replay) -> str:
    """Return a sparkline of the input tokens. Each character is the largest of a range of calls."""
    sizes = [call.input_tokens for call in series.calls]
    width = min(len(sizes), _CHART_WIDTH)
    peaks = [max(sizes[index * len(sizes) // width : (index + 1) * len(sizes) // width]) for index in range(width)]
    scale = max(replay.uncut.totals.max_input_tokens, *peaks) + 1
    return "".join(_CHART_LEVELS[len(_CHART_LEVELS) * peak // scale] for peak in peaks)


def _list_notes(replay: Replay) -> list[str]:
    notes = []
    if any(series.totals.cut_count for series in replay.budgets):
        notes += [
            "User messages: the share that the cut calls still send whole.",
            "Reused lines: the same for lines of the history that the model's next tool call repeated.",
        ]
    if replay.uncut.totals.cost is None:
        notes.append("The cost is unknown: pass --model, or --prices IN,OUT.")
    else:
        notes.append("Costs assume the logged replies, and a prompt cache that does not expire.")
    if unlogged_tokens := max(transcript.unlogged_tokens for transcript in replay.transcripts):
        notes.append(
            f"Each call includes up to {unlogged_tokens:,} tokens of instructions and tools that the log omits. "
            "They are never cut."
        )
    for series in replay.budgets:
        errors = [(step, call.error) for step, call in enumerate(series.calls, 1) if call.error]
        if errors:
            step, message = errors[0]
            notes.append(
                f"At {series.max_input:,}, {len(errors):,} of {len(series.calls):,} calls do not fit, and count as "
                f"uncut. Step {step}: {message}"
            )
    return notes
