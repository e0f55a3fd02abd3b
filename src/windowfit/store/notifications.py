"""An outbox of messages, so that processes which detect the same event send it once.

A row's key identifies its event, and suppresses duplicates until `expiry_time`. `next_attempt_time` is NULL once the
message is delivered. While a process sends it, that column is a lease, which outlasts the process if it is killed.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from windowfit.store.database import Database
from windowfit.store.rows import sanitize_text
from windowfit.store.schema import notifications
from windowfit.store.timestamps import MICROSECONDS_PER_SECOND, get_current_timestamp, to_timestamp

_LEASE_SECONDS = 60
_MAX_TEXT_LENGTH = 3000


class Notification(NamedTuple):
    key: str
    text: str
    expiry_time: datetime


class ClaimedNotification(NamedTuple):
    key: str
    text: str
    attempt_count: int


def enqueue_notifications(database: Database, messages: Sequence[Notification]) -> None:
    """Delete the expired rows, add the new `messages`, and extend the expiry of those that already exist."""
    now = get_current_timestamp()
    rows_by_key = {
        message.key: {
            "key": sanitize_text(message.key),
            "text": sanitize_text(message.text, _MAX_TEXT_LENGTH),
            "attempts": 0,
            "next_attempt_time": now,
            "expiry_time": to_timestamp(message.expiry_time),
        }
        for message in messages
    }
    if not rows_by_key:
        return
    insert = database.build_insert(notifications)
    upsert = insert.on_conflict_do_update(
        index_elements=[notifications.c.key],
        set_={"expiry_time": insert.excluded.expiry_time},
        where=notifications.c.expiry_time < insert.excluded.expiry_time,
    )
    with database.begin_write(is_exclusive=True) as connection:
        connection.execute(notifications.delete().where(notifications.c.expiry_time <= now))
        connection.execute(upsert, list(rows_by_key.values()))


def claim_notification(database: Database) -> ClaimedNotification | None:
    """Lease the message that has been due for the longest, or return None if none is due."""
    now = get_current_timestamp()
    is_due = (notifications.c.next_attempt_time <= now) & (notifications.c.expiry_time > now)
    key_query = sa.select(notifications.c.key).where(is_due).order_by(notifications.c.next_attempt_time).limit(1)
    with database.begin_write() as connection:
        row = connection.execute(
            notifications.update()
            .where(notifications.c.key == key_query.with_for_update(skip_locked=True).scalar_subquery())
            .values(attempts=notifications.c.attempts + 1, next_attempt_time=_compute_future_time(_LEASE_SECONDS))
            .returning(notifications.c.key, notifications.c.text, notifications.c.attempts)
        ).first()
    return ClaimedNotification(*row) if row else None


def finish_attempt(database: Database, key: str, retry_seconds: float | None) -> None:
    """Make the message `key` due again in `retry_seconds`, or mark it as delivered if that is None."""
    next_attempt_time = None if retry_seconds is None else _compute_future_time(retry_seconds)
    with database.begin_write() as connection:
        connection.execute(
            notifications.update().where(notifications.c.key == key).values(next_attempt_time=next_attempt_time)
        )


def claim_task(database: Database, name: str, interval_seconds: float) -> bool:
    """Return True in one process in each `interval_seconds`. The lease is a row without a message."""
    row = {"key": f"task:{name}", "text": "", "attempts": 0, "expiry_time": _compute_future_time(interval_seconds)}
    insert = database.build_insert(notifications).values(row)
    upsert = insert.on_conflict_do_update(
        index_elements=[notifications.c.key],
        set_={"expiry_time": insert.excluded.expiry_time},
        where=notifications.c.expiry_time <= get_current_timestamp(),
    )
    with database.begin_write() as connection:
        return connection.execute(upsert.returning(notifications.c.key)).first() is not None


def _compute_future_time(delay_seconds: float) -> int:
    return get_current_timestamp() + round(delay_seconds * MICROSECONDS_PER_SECOND)
