"""Limits how long a call waits for its conversation's state, so that a slow or locked store stalls no call."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from windowfit.store import Store, StoreError

_TIMEOUT_SECONDS = 1
_THREAD_COUNT = 4


class _TimeLimitedExecutor:
    """Runs operations with a timeout. While one is still running past its timeout, the others fail immediately."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(_THREAD_COUNT, "windowfit-state")
        self._overdue_future: Future[Any] | None = None

    def run_operation[T](self, operation: Callable[[], T]) -> T:
        overdue_future = self._overdue_future
        if overdue_future is None or overdue_future.done():
            future = self._executor.submit(operation)
            try:
                return future.result(_TIMEOUT_SECONDS)
            except TimeoutError:
                if not future.cancel():
                    self._overdue_future = future
        raise StoreError(f"The store did not respond within {_TIMEOUT_SECONDS} s.")

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)


class TimeLimitedStateStore:
    """A `StateStore` over `store`. Reads and writes time out separately, because a write lock blocks only writes."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._read_executor = _TimeLimitedExecutor()
        self._write_executor = _TimeLimitedExecutor()

    def load(self, tenant: str, keys: Sequence[str]) -> dict[str, Any]:
        return self._read_executor.run_operation(partial(self._store.load, tenant, keys))

    def save(self, tenant: str, key: str, value: Any) -> None:
        self._write_executor.run_operation(partial(self._store.save, tenant, key, value))

    def close(self) -> None:
        """Wait for the running operations, which hold connections of the store."""
        self._read_executor.close()
        self._write_executor.close()
