"""Finds a `WireFormat` by name, request body, model or URL path."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from windowfit.errors import InvalidInput, InvalidSetting, suggest_name
from windowfit.formats.anthropic import AnthropicFormat
from windowfit.formats.base import ParsedRequest, WireFormat
from windowfit.formats.bedrock_converse import ConverseFormat
from windowfit.formats.gemini import GeminiFormat
from windowfit.formats.json_fields import Json
from windowfit.formats.ollama import OllamaFormat
from windowfit.formats.openai_chat import ChatFormat
from windowfit.formats.openai_responses import ResponsesFormat
from windowfit.formats.parse_cache import parse_messages_cached
from windowfit.formats.sdk_objects import materialize_iterator
from windowfit.messages import Api

DEFAULT_FORMAT: WireFormat = ChatFormat()
"""The format for plain text, for errors on a path that has no format, and for models of other providers."""

FORMATS: tuple[WireFormat, ...] = (
    GeminiFormat(),
    ConverseFormat(),
    OllamaFormat(),
    AnthropicFormat(),
    DEFAULT_FORMAT,
    ResponsesFormat(),
)
"""Every format, in detection order: the first whose `matches_body` is true is chosen."""

# Sorted so that the error for an unknown name lists the default first.
_FORMATS_BY_NAME: dict[str, WireFormat] = {
    wire_format.name: wire_format for wire_format in (DEFAULT_FORMAT, *reversed(FORMATS))
}
# Paths that generate text in a format that windowfit cannot fit. They are tried after those of `FORMATS`.
# The group `stored` marks a path whose input is on the server. Clients choose the path, so every pattern must match in
# linear time: one with `.*` needs an anchor and atomic groups.
_UNSUPPORTED_ROUTE_PATTERNS = (
    r"/(?:responses/compact|messages/batches)$",
    r"(?P<stored>/batches|/batchPredictionJobs|/model-invocation-job|:batchGenerateContent)$",
    r"(?P<stored>/(?:threads|evals)(?:/[^/]+)?/runs|/submit_tool_outputs|/realtime/calls)$",
    r"^(?>.*?/model/)(?P<model>.+)/invoke(?P<stream>-with-response-stream)?$",
    r"/(?:completions?|complete|infill|generate|generate_stream|interactions|api/v1/chat)$",
)
_MAX_LISTED_KEYS = 8


def get_format(api: str) -> WireFormat:
    """Return the format named `api`. Raise `InvalidSetting` if there is none."""
    if api not in _FORMATS_BY_NAME:
        raise InvalidSetting(f"There is no api {api!r}. {suggest_name(api, _FORMATS_BY_NAME)}")
    return _FORMATS_BY_NAME[api]


def get_format_for_model(model: str) -> WireFormat:
    """Return the native format of the provider of `model`, or `DEFAULT_FORMAT`."""
    for wire_format in FORMATS:
        if model.startswith(wire_format.model_prefixes):
            return wire_format
    return DEFAULT_FORMAT


def detect_format(fields: Json, model: str) -> WireFormat:
    """Return the format of the request body `fields`. Raise `InvalidInput` if no format matches."""
    for wire_format in FORMATS:
        if wire_format.matches_body(fields, model):
            return wire_format
    keys = ", ".join(repr(key)[:40] for key in list(fields)[:_MAX_LISTED_KEYS]) or "none"
    raise InvalidInput(f"The request has no `messages`, `input` or `contents`. Its fields: {keys}.")


def parse_request(request: Mapping[str, Any], api: str | None = None, model: str | None = None) -> ParsedRequest:
    """Parse a caller's `request`. Raise `InvalidInput` if it is malformed.

    The format is detected if `api` is None. `model` overrides the request's `model` field.
    """
    if not isinstance(request, Mapping):
        raise InvalidInput(
            f"A request is an object such as {{'model': ..., 'messages': [...]}}, not a {type(request).__name__}."
        )
    fields = {key: materialize_iterator(value) for key, value in request.items()}
    body_model = _get_model_field(fields, "model")
    wire_format = get_format(api) if api else detect_format(fields, model or body_model or "")
    model = model or _get_model_field(fields, wire_format.model_key) or body_model
    if wire_format.requires_messages and wire_format.messages_key not in fields:
        raise InvalidInput(f"This {wire_format.name} request has no `{wire_format.messages_key}`.")
    return wire_format.parse_request(fields, model, parse_messages_cached)


def _get_model_field(fields: Json, key: str) -> str | None:
    model = fields.get(key) or None
    if not isinstance(model, str | None):
        raise InvalidInput(f"The request's `{key}` should be a string, and is of type {type(model).__name__}.")
    return model


class Route(NamedTuple):
    """What the URL path of a request that generates text says about that request."""

    format: WireFormat | None
    """None if windowfit cannot fit the format of this path."""
    model: str | None = None
    """The model or deployment that the path names."""
    is_streaming: bool = False
    """Whether the path itself requests a stream."""
    pattern: re.Pattern[str] | None = None
    has_stored_input: bool = False
    """Whether the input is on the server, as for a batch file, so that the size of the body does not bound it."""

    @property
    def api(self) -> Api | None:
        return self.format.name if self.format else None

    def resolve_model(self, fields: Json) -> str | None:
        """Return the model of a request to this route whose body is `fields`."""
        body_model = fields.get("model")
        has_model_field = self.format is None or self.format.has_model_field
        # The body has priority: an Azure path names a deployment, which need not identify the model.
        return body_model if has_model_field and body_model and isinstance(body_model, str) else self.model

    def is_stream_requested(self, fields: Json) -> bool:
        """Return whether the path or the body `fields` requests a stream."""
        return self.is_streaming or (self.format or DEFAULT_FORMAT).is_stream_requested(fields)

    def replace_model(self, target: str, model: str) -> str:
        """Return `target` with `model` in its path, or unchanged if the path names no model."""
        from urllib.parse import quote

        path, separator, query = target.partition("?")
        match = self.pattern.search(path.rstrip("/")) if self.pattern and self.model else None
        if not match:
            return target
        start, end = match.span("model")
        return path[:start] + quote(model, safe=":@") + path[end:] + separator + query


@cache
def _compile_routes() -> list[tuple[re.Pattern[str], WireFormat | None]]:
    routes: list[tuple[str, WireFormat | None]] = [
        (pattern, wire_format) for wire_format in FORMATS for pattern in wire_format.route_patterns
    ]
    routes += [(pattern, None) for pattern in _UNSUPPORTED_ROUTE_PATTERNS]
    # Some servers ignore the letter case of a path.
    return [(re.compile(pattern, re.IGNORECASE), wire_format) for pattern, wire_format in routes]


def match_route(method: str, target: str) -> Route | None:
    """Return the route of a request that generates text, or None for any other request."""
    from urllib.parse import unquote  # `fit` does not need this module.

    if method.upper() != "POST":
        return None
    path = target.partition("?")[0].rstrip("/")
    for pattern, wire_format in _compile_routes():
        if match := pattern.search(path):
            groups = match.groupdict()
            model = unquote(groups.get("model") or "") or None
            return Route(
                wire_format,
                model,
                is_streaming=bool(groups.get("stream")),
                pattern=pattern,
                has_stored_input=bool(groups.get("stored")),
            )
    return None
