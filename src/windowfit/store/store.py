"""`Store`, the public interface to the database."""

import atexit
import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import batched
from typing import Any, Self
from weakref import WeakSet

import sqlalchemy as sa

from windowfit.calls.record import Record
from windowfit.errors import InvalidInput, InvalidSetting
from windowfit.store import retention, rollups
from windowfit.store.circuit_breaker import CircuitBreaker
from windowfit.store.database import Database
from windowfit.store.errors import StoreError
from windowfit.store.quota_counters import QuotaCounters
from windowfit.store.rows import encode_record, sanitize_text
from windowfit.store.schema import calls, scores, state
from windowfit.store.tenant_ids import TenantIds
from windowfit.store.timestamps import get_current_timestamp, to_timestamp
from windowfit.store.writer import RecordWriter

_IMPORT_BATCH_SIZE = 5000
_WRITER_RETRY_SECONDS = 0.5
_MAX_KEEP_DAYS = 36_500
_MAX_SCORE_MAGNITUDE = 1e15
_live_stores: WeakSet[Store] = WeakSet()


class Store:
    """Call records, their scores, and conversation state. Threads and processes may share one database.

    `url` is a file path, `sqlite:///PATH` or `postgresql://...`. It defaults to `WINDOWFIT_STORE`, then to
    `windowfit.db`. The database is opened on first use, and created unless `create` is false. With `keep_days`, older
    data is deleted as new records are written. Up to `queue_size` records are buffered while the database is down.
    """

    def __init__(
        self,
        url: str | os.PathLike[str] | None = None,
        *,
        create: bool = True,
        keep_days: float | None = None,
        queue_size: int = 20_000,
    ) -> None:
        if keep_days is not None and not (type(keep_days) in (int, float) and 0 < keep_days <= _MAX_KEEP_DAYS):
            raise InvalidSetting(
                f"keep_days must be a number above 0 and at most {_MAX_KEEP_DAYS:,}; got {keep_days!r}."
            )
        self.database = Database(url, can_create=create)
        self.url = self.database.url
        self._keep_days = keep_days
        self._queue_size = queue_size
        self._writer = self._create_writer()
        self._circuit_breaker = CircuitBreaker()
        self.tenant_ids = TenantIds(self.database)
        self.quota_counters = QuotaCounters(self.database, self.resolve_tenant_id)
        _live_stores.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Store({self.url!r})"

    def ping(self) -> None:
        """Connect, and create or upgrade the tables. Raise `StoreError` if that fails."""
        self.tenant_ids.load_key()

    def check_writable(self) -> None:
        """Raise `StoreError` unless the database accepts a write now, and accepted the latest batch of records."""
        self.ping()
        empty_insert = calls.insert().from_select([calls.c.id], sa.select(sa.literal("")).where(sa.false()))
        with self.database.begin_write() as connection:
            self.database.set_statement_timeout(connection)
            connection.execute(empty_insert)
        if self._writer.is_failing:
            self.flush(_WRITER_RETRY_SECONDS)  # This ends the writer's backoff, in case the database has recovered.
        if self._writer.is_failing:  # On a full disk, for example, only a write of actual rows fails.
            raise StoreError(f"Records cannot be written to the store at {self.url}.")

    def close(self, timeout: float = 10) -> None:
        """Write the queued records within `timeout` seconds, and disconnect. This also runs at interpreter exit."""
        self.quota_counters.close()
        self._writer.close(timeout)
        self.database.close()

    # Records

    def record(self, record: Record) -> None:
        """Queue `record` for writing. This never blocks on the database and never raises."""
        self._writer.put(record)

    def flush(self, timeout: float = 10) -> bool:
        """Wait until the queued records are written. Return False if `timeout` seconds elapse first."""
        return self._writer.flush(timeout)

    @property
    def pending(self) -> int:
        """The number of queued records."""
        return self._writer.pending_count

    @property
    def lost(self) -> int:
        """The number of records that this process has dropped."""
        return self._writer.lost_count

    def add(self, records: Iterable[Record]) -> None:
        """Write any number of `records` synchronously, as for an import. Skip those whose ids are already stored."""
        for rows in batched(map(encode_record, records), _IMPORT_BATCH_SIZE, strict=False):
            self._insert_calls(rows)

    def score(self, call_id: str, value: float, name: str = "quality") -> None:
        """Attach a score to a call. A higher `value` is better. It replaces the call's earlier score of that `name`."""
        if not isinstance(value, int | float) or not abs(value) <= _MAX_SCORE_MAGNITUDE:  # NaN fails the comparison.
            raise InvalidInput(f"A score must be a number, such as 0.8; got {value!r}.")
        if not call_id or not isinstance(call_id, str):
            raise InvalidInput(f"call_id must be a non-empty string; got {call_id!r}.")
        row = {"call_id": sanitize_text(call_id), "name": sanitize_text(name), "value": float(value)}
        with self.database.begin_write() as connection:
            self._upsert_row(connection, scores, row)

    def prune(self, before: datetime, *, dry_run: bool = False) -> dict[str, int]:
        """Delete the calls, scores and conversation state older than `before`, and return the number of each."""
        if dry_run:
            return retention.count_expired_rows(self.database, to_timestamp(before))
        return retention.delete_expired_rows(self.database, to_timestamp(before))

    # Conversation state

    def load(self, tenant: str, keys: Sequence[str]) -> dict[str, Any]:
        """Return the stored values of `tenant` for `keys`. A key that has no value is omitted."""
        original_keys = {sanitize_text(key): key for key in keys}
        with self._circuit_breaker.guard_operation(), self.database.begin_read() as connection:
            query = sa.select(state.c.key, state.c.value).where(
                state.c.tenant == sanitize_text(self.resolve_tenant_id(tenant)), state.c.key.in_(original_keys)
            )
            self.database.set_statement_timeout(connection)
            return {original_keys[key]: json.loads(text) for key, text in connection.execute(query)}

    def save(self, tenant: str, key: str, value: Any) -> None:
        """Store a JSON-serializable `value` under `tenant` and `key`. It is visible to all processes on return."""
        with self._circuit_breaker.guard_operation():
            tenant = self.resolve_tenant_id(tenant)
            row = {"tenant": sanitize_text(tenant), "key": sanitize_text(key), "value": json.dumps(value)}
            with self.database.begin_write() as connection:
                self.database.set_statement_timeout(connection)
                self._upsert_row(connection, state, row)

    def get_tenant_id(self, credential: str) -> str:
        """Return the tenant id of `credential`: a keyed hash that is the same in all processes on this database.

        Until the first successful connection, the id is provisional. Records and state are stored under the final one.
        """
        if not self.tenant_ids.has_key:
            with suppress(StoreError), self._circuit_breaker.guard_operation():
                self.ping()
        return self.tenant_ids.get_id(credential)

    def resolve_tenant_id(self, tenant: str) -> str:
        """Return `tenant`, or its final id if it is provisional. Only that case can block or raise `StoreError`."""
        return self.tenant_ids.resolve_id(tenant)

    def _create_writer(self) -> RecordWriter:
        return RecordWriter(self._insert_calls, self._run_maintenance_step, self._queue_size)

    def _insert_calls(self, rows: Sequence[dict[str, Any]]) -> None:
        if rows:
            for row in rows:
                row["tenant"] = self.resolve_tenant_id(row["tenant"])
            with self.database.begin_write() as connection:
                connection.execute(self.database.build_insert(calls).on_conflict_do_nothing(), rows)

    def _upsert_row(self, connection: sa.Connection, table: sa.Table, row: dict[str, Any]) -> None:
        insert = self.database.build_insert(table)
        updates = {"value": insert.excluded.value, "time": insert.excluded.time}
        upsert = insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=updates)
        connection.execute(upsert, {**row, "time": get_current_timestamp()})

    def _run_maintenance_step(self) -> bool:
        """Delete one batch of expired rows, or else create one rollup span. Return False if there was no work."""
        if self._keep_days:
            # The cutoff advances once an hour. Otherwise the oldest span would be recreated every minute.
            cutoff = (datetime.now(UTC) - timedelta(days=self._keep_days)).replace(minute=0, second=0, microsecond=0)
            if any(retention.delete_expired_batch(self.database, to_timestamp(cutoff)).values()):
                return True
        self.quota_counters.delete_old_rows()
        return rollups.create_next_span(self.database) is not None


@atexit.register
def _close_live_stores() -> None:
    for store in list(_live_stores):
        store.close()


def _reset_after_fork() -> None:
    """Reset each store in a child process. It has no writer thread, and the queue and connections are the parent's."""
    for store in _live_stores:
        store.database.discard_inherited_connections()
        store._writer = store._create_writer()
        store.quota_counters.reset_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
