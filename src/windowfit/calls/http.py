"""The HTTP messages that an adapter and a live call exchange, and every filter on their headers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

type Header = tuple[str, str]

JSON_CONTENT_TYPE = "application/json"

# Request headers that describe one encoding of one body.
_BODY_HEADERS = frozenset({"content-digest", "content-encoding", "content-length", "content-md5", "transfer-encoding"})
# Response headers that describe how the upstream transferred its body, which the transport has already decoded.
_TRANSFER_HEADERS = frozenset(
    {
        "connection",
        "content-encoding",
        "content-length",
        "content-md5",
        "keep-alive",
        "trailer",
        "transfer-encoding",
        "upgrade",
    }
)
# Headers that apply to a single connection.
_HOP_BY_HOP_HEADERS = frozenset(
    {
        "connection",
        "expect",
        "host",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    }
)


@dataclass(frozen=True, slots=True)
class HttpRequest:
    """A request to the upstream. `target` is the path and query, from the origin's root.

    Header names are in lower case. `body` is not compressed, so a transport must not trust what `headers` say of its
    length or encoding.
    """

    method: str
    target: str
    headers: Mapping[str, str]
    body: bytes = b""
    timeout: float | None = None
    """Seconds for the request and its response. Only metadata requests set it; the others use the transport's."""


class HttpResponse(Protocol):
    """A response whose head has arrived. Its methods may be sync or async."""

    @property
    def status(self) -> int: ...

    @property
    def headers(self) -> Sequence[Header]: ...

    def read(self) -> Any:
        """Return the next decompressed bytes of the body, or `b""` at its end."""

    def close(self) -> Any:
        """Release the connection, and abort the upstream request if it is still running."""


class Transport(Protocol):
    """Sends requests to one upstream. `send` may be sync or async."""

    @property
    def origin(self) -> str:
        """The upstream's origin, such as `https://api.openai.com`. Its calibration is stored under this key."""

    def send(self, request: HttpRequest) -> Any:
        """Return an `HttpResponse` as soon as its head has arrived.

        If the client's request needs no edit, `request` is the same object that was passed to `Gateway.start`.
        """


@dataclass(slots=True)
class ResponseHead:
    """The start of the response to the client. `body` is the complete body, or None if it follows as a stream."""

    status: int
    headers: list[Header]
    body: bytes | None


def build_response_head(response: HttpResponse, body: bytes | None) -> ResponseHead:
    """Return the status and headers of `response`, without the headers on its length, encoding and connection."""
    return ResponseHead(response.status, _remove_headers(response.headers, _TRANSFER_HEADERS), body)


def build_json_head(status: int, body: bytes | None) -> ResponseHead:
    """Return the head of a JSON response that windowfit itself produces."""
    return ResponseHead(status, [("content-type", JSON_CONTENT_TYPE)], body)


def get_content_type(response: HttpResponse) -> str:
    """Return the Content-Type of `response` in lower case, or an empty string."""
    return next((value.lower() for name, value in response.headers if name.lower() == "content-type"), "")


def remove_body_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Return `headers` without those on the body's length, encoding and digest, for a request with a new body."""
    return dict(_remove_headers(headers.items(), _BODY_HEADERS))


def remove_single_use_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Return `headers` for a further request of the same call: only the first may carry the idempotency key."""
    return dict(_remove_headers(headers.items(), _BODY_HEADERS | {"idempotency-key"}))


def build_auxiliary_headers(client_headers: Mapping[str, str]) -> dict[str, str]:
    """Return the headers for a request that windowfit makes with the client's credentials."""
    return remove_single_use_headers(client_headers) | {"accept": JSON_CONTENT_TYPE}


def remove_hop_by_hop_headers(headers: Iterable[Header], *other_names: str) -> list[Header]:
    """Return the `headers` that a proxy forwards, without `other_names`, which must be in lower case."""
    headers = list(headers)
    connection_options = [
        option.strip() for name, value in headers if name.lower() == "connection" for option in value.lower().split(",")
    ]
    return _remove_headers(headers, _HOP_BY_HOP_HEADERS.union(connection_options, other_names))


def _remove_headers(headers: Iterable[Header], names: frozenset[str]) -> list[Header]:
    return [(name, value) for name, value in headers if name.lower() not in names]
