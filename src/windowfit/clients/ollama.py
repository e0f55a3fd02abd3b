"""Wraps Ollama's clients through their HTTP client."""

from copy import copy
from typing import Any

from windowfit.clients.adapter import ClientAdapter
from windowfit.clients.httpx_client import wrap_httpx_client


def wrap_client(client: Any, adapter: ClientAdapter) -> Any:
    """Return a copy of `client` with a wrapped HTTP client."""
    wrapped_client = copy(client)
    wrapped_client._client = wrap_httpx_client(client._client, adapter)
    return wrapped_client
