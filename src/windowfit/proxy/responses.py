"""Writes upstream responses and the results of live calls to the client."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress
from http import HTTPStatus

import aiohttp
from aiohttp import web
from aiohttp.http import HttpProcessingError

from windowfit.calls import LiveCall
from windowfit.calls.http import remove_hop_by_hop_headers
from windowfit.flow import arun_flow
from windowfit.proxy.errors import UPSTREAM_ERRORS, log_failure
from windowfit.proxy.transport import AiohttpResponse

_OVERLOAD_DELAY_SECONDS = 0.5
_DISCARD_BYTES_PER_SECOND = 100_000_000


async def write_rejection(
    incoming: web.Request, response: web.Response, discard_lock: asyncio.Lock, timeout_seconds: int
) -> None:
    """Write `response`, and discard the rest of the body, since many clients read nothing until they have sent it.

    Both are throttled: a client that retries at once would otherwise occupy the event loop with its rejections.
    """
    if "Retry-After" in response.headers:
        await asyncio.sleep(_OVERLOAD_DELAY_SECONDS)
    with suppress(aiohttp.ClientConnectionResetError, HttpProcessingError, web.RequestPayloadError, TimeoutError):
        async with asyncio.timeout(timeout_seconds):
            await response.prepare(incoming)
            await response.write_eof()
            if response.status != HTTPStatus.REQUEST_TIMEOUT:
                async for chunk in incoming.content.iter_any():
                    async with discard_lock:
                        await asyncio.sleep(len(chunk) / _DISCARD_BYTES_PER_SECOND)
    if not incoming.content.is_eof():
        abort_connection(incoming)


async def relay_response(
    incoming: web.Request, upstream_response: AiohttpResponse, timeout_seconds: int
) -> web.StreamResponse:
    """Write `upstream_response` to the client unchanged, and close it."""
    headers = remove_hop_by_hop_headers(upstream_response.headers)
    response = web.StreamResponse(status=upstream_response.status, reason=upstream_response.reason, headers=headers)
    with upstream_response:
        try:
            await write_stream(incoming, response, upstream_response, timeout_seconds)
        except UPSTREAM_ERRORS:
            abort_connection(incoming)
    return response


async def relay_call(incoming: web.Request, call: LiveCall, timeout_seconds: int) -> web.StreamResponse:
    """Run `call`, and return its response or its error in the provider's format."""
    try:
        head = await arun_flow(call.read_head())
    except Exception as error:
        log_failure(call.id, error)
        head = call.build_error_response(error, is_connection_error=isinstance(error, UPSTREAM_ERRORS))
    headers = remove_hop_by_hop_headers([*head.headers, *call.get_report_headers()])
    if head.body is not None:
        return web.Response(status=head.status, headers=headers, body=head.body)
    response = web.StreamResponse(status=head.status, headers=headers)
    await write_stream(incoming, response, _iter_chunks(incoming, call), timeout_seconds)
    return response


async def _iter_chunks(incoming: web.Request, call: LiveCall) -> AsyncIterator[bytes]:
    """Yield the body of `call`. On an error, end with an error event, or abort if the format has no such event."""
    try:
        while chunk := await arun_flow(call.read()):
            yield chunk
    except Exception as error:
        log_failure(call.id, error)
        if event := call.build_error_event(error, is_connection_error=isinstance(error, UPSTREAM_ERRORS)):
            yield event
        else:
            abort_connection(incoming)


async def write_stream(
    incoming: web.Request, response: web.StreamResponse, chunks: AsyncIterable[bytes], timeout_seconds: int
) -> None:
    """Write `chunks` until they end, the client disconnects, or it reads nothing for `timeout_seconds`."""
    try:
        await response.prepare(incoming)
        async for chunk in chunks:
            async with asyncio.timeout(timeout_seconds):
                await response.write(chunk)
        await response.write_eof()
    except aiohttp.ClientConnectionResetError:  # The client has disconnected.
        pass
    except TimeoutError:
        if incoming.transport:
            incoming.transport.abort()  # `close` would wait for the client to read the buffer.


def abort_connection(incoming: web.Request) -> None:
    """Close the connection, so that the client cannot mistake a partial response for a complete one."""
    if incoming.transport:
        incoming.transport.close()
