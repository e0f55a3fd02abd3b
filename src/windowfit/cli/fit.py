"""`windowfit fit`: fit requests, and report what was cut."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from windowfit.api import fit
from windowfit.budget import Budget
from windowfit.cli.document_files import read_documents
from windowfit.cli.files import STDIO_PATH, read_json, read_json_list, read_text, write_json
from windowfit.cli.options import add_budget_options, api_option, decode_argument, omit_unset_options
from windowfit.cli.request_files import parse_entries, process_entries
from windowfit.cli.terminal import print_json, print_text
from windowfit.errors import InvalidSetting
from windowfit.fitting.report import Report
from windowfit.formats.batch_entries import RequestEntry
from windowfit.options import FitKeywords

if TYPE_CHECKING:
    from windowfit.fitting.summaries import Summarizer
    from windowfit.lore import Lore


def _parse_indexes(text: str) -> list[int]:
    try:
        return [int(index) for index in text.replace(",", " ").split()]
    except ValueError:
        raise click.BadParameter("expected indexes of messages, such as 1,4,-2.") from None


@click.command("fit")
@click.argument("file", default=STDIO_PATH)
@click.option(
    "--model",
    "models",
    multiple=True,
    metavar="NAME",
    help="The model; repeat it to fit all.  [default: the request's]",
)
@api_option
@click.option(
    "--documents",
    "document_paths",
    multiple=True,
    metavar="PATH",
    help="A JSON list, a text, PDF, DOCX or HTML file, or a directory. Repeatable.",
)
@click.option("--examples", "examples_path", metavar="FILE", help="Pairs of input and output, as JSON or JSON Lines.")
@click.option(
    "--fact", "facts", multiple=True, type=decode_argument, metavar="TEXT", help="Text that is never cut. Repeatable."
)
@click.option("--keep", multiple=True, type=_parse_indexes, metavar="N,N,...", help="Messages to pin, by index from 0.")
@click.option("--lore", "book_paths", multiple=True, metavar="BOOK", help="A lorebook. Repeatable.")
@click.option("--user", type=decode_argument, metavar="NAME", help="The value of {{user}} in lore.")
@click.option("--char", type=decode_argument, metavar="NAME", help="The value of {{char}} in lore.")
@click.option(
    "--lore-state", "lore_state_path", metavar="FILE", help="Stores lore timers between runs: read, then updated."
)
@click.option("--summary", "summary_path", metavar="FILE", help="Stores the summary between runs: read, then updated.")
@click.option(
    "--summarize", "summary_model", metavar="MODEL", help="Summarise what is cut with this model. Needs --endpoint."
)
@click.option("--endpoint", "endpoint_url", metavar="URL", help="The summariser's server.")
@click.option("--json", "as_json", is_flag=True, help="Write the report as JSON.")
@click.option("--quiet", "-q", "is_quiet", is_flag=True, help="Write no report.")
@add_budget_options()
def command(
    file: str,
    models: tuple[str, ...],
    api: str | None,
    document_paths: tuple[str, ...],
    examples_path: str | None,
    facts: tuple[str, ...],
    keep: tuple[list[int], ...],
    book_paths: tuple[str, ...],
    user: str | None,
    char: str | None,
    lore_state_path: str | None,
    summary_path: str | None,
    summary_model: str | None,
    endpoint_url: str | None,
    as_json: bool,
    is_quiet: bool,
    budget: Budget,
) -> None:
    """Fit the request in FILE into its budget.

    The request goes to standard output, and the report to standard error. Without FILE, standard input is read. For
    JSON Lines, the output has a line for each request, which is null if it failed.
    """
    if [file, *document_paths, examples_path].count(STDIO_PATH) > 1:
        raise InvalidSetting("Standard input can be read only once. Pass the request as a file.")
    if lore_state_path and not book_paths:
        raise InvalidSetting("--lore-state requires a lorebook. Add --lore.")
    entries = parse_entries(read_text(file), file)
    is_batch = len(entries) > 1
    if is_batch and (lore_state_path or summary_path):
        raise InvalidSetting("--lore-state and --summary apply to one conversation. Pass one request at a time.")
    overflow_policies = {budget.overflow, *(overrides.get("overflow", "cut") for overrides in budget.models.values())}
    can_skip_files = overflow_policies == {"cut"}
    options: FitKeywords = {
        "api": api,
        "model": models or None,
        "documents": [
            document for path in document_paths for document in read_documents(path, can_skip_files=can_skip_files)
        ],
        "examples": _read_examples(examples_path) if examples_path else (),
        "facts": facts,
        "keep": [index for indexes in keep for index in indexes],
        "lore": _load_lore(book_paths, _read_state(lore_state_path), user=user, char=char) if book_paths else None,
        "summary": _read_state(summary_path),
        "summarize": _resolve_summarizer(summary_model, endpoint_url, budget),
    }
    request_indent = None if is_batch or file.lower().endswith(".jsonl") else 2

    def fit_entry(entry: RequestEntry) -> None:
        fitted = fit(entry.request, budget, **options)
        if summary_path and fitted.summary != options["summary"]:
            write_json(summary_path, fitted.summary)
        if lore_state_path and fitted.lore:
            write_json(lore_state_path, fitted.lore.state.to_dict())
        print_json(entry.wrap_request(fitted.request), request_indent)
        if not is_quiet:
            _print_report(fitted.report, entry.location, as_json=as_json, is_batch=is_batch)

    process_entries(entries, fit_entry, prints_json_lines=True)


def _print_report(report: Report, location: str, *, as_json: bool, is_batch: bool) -> None:
    if as_json:
        print_json(report.to_dict() | {"place": location}, indent=None if is_batch else 2, to_stderr=True)
    elif is_batch:
        print_text(f"{location}: {_format_report_line(report)}", to_stderr=True)
    else:
        print_text(report, to_stderr=True)


def _format_report_line(report: Report) -> str:
    cut_sections = dict.fromkeys(cut.section.replace("_", " ") for cut in report.cuts)
    sizes = f"{sum(report.before.values()):,} to {report.input_tokens:,} of {report.input_budget:,} tokens"
    return " ".join([f"{sizes}; cut: {', '.join(cut_sections) or 'nothing'}.", *report.notes])


def _read_examples(path: str) -> list[Any]:
    items = read_json_list(path)
    # A JSON Lines file with a single pair is read as a list of two strings.
    is_single_pair = bool(items) and all(isinstance(item, str) for item in items)
    return [items] if is_single_pair else items


def _read_state(path: str | None) -> Any:
    """Return the JSON value that an earlier run saved in `path`, or None if the file is missing or empty."""
    if path == STDIO_PATH:
        raise InvalidSetting("--lore-state and --summary are also written, so each needs a file.")
    if path and Path(path).exists() and Path(path).stat().st_size:
        return read_json(path)
    return None


def _load_lore(book_paths: Sequence[str], saved_state: Any, **macro_values: str | None) -> Lore:
    from windowfit import lore

    books = [lore.load(path) for path in book_paths]
    state = None if saved_state is None else lore.State.from_dict(saved_state)
    return lore.Lore(books, state=state, **omit_unset_options(macro_values))


def _resolve_summarizer(model: str | None, endpoint_url: str | None, budget: Budget) -> Summarizer | None:
    if not model and not endpoint_url:
        return None
    if not model or not endpoint_url:
        raise InvalidSetting("--summarize MODEL and --endpoint URL require each other. Pass both.")
    from windowfit.cli.summarizer import create_endpoint_summarizer

    return create_endpoint_summarizer(model, endpoint_url, budget)
