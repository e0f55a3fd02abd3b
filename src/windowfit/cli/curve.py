"""`windowfit curve`: run cases at several budgets of one section, and recommend one."""

import json
import pkgutil
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from windowfit import lore
from windowfit.budget import Budget
from windowfit.cli.budget_lists import parse_budgets
from windowfit.cli.cases import read_cases
from windowfit.cli.document_files import read_documents
from windowfit.cli.errors import EXIT_CHECK_FAILED
from windowfit.cli.files import STDIO_PATH
from windowfit.cli.options import add_budget_options, api_option, decode_argument, json_option, model_option
from windowfit.cli.progress import show_progress
from windowfit.cli.terminal import format_single_line, print_json, print_text
from windowfit.errors import InvalidSetting
from windowfit.insight.curves import DEFAULT_RUNS_DIRECTORY, Answer, Curve, Sweep, find_regressions
from windowfit.insight.curves.failures import get_short_location
from windowfit.insight.curves.measurements import FAILURE_DESCRIPTIONS
from windowfit.insight.curves.recommendation import DEFAULT_TOLERANCE, check_comparable
from windowfit.insight.curves.sweep import DEFAULT_INSTRUCTIONS, SweepEstimate
from windowfit.insight.curves.trials import compute_hash
from windowfit.insight.figures import create_figure
from windowfit.insight.serialization import format_money

if TYPE_CHECKING:
    from windowfit.cli.endpoint import Endpoint

_MAX_WORKERS = 64
_MAX_SLUG_LENGTH = 60
_JOURNAL_HASH_LENGTH = 12
_MAX_QUESTION_LENGTH = 100


def _parse_ratio(text: str) -> float:
    ratio = float(text.strip().removesuffix("%"))
    if "%" in text:
        ratio /= 100
    if not 0 <= ratio <= 1:
        raise click.BadParameter("expected a ratio from 0 to 1, such as 0.9 or 90%.")
    return ratio


def _import_function(name: str) -> Callable[..., Any]:
    """Return the function that `name` refers to as MODULE:FUNCTION. The working directory is searched first."""
    sys.path.insert(0, "")
    try:
        function: Callable[..., Any] = pkgutil.resolve_name(name.replace(".py:", ":"))
    except (ImportError, AttributeError, ValueError) as error:
        raise click.BadParameter(
            f"{error}. Expected MODULE:FUNCTION, such as grading:judge for ./grading.py."
        ) from None
    if not callable(function):
        raise click.BadParameter(f"{name} is not callable. Expected MODULE:FUNCTION.")
    return function


