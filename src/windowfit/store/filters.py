"""Selects calls by time, model, tenant and tags."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any

import sqlalchemy as sa

from windowfit.errors import InvalidSetting
from windowfit.store.database import Database
from windowfit.store.rows import sanitize_text
from windowfit.store.schema import calls
from windowfit.store.timestamps import ALL_TIME, TimeRange, to_timestamp

TAG_PREFIX = "tag:"
"""A dimension is `tenant`, or this prefix followed by the name of a tag."""

# An upper-case "M" is rejected, because it can mean months.
_AGE_PATTERN = re.compile(
    r"(?P<amount>\d{1,9}(?:\.\d+)?) ?(?P<unit>s|(?-i:m(?!s))|h|d|w|sec|min|second|minute|hour|day|week)s?",
    re.IGNORECASE,
)
_SECONDS_BY_UNIT_INITIAL = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


@dataclass(frozen=True, init=False)
class Filter:
    """Matches the calls from `since` up to but not including `until` that have `model`, `tenant` and all of `tags`.

    A time is a `datetime`, an ISO 8601 string, or an age such as "30m", "24h" or "7d". The default time zone is UTC.
    """

    since: datetime | None
    until: datetime | None
    model: str | None
    tenant: str | None
    tags: Mapping[str, str]

    def __init__(
        self,
        since: datetime | str | None = None,
        until: datetime | str | None = None,
        model: str | None = None,
        tenant: str | None = None,
        tags: Mapping[str, str] | Iterable[str] = (),
    ) -> None:
        start = parse_time("since", since) if since else None
        end = parse_time("until", until) if until else None
        if start and end and start >= end:
            raise InvalidSetting(f"since ({start:%F %T}) must be before until ({end:%F %T}).")
        self.__dict__.update(  # The class is frozen, so attribute assignment would raise.
            since=start,
            until=end,
            model=None if model is None else sanitize_text(model),
            tenant=None if tenant is None else sanitize_text(tenant),
            tags=_parse_tags(tags),
        )

    def with_default_range(self, days: int) -> Filter:
        """Return this filter if it has `since`, or else a copy that starts `days` before its end."""
        if self.since:
            return self
        return replace(self, since=(self.until or datetime.now(UTC)) - timedelta(days=days))

    @property
    def time_range(self) -> TimeRange:
        return TimeRange(
            since=to_timestamp(self.since) if self.since else ALL_TIME.since,
            until=to_timestamp(self.until) if self.until else ALL_TIME.until,
        )

    @property
    def dimension_values(self) -> dict[str, str]:
        """The required value of each dimension that this filter restricts."""
        values = {TAG_PREFIX + name: value for name, value in self.tags.items()}
        if self.tenant is not None:
            values["tenant"] = self.tenant
        return values

    def build_condition(self, database: Database, time_range: TimeRange | None = None) -> sa.ColumnElement[bool]:
        """Return this filter as a SQL condition. `time_range` overrides `since` and `until`."""
        conditions = [build_dimension_column(database, name) == value for name, value in self.dimension_values.items()]
        if self.model is not None:
            conditions.append(calls.c.model == self.model)
        return sa.and_(build_time_condition(time_range or self.time_range), *conditions)


def build_time_condition(time_range: TimeRange) -> sa.ColumnElement[bool]:
    """Return the SQL condition for the calls that started within `time_range`."""
    return sa.and_(calls.c.time >= time_range.since, calls.c.time < time_range.until)


def build_dimension_column(database: Database, dimension: str) -> sa.ColumnElement[Any]:
    """Return the SQL expression for `dimension`, which is `tenant` or `tag:NAME`. A missing tag is an empty string."""
    if dimension == "tenant":
        return calls.c.tenant
    return sa.func.coalesce(database.extract_json_text(calls.c.tags, dimension.removeprefix(TAG_PREFIX)), "")


def parse_time(name: str, value: datetime | str) -> datetime:
    """Return a datetime, an ISO 8601 string or an age as a UTC datetime. Raise `InvalidSetting` for setting `name`."""
    try:
        if not isinstance(value, datetime):
            text = str(value).strip()
            if age := _AGE_PATTERN.fullmatch(text):
                unit_seconds = _SECONDS_BY_UNIT_INITIAL[age["unit"][0].lower()]
                return datetime.now(UTC) - timedelta(seconds=float(age["amount"]) * unit_seconds)
            value = datetime.fromisoformat(text.upper())
        return value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)
    except ValueError, OverflowError:
        raise InvalidSetting(
            f"{name} must be an age, such as 30m, 24h or 7d, or a time, such as 2027-01-31 or 2027-01-31T09:00+01:00; "
            f"got {value!r}."
        ) from None


def _parse_tags(tags: Mapping[str, str] | Iterable[str]) -> dict[str, str]:
    if not isinstance(tags, Mapping):
        tags = _parse_tag_pairs([tags] if isinstance(tags, str) else tags)
    return {sanitize_text(name): sanitize_text(value) for name, value in tags.items()}


def _parse_tag_pairs(pairs: Iterable[str]) -> dict[str, str]:
    tags: dict[str, str] = {}
    for pair in pairs:
        name, separator, value = pair.partition("=")
        if not (name and separator):
            raise InvalidSetting(f"A tag must be NAME=VALUE, such as task=support; got {pair!r}.")
        if tags.setdefault(name, value) != value:
            raise InvalidSetting(f"The tag {name!r} has two values, {tags[name]!r} and {value!r}. Remove one.")
    return tags
