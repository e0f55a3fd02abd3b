"""Streams calls as CSV or JSON Lines."""

import csv
import io
import json
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from decimal import Decimal
from itertools import islice
from typing import Any

import sqlalchemy as sa

from windowfit import validation
from windowfit.calls.record import Record
from windowfit.insight.listing import MAX_PAGE_SIZE, build_result_conditions, read_calls
from windowfit.insight.serialization import to_json
from windowfit.store.filters import Filter
from windowfit.store.schema import calls
from windowfit.store.store import Store
from windowfit.store.timestamps import TimeRange, to_timestamp

# A spreadsheet evaluates a cell that starts with one of these characters as a formula. It may also use ; or a tab as
# the delimiter, in which case a cell starts after them.
_FORMULA_START_PATTERN = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@＝＋－＠])")
_MAX_CELL_UNITS = 32_767
"""Excel's limit, in UTF-16 code units. It splits a longer cell, which shifts the following columns."""
_OMISSION_HINT = "Export as JSON Lines to get all."

type _CallPages = Iterator[list[dict[str, Any]]]


def export(
    store: Store,
    where: Filter | None = None,
    format: str = "csv",
    *,
    stop: str | None = None,
    outcome: str | None = None,
    cut: bool = False,
    cut_section: str | None = None,
) -> Iterator[str]:
    """Return the matching calls, oldest first, as chunks of a file. `format` is "csv" or "jsonl"."""
    format = validation.validate_choice("format", format, ("csv", "jsonl"))
    conditions = build_result_conditions(store, stop, outcome, has_cuts=cut, cut_section=cut_section)
    pages = _iter_pages(store, where or Filter(), conditions)
    return _encode_csv(pages) if format == "csv" else _encode_json_lines(pages)


def _iter_pages(store: Store, where: Filter, result_conditions: Sequence[sa.ColumnElement[bool]]) -> _CallPages:
    """Read each page in a separate transaction, so that a slow consumer keeps none open."""
    since, until = where.time_range
    is_after_previous_page: sa.ColumnElement[bool] = sa.true()
    while True:
        filter_condition = where.build_condition(store.database, TimeRange(since, until))
        conditions = [filter_condition, is_after_previous_page, *result_conditions]
        page = read_calls(store, conditions, order=[calls.c.time, calls.c.id], limit=MAX_PAGE_SIZE)
        yield page
        if len(page) < MAX_PAGE_SIZE:
            return
        last_call = page[-1]
        since = to_timestamp(last_call["time"])
        is_after_previous_page = (calls.c.time > since) | (calls.c.id > last_call["id"])


def _encode_json_lines(pages: _CallPages) -> Iterator[str]:
    return ("".join(to_json(call) + "\n" for call in page) for page in pages if page)


def _encode_csv(pages: _CallPages) -> Iterator[str]:
    columns = [*Record.__dataclass_fields__]
    # Scripts read columns by index, so these two stay ahead of the fields that were added after them.
    insertion_index = columns.index("uncut_cost")
    columns[insertion_index:insertion_index] = ["window_use", "scores"]
    for page_index, page in enumerate(pages):
        buffer = io.StringIO()
        writer = csv.writer(buffer)
        if page_index == 0:
            writer.writerow(columns)
        writer.writerows([_encode_cell(name, call[name]) for name in columns] for call in page)
        yield buffer.getvalue()


def _encode_cell(column: str, value: object) -> object:
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%dT%H:%M:%S.%fZ}"
    text = _encode_text(value)
    if isinstance(value, list | dict) and _count_utf16_units(text) > _MAX_CELL_UNITS:
        return _encode_truncated(column, value)
    return text


def _encode_text(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return _FORMULA_START_PATTERN.sub(r"\1'", text)


def _count_utf16_units(text: str) -> int:
    return len(text.encode("utf-16-le", errors="replace")) // 2


def _encode_truncated(column: str, items: list[Any] | dict[str, Any]) -> str:
    """Return JSON of as many leading `items` as fit in a cell, followed by a summary of the others."""

    def encode_prefix(kept_count: int) -> str:
        message = f"{len(items) - kept_count:,} more. {_OMISSION_HINT}"
        if isinstance(items, dict):
            return _encode_text(dict(islice(items.items(), kept_count)) | {"omitted": message})
        summary = _merge_cuts(items[kept_count:]) if column == "cuts" else [message]
        return _encode_text(items[:kept_count] + summary)

    fitting_prefix_count = bisect_right(
        range(len(items)), _MAX_CELL_UNITS, key=lambda kept_count: _count_utf16_units(encode_prefix(kept_count))
    )
    return encode_prefix(max(fitting_prefix_count - 1, 0))


def _merge_cuts(cuts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return one cut for each section and action, so that the token counts of a truncated cell keep their sums."""
    groups: defaultdict[tuple[str, str], list[dict[str, Any]]] = defaultdict(list)
    for cut in cuts:
        groups[cut["section"], cut["action"]].append(cut)
    return [
        {
            "section": section,
            "place": f"{len(group):,} more",
            "action": action,
            "before": sum(cut["before"] for cut in group),
            "after": sum(cut["after"] for cut in group),
            "reason": _OMISSION_HINT,
        }
        for (section, action), group in groups.items()
    ]
