"""A transport over the standard library's HTTP client."""

import urllib.request
from collections.abc import Sequence
from http.client import HTTPResponse

from windowfit.calls.http import HttpRequest

# The timeout of each socket operation. A local model can take many minutes to process a long prompt.
_TIMEOUT_SECONDS = 1800
_READ_CHUNK_BYTES = 64 * 1024


class UrllibTransport:
    """Sends requests to `origin` with urllib. It is thread-safe, follows no redirect, and raises OSError on failure."""

    def __init__(self, origin: str) -> None:
        self.origin = origin.rstrip("/")
        # `build_opener` would add handlers that follow redirects and raise on error statuses.
        self._opener = urllib.request.OpenerDirector()
        self._opener.add_handler(urllib.request.ProxyHandler())
        self._opener.add_handler(urllib.request.HTTPHandler())
        self._opener.add_handler(urllib.request.HTTPSHandler())
        self._opener.add_handler(urllib.request.UnknownHandler())

    def send(self, request: HttpRequest) -> _UrllibResponse:
        headers = {"user-agent": "windowfit", **request.headers, "accept-encoding": "identity"}
        headers.pop("content-length", None)
        urllib_request = urllib.request.Request(
            self.origin + request.target, data=request.body or None, headers=headers, method=request.method
        )
        return _UrllibResponse(self._opener.open(urllib_request, timeout=request.timeout or _TIMEOUT_SECONDS))


class _UrllibResponse:
    def __init__(self, response: HTTPResponse) -> None:
        self.status = response.status
        self.headers: Sequence[tuple[str, str]] = response.getheaders()
        self._response = response

    def read(self) -> bytes:
        return self._response.read1(_READ_CHUNK_BYTES)

    def close(self) -> None:
        self._response.close()
