"""Forwards a request in shadow mode, and fits it in the background after its response has ended."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http import HTTPStatus

from aiohttp import web

from windowfit.calls import CallOptions, HttpRequest
from windowfit.calls.caps import has_spending_cap
from windowfit.calls.http import (
    JSON_CONTENT_TYPE,
    build_response_head,
    get_content_type,
    remove_hop_by_hop_headers,
)
from windowfit.calls.pipeline import OptionsResolver
from windowfit.calls.record import Record
from windowfit.calls.round import check_json_complete
from windowfit.calls.shadow import ShadowCall
from windowfit.errors import WindowfitError
from windowfit.formats.json_fields import encode_json, parse_json_object
from windowfit.proxy.admission import MIN_REQUEST_BYTES
from windowfit.proxy.errors import UPSTREAM_ERRORS, RejectedRequest, build_upstream_error_response, log_failure
from windowfit.proxy.responses import abort_connection, write_stream
from windowfit.proxy.settings import MODES, ProxySettings
from windowfit.proxy.transport import AiohttpResponse, AiohttpTransport

MODE_HEADER = "x-windowfit-mode"
_CONTENT_KEYS = ("documents", "examples", "facts", "lore")


def is_shadow_request(request: HttpRequest, settings: ProxySettings, options: CallOptions) -> bool:
    """Return whether `request` is forwarded in shadow mode. Raise `RejectedRequest` if it may not opt out."""
    mode = request.headers.get(MODE_HEADER, settings.mode).strip().lower()
    if mode not in MODES:
        raise RejectedRequest(HTTPStatus.BAD_REQUEST, f"{MODE_HEADER} must be one of: {', '.join(MODES)}.")
    if mode == "shadow" and settings.mode == "enforce":
        if not settings.allow_opt_out:
            raise RejectedRequest(
                HTTPStatus.FORBIDDEN, f"{MODE_HEADER}: shadow needs allow_opt_out = true in the proxy's settings."
            )
        if has_spending_cap(options):
            raise RejectedRequest(
                HTTPStatus.FORBIDDEN, f"A request under max_cost or a quota cannot opt out. Remove {MODE_HEADER}."
            )
    return mode == "shadow"


def remove_options_field(body: bytes, resolve_options: OptionsResolver) -> bytes | None:
    """Return `body` without its `windowfit` field, which a provider would reject.

    Return None if the request has no original form to forward: the field is invalid, or it supplies content.
    """
    fields = parse_json_object(body)
    if not fields or "windowfit" not in fields:
        return body
    field = fields["windowfit"]
    if isinstance(field, dict) and any(field.get(key) for key in _CONTENT_KEYS):
        return None
    try:
        resolve_options(fields)
    except WindowfitError:
        return None
    return encode_json(fields)


async def relay_shadow_call(
    incoming: web.Request, call: ShadowCall, transport: AiohttpTransport, request: HttpRequest, timeout_seconds: int
) -> web.StreamResponse:
    """Send `request` once, and return its response. `call` observes it."""
    failure: Exception | None = None
    is_complete = False

    async def iter_chunks(upstream_response: AiohttpResponse) -> AsyncIterator[bytes]:
        nonlocal failure, is_complete
        try:
            while chunk := await upstream_response.read():
                call.observe_chunk(chunk)
                yield chunk
            call.observe_chunk(b"")
            is_complete = True
        except UPSTREAM_ERRORS as error:
            failure = error
            abort_connection(incoming)

    try:
        with await transport.send(request) as upstream_response:
            call.observe_head(upstream_response)
            head = build_response_head(upstream_response, None)
            headers = remove_hop_by_hop_headers([*head.headers, ("x-windowfit-id", call.id)])
            if call.is_stream or not get_content_type(upstream_response).startswith(JSON_CONTENT_TYPE):
                response = web.StreamResponse(status=head.status, headers=headers)
                await write_stream(incoming, response, iter_chunks(upstream_response), timeout_seconds)
                return response
            body = b"".join([chunk async for chunk in upstream_response])
            check_json_complete(upstream_response, body)
            call.observe_body(body)
            is_complete = True
            return web.Response(status=head.status, headers=headers, body=body)
    except UPSTREAM_ERRORS as error:
        failure = error
        return build_upstream_error_response(error)
    finally:
        call.finish_response(failure, is_complete)


class ShadowQueue:
    """Fits finished calls in one thread. Past `max_bytes` of waiting bodies, a call is recorded without a fit."""

    def __init__(self, max_bytes: int) -> None:
        self.pending_bytes = 0
        self._max_bytes = max_bytes
        self._executor = ThreadPoolExecutor(1, "windowfit-shadow")
        self._is_closed = False

    def submit_call(
        self, call: ShadowCall, body: bytes, resolve_options: OptionsResolver, write_record: Callable[[Record], None]
    ) -> None:
        size = max(len(body), MIN_REQUEST_BYTES)
        if self._is_closed or self.pending_bytes + size > self._max_bytes:
            write_record(call.build_record())
            return

        def fit_and_record() -> None:
            try:
                if not self._is_closed:
                    call.fit_body(body, resolve_options)
            except Exception as error:
                log_failure(call.id, error)
            write_record(call.build_record())

        self.pending_bytes += size
        future = asyncio.get_running_loop().run_in_executor(self._executor, fit_and_record)
        future.add_done_callback(partial(self._release_bytes, size))

    def _release_bytes(self, size: int, _: object) -> None:
        self.pending_bytes -= size

    async def close(self) -> None:
        """Record the waiting calls without fitting them."""
        self._is_closed = True
        await asyncio.to_thread(self._executor.shutdown)
