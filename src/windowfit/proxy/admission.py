"""Bounds the request bytes and the CPU work in flight, for each tenant and for the process."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass, field
from http import HTTPStatus
from time import monotonic
from typing import Any

from windowfit.cache import MEGABYTE
from windowfit.flow import Step, computation_runner
from windowfit.proxy.errors import RejectedRequest

LARGE_BODY_BYTES = MEGABYTE
MIN_REQUEST_BYTES = 16 * 1024
"""The least that a request is charged, so that a limit on bytes also limits the number of requests."""

_PROCESS_COMPUTATION_COUNT = 4
_TENANT_COMPUTATION_COUNT = 1
"""Fits hold the GIL, so a second one would add no throughput, and would take a larger share from other tenants."""
_SHARED_SECONDS = 60
"""The process counts as shared for this long after consecutive requests came from different tenants."""
_MAX_QUEUE_DELAY_SECONDS = 10
_SMALL_REQUEST_RESERVE_DIVISOR = 8


class _ComputationQueue:
    """A FIFO semaphore that knows how long its first waiter has waited."""

    def __init__(self, slot_count: int) -> None:
        self._semaphore = asyncio.Semaphore(slot_count)
        self._wait_start_times: dict[object, float] = {}

    @property
    def is_congested(self) -> bool:
        now = monotonic()
        return now - next(iter(self._wait_start_times.values()), now) > _MAX_QUEUE_DELAY_SECONDS

    @property
    def is_full(self) -> bool:
        return self._semaphore.locked()

    async def acquire_slot(self) -> None:
        waiter = object()
        self._wait_start_times[waiter] = monotonic()
        try:
            await self._semaphore.acquire()
        finally:
            del self._wait_start_times[waiter]

    def release_slot(self) -> None:
        self._semaphore.release()


@dataclass(slots=True)
class _Account:
    """The usage of one tenant, or of the process."""

    max_bytes: int
    queue: _ComputationQueue
    used_bytes: int = 0
    start_lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class AdmissionController:
    """Grants a `Lease` to each request. All methods run on the event loop."""

    def __init__(self, max_bytes: int, max_tenant_bytes: int) -> None:
        self.process_account = _Account(max_bytes, _ComputationQueue(_PROCESS_COMPUTATION_COUNT))
        self.tenant_accounts: dict[str, _Account] = {}
        """The tenants that have bytes in flight."""
        # Not the loop's default executor, so that store operations and DNS lookups never wait for a fit.
        self.executor = ThreadPoolExecutor(_PROCESS_COMPUTATION_COUNT, "windowfit-fit")
        self._max_tenant_bytes = max_tenant_bytes
        self._last_tenant: str | None = None
        self._shared_until = 0.0

    @property
    def is_shared(self) -> bool:
        return monotonic() < self._shared_until

    @contextmanager
    def admit_request(self, tenant: str) -> Iterator[Lease]:
        """Yield the lease of a new request, and run each `Computation` of the block under it.

        Raise `RejectedRequest` with 429 if `tenant` is past its limits, or with 503 if the process is.
        """
        account = self.tenant_accounts.get(tenant) or _Account(
            self._max_tenant_bytes, _ComputationQueue(_TENANT_COMPUTATION_COUNT)
        )
        if account.queue.is_congested:
            raise RejectedRequest(
                HTTPStatus.TOO_MANY_REQUESTS, "This tenant has too many requests waiting to be fitted. Retry later."
            )
        if self.process_account.queue.is_congested:
            raise RejectedRequest(
                HTTPStatus.SERVICE_UNAVAILABLE, "The proxy has too many requests waiting to be fitted. Retry later."
            )
        if self._last_tenant not in (None, tenant):
            self._shared_until = monotonic() + _SHARED_SECONDS
        self._last_tenant = tenant
        lease = Lease(self, tenant, account)
        self.tenant_accounts[tenant] = account
        token = computation_runner.set(lease.run_computation)
        try:
            lease.charge_bytes(MIN_REQUEST_BYTES)
            yield lease
        finally:
            computation_runner.reset(token)
            lease.release_reference()


class Lease:
    """The resources of one request. They are released once it has ended and none of its computations is running."""

    def __init__(self, controller: AdmissionController, tenant: str, tenant_account: _Account) -> None:
        self._controller = controller
        self._tenant = tenant
        self._tenant_account = tenant_account
        self._process_account = controller.process_account
        self._tenant_bytes = 0
        self._process_bytes = 0
        self._reference_count = 1

    @property
    def max_bytes(self) -> int:
        """The most that one request can be charged."""
        return min(self._tenant_account.max_bytes, self._process_account.max_bytes)

    def reserve_bytes(self, size: int) -> None:
        """Raise the tenant's charge to `size`. The process is not charged, since a client may never send the bytes."""
        account = self._tenant_account
        if size <= self._tenant_bytes:
            return
        if account.used_bytes + size - self._tenant_bytes > account.max_bytes:
            raise RejectedRequest(
                HTTPStatus.TOO_MANY_REQUESTS,
                f"This tenant's requests in flight exceed {account.max_bytes // MEGABYTE} MB. "
                "Retry later, or raise the proxy's max_tenant_in_flight_mb.",
            )
        account.used_bytes += size - self._tenant_bytes
        self._tenant_bytes = size

    def charge_bytes(self, size: int) -> None:
        """Raise the charge of the tenant and of the process to `size`. Raise `RejectedRequest` past either limit."""
        self.reserve_bytes(size)
        account = self._process_account
        if size <= self._process_bytes:
            return
        other_bytes = account.used_bytes - self._process_bytes
        max_bytes = account.max_bytes
        if size > LARGE_BODY_BYTES and other_bytes:  # Large requests leave a reserve for small ones.
            max_bytes -= max_bytes // _SMALL_REQUEST_RESERVE_DIVISOR
        if other_bytes + size > max_bytes:
            raise RejectedRequest(
                HTTPStatus.SERVICE_UNAVAILABLE,
                f"The requests in flight exceed {account.max_bytes // MEGABYTE} MB. "
                "Retry later, or raise the proxy's max_in_flight_mb.",
            )
        account.used_bytes = other_bytes + size
        self._process_bytes = size

    @property
    def would_delay_other_tenants(self) -> bool:
        """Whether the tenant has a backlog of fits, which would run back to back on a shared event loop."""
        account = self._tenant_account
        return self._controller.is_shared and (account.start_lock.locked() or account.queue.is_full)

    async def wait_for_start(self) -> None:
        """Let each tenant start one request per iteration of the event loop, on which small requests are fitted."""
        async with self._tenant_account.start_lock:
            await asyncio.sleep(0)

    async def run_computation(self, function: Step) -> Any:
        """Return the result of `function`, which runs in a thread. If the request is cancelled first, it never runs."""
        await self._tenant_account.queue.acquire_slot()
        try:
            await self._process_account.queue.acquire_slot()
        except asyncio.CancelledError:
            self._tenant_account.queue.release_slot()
            raise
        self._reference_count += 1
        future = asyncio.get_running_loop().run_in_executor(self._controller.executor, copy_context().run, function)
        future.add_done_callback(self._finish_computation)
        # A thread cannot be interrupted, so after a cancellation it keeps its slot and its bytes until it returns.
        await asyncio.wait([future])
        try:
            return future.result()
        finally:
            del future  # An error's traceback refers to this frame, and the cycle would keep the request alive.

    def _finish_computation(self, future: asyncio.Future[Any]) -> None:
        future.exception()  # Otherwise asyncio logs the error of an abandoned computation, which may quote the prompt.
        self._process_account.queue.release_slot()
        self._tenant_account.queue.release_slot()
        self.release_reference()

    def release_reference(self) -> None:
        self._reference_count -= 1
        if self._reference_count:
            return
        self._process_account.used_bytes -= self._process_bytes
        self._tenant_account.used_bytes -= self._tenant_bytes
        if not self._tenant_account.used_bytes:
            del self._controller.tenant_accounts[self._tenant]
