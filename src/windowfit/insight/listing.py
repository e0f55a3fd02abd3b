"""Reads individual calls, by page or by id, and the values by which they can be filtered."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, get_args

import sqlalchemy as sa

from windowfit import validation
from windowfit.calls.record import Outcome
from windowfit.errors import InvalidSetting
from windowfit.messages import StopReason
from windowfit.store.aggregates import WINDOW_USE, WINDOW_USE_SCALE
from windowfit.store.filters import TAG_PREFIX, Filter
from windowfit.store.rows import decode_row, sanitize_text
from windowfit.store.schema import calls as calls_table
from windowfit.store.schema import rollups, scores
from windowfit.store.store import Store
from windowfit.store.timestamps import TimeRange, to_datetime, to_timestamp

MAX_PAGE_SIZE = 1000
_MAX_CHOICES = 200
_RECENT_CALL_COUNT = 10_000
_CURSOR_PATTERN = re.compile(r"(?P<timestamp>\d{1,18})-(?P<id>[^\0\ud800-\udfff]*)")


def calls(
    store: Store,
    where: Filter | None = None,
    *,
    stop: str | None = None,
    outcome: str | None = None,
    cut: bool = False,
    cut_section: str | None = None,
    cursor: str | None = None,
    limit: int = 50,
) -> dict[str, Any]:
    """Return a page of up to `limit` calls, newest first. Pass its `next` as `cursor` to get the following page."""
    if type(limit) is not int or not 1 <= limit <= MAX_PAGE_SIZE:
        raise InvalidSetting(f"limit must be an integer from 1 to {MAX_PAGE_SIZE:,}; got {limit!r}.")
    where = where or Filter()
    since, until = where.time_range
    conditions = build_result_conditions(store, stop, outcome, has_cuts=cut, cut_section=cut_section)
    if cursor:
        cursor_match = _CURSOR_PATTERN.fullmatch(cursor)
        if not cursor_match:
            raise InvalidSetting(f"cursor must be the `next` of an earlier page; got {cursor!r}.")
        cursor_timestamp = int(cursor_match["timestamp"])
        until = min(until, cursor_timestamp + 1)
        conditions.append((calls_table.c.time < cursor_timestamp) | (calls_table.c.id < cursor_match["id"]))
    conditions.append(where.build_condition(store.database, TimeRange(since, until)))
    # The additional row shows whether another page follows.
    records = read_calls(store, conditions, order=[calls_table.c.time.desc(), calls_table.c.id.desc()], limit=limit + 1)
    page = records[:limit]
    next_cursor = f"{to_timestamp(page[-1]['time'])}-{page[-1]['id']}" if len(records) > limit else None
    return {"calls": page, "next": next_cursor}


def call(store: Store, id: str) -> dict[str, Any] | None:
    """Return the record fields, `window_use` and `scores` of the call `id`, or None if it is not stored."""
    records = read_calls(store, [calls_table.c.id == sanitize_text(id.strip())], order=[], limit=1)
    return records[0] if records else None


def choices(store: Store) -> dict[str, Any]:
    """Return the models, tenants and tags that a filter can use, and the times of the first and the last call.

    The values come from the rollups and the most recent calls. Each list has at most 200 of them.
    """
    recent_calls = (
        sa.select(calls_table.c.model, calls_table.c.tenant, calls_table.c.tags)
        .order_by(calls_table.c.time.desc())
        .limit(_RECENT_CALL_COUNT)
        .subquery()
    )
    tags = store.database.expand_json_object(recent_calls.c.tags)
    recent_tags = recent_calls.join(tags, sa.true())
    queries = (
        sa.select(sa.literal("model"), recent_calls.c.model),
        sa.select(sa.literal("model"), rollups.c.model).where(rollups.c.dimension == ""),
        sa.select(sa.literal("tenant"), recent_calls.c.tenant),
        sa.select(sa.literal(TAG_PREFIX).concat(tags.c.key), tags.c.value).select_from(recent_tags),
        sa.select(rollups.c.dimension, rollups.c.value).where(rollups.c.dimension != ""),
    )
    values_by_name: defaultdict[str, set[str]] = defaultdict(set)
    with store.database.begin_read() as connection:
        for query in queries:
            for name, value in connection.execute(query.distinct()):
                if value and len(values_by_name[name]) < _MAX_CHOICES:
                    values_by_name[name].add(value)
        first_timestamp = connection.scalar(sa.select(sa.func.min(calls_table.c.time)))
        last_timestamp = connection.scalar(sa.select(sa.func.max(calls_table.c.time)))
    tag_dimensions = sorted(name for name in values_by_name if name.startswith(TAG_PREFIX))[:_MAX_CHOICES]
    return {
        "models": sorted(values_by_name["model"]),
        "tenants": sorted(values_by_name["tenant"]),
        "tags": {name.removeprefix(TAG_PREFIX): sorted(values_by_name[name]) for name in tag_dimensions},
        "first": None if first_timestamp is None else to_datetime(first_timestamp),
        "last": None if last_timestamp is None else to_datetime(last_timestamp),
    }


def build_result_conditions(
    store: Store, stop: str | None, outcome: str | None, *, has_cuts: bool, cut_section: str | None
) -> list[sa.ColumnElement[bool]]:
    """Return a SQL condition for each argument that is set. Raise `InvalidSetting` for an unknown value."""
    conditions = [calls_table.c.cut_count > 0] if has_cuts or cut_section else []
    if cut_section:
        section = sanitize_text(cut_section.strip().lower())
        conditions.append(store.database.extract_json_text(calls_table.c.cut_tokens, section).is_not(None))
    if stop:
        stop = validation.validate_choice("stop", stop, get_args(StopReason.__value__))
        conditions.append(calls_table.c.stop == stop)
    if outcome:
        outcome = validation.validate_choice("outcome", outcome, get_args(Outcome.__value__))
        conditions.append(calls_table.c.outcome == outcome)
    return conditions


def read_calls(
    store: Store, conditions: Sequence[sa.ColumnElement[bool]], *, order: Sequence[sa.ColumnElement[Any]], limit: int
) -> list[dict[str, Any]]:
    """Return up to `limit` calls that match `conditions`, each in the form that `call` returns."""
    query = sa.select(calls_table, WINDOW_USE.label("window_use")).where(*conditions).order_by(*order).limit(limit)
    scores_by_call: defaultdict[str, dict[str, float]] = defaultdict(dict)
    with store.database.begin_read() as connection:
        rows = connection.execute(query).mappings().all()
        for score in connection.execute(scores.select().where(scores.c.call_id.in_([row["id"] for row in rows]))):
            scores_by_call[score.call_id][score.name] = score.value
    return [
        {
            **decode_row(row),
            "window_use": row["window_use"] / WINDOW_USE_SCALE if row["window_use"] else row["window_use"],
            "scores": scores_by_call[row["id"]],
        }
        for row in rows
    ]
