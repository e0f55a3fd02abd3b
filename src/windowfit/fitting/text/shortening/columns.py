"""Finds the rare and extreme values in the columns of records, and describes what each column holds."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import isfinite, log
from operator import itemgetter
from typing import NamedTuple

from windowfit.fitting.text.shortening.structure import Highlight, PieceSelection, Structure

MIN_RECORDS = 5
"""Fewer values have no distribution to describe."""
ANOMALY_SALIENCE = 0.3
"""The lowest salience of an anomaly. The ordinary extremes of a column have less."""

_MAX_COLUMNS = 40
_RARE_SHARE = 0.05
_MIN_SURPRISE_NATS = 1.5
_MAX_SURPRISE_NATS = 5
_MIN_NUMERIC_SHARE = 0.8
_OUTLIER_SPREADS = 3
"""An outlier is this many interdecile ranges from the median."""
_MAXIMUM_SALIENCE = 0.15
_MINIMUM_SALIENCE = 0.1
_EXTREME_COUNT = 5
_MAX_LISTED_VALUES = 6
_MAX_VALUE_CHARACTERS = 32
_SAMPLE_VALUES = 20

_QUANTITY = re.compile(r"[$€£¥₹]?([-+]?\d[\d,]*+(?:\.\d+)?) ?(%|[A-Za-zµ]{1,3})?")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_VARIABLE_WORD = re.compile(r"(?<![^\W_])[^\W\d_]*+\d[^\W_]*+")
_UNIT_FACTORS = {"ns": 1e-9, "µs": 1e-6, "us": 1e-6, "ms": 1e-3, "s": 1, "min": 60, "h": 3600, "d": 86400} | {
    prefix + suffix: 1000**power for power, prefix in enumerate("KMGT", 1) for suffix in ("", "B", "i", "iB")
}


class ColumnAnalysis(NamedTuple):
    description: str
    """Empty if the values are all different and have no order."""
    saliences: list[tuple[float, int]]
    """The salience and the position of each value that stands out."""


def analyze_column(values: Sequence[str]) -> ColumnAnalysis:
    """Return a description of `values`, and those that are rare or extreme."""
    counts = Counter(values)
    saliences = list(_find_rare_values(values, counts))
    if len(counts) <= _MAX_LISTED_VALUES and max(map(len, counts)) <= _MAX_VALUE_CHARACTERS:
        return ColumnAnalysis(_format_counts(counts), saliences)

    numbers = _parse_numbers(counts)
    if numbers:
        positions = [position for position, value in enumerate(values) if value in numbers]
        positions.sort(key=lambda position: numbers[values[position]])
        others = Counter({value: count for value, count in counts.items() if value not in numbers})
        description = f"{_truncate_value(values[positions[0]])} to {_truncate_value(values[positions[-1]])}"
        if others:
            description += f", {_format_counts(others)}"
        kinds = ["" if value in numbers else f"{value} " for value in values]
        saliences += _find_rare_values(kinds, Counter(kinds))
        saliences += _find_extremes(positions, [numbers[values[position]] for position in positions])
        return ColumnAnalysis(description, saliences)
    if all(map(_DATE.match, values[:_SAMPLE_VALUES])):
        dates = list(filter(_DATE.match, counts))
        earliest, latest = min(dates), max(dates)
        saliences += [(_MAXIMUM_SALIENCE, values.index(latest)), (_MINIMUM_SALIENCE, values.index(earliest))]
        return ColumnAnalysis(f"{_truncate_value(earliest)} to {_truncate_value(latest)}", saliences)
    if 2 * len(counts) <= len(values):
        return ColumnAnalysis(_format_counts(counts), saliences)
    # Values that differ only in their ids or numbers have the same template, and a rare template stands out.
    templates = [_VARIABLE_WORD.sub("0", value[: 4 * _MAX_VALUE_CHARACTERS]) for value in values]
    saliences += _find_rare_values(templates, Counter(templates))
    # A column of unique values has no description, because a small model takes "id: 400 distinct" for an id.
    return ColumnAnalysis(f"{len(counts)} distinct values" if len(counts) < len(values) else "", saliences)


def _find_rare_values(values: Sequence[str], counts: Counter[str]) -> Iterator[tuple[float, int]]:
    """Yield the values that are much more surprising than the column's entropy. Repeats of one count for less."""
    total = len(values)
    entropy = sum(count * log(total / count) for count in counts.values()) / total
    surprises = {
        value: log(total / count) - entropy for value, count in counts.items() if count <= max(1, _RARE_SHARE * total)
    }
    rare = {value: surprise for value, surprise in surprises.items() if surprise >= _MIN_SURPRISE_NATS}
    if rare:
        occurrences: Counter[str] = Counter()
        for position, value in enumerate(values):
            if value in rare:
                occurrences[value] += 1
                yield min(rare[value] / _MAX_SURPRISE_NATS, 1) / occurrences[value] ** 0.5, position


