"""The proxy's aiohttp application: health, metrics and dashboard routes, and a catch-all route that forwards."""

import asyncio
import secrets
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from http import HTTPStatus
from urllib.parse import urlsplit

from aiohttp import web
from prometheus_client.exposition import choose_encoder

from windowfit import dashboard
from windowfit.calls import Gateway
from windowfit.calls.record import Record
from windowfit.dashboard.security import TOKEN_VARIABLE, is_loopback
from windowfit.insight.webhooks import run_notifier
from windowfit.proxy.admission import AdmissionController
from windowfit.proxy.errors import build_error_response, logger
from windowfit.proxy.handler import ProxyHandler
from windowfit.proxy.health import StoreMonitor
from windowfit.proxy.metrics import ProxyMetrics
from windowfit.proxy.request_options import resolve_lore
from windowfit.proxy.settings import ProxySettings
from windowfit.proxy.shadow import ShadowQueue
from windowfit.proxy.state_store import TimeLimitedStateStore
from windowfit.proxy.tenants import TenantResolver
from windowfit.proxy.transport import create_session
from windowfit.store import Store

ADMIN_PREFIX = "/_windowfit/"


@dataclass(frozen=True, kw_only=True)
class ProcessRole:
    """What one process of the proxy does. The default is a proxy that consists of this process alone."""

    token: str | None = None
    """Protects the metrics and the dashboard."""
    listeners: Sequence[socket.socket] = ()
    """The sockets to serve. Without any, the process binds `host` and `port`."""
    large_request_socket: str | None = None
    """The path of the Unix socket to which large requests are relayed."""
    is_large_request_process: bool = False


