"""Parses JSON and JSON Lines as people save them. The command line and the dashboard accept the same files."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from windowfit.errors import InvalidInput

# Byte-order marks are skipped like whitespace, because files joined by `cat` each contribute one.
_VALUE_START = re.compile(r"[^\s\ufeff]")


class LocatedValue(NamedTuple):
    value: Any
    location: str
    """The file and the line or index of `value`, for error messages."""


def decode_text(content: bytes, filename: str) -> str:
    """Return `content` as text. Raise InvalidInput, with `filename` and the line number, if it is not Unicode."""
    try:
        return content.decode(json.detect_encoding(content))  # PowerShell's `>` writes UTF-16.
    except UnicodeDecodeError as error:
        line_number = content.count(b"\n", 0, error.start) + 1
        raise InvalidInput(
            f"{filename}, line {line_number}: this is not UTF-8 text. Save it as plain text in UTF-8."
        ) from None


def iter_json_values(text: str, filename: str) -> Iterator[LocatedValue]:
    """Yield each top-level JSON value of `text`: a single value, JSON Lines, or concatenated values as `jq` prints.

    Raise InvalidInput, with `filename` and the line number, at the first invalid value.
    """
    decoder = json.JSONDecoder(parse_constant=_reject_constant)
    start = end = 0
    line_number = 1
    while match := _VALUE_START.search(text, end):
        line_number += text.count("\n", start, match.start())
        start = match.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            location = f"{filename}, line {error.lineno}, column {error.colno}"
            raise InvalidInput(f"{location}: this is not valid JSON ({error.msg.removesuffix(' at')}).") from None
        except RecursionError:
            raise InvalidInput(f"{filename}, line {line_number}: this JSON is nested too deeply.") from None
        except ValueError as error:
            raise InvalidInput(f"{filename}, from line {line_number}: this is not valid JSON ({error}).") from None
        yield LocatedValue(value, f"{filename}, line {line_number}")


def _reject_constant(name: str) -> None:
    raise ValueError(f"it contains {name}; use null or a number")


def parse_json_list(text: str, filename: str) -> list[Any]:
    """Return the items of the JSON array or the JSON Lines in `text`."""
    match [value for value, _ in iter_json_values(text, filename)]:
        case [list() as items]:
            return items
        case values:
            return values


def parse_json_value(text: str, filename: str) -> Any:
    """Return the JSON value in `text`. Raise InvalidInput unless there is exactly one."""
    values = [value for value, _ in iter_json_values(text, filename)]
    if len(values) != 1:
        raise InvalidInput(f"{filename} must contain one JSON value; got {len(values):,}.")
    return values[0]
