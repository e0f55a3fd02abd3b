"""The proxy's own errors, their responses, and its logging, which never includes the message of a foreign error."""

import logging
from http import HTTPStatus
from traceback import format_tb

import aiohttp
from aiohttp import web
from aiohttp.http import HttpProcessingError

from windowfit.calls.errors import describe_connection_error
from windowfit.errors import InvalidInput, WindowfitError
from windowfit.formats.base import WireFormat

logger = logging.getLogger("windowfit.proxy")

UPSTREAM_ERRORS = (aiohttp.ClientError, HttpProcessingError, ConnectionError, TimeoutError)
"""How a connection to the upstream fails. aiohttp wraps socket errors, so any other `OSError` is the proxy's own."""
_OVERLOAD_CODES = {
    HTTPStatus.TOO_MANY_REQUESTS.value: "rate_limit_exceeded",
    HTTPStatus.SERVICE_UNAVAILABLE.value: "overloaded",
}
_RETRY_AFTER_SECONDS = 1


class RejectedRequest(InvalidInput):
    """A request that is rejected with the HTTP `status` before its body is parsed."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status.value

    def build_response(self, wire_format: WireFormat | None) -> web.Response:
        if wire_format:
            code = _OVERLOAD_CODES.get(self.status, "invalid_request")
            response = web.json_response(wire_format.build_error_body(self.status, code, str(self)), status=self.status)
        else:
            response = build_error_response(self.status, str(self))
        if self.status in _OVERLOAD_CODES:
            response.headers["Retry-After"] = str(_RETRY_AFTER_SECONDS)
        return response


def build_error_response(status: int, message: str) -> web.Response:
    """Return an error for a request of unknown format, in a shape that the SDKs of all three providers parse."""
    error_type = "api_error" if status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
    error = {"type": error_type, "code": status, "message": message}
    return web.json_response({"type": "error", "error": error}, status=status)


def build_upstream_error_response(error: Exception) -> web.Response:
    """Log the type of `error`, and return a 502."""
    logger.warning("The upstream sent no complete response: %s", type(error).__name__)
    return build_error_response(HTTPStatus.BAD_GATEWAY, describe_connection_error(error))


def log_failure(call_id: str, error: Exception) -> None:
    """Log the type of `error`, never its message: that of an HTTP client may contain the URL, and with it a key."""
    if isinstance(error, UPSTREAM_ERRORS):
        logger.warning("Call %s lost its upstream connection: %s", call_id, type(error).__name__)
    elif not isinstance(error, WindowfitError):
        logger.error("Call %s failed with an internal error: %s", call_id, _describe_exception(error))


def _describe_exception(error: BaseException) -> str:
    if isinstance(error, HttpProcessingError):  # A malformed message is the peer's fault, so a traceback is no help.
        return type(error).__name__
    return f"{type(error).__name__}\n{''.join(format_tb(error.__traceback__))}"


def _redact_exception(record: logging.LogRecord) -> bool:
    """Replace the exception of `record` with its description. aiohttp's parser errors quote headers and bodies."""
    if record.exc_info:
        _, error, _ = record.exc_info
        record.msg = f"{record.getMessage()}: {_describe_exception(error)}" if error else record.getMessage()
        record.args = ()
        record.exc_info = None
    return True


http_logger = logger.getChild("http")
"""The logger to pass to aiohttp's server."""
http_logger.addFilter(_redact_exception)
