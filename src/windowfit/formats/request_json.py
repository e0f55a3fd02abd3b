"""Parses and encodes the body of a live call, and detects JSON that another parser would read differently.

jiter and pydantic-core are two to five times as fast as `json`. They reject some input that it accepts, such as a lone
surrogate or deep nesting, so `json` is the fallback.
"""

import json
from typing import Any, NamedTuple

import jiter

from windowfit.formats.json_fields import Json, encode_json

# The lower-case keys that determine the tokens or the cost of a request or a message.
_COUNTED_KEYS = frozenset(
    {
        "content",
        "contents",
        "images",
        "input",
        "instructions",
        "max_completion_tokens",
        "max_output_tokens",
        "max_tokens",
        "messages",
        "model",
        "n",
        "options",
        "parts",
        "system",
        "thinking",
        "tool_calls",
        "tools",
    }
)


class RequestJson(NamedTuple):
    fields: Json | None
    """None unless the body is a JSON object."""
    has_duplicate_keys: bool = False
    """Whether an object repeats a key. `fields` has the last value, and some servers read the first."""


def encode_request_json(fields: Json) -> bytes:
    """Return `fields` as compact UTF-8 JSON."""
    import pydantic_core

    try:
        return pydantic_core.to_json(fields)
    except ValueError:
        return encode_json(fields)


def parse_request_json(body: bytes) -> RequestJson:
    try:
        # jiter's string cache is global, so it must hold no value: that would keep prompt text alive.
        value = jiter.from_json(body, catch_duplicate_keys=True, cache_mode="keys")
    except ValueError:
        return _parse_lenient_json(body)
    return RequestJson(value if isinstance(value, dict) else None)


def _parse_lenient_json(body: bytes) -> RequestJson:
    has_duplicate_keys = False

    def build_object(pairs: list[tuple[str, Any]]) -> Json:
        nonlocal has_duplicate_keys
        members = dict(pairs)
        if len(members) < len(pairs):
            has_duplicate_keys = True
        return members

    try:
        value = json.loads(body, object_pairs_hook=build_object)
    except ValueError, RecursionError:
        return RequestJson(None)
    return RequestJson(value if isinstance(value, dict) else None, has_duplicate_keys)


def find_ambiguous_key(fields: Json, messages_key: str) -> str | None:
    """Return the normalized form of a key of the request or a message that a server may read as another key.

    Go's decoder ignores letter case, and Google's accepts both `snake_case` and `camelCase`.
    """
    normalized_keys = set()
    for key in fields:
        normalized_key = key.casefold().replace("_", "")
        if normalized_key in normalized_keys:
            return normalized_key
        normalized_keys.add(normalized_key)
    messages = fields.get(messages_key)
    objects = [message for message in messages if isinstance(message, dict)] if isinstance(messages, list) else []
    keys = set(fields).union(*objects)
    return min({key.casefold() for key in keys - _COUNTED_KEYS} & _COUNTED_KEYS, default=None)
