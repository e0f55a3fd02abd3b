"""Stored times and durations are integer microseconds, so that both databases do the same arithmetic on them.

A timestamp counts from the Unix epoch.
"""

import time
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

MICROSECONDS_PER_SECOND = 1_000_000
MICROSECONDS_PER_HOUR = 3600 * MICROSECONDS_PER_SECOND
MICROSECONDS_PER_DAY = 24 * MICROSECONDS_PER_HOUR

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class TimeRange(NamedTuple):
    """The timestamps from `since` up to but not including `until`."""

    since: int
    until: int


ALL_TIME = TimeRange(-(2**62), 2**62)


def get_current_timestamp() -> int:
    return time.time_ns() // 1000


def to_timestamp(value: datetime) -> int:
    """Return `value` as a timestamp. A naive datetime is interpreted as UTC."""
    return (value.replace(tzinfo=value.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)


def to_datetime(timestamp: int) -> datetime:
    return _EPOCH + timedelta(microseconds=timestamp)


def truncate_timestamp(timestamp: int, period: int) -> int:
    """Return the start of the interval of `period` microseconds that contains `timestamp`."""
    return timestamp // period * period