@click.command("curve")
@click.argument("cases_path", metavar="CASES")
@click.option("--budgets", required=True, type=parse_budgets, metavar="N,N,...", help="The token budgets to try.")
@click.option("--section", default="documents", show_default=True, help="The section to limit, or `input` for all.")
@model_option
@api_option
@click.option(
    "--documents", "documents_path", metavar="PATH", help="Documents for every case: JSON, a text file or a directory."
)
@click.option("--lore", "book_paths", multiple=True, metavar="BOOK", help="A lorebook for every case. Repeatable.")
@click.option(
    "--instructions",
    type=decode_argument,
    default=DEFAULT_INSTRUCTIONS,
    metavar="TEXT",
    help="The system prompt of cases with no request.",
)
@click.option("--rank", type=_import_function, metavar="MODULE:FUNCTION", help="A custom scorer, as for `fit`.")
@click.option("--endpoint", "endpoint_url", metavar="URL", help="Send the requests here, and grade the answers.")
@click.option("--grader", type=_import_function, metavar="MODULE:FUNCTION", help="Grades (case, reply) from 0 to 1.")
@click.option("--workers", type=click.IntRange(1, _MAX_WORKERS), default=1, show_default=True, help="Concurrent calls.")
@click.option("--yes", "-y", "is_confirmed", is_flag=True, help="Make the calls without confirmation.")
@click.option(
    "--floor", "min_quality", type=_parse_ratio, metavar="RATIO", help="The minimum quality to recommend, such as 90%."
)
@click.option("--tolerance", type=_parse_ratio, metavar="RATIO", help="The largest change to ignore.  [default: 1%]")
@click.option("--against", "baseline_path", metavar="FILE", help="A saved run to check for regressions against.")
@click.option(
    "--name", type=decode_argument, metavar="TEXT", help="The run's name.  [default: from the file and the section]"
)
@click.option(
    "--save", "output_path", metavar="FILE", help=f"The output file.  [default: a new file in {DEFAULT_RUNS_DIRECTORY}]"
)
@click.option("--plot", "plot_path", metavar="FILE", help="Also plot the run, as PNG, SVG or PDF.")
@click.option("--failures", "lists_failures", is_flag=True, help="List every failed case with its question.")
@json_option
@add_budget_options("window", "max_input", "max_cost", "prices", "output", "margin", "cache", "tokenizer")
def command(
    cases_path: str,
    documents_path: str | None,
    endpoint_url: str | None,
    grader: Callable[..., Any] | None,
    workers: int,
    is_confirmed: bool,
    min_quality: float | None,
    tolerance: float | None,
    baseline_path: str | None,
    name: str | None,
    output_path: str | None,
    plot_path: str | None,
    lists_failures: bool,
    as_json: bool,
    **sweep_options: Any,
) -> None:
    """Run a file of CASES (JSON Lines or CSV) at several budgets, and recommend the smallest adequate budget.

    Without --endpoint it measures the evidence kept and the cost, and sends nothing. After an interruption, the same
    command resumes the run. Exits with 1 if no budget reaches --floor, or the run regresses from --against.
    """
    # Every option is validated before the first paid call.
    endpoint = _create_endpoint(endpoint_url) if endpoint_url else None
    baseline = Curve.load(baseline_path) if baseline_path else None
    if grader and not endpoint:
        raise InvalidSetting("--grader has no replies to grade. Add --endpoint.")
    if output_path:
        _reject_overwrite(output_path, (cases_path, documents_path, baseline_path))
    if plot_path:
        create_figure(plot_path)  # Raises if the file type is unsupported or the extra is missing.
    sweep = _build_sweep(cases_path, documents_path, **sweep_options)
    sweep.check_measurable(bool(endpoint), grader)
    if baseline:
        check_comparable(baseline, sweep.digest, sweep.section, sweep.budgets, bool(endpoint))

    name = name or _build_run_name(cases_path, sweep.section)
    if tolerance is None:
        tolerance = DEFAULT_TOLERANCE
    run_options: dict[str, Any] = {"name": name, "floor": min_quality, "tolerance": tolerance}
    journal_path = None
    if endpoint:
        output_directory = Path(output_path).parent if output_path else DEFAULT_RUNS_DIRECTORY
        run_hash = compute_hash(endpoint_url, sweep.digest, _get_grader_fingerprint(grader))
        journal_path = output_directory / f"unfinished-{run_hash[:_JOURNAL_HASH_LENGTH]}.jsonl"
        _confirm_calls(sweep.estimate(journal_path), sweep.currency, endpoint.origin, is_confirmed)
        curve = _run_with_endpoint(sweep, endpoint, journal_path, grade=grader, workers=workers, **run_options)
    else:
        curve = sweep.run(**run_options)

    regression_messages = find_regressions(curve, baseline, tolerance) if baseline else []
    saved_path = output_path or _build_output_path(name, curve)
    curve.save(saved_path)
    if journal_path:
        journal_path.unlink(missing_ok=True)
    _print_curve(curve, baseline_path, regression_messages, as_json)
    if lists_failures:
        print_text(_format_failures(sweep), to_stderr=as_json)
    print_text(f"Saved as {saved_path}.", to_stderr=True)
    if plot_path:
        curve.plot(plot_path)
    if regression_messages or (curve.floor and curve.recommended is None):
        raise click.exceptions.Exit(EXIT_CHECK_FAILED)


def _create_endpoint(url: str) -> Endpoint:
    from windowfit.cli.endpoint import Endpoint

    return Endpoint(url)


def _reject_overwrite(output_path: str, input_paths: Iterable[str | None]) -> None:
    if any(path and Path(path).resolve() == Path(output_path).resolve() for path in input_paths):
        raise InvalidSetting(f"--save would overwrite {output_path}, which this run reads. Use another path.")


def _build_sweep(
    cases_path: str,
    documents_path: str | None,
    *,
    budgets: list[int],
    section: str,
    budget: Budget,
    book_paths: tuple[str, ...],
    **options: Any,
) -> Sweep:
    """Read the input files, and fit each case at each of `budgets`. `options` are passed to `Sweep`."""
    cases = read_cases(cases_path)
    documents = read_documents(documents_path, can_skip_files=True) if documents_path else ()
    lore_config = lore.Lore([lore.load(path) for path in book_paths]) if book_paths else None
    with show_progress("Fitting", is_logged=False) as progress:
        return Sweep(
            cases, budgets, section, budget, documents=documents, lore=lore_config, progress=progress, **options
        )


