"""Wraps boto3's `bedrock-runtime` client through its endpoint, which signs, sends and retries each request.

Requests are fitted before they reach that endpoint, so the user's credentials, retries and event hooks apply unchanged.
"""

from collections.abc import Callable
from functools import partial
from inspect import iscoroutinefunction
from io import BytesIO
from typing import Any
from urllib.parse import urlsplit

from botocore.awsrequest import AWSResponse
from botocore.endpoint import convert_to_response_dict
from urllib3 import HTTPResponse

from windowfit.calls import HttpRequest
from windowfit.calls.http import Header, remove_body_headers
from windowfit.clients.adapter import ClientAdapter, ClientCall
from windowfit.errors import InvalidSetting
from windowfit.formats import match_route
from windowfit.formats.json_fields import Json

_SERVICE_NAME = "bedrock-runtime"
_MIN_ERROR_STATUS = 300


def wrap_client(client: Any, adapter: ClientAdapter) -> Any:
    """Return a copy of `client` with a wrapped endpoint. Raise `InvalidSetting` for a client of another service."""
    service_name = client.meta.service_model.service_name
    if service_name != _SERVICE_NAME:
        raise InvalidSetting(f'wrap takes boto3.client("{_SERVICE_NAME}"); got a client of "{service_name}".')
    endpoint = client._endpoint
    if isinstance(endpoint, _FittingEndpoint):
        endpoint = endpoint.inner_endpoint
    if iscoroutinefunction(client._make_api_call):
        raise InvalidSetting("wrap cannot intercept a client of aiobotocore. Use `afit` instead.")
    wrapped_client = object.__new__(type(client))  # `copy` recurses in the `__getattr__` of botocore's clients.
    vars(wrapped_client).update(vars(client), _endpoint=_FittingEndpoint(endpoint, adapter))
    return wrapped_client


class _FittingEndpoint:
    def __init__(self, inner_endpoint: Any, adapter: ClientAdapter) -> None:
        self.inner_endpoint = inner_endpoint
        self._adapter = adapter

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner_endpoint, name)

    def make_request(self, operation: Any, request_dict: Json) -> Any:
        """Return the HTTP response and its parsed form, as botocore's `Endpoint.make_request` does."""
        if not match_route(request_dict["method"], urlsplit(request_dict["url"]).path):
            return self.inner_endpoint.make_request(operation, request_dict)
        transport = _BotocoreTransport(self.inner_endpoint, operation, request_dict)
        call, head = self._adapter.open_call(transport.original_request, transport)
        if head.body is None and operation.has_event_stream_output:
            raw_body: Any = _EventStreamBody(call)
        else:
            body = b"".join(call.iterate_chunks()) if head.body is None else head.body
            raw_body = HTTPResponse(BytesIO(body), preload_content=False)
        headers = dict([*head.headers, *call.live_call.get_report_headers()])
        response = AWSResponse(request_dict["url"], head.status, headers, raw_body)
        parsed_response = self._parse_response(response, operation)
        parsed_response.setdefault("ResponseMetadata", {})["RetryAttempts"] = transport.retry_count
        return response, parsed_response

    def _parse_response(self, response: Any, operation: Any) -> Json:
        endpoint = self.inner_endpoint
        response_dict = convert_to_response_dict(response, operation)
        parser = endpoint._response_parser_factory.create_parser(operation.service_model.resolved_protocol)
        parsed_response: Json = parser.parse(response_dict, operation.output_shape)
        if response.status_code >= _MIN_ERROR_STATUS:
            endpoint._add_modeled_error_fields(response_dict, parsed_response, operation, parser)
        return parsed_response


class _EventStreamBody:
    """The methods of a urllib3 response that botocore's `EventStream` calls."""

    def __init__(self, call: ClientCall) -> None:
        self.stream = call.iterate_chunks
        self.close = call.close


class _BotocoreTransport:
    """The `Transport` for one `request_dict`. It sends through the user's endpoint."""

    def __init__(self, endpoint: Any, operation: Any, request_dict: Json) -> None:
        self._endpoint = endpoint
        self._service_model = operation.service_model
        self._request_dict = request_dict
        self.retry_count = 0
        url = urlsplit(request_dict["url"])
        self.origin = f"{url.scheme}://{url.netloc}"
        body = request_dict["body"]
        if hasattr(body, "read"):  # `invoke_model` also takes a file.
            body = body.read()
        self.original_request = HttpRequest(
            method=request_dict["method"],
            target=request_dict["url"].removeprefix(self.origin),
            headers={name.lower(): value for name, value in request_dict["headers"].items()},
            body=body.encode() if isinstance(body, str) else bytes(body),
        )

    def send(self, request: HttpRequest) -> _BotocoreResponse:
        operation = self._find_operation(request.target)
        request_dict = self._request_dict | {
            "url": self.origin + request.target,
            "headers": {name.title(): value for name, value in remove_body_headers(request.headers).items()},
            "body": request.body,
            "context": dict(self._request_dict["context"]),  # The endpoint stores the state of its retries here.
        }
        response, parsed_response = self._endpoint.make_request(operation, request_dict)
        self.retry_count += parsed_response.get("ResponseMetadata", {}).get("RetryAttempts", 0)
        return _BotocoreResponse(response, operation, parsed_response)

    def _find_operation(self, target: str) -> Any:
        """Return the operation of `target`. A streamed call can also request a summary or a token count."""
        _, _, action = urlsplit(target).path.rpartition("/")
        operations = map(self._service_model.operation_model, self._service_model.operation_names)
        return next(operation for operation in operations if operation.http["requestUri"].endswith(f"/{action}"))


class _BotocoreResponse:
    """Adapts an `AWSResponse` to `HttpResponse`."""

    def __init__(self, response: Any, operation: Any, parsed_response: Json) -> None:
        self.status: int = response.status_code
        self.headers: list[Header] = list(response.headers.items())
        self._parsed_response = parsed_response  # A `StreamingBody` closes the connection when it is collected.
        is_unread = operation.has_event_stream_output or operation.has_streaming_output
        chunks = response.raw.stream() if is_unread and self.status < _MIN_ERROR_STATUS else iter([response.content])
        self.read: Callable[[], bytes] = partial(next, chunks, b"")
        self.close: Callable[[], None] = response.raw.close
