"""Tables with a header: CSV, TSV, tables with pipes, and the aligned columns that command-line tools print."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from windowfit.fitting.text.shortening.columns import MIN_RECORDS, RecordSummary
from windowfit.fitting.text.shortening.lines import LinePart, Lines
from windowfit.fitting.text.shortening.structure import Highlight, Structure

_DELIMITERS = ("\t", ",", ";", "|", "│")
_ALIGNED = "  "
_SINGLE_SPACED = " "
_MAX_HEADER_INDEX = 8
_MAX_COLUMN_NAME_CHARACTERS = 48
_MAX_COLUMN_NAME_SPACES = 4
_SAMPLE_LINES = 30
_MIN_CONFORMING_SHARE = 0.8
_IRREGULAR_ROW_SALIENCE = 0.5

_RULE = re.compile(r"[\s|+:=─━┼├┤┌┐└┘┬┴│-]+$")
_COLUMN_GAP = re.compile(r"\s{2,}")
_COLUMN_NAME = re.compile(r"(?!\d|.*(?:[=\[{]|: ))")


class _Row(NamedTuple):
    lines: range
    cells: list[str]


class TableLayout(NamedTuple):
    header: str
    """The line of the column names, with its line break."""
    record_offsets: list[int]
    """The offset in the text at which each record starts. A quoted cell can make a record span several lines."""


def split_table(structure: Structure, lines: Lines) -> LinePart | None:
    """Split `lines` into a header and records. Return None if they are not a table."""
    rows = _find_rows(lines.contents)
    return _add_rows(structure, lines, rows) if rows else None


def find_table_layout(text: str) -> TableLayout | None:
    """Return the header and the records of `text`, or None if it is not a table."""
    lines = text.split("\n")
    rows = _find_rows([line.removeprefix("\ufeff").removesuffix("\r") for line in lines])
    if not rows:
        return None
    line_offsets = list(accumulate([len(line) + 1 for line in lines], initial=0))
    header, *records = rows
    header_text = text[line_offsets[header.lines.start] : line_offsets[header.lines.stop]]
    return TableLayout(header_text.removeprefix("\ufeff"), [line_offsets[record.lines.start] for record in records])


def _find_rows(contents: Sequence[str]) -> list[_Row]:
    """Return the header and the records in the lines `contents`, or no rows if they are not a table."""
    for header_index, header in enumerate(contents[:_MAX_HEADER_INDEX]):
        for delimiter in _list_delimiters(header):
            sample = _parse_rows(contents[: header_index + _SAMPLE_LINES], header_index, delimiter)
            if _is_table(sample) and (delimiter != _SINGLE_SPACED or _has_numeric_column(sample)):
                rows = _parse_rows(contents, header_index, delimiter)
                if _is_table(rows):
                    return rows
    return []


def _list_delimiters(header: str) -> Iterator[str]:
    if _RULE.match(header):
        return
    yield from (delimiter for delimiter in _DELIMITERS if delimiter in header)
    if _ALIGNED in header.strip():
        yield _ALIGNED
    if header.isupper() or _ALIGNED in header.strip():
        yield _SINGLE_SPACED


def _parse_rows(contents: Sequence[str], start: int, delimiter: str) -> list[_Row]:
    """Return the rows from the line at `start` on, without rules and empty rows. Return none if they are malformed."""
    if delimiter in (_ALIGNED, _SINGLE_SPACED):
        last_column = len(contents[start].split()) - 1
        rows = [
            _Row(
                range(index, index + 1),
                _COLUMN_GAP.split(line.strip()) if delimiter == _ALIGNED else line.strip().split(None, last_column),
            )
            for index, line in enumerate(contents[start:], start)
        ]
    else:
        rows = []
        reader = csv.reader(contents[start:], delimiter=delimiter, quotechar='"' if delimiter in ",;" else None)
        row_start = start
        try:
            for cells in reader:
                rows.append(_Row(range(row_start, start + reader.line_num), list(map(str.strip, cells))))
                row_start = start + reader.line_num
        except csv.Error:
            return []
    return [row for row in rows if any(row.cells) and not _RULE.match(contents[row.lines.start])]


def _is_table(rows: Sequence[_Row]) -> bool:
    if len(rows) <= MIN_RECORDS:
        return False
    header, *records = rows
    names = list(filter(None, header.cells))
    if len(set(names)) < 2 or not all(map(_is_column_name, names)):
        return False
    conforming = [record for record in records if len(record.cells) == len(header.cells)]
    if len(conforming) < _MIN_CONFORMING_SHARE * len(records):
        return False
    # The first line of a log or a list repeats words of the other lines, and a header does not.
    repeating_count = sum(any(name in record.cells for name in names) for record in conforming[:_SAMPLE_LINES])
    return repeating_count <= 1


def _has_numeric_column(rows: Sequence[_Row]) -> bool:
    """Any text can be split at spaces. It is a table only if one of the resulting columns holds numbers."""
    records = rows[1:]
    counts = Counter(column for record in records for column, cell in enumerate(record.cells) if cell[0].isdigit())
    return max(counts.values(), default=0) >= _MIN_CONFORMING_SHARE * len(records)


def _is_column_name(name: str) -> bool:
    is_short = len(name) <= _MAX_COLUMN_NAME_CHARACTERS and name.count(" ") <= _MAX_COLUMN_NAME_SPACES
    is_year = name.isdigit() and name.startswith(("19", "20")) and len(name) == len("2000")
    return is_short and (is_year or bool(_COLUMN_NAME.match(name)))


def _add_rows(structure: Structure, lines: Lines, rows: Sequence[_Row]) -> LinePart:
    part = LinePart(structure, lines)
    header, *body = rows
    part.add_units(0, body[0].lines.start)
    records = []
    fields = []
    irregular_count = 0
    for row in body:
        part.add_units(row.lines.start, row.lines.stop)
        pieces = part.pieces[row.lines.start : row.lines.stop]
        if 2 * len(row.cells) <= len(header.cells):  # A status line or a total is not a record.
            irregular_count += 1
            structure.highlights.append(Highlight(_IRREGULAR_ROW_SALIENCE / irregular_count, pieces))
            continue
        for piece in pieces:
            structure.dependencies[piece] = (part.pieces[header.lines.start], pieces.start)
        records.append(pieces)
        if len(row.cells) == len(header.cells):
            fields.append({name: cell for name, cell in zip(header.cells, row.cells, strict=True) if name})
        else:
            fields.append({})
    structure.outline.append((0, part.pieces[header.lines.start : header.lines.stop]))
    part.summaries.append(RecordSummary(structure, records, fields))
    return part
