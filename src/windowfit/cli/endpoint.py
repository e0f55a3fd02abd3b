"""The model server that `--endpoint` names: its URL, its API key and its retry policy."""

import io
import json
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPException
from typing import Any
from urllib.parse import SplitResult, urlsplit

from windowfit.calls.http import JSON_CONTENT_TYPE, Header, HttpRequest
from windowfit.cli.http_transport import UrllibTransport
from windowfit.errors import InvalidSetting, WindowfitError
from windowfit.formats import get_format, match_route
from windowfit.formats.overflow import extract_error_message, parse_overflow
from windowfit.formats.response import ResponseParser
from windowfit.messages import Api

# A provider's key is sent only to that provider's origin. The generic key is sent to any origin, and takes precedence.
_KEY_VARIABLE_BY_ORIGIN = {
    "https://api.openai.com": "OPENAI_API_KEY",
    "https://api.anthropic.com": "ANTHROPIC_API_KEY",
    "https://generativelanguage.googleapis.com": "GEMINI_API_KEY",
}
_GENERIC_KEY_VARIABLE = "WINDOWFIT_API_KEY"
_RETRYABLE_STATUSES = (408, 429, 500, 502, 503, 504, 529)
_RETRY_DELAYS_SECONDS = (1, 4, 15)
_MAX_RETRY_AFTER_SECONDS = 60


@dataclass(frozen=True, slots=True)
class _EndpointResponse:
    """An `HttpResponse` whose body has been received in full."""

    status: int
    headers: Sequence[Header]
    body: io.BytesIO
    latency_seconds: float

    def read(self) -> bytes:
        return self.body.read()

    def close(self) -> None:
        self.body.close()


class Endpoint:
    """A `Transport` to the server at `url`, which is an origin, an SDK's base URL, or the full URL of a request.

    Raises InvalidSetting if `url` or the API key in the environment is malformed.
    """

    def __init__(self, url: str) -> None:
        self._url = _parse_url(url)
        self.origin = f"{self._url.scheme}://{self._url.netloc.lower()}"
        self._transport = UrllibTransport(self.origin)
        self._key_variable = _KEY_VARIABLE_BY_ORIGIN.get(self.origin, _GENERIC_KEY_VARIABLE)
        self._api_key = (os.environ.get(_GENERIC_KEY_VARIABLE) or os.environ.get(self._key_variable, "")).strip()
        if not (self._api_key.isascii() and self._api_key.isprintable()):
            raise InvalidSetting("The API key contains a control or non-ASCII character. Copy it again.")

    def build_request(self, fields: Mapping[str, Any], api: Api, model: str | None) -> HttpRequest:
        """Return an authenticated POST request with `fields` as its JSON body. It requests no stream."""
        wire_format = get_format(api)
        target = self._url.path.rstrip("/")
        if not match_route("POST", target):
            target = wire_format.build_request_path(target, model)
        if self._url.query:
            target += f"?{self._url.query}"
        headers = {"content-type": JSON_CONTENT_TYPE} | wire_format.build_request_headers(self._api_key)
        return HttpRequest("POST", target, headers, json.dumps(wire_format.disable_streaming(dict(fields))).encode())

    def send(self, request: HttpRequest) -> _EndpointResponse:
        """Return the buffered response to `request`. Raise WindowfitError if the connection fails.

        A transient error status is retried, unless `request` has its own timeout.
        """
        retry_delays = _RETRY_DELAYS_SECONDS if request.timeout is None else ()
        for default_delay_seconds in retry_delays:
            response = self._send_once(request)
            if not _is_retryable(response):
                return response
            time.sleep(_get_retry_delay(response.headers, default_delay_seconds))
        return self._send_once(request)

    def fetch_response(self, fields: Mapping[str, Any], api: Api, model: str | None) -> tuple[ResponseParser, float]:
        """Send `fields`. Return the parsed response, and the latency of the successful attempt in seconds."""
        response = self.send(self.build_request(fields, api, model))
        return self.parse_response(response.status, response.read(), api), response.latency_seconds

    def parse_response(self, status: int, body: bytes, api: Api) -> ResponseParser:
        """Return the parsed `body`. Raise WindowfitError, with a hint, unless it is a successful `api` response."""
        if status != HTTPStatus.OK:
            hint = ""
            if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                hint += f" Set {self._key_variable}."
            if parse_overflow(status, body):
                hint += " Pass its context size as --window."
            raise self._create_error(f"answered {status}: {extract_error_message(body).rstrip('.')}", hint)
        parser = get_format(api).create_response_parser(None)
        try:
            parser.parse_body(json.loads(body))
        except ValueError, RecursionError:
            raise self._create_error("returned a body that is not JSON", " Check the URL.") from None
        if parser.error or not (parser.stop_reason or parser.text):
            raise self._create_error(f"returned no {api} response: {extract_error_message(body).rstrip('.')}")
        return parser

    def _send_once(self, request: HttpRequest) -> _EndpointResponse:
        start = time.perf_counter()
        try:
            with closing(self._transport.send(request)) as response:
                body = b"".join(iter(response.read, b""))
        except (OSError, HTTPException) as error:
            raise self._create_error(f"did not answer ({getattr(error, 'reason', error)})") from None
        latency_seconds = time.perf_counter() - start
        return _EndpointResponse(response.status, response.headers, io.BytesIO(body), latency_seconds)

    def _create_error(self, description: str, hint: str = "") -> WindowfitError:
        """Return an error about this server. The API key is redacted, because a server can echo it."""
        if self._api_key:
            description = description.replace(self._api_key, "[key]")
        return WindowfitError(f"{self.origin} {description}.{hint}")


def _parse_url(url: str) -> SplitResult:
    try:
        parts = urlsplit(url.strip())
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username
    except ValueError:
        is_valid = False
    if not is_valid:  # The message omits `url`, which can contain credentials.
        raise InvalidSetting(
            f"--endpoint must be a URL such as http://127.0.0.1:8080, with any key in {_GENERIC_KEY_VARIABLE}."
        )
    return parts


def _is_retryable(response: _EndpointResponse) -> bool:
    """Return whether the error is transient. Some servers report a context overflow with a retryable status."""
    return response.status in _RETRYABLE_STATUSES and not parse_overflow(response.status, response.body.getvalue())


def _get_retry_delay(headers: Sequence[Header], default_seconds: int) -> int:
    retry_after = next((value for name, value in headers if name.lower() == "retry-after"), "")
    return min(int(retry_after), _MAX_RETRY_AFTER_SECONDS) if retry_after.isdecimal() else default_seconds
