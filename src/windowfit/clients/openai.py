"""Wraps OpenAI's clients, including those for Azure and Bedrock, through their HTTP client."""

from typing import Any

from windowfit.clients.adapter import ClientAdapter
from windowfit.clients.httpx_client import wrap_httpx_client
from windowfit.errors import InvalidSetting


def wrap_client(client: Any, adapter: ClientAdapter) -> Any:
    """Return a copy of `client` with a wrapped HTTP client. Raise `InvalidSetting` if the SDK would bypass it."""
    if "X509" in type(getattr(client, "_workload_identity_auth", None)).__name__:
        raise InvalidSetting("With X.509 workload identity the SDK bypasses its HTTP client. Use `fit` instead.")
    return client.with_options(http_client=wrap_httpx_client(client._client, adapter, signer=client._prepare_request))
