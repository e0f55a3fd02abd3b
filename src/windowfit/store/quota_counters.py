"""The counters of quotas, and their reservations.

A counter's `total` is its settled usage plus the `amount` of each of its reservation rows. A reservation commits only
if every total stays within its limit, and the row lock on the counter serializes processes. Settlement deletes the
reservation row in the transaction that corrects the total, so a retried settlement has no effect. An expired
reservation stays in the total, and counts as used, unless its quota has `on_expiry="release"`.
"""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from datetime import datetime
from itertools import batched
from typing import Any, NamedTuple

import sqlalchemy as sa

from windowfit.calls.quota_store import CounterAmounts, CounterState, QuotaCounter
from windowfit.quotas import Quota
from windowfit.store.circuit_breaker import CircuitBreaker
from windowfit.store.database import Database
from windowfit.store.errors import StoreError
from windowfit.store.rows import sanitize_text
from windowfit.store.schema import quota_counters, reservations
from windowfit.store.timestamps import (
    MICROSECONDS_PER_DAY,
    MICROSECONDS_PER_SECOND,
    get_current_timestamp,
    to_timestamp,
)

logger = logging.getLogger("windowfit.store")

_SETTLEMENT_DELAY_SECONDS = 0.05
_RETRY_DELAY_SECONDS = 1.0
_DELETE_BATCH_SIZE = 1000
_RETENTION_MICROSECONDS = 2 * MICROSECONDS_PER_DAY

# As text, because both databases accept the same SQL, and live calls wait for these statements.
_ADD_TO_COUNTER = sa.text(
    f"INSERT INTO {quota_counters.name} AS counter (period_end, quota, scope_value, total, refusals) "
    "VALUES (:period_end, :quota, :scope_value, :amount, :refusals) ON CONFLICT (period_end, quota, scope_value) "
    "DO UPDATE SET total = counter.total + excluded.total, refusals = counter.refusals + excluded.refusals "
    "RETURNING total"
)
_INSERT_RESERVATION = sa.text(
    f"INSERT INTO {reservations.name} (id, period_end, quota, scope_value, amount, expiry_time, is_released_on_expiry) "
    "VALUES (:id, :period_end, :quota, :scope_value, :amount, :expiry_time, :is_released_on_expiry)"
)
# PostgreSQL only. It returns no row if the counter does not exist yet, or has too little left.
_RESERVE_IN_ONE_COUNTER = sa.text(
    f"WITH counter AS (UPDATE {quota_counters.name} SET total = total + :amount "
    "WHERE period_end = :period_end AND quota = :quota AND scope_value = :scope_value AND total + :amount <= :limit "
    "AND (SELECT set_config('lock_timeout', '5s', true)) IS NOT NULL RETURNING period_end, quota, scope_value) "
    f"INSERT INTO {reservations.name} (id, period_end, quota, scope_value, amount, expiry_time, is_released_on_expiry) "
    "SELECT :id, period_end, quota, scope_value, :amount, :expiry_time, :is_released_on_expiry FROM counter "
    "RETURNING id"
)
_RESERVATION_COLUMNS = reservations.c["id", "period_end", "quota", "scope_value", "amount"]

type _Row = sa.Row[*tuple[Any, ...]]


class _RowKey(NamedTuple):
    """The primary key of a counter. Transactions lock counters in this order, which prevents deadlocks."""

    period_end: int
    quota: str
    scope_value: str


class CounterUsage(NamedTuple):
    state: CounterState
    refusal_count: int


@dataclass
class _PendingChanges:
    settlements: dict[str, Mapping[_RowKey, int]] = field(default_factory=dict)
    """The billed amounts, by reservation id."""
    usage: Counter[_RowKey] = field(default_factory=Counter)
    refusals: Counter[_RowKey] = field(default_factory=Counter)

    def __bool__(self) -> bool:
        return bool(self.settlements or self.usage or self.refusals)

    def merge_from(self, other: _PendingChanges) -> None:
        self.settlements.update(other.settlements)
        self.usage.update(other.usage)
        self.refusals.update(other.refusals)


