"""Deletes the calls, scores and conversation state that are older than a cutoff timestamp."""

import time

import sqlalchemy as sa

from windowfit.store.database import Database
from windowfit.store.rollups import delete_spans_before
from windowfit.store.schema import calls, scores, state

_BATCH_SIZE = 2000  # keeps each transaction short, so that other writers are not starved
_BATCH_DELAY_SECONDS = 0.02


def count_expired_rows(database: Database, cutoff: int) -> dict[str, int]:
    """Return the numbers of rows that `delete_expired_rows` would delete."""
    is_expired_call = calls.c.time < cutoff
    conditions = {
        "calls": is_expired_call,
        "scores": (scores.c.time < cutoff) | _build_score_condition(is_expired_call),
        "state": state.c.time < cutoff,
    }
    with database.begin_read() as connection:
        return {
            name: connection.scalar(sa.select(sa.func.count()).where(condition)) or 0
            for name, condition in conditions.items()
        }


def delete_expired_rows(database: Database, cutoff: int) -> dict[str, int]:
    """Delete all expired rows in batches, and return their numbers under the keys `calls`, `scores` and `state`."""
    totals = {"calls": 0, "scores": 0, "state": 0}
    while True:
        row_counts = delete_expired_batch(database, cutoff)
        if not any(row_counts.values()):
            return totals
        for name, row_count in row_counts.items():
            totals[name] += row_count
        time.sleep(_BATCH_DELAY_SECONDS)  # SQLite does not queue waiting writers, so let them acquire the lock.


def delete_expired_batch(database: Database, cutoff: int) -> dict[str, int]:
    """Delete the oldest expired rows of each table in one transaction, and return their numbers."""
    with database.begin_write(is_exclusive=True) as connection:

        def build_batch_condition(table: sa.Table) -> sa.ColumnElement[bool]:
            is_expired = table.c.time < cutoff
            query = sa.select(table.c.time).where(is_expired).order_by(table.c.time)
            last_time = connection.scalar(query.offset(_BATCH_SIZE).limit(1))
            return is_expired if last_time is None else table.c.time <= last_time

        def delete_rows(table: sa.Table, condition: sa.ColumnElement[bool]) -> int:
            return connection.execute(table.delete().where(condition)).rowcount

        delete_spans_before(connection, cutoff)
        call_condition = build_batch_condition(calls)
        score_count = delete_rows(scores, _build_score_condition(call_condition))
        score_count += delete_rows(scores, build_batch_condition(scores))
        return {
            "calls": delete_rows(calls, call_condition),
            "scores": score_count,
            "state": delete_rows(state, build_batch_condition(state)),
        }


def _build_score_condition(call_condition: sa.ColumnElement[bool]) -> sa.ColumnElement[bool]:
    """Return the condition for the scores of the calls that match `call_condition`."""
    return scores.c.call_id.in_(sa.select(calls.c.id).where(call_condition))
