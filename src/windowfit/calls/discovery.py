"""Queries a server for the window that it runs a model with, which is often far below the model's training window."""

import re
from dataclasses import replace
from time import monotonic
from typing import Any, NamedTuple
from urllib.parse import quote

from windowfit import catalog
from windowfit.calls.context import CallContext
from windowfit.flow import Flow
from windowfit.formats import parse_request
from windowfit.formats.json_fields import Json, parse_json_object
from windowfit.formats.response import get_token_count

_RESULT_TTL_SECONDS = 300
_RETRY_DELAY_SECONDS = 30
_MODEL_LOAD_TIMEOUT_SECONDS = 300
_LM_STUDIO_DEFAULT_WINDOW_TOKENS = 4096
_OLLAMA_CLOUD_SUFFIXES = (":cloud", "-cloud")
_FIRST_PARTY_ORIGIN = re.compile(
    r"\.(openai\.com|anthropic\.com|googleapis\.com|amazonaws\.com|azure\.com|api\.aws)(:\d+)?$"
)
_DISCOVERABLE_PATH = re.compile(r"(?P<root>.*)/(?:v1/(?:chat/completions|responses|messages)|(?P<ollama>api/chat))")
_OPENROUTER_ROUTING_SUFFIX = re.compile(r":(nitro|floor|online)$")
# Where vLLM, OpenRouter, Groq, Mistral and Anthropic state the window in an entry of `/v1/models`.
_WINDOW_FIELD_PATHS = (
    ("max_model_len",),
    ("context_length",),
    ("context_window",),
    ("max_context_length",),
    ("max_input_tokens",),
    ("top_provider", "context_length"),
)


class _ServerWindow(NamedTuple):
    tokens: int
    """0 if the server was recognised but stated no window."""
    is_provisional: bool = False
    """Whether the model is not loaded yet, so that the next call must query again."""


def discover_window(context: CallContext, model: str | None) -> Flow[None]:
    """Refresh the discovered window in the calibration of `model`, unless it is current or the budget sets one."""
    calibration = context.get_calibration(model)
    if calibration.discovery_expires_at > monotonic():
        return
    call_budget = context.options.budget
    budget = call_budget if model == context.model else replace(call_budget, window=None)
    budget = budget.for_model(model)
    path_match = _DISCOVERABLE_PATH.match(context.http_request.target)
    if budget.window or not budget.discover or not path_match:
        return
    catalog_entry = catalog.lookup(model) if model else None
    if catalog_entry and _FIRST_PARTY_ORIGIN.search(context.upstream.origin):
        return

    if calibration.discovery_expires_at:  # While one call refreshes the window, the others use the previous one.
        calibration.discovery_expires_at = monotonic() + _RETRY_DELAY_SECONDS
    has_other_limit = bool(catalog_entry or call_budget.window or budget.max_input or budget.input_cap)
    query_window = _query_ollama_with_options if path_match["ollama"] else _query_window
    try:
        window = yield from query_window(context, path_match["root"], model or "")
    except Exception:
        if not (has_other_limit or calibration.discovered_window):
            raise  # Report that the server is down, and not that `window` is missing.
        calibration.discovery_expires_at = monotonic() + _RETRY_DELAY_SECONDS
        return
    if window:
        calibration.discovered_window = window.tokens or None
    calibration.discovery_expires_at = monotonic() + _get_ttl_seconds(window, has_other_limit)


def _get_ttl_seconds(window: _ServerWindow | None, has_other_limit: bool) -> int:
    if window is None:
        return _RESULT_TTL_SECONDS if has_other_limit else _RETRY_DELAY_SECONDS
    if window.is_provisional:
        return 0
    return _RESULT_TTL_SECONDS if window.tokens else _RETRY_DELAY_SECONDS


def _query_window(context: CallContext, root: str, model: str) -> Flow[_ServerWindow | None]:
    """Try each known kind of server. Return None if none is recognised."""
    window = yield from _query_model_list(context, root, model)
    if window or _FIRST_PARTY_ORIGIN.search(context.upstream.origin):
        return window
    for query_server in (_query_llama_cpp, _query_ollama, _query_lm_studio):
        if window := (yield from query_server(context, root, model)):
            return window
    return None


