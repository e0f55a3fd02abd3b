"""Sends the requests of one call through its transport, and makes sure that every response is closed."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from time import monotonic

from windowfit.calls.http import HttpRequest, HttpResponse, Transport, build_auxiliary_headers
from windowfit.flow import Flow
from windowfit.formats.json_fields import Json, encode_json, parse_json_object

# A request on a stale pooled connection fails within this time.
_STALE_CONNECTION_SECONDS = 1
_METADATA_TIMEOUT_SECONDS = 5
# By name, because this layer imports no HTTP client: those of httpx, aiohttp, botocore and the standard library.
_CONNECT_ERROR_NAMES = frozenset(
    {
        "ConnectError",
        "ConnectTimeout",
        "PoolTimeout",
        "ClientConnectorError",
        "ConnectionTimeoutError",
        "EndpointConnectionError",
        "ConnectTimeoutError",
        "ConnectionRefusedError",
        "gaierror",
    }
)


def is_connect_error(error: BaseException) -> bool:
    """Return whether `error` or its cause shows that no connection was made, so that the request was never sent."""
    if any(error_class.__name__ in _CONNECT_ERROR_NAMES for error_class in type(error).__mro__):
        return True
    return error.__cause__ is not None and is_connect_error(error.__cause__)


class UpstreamClient:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._open_responses: list[HttpResponse] = []
        self._can_retry_stale_connection = False

    @property
    def origin(self) -> str:
        return self._transport.origin

    def enable_stale_connection_retry(self) -> None:
        """Send each later request a second time if it fails at once.

        llama.cpp closes a connection after a stream without announcing it, and the next round finds it in the pool.
        """
        self._can_retry_stale_connection = True

    def send_request(self, request: HttpRequest) -> Flow[HttpResponse]:
        """Return the response to `request` once its head has arrived."""
        send_step = partial(self._transport.send, request)
        start_time = monotonic()
        try:
            response: HttpResponse = yield send_step
        except Exception:
            if not (self._can_retry_stale_connection and monotonic() - start_time < _STALE_CONNECTION_SECONDS):
                raise
            response = yield send_step
        self._open_responses.append(response)
        return response

    def read_body(self, response: HttpResponse) -> Flow[bytes]:
        """Read `response` to its end, and close it."""
        chunks = []
        try:
            while chunk := (yield response.read):
                chunks.append(chunk)
        except Exception:  # Not `finally`: a generator that is being closed must not yield.
            yield from self.close_response(response)
            raise
        yield from self.close_response(response)
        return b"".join(chunks)

    def close_response(self, response: HttpResponse) -> Flow[None]:
        with suppress(Exception):  # The response is already closed, or its connection is lost.
            self._open_responses.remove(response)
            yield response.close

    def close_responses(self) -> Flow[None]:
        """Close every response that is still open."""
        for response in list(self._open_responses):
            yield from self.close_response(response)

    def fetch_json(
        self,
        target: str,
        client_headers: Mapping[str, str],
        body: Json | None = None,
        timeout_seconds: float = _METADATA_TIMEOUT_SECONDS,
    ) -> Flow[Json | None]:
        """GET `target`, or POST `body` to it. Return None unless the response is a 200 with a JSON object."""
        request = HttpRequest(
            method="GET" if body is None else "POST",
            target=target,
            headers=build_auxiliary_headers(client_headers),
            body=b"" if body is None else encode_json(body),
            timeout=timeout_seconds,
        )
        response = yield from self.send_request(request)
        response_body = yield from self.read_body(response)
        return parse_json_object(response_body) if response.status == 200 else None
