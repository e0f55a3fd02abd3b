"""Connections, transactions and migrations, and the SQL that differs between SQLite and PostgreSQL."""

import json
import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from windowfit.errors import InvalidInput, InvalidSetting, require_extra
from windowfit.store.errors import StoreError
from windowfit.store.schema import VERSION_TABLE

REVISION = "0002"
"""The newest migration. A database at this revision is opened without importing Alembic."""
DEFAULT_PATH = "windowfit.db"

_TIMEOUT_SECONDS = 5  # for a connection or a lock
_BUSY_RETRY_SECONDS = 0.02
_ADVISORY_LOCK_ID = int.from_bytes(b"windowft")
_POSTGRES_DEFAULTS = {
    "connect_timeout": _TIMEOUT_SECONDS,
    "tcp_user_timeout": 2 * _TIMEOUT_SECONDS * 1000,  # milliseconds
    "keepalives_idle": _TIMEOUT_SECONDS,
    "keepalives_interval": 2,
    "application_name": "windowfit",
    "client_encoding": "utf8",
}
_WINDOWS_DRIVE_LENGTH = len("C:")
_URL_HINT = "Use a file path, sqlite:///PATH or postgresql://USER:PASSWORD@HOST/DATABASE."
_migration_lock = threading.Lock()  # Alembic keeps its context in module globals.


class Database:
    """An engine that creates or upgrades its tables on first use, and raises `StoreError` for driver errors."""

    def __init__(self, location: str | os.PathLike[str] | None, *, can_create: bool) -> None:
        url = _parse_url(os.fspath(location or os.environ.get("WINDOWFIT_STORE") or DEFAULT_PATH))
        self.is_sqlite = url.drivername == "sqlite"
        # This URL is for display. It omits the query, which can also contain a password.
        self.url = f"sqlite:///{url.database}" if self.is_sqlite else str(url.set(drivername="postgresql", query={}))
        self._engine = _create_engine(url)
        self._can_create = can_create
        self._is_initialized = False

    @contextmanager
    def begin_read(self) -> Iterator[sa.Connection]:
        """Open a transaction that reads one snapshot of the database."""
        with self._open_connection() as connection:
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN")
            else:
                connection.execution_options(isolation_level="REPEATABLE READ")
            yield connection

    @contextmanager
    def begin_write(self, *, is_exclusive: bool = False) -> Iterator[sa.Connection]:
        """Open a transaction that commits on exit. Exclusive transactions are serialized across all processes."""
        with self._open_connection() as connection:
            self._acquire_write_lock(connection, is_exclusive=is_exclusive)
            yield connection
            connection.commit()

    @contextmanager
    def begin_autocommit(self) -> Iterator[sa.Connection]:
        """Open a PostgreSQL connection on which each statement is a transaction, and takes one round trip."""
        with self._open_connection() as connection:
            yield connection.execution_options(isolation_level="AUTOCOMMIT")

    def set_statement_timeout(self, connection: sa.Connection) -> None:
        """Limit the duration of each statement in this transaction. Use it when a live call waits for the result."""
        if not self.is_sqlite:
            connection.exec_driver_sql(f"SET LOCAL statement_timeout = '{_TIMEOUT_SECONDS}s'")

    def build_insert(self, table: sa.Table) -> sqlite.Insert | postgresql.Insert:
        """Return an INSERT statement that supports ON CONFLICT."""
        return sqlite.insert(table) if self.is_sqlite else postgresql.insert(table)

    def expand_json_object(self, column: sa.ColumnElement[Any]) -> sa.TableValuedAlias:
        """Return the JSON object in `column` as a table with the columns `key` and `value`."""
        table_function = sa.func.json_each if self.is_sqlite else sa.func.jsonb_each_text
        return table_function(column).table_valued("key", "value")

    def extract_json_text(self, column: sa.ColumnElement[Any], key: str) -> sa.ColumnElement[Any]:
        """Return an expression for the text at `key` of the JSON object in `column`. It is NULL for a missing key."""
        if not self.is_sqlite:
            return column.op("->>", return_type=sa.Text)(sa.cast(key, sa.Text))
        if key.isprintable() and '"' not in key and "\\" not in key:
            return sa.func.json_extract(column, f'$."{key}"')
        # A subquery is slower, but SQLite's JSON paths cannot express every key.
        entries = self.expand_json_object(column)
        return sa.select(entries.c.value).where(entries.c.key == key).scalar_subquery()

    def close(self) -> None:
        self._engine.dispose()

    def discard_inherited_connections(self) -> None:
        """Empty the pool after a fork without closing its connections, which the parent process still uses."""
        self._engine.dispose(close=False)

    @contextmanager
    def _open_connection(self) -> Iterator[sa.Connection]:
        try:
            if not self._is_initialized:
                self._initialize_schema()
            with self._engine.connect() as connection:
                yield connection
        except sa.exc.DataError as error:  # Not a StoreError: a retry with the same value would fail again.
            raise InvalidInput(f"The store at {self.url} rejected a value ({type(error.orig).__name__}).") from None
        except (sa.exc.DBAPIError, sa.exc.TimeoutError, OSError) as error:
            # Use the driver's message, because SQLAlchemy's includes the statement.
            first_line, _, _ = str(getattr(error, "orig", error)).strip().partition("\n")
            raise StoreError(f"Cannot use the store at {self.url}: {first_line.rstrip('.')}.") from None

    def _acquire_write_lock(self, connection: sa.Connection, *, is_exclusive: bool) -> None:
        if self.is_sqlite:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        elif is_exclusive:
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_ADVISORY_LOCK_ID)))

    def _initialize_schema(self) -> None:
        path = Path(self._engine.url.database or "")
        if self.is_sqlite and not path.exists():
            self._check_can_create()
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(mode=0o600)  # Owner only: the file will contain conversation summaries.
        with self._engine.connect() as connection:
            revision = _read_revision(connection)
            if revision is None:
                self._check_can_create()
            if revision != REVISION:
                connection.rollback()
                with _migration_lock:
                    self._run_migrations(connection)
        self._is_initialized = True

    def _check_can_create(self) -> None:
        if not self._can_create:
            raise StoreError(
                f"There is no store at {self.url}. Set its location with --store or WINDOWFIT_STORE, "
                "or record some calls first with `windowfit serve` or `wrap`."
            )

    def _run_migrations(self, connection: sa.Connection) -> None:
        from alembic import command
        from alembic.config import Config

        if self.is_sqlite:
            _enable_write_ahead_log(connection)
        self._acquire_write_lock(connection, is_exclusive=True)
        revision = _read_revision(connection)
        if revision and revision > REVISION:
            raise StoreError(
                f"The store at {self.url} was upgraded by a newer windowfit (schema {revision}; "
                f"this version supports {REVISION}). Upgrade windowfit."
            )
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
        command.upgrade(config, REVISION)
        connection.commit()