class QuotaCounters:
    """A `QuotaStore` in a database. A background thread writes settlements in batches, and retries after an outage.

    `resolve_tenant` returns the final id of a tenant. It may block, and may raise `StoreError`.
    """

    def __init__(self, database: Database, resolve_tenant: Callable[[str], str]) -> None:
        self.url = database.url
        self._database = database
        self._resolve_tenant = resolve_tenant
        self.reset_after_fork()

    def reset_after_fork(self) -> None:
        """Start with no queue, thread or held lock. Those of a parent process stay with the parent."""
        self._circuit_breaker = CircuitBreaker()
        self._pending = _PendingChanges()
        self._pending_lock = threading.RLock()  # The garbage collector can close a call while the lock is held.
        self._flush_lock = threading.Lock()
        # SQLite's waiting writers poll with growing delays, so the threads of one process queue on a lock.
        self._transaction_lock: AbstractContextManager[object] = (
            threading.Lock() if self._database.is_sqlite else nullcontext()
        )
        self._has_flush_thread = False
        self._is_closed = False

    def read_states(self, counters: Sequence[QuotaCounter]) -> dict[QuotaCounter, CounterState]:
        with self._circuit_breaker.guard_operation():
            keys = {counter: self._resolve_key(_build_key(counter)) for counter in counters}
            with self._database.begin_read() as connection:
                self._database.set_statement_timeout(connection)
                return {counter: _read_state(connection, key) for counter, key in keys.items()}

    def reserve_amounts(self, reservation_id: str, amounts: CounterAmounts) -> dict[QuotaCounter, CounterState]:
        with self._guard_write():
            exceeded = self._try_reservation(reservation_id, amounts)
        if not exceeded:
            return {}
        # Queued settlements and expired reservations may free enough. Without them, the refusal is already known.
        self.flush_changes()
        if any(counter.quota.on_expiry == "release" for counter in exceeded):
            self._release_expired_reservations()
        states = self.read_states(exceeded)
        if all(state.total_count + amounts[counter] <= counter.limit_count for counter, state in states.items()):
            with self._guard_write():
                exceeded = self._try_reservation(reservation_id, amounts)
            return self.read_states(exceeded) if exceeded else {}
        return {
            counter: state
            for counter, state in states.items()
            if state.total_count + amounts[counter] > counter.limit_count
        }

    def settle_reservation(self, reservation_id: str, amounts: CounterAmounts) -> None:
        self._queue_changes(_PendingChanges(settlements={reservation_id: _count_by_key(amounts)}))

    def add_usage(self, amounts: CounterAmounts) -> None:
        self._queue_changes(_PendingChanges(usage=_count_by_key(amounts)))

    def add_refusal(self, counter: QuotaCounter) -> None:
        self._queue_changes(_PendingChanges(refusals=_count_by_key({counter: 1})))

    def read_usage(self, quota: Quota, period_end: datetime, min_count: int = 0) -> dict[str, CounterUsage]:
        """Return the counters of one period by scope value, if they have refusals or a total of `min_count`."""
        condition = (quota_counters.c.total >= min_count) | (quota_counters.c.refusals > 0)
        with self._database.begin_read() as connection:
            rows = connection.execute(_USAGE_QUERY.where(condition), _build_query_parameters(quota, period_end))
            return {row.scope_value: CounterUsage(_decode_state(row), row.refusals) for row in rows}

    def flush_changes(self) -> None:
        """Write the queued changes. If that raises `StoreError`, they stay queued."""
        with self._flush_lock:
            with self._pending_lock:
                changes, self._pending = self._pending, _PendingChanges()
            if not changes:
                return
            try:
                with self._guard_write():
                    self._write_changes(changes)
            except BaseException:
                with self._pending_lock:
                    self._pending.merge_from(changes)
                raise

    def delete_old_rows(self) -> None:
        """Delete the counters and reservations of periods that ended more than two days ago."""
        cutoff = get_current_timestamp() - _RETENTION_MICROSECONDS
        with self._database.begin_write(is_exclusive=True) as connection:
            for table in (reservations, quota_counters):
                connection.execute(table.delete().where(table.c.period_end < cutoff))

    def close(self) -> None:
        self._is_closed = True
        self._circuit_breaker = CircuitBreaker()  # The last attempt must reach the database during a cooldown too.
        try:
            self.flush_changes()
        except StoreError as error:
            logger.warning("Quota usage was not settled, so its reservations will expire. %s", error)
            self._pending = _PendingChanges()

    @contextmanager
    def _guard_write(self) -> Iterator[None]:
        with self._transaction_lock, self._circuit_breaker.guard_operation():
            yield

    @contextmanager
    def _begin_write(self) -> Iterator[sa.Connection]:
        with self._database.begin_write() as connection:
            self._database.set_statement_timeout(connection)
            yield connection

    def _resolve_key(self, key: _RowKey) -> _RowKey:
        if key.quota.endswith("/tenant"):
            return key._replace(scope_value=self._resolve_tenant(key.scope_value))
        return key

    def _try_reservation(self, reservation_id: str, amounts: CounterAmounts) -> list[QuotaCounter]:
        """Commit the reservation, or else return the counters whose limits it exceeds."""
        counters = {self._resolve_key(_build_key(counter)): counter for counter in amounts}
        now = get_current_timestamp()
        rows = [
            {
                **key._asdict(),
                "id": reservation_id,
                "amount": amounts[counter],
                "limit": counter.limit_count,
                "expiry_time": now + counter.quota.reservation_seconds * MICROSECONDS_PER_SECOND,
                "is_released_on_expiry": counter.quota.on_expiry == "release",
            }
            for key, counter in counters.items()
        ]
        has_connection = False
        try:
            if len(rows) == 1 and not self._database.is_sqlite:  # The usual case takes one round trip instead of five.
                with self._database.begin_autocommit() as connection:
                    has_connection = True
                    if connection.execute(_RESERVE_IN_ONE_COUNTER, rows[0]).first():
                        return []
            with self._begin_write() as connection:
                has_connection = True
                connection.execute(_INSERT_RESERVATION, rows)  # First, so that the counters are locked for less time.
                totals = _add_to_counters(connection, {key: amounts[counter] for key, counter in counters.items()})
                exceeded = [counter for key, counter in counters.items() if totals[key] > counter.limit_count]
                if exceeded:
                    connection.rollback()
                return exceeded
        except StoreError:
            if has_connection:  # The commit may have succeeded although its acknowledgement was lost.
                self.settle_reservation(reservation_id, {})
            raise

    def _release_expired_reservations(self) -> None:
        """Set their amounts to zero. The rows remain, so that a call that is still running can settle."""
        query = sa.select(*_RESERVATION_COLUMNS).where(
            reservations.c.is_released_on_expiry,
            reservations.c.expiry_time <= get_current_timestamp(),
            reservations.c.amount > 0,
        )
        with self._guard_write(), self._begin_write() as connection:
            corrections = Counter[_RowKey]()
            for row in connection.execute(query.with_for_update(skip_locked=True)).all():
                is_row = (reservations.c.id == row.id) & (reservations.c.quota == row.quota)
                connection.execute(reservations.update().where(is_row).values(amount=0))
                corrections[_RowKey(row.period_end, row.quota, row.scope_value)] -= row.amount
            _add_to_counters(connection, corrections)

    def _write_changes(self, changes: _PendingChanges) -> None:
        corrections = self._resolve_keys(changes.usage)
        refusals = self._resolve_keys(changes.refusals)
        with self._begin_write() as connection:
            for row in _delete_reservations(connection, changes.settlements):
                billed_amounts = changes.settlements[row.id]
                billed_count = sum(count for key, count in billed_amounts.items() if key.quota == row.quota)
                corrections[_RowKey(row.period_end, row.quota, row.scope_value)] += billed_count - row.amount
            _add_to_counters(connection, corrections, refusals)

    def _resolve_keys(self, counts: Mapping[_RowKey, int]) -> Counter[_RowKey]:
        resolved_counts = Counter[_RowKey]()
        for key, count in counts.items():
            resolved_counts[self._resolve_key(key)] += count
        return resolved_counts

    def _queue_changes(self, changes: _PendingChanges) -> None:
        with self._pending_lock:
            self._pending.merge_from(changes)
            if self._has_flush_thread:
                return
            # If no thread can start, the next change or `close` writes this one.
            with suppress(RuntimeError):
                threading.Thread(target=self._run_flush_loop, name="windowfit-quotas", daemon=True).start()
                self._has_flush_thread = True

    def _run_flush_loop(self) -> None:
        """Flush until nothing is queued."""
        delay_seconds = _SETTLEMENT_DELAY_SECONDS
        while True:
            time.sleep(delay_seconds)
            with self._pending_lock:
                if not self._pending or (self._is_closed and delay_seconds == _RETRY_DELAY_SECONDS):
                    self._has_flush_thread = False
                    return
            try:
                self.flush_changes()
                delay_seconds = _SETTLEMENT_DELAY_SECONDS
            except Exception as error:
                if delay_seconds != _RETRY_DELAY_SECONDS:
                    logger.warning("Quota usage cannot be settled yet, and will be retried. %s", error)
                delay_seconds = _RETRY_DELAY_SECONDS


