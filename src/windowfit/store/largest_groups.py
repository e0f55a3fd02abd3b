"""Aggregates only the most frequent values of a dimension that has too many for rollups, such as a user id."""

from collections.abc import Collection
from typing import NamedTuple

import sqlalchemy as sa

from windowfit.store.aggregates import Aggregate, GroupKey, aggregate_calls
from windowfit.store.database import Database
from windowfit.store.filters import Filter, build_dimension_column, build_time_condition
from windowfit.store.rollups import MAX_EXACT_CALLS
from windowfit.store.schema import calls

_SAMPLE_CALL_COUNT = 10_000
_MAX_SAMPLE_VALUES = 100


class LargestGroups(NamedTuple):
    aggregates: dict[GroupKey, Aggregate]
    value_count: int
    """The number of distinct values, including those without an aggregate."""


def has_high_cardinality(database: Database, where: Filter, dimension: str) -> bool:
    """Return whether the latest calls in the time range of `where` have many distinct values of `dimension`."""
    sample = (
        sa.select(build_dimension_column(database, dimension).label("value"))
        .where(build_time_condition(where.time_range))
        .order_by(calls.c.time.desc())
        .limit(_SAMPLE_CALL_COUNT)
        .subquery()
    )
    with database.begin_read() as connection:
        value_count: int = connection.execute(sa.select(sa.func.count(sample.c.value.distinct()))).scalar_one()
    return value_count > _MAX_SAMPLE_VALUES


def read_largest_groups(
    database: Database, where: Filter, *, dimension: str, max_groups: int, measures: Collection[str]
) -> LargestGroups:
    """Return the aggregates of the `max_groups` values of `dimension` that have the most calls."""
    column = build_dimension_column(database, dimension)
    condition = where.build_condition(database)
    value = column.label("group_value")
    count_query = (
        sa.select(value, sa.func.count().label("call_count"), sa.func.count().over().label("value_count"))
        .where(condition)
        .group_by(value)
        .order_by(sa.desc("call_count"), value)
        .limit(max_groups)
    )
    with database.begin_read() as connection:
        rows = connection.execute(count_query).all()
        condition &= column.in_([row.group_value for row in rows])
        is_exact = sum(row.call_count for row in rows) <= MAX_EXACT_CALLS
        if is_exact:  # Aggregation has several queries. With the ids, none of them scans the time range.
            condition = calls.c.id.in_(connection.scalars(sa.select(calls.c.id).where(condition)).all())
        aggregates = aggregate_calls(
            database, connection, condition, dimension=dimension, measures=measures, is_exact=is_exact
        )
    return LargestGroups(aggregates, rows[0].value_count if rows else 0)
