"""Files of requests: one object, an array or JSON Lines. A request may be in a provider's batch API envelope."""

from collections.abc import Callable, Sequence

import click

from windowfit.cli.errors import add_error_location, format_error, get_exit_code
from windowfit.cli.files import get_display_name
from windowfit.cli.terminal import print_json, print_warning
from windowfit.errors import DoesNotFit, InvalidInput, InvalidSetting
from windowfit.formats.batch_entries import RequestEntry
from windowfit.json_text import iter_json_values


def parse_entries(text: str, path: str) -> list[RequestEntry]:
    """Return the entries of `text`, read from `path`. Raise InvalidInput if there are none, or all are messages."""
    filename = get_display_name(path)
    entries = [RequestEntry(value, location) for value, location in iter_json_values(text, filename)]
    if len(entries) == 1:
        value = entries[0].value
        if isinstance(value, list):
            entries = [RequestEntry(item, f"{filename}[{index}]") for index, item in enumerate(value)]
        else:
            entries = [RequestEntry(value, filename)]
    if not entries:
        raise InvalidInput(f"{filename} contains no request.")
    if all(isinstance(entry.value, dict) and "role" in entry.value for entry in entries):
        raise InvalidInput(
            f'{filename} contains only messages. Put them in a request: {{"model": ..., "messages": [...]}}.'
        )
    return entries


def process_entries(
    entries: Sequence[RequestEntry], process_entry: Callable[[RequestEntry], None], *, prints_json_lines: bool
) -> None:
    """Call `process_entry` on each of `entries`.

    The error of a single entry propagates. In a batch, each error is printed and processing continues, and the program
    then exits with the code of the first. With `prints_json_lines`, a failed entry prints `null`, so that the output
    stays aligned with the input.
    """
    if len(entries) == 1:
        with add_error_location(entries[0].location):
            process_entry(entries[0])
        return
    exit_codes = []
    for entry in entries:
        try:
            process_entry(entry)
        except (InvalidInput, InvalidSetting, DoesNotFit) as error:
            print_warning(f"{entry.location}: {format_error(error)}")
            exit_codes.append(get_exit_code(error))
            if prints_json_lines:
                print_json(None)
    if exit_codes:
        print_warning(f"{len(exit_codes):,} of {len(entries):,} requests failed.")
        raise click.exceptions.Exit(exit_codes[0])
