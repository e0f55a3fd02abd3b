"""Fails fast after a database error, so that live calls do not each wait for a timeout."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from windowfit.store.errors import StoreError

_MIN_COOLDOWN_SECONDS = 2.0
_COOLDOWN_FACTOR = 3  # times the duration of the failed operation


class _LastFailure(NamedTuple):
    """One immutable value, so that threads can read and replace both fields without a lock."""

    retry_time: float
    message: str


class CircuitBreaker:
    def __init__(self) -> None:
        self._last_failure: _LastFailure | None = None

    @contextmanager
    def guard_operation(self) -> Iterator[None]:
        """Run the block. During the cooldown after a `StoreError`, raise that error again without running it."""
        failure = self._last_failure
        start_time = time.monotonic()
        if failure is not None:
            if start_time < failure.retry_time:
                raise StoreError(failure.message)
            # This operation probes the database. Concurrent operations continue to fail fast.
            self._last_failure = _LastFailure(start_time + _MIN_COOLDOWN_SECONDS, failure.message)
        try:
            yield
        except StoreError as error:
            end_time = time.monotonic()
            cooldown_seconds = max(_MIN_COOLDOWN_SECONDS, _COOLDOWN_FACTOR * (end_time - start_time))
            self._last_failure = _LastFailure(end_time + cooldown_seconds, str(error))
            raise
        self._last_failure = None
