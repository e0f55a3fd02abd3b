"""Checks the store without making a call or a health probe wait for the database's own timeouts."""

import asyncio

from windowfit.store import Store, StoreError

_TIMEOUT_SECONDS = 0.8
"""Below the one second that Kubernetes allows a probe."""


class StoreMonitor:
    """Concurrent callers share one check."""

    def __init__(self, store: Store) -> None:
        self.is_available = True
        """The result of the latest check that a caller waited for."""
        self._store = store
        self._check: asyncio.Task[StoreError | None] | None = None

    def start_check(self) -> asyncio.Task[StoreError | None]:
        """Return the running check, or else a new one. Its result is the error, if the store cannot be written."""
        if self._check is None or self._check.done():
            self._check = asyncio.create_task(self._run_check())
        return self._check

    async def check_store(self) -> bool:
        """Return whether the store accepts a write within the timeout."""
        finished_checks, _ = await asyncio.wait([self.start_check()], timeout=_TIMEOUT_SECONDS)
        self.is_available = any(check.result() is None for check in finished_checks)
        return self.is_available

    async def close(self) -> None:
        """Wait for the running check, which holds a connection of the store."""
        if self._check:
            await self._check

    async def _run_check(self) -> StoreError | None:
        try:
            await asyncio.to_thread(self._store.check_writable)
        except StoreError as error:
            return error
        return None
