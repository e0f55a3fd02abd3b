"""Wraps Anthropic's clients through their middleware.

The HTTP client would be too low a layer. The SDK retries an error from there and reports it as a connection error,
and for Bedrock it has already removed `model` from the body and signed the rest.
"""

import json
from functools import partial
from typing import Any

import anthropic
import httpx2
from anthropic._utils._json import openapi_dumps

from windowfit.calls import HttpRequest
from windowfit.clients.adapter import ClientAdapter
from windowfit.clients.httpx_types import HttpxResponse, get_origin
from windowfit.flow import Flow, arun_flow, run_flow
from windowfit.formats import match_route


def wrap_client(client: Any, adapter: ClientAdapter) -> Any:
    """Return a copy of `client` whose innermost middleware fits the request that the user's middleware produces."""
    user_middleware = [entry for entry in client.middleware if not isinstance(entry, _FittingMiddleware)]
    middleware = _FittingMiddleware(adapter)
    middleware.client = client.with_options(middleware=[*user_middleware, middleware])
    return middleware.client


class _FittingMiddleware(anthropic.Middleware):
    client: Any

    def __init__(self, adapter: ClientAdapter) -> None:
        self._adapter = adapter

    def handle(self, request: Any, call_next: Any) -> Any:
        if not match_route(request.method, request.path):
            return call_next(request)
        transport = _MiddlewareTransport(self.client, request, call_next, is_async=False)
        response = self._adapter.send_request(transport.original_request, transport, transport.httpx_request)
        return transport.build_sdk_response(response)

    async def handle_async(self, request: Any, call_next: Any) -> Any:
        if not match_route(request.method, request.path):
            return await call_next(request)
        transport = _MiddlewareTransport(self.client, request, call_next, is_async=True)
        response = await self._adapter.asend_request(transport.original_request, transport, transport.httpx_request)
        return transport.build_sdk_response(response)


class _MiddlewareTransport:
    """A `Transport` that sends through the SDK's `call_next`.

    Targets are relative to the client's base URL, so that only the SDK decides where a request and its key go.
    """

    def __init__(self, client: Any, sdk_request: Any, call_next: Any, *, is_async: bool) -> None:
        self._client = client
        self._sdk_request = sdk_request
        self._call_next = call_next
        self._is_async = is_async
        self.origin = get_origin(client.base_url) + client.base_url.path.rstrip("/")
        self.original_request = HttpRequest(
            method=sdk_request.method.upper(),
            target=sdk_request.url,
            headers={name.lower(): value for name, value in sdk_request.headers.items() if isinstance(value, str)},
            body=openapi_dumps(sdk_request.json),
        )
        self.httpx_request = httpx2.Request(self.original_request.method, self.origin + sdk_request.path)
        """A placeholder until the SDK has built the real request."""

    def send(self, request: HttpRequest) -> Any:
        flow = self._send_request(request)
        return arun_flow(flow) if self._is_async else run_flow(flow)

    def _send_request(self, request: HttpRequest) -> Flow[HttpxResponse]:
        sdk_request = self._sdk_request if request is self.original_request else self._build_sdk_request(request)
        sdk_response = yield partial(self._call_next, sdk_request)
        if not request.timeout:  # Only auxiliary requests have a timeout.
            self.httpx_request = sdk_response.http_request
        return HttpxResponse(sdk_response.http_response, is_async=self._is_async)

    def _build_sdk_request(self, request: HttpRequest) -> Any:
        body = json.loads(request.body) if request.body else None
        original_headers = self.original_request.headers
        changed_headers = {
            name: value for name, value in request.headers.items() if original_headers.get(name) != value
        }
        sdk_request = self._sdk_request.copy(
            method=request.method.lower(),
            url=request.target,
            headers={**self._sdk_request.headers, **changed_headers},
            body=body,
            timeout=request.timeout or anthropic.not_given,
        )
        sdk_request.stream = bool(body and body.get("stream"))
        if request.timeout:  # The user did not make this auxiliary request, so it must reach no other server.
            sdk_request.options.follow_redirects = False
        return sdk_request

    def build_sdk_response(self, httpx_response: Any) -> Any:
        """Return `httpx_response` as the type that middleware must return."""
        httpx_response.request = self.httpx_request
        response_class = anthropic.AsyncAPIResponse if self._is_async else anthropic.APIResponse
        return response_class(
            raw=httpx_response,
            cast_to=self._sdk_request.cast_to,
            client=self._client,
            stream=self._sdk_request.stream,
            stream_cls=self._sdk_request.stream_cls,
            options=self._sdk_request.options,
            retries_taken=self._sdk_request.retries_taken,
        )
