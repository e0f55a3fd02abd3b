"""`wrap`, which makes an SDK client fit, monitor and record each request that it sends."""

import os
from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

from windowfit import telemetry
from windowfit.budget import Budget
from windowfit.calls import CallOptions, Gateway
from windowfit.calls.record import Record
from windowfit.clients.adapter import ClientAdapter
from windowfit.clients.call_scope import CallScope, apply_arguments, call
from windowfit.clients.httpx_client import wrap_httpx_client
from windowfit.clients.httpx_types import is_httpx_client
from windowfit.errors import InvalidSetting

if TYPE_CHECKING:
    from windowfit.lore import Lore
    from windowfit.store import Store

__all__ = ["CallScope", "call", "wrap"]

# The keys are names, so that only the SDK in use is imported. Each module has `wrap_client(client, adapter)`.
_MODULE_BY_BASE_CLASS = {
    "openai._base_client.BaseClient": "windowfit.clients.openai",
    "anthropic._base_client.BaseClient": "windowfit.clients.anthropic",
    "google.genai.client.Client": "windowfit.clients.gemini",
    "ollama._client.BaseClient": "windowfit.clients.ollama",
    "botocore.client.BaseClient": "windowfit.clients.bedrock",
}


def wrap[C](
    client: C,
    budget: Budget | None = None,
    *,
    store: Store | str | os.PathLike[str] | None = None,
    tenant: str | None = None,
    tags: Mapping[str, str] | None = None,
    lore: Lore | None = None,
    summarize: Callable[..., Any] | str | None = None,
    rank: Any = None,
    metrics: bool = False,
) -> C:
    """Return a new client of the same type that fits each request into `budget`. `client` is not modified.

    `client` is a client of the OpenAI, Anthropic, Gemini or Ollama SDK, of boto3 for Bedrock, or of httpx. `store` (by
    default $WINDOWFIT_STORE, if set) holds the records, summaries and lore state. `summarize` is a function, or the
    name of a model on the same server. Raise `InvalidSetting` if the requests of `client` cannot be intercepted.
    """
    wrap_client = _find_wrapper(client)
    gateway = _create_gateway(_resolve_store(store), has_metrics=metrics)
    arguments = {"budget": budget, "tenant": tenant, "tags": tags, "lore": lore, "summarize": summarize, "rank": rank}
    adapter = ClientAdapter(gateway, apply_arguments(CallOptions(), arguments))
    try:
        return wrap_client(client, adapter)  # type: ignore[no-any-return]
    except AttributeError as error:
        raise InvalidSetting(
            f"wrap cannot intercept this version of {type(client).__name__}'s SDK ({error}). "
            "Upgrade the SDK and windowfit, or use `fit` or the proxy."
        ) from error


def _find_wrapper(client: object) -> Callable[[Any, ClientAdapter], Any]:
    for base_class in type(client).__mro__:
        if module_name := _MODULE_BY_BASE_CLASS.get(f"{base_class.__module__}.{base_class.__name__}"):
            # Imported on the call, where `wrap` reports the AttributeError of an unsupported SDK version.
            return lambda client, adapter: import_module(module_name).wrap_client(client, adapter)
    if is_httpx_client(client):
        return wrap_httpx_client
    raise InvalidSetting(
        "wrap takes a client of the OpenAI, Anthropic, Gemini or Ollama SDK, of boto3 for Bedrock, or of httpx; "
        f"got {type(client).__name__}. "
        "With a framework, wrap the client that it uses. With Gemini, wrap the client and then take its `.aio`."
    )


def _resolve_store(store: Store | str | os.PathLike[str] | None) -> Store | None:
    store = store or os.environ.get("WINDOWFIT_STORE") or None
    return _get_shared_store(os.fspath(store)) if isinstance(store, str | os.PathLike) else store


@cache
def _get_shared_store(url: str) -> Store:
    """Return the one store of `url`. A store has a thread and a pool, and applications wrap a client per request."""
    from windowfit.store import Store

    return Store(url)


def _create_gateway(store: Store | None, *, has_metrics: bool) -> Gateway:
    sinks: list[Callable[[Record], None]] = [store.record] if store else []
    if has_metrics:
        metrics = telemetry.get_process_metrics()
        sinks.append(metrics.observe_record)
        if store:
            metrics.stores.add(store)

    def write_record(record: Record) -> None:
        for sink in sinks:
            sink(record)

    # Only `Store` counts quotas. Any object with `record`, `load` and `save` serves for the rest.
    return Gateway(record_sink=write_record, state_store=store, quota_store=getattr(store, "quota_counters", None))
