"""Sends requests to the upstream and to no other host: no redirects, cookies or key of the proxy's own.

An HTTP proxy is used only if the settings name one. The environment is not read, since aiohttp would also send
credentials from `.netrc`.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from io import BytesIO
from typing import Self

import aiohttp
from yarl import URL

from windowfit.calls import HttpRequest
from windowfit.calls.http import Header, remove_body_headers, remove_hop_by_hop_headers

MAX_HEADER_BYTES = 1 << 16
_MAX_SINGLE_WRITE_BYTES = 1 << 20
_KEEPALIVE_SECONDS = 4
"""llama.cpp and uvicorn close an idle connection after five seconds, and a POST on a closed one is not retried."""
_CONNECT_TIMEOUT_SECONDS = 15
_PARSER_CHECK_INTERVAL_SECONDS = 0.5


def create_session(socket_path: str | None = None, http_proxy: str | None = None) -> aiohttp.ClientSession:
    """Return a session with no connection limit, cookies or default headers, over TCP or the Unix `socket_path`."""
    connector: aiohttp.BaseConnector
    if socket_path:
        connector = aiohttp.UnixConnector(socket_path, limit=0, force_close=True)
    else:
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_SECONDS)
    return aiohttp.ClientSession(
        connector=connector,
        proxy=http_proxy,
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_SECONDS),
        max_field_size=MAX_HEADER_BYTES,
    )


def build_local_url(target: str) -> URL:
    """Return the URL of `target` for a session over a Unix socket."""
    return URL(f"http://localhost{target}", encoded=True)


class AiohttpResponse:
    """Adapts an aiohttp response to `HttpResponse`. It is also an iterable of chunks, and a context manager."""

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self.status = response.status
        self.reason = response.reason
        self.headers = list(response.headers.items())
        self.read = response.content.readany
        self._response = response
        self._parser_check: asyncio.TimerHandle | None = None
        self._check_parser()

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._response.content.iter_any()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection, unless the response was read to its end and has returned it to the pool."""
        if self._parser_check:
            self._parser_check.cancel()
        self._response.close()

    def _check_parser(self) -> None:
        """Fail a pending read if the body is malformed.

        After an invalid chunk size, aiohttp's C parser reports the error only to the connection, and cancels the read
        timeout, so the reader would wait for ever.
        """
        connection = self._response.connection
        content = self._response.content
        if connection is None or connection.protocol is None or content.is_eof() or content.exception():
            return
        if connection.protocol.exception():
            content.set_exception(aiohttp.ClientPayloadError("The response's body is malformed."))
        else:
            loop = asyncio.get_running_loop()
            self._parser_check = loop.call_later(_PARSER_CHECK_INTERVAL_SECONDS, self._check_parser)


@dataclass(frozen=True, slots=True, kw_only=True)
class AiohttpTransport:
    """The `Transport` for one client request, `original_request`, which arrived as `raw_headers` and `raw_body`."""

    session: aiohttp.ClientSession
    origin: str
    timeout_seconds: int
    """The limit for sending a request and receiving its head, and then for each read."""
    original_request: HttpRequest
    raw_body: bytes
    raw_headers: Iterable[Header]

    async def send_unchanged(self) -> AiohttpResponse:
        """Send the original request as it arrived, and return the response without decompressing it."""
        headers = remove_hop_by_hop_headers(self.raw_headers, "content-length")
        return await self._send_request(self.original_request, headers, self.raw_body, auto_decompress=False)

    async def send(self, request: HttpRequest) -> AiohttpResponse:
        """Send `request`, and return the decompressed response. The original request keeps its raw body."""
        if request is self.original_request:
            headers = remove_hop_by_hop_headers(self.raw_headers, "content-length", "accept-encoding")
            body = self.raw_body
        else:
            headers = remove_hop_by_hop_headers(remove_body_headers(request.headers).items(), "accept-encoding")
            body = request.body
        # The proxy parses this response, so the encoding must be one that the proxy supports.
        headers.append(("Accept-Encoding", "gzip"))
        return await self._send_request(request, headers, body, auto_decompress=True)

    async def _send_request(
        self, request: HttpRequest, headers: list[Header], body: bytes, *, auto_decompress: bool
    ) -> AiohttpResponse:
        timeout = aiohttp.ClientTimeout(
            total=request.timeout, sock_connect=_CONNECT_TIMEOUT_SECONDS, sock_read=self.timeout_seconds
        )
        async with asyncio.timeout(self.timeout_seconds):  # `sock_read` starts only after the body has been written.
            response = await self.session.request(
                request.method,
                URL(self.origin + request.target, encoded=True),
                headers=headers,
                data=_build_payload(body),
                allow_redirects=False,
                auto_decompress=auto_decompress,
                timeout=timeout,
            )
        return AiohttpResponse(response)


def _build_payload(body: bytes) -> bytes | BytesIO | None:
    """Return a large `body` as a file. aiohttp writes a file in chunks, but bytes at once, which blocks the loop."""
    if len(body) > _MAX_SINGLE_WRITE_BYTES:
        return BytesIO(body)
    return body or None