def _query_model_list(context: CallContext, root: str, model: str) -> Flow[_ServerWindow | None]:
    listing = yield from _get_json(context, f"{root}/v1/models")
    entry = _find_model_entry(listing, "data", model)
    windows = [tokens for path in _WINDOW_FIELD_PATHS if (tokens := get_token_count(entry, *path))]
    return _ServerWindow(min(windows)) if windows else None


def _query_llama_cpp(context: CallContext, root: str, model: str) -> Flow[_ServerWindow | None]:
    properties = yield from _get_json(context, f"{root}/props?model={quote(model, safe='', errors='replace')}")
    tokens = get_token_count(properties, "default_generation_settings", "n_ctx")
    return _ServerWindow(tokens) if tokens else None


def _query_ollama_with_options(context: CallContext, root: str, model: str) -> Flow[_ServerWindow | None]:
    """Load the model with the client's options. Ollama lowers `num_ctx` to the training window without an error."""
    request = parse_request(parse_json_object(context.http_request.body) or {}, context.route.api, model)
    return (yield from _query_ollama(context, root, model, request.get_inherited_fields()["options"]))


def _query_ollama(
    context: CallContext, root: str, model: str, options: Json | None = None
) -> Flow[_ServerWindow | None]:
    """With `options`, also load a model that is running, since another client may have set its window."""
    listing = yield from _get_json(context, f"{root}/api/ps")
    if not listing or "models" not in listing:
        return None
    if model.lower().endswith(_OLLAMA_CLOUD_SUFFIXES):
        return (yield from _query_ollama_cloud(context, root, model))
    if options is not None or not _find_model_entry(listing, "models", model):
        # Ollama only knows the window of a loaded model. A request with no prompt loads it, as the call would anyway.
        load_request = {"model": model, "stream": False} | ({"options": options} if options else {})
        yield from context.upstream.fetch_json(
            f"{root}/api/generate", context.http_request.headers, load_request, _MODEL_LOAD_TIMEOUT_SECONDS
        )
        listing = yield from _get_json(context, f"{root}/api/ps")
    return _ServerWindow(get_token_count(_find_model_entry(listing, "models", model), "context_length"))


def _query_ollama_cloud(context: CallContext, root: str, model: str) -> Flow[_ServerWindow]:
    """A cloud model is never loaded, so `/api/ps` does not list it. It runs with the window that it was trained for."""
    details = yield from context.upstream.fetch_json(f"{root}/api/show", context.http_request.headers, {"model": model})
    model_info = (details or {}).get("model_info")
    architecture = model_info.get("general.architecture") if isinstance(model_info, dict) else None
    return _ServerWindow(get_token_count(model_info, f"{architecture}.context_length"))


def _query_lm_studio(context: CallContext, root: str, model: str) -> Flow[_ServerWindow | None]:
    listing = yield from _get_json(context, f"{root}/api/v0/models")
    entry = _find_model_entry(listing, "data", model)
    if not entry:
        return None
    if loaded_tokens := get_token_count(entry, "loaded_context_length"):
        return _ServerWindow(loaded_tokens)
    max_tokens = get_token_count(entry, "max_context_length") or _LM_STUDIO_DEFAULT_WINDOW_TOKENS
    return _ServerWindow(min(max_tokens, _LM_STUDIO_DEFAULT_WINDOW_TOKENS), is_provisional=True)


def _get_json(context: CallContext, target: str) -> Flow[Json | None]:
    return context.upstream.fetch_json(target, context.http_request.headers)


def _find_model_entry(listing: Json | None, list_key: str, model: str) -> Json:
    """Return the entry for `model` in `listing[list_key]`, or an empty one."""
    entries: Any = (listing or {}).get(list_key)
    if not isinstance(entries, list):
        return {}
    name = model.lower()
    # Ollama adds the default tag, and OpenRouter accepts suffixes that only choose a route.
    for spelling in (name, f"{name}:latest", _OPENROUTER_ROUTING_SUFFIX.sub("", name)):
        for entry in entries:
            if isinstance(entry, dict) and str(entry.get("id") or entry.get("name")).lower() == spelling:
                return entry
    return {}