class ProxyApplication:
    """Builds `app`, and holds the state that its routes share. The caller closes `store`."""

    def __init__(self, settings: ProxySettings, store: Store, role: ProcessRole) -> None:
        resolve_lore(settings, {})  # An invalid [serve.lore] fails at startup instead of on each request.
        self.active_request_count = 0
        self.is_draining = False
        self.shadow_queue = ShadowQueue(settings.max_body_bytes)
        self._settings = settings
        self._store = store
        self._role = role
        self._token = role.token
        self._store_monitor = StoreMonitor(store)
        self._metrics = ProxyMetrics(store, has_process_metrics=settings.workers == 1)

        self.app = web.Application()
        self.app.cleanup_ctx.append(self._manage_session)
        self.app.router.add_get(f"{ADMIN_PREFIX}health", self._handle_health)
        self.app.router.add_get(f"{ADMIN_PREFIX}metrics", self._handle_metrics)
        if settings.dashboard:
            dashboard_app = dashboard.create_app(
                store, host=settings.host, token=role.token, budget=settings.budget, rules=settings.alerts
            )
            self.app.add_subapp(ADMIN_PREFIX, dashboard_app)
        self.app.router.add_route("*", "/{path:(?s:.*)}", self._forward_request)

    async def _manage_session(self, _: web.Application) -> AsyncIterator[None]:
        """Create the handler at startup, and release its connections and threads at shutdown."""
        settings = self._settings
        if not self._role.is_large_request_process and (error := await self._store_monitor.start_check()):
            logger.warning("%s Calls are still served, and their records are queued in memory.", error)
        async with AsyncExitStack() as stack:
            stack.callback(asyncio.create_task(self._metrics.publish_queue_metrics()).cancel)
            stack.push_async_callback(self.shadow_queue.close)
            admission = AdmissionController(settings.max_in_flight_bytes, settings.max_tenant_in_flight_bytes)
            stack.callback(admission.executor.shutdown, wait=False)
            stack.push_async_callback(self._store_monitor.close)
            state_store = TimeLimitedStateStore(self._store)
            stack.push_async_callback(asyncio.to_thread, state_store.close)
            if not self._role.is_large_request_process:
                stack.enter_context(run_notifier(self._store, settings.alerts, settings.budget.quotas))
            large_request_session = None
            if socket_path := self._role.large_request_socket:
                large_request_session = await stack.enter_async_context(create_session(socket_path))
            self._handler = ProxyHandler(
                settings=settings,
                gateway=Gateway(self._write_record, state_store, self._store.quota_counters),
                record_sink=self._write_record,
                tenant_resolver=TenantResolver(settings, self._store, self._store_monitor),
                admission=admission,
                shadow_queue=self.shadow_queue,
                session=await stack.enter_async_context(create_session(http_proxy=settings.http_proxy)),
                large_request_session=large_request_session,
            )
            yield

    def _write_record(self, record: Record) -> None:
        self._metrics.call_metrics.observe_record(record)
        self._store.record(record)

    def _count_active_requests(self, change: int) -> None:
        self.active_request_count += change
        if not self._role.is_large_request_process:  # The worker that relays the request counts it.
            self._metrics.calls_in_progress.set(self.active_request_count)

    async def _forward_request(self, request: web.Request) -> web.StreamResponse:
        if (error_response := self._check_request(request)) is not None:
            return error_response
        self._count_active_requests(1)
        try:
            response = await self._handler.handle_request(request)
        finally:
            self._count_active_requests(-1)
        if self.is_draining:
            response.force_close()
        return response

    def _check_request(self, request: web.Request) -> web.Response | None:
        """Return an error response if `request` must not be forwarded."""
        if not request.raw_path.startswith("/"):
            return build_error_response(
                HTTPStatus.BAD_REQUEST,
                "This is not a forward proxy: it has one upstream. Use it as the client's base URL.",
            )
        if not self._is_allowed_host(request.host):
            return build_error_response(
                HTTPStatus.MISDIRECTED_REQUEST, "Call the proxy as localhost, or add this host name to allowed_hosts."
            )
        if request.path.startswith(ADMIN_PREFIX.rstrip("/")):
            return build_error_response(
                HTTPStatus.NOT_FOUND, f"{ADMIN_PREFIX} has health and metrics. For the dashboard, add --dashboard."
            )
        if request.headers.get("Upgrade", "").lower() == "websocket":
            # On 426, clients that prefer a WebSocket fall back to HTTP without retrying.
            return build_error_response(
                HTTPStatus.UPGRADE_REQUIRED, "The proxy cannot fit requests that are sent over a WebSocket. Use HTTP."
            )
        return None

    def _is_allowed_host(self, host: str) -> bool:
        """Return whether the proxy serves the Host header `host`.

        This prevents DNS rebinding: a web page can point its own name at 127.0.0.1, and the upstream cannot detect
        that, because the proxy rewrites Host.
        """
        if not self._settings.allowed_hosts and not is_loopback(self._settings.host):
            return True
        try:
            hostname = urlsplit(f"//{host}").hostname
        except ValueError:
            return False
        return hostname in self._settings.allowed_hosts or is_loopback(hostname)

    async def _handle_health(self, _: web.Request) -> web.Response:
        """Report the status. An unavailable store fails no call, so it does not make the proxy unhealthy."""
        store_status = "ok" if await self._store_monitor.check_store() else "down"
        if self.is_draining:
            state = {"status": "draining", "store": store_status}
            return web.json_response(state, status=HTTPStatus.SERVICE_UNAVAILABLE)
        return web.json_response({"status": "ok", "store": store_status})

    async def _handle_metrics(self, request: web.Request) -> web.Response:
        if not self._can_read_metrics(request):
            return build_error_response(
                HTTPStatus.UNAUTHORIZED, f"The metrics need the value of {TOKEN_VARIABLE} as a bearer token."
            )
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        return web.Response(
            body=await asyncio.to_thread(encode, self._metrics.registry), headers={"Content-Type": content_type}
        )

    def _can_read_metrics(self, request: web.Request) -> bool:
        if not self._token:
            return self._is_allowed_host(request.host)
        bearer_token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        return secrets.compare_digest(bearer_token.encode(errors="replace"), self._token.encode())