def _build_run_name(cases_path: str, section: str) -> str:
    stem = "cases" if cases_path == STDIO_PATH else Path(cases_path).stem
    return f"{stem}-{section}"


def _build_output_path(name: str, curve: Curve) -> Path:
    slug = re.sub(r"[^0-9A-Za-z]+", "-", name)[:_MAX_SLUG_LENGTH].strip("-")
    return DEFAULT_RUNS_DIRECTORY / f"{slug}-{curve.created:%Y%m%d-%H%M%S-%f}.json"


def _get_grader_fingerprint(grader: Callable[..., Any] | None) -> tuple[str, bytes | None] | None:
    """Return the name and the module source of `grader`, so that an edit invalidates the grades in the journal."""
    if grader is None:
        return None
    module = sys.modules.get(getattr(grader, "__module__", ""))
    source_path = getattr(module, "__file__", None)
    return getattr(grader, "__qualname__", ""), Path(source_path).read_bytes() if source_path else None


def _confirm_calls(estimate: SweepEstimate, currency: str | None, origin: str, is_confirmed: bool) -> None:
    """Print `estimate`, and prompt unless `is_confirmed`. Raise InvalidSetting if there is no terminal to prompt on."""
    if estimate.completed_calls:
        print_text(
            f"Resuming: {estimate.completed_calls:,} of {estimate.completed_calls + estimate.calls:,} calls are done.",
            to_stderr=True,
        )
    usage = f"{estimate.calls:,} calls to {origin}, with {estimate.input_tokens:,} input tokens."
    print_text(f"{usage} {_describe_cost(estimate, currency)}", to_stderr=True)
    if estimate.calls and not is_confirmed:
        if not sys.stdin.isatty():
            raise InvalidSetting("Nothing was sent. Add --yes to make these calls.")
        click.confirm("Continue?", abort=True, err=True)


def _describe_cost(estimate: SweepEstimate, currency: str | None) -> str:
    if estimate.input_cost is None or currency is None:
        return "The cost is unknown: pass --prices."
    input_cost = format_money(estimate.input_cost, currency)
    if estimate.max_cost is None:
        return f"They cost {input_cost}."
    return f"They cost {input_cost}, and at most {format_money(estimate.max_cost, currency)} with the replies."


def _run_with_endpoint(sweep: Sweep, endpoint: Endpoint, journal_path: Path, **run_options: Any) -> Curve:
    """Run `sweep` against `endpoint`. After a failure, `journal_path` is kept if it holds a completed call."""
    trials_by_request_id = {id(trial.request): trial for trial in sweep.trials_by_key.values()}

    def fetch_answer(request: dict[str, Any]) -> Answer:
        trial = trials_by_request_id[id(request)]
        response, latency_seconds = endpoint.fetch_response(request, trial.api, trial.model)
        text = response.text
        if response.has_tool_call:
            text += f"\n{json.dumps(response.get_tool_calls(), ensure_ascii=False)}"
        input_tokens = response.usage.input_tokens if response.usage else None
        output_tokens = response.usage.output_tokens if response.usage else None
        return Answer(text, input_tokens, output_tokens, latency_seconds, is_truncated=response.stop_reason == "length")

    try:
        with show_progress("Sending", is_logged=True) as progress:
            return sweep.run(fetch_answer, journal=journal_path, progress=progress, **run_options)
    except BaseException:
        if completed_count := sweep.estimate(journal_path).completed_calls:
            print_text(
                f"{completed_count:,} of {len(sweep.trials_by_key):,} calls are done. Run the same command to resume.",
                to_stderr=True,
            )
        else:
            journal_path.unlink(missing_ok=True)
        raise


def _print_curve(curve: Curve, baseline_path: str | None, regression_messages: list[str], as_json: bool) -> None:
    if as_json:
        comparison = {"regressions": regression_messages} if baseline_path else {}
        print_json(curve.to_dict() | comparison)
        return
    print_text(curve)
    if baseline_path:
        print_text("\n" + "\n".join(regression_messages or [f"Nothing fell below {baseline_path}."]))


def _format_failures(sweep: Sweep) -> str:
    lines = []
    for budget, failures in sweep.failures_by_budget.items():
        lines += ["", f"Failed at {budget:,}: {len(failures):,}"]
        for case, reason in failures:
            label = f"{get_short_location(case)} ({FAILURE_DESCRIPTIONS[reason]})"
            lines.append(f"  {label} {format_single_line(case.question[:_MAX_QUESTION_LENGTH])}".rstrip())
    return "\n".join(lines)
