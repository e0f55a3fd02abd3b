"""Splits the text of a log into the entries that `parse_transcript` takes."""

from typing import Any, NamedTuple

from windowfit.errors import InvalidInput
from windowfit.formats.batch_entries import RequestEntry
from windowfit.json_text import parse_json_list


class LogEntries(NamedTuple):
    values: list[Any]
    warning: str | None


def parse_log_text(text: str, name: str) -> LogEntries:
    """Return the JSON values in `text`, without batch envelopes and without a last line that is still being written."""
    warning = None
    try:
        values = parse_json_list(text, name)
    except InvalidInput as error:
        complete_lines, _, _ = text.rpartition("\n")
        if not complete_lines.rstrip().endswith("}"):
            raise
        try:
            values = parse_json_list(complete_lines, name)
        except InvalidInput:
            raise error from None
        warning = f"{name}: the last line is incomplete, and is skipped."
    entries = [RequestEntry(value, name) for value in values]
    return LogEntries([entry.request if entry.is_request else entry.value for entry in entries], warning)
