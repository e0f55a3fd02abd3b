"""Wraps Gemini's client through its two HTTP clients."""

from copy import copy
from typing import Any

from google.genai import Client

from windowfit.clients.adapter import ClientAdapter
from windowfit.clients.httpx_client import wrap_httpx_client
from windowfit.errors import InvalidSetting


def wrap_client(client: Any, adapter: ClientAdapter) -> Any:
    """Return a copy of `client` with wrapped HTTP clients. Raise `InvalidSetting` if it does not send through httpx."""
    api_client = copy(client._api_client)
    options = api_client._http_options
    uses_google_auth = api_client._use_google_auth_sync() or api_client._use_google_auth_async()
    # HTTP clients that the options name are not closed with the copy, and they keep async calls off aiohttp.
    http_clients = {"httpx_client": api_client._httpx_client, "httpx_async_client": api_client._async_httpx_client}
    api_client._http_options = options.model_copy(update=http_clients)
    api_client._aiohttp_sessions = {}
    api_client._authorized_session = None
    if uses_google_auth or (options.aiohttp_client and not options.httpx_async_client):
        raise InvalidSetting(
            "This Gemini client does not send through httpx, as it has an aiohttp session or a client certificate. "
            "Give it `httpx_client` and `httpx_async_client` in its http_options, or use `fit` instead."
        )
    api_client._httpx_client = wrap_httpx_client(api_client._httpx_client, adapter, owner=client)
    api_client._async_httpx_client = wrap_httpx_client(api_client._async_httpx_client, adapter, owner=client)
    return _create_client(type(client), api_client)


def _create_client(client_class: type[Any], api_client: Any) -> Any:
    """Return a `client_class` over `api_client`. The SDK has no public way to do this, or to copy a client."""
    client: Any = object.__new__(client_class)
    client._get_api_client = lambda **_: api_client
    Client.__init__(client)
    if client._api_client is not api_client:
        raise AttributeError("_get_api_client")
    return client
