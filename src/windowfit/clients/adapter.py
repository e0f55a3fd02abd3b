"""Runs the calls of a wrapped client through the gateway, and returns each result as an httpx response."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from datetime import timedelta
from time import monotonic
from typing import Any

from windowfit import telemetry
from windowfit.calls import CallOptions, Gateway, HttpRequest, ResponseHead
from windowfit.calls.http import Transport
from windowfit.clients.call_scope import CURRENT_SCOPE
from windowfit.clients.httpx_types import get_httpx_module, get_subclass
from windowfit.flow import arun_flow, run_flow
from windowfit.options import FitOptions

_IS_FITTING = ContextVar("windowfit.fitting", default=False)
"""True while a request is fitted. A summarizer or ranker may then call a wrapped client, and that nested request must
not get the fit options of the outer one."""


@dataclass(frozen=True, slots=True)
class ClientAdapter:
    """The gateway of one wrapped client, and the options that were passed to `wrap`."""

    gateway: Gateway
    options: CallOptions

    def send_request(self, request: HttpRequest, transport: Transport, httpx_request: Any) -> Any:
        """Fit `request`, send it through `transport`, and return an httpx response to `httpx_request`."""
        call, head = self.open_call(request, transport)
        try:
            return call.build_response(head, httpx_request, is_async=False)
        except BaseException:
            call.close()
            raise

    def open_call(self, request: HttpRequest, transport: Transport) -> tuple[ClientCall, ResponseHead]:
        """Fit and send `request`. If the head of the response has no body, the caller reads or closes the call."""
        call = ClientCall(self, request, transport)
        try:
            with _mark_fitting():
                head = run_flow(call.live_call.read_head())
            if head.body is not None:
                call.close()
            return call, head
        except BaseException:
            call.close()
            raise

    async def asend_request(self, request: HttpRequest, transport: Transport, httpx_request: Any) -> Any:
        """The async form of `send_request`."""
        call = ClientCall(self, request, transport)
        try:
            with _mark_fitting():
                head = await arun_flow(call.live_call.read_head())
            if head.body is not None:
                await call.aclose()
            return call.build_response(head, httpx_request, is_async=True)
        except BaseException:
            await call.aclose()
            raise


@contextmanager
def _mark_fitting() -> Iterator[None]:
    token = _IS_FITTING.set(True)
    try:
        yield
    finally:
        _IS_FITTING.reset(token)


class ClientCall:
    """A `LiveCall` with the options of the enclosing `call` blocks, and its span."""

    def __init__(self, adapter: ClientAdapter, request: HttpRequest, transport: Transport) -> None:
        scope = CURRENT_SCOPE.get()
        is_nested = _IS_FITTING.get()
        options = scope.resolve_options(adapter.options) if scope else adapter.options
        if is_nested:
            options = replace(options, budget=adapter.options.budget, fit_options=FitOptions(), summary_model=None)
        self.live_call = adapter.gateway.start_call(request, transport, options)
        if scope and not is_nested:
            scope.set_latest_call(self.live_call)
        self._origin = transport.origin
        self._parent_span = telemetry.get_parent_context({})
        self._start_time = monotonic()
        self._has_written_span = False

    def build_response(self, head: ResponseHead, httpx_request: Any, *, is_async: bool) -> Any:
        """Return `head` as an httpx response, which streams from this call if `head` has no body."""
        httpx = get_httpx_module(httpx_request)
        # As bytes, because httpx rejects a header string that is not ASCII.
        headers = [
            (name.encode(), value.encode()) for name, value in (*head.headers, *self.live_call.get_report_headers())
        ]
        if head.body is None:
            stream_class = get_subclass(_CallByteStream, httpx.AsyncByteStream if is_async else httpx.SyncByteStream)
            response = httpx.Response(head.status, headers=headers, stream=stream_class(self), request=httpx_request)
        else:
            response = httpx.Response(head.status, headers=headers, content=head.body, request=httpx_request)
        response.elapsed = timedelta(seconds=monotonic() - self._start_time)
        return response

    def iterate_chunks(self) -> Iterator[bytes]:
        """Yield the body of a streamed response, and close the call at its end."""
        try:
            while True:
                with _mark_fitting():  # A continuation of the stream is fitted too.
                    chunk = run_flow(self.live_call.read())
                if not chunk:
                    return
                yield chunk
        finally:
            self.close()

    def close(self) -> None:
        run_flow(self.live_call.close())
        self._write_span()

    async def aclose(self) -> None:
        await arun_flow(self.live_call.close())
        self._write_span()

    def _write_span(self) -> None:
        if not self._has_written_span and self.live_call.record:
            self._has_written_span = True
            telemetry.write_span(self.live_call.record, self._origin, self._parent_span)


class _CallByteStream:
    """The body of a streamed response.

    httpx closes a stream that was read to its end. The `finally` blocks close one that is dropped before that.
    """

    def __init__(self, call: ClientCall) -> None:
        self._live_call = call.live_call
        self._iterate_chunks = call.iterate_chunks
        self.close = call.close
        self.aclose = call.aclose

    def __iter__(self) -> Iterator[bytes]:
        return self._iterate_chunks()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            while True:
                with _mark_fitting():
                    chunk = await arun_flow(self._live_call.read())
                if not chunk:
                    return
                yield chunk
        finally:
            await self.aclose()