def _build_key(counter: QuotaCounter) -> _RowKey:
    quota_key = sanitize_text(counter.quota.key)
    return _RowKey(to_timestamp(counter.period_end), quota_key, sanitize_text(counter.scope_value))


def _count_by_key(amounts: CounterAmounts) -> Counter[_RowKey]:
    return Counter({_build_key(counter): amount for counter, amount in amounts.items()})


def _add_to_counters(
    connection: sa.Connection, amounts: Mapping[_RowKey, int], refusals: Mapping[_RowKey, int] | None = None
) -> dict[_RowKey, int]:
    """Add `amounts` and `refusals` to their counters, and return the new totals."""
    refusals = refusals or {}
    totals = {}
    for key in sorted({*amounts, *refusals}):
        parameters = {**key._asdict(), "amount": amounts.get(key, 0), "refusals": refusals.get(key, 0)}
        totals[key] = connection.execute(_ADD_TO_COUNTER, parameters).scalar_one()
    return totals


def _delete_reservations(connection: sa.Connection, reservation_ids: Iterable[str]) -> Iterator[_Row]:
    for batch in batched(reservation_ids, _DELETE_BATCH_SIZE, strict=False):
        statement = reservations.delete().where(reservations.c.id.in_(batch)).returning(*_RESERVATION_COLUMNS)
        yield from connection.execute(statement).all()


