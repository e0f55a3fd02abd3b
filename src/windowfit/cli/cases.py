"""Reads the cases of a curve from JSON Lines, a JSON array or CSV."""

import csv
import io
import json
import re
from collections.abc import Iterator
from typing import Any

from windowfit.cli.files import get_display_name, read_text
from windowfit.errors import InvalidInput
from windowfit.insight.curves.cases import Case, normalize_field_name
from windowfit.json_text import LocatedValue, iter_json_values

_JSON_PREFIX = re.compile(r'\{\s*["}]|\[\s*["{\]]|\[\s*\[')
_FENCE_LINE = re.compile(r"\s*+(?:```+|~~~+)\w*\s*")
_NUMBER_SUFFIX = re.compile(r"[ _-]?\d+$")
_HEADER_SEARCH_LINES = 20
_DELIMITERS = ",;\t"  # Spreadsheets use a semicolon in locales whose decimal separator is a comma.
_LIST_FIELDS = ("documents", "evidence", "answer", "sources")
_JSON_FIELDS = ("request", "examples", "facts")


def read_cases(path: str) -> list[Case]:
    """Return the cases in `path`. Raise InvalidInput if there are none, or one is malformed."""
    text = _remove_fence(read_text(path))
    filename = get_display_name(path)
    is_json = text.lstrip().startswith(("{", "["))
    rows = list(iter_json_values(text, filename) if is_json else _iter_csv_rows(text, filename))
    if len(rows) == 1 and isinstance(rows[0].value, list):
        rows = [LocatedValue(value, f"{filename}, case {number}") for number, value in enumerate(rows[0].value, 1)]
    if not rows:
        raise InvalidInput(
            f"{filename} holds no cases. Add at least one, with a `question` and its `evidence` or `answer`."
        )
    return [Case.parse(row.value, row.location) for row in rows]


def _remove_fence(text: str) -> str:
    """Return the content of a Markdown code fence that encloses the cases, with its line numbers unchanged."""
    lines = text.split("\n")
    fence_indexes = [index for index, line in enumerate(lines) if _FENCE_LINE.fullmatch(line)]
    if not fence_indexes or any(map(_is_header, lines[: fence_indexes[0]])):  # It may be inside a quoted cell.
        return text
    start = fence_indexes[0] + 1
    stop = fence_indexes[-1] if len(fence_indexes) > 1 else len(lines)
    return "\n" * start + "\n".join(lines[start:stop])


def _iter_csv_rows(text: str, filename: str) -> Iterator[LocatedValue]:
    preamble_line_count, delimiter = _detect_csv_layout(text)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, strict=True)
    columns: list[str] = []
    line_number = 1  # The first line of the row being read. A row can span several.
    try:
        for cells in reader:
            location = f"{filename}, line {line_number}"
            line_number = reader.line_num + 1
            if reader.line_num <= preamble_line_count or _is_blank(cells):
                continue
            if not columns:
                columns = cells
            elif _is_blank(cells[len(columns) :]):
                yield LocatedValue(_parse_row(columns, cells, location), location)
            else:
                raise InvalidInput(
                    f"{location}: it has more cells than there are columns. Quote any cell that contains a comma."
                )
    except csv.Error as error:
        raise InvalidInput(
            f"{filename}, line {line_number}: this is not valid CSV ({error}). Check its quotation marks."
        ) from None


def _detect_csv_layout(text: str) -> tuple[int, str]:
    """Return the number of lines before the header, such as a title or Excel's `sep=;`, and the delimiter."""
    lines = re.split(r"\r\n?|\n", text, maxsplit=_HEADER_SEARCH_LINES)[:_HEADER_SEARCH_LINES]
    preamble_line_count = next((index for index, line in enumerate(lines) if _is_header(line)), 0)
    header = next((line for line in lines[preamble_line_count:] if re.search(r"\w", line)), "")
    return preamble_line_count, max(_DELIMITERS, key=header.count)


def _is_header(line: str) -> bool:
    cells = re.split(f"[{_DELIMITERS}]", line)
    return any(normalize_field_name(cell.strip(' "')) in ("question", "request") for cell in cells)


def _is_blank(cells: list[str]) -> bool:
    return not any(map(str.strip, cells))


def _parse_row(columns: list[str], cells: list[str], location: str) -> dict[str, Any]:
    """Return the fields of a case. A list is a JSON array, or one column per item: `document 1`, `document 2`."""
    fields: dict[str, Any] = {}
    for column, cell in zip(columns, map(str.strip, cells), strict=False):
        if not cell:
            continue
        name = normalize_field_name(column)
        list_name = normalize_field_name(_NUMBER_SUFFIX.sub("", column.strip()))
        if list_name in _LIST_FIELDS:
            value = _parse_cell(cell, column, location)
            if isinstance(value, dict) and list_name != "documents":  # Only a document can be an object.
                value = cell
            fields.setdefault(list_name, []).extend(value if isinstance(value, list) else [value])
            continue
        value = _parse_cell(cell, column, location) if name in _JSON_FIELDS else cell
        if name in fields:
            raise InvalidInput(f"{location}: two columns are named `{name}`. Remove one.")
        fields[name] = value
    return fields


def _parse_cell(cell: str, column: str, location: str) -> Any:
    """Return the decoded value of `cell` if it starts like a JSON object or array, and otherwise `cell`."""
    if not _JSON_PREFIX.match(cell):
        return cell
    try:
        return json.loads(cell)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{location}: `{column}` starts like JSON, but is not valid JSON ({error}).") from None
