"""An httpx client that fits each request, and delegates the sending to the user's client.

It is not an httpx transport, because a client that has an HTTP proxy bypasses its transport. The user's configuration
(proxies, certificates, hooks, auth, pools) applies unchanged.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from windowfit.calls import HttpRequest
from windowfit.calls.http import remove_body_headers
from windowfit.clients.adapter import ClientAdapter
from windowfit.clients.httpx_types import HttpxResponse, get_httpx_module, get_origin, get_subclass
from windowfit.flow import Flow, arun_flow, run_flow
from windowfit.formats import match_route

type Signer = Callable[[Any], Any]
"""Signs an httpx request in place. It may be async."""

_AWS_SIGNATURE_PREFIX = "AWS4-"


def wrap_httpx_client(client: Any, adapter: ClientAdapter, signer: Signer | None = None, owner: object = None) -> Any:
    """Return a client that sends through `adapter` and then `client`. An earlier wrapper of `client` is replaced.

    `signer` renews the AWS signature of an edited request. The result keeps `owner` alive, for SDKs that close their
    HTTP client when they are garbage-collected.
    """
    httpx = get_httpx_module(client)
    if isinstance(client, _DelegatingClient):
        owner = (client, owner)
        client = client.inner_client
    if isinstance(client, httpx.AsyncClient):
        client_class = get_subclass(_AsyncFittingClient, httpx.AsyncClient)
    else:
        client_class = get_subclass(_SyncFittingClient, httpx.Client)
    return client_class(client, adapter, signer=signer, owner=owner)


class _DelegatingClient:
    """Has none of an httpx client's state: the inherited methods get and set their attributes on `inner_client`."""

    inner_client: Any = None

    def __init__(self, inner_client: Any, adapter: ClientAdapter, *, signer: Signer | None, owner: object) -> None:
        vars(self).update(inner_client=inner_client, adapter=adapter, signer=signer, owner=owner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner_client, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.inner_client, name, value)

    def __deepcopy__(self, memo: Any) -> _DelegatingClient:
        return self

    def build_request(self, *args: Any, **kwargs: Any) -> Any:
        return self.inner_client.build_request(*args, **kwargs)


class _SyncFittingClient(_DelegatingClient):
    def send(self, request: Any, *, stream: bool = False, **send_options: Any) -> Any:
        if not match_route(request.method, request.url.path):
            return self.inner_client.send(request, stream=stream, **send_options)
        transport = _HttpxTransport(self, request, request.read(), send_options)
        response = self.adapter.send_request(transport.original_request, transport, request)
        if not stream:
            response.read()
        return response

    def close(self) -> None:
        self.inner_client.close()

    def __enter__(self) -> _SyncFittingClient:
        self.inner_client.__enter__()
        return self

    def __exit__(self, *exc_info: Any) -> None:
        self.inner_client.__exit__(*exc_info)


class _AsyncFittingClient(_DelegatingClient):
    async def send(self, request: Any, *, stream: bool = False, **send_options: Any) -> Any:
        if not match_route(request.method, request.url.path):
            return await self.inner_client.send(request, stream=stream, **send_options)
        transport = _HttpxTransport(self, request, await request.aread(), send_options)
        response = await self.adapter.asend_request(transport.original_request, transport, request)
        if not stream:
            await response.aread()
        return response

    async def aclose(self) -> None:
        await self.inner_client.aclose()

    async def __aenter__(self) -> _AsyncFittingClient:
        await self.inner_client.__aenter__()
        return self

    async def __aexit__(self, *exc_info: Any) -> None:
        await self.inner_client.__aexit__(*exc_info)


class _HttpxTransport:
    """The `Transport` for one `httpx_request`. It sends through the user's client."""

    def __init__(
        self, client: _DelegatingClient, httpx_request: Any, body: bytes, send_options: dict[str, Any]
    ) -> None:
        self._client = client
        self._httpx_request = httpx_request
        self._send_options = send_options
        self._is_async = isinstance(client, _AsyncFittingClient)
        self.origin = get_origin(httpx_request.url)
        self.original_request = HttpRequest(
            method=httpx_request.method,
            target=httpx_request.url.raw_path.decode(),
            headers=dict(httpx_request.headers),
            body=body,
        )

    def send(self, request: HttpRequest) -> Any:
        flow = self._send_request(request)
        return arun_flow(flow) if self._is_async else run_flow(flow)

    def _send_request(self, request: HttpRequest) -> Flow[HttpxResponse]:
        httpx_request = self._httpx_request
        if request is not self.original_request:
            httpx_request = self._build_httpx_request(request)
            if self._client.signer and httpx_request.headers.get("authorization", "").startswith(_AWS_SIGNATURE_PREFIX):
                del httpx_request.headers["authorization"]
                yield partial(self._client.signer, httpx_request)
        send_options = self._send_options
        if request.timeout:  # The user did not make this auxiliary request, so it must reach no other server.
            send_options = {**send_options, "follow_redirects": False}
        response = yield partial(self._client.inner_client.send, httpx_request, stream=True, **send_options)
        return HttpxResponse(response, is_async=self._is_async)

    def _build_httpx_request(self, request: HttpRequest) -> Any:
        httpx = get_httpx_module(self._httpx_request)
        extensions = dict(self._httpx_request.extensions)
        if request.timeout:
            extensions["timeout"] = httpx.Timeout(request.timeout).as_dict()
        encoding = self._httpx_request.headers.encoding
        return httpx.Request(
            request.method,
            self._httpx_request.url.copy_with(raw_path=request.target.encode()),
            headers=[(name, value.encode(encoding)) for name, value in remove_body_headers(request.headers).items()],
            content=request.body,
            extensions=extensions,
        )