def _parse_numbers(counts: Counter[str]) -> dict[str, float]:
    """Map the numeric values to their numbers. Return nothing unless most values are numeric."""
    numbers = {}
    failure_budget = (1 - _MIN_NUMERIC_SHARE) * len(counts) + 1
    for value in counts:
        number = _parse_number(value)
        if number is not None and isfinite(number):
            numbers[value] = number
        elif (failure_budget := failure_budget - 1) < 0:
            return {}
    return numbers


def _parse_number(value: str) -> float | None:
    try:
        return float(value)
    except ValueError:
        quantity = _QUANTITY.fullmatch(value)
    if quantity is None:
        return None
    digits, unit = quantity.groups()
    return float(digits.replace(",", "")) * _UNIT_FACTORS.get(unit, 1)


def _find_extremes(positions: list[int], numbers: list[float]) -> Iterator[tuple[float, int]]:
    """Yield the highest and lowest of `numbers`, which are ascending. An outlier has a high salience."""
    decile = len(numbers) // 10
    median = numbers[len(numbers) // 2]
    spread = numbers[-1 - decile] - numbers[decile]
    for rank in range(min(_EXTREME_COUNT, len(numbers) // 2)):
        for index, salience in ((-1 - rank, _MAXIMUM_SALIENCE), (rank, _MINIMUM_SALIENCE)):
            is_outlier = abs(numbers[index] - median) > _OUTLIER_SPREADS * spread
            yield (1 / (rank + 1) ** 0.5 if is_outlier else salience / (rank + 1)), positions[index]


def _truncate_value(value: str) -> str:
    value = " ".join(value[: _MAX_VALUE_CHARACTERS + 1].split()) or "(empty)"
    return value if len(value) <= _MAX_VALUE_CHARACTERS else f"{value[:_MAX_VALUE_CHARACTERS]}…"


def _format_counts(counts: Counter[str]) -> str:
    listed = [f"{_truncate_value(value)} ×{count}" for value, count in counts.most_common(_MAX_LISTED_VALUES)]
    if len(counts) > _MAX_LISTED_VALUES:
        listed.append(f"{len(counts) - _MAX_LISTED_VALUES} other values")
    return ", ".join(listed)


class RecordSummary:
    """States how many records a table has, and what its columns hold, so that a sample is not taken for the whole.

    `records` has the pieces of each record, and `fields` its values by column. The records' highlights are added to
    `structure`. The description of each column is a piece, which competes for the budget.
    """

    def __init__(
        self, structure: Structure, records: Sequence[range], fields: Iterable[Mapping[str, str]], name: str = ""
    ) -> None:
        self._texts = structure.pieces
        self._first_pieces = [record.start for record in records]
        self._noun = f"records in {name}" if name else "records"
        self._columns = structure.add_pieces(_analyze_records(structure, records, fields))
        structure.outline += [(0, records[0]), *[(0, [piece]) for piece in self._columns], (1, records[-1])]

    def describe_omission(self, selection: PieceSelection) -> str:
        """Return the summary, or "" if no record is omitted."""
        omitted_count = sum([piece not in selection for piece in self._first_pieces])
        if not omitted_count:
            return ""
        total = len(self._first_pieces)
        columns = "".join([self._texts[piece] for piece in self._columns if piece in selection])
        description = f"{omitted_count} of {total} {self._noun} omitted"
        return f"{description}. In all {total}: {columns.removesuffix('; ')}" if columns else description

    def render_excerpt(self, selection: PieceSelection) -> str:
        description = self.describe_omission(selection)
        return f"[{description}]" if description else ""

    def condense_text(self) -> str:
        return ""


def _analyze_records(structure: Structure, records: Sequence[range], fields: Iterable[Mapping[str, str]]) -> list[str]:
    """Add the highlights of `records` to `structure`, and return each column's description, most salient first."""
    values_by_column: defaultdict[str, dict[int, str]] = defaultdict(dict)
    for index, record_fields in enumerate(fields):
        for column_name, value in record_fields.items():
            values_by_column[column_name][index] = value
    descriptions = []
    for column_name, values in list(values_by_column.items())[:_MAX_COLUMNS]:
        indexes = list(values)
        description, saliences = analyze_column(list(values.values()))
        if len(indexes) < len(records):
            description = f"{description or 'present'} (in {len(indexes)})"
            presence = ["present" if index in values else "" for index in range(len(records))]
            structure.highlights += [
                Highlight(salience, records[index], column_name)
                for salience, index in _find_rare_values(presence, Counter(presence))
            ]
        structure.highlights += [
            Highlight(salience, records[indexes[position]], column_name) for salience, position in saliences
        ]
        if description:
            max_salience = max((salience for salience, _ in saliences), default=0)
            descriptions.append((max_salience, f"{_truncate_value(column_name)}: {description}; "))
    return [description for _, description in sorted(descriptions, key=itemgetter(0), reverse=True)]
