"""`windowfit count`: count the tokens of requests or of a text."""

from dataclasses import asdict

import click

from windowfit.api import count
from windowfit.budget import Budget
from windowfit.cli.files import STDIO_PATH, get_display_name, read_text
from windowfit.cli.options import add_budget_options, api_option, json_option, model_option
from windowfit.cli.request_files import parse_entries, process_entries
from windowfit.cli.terminal import print_json, print_text
from windowfit.counting import Size
from windowfit.errors import InvalidInput
from windowfit.formats.batch_entries import RequestEntry

_JSON_DETECTION_CHARACTERS = 200


@click.command("count")
@click.argument("file", default=STDIO_PATH)
@model_option
@api_option
@click.option("--text", "as_text", is_flag=True, help="Count the input as plain text, even if it is JSON.")
@json_option
@add_budget_options("tokenizer")
def command(file: str, model: str | None, api: str | None, as_text: bool, as_json: bool, budget: Budget) -> None:
    """Count the input tokens of a request, of JSON Lines of requests, or of a plain text.

    Without FILE, standard input is read. Input that starts with { or [{ is parsed as JSON.
    """
    text = read_text(file)
    has_tokenizer = bool(model or budget.tokenizer)
    if as_text or (api is None and not _is_json(text, file)):
        size = count(text, budget, model=model)
        if as_json:
            print_json(asdict(size))
        else:
            _print_size(size, has_tokenizer)
        return

    def count_entry(entry: RequestEntry) -> None:
        if not isinstance(entry.request, dict):
            raise InvalidInput("A request must be a JSON object.")
        size = count(entry.request, budget, api=api, model=model)
        if as_json:
            print_json(asdict(size), indent=None if is_batch else 2)
        elif is_batch:
            print_text(f"{entry.location}: {_format_total(size)}")
        else:
            _print_size(size, has_tokenizer or bool(entry.request.get("model")))

    try:
        entries = parse_entries(text, file)
        is_batch = len(entries) > 1
        if is_batch and not any(entry.is_request for entry in entries):
            raise InvalidInput(f"{get_display_name(file)} contains JSON, but no request.")
        process_entries(entries, count_entry, prints_json_lines=as_json)
    except InvalidInput as error:
        raise InvalidInput(f"{error} To count it as plain text, add --text.") from None


def _is_json(text: str, path: str) -> bool:
    prefix = "".join(text[:_JSON_DETECTION_CHARACTERS].split())
    return path.lower().endswith((".json", ".jsonl")) or prefix.startswith(("{", "[{"))


def _format_total(size: Size) -> str:
    if size.exact:
        return f"{size.tokens:,} tokens"
    if size.upper > size.tokens:
        return f"about {size.tokens:,} tokens, at most {size.upper:,}"
    return f"about {size.tokens:,} tokens"


def _print_size(size: Size, has_tokenizer: bool) -> None:
    """Print the total, the sections and the notes. `has_tokenizer` is whether a model or a tokenizer was named."""
    print_text(_format_total(size))
    sections = {name.replace("_", " "): token_count for name, token_count in size.sections.items() if token_count}
    if len(sections) > 1:
        for name, token_count in sections.items():
            print_text(f"  {name:<16}{token_count:>10,}")
    for note in size.notes:
        print_text(note, to_stderr=True)
    if not has_tokenizer:
        print_text("No model is specified, so this is a conservative estimate. Add --model.", to_stderr=True)
