"""Stored aggregates of time spans, so that a query over a million calls reads a few hundred rows.

Rollups are only a cache. A span is valid while it contains as many calls as when it was created; a late record or a
deletion changes that count. Calls outside all valid spans are aggregated from the calls table.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import sqlalchemy as sa

from windowfit.store.aggregates import Aggregate, GroupKey, aggregate_calls
from windowfit.store.database import Database
from windowfit.store.errors import StoreError
from windowfit.store.filters import TAG_PREFIX, Filter, build_dimension_column, build_time_condition
from windowfit.store.schema import calls, rollups, spans
from windowfit.store.timestamps import (
    ALL_TIME,
    MICROSECONDS_PER_DAY,
    MICROSECONDS_PER_HOUR,
    MICROSECONDS_PER_SECOND,
    TimeRange,
    get_current_timestamp,
    truncate_timestamp,
)

MAX_EXACT_CALLS = 10_000
"""A time range with at most this many calls is aggregated without rollups and without rounding."""
MAX_SPAN_CALLS = 10_000
_MAX_GROUPS = 100  # Rollups of a dimension with more groups, such as a user id, would be no smaller than the calls.
_MAX_TAGS = 8
_MAX_PRESELECTED_IDS = 5000
# A record is written when its call ends but has the call's start time, so the latest interval is still incomplete.
_MIN_SPAN_AGE_MICROSECONDS = 60 * MICROSECONDS_PER_SECOND


class RollupSpan(NamedTuple):
    """A time range that has rollups, and the number of calls in it when they were created."""

    since: int
    until: int
    call_count: int


def read_aggregates(
    database: Database, where: Filter, *, period: int, dimension: str, measures: Collection[str]
) -> Iterator[tuple[GroupKey, Aggregate]]:
    """Yield partial aggregates that together cover the calls that match `where`. A key can occur more than once.

    `period`, `dimension` and `measures` are as for `aggregate_calls`.
    """
    time_range = where.time_range
    with database.begin_read() as connection:
        if _find_call_time(connection, time_range, offset=MAX_EXACT_CALLS) is None:
            condition = where.build_condition(database)
            yield from aggregate_calls(
                database, connection, condition, period=period, dimension=dimension, measures=measures, is_exact=True
            ).items()
            return
    # A rollup is grouped by model and one dimension, so it cannot serve a query that involves two dimensions.
    required_dimensions = {dimension, *where.dimension_values} - {""}
    valid_spans = refresh_spans(database, time_range) if len(required_dimensions) <= 1 else set()
    rollup_dimension = min(required_dimensions, default="")
    with database.begin_read() as connection:
        usable_spans = [
            span
            for span, span_dimensions in _read_spans(connection, time_range, spans.c.dimensions).items()
            if span in valid_spans and rollup_dimension in span_dimensions and _is_within_period(span, period)
        ]
        query = _build_rollup_query(where, rollup_dimension, has_histograms=bool(measures))
        for span in usable_spans:
            period_start = truncate_timestamp(span.since, period) if period else 0
            for model, value, sums, compressed in connection.execute(query.where(rollups.c.since == span.since)).all():
                yield GroupKey(period_start, model, value if dimension else ""), Aggregate.from_rollup(sums, compressed)
        for gap in _iter_gaps(usable_spans, time_range):
            condition = _build_gap_condition(database, connection, where, gap)
            yield from aggregate_calls(
                database, connection, condition, period=period, dimension=dimension, measures=measures
            ).items()


def refresh_spans(database: Database, time_range: TimeRange = ALL_TIME) -> set[RollupSpan]:
    """Create the missing spans within `time_range`, replace the stale ones, and return the valid spans."""
    count_query = sa.select(sa.func.count()).where(calls.c.time >= spans.c.since, calls.c.time < spans.c.until)
    with database.begin_read() as connection:
        current_counts = _read_spans(connection, time_range, count_query.scalar_subquery())
    valid_spans = {span for span, call_count in current_counts.items() if call_count == span.call_count}
    stale_starts = [span.since for span in current_counts if span not in valid_spans]
    with suppress(StoreError):  # With read-only access the query still succeeds, but it reads the calls table.
        if stale_starts:
            with database.begin_write(is_exclusive=True) as connection:
                _delete_spans(connection, lambda since: since.in_(stale_starts))
        while span := create_next_span(database, time_range):
            valid_spans.add(span)
    return valid_spans


def create_next_span(database: Database, time_range: TimeRange = ALL_TIME) -> RollupSpan | None:
    """Create and return the earliest missing span within `time_range`. Return None if no span is missing."""
    with database.begin_read() as connection:
        span = _find_missing_span(connection, time_range)
        if span is None:
            return None
        condition = build_time_condition(TimeRange(span.since, span.until))
        dimensions = _choose_dimensions(database, connection, condition)
        rollup_rows = [
            {
                "dimension": dimension,
                "since": span.since,
                "value": key.dimension_value,
                "model": key.model,
                **aggregate.to_rollup(),
            }
            for dimension in dimensions
            for key, aggregate in aggregate_calls(database, connection, condition, dimension=dimension).items()
        ]
    with database.begin_write(is_exclusive=True) as connection:
        # Another process may have created an overlapping span since the read transaction.
        overlap_query = sa.select(spans.c.since).where(spans.c.since < span.until, spans.c.until > span.since)
        if connection.scalar(overlap_query.limit(1)) is None:
            span_row = {"since": span.since, "until": span.until, "calls": span.call_count, "dimensions": dimensions}
            connection.execute(spans.insert(), span_row)
            connection.execute(rollups.insert(), rollup_rows)
    return span


def delete_spans_before(connection: sa.Connection, cutoff: int) -> None:
    """Delete the spans that start before the timestamp `cutoff`, with their rollups."""
    if connection.scalar(sa.select(spans.c.since).where(spans.c.since < cutoff).limit(1)) is not None:
        _delete_spans(connection, lambda since: since < cutoff)


def _delete_spans(
    connection: sa.Connection, build_condition: Callable[[sa.ColumnElement[int]], sa.ColumnElement[bool]]
) -> None:
    """Delete spans and rollups. `build_condition` receives the `since` column of each table."""
    for table in (spans, rollups):
        connection.execute(table.delete().where(build_condition(table.c.since)))


def _read_spans(
    connection: sa.Connection, time_range: TimeRange, value_column: sa.ColumnElement[Any]
) -> dict[RollupSpan, Any]:
    """Return `value_column` for each span that lies entirely within `time_range`, in chronological order."""
    query = (
        sa.select(spans.c.since, spans.c.until, spans.c.calls, value_column)
        .where(spans.c.since >= time_range.since, spans.c.until <= time_range.until)
        .order_by(spans.c.since)
    )
    return {RollupSpan(since, until, count): value for since, until, count, value in connection.execute(query)}


def _is_within_period(span: RollupSpan, period: int) -> bool:
    return not period or span.since // period == (span.until - 1) // period


def _build_rollup_query(where: Filter, dimension: str, *, has_histograms: bool) -> sa.Select[Any, Any, Any, Any]:
    histograms_column: sa.ColumnElement[Any] = rollups.c.histograms if has_histograms else sa.null()
    query = sa.select(rollups.c.model, rollups.c.value, rollups.c.sums, histograms_column)
    query = query.where(rollups.c.dimension == dimension)
    if where.model is not None:
        query = query.where(rollups.c.model == where.model)
    if dimension in where.dimension_values:
        query = query.where(rollups.c.value == where.dimension_values[dimension])
    return query


def _build_gap_condition(
    database: Database, connection: sa.Connection, where: Filter, gap: TimeRange
) -> sa.ColumnElement[bool]:
    """Return the SQL condition for the calls in `gap` that match `where`.

    Aggregation scans the range once for each of its queries. If the range is large and few calls match, as with a
    filter on one user, a single scan finds their ids and the condition lists them.
    """
    condition = where.build_condition(database, gap)
    if where.dimension_values and _find_call_time(connection, gap, offset=2 * MAX_SPAN_CALLS) is not None:
        call_ids = connection.scalars(sa.select(calls.c.id).where(condition).limit(_MAX_PRESELECTED_IDS + 1)).all()
        if len(call_ids) <= _MAX_PRESELECTED_IDS:
            return calls.c.id.in_(call_ids)
    return condition


def _iter_gaps(ordered_spans: Iterable[RollupSpan], time_range: TimeRange) -> Iterator[TimeRange]:
    """Yield the parts of `time_range` that no span covers."""
    since = time_range.since
    for span in ordered_spans:
        if since < span.since:
            yield TimeRange(since, span.since)
        since = span.until
    if since < time_range.until:
        yield TimeRange(since, time_range.until)


def _find_missing_span(connection: sa.Connection, time_range: TimeRange) -> RollupSpan | None:
    min_since = truncate_timestamp(time_range.since, MICROSECONDS_PER_DAY)
    max_until = min(time_range.until, get_current_timestamp() - _MIN_SPAN_AGE_MICROSECONDS)
    for gap in _iter_gaps(_read_spans(connection, ALL_TIME, sa.null()), ALL_TIME):
        first_call_time = _find_call_time(connection, TimeRange(max(gap.since, min_since), min(gap.until, max_until)))
        if first_call_time is None:
            continue
        span_range = _choose_span_range(connection, gap, first_call_time)
        if span_range.until <= max_until:
            count_query = sa.select(sa.func.count()).where(build_time_condition(span_range))
            return RollupSpan(span_range.since, span_range.until, connection.execute(count_query).scalar_one())
    return None


def _choose_span_range(connection: sa.Connection, gap: TimeRange, first_call_time: int) -> TimeRange:
    """Return the range of the span in `gap` that contains `first_call_time`.

    A span lies within one hour or consists of whole hours of one day, so that it serves queries by hour and by day.
    """
    hour_start = truncate_timestamp(first_call_time, MICROSECONDS_PER_HOUR)
    day_end = truncate_timestamp(first_call_time, MICROSECONDS_PER_DAY) + MICROSECONDS_PER_DAY
    since = max(gap.since, hour_start)
    until = min(gap.until, day_end if since == hour_start else hour_start + MICROSECONDS_PER_HOUR)
    excess_call_time = _find_call_time(connection, TimeRange(since, until), offset=MAX_SPAN_CALLS)
    if excess_call_time is None:
        return TimeRange(since, until)
    excess_hour_start = truncate_timestamp(excess_call_time, MICROSECONDS_PER_HOUR)
    if excess_hour_start > hour_start:
        return TimeRange(since, excess_hour_start)
    return TimeRange(since, max(excess_call_time, first_call_time + 1))


def _find_call_time(connection: sa.Connection, time_range: TimeRange, offset: int = 0) -> int | None:
    """Return the time of the call at index `offset` in `time_range`, or None if the range has too few calls."""
    query = sa.select(calls.c.time).where(build_time_condition(time_range)).order_by(calls.c.time)
    timestamp: int | None = connection.scalar(query.offset(offset).limit(1))
    return timestamp


def _choose_dimensions(
    database: Database, connection: sa.Connection, condition: sa.ColumnElement[bool]
) -> Sequence[str]:
    """Return the dimensions that get rollups for the calls that match `condition`. "" groups by model only."""
    tags = database.expand_json_object(calls.c.tags)
    frequent_tags_query = (
        sa.select(tags.c.key)
        .select_from(calls.join(tags, sa.true()))
        .where(condition)
        .group_by(tags.c.key)
        .order_by(sa.func.count().desc())
        .limit(_MAX_TAGS)
    )
    candidates = ["tenant", *(TAG_PREFIX + name for name in connection.scalars(frequent_tags_query))]
    dimensions = [""]
    for dimension in candidates:
        groups_query = sa.select(calls.c.model, build_dimension_column(database, dimension)).where(condition).distinct()
        if len(connection.execute(groups_query.limit(_MAX_GROUPS + 1)).all()) <= _MAX_GROUPS:
            dimensions.append(dimension)
    return dimensions