def _read_revision(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return None
    return connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar()


def _enable_write_ahead_log(connection: sa.Connection) -> None:
    """Allow readers concurrently with a writer. SQLite's busy timeout does not apply to this PRAGMA, so retry it."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while True:
        try:
            connection.exec_driver_sql("PRAGMA journal_mode = WAL").close()
            return
        except sa.exc.OperationalError as error:
            if getattr(error.orig, "sqlite_errorcode", 0) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(_BUSY_RETRY_SECONDS)


def _parse_url(location: str) -> sa.URL:
    """Return the URL of a path or URL. Errors do not quote `location`, because it can contain a password."""
    has_scheme = ":/" in location[_WINDOWS_DRIVE_LENGTH:]
    try:
        url = sa.make_url(location.strip()) if has_scheme else sa.URL.create("sqlite", database=location)
    except sa.exc.ArgumentError, ValueError:
        raise InvalidSetting(f"The store's URL is malformed. {_URL_HINT}") from None
    backend = url.get_backend_name().lower()
    if backend in ("postgresql", "postgres"):
        if "@" in (url.host or ""):
            raise InvalidSetting("The store's URL has an @ in its password. Encode it as %40.")
        return url.set(drivername="postgresql+psycopg")
    if backend != "sqlite":
        raise InvalidSetting(f"The store does not support the database {backend!r}. {_URL_HINT}")
    if url.host or not url.database or url.database == ":memory:":
        raise InvalidSetting(f"A SQLite store needs a file path after three slashes. {_URL_HINT}")
    return sa.URL.create("sqlite", database=os.path.abspath(os.path.expanduser(url.database)))


def _create_engine(url: sa.URL) -> sa.Engine:
    create_engine = partial(
        sa.create_engine,
        url,
        json_serializer=json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode,
        hide_parameters=True,
        pool_timeout=_TIMEOUT_SECONDS,
    )
    if url.drivername == "sqlite":
        # `Database` issues BEGIN explicitly, because the driver does not issue it before SELECT or CREATE.
        engine = create_engine(connect_args={"timeout": _TIMEOUT_SECONDS, "isolation_level": None})
        sa.event.listen(engine, "connect", lambda connection, _: connection.execute("PRAGMA synchronous = NORMAL"))
        return engine
    options = {name: value for name, value in _POSTGRES_DEFAULTS.items() if name not in url.query}
    with require_extra("postgres", "A PostgreSQL store"):
        # Prepared statements are disabled, because a connection pooler may not preserve them.
        return create_engine(connect_args={**options, "prepare_threshold": None}, pool_pre_ping=True)