def _sum_reservations(condition: sa.ColumnElement[bool]) -> sa.ScalarSelect[int]:
    is_same_counter = [reservations.c[name] == quota_counters.c[name] for name in _RowKey._fields]
    total = sa.func.coalesce(sa.func.sum(reservations.c.amount), 0)
    return sa.select(total).where(*is_same_counter, condition).scalar_subquery()


_IS_EXPIRED = reservations.c.expiry_time <= sa.bindparam("now")
_USAGE_QUERY = sa.select(
    *quota_counters.c["scope_value", "total", "refusals"],
    _sum_reservations(~_IS_EXPIRED).label("reserved"),
    _sum_reservations(_IS_EXPIRED & reservations.c.is_released_on_expiry).label("released"),
).where(quota_counters.c.period_end == sa.bindparam("period_end"), quota_counters.c.quota == sa.bindparam("quota"))
_STATE_QUERY = _USAGE_QUERY.where(quota_counters.c.scope_value == sa.bindparam("scope_value"))


def _build_query_parameters(quota: Quota, period_end: datetime) -> dict[str, object]:
    return {"period_end": to_timestamp(period_end), "quota": sanitize_text(quota.key), "now": get_current_timestamp()}


def _read_state(connection: sa.Connection, key: _RowKey) -> CounterState:
    row = connection.execute(_STATE_QUERY, {**key._asdict(), "now": get_current_timestamp()}).first()
    return _decode_state(row) if row else CounterState()


def _decode_state(row: _Row) -> CounterState:
    return CounterState(int(row.total - row.reserved - row.released), int(row.reserved))
