"""Forwards one request to the upstream and relays the response. Generation requests go through the gateway."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from http import HTTPStatus

import aiohttp
from aiohttp import web

from windowfit import telemetry
from windowfit.calls import CallOptions, Gateway, HttpRequest
from windowfit.calls.caps import has_cap
from windowfit.calls.cost_ledger import CostLedger
from windowfit.calls.http import remove_body_headers, remove_hop_by_hop_headers
from windowfit.calls.pipeline import OptionsResolver
from windowfit.calls.record import Record
from windowfit.calls.record_builder import RecordBuilder
from windowfit.calls.shadow import ShadowCall
from windowfit.flow import arun_flow
from windowfit.formats import Route, match_route
from windowfit.formats.paths import is_non_generating_path, is_plain_path, may_contain_prompt, normalize_target
from windowfit.proxy.admission import LARGE_BODY_BYTES, MIN_REQUEST_BYTES, AdmissionController, Lease
from windowfit.proxy.errors import UPSTREAM_ERRORS, RejectedRequest, build_upstream_error_response, logger
from windowfit.proxy.request_body import RequestBody, UndecodableBody
from windowfit.proxy.request_options import extract_call_options
from windowfit.proxy.responses import relay_call, relay_response, write_rejection
from windowfit.proxy.settings import ProxySettings
from windowfit.proxy.shadow import MODE_HEADER, ShadowQueue, is_shadow_request, relay_shadow_call, remove_options_field
from windowfit.proxy.tenants import TenantResolver
from windowfit.proxy.transport import AiohttpResponse, AiohttpTransport, build_local_url

_METHODS_WITH_BODY = ("POST", "PUT", "PATCH")


@dataclass(frozen=True, slots=True, kw_only=True)
class _Exchange:
    """An admitted request. The body of `request` is empty until it is decoded."""

    incoming: web.Request
    request: HttpRequest
    route: Route | None
    body: RequestBody
    lease: Lease
    options: CallOptions
    """The tenant's options, before those of the body."""
    resolve_options: OptionsResolver
    is_shadow: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class ProxyHandler:
    """Handles every request that the proxy forwards."""

    settings: ProxySettings
    gateway: Gateway
    record_sink: Callable[[Record], None]
    tenant_resolver: TenantResolver
    admission: AdmissionController
    shadow_queue: ShadowQueue
    session: aiohttp.ClientSession
    large_request_session: aiohttp.ClientSession | None
    """Connects to the large-request processes. Without it, this process fits every request."""
    _discard_lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def handle_request(self, incoming: web.Request) -> web.StreamResponse:
        """Forward `incoming`, and return the response to it. A streamed response has already been written."""
        target = normalize_target(incoming.method, incoming.raw_path)
        request = HttpRequest(incoming.method, target, _merge_headers(incoming))
        route = match_route(request.method, target)
        tenant = ""
        try:
            tenant = await self.tenant_resolver.resolve_tenant(request)
            return await self._admit_request(incoming, request, route, tenant)
        except RejectedRequest as error:
            response = self._reject_request(route, tenant, error)
        await write_rejection(incoming, response, self._discard_lock, self.settings.client_timeout_seconds)
        return response

    async def _admit_request(
        self, incoming: web.Request, request: HttpRequest, route: Route | None, tenant: str
    ) -> web.StreamResponse:
        """Read the body under a lease, and forward the request."""
        settings = self.settings
        options = CallOptions(budget=settings.tenants.get(tenant, settings.budget), tenant=tenant, tags=settings.tags)
        is_shadow = is_shadow_request(request, settings, options)
        headers = {name: value for name, value in request.headers.items() if name != MODE_HEADER}
        with self.admission.admit_request(tenant) as lease:
            exchange = _Exchange(
                incoming=incoming,
                request=replace(request, headers=headers),
                route=route,
                body=RequestBody(incoming, lease, settings.max_body_bytes),
                lease=lease,
                options=options,
                resolve_options=partial(extract_call_options, settings=settings, tenant=tenant),
                is_shadow=is_shadow,
            )
            await exchange.body.receive_chunks(settings.client_timeout_seconds)
            return await self._dispatch_exchange(exchange)

    async def _dispatch_exchange(self, exchange: _Exchange) -> web.StreamResponse:
        """Forward a request whose body has arrived."""
        if self.large_request_session and await self._is_large_request(exchange):
            with suppress(aiohttp.ClientConnectorError):
                return await self._relay_large_request(exchange, self.large_request_session)
            logger.warning("No large-request process accepts connections, so a worker fits a large request.")
        if not self._needs_parsing(exchange):
            return await self._forward_unchanged(exchange)
        try:
            body = await exchange.body.decode_json()
        except UndecodableBody:
            if not exchange.is_shadow:
                raise
            return await self._forward_unchanged(exchange)
        if exchange.route is None and not await exchange.lease.run_computation(partial(may_contain_prompt, body)):
            return await self._forward_unchanged(exchange)
        exchange = replace(exchange, request=replace(exchange.request, body=body))
        if exchange.is_shadow and (request := await _build_shadow_request(exchange)):
            return await self._forward_in_shadow(exchange, request)
        return await self._forward_fitted(exchange)

    async def _is_large_request(self, exchange: _Exchange) -> bool:
        if exchange.body.raw_size > LARGE_BODY_BYTES:
            return True
        try:
            return self._needs_parsing(exchange) and await exchange.body.exceeds_size(LARGE_BODY_BYTES)
        except UndecodableBody:
            return False

    def _needs_parsing(self, exchange: _Exchange) -> bool:
        """Return whether the request generates text, or might do so under a cap."""
        route = exchange.route
        if route and route.api:
            return True
        request = exchange.request
        path, _, _ = request.target.partition("?")
        if is_plain_path(path) and any(fnmatchcase(path, pattern) for pattern in self.settings.uncapped_paths):
            return False
        if route:
            return True
        is_capped = has_cap(exchange.options) and not exchange.is_shadow
        return is_capped and request.method in _METHODS_WITH_BODY and not is_non_generating_path(path)

    async def _forward_fitted(self, exchange: _Exchange) -> web.StreamResponse:
        needs_thread = len(exchange.request.body) > MIN_REQUEST_BYTES and exchange.lease.would_delay_other_tenants
        await exchange.lease.wait_for_start()
        transport = self._create_transport(exchange)
        call = self.gateway.start_call(exchange.request, transport, exchange.resolve_options, needs_thread=needs_thread)
        parent_span = telemetry.get_parent_context(exchange.request.headers)
        try:
            return await relay_call(exchange.incoming, call, self.settings.client_timeout_seconds)
        finally:
            await arun_flow(call.close())
            if call.record:
                telemetry.write_span(call.record, self.settings.upstream, parent_span)

    async def _forward_in_shadow(self, exchange: _Exchange, request: HttpRequest) -> web.StreamResponse:
        parent_span = telemetry.get_parent_context(request.headers)

        def write_record(record: Record) -> None:
            self.record_sink(record)
            telemetry.write_span(record, self.settings.upstream, parent_span)

        call = ShadowCall(exchange.route or Route(None), exchange.options)
        transport = self._create_transport(exchange)
        try:
            timeout_seconds = self.settings.client_timeout_seconds
            return await relay_shadow_call(exchange.incoming, call, transport, request, timeout_seconds)
        finally:
            self.shadow_queue.submit_call(call, exchange.request.body, exchange.resolve_options, write_record)

    async def _forward_unchanged(self, exchange: _Exchange) -> web.StreamResponse:
        try:
            upstream_response = await self._create_transport(exchange).send_unchanged()
        except UPSTREAM_ERRORS as error:
            return build_upstream_error_response(error)
        return await relay_response(exchange.incoming, upstream_response, self.settings.client_timeout_seconds)

    async def _relay_large_request(self, exchange: _Exchange, session: aiohttp.ClientSession) -> web.StreamResponse:
        """Relay the request as it arrived. Raise `ClientConnectorError` if none of it was sent."""
        headers = remove_hop_by_hop_headers(exchange.incoming.headers.items(), "content-length")
        headers.append(("Content-Length", str(exchange.body.raw_size)))
        try:
            response = await session.request(
                exchange.request.method,
                build_local_url(exchange.request.target),
                headers=headers,
                data=exchange.body.iter_raw_chunks(),
                allow_redirects=False,
                auto_decompress=False,
            )
        except aiohttp.ClientConnectorError:
            raise
        except UPSTREAM_ERRORS:
            message = "The process for large requests ended the connection. Retry later."
            raise RejectedRequest(HTTPStatus.SERVICE_UNAVAILABLE, message) from None
        return await relay_response(exchange.incoming, AiohttpResponse(response), self.settings.client_timeout_seconds)

    def _create_transport(self, exchange: _Exchange) -> AiohttpTransport:
        return AiohttpTransport(
            session=self.session,
            origin=self.settings.upstream,
            timeout_seconds=self.settings.upstream_timeout_seconds,
            original_request=exchange.request,
            raw_body=exchange.body.get_raw_bytes(),
            raw_headers=[header for header in exchange.incoming.headers.items() if header[0].lower() != MODE_HEADER],
        )

    def _reject_request(self, route: Route | None, tenant: str, error: RejectedRequest) -> web.Response:
        """Return the response for `error`, and record the refusal if the request would have generated text."""
        response = error.build_response(route.format if route else None)
        if route:
            recorder = RecordBuilder(route.api or "")
            recorder.set_caller(tenant, self.settings.tags)
            recorder.set_status(error.status)
            response.headers.extend(recorder.build_report_headers())
            self.record_sink(recorder.build_record(CostLedger(), error, is_response_complete=True))
        return response


async def _build_shadow_request(exchange: _Exchange) -> HttpRequest | None:
    """Return the request to forward in shadow mode, or None if it has to be fitted."""
    request = exchange.request
    if b'"windowfit"' not in request.body:
        return request
    body = await exchange.lease.run_computation(partial(remove_options_field, request.body, exchange.resolve_options))
    if body is None:
        return None
    return (
        request if body is request.body else replace(request, headers=remove_body_headers(request.headers), body=body)
    )


def _merge_headers(incoming: web.Request) -> dict[str, str]:
    """Return the headers by lower-case name. The values of a repeated header are joined with commas."""
    headers: dict[str, str] = {}
    for name, value in incoming.headers.items():
        key = name.lower()
        headers[key] = f"{headers[key]}, {value}" if key in headers else value
    return headers
