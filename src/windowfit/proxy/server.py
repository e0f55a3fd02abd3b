"""Runs one process of the proxy until it receives a signal, and then drains the active requests."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from time import monotonic
from typing import NamedTuple

from aiohttp import web

from windowfit import cache, dashboard
from windowfit.proxy.app import ADMIN_PREFIX, ProcessRole, ProxyApplication
from windowfit.proxy.errors import http_logger, logger
from windowfit.proxy.listeners import LISTEN_BACKLOG, create_listeners, get_port
from windowfit.proxy.settings import ProxySettings
from windowfit.proxy.transport import MAX_HEADER_BYTES
from windowfit.relevance.embeddings.scorer import EmbeddingScorer
from windowfit.store import Store

type Announce = Callable[[str], None]

_DRAIN_POLL_SECONDS = 0.02
_SHUTDOWN_TIMEOUT_SECONDS = 0.2
"""How long aiohttp waits, after draining, before it cancels the remaining handlers."""
_IDLE_TIMEOUT_SECONDS = 620
"""How long a connection may take to send its next request head. Load balancers keep idle ones for up to 600 s."""


class _Server(NamedTuple):
    runner: web.AppRunner
    listeners: Sequence[socket.socket]
    port: int

    async def stop_listening(self) -> None:
        # asyncio abandons a connection that it has accepted but not yet set up when the server closes, and that client
        # would hang. So accepting stops first.
        with suppress(NotImplementedError):  # The event loop of Windows has no readers.
            for listener in self.listeners:
                asyncio.get_running_loop().remove_reader(listener)
        await asyncio.sleep(_DRAIN_POLL_SECONDS)
        for site in self.runner.sites:
            await site.stop()


def load_embedding_models(settings: ProxySettings) -> None:
    """Load each configured model, so that no request waits for a download and an invalid setting stops the start."""
    for budget in (settings.budget, *settings.tenants.values()):
        for values in (vars(budget), *budget.models.values()):
            if embedding_model := values.get("embedding_model"):
                EmbeddingScorer.from_setting(embedding_model).load_model()


async def run_server(
    settings: ProxySettings,
    store: Store,
    signals: asyncio.Queue[int],
    announce: Announce | None,
    role: ProcessRole | None = None,
) -> None:
    """Serve until `signals` has an item, and then drain. Raise `InvalidSetting` if the address cannot be bound."""
    role = role or ProcessRole(token=dashboard.resolve_token(settings.host))
    proxy = ProxyApplication(settings, store, role)
    async with _listen_for_requests(proxy, settings, role) as server:
        if announce:
            announce_server(settings, server.port, store.url, role.token, announce)
        await signals.get()
        await _drain_requests(proxy, server, signals, settings.drain_seconds)


def announce_server(settings: ProxySettings, port: int, store_url: str, token: str | None, announce: Announce) -> None:
    action = "Observing" if settings.mode == "shadow" else "Fitting"
    url = dashboard.build_server_url(settings.host, port, prefix="")
    announce(f"{action} requests from {url} to {settings.upstream}")
    announce(f"Records: {store_url}")
    if settings.dashboard:
        announce(f"Dashboard: {dashboard.build_server_url(settings.host, port, token, ADMIN_PREFIX)}")


@asynccontextmanager
async def open_proxy(settings: ProxySettings, store: Store) -> AsyncIterator[int]:
    """Serve on the running event loop during the block, and yield the port. Exiting cancels the active requests."""
    load_embedding_models(settings)
    role = ProcessRole(token=dashboard.resolve_token(settings.host))
    proxy = ProxyApplication(settings, store, role)
    async with _listen_for_requests(proxy, settings, role) as server:
        yield server.port
        await _wait_while(lambda: proxy.shadow_queue.pending_bytes > 0, settings.drain_seconds)


@asynccontextmanager
async def _listen_for_requests(
    proxy: ProxyApplication, settings: ProxySettings, role: ProcessRole
) -> AsyncIterator[_Server]:
    """Serve `proxy` during the block."""
    if settings.cache_bytes is not None:
        cache.set_max_bytes(settings.cache_bytes)
    runner = web.AppRunner(
        proxy.app,
        handler_cancellation=True,  # A client that disconnects ends the upstream call.
        auto_decompress=False,
        access_log=None,  # A query may contain a key.
        logger=http_logger,
        max_field_size=MAX_HEADER_BYTES,
        keepalive_timeout=_IDLE_TIMEOUT_SECONDS,
        shutdown_timeout=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    await runner.setup()
    async with AsyncExitStack() as stack:
        stack.push_async_callback(runner.cleanup)
        listeners = role.listeners
        port = settings.port
        if not listeners:
            [listeners] = create_listeners(settings.host, port, worker_count=1)
            port = get_port(listeners)
        for listener in listeners:
            await web.SockSite(runner, listener, backlog=LISTEN_BACKLOG).start()
        yield _Server(runner, listeners, port)


async def _drain_requests(
    proxy: ProxyApplication, server: _Server, signals: asyncio.Queue[int], timeout_seconds: int
) -> None:
    """Stop listening, and wait until no work remains, another signal arrives, or `timeout_seconds` pass."""
    proxy.is_draining = True
    await server.stop_listening()
    if proxy.active_request_count:
        logger.warning("Waiting up to %d s for %d calls to end.", timeout_seconds, proxy.active_request_count)

    def is_busy() -> bool:
        return bool(proxy.active_request_count or proxy.shadow_queue.pending_bytes) and signals.empty()

    await _wait_while(is_busy, timeout_seconds)


async def _wait_while(condition: Callable[[], bool], timeout_seconds: int) -> None:
    deadline = monotonic() + timeout_seconds
    while condition() and monotonic() < deadline:
        await asyncio.sleep(_DRAIN_POLL_SECONDS)
